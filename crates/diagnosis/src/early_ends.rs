//! Reopens collectives whose end was reported too early.
//!
//! NCCL reports a kernel's end when its first thread is done. In a ring that is the end. In a tree it
//! is when the rank has passed its data up, so a leaf "finishes" an all-reduce that its peers have not
//! even joined. Such a rank is taken to be still in it while a member is known not to have finished,
//! unless its GPU is seen to be free.

use std::collections::BTreeMap;

use rankwarden_protocol::{Collective, CommState, GpuState, Position, Unfinished};

use crate::job::Job;
use crate::waits::{has_finished, has_issued};

/// A member's state, with its last collective unfinished again.
pub struct Reopened {
    /// Its place in `Job::comms`, and then in `Comm::members`.
    at: (usize, usize),
    state: CommState,
}

pub fn reopen(job: &Job) -> Vec<Reopened> {
    let mut reopened = Vec::new();
    for (comm_at, comm) in job.comms.iter().enumerate() {
        let mut is_open = BTreeMap::new();
        for (member_at, member) in comm.members.iter().enumerate() {
            let doubtful = member.state.position.as_ref().and_then(|position| position.doubtful);
            let Some((it, order)) = doubtful else { continue };
            let is_anyone_short = || comm.positions().any(|(_, p)| is_short_of(p, &it));
            if member.evidence.gpu != Some(GpuState::Free)
                && *is_open.entry((it.signature.op, it.seq)).or_insert_with(is_anyone_short)
            {
                let mut state = member.state.clone();
                state.position.iter_mut().for_each(|position| put_back(position, it, order));
                reopened.push(Reopened { at: (comm_at, member_at), state });
            }
        }
    }
    reopened
}

/// An end that is not seen, or that was lost long ago, is no sign of a stall.
fn is_short_of(position: &Position, collective: &Collective) -> bool {
    match position.unfinished {
        Unfinished::Unseen => !has_issued(position, collective),
        _ => !has_finished(position, collective),
    }
}

/// Only the job's communicators change, so rules must read what is unfinished from those.
pub fn apply<'a>(mut job: Job<'a>, reopened: &'a [Reopened]) -> Job<'a> {
    for Reopened { at: (comm, member), state } in reopened {
        job.comms[*comm].members[*member].state = state;
    }
    job
}

fn put_back(position: &mut Position, collective: Collective, order: u64) {
    let was_through = position.unfinished == Unfinished::Nothing;
    for lane in &mut position.lanes {
        if lane.op == Some(collective.signature.op) {
            lane.finished = collective.seq;
        } else if was_through {
            lane.finished = lane.issued;
        }
    }
    position.unfinished = Unfinished::Oldest(collective);
    (position.order, position.started) = (Some(order), Some(true));
}
