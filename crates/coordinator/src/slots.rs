//! The latest report of each slot.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use rankwarden_protocol::{
    BundleId, DiscoveredRanks, Exit, Launcher, MAX_RANKS, MAX_RANKS_PER_SLOT, PROTOCOL_VERSION,
    Process, Rank, RankEvidence, Report, Rescue, Slot, TestReport, Version, sorted_ranks,
};

use crate::membership::Claim;
use crate::timing::REPORT_TTL;

/// Why a report was not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejected {
    /// It, or a later one, has been accepted before.
    Repeated,
    /// It names ranks or a node that are not its slot's.
    Foreign,
}

#[derive(Debug)]
pub struct SlotReport {
    pub launcher: Launcher,
    pub address: Option<IpAddr>,
    pub ranks: Vec<RankEvidence>,
    pub discovered: Option<DiscoveredRanks>,
    pub claim: Option<Claim>,
    pub saved: BundleId,
    pub version: Version,
    pub test: Option<TestReport>,
    pub rescue: Option<Rescue>,
    received_at: Duration,
    boot: u64,
    sequence: u64,
}

#[derive(Debug, Default)]
pub struct Slots {
    reports: BTreeMap<Slot, SlotReport>,
    /// Counts the changes of claims.
    serial: u64,
    /// Set by a report in which a launcher has changed, evidence is saved or a rank has ended.
    pub has_changes: bool,
    /// Set by a report that may change the membership.
    pub has_new_claims: bool,
}

impl Slots {
    /// Keeps a report. Unless it has discovered ranks, it may name only the slot's `planned` ones.
    pub fn insert(
        &mut self,
        slot: Slot,
        planned: Option<Range<Rank>>,
        address: Option<IpAddr>,
        mut report: Report,
        received_at: Duration,
    ) -> Result<(), Rejected> {
        let own = match (&report.discovered, planned) {
            (Some(discovered), _) => discovered_ranks(&report.ranks, discovered)?,
            (None, Some(planned)) => planned.collect(),
            (None, None) => return Err(Rejected::Foreign),
        };
        keep_to(&own, &mut report.ranks)?;
        let Report { version, launcher, ranks, discovered, test, rescue, boot, sequence, .. } =
            report;
        let old = self.reports.get_mut(&slot);
        if old.as_ref().is_some_and(|old| old.boot == boot && old.sequence >= sequence) {
            return Err(Rejected::Repeated);
        }
        let Some(launcher) = launcher else { return Ok(()) };
        // A launcher never goes back to an earlier attempt.
        let same = old.as_ref().filter(|old| address.is_some() && old.address == address);
        if same.is_some_and(|old| old.launcher.attempt > launcher.attempt) {
            return Err(Rejected::Repeated);
        }
        let old_progress = old.as_ref().map(|old| old.progress());
        let old = old.filter(|old| old.launcher.attempt == launcher.attempt);
        self.has_new_claims |= old.is_none();
        let claim = match (old.and_then(|old| old.claim.take()), &discovered) {
            (Some(claim), Some(new)) if claim.is_for(new.world_size, &own) => Some(claim),
            (None, None) => None,
            (earlier, new) => {
                (self.serial, self.has_new_claims) = (self.serial + 1, true);
                new.as_ref()
                    .map(|it| Claim::new(it.world_size, &own, earlier.as_ref(), self.serial))
            }
        };
        let saved = report.saved_bundle;
        let new = SlotReport {
            launcher,
            address,
            ranks,
            discovered,
            claim,
            saved,
            version,
            test,
            rescue,
            received_at,
            boot,
            sequence,
        };
        self.has_changes |= old_progress != Some(new.progress());
        self.reports.insert(slot, new);
        Ok(())
    }

    pub fn remove(&mut self, slot: Slot) {
        self.has_new_claims |= self.reports.remove(&slot).is_some();
    }

    pub fn get(&self, slot: Slot) -> Option<&SlotReport> {
        self.reports.get(&slot)
    }

    pub fn get_mut(&mut self, slot: Slot) -> Option<&mut SlotReport> {
        self.reports.get_mut(&slot)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Slot, &SlotReport)> {
        self.reports.iter().map(|(slot, report)| (*slot, report))
    }

    pub fn of_attempt(&self, attempt: u32) -> impl Iterator<Item = (Slot, &SlotReport)> {
        self.iter().filter(move |(_, report)| report.launcher.attempt == attempt)
    }

    /// The slots whose launcher got a signal to terminate.
    pub fn terminating(&self) -> impl Iterator<Item = Slot> {
        self.iter().filter(|(_, report)| report.launcher.terminating).map(|(slot, _)| slot)
    }

    /// Brings the ages of exits up to `now`, so that those of different slots can be compared.
    pub fn age_exits(&mut self, from: Duration, now: Duration) {
        for report in self.reports.values_mut() {
            for rank in &mut report.ranks {
                if let Process::Exited { since, .. } = &mut rank.process {
                    *since = since.saturating_add(now.saturating_sub(from.max(report.received_at)));
                }
            }
        }
    }
}

/// The ranks that a report claims, sorted.
fn discovered_ranks(
    reported: &[RankEvidence],
    discovered: &DiscoveredRanks,
) -> Result<Vec<Rank>, Rejected> {
    let vanished = discovered.vanished.iter().copied();
    let ranks: Vec<_> = reported.iter().map(|it| it.rank).chain(vanished).collect();
    let fits = ranks.len() <= MAX_RANKS_PER_SLOT as usize
        && discovered.world_size <= MAX_RANKS
        && ranks.iter().all(|rank| *rank < discovered.world_size);
    if fits { Ok(sorted_ranks(ranks)) } else { Err(Rejected::Foreign) }
}

/// Sorts the evidence, and makes sure that it is only about the slot's `own` ranks and node.
fn keep_to(own: &[Rank], ranks: &mut Vec<RankEvidence>) -> Result<(), Rejected> {
    let is_own = |rank: &Rank| own.binary_search(rank).is_ok();
    if ranks.len() > own.len() || !ranks.iter().all(|it| is_own(&it.rank)) {
        return Err(Rejected::Foreign);
    }
    for RankEvidence { clues, node, .. } in ranks.iter_mut() {
        // A rank's output may well quote another's, so such a clue is only dropped.
        clues.retain(|clue| clue.ranks.iter().all(is_own));
        for clue in clues.iter_mut().filter(|clue| clue.node != *node) {
            clue.node = None;
        }
    }
    ranks.sort_by_key(|it| it.rank);
    ranks.dedup_by_key(|it| it.rank);
    Ok(())
}

impl SlotReport {
    /// Whether its agent speaks another protocol version, so that only the stable part is known.
    pub fn is_incompatible(&self) -> bool {
        self.version != PROTOCOL_VERSION
    }

    /// Where it offers to listen.
    pub fn offered_address(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address?, self.launcher.free_port?))
    }

    pub fn is_fresh(&self, now: Duration) -> bool {
        now.saturating_sub(self.received_at) <= REPORT_TTL
    }

    /// The evidence that still holds. An exit holds for ever.
    pub fn evidence(&self, now: Duration) -> impl Iterator<Item = &RankEvidence> {
        let is_fresh = self.is_fresh(now);
        self.ranks.iter().filter(move |rank| is_fresh || rank.process.exit().is_some())
    }

    pub fn has_failed_rank(&self) -> bool {
        let has_failed =
            |it: &RankEvidence| it.process.exit().is_some_and(|it| it != Exit::SUCCESS);
        self.ranks.iter().any(|it| it.failure.is_some() || has_failed(it))
    }

    /// Whether its command may yet deal with a failure of its ranks.
    pub fn may_recover(&self) -> bool {
        self.discovered.as_ref().is_some_and(|it| it.command_may_recover)
    }

    /// Whether any of its ranks has shown the communicator with this id.
    pub fn has_communicator(&self, id: &str) -> bool {
        self.ranks.iter().flat_map(|rank| &rank.comms).any(|comm| comm.id == id)
    }

    /// A change of this may call for a decision at once.
    fn progress(&self) -> impl PartialEq + use<> {
        let exits = self.ranks.iter().filter(|rank| rank.process.exit().is_some()).count();
        let failures = self.ranks.iter().filter(|rank| rank.failure.is_some()).count();
        let Launcher { attempt, empty, terminating, .. } = self.launcher;
        let test = self.test.as_ref().map(|it| (it.id, it.result.is_some()));
        let of_ranks = (exits, failures, self.may_recover(), self.rescue.is_some());
        (attempt, empty, terminating, self.saved, of_ranks, test)
    }
}
