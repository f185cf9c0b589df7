//! A rank that is late again and again, in a job that goes on.
//!
//! All ranks leave a collective together, so the one that came last has spent the least time in it.
//! Only such lengths are compared, never two clocks. A rank that is late because it has itself waited
//! in another group is not named.

use std::time::Duration;

use rankwarden_protocol::{Cause, CommState, Op, RankEvidence, Verdict, Waited, format_duration};

use crate::cite::{MAX_CITED, subject_verb};
use crate::job::{Comm, Job, ranks_of};
use crate::{Finding, Urgency};

/// Less than this is jitter.
const LATE_MICROS: u64 = 25_000;
/// It must be late this often, and cost this share of the time.
const TIMES: usize = 5;
const SHARE: f64 = 0.08;

/// One rank in one communicator.
#[derive(Default)]
struct WaitTotals {
    /// When it came last by far: by how many microseconds.
    late: Vec<u64>,
    /// When another rank did: how much longer this one waited, in all.
    kept: u64,
    /// By how much it came after the median rank in all, jitter included.
    behind: u64,
    /// From the start of the first collective that was compared to the end of the last.
    span: Option<(u64, u64)>,
}

/// One of a rank's communicators.
struct RankGroup<'a> {
    comm: &'a Comm<'a>,
    state: &'a CommState,
    tally: WaitTotals,
}

struct Lateness<'a> {
    comm: &'a Comm<'a>,
    times: usize,
    micros: u64,
    share: f64,
    period: u64,
    ended: u64,
}

/// What is done with collectives whose end was not seen.
#[derive(Clone, Copy)]
enum Untimed {
    LeftOut,
    /// They last until the rank's next operation. That hides a rank which is slow just then. One that is
    /// quick just then seems late, but also waits in its next collective, and so is not named.
    AtTheirLongest,
}

impl Untimed {
    fn apply(self, waited: &Waited) -> Waited {
        match self {
            Self::LeftOut => *waited,
            Self::AtTheirLongest => {
                let micros = waited.micros.saturating_add(waited.untimed_micros.into());
                Waited { micros, untimed: 0, ..*waited }
            }
        }
    }
}

pub fn find(job: &Job) -> Option<Finding> {
    let samples = || job.comms.iter().flat_map(Comm::positions).flat_map(|(_, it)| &it.waited);
    if samples().next().is_none() || job.ranks.iter().any(|rank| rank.failure.is_some()) {
        return None;
    }
    find_with(job, Untimed::LeftOut).or_else(|| {
        // A block of collectives spans whole steps, which take equally long on every rank.
        let may_hide_waits = samples().any(|it| it.untimed != 0 && it.more == 0);
        may_hide_waits.then(|| find_with(job, Untimed::AtTheirLongest))?
    })
}

fn find_with(job: &Job, untimed: Untimed) -> Option<Finding> {
    let mut all: Vec<Vec<RankGroup>> = job.ranks.iter().map(|_| Vec::new()).collect();
    for comm in &job.comms {
        for (member, tally) in comm.members.iter().zip(tally(comm, untimed)) {
            all[member.index].push(RankGroup { comm, state: member.state, tally });
        }
    }
    let mut found = Vec::new();
    for (index, groups) in all.iter().enumerate() {
        let late = groups.iter().filter_map(|group| lateness(group.comm, &group.tally));
        let late = late.filter(|late| !is_pipeline(late.comm, &all, index));
        // What happened at start-up, in a group that has been quiet since, is over.
        let now = groups.iter().filter_map(|group| group.tally.span).map(|(_, ended)| ended).max();
        let late = late.filter(|late| Some(late.ended.saturating_add(3 * late.period)) >= now);
        let Some(worst) = late.max_by(|a, b| a.share.total_cmp(&b.share)) else { continue };
        if share_kept(job.ranks[index], groups, worst.period, untimed)
            .is_some_and(|kept| kept < worst.share / 3.)
        {
            found.push((job.ranks[index], worst));
        }
    }
    // Time in receives is not measured, so a rank with receives may be late because of another.
    let is_sure = !found.iter().any(|(rank, _)| {
        let positions = rank.comms.iter().filter_map(|comm| comm.position.as_ref());
        positions.flat_map(|position| position.peers.iter().flatten()).any(|peer| peer.receives > 0)
    });
    let (first, worst) = found.iter().max_by(|a, b| a.1.share.total_cmp(&b.1.share))?;

    let ranks = ranks_of(found.iter().map(|(rank, _)| *rank));
    let by = |late: &Lateness| format_duration(Duration::from_micros(late.micros));
    let summary = format!(
        "{} repeatedly late: rank {} by {} in group {}, which costs the job {:.0} % of its time.",
        subject_verb(&ranks, "arrives", "arrive"),
        first.rank,
        by(worst),
        worst.comm.name,
        100. * worst.share.min(1.)
    );
    let mut verdict = Verdict::new(Cause::Straggler, summary);
    verdict.group = Some(worst.comm.name.clone());
    for (rank, late) in found.iter().take(MAX_CITED) {
        let (rank, times) = (rank.rank, late.times);
        let detail = format!("rank {rank} came last {times} times, by {} in the median", by(late));
        verdict.cite(format!("collectives of group {}", late.comm.name), detail);
    }
    *if is_sure { &mut verdict.culprit_ranks } else { &mut verdict.suspect_ranks } = ranks;
    Some(Finding { lost_share: worst.share.min(1.), ..Finding::new(verdict, Urgency::Healthy) })
}

/// For each member: the share of the time by which it came after the median rank, and when the
/// last collective that was compared ended on its clock.
pub fn shares_behind(comm: &Comm) -> Vec<Option<(f64, u64)>> {
    let tallies = tally(comm, Untimed::LeftOut);
    // A late rank's own span leaves out the first wait for it.
    let length = tallies.iter().map(WaitTotals::length).max().unwrap_or(0).max(1);
    tallies.iter().map(|it| Some((it.behind as f64 / length as f64, it.span?.1))).collect()
}

/// The share of its time that others have kept this rank waiting, measured over at least
/// one `period` of its lateness. Where times cannot be compared, all of its own counts.
fn share_kept(
    rank: &RankEvidence,
    groups: &[RankGroup],
    period: u64,
    untimed: Untimed,
) -> Option<f64> {
    let share = |state: &CommState| {
        let waited = &state.position.as_ref()?.waited;
        let (Some(first), Some(last)) = (waited.first(), waited.last()) else { return Some(0.) };
        let tally = groups.iter().find(|group| group.comm.id == state.id).map(|group| &group.tally);
        let compared = tally.filter(|tally| tally.span.is_some());
        let unmatched = waited.iter().filter(|it| compared.is_none() || !needs_all(it.op));
        let long =
            unmatched.map(|it| untimed.apply(it).micros).filter(|micros| *micros >= LATE_MICROS);
        let share = |micros: f64, length: u64| micros / length.max(period).max(1) as f64;
        let length = last.at.saturating_sub(first.at).saturating_add(first.micros);
        let kept = compared.map_or(0., |it| share(it.kept as f64, it.length()));
        Some(kept + share(long.map(|it| it as f64).sum(), length))
    };
    rank.comms.iter().filter(|comm| comm.size > 1).map(share).sum()
}

/// For each member, over the collectives that all of them have timed.
fn tally(comm: &Comm, untimed: Untimed) -> Vec<WaitTotals> {
    let mut tallies: Vec<_> = comm.members.iter().map(|_| WaitTotals::default()).collect();
    let is_whole = comm.members.len() == comm.size;
    let Some((_, first)) = comm.positions().next().filter(|_| is_whole) else { return tallies };
    let key = |waited: &Waited| (waited.op, waited.seq, waited.more, untimed.apply(waited).untimed);
    let mut keys: Vec<_> = first.waited.iter().filter(|it| needs_all(it.op)).map(key).collect();
    keys.sort_unstable();
    keys.dedup();
    // Both passes go member by member, as the samples lie in memory.
    let (mut times, mut counts) = (vec![0; keys.len() * comm.size], vec![0; keys.len()]);
    // Samples come in order, so the key after the last one is nearly always right.
    let mut next = 0;
    let mut find = |waited: &Waited| {
        let guess = Some(next).filter(|at| keys.get(*at) == Some(&key(waited)));
        guess.or_else(|| keys.binary_search(&key(waited)).ok()).inspect(|at| next = at + 1)
    };
    for (earlier, (_, position)) in comm.positions().enumerate() {
        for waited in &position.waited {
            if let Some(at) = find(waited).filter(|at| counts[*at] == earlier) {
                times[at * comm.size + earlier] = untimed.apply(waited).micros;
                counts[at] += 1;
            }
        }
    }
    let least_and_usual = |(all, count): (&mut [u64], usize)| {
        let least = *all.iter().min().filter(|_| count == comm.size)?;
        Some((least, *all.select_nth_unstable(comm.size / 2).1))
    };
    let norms: Vec<_> = times.chunks_mut(comm.size).zip(counts).map(least_and_usual).collect();
    for (tally, (_, position)) in tallies.iter_mut().zip(comm.positions()) {
        for waited in &position.waited {
            let norm = find(waited).and_then(|at| norms[at]);
            norm.into_iter()
                .for_each(|(least, usual)| tally.add(&untimed.apply(waited), least, usual));
        }
    }
    tallies
}

fn lateness<'a>(comm: &'a Comm<'a>, tally: &WaitTotals) -> Option<Lateness<'a>> {
    let mut amounts = tally.late.clone();
    amounts.sort_unstable();
    let (times, micros) = (amounts.len(), *amounts.get(amounts.len() / 2)?);
    // By the median, so that one long pause counts for little.
    let share = micros as f64 * times as f64 / tally.length().max(1) as f64;
    let period = tally.length() / times as u64;
    let late = Lateness { comm, times, micros, share, period, ended: tally.span?.1 };
    (times >= TIMES && share >= SHARE).then_some(late)
}

/// Whether the group has a rank that this one exchanges data with. Pipeline stages may differ.
fn is_pipeline(comm: &Comm, all: &[Vec<RankGroup>], index: usize) -> bool {
    let is_member = |index: usize| all[index].iter().any(|group| group.comm.id == comm.id);
    all[index].iter().any(|own| {
        let peers = own.state.position.iter().flat_map(|position| position.peers.iter().flatten());
        let mut peers = peers.filter_map(|counts| own.comm.member(counts.peer));
        peers.any(|peer| peer.index != index && is_member(peer.index))
    })
}

fn needs_all(op: Op) -> bool {
    !op.has_root() && !op.is_point_to_point() && op != Op::Other
}

impl WaitTotals {
    /// `least` and `usual` are the shortest and the median time of all members in that collective.
    fn add(&mut self, waited: &Waited, least: u64, usual: u64) {
        let (began, ended) = (waited.at.saturating_sub(waited.micros), waited.at);
        self.span = Some(self.span.map_or((began, ended), |(a, b)| (a.min(began), b.max(ended))));
        let (kept, late) =
            (waited.micros.saturating_sub(least), usual.saturating_sub(waited.micros));
        self.behind = self.behind.saturating_add(late);
        if late >= LATE_MICROS && kept < late / 2 {
            self.late.push(late);
        } else if kept >= LATE_MICROS {
            self.kept = self.kept.saturating_add(kept);
        }
    }

    fn length(&self) -> u64 {
        self.span.map_or(0, |(began, ended)| ended - began)
    }
}
