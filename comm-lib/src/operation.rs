//! What a call asks for, without its buffers.

use std::panic::Location;

use rankwarden_protocol::{DataType, Op, Signature};

use crate::nan::Pattern;
use crate::{Error, ReduceOp};

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub kind: Op,
    pub data_type: DataType,
    pub reduction: Option<ReduceOp>,
    /// The root, or the peer of a send or a receive.
    pub root: Option<u32>,
    /// Elements. A call that works in place has the same number in both.
    pub input: usize,
    pub output: usize,
    /// The caller's line.
    pub place: &'static Location<'static>,
}

impl Operation {
    /// Whether rank `rank` of `size` can run it.
    pub fn check(&self, rank: u32, size: u32) -> Result<(), Error> {
        let Self { kind, input, output, .. } = *self;
        let (ranks, at_root) = (size as usize, self.root == Some(rank));
        let whole = |name, have, each: usize| {
            let needed = each.saturating_mul(ranks);
            (have != needed).then(|| {
                format!("the {name} holds {have} elements, but {size} ranks with {each} each need {needed}")
            })
        };
        let wrong = match (kind, self.root) {
            (_, Some(root)) if root >= size => {
                let role = if kind.is_point_to_point() { "peer" } else { "root" };
                Some(format!("{role} {root} is not among {size} ranks"))
            }
            _ if self.reduction == Some(ReduceOp::Average)
                && Pattern::of(self.data_type).is_none() =>
            {
                Some(format!("there is no average of {}", self.data_type))
            }
            (Op::AllGather, _) => whole("output", output, input),
            (Op::Gather, _) if at_root => whole("output", output, input),
            (Op::ReduceScatter, _) => whole("input", input, output),
            (Op::Scatter, _) if at_root => whole("input", input, output),
            (Op::AllToAll, _) if input != output || !input.is_multiple_of(ranks) => Some(format!(
                "input and output must hold the same multiple of {size} elements, not {input} and {output}"
            )),
            _ => None,
        };
        wrong.map_or(Ok(()), |why| Err(Error::Invalid(format!("{kind}: {why}"))))
    }

    /// Whether this rank's own data goes out. A receive buffer may hold anything.
    pub fn sends(&self, rank: u32) -> bool {
        match self.kind {
            Op::Broadcast | Op::Scatter => self.root == Some(rank) && self.input > 0,
            Op::Recv | Op::Barrier => false,
            _ => self.input > 0,
        }
    }

    /// What all ranks must agree on.
    pub fn signature(&self) -> Signature {
        let by_output = matches!(self.kind, Op::ReduceScatter | Op::Scatter | Op::Recv);
        let count = if by_output { self.output } else { self.input } as u64;
        Signature { op: self.kind, count, data_type: self.data_type, root: self.root }
    }
}
