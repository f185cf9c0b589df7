//! Each rank's progress in each sequence of operations, sorted into panels.
//!
//! A job has thousands of groups but few kinds: tensor parallel, data parallel and so on. A rank is
//! in one group of a kind, so all groups of a kind can share one panel of the picture.

use std::collections::{BTreeMap, HashMap};

use rankwarden_protocol::{CommState, Moment, Op, Rank, RankEvidence, Signature, Unfinished};

use crate::Answer;
use crate::text::without_numbers;

/// Operations that are numbered together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Series {
    /// As in [`Lane::op`](rankwarden_protocol::Lane::op).
    Collectives(Option<Op>),
    PointToPoint,
}

/// What the groups of one panel have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PanelKind {
    name: String,
    size: u32,
    /// Tells apart a rank's groups that have the same name and size.
    nth: usize,
    pub series: Series,
}

/// One rank in one series of one communicator.
pub struct Strip<'a> {
    pub rank: Rank,
    pub comm: &'a CommState,
    /// How many it has issued.
    pub issued: u64,
    /// How many of those have finished, where ends are seen.
    pub finished: Option<u64>,
    /// How many are known to have finished, even where that of the rest is not.
    pub surely_finished: u64,
    /// The most that any rank of the communicator has issued.
    pub front: u64,
    pub moments: Vec<&'a Moment>,
    /// Signatures that its position gives.
    named: [Option<(u64, Signature)>; 2],
}

impl Strip<'_> {
    /// The operation at `seq`; of several, an unfinished one.
    pub fn moment(&self, seq: u64) -> Option<&Moment> {
        self.moments.iter().copied().filter(|m| m.seq == seq).min_by_key(|m| m.finished)
    }

    pub fn signatures(&self) -> impl Iterator<Item = (u64, Signature)> {
        let named = self.named.into_iter().flatten().filter(|_| self.moments.is_empty());
        self.moments.iter().map(|moment| (moment.seq, moment.signature)).chain(named)
    }

    /// The first operation that it has not finished, if it or a peer has issued one.
    pub fn held_at(&self) -> Option<u64> {
        Some(self.finished.unwrap_or(self.issued)).filter(|seq| *seq < self.front)
    }
}

/// Each panel's strips, sorted by rank.
pub fn panels<'a>(answer: &Answer<'a>) -> BTreeMap<PanelKind, Vec<Strip<'a>>> {
    let mut fronts: HashMap<&str, BTreeMap<Series, u64>> = HashMap::new();
    for rank in &answer.case.ranks {
        for (comm, moments) in by_comm(answer, rank) {
            let front = fronts.entry(&comm.id).or_default();
            let lanes = comm.position.iter().flat_map(|position| &position.lanes);
            let lanes = lanes.map(|lane| (Series::Collectives(lane.op), lane.issued));
            let moments = moments.iter().map(|m| (series_of(comm, m), m.seq.saturating_add(1)));
            for (series, issued) in lanes.chain(moments).filter(|(_, issued)| *issued > 0) {
                let most = front.entry(series).or_default();
                *most = issued.max(*most);
            }
        }
    }

    let mut panels: BTreeMap<PanelKind, Vec<Strip>> = BTreeMap::new();
    for rank in &answer.case.ranks {
        let mut seen = HashMap::new();
        for (comm, moments) in by_comm(answer, rank) {
            let name = without_numbers(comm.name.as_deref().unwrap_or_default());
            let nth = *seen.entry((name.clone(), comm.size)).and_modify(|n| *n += 1).or_insert(0);
            if comm.position.is_none() && moments.is_empty() {
                continue;
            }
            for (&series, &front) in &fronts[comm.id.as_str()] {
                let own = moments.iter().copied().filter(|m| series_of(comm, m) == series);
                let kind = PanelKind { name: name.clone(), size: comm.size, nth, series };
                let strip = strip(rank.rank, comm, series, front, own.collect());
                panels.entry(kind).or_default().push(strip);
            }
        }
    }
    panels
}

fn by_comm<'a>(
    answer: &Answer<'a>,
    rank: &'a RankEvidence,
) -> impl Iterator<Item = (&'a CommState, Vec<&'a Moment>)> {
    let mut moments = vec![Vec::new(); rank.comms.len()];
    for moment in answer.moments(rank.rank) {
        if let Some(own) = moments.get_mut(moment.comm as usize) {
            own.push(moment);
        }
    }
    rank.comms.iter().zip(moments)
}

fn series_of(comm: &CommState, moment: &Moment) -> Series {
    let op = moment.signature.op;
    if op.is_point_to_point() {
        return Series::PointToPoint;
    }
    let mut lanes = comm.position.iter().flat_map(|position| &position.lanes);
    Series::Collectives(lanes.any(|lane| lane.op == Some(op)).then_some(op))
}

fn strip<'a>(
    rank: Rank,
    comm: &'a CommState,
    series: Series,
    front: u64,
    moments: Vec<&'a Moment>,
) -> Strip<'a> {
    let recorded = moments.iter().map(|moment| moment.seq.saturating_add(1)).max().unwrap_or(0);
    let unfinished = moments.iter().filter(|m| !m.finished).map(|moment| moment.seq).min();
    let (Series::Collectives(op), Some(position)) = (series, &comm.position) else {
        // Sends and receives are numbered by each rank for itself.
        let front = if series == Series::PointToPoint { recorded } else { front };
        let (issued, finished, named) = (recorded, unfinished.or(Some(recorded)), [None; 2]);
        return Strip { rank, comm, issued, finished, surely_finished: 0, front, moments, named };
    };
    let lane = position.lanes.iter().find(|lane| lane.op == op);
    let issued = position.issued(op).max(recorded);
    let last = lane.and_then(|lane| Some((lane.issued.checked_sub(1)?, lane.last?)));
    let (finished, oldest) = match position.unfinished {
        Unfinished::Nothing => (Some(issued), None),
        Unfinished::Oldest(oldest) if op.is_none_or(|op| op == oldest.signature.op) => {
            let is_ours = !oldest.signature.op.is_point_to_point();
            (is_ours.then_some(oldest.seq), is_ours.then_some((oldest.seq, oldest.signature)))
        }
        _ => (None, None),
    };
    let finished = finished.or(unfinished).or((recorded == issued).then_some(issued));
    let named = [oldest, last.filter(|last| Some(*last) != oldest)];
    let surely_finished = lane.map_or(0, |lane| lane.finished);
    Strip { rank, comm, issued, finished, surely_finished, front, moments, named }
}
