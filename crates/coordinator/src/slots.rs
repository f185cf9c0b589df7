//! What each slot last said.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rankwarden_protocol::{
    Cause, Launcher, Process, RankEvidence, Report, Slot, Verdict, name_ranks,
};

/// Agents report each second. An older report may no longer be true, and counts as missing.
pub const FRESH: Duration = Duration::from_secs(4);

/// Why a slot can no longer take part, as the shell sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    /// `Preempted`, or `Crashed` if its launcher died.
    pub cause: Cause,
    /// Such as "pod a-1 was deleted".
    pub detail: String,
    /// Its node.
    pub node: Option<String>,
    /// Whether its processes are known to have ended.
    pub gone: bool,
}

#[derive(Debug)]
struct Heard {
    at: Duration,
    address: IpAddr,
    launcher: Launcher,
    ranks: Vec<RankEvidence>,
}

#[derive(Debug, Default)]
pub struct Slots {
    heard: BTreeMap<Slot, Heard>,
    pub lost: BTreeMap<Slot, Loss>,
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
    ) {
        let Some(launcher) = report.launcher else { return };
        if self
            .heard
            .get(&slot)
            .is_some_and(|old| old.address == address && old.launcher.attempt > launcher.attempt)
        {
            return;
        }
        report.ranks.retain(|rank| rank.rank / ranks_per_slot == slot);
        report.ranks.sort_by_key(|rank| rank.rank);
        report.ranks.dedup_by_key(|rank| rank.rank);
        self.heard.insert(slot, Heard { at, address, launcher, ranks: report.ranks });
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

    /// The verdict on the slots that are lost or were told to end, if any are.
    pub fn loss(&self, ranks_per_slot: u32) -> Option<Verdict> {
        let mut losses = self.lost.clone();
        for slot in self.terminating() {
            let detail = "the launcher was told to end".into();
            losses.entry(slot).or_insert(Loss {
                cause: Cause::Preempted,
                detail,
                node: None,
                gone: false,
            });
        }
        let first = losses.values().min_by_key(|loss| loss.cause != Cause::Crashed)?;
        let alike = || losses.iter().filter(|(_, loss)| loss.cause == first.cause);
        let ranks: Vec<_> = alike()
            .flat_map(|(slot, _)| slot * ranks_per_slot..(slot + 1) * ranks_per_slot)
            .collect();
        let summary = format!("The job lost {}: {}.", name_ranks(&ranks), first.detail);
        let mut verdict = Verdict::new(first.cause, summary);
        for (slot, loss) in alike().take(4) {
            verdict.cite(format!("slot {slot}"), &loss.detail);
        }
        verdict.node =
            first.node.clone().filter(|_| alike().all(|(_, loss)| loss.node == first.node));
        Some(Verdict { culprit_ranks: ranks, ..verdict })
    }

    /// Whether the slot has said that it can start an attempt.
    pub fn is_ready(&self, slot: Slot, now: Duration) -> bool {
        let ready = |heard: &Heard| {
            heard.is_fresh(now) && heard.launcher.empty && !heard.launcher.terminating
        };
        !self.lost.contains_key(&slot) && self.heard.get(&slot).is_some_and(ready)
    }

    /// Whether the slot is known to hold no process of `attempt`, and will start none.
    pub fn has_stopped(&self, slot: Slot, attempt: u32) -> bool {
        let confirmed = |heard: &Heard| {
            heard.launcher.empty
                && (heard.launcher.attempt >= attempt || heard.launcher.terminating)
        };
        self.lost.get(&slot).is_some_and(|loss| loss.gone)
            || self.heard.get(&slot).is_some_and(confirmed)
    }

    /// Where slot 0 offers to listen.
    pub fn master(&self) -> Option<SocketAddr> {
        let heard = self.heard.get(&0)?;
        Some(SocketAddr::new(heard.address, heard.launcher.free_port?))
    }
}

impl Heard {
    fn is_fresh(&self, now: Duration) -> bool {
        now.saturating_sub(self.at) <= FRESH
    }
}
