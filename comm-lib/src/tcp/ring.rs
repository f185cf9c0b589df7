//! Ring algorithms. Data travels in the byte order of the machine, which all ranks must share.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use rankwarden_protocol::{DataType, Op, Signature};

use super::link::Link;
use crate::{Element, Error, ReduceOp};

/// A broadcast moves in pieces of this many bytes, so that all links work at once.
const PIECE: usize = 256 << 10;

pub struct Ring {
    pub(super) rank: usize,
    pub(super) size: usize,
    /// `None` for a single rank.
    pub(super) link: Option<Link>,
}

impl Ring {
    /// Compares this call with the previous rank's, before any data can be misread.
    pub fn begin(&mut self, signature: Signature, reduction: u8) -> Result<(), Error> {
        let Some(link) = &mut self.link else { return Ok(()) };
        let kind = u64::from_le_bytes([
            signature.op as u8,
            signature.data_type as u8,
            reduction,
            0,
            0,
            0,
            0,
            0,
        ]);
        let ours = [kind, signature.count, signature.root.map_or(u64::MAX, u64::from)];
        let mut theirs = [0u64; 3];
        link.begin();
        link.exchange(cast_slice(&ours), cast_slice_mut(&mut theirs))?;
        if theirs == ours {
            return Ok(());
        }
        let [op, data_type, ..] = theirs[0].to_le_bytes();
        let (op, data_type) = (Op::from_code(op), DataType::from_code(data_type));
        let other = Signature { op, data_type, count: theirs[1], root: theirs[2].try_into().ok() };
        let theirs =
            if other == signature { "it with another reduction".into() } else { other.to_string() };
        Err(Error::Mismatch { peer: link.previous(), ours: signature.to_string(), theirs })
    }

    /// Each rank reduces one share, in a fixed order, and then the shares are passed round.
    pub fn all_reduce<T: Element>(&mut self, buffer: &mut [T], op: ReduceOp) -> Result<(), Error> {
        let mut incoming = vec![T::zeroed(); buffer.len().div_ceil(self.size)];
        for step in 1..self.size {
            let (send, receive) =
                (self.share(buffer.len(), step), self.share(buffer.len(), step + 1));
            let incoming = &mut incoming[..receive.len()];
            self.exchange(&buffer[send], incoming)?;
            buffer[receive]
                .iter_mut()
                .zip(incoming)
                .for_each(|(ours, theirs)| *ours = theirs.combine(*ours, op));
        }
        self.all_gather(buffer)
    }

    /// Starts with this rank's share in place, and ends with all of them.
    pub fn all_gather<T: Element>(&mut self, buffer: &mut [T]) -> Result<(), Error> {
        for step in 1..self.size {
            let shares = [self.share(buffer.len(), step - 1), self.share(buffer.len(), step)];
            let [send, receive] = buffer.get_disjoint_mut(shares).expect("shares do not overlap");
            self.exchange(send, receive)?;
        }
        Ok(())
    }

    pub fn broadcast<T: Element>(&mut self, buffer: &mut [T], root: u32) -> Result<(), Error> {
        let distance = (self.rank + self.size - root as usize) % self.size;
        for piece in cast_slice_mut::<T, u8>(buffer).chunks_mut(PIECE) {
            if distance > 0 {
                self.exchange(&[], piece)?;
            }
            if distance < self.size - 1 {
                self.exchange(piece, &mut [])?;
            }
        }
        Ok(())
    }

    /// The share of the rank that is `back` places before this one.
    fn share(&self, length: usize, back: usize) -> Range<usize> {
        let owner = (self.rank + self.size - back) % self.size;
        length * owner / self.size..length * (owner + 1) / self.size
    }

    fn exchange<T: Element>(&mut self, send: &[T], receive: &mut [T]) -> Result<(), Error> {
        self.link
            .as_mut()
            .map_or(Ok(()), |link| link.exchange(cast_slice(send), cast_slice_mut(receive)))
    }
}
