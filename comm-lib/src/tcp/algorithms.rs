//! The collectives, as steps of messages.
//!
//! The first step of every operation sends to the next rank and receives from the previous one. So
//! ranks that disagree always notice.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use rankwarden_protocol::{DataType, Op};

use super::Tcp;
use crate::element::{combine, divide, width};
use crate::link::{Label, LinkOperation};
use crate::nan::{NAN_BYTES, Pattern};
use crate::{Call, Error, ReduceOp};

/// Data is reduced and relayed in pieces of this many bytes, which stay in the cache.
const PIECE: usize = 512 << 10;

impl<'a> LinkOperation<'a> {
    pub fn collective(&mut self, call: &mut Call<'_, Tcp>) -> Result<(), Error> {
        let mut copy = Vec::new();
        let (label, mut input) = self.prepare(call, &mut copy)?;
        let (op, mut output) = (call.op, call.output.as_deref_mut().unwrap_or_default());
        let mut scratch = std::mem::take(&mut self.link.scratch);
        let reduction = op.reduction.unwrap_or(ReduceOp::Sum);
        let needed = op.reduction.map_or(0, |_| output.len().min(PIECE).div_ceil(8));
        scratch.resize(needed.max(scratch.len()), 0);
        let mut ring = Ring { data_type: op.data_type, reduction, ..Ring::new(self, label) };
        let root = op.root.unwrap_or_default() as usize;
        if op.root.is_some() || output.is_empty() && op.kind != Op::Barrier {
            ring.pass(Some(&[]), Some(&mut []))?;
        }
        // As in NCCL, an average divides first: in a narrow type the sum could overflow.
        let mut scaled = Vec::new();
        if reduction == ReduceOp::Average {
            let size = ring.size as u32;
            if op.kind == Op::ReduceScatter {
                let copy = copy_into(&mut scaled, input);
                divide(op.data_type, copy, size);
                input = copy;
            } else {
                if op.kind == Op::Reduce && root != ring.rank {
                    output = copy_into(&mut scaled, output);
                }
                divide(op.data_type, output, size);
            }
        }
        let room = cast_slice_mut(&mut scratch);
        match op.kind {
            Op::AllReduce => ring.all_reduce(output, room),
            Op::Reduce => ring.reduce(output, root, room),
            Op::ReduceScatter => ring.reduce_scatter(input, output, room),
            Op::Broadcast => ring.broadcast(output, root),
            Op::AllGather => {
                output[ring.rank * input.len()..][..input.len()].copy_from_slice(input);
                ring.all_gather(output)
            }
            Op::AllToAll => ring.all_to_all(input, output),
            Op::Gather => ring.gather(input, output, root),
            Op::Scatter => ring.scatter(input, output, root),
            _ => ring.barrier(),
        }?;
        self.link.scratch = scratch;
        Ok(())
    }

    pub fn point_to_point(&mut self, calls: &mut [Call<'_, Tcp>]) -> Result<(), Error> {
        let mut copies = vec![Vec::new(); calls.len()];
        let mut messages = Vec::new();
        for (call, copy) in calls.iter_mut().zip(&mut copies) {
            let (label, input) = self.prepare(call, copy)?;
            let peer = call.op.root.unwrap_or_default() as usize;
            messages.push(match call.output.as_deref_mut() {
                Some(output) => label.receive(peer, output),
                None => label.send(peer, input),
            });
        }
        if messages.is_empty() { Ok(()) } else { self.step(&mut messages) }
    }

    /// Fills `all` from every rank's block of it.
    pub fn share(&mut self, all: &mut [u8]) -> Result<(), Error> {
        Ring::new(self, Label::default()).all_gather(all)
    }

    /// Starts a call: injects its faults, and checks for NaN. Returns its input, which is `copy` if
    /// a fault has changed it.
    fn prepare<'b, 'c: 'b>(
        &self,
        call: &mut Call<'c, Tcp>,
        copy: &'b mut Vec<u64>,
    ) -> Result<(Label<'a>, &'b [u8]), Error> {
        let tracker = self.tracker.ok_or(Error::Aborted)?;
        let label = Label::of(&call.op, call.number, tracker.start(call.number));
        tracker.hold(call.number)?;
        let mut input: &[u8] = call.input.unwrap_or_default();
        let nan = &NAN_BYTES[..width(call.op.data_type)];
        match (call.corrupt, call.input, call.output.as_deref_mut()) {
            (true, None, Some(buffer)) => buffer[..nan.len()].copy_from_slice(nan),
            (true, ..) => {
                let copy = copy_into(copy, input);
                copy[..nan.len()].copy_from_slice(nan);
                input = copy;
            }
            _ => {}
        }
        let checked = tracker.runtime.config.nan_check && call.op.sends(tracker.group.rank);
        let sent =
            if call.input.is_some() { input } else { call.output.as_deref().unwrap_or_default() };
        match Pattern::of(call.op.data_type).filter(|_| checked).and_then(|nan| nan.find(sent)) {
            Some(index) => Err(tracker.nan(call.number, index)),
            None => Ok((label, input)),
        }
    }
}

/// Words keep the copy aligned for any element.
fn copy_into<'a>(words: &'a mut Vec<u64>, bytes: &[u8]) -> &'a mut [u8] {
    words.resize(bytes.len().div_ceil(8), 0);
    let copy = &mut cast_slice_mut(words)[..bytes.len()];
    copy.copy_from_slice(bytes);
    copy
}

/// One collective.
struct Ring<'e, 'a> {
    operation: &'e mut LinkOperation<'a>,
    label: Label<'a>,
    rank: usize,
    size: usize,
    data_type: DataType,
    reduction: ReduceOp,
}

impl<'e, 'a> Ring<'e, 'a> {
    fn new(operation: &'e mut LinkOperation<'a>, label: Label<'a>) -> Self {
        let (rank, size) = (operation.link.group.rank as usize, operation.link.group.members.len());
        Self { operation, label, rank, size, data_type: DataType::U8, reduction: ReduceOp::Sum }
    }

    /// Each rank reduces one share, in a fixed order, and then the shares are passed round.
    fn all_reduce(&mut self, buffer: &mut [u8], room: &mut [u8]) -> Result<(), Error> {
        for segment in buffer.chunks_mut(PIECE * self.size) {
            for step in 1..self.size {
                let [send, receive] = [step, step + 1].map(|back| self.share(segment.len(), back));
                let incoming = &mut room[..receive.len()];
                self.pass(Some(&segment[send]), Some(incoming))?;
                self.combine(&mut segment[receive], incoming);
            }
            self.all_gather(segment)?;
        }
        Ok(())
    }

    /// Starts with this rank's share in place, and ends with all of them.
    fn all_gather(&mut self, buffer: &mut [u8]) -> Result<(), Error> {
        for step in 1..self.size {
            let shares = [step - 1, step].map(|back| self.share(buffer.len(), back));
            let [send, receive] = buffer.get_disjoint_mut(shares).expect("shares do not overlap");
            self.pass(Some(send), Some(receive))?;
        }
        Ok(())
    }

    fn reduce_scatter(
        &mut self,
        input: &[u8],
        output: &mut [u8],
        room: &mut [u8],
    ) -> Result<(), Error> {
        for (at, sum) in output.chunks_mut(PIECE).enumerate() {
            let (incoming, length) = (&mut room[..sum.len()], sum.len());
            for back in 1..=self.size {
                if back > 1 {
                    self.pass(Some(sum), Some(incoming))?;
                }
                sum.copy_from_slice(&input[self.share(input.len(), back)][at * PIECE..][..length]);
                if back > 1 {
                    self.combine(sum, incoming);
                }
            }
        }
        Ok(())
    }

    /// The sum grows along the ring, from the rank after the root to the root.
    fn reduce(&mut self, buffer: &mut [u8], root: usize, room: &mut [u8]) -> Result<(), Error> {
        if self.size == 1 {
            return Ok(());
        }
        for piece in buffer.chunks_mut(PIECE) {
            if self.behind(1) == root {
                self.pass(Some(piece), None)?;
                continue;
            }
            let sum = &mut room[..piece.len()];
            self.pass(None, Some(sum))?;
            if self.rank == root {
                self.combine(piece, sum);
            } else {
                self.combine(sum, piece);
                self.pass(Some(sum), None)?;
            }
        }
        Ok(())
    }

    fn broadcast(&mut self, buffer: &mut [u8], root: usize) -> Result<(), Error> {
        for piece in buffer.chunks_mut(PIECE) {
            if self.rank != root {
                self.pass(None, Some(piece))?;
            }
            if self.ahead(1) != root {
                self.pass(Some(piece), None)?;
            }
        }
        Ok(())
    }

    fn all_to_all(&mut self, input: &[u8], output: &mut [u8]) -> Result<(), Error> {
        let own = self.share(input.len(), 0);
        output[own.clone()].copy_from_slice(&input[own]);
        self.with_all(input, output)
    }

    fn gather(&mut self, input: &[u8], output: &mut [u8], root: usize) -> Result<(), Error> {
        if self.rank == root {
            let own = self.share(output.len(), 0);
            output[own].copy_from_slice(input);
            self.with_all(&[], output)
        } else if input.is_empty() {
            Ok(())
        } else {
            self.operation.step(&mut [self.label.send(root, input)])
        }
    }

    fn scatter(&mut self, input: &[u8], output: &mut [u8], root: usize) -> Result<(), Error> {
        if self.rank == root {
            output.copy_from_slice(&input[self.share(input.len(), 0)]);
            self.with_all(input, &mut [])
        } else if output.is_empty() {
            Ok(())
        } else {
            self.operation.step(&mut [self.label.receive(root, output)])
        }
    }

    /// After step `k`, a rank knows that the `2^k` ranks before it have come.
    fn barrier(&mut self) -> Result<(), Error> {
        let size = self.size;
        (0..).map(|step| 1 << step).take_while(|far| *far < size).try_for_each(|far| {
            let (to, from) = (self.ahead(far), self.behind(far));
            self.operation.step(&mut [self.label.send(to, &[]), self.label.receive(from, &mut [])])
        })
    }

    /// Sends every other rank its block of `input`, and receives its block of `output`.
    fn with_all(&mut self, input: &[u8], output: &mut [u8]) -> Result<(), Error> {
        let (label, rank) = (self.label, self.rank);
        let block = |length: usize| (length / self.size).max(1);
        let sends = input.chunks(block(input.len())).enumerate().filter(|(peer, _)| *peer != rank);
        let receives =
            output.chunks_mut(block(output.len())).enumerate().filter(|(peer, _)| *peer != rank);
        let sends = sends.map(|(peer, block)| label.send(peer, block));
        let receives = receives.map(|(peer, block)| label.receive(peer, block));
        self.operation.step(&mut sends.chain(receives).collect::<Vec<_>>())
    }

    /// One step: to the next rank, from the previous one, or both.
    fn pass(&mut self, send: Option<&[u8]>, receive: Option<&mut [u8]>) -> Result<(), Error> {
        let send = send.map(|data| self.label.send(self.ahead(1), data));
        let receive = receive.map(|data| self.label.receive(self.behind(1), data));
        match (send, receive) {
            _ if self.size == 1 => Ok(()),
            (Some(send), Some(receive)) => self.operation.step(&mut [send, receive]),
            (send, receive) => self.operation.step(send.or(receive).as_mut_slice()),
        }
    }

    fn combine(&self, ours: &mut [u8], other: &[u8]) {
        combine(self.data_type, self.reduction, ours, other);
    }

    /// In `bytes` of elements, the share of the rank that is `back` places before this one.
    fn share(&self, bytes: usize, back: usize) -> Range<usize> {
        let (width, owner) = (width(self.data_type), self.behind(back));
        let start = |owner: usize| bytes / width * owner / self.size * width;
        start(owner)..start(owner + 1)
    }

    fn ahead(&self, far: usize) -> usize {
        (self.rank + far) % self.size
    }

    fn behind(&self, far: usize) -> usize {
        (self.rank + self.size - far) % self.size
    }
}
