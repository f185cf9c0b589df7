//! Takes back ends that were reported too early.
//!
//! NCCL reports a kernel's end when its first thread is done. In a ring that is the end. In a tree it
//! is when the rank has passed its data up, so a leaf "finishes" an all-reduce that its peers have not
//! even joined. Such a rank is taken to be still in it until every member has finished.

use std::borrow::Cow;
use std::collections::BTreeMap;

use rankwarden_protocol::{Collective, CommState, Position, RankEvidence, Unfinished};

use crate::waits::has_finished;

pub fn reopen<'a>(ranks: impl IntoIterator<Item = &'a RankEvidence>) -> Vec<Cow<'a, RankEvidence>> {
    let ranks: Vec<_> = ranks.into_iter().collect();
    let mut positions: BTreeMap<&str, Vec<&Position>> = BTreeMap::new();
    for comm in ranks.iter().flat_map(|rank| &rank.comms) {
        positions.entry(&comm.id).or_default().extend(&comm.position);
    }
    let mut known = BTreeMap::new();
    let mut is_open = |comm: &'a CommState| {
        let (it, order) = comm.position.as_ref()?.doubtful?;
        let is_anyone_short = || positions[&*comm.id].iter().any(|p| !has_finished(p, &it));
        let key = (&comm.id, it.signature.op, it.seq);
        known.entry(key).or_insert_with(is_anyone_short).then_some((it, order))
    };
    let mend = |rank: &'a RankEvidence| {
        let mut mended = Cow::Borrowed(rank);
        for (at, comm) in rank.comms.iter().enumerate() {
            if let Some((collective, order)) = is_open(comm) {
                mended.to_mut().comms[at]
                    .position
                    .iter_mut()
                    .for_each(|p| put_back(p, collective, order));
            }
        }
        mended
    };
    ranks.into_iter().map(mend).collect()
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
