//! The collectives' public face: checks arguments, records on the page, and fails for good.

use std::collections::HashMap;

use rankwarden_page::{CommInfo, Page, Token};
use rankwarden_protocol::{DataType, Op, Signature, Symptom};

use crate::tcp::{self, Ring};
use crate::{Config, Element, Error, ReduceOp};

/// One rank's connection to the others. Every rank must call the same collectives in the same order.
///
/// After any error but [`Error::Invalid`] its connections are closed, so that peers fail too and do
/// not wait. The process may then connect anew.
pub struct Communicator {
    rank: u32,
    size: u32,
    ring: Option<Ring>,
    /// A job goes on without a page, unwatched.
    page: Option<(Page, Token)>,
    /// Like NCCL, each operation has its own sequence of numbers.
    issued: HashMap<Op, u64>,
}

impl Communicator {
    /// Waits for all ranks to arrive, and connects to them.
    pub fn connect(config: &Config) -> Result<Self, Error> {
        let (rank, size) = (config.rank, config.world_size);
        if rank >= size {
            return Err(Error::Invalid(format!("rank {rank} is not in a job of {size} ranks")));
        }
        let page = config.page_dir.as_deref().and_then(|dir| Page::create(dir).ok());
        let (id, ring) =
            tcp::connect(config).inspect_err(|error| record_failure(page.as_ref(), error))?;
        let open = |page: Page| {
            page.open(CommInfo { id, name: "world", size, rank }).ok().map(|comm| (page, comm))
        };
        Ok(Self { rank, size, ring: Some(ring), page: page.and_then(open), issued: HashMap::new() })
    }

    /// This process's rank.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// Combines all ranks' buffers, element by element. Every rank ends with the very same bits,
    /// and so does every run with the same inputs.
    pub fn all_reduce<T: Element>(&mut self, buffer: &mut [T], op: ReduceOp) -> Result<(), Error> {
        self.run(signature::<T>(Op::AllReduce, buffer.len(), None), op as u8, |ring| {
            ring.all_reduce(buffer, op)
        })
    }

    /// Copies the buffer of rank `root` into those of the others.
    pub fn broadcast<T: Element>(&mut self, buffer: &mut [T], root: u32) -> Result<(), Error> {
        if root >= self.size {
            return Err(Error::Invalid(format!("root {root} is not among {} ranks", self.size)));
        }
        self.run(signature::<T>(Op::Broadcast, buffer.len(), Some(root)), 0, |ring| {
            ring.broadcast(buffer, root)
        })
    }

    /// Puts every rank's `input` into `output`, in the order of their ranks.
    pub fn all_gather<T: Element>(&mut self, input: &[T], output: &mut [T]) -> Result<(), Error> {
        let (count, size) = (input.len(), self.size as usize);
        if output.len() != count * size {
            let needed = format!("{size} ranks with {count} elements each need {}", count * size);
            return Err(Error::Invalid(format!(
                "the output holds {} elements, but {needed}",
                output.len()
            )));
        }
        output[self.rank as usize * count..][..count].copy_from_slice(input);
        self.run(signature::<T>(Op::AllGather, count, None), 0, |ring| ring.all_gather(output))
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self) -> Result<(), Error> {
        let (signature, size) = (
            Signature { op: Op::Barrier, count: 0, data_type: DataType::Other, root: None },
            self.size,
        );
        self.run(signature, 0, |ring| ring.all_gather(&mut vec![0u8; size as usize]))
    }

    fn run(
        &mut self,
        signature: Signature,
        reduction: u8,
        body: impl FnOnce(&mut Ring) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let ring = self.ring.as_mut().ok_or(Error::Aborted)?;
        let issued = self.issued.entry(signature.op).or_default();
        let seq = std::mem::replace(issued, *issued + 1);
        let recorded = self
            .page
            .as_ref()
            .and_then(|(page, comm)| Some((page, page.issue(*comm, seq, signature, 1)?)));
        recorded.inspect(|(page, op)| page.start(*op));
        let result = ring.begin(signature, reduction).and_then(|()| body(ring));
        match &result {
            Ok(()) => _ = recorded.inspect(|(page, op)| page.finish_part(*op)),
            Err(error) => {
                record_failure(self.page.as_ref().map(|(page, _)| page), error);
                self.close();
            }
        }
        result
    }

    fn close(&mut self) {
        self.page.iter().for_each(|(page, comm)| page.close(*comm));
        self.ring = None;
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.close();
    }
}

fn signature<T: Element>(op: Op, count: usize, root: Option<u32>) -> Signature {
    Signature { op, count: count as u64, data_type: T::TYPE, root }
}

fn record_failure(page: Option<&Page>, error: &Error) {
    let symptom = match error {
        Error::PeerLost { .. } | Error::Rendezvous { .. } => Symptom::LostPeer,
        Error::Timeout { .. } => Symptom::Timeout,
        Error::Mismatch { .. } => Symptom::Disagreement,
        Error::Invalid(_) | Error::Aborted => return,
    };
    page.inspect(|page| page.fail(symptom));
}
