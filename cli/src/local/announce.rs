//! What the leader tells the user, besides the incidents.

use rankwarden_coordinator::{CheckOutcome, CheckTrigger, Coordinator, Phase, Reason, Record};
use rankwarden_protocol::{Cause, Rank, Verdict};
use rankwarden_render::{headline, plain};

use super::JobHistory;
use super::roster::Roster;

/// A message names at most this many machines.
const MAX_NAMED: usize = 8;

#[derive(Default)]
pub struct Announcer {
    /// The suspicion that the user has been told of, and its deadline.
    told: Option<(Cause, Vec<Rank>, String)>,
    check_round: Option<u32>,
}

impl Announcer {
    /// Tells of what has changed from one record to the next.
    pub fn record(&mut self, old: &Record, new: &Record, roster: &Roster) {
        if let Some(check) = new.node_check.as_ref().filter(|_| new.node_check != old.node_check) {
            match (check.outcome, check.trigger) {
                (CheckOutcome::Pending, _) => {}
                (CheckOutcome::Passed, _) => {
                    tracing::info!("node check: {}", plain(&check.summary))
                }
                (_, CheckTrigger::IdleSpare) => {
                    tracing::warn!("a spare is not used: {}", plain(&check.summary));
                }
                _ => tracing::warn!("node check: {}", plain(&check.summary)),
            }
        }
        if let Some(slow) = new.slow_node.as_ref().filter(|_| new.slow_node != old.slow_node) {
            tracing::info!("{}", plain(&slow.describe()));
        }
        if let Some(rescue) = new.rescue.as_ref().filter(|_| new.rescue != old.rescue) {
            tracing::info!("{}", plain(&rescue.describe()));
        }
        // The agents tell of an incident only where they have ranks.
        let incident = new.incident.as_ref().filter(|_| new.incident != old.incident);
        if let Some(incident) =
            incident.filter(|_| old.phase == Phase::Checking && old.master.is_none())
        {
            tracing::warn!("{}", incident.decision);
        }
        if new.phase == old.phase {
            return;
        }
        self.told = None;
        match (new.phase, &new.members) {
            (Phase::Running, Some(members)) => {
                let machines = members.iter().filter_map(|slot| roster.machines.get(slot));
                let mut names: Vec<_> = machines.take(MAX_NAMED).map(|it| &*it.name).collect();
                names.extend((members.len() > MAX_NAMED).then_some("..."));
                let (attempt, count, names) =
                    (new.attempt, members.len(), plain(&names.join(", ")));
                let nodes = if count == 1 { "node" } else { "nodes" };
                tracing::info!("attempt {attempt} uses {count} {nodes}: {names}");
            }
            (Phase::Checking, _) => tracing::info!("testing the nodes"),
            (Phase::Stopping, _) if new.reason == Reason::Resizing => {
                tracing::info!("stopping the ranks, to restart them on more nodes");
            }
            _ => {}
        }
    }

    /// Tells of waits and stragglers. Each set of stragglers is told of once, and added to `history`.
    pub fn follow(&mut self, coordinator: &Coordinator, history: &mut JobHistory) {
        let round = coordinator.check_round();
        if std::mem::replace(&mut self.check_round, round) == Some(1) && round == Some(2) {
            tracing::info!("some nodes did not pass; testing them again");
        }
        // A crash or a mismatch is acted on in a moment, and told of then.
        let is_wait = coordinator.is_stalled();
        let deadline = coordinator.deadline_text().unwrap_or_default();
        match coordinator.suspicion().map(|it| (it, (it.cause, it.culprit_ranks.clone(), deadline)))
        {
            Some((verdict, named)) if is_wait && self.told.as_ref() != Some(&named) => {
                tracing::warn!("waiting, {} {}", headline(verdict), named.2);
                self.told = Some(named);
            }
            None if self.told.take().is_some() => tracing::info!("the wait is over"),
            _ => {}
        }
        let is_new = |new: &&Verdict| {
            history.stragglers.iter().all(|old| old.culprit_ranks != new.culprit_ranks)
        };
        if let Some(verdict) = coordinator.straggler().filter(is_new) {
            tracing::warn!("{}", headline(verdict));
            history.stragglers.push(verdict.clone());
        }
    }
}
