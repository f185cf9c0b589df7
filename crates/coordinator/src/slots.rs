//! What each slot last said.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rankwarden_protocol::{
    Action, BundleId, Cause, Incident, Launcher, Process, Rank, RankEvidence, Report, Slot,
    Verdict, name_ranks,
};

/// Agents report each second. An older report may no longer be true, and counts as missing.
pub const FRESH: Duration = Duration::from_secs(4);

/// Why a slot can no longer take part, as the shell sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    /// `Preempted`; or, if its launcher died, `Crashed` or `OutOfMemory`.
    pub cause: Cause,
    /// Such as "pod a-1 was deleted".
    pub detail: String,
    /// Its node.
    pub node: Option<String>,
    /// What has become of its processes.
    pub fate: Fate,
    /// The exit code of a launcher that died.
    pub exit_code: Option<i32>,
}

/// What has become of a lost slot's processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// They have ended.
    Gone,
    /// They are being ended.
    Leaving,
    /// Their node is silent. They may be dead, or training on.
    Unreachable {
        /// Whether the cluster has given the node up.
        evicted: bool,
    },
}

impl Loss {
    fn is_certain(&self) -> bool {
        !matches!(self.fate, Fate::Unreachable { .. })
    }
}

/// Why a report was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejected {
    /// It, or a later one, has been taken before.
    Repeated,
    /// It speaks of ranks or a node that are not its slot's.
    Foreign,
}

#[derive(Debug)]
struct Heard {
    at: Duration,
    address: IpAddr,
    launcher: Launcher,
    ranks: Vec<RankEvidence>,
    sequence: u64,
    saved: BundleId,
}

#[derive(Debug, Default)]
pub struct Slots {
    heard: BTreeMap<Slot, Heard>,
    pub lost: BTreeMap<Slot, Loss>,
    /// Set by a report in which a launcher has changed, evidence is saved or a rank has ended.
    pub has_news: bool,
}

impl Slots {
    /// Keeps a report. A slot speaks only for its own ranks.
    pub fn hear(
        &mut self,
        slot: Slot,
        ranks_per_slot: u32,
        address: IpAddr,
        mut report: Report,
        at: Duration,
    ) -> Result<(), Rejected> {
        let is_own = |rank: &Rank| rank / ranks_per_slot == slot;
        if report.ranks.len() > ranks_per_slot as usize
            || !report.ranks.iter().all(|rank| is_own(&rank.rank))
        {
            return Err(Rejected::Foreign);
        }
        let old = self.heard.get(&slot);
        if old.is_some_and(|old| old.sequence > 0 && report.sequence <= old.sequence) {
            return Err(Rejected::Repeated);
        }
        let Some(launcher) = report.launcher else { return Ok(()) };
        if old.is_some_and(|old| old.address == address && old.launcher.attempt > launcher.attempt)
        {
            return Err(Rejected::Repeated);
        }
        for RankEvidence { clues, node, .. } in &mut report.ranks {
            // A rank's output may well quote another's, so such a clue is dropped and no more.
            clues.retain(|clue| clue.ranks.iter().all(is_own));
            clues
                .iter_mut()
                .for_each(|clue| _ = clue.node.take_if(|it| Some(&*it) != node.as_ref()));
        }
        report.ranks.sort_by_key(|rank| rank.rank);
        report.ranks.dedup_by_key(|rank| rank.rank);
        let Report { ranks, sequence, saved_bundle: saved, .. } = report;
        let new = Heard { at, address, launcher, ranks, sequence, saved };
        self.has_news |= old.is_none_or(|old| old.gist() != new.gist());
        self.heard.insert(slot, new);
        Ok(())
    }

    pub fn forget(&mut self, slot: Slot) {
        self.heard.remove(&slot);
    }

    /// Brings the ages of exits up to `now`, so that those of different slots can be compared.
    pub fn age_exits(&mut self, from: Duration, now: Duration) {
        for heard in self.heard.values_mut() {
            for rank in &mut heard.ranks {
                if let Process::Exited { since, .. } = &mut rank.process {
                    *since = since.saturating_add(now.saturating_sub(from.max(heard.at)));
                }
            }
        }
    }

    /// The evidence of `attempt` that still holds. An exit holds for ever.
    pub fn evidence(
        &self,
        attempt: u32,
        now: Duration,
    ) -> impl Iterator<Item = &RankEvidence> + Clone {
        self.heard.values().filter(move |heard| heard.launcher.attempt == attempt).flat_map(
            move |heard| {
                heard
                    .ranks
                    .iter()
                    .filter(move |rank| heard.is_fresh(now) || rank.process.exit().is_some())
            },
        )
    }

    /// The slots whose launcher was told to end.
    pub fn terminating(&self) -> impl Iterator<Item = Slot> {
        self.heard.iter().filter(|(_, heard)| heard.launcher.terminating).map(|(slot, _)| *slot)
    }

    /// The verdict on the slots that are surely lost or were told to end, if any are.
    pub fn loss(&self, ranks_per_slot: u32) -> Option<Verdict> {
        let mut losses = self.lost.clone();
        losses.retain(|_, loss| loss.is_certain());
        for slot in self.terminating() {
            let detail = "the launcher was told to end".into();
            losses.entry(slot).or_insert(Loss {
                cause: Cause::Preempted,
                detail,
                node: None,
                fate: Fate::Leaving,
                exit_code: None,
            });
        }
        verdict_on(&losses, ranks_per_slot)
    }

    /// The verdict on the slots whose node and agent are both silent, if any are.
    pub fn silence(&self, ranks_per_slot: u32, now: Duration) -> Option<Verdict> {
        let mut losses = self.lost.clone();
        losses.retain(|slot, _| self.is_silent(*slot, now));
        verdict_on(&losses, ranks_per_slot)
    }

    /// Whether one of this many slots has yet to be heard from, though nothing is known against it.
    pub fn is_any_unheard(&self, slots: u32) -> bool {
        (0..slots).any(|slot| !self.heard.contains_key(&slot) && !self.lost.contains_key(&slot))
    }

    fn is_silent(&self, slot: Slot, now: Duration) -> bool {
        self.lost.get(&slot).is_some_and(|loss| !loss.is_certain())
            && self.heard.get(&slot).is_none_or(|heard| !heard.is_fresh(now))
    }

    /// Whether the slot has said that it is done with all before `attempt`, and can start that.
    pub fn is_ready(&self, slot: Slot, attempt: u32, now: Duration) -> bool {
        let ready = |heard: &Heard| {
            let Launcher { empty, terminating, attempt: latest, .. } = heard.launcher;
            heard.is_fresh(now) && empty && !terminating && latest.saturating_add(1) >= attempt
        };
        !self.lost.contains_key(&slot) && self.heard.get(&slot).is_some_and(ready)
    }

    /// Whether the slot holds no process of `attempt` and will start none, or is past asking.
    pub fn has_stopped(&self, slot: Slot, attempt: u32, now: Duration) -> bool {
        let confirmed = |heard: &Heard| {
            heard.launcher.empty
                && (heard.launcher.attempt >= attempt || heard.launcher.terminating)
        };
        self.lost.get(&slot).is_some_and(|loss| loss.fate == Fate::Gone)
            || self.is_silent(slot, now)
            || self.heard.get(&slot).is_some_and(confirmed)
    }

    /// Whether the slot's agent is there, and has yet to save its evidence of `incident`.
    pub fn is_saving(&self, slot: Slot, incident: &Incident, now: Duration) -> bool {
        self.heard.get(&slot).is_some_and(|heard| {
            let is_behind = heard.saved < BundleId::of(incident);
            is_behind && heard.launcher.attempt == incident.attempt && heard.is_fresh(now)
        }) && self.lost.get(&slot).is_none_or(|loss| loss.fate != Fate::Gone)
    }

    /// Whether a launcher delays its stop, because a rank is writing a checkpoint.
    pub fn awaits_checkpoint(&self, now: Duration) -> bool {
        self.heard.values().any(|heard| heard.launcher.awaits_checkpoint && heard.is_fresh(now))
    }

    /// The attempt that the slot's launcher is at, and what its agent has saved.
    pub fn saved(&self, slot: Slot) -> Option<(u32, BundleId)> {
        self.heard.get(&slot).map(|heard| (heard.launcher.attempt, heard.saved))
    }

    pub fn launcher(&self, slot: Slot) -> Option<Launcher> {
        self.heard.get(&slot).map(|heard| heard.launcher)
    }

    /// Whether a rank of the slot has shown the communicator with this id.
    pub fn is_in(&self, slot: Slot, id: &str) -> bool {
        let ranks = self.heard.get(&slot).into_iter().flat_map(|heard| &heard.ranks);
        ranks.flat_map(|rank| &rank.comms).any(|comm| comm.id == id)
    }

    /// Where slot 0 offers to listen.
    pub fn master(&self) -> Option<SocketAddr> {
        let heard = self.heard.get(&0)?;
        Some(SocketAddr::new(heard.address, heard.launcher.free_port?))
    }
}

fn verdict_on(losses: &BTreeMap<Slot, Loss>, ranks_per_slot: u32) -> Option<Verdict> {
    let first = losses.values().min_by_key(|loss| loss.cause == Cause::Preempted)?;
    let alike = || losses.iter().filter(|(_, loss)| loss.cause == first.cause);
    let ranks: Vec<_> =
        alike().flat_map(|(slot, _)| slot * ranks_per_slot..(slot + 1) * ranks_per_slot).collect();
    let summary = format!("The job lost {}: {}.", name_ranks(&ranks), first.detail);
    let mut verdict = Verdict::new(first.cause, summary);
    for (slot, loss) in alike().take(4) {
        verdict.cite(format!("slot {slot}"), &loss.detail);
    }
    verdict.node = first.node.clone().filter(|_| alike().all(|(_, loss)| loss.node == first.node));
    // It is the host's memory that a container runs out of, and that can pass.
    Some(Verdict { culprit_ranks: ranks, action: Action::Restart, ..verdict })
}

impl Heard {
    fn gist(&self) -> impl PartialEq {
        let exits = self.ranks.iter().filter(|rank| rank.process.exit().is_some()).count();
        let failures = self.ranks.iter().filter(|rank| rank.failure.is_some()).count();
        let Launcher { attempt, empty, terminating, .. } = self.launcher;
        (attempt, empty, terminating, self.saved, exits, failures)
    }

    fn is_fresh(&self, now: Duration) -> bool {
        now.saturating_sub(self.at) <= FRESH
    }
}
