//! Finds the line of code that has made a collective call.
//!
//! NCCL's plugin and PyTorch number collectives differently, so a call is known by what it asked for.
//! If several lines have asked for the same, each is given.

use rankwarden_protocol::{Frame, Op, RankEvidence, Signature};

/// With more candidate lines than this, none is given.
const MAX_LINES: usize = 3;

pub fn describe(rank: &RankEvidence, call: Signature) -> Option<String> {
    let mut lines: Vec<&Frame> = Vec::new();
    for site in rank.call_sites.iter().filter(|site| may_be(call, site.signature)) {
        if !lines.contains(&&site.frame) {
            lines.push(&site.frame);
        }
    }
    let lines: Vec<_> = lines.iter().map(|line| format!("{}:{}", line.file, line.line)).collect();
    (1..=MAX_LINES).contains(&lines.len()).then(|| lines.join(" or "))
}

/// Whether a source can have seen PyTorch's call `made` as `seen`.
fn may_be(seen: Signature, made: Signature) -> bool {
    match (seen.op, made.op) {
        (Op::AllReduce, Op::Barrier) => seen.count <= 1,
        (one, other) if one != other => false,
        _ if seen.count == 0 || made.count == 0 => true,
        // NCCL counts one rank's part of these, and PyTorch all parts.
        (Op::AllGather | Op::ReduceScatter, _) => {
            made.bytes().zip(seen.bytes()).is_none_or(|(all, part)| all.is_multiple_of(part))
        }
        _ => seen.bytes() == made.bytes(),
    }
}
