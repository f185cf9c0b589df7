//! What the leader of a job with a range of sizes or with spares does about machines that come and go.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwarden_coordinator::{
    Config, Fate, Loss, Now, Phase, QuarantineDecision, REPORT_TTL, Record, SizeRange,
};
use rankwarden_protocol::{Report, Slot};

use super::coordinator::LocalCoordinator;
use super::roster::{self, Departure, Machine};

/// How long a restart waits for machines that are not ready, and how long a new one must be there before the job grows.
pub const SETTLE: Duration = Duration::from_secs(5);

impl LocalCoordinator {
    pub(super) fn is_elastic(&self) -> bool {
        self.coordinator.config().size.is_some()
    }

    /// Those that are not known to be dead.
    pub fn other_machines(&self) -> Vec<Machine> {
        let others = self.roster.machines.iter().filter(|(slot, _)| **slot != self.own);
        others
            .map(|(_, it)| it)
            .filter(|it| it.departure != Some(Departure::Gone))
            .cloned()
            .collect()
    }

    pub fn note_gone(&mut self, id: u64) {
        if let Some(slot) = self.roster.slot_of(id) {
            self.depart(slot, Departure::Gone);
        }
    }

    fn depart(&mut self, slot: Slot, departure: Departure) {
        if let Some(machine) = self.roster.machines.get_mut(&slot)
            && machine.departure.replace(departure.clone()) != Some(departure)
        {
            self.revision.serial += 1;
        }
    }

    /// Learns from a report before the coordinator gets it. An error says why its machine must leave.
    pub(super) fn inspect_report(&mut self, slot: Slot, report: &mut Report) -> Result<(), String> {
        let Some(machine) = self.roster.machines.get(&slot) else { return Ok(()) };
        if let Some(Departure::Removed(why)) = &machine.departure
            && !self.is_needed(slot)
        {
            return Err(format!("this machine is removed from the job. {why}"));
        }
        for rank in &mut report.ranks {
            rank.node = Some(machine.name.clone());
        }
        let (launcher, record) = (report.launcher.unwrap_or_default(), self.record());
        // An earlier leader has begun that attempt, and died before the others heard of it.
        if record.phase == Phase::Starting && launcher.attempt >= record.attempt {
            self.commit(Record { attempt: launcher.attempt + 1, ..record.clone() });
        }
        if launcher.terminating {
            self.depart(slot, Departure::Terminating);
        }
        Ok(())
    }

    /// Whether the slot belongs to an attempt that is not over.
    fn is_needed(&self, slot: Slot) -> bool {
        self.record().phase != Phase::Starting && !self.record().leaves_out(slot)
    }

    pub(super) fn has_quorum(&self, awake: Duration) -> bool {
        self.roster.has_quorum(self.record().members.as_deref().unwrap_or_default(), awake)
    }

    /// A new node 0 may have come back to a job that is running, and must give its leader time to call.
    /// A preflight check also waits for the spares, which may be needed as partners.
    pub(super) fn may_begin(&self, awake: Duration) -> bool {
        let are_all_here = self.roster.machines.len() == self.coordinator.config().slots as usize;
        let Config { size, policy, .. } = self.coordinator.config();
        let last_call = size.filter(|_| policy.node_check.preflight).map(|it| it.shrink_after);
        let wait = last_call.unwrap_or_default().max(SETTLE);
        let is_first = self.revision.term == 0 && self.record().members.is_none();
        let may_be_late = is_first && !are_all_here && awake < wait;
        !self.is_elastic() || self.has_quorum(awake) && !may_be_late
    }

    /// Nothing here makes a lost machine come back, so a restart does not wait for one.
    fn wait_only_for_present(&mut self, awake: Duration) {
        let (config, present) = (self.coordinator.config().clone(), self.roster.present(awake));
        let is_coming =
            |slot: &Slot| present.contains(slot) && self.roster.machines[slot].departure.is_none();
        let is_any_coming = self.coordinator.awaited_slots(self.now()).iter().any(is_coming)
            || self.refused_at.is_some_and(|at| awake - at < SETTLE);
        let shrink_after = if is_any_coming { SETTLE } else { Duration::ZERO };
        let size = config.size.map(|range| SizeRange { shrink_after, ..range });
        self.coordinator.configure(Config { size, ..config });
    }

    /// Frees the slots of machines that are lost for good, and returns all slots that cannot take part.
    pub(super) fn update_roster(&mut self, awake: Duration) -> BTreeMap<Slot, Loss> {
        if self.record().members.is_some() && self.record().phase == Phase::Starting {
            self.wait_only_for_present(awake);
        }
        // An agent does not report while it saves its evidence.
        let patience =
            if self.record().phase == Phase::Running { REPORT_TTL } else { 4 * REPORT_TTL };
        let mut losses = self.roster.losses(awake, Some(patience));
        let has_gone_on = self.record().phase == Phase::Running && self.has_quorum(awake);
        for (slot, loss) in &losses {
            let is_for_good = match loss.fate {
                Fate::Unreachable { evicted } => evicted && has_gone_on,
                fate => fate == Fate::Gone,
            };
            if is_for_good && !self.is_needed(*slot) {
                self.roster.machines.remove(slot);
                self.coordinator.forget(*slot);
                self.revision.serial += 1;
            }
        }
        let slots = 0..self.coordinator.config().slots;
        for slot in slots.filter(|slot| !self.roster.machines.contains_key(slot)) {
            losses.insert(slot, roster::loss(Fate::Gone, format!("slot {slot} has no machine")));
        }
        losses
    }

    /// Removes the machines that the latest incident blames, unless too few would be left.
    pub(super) fn remove_blamed(&mut self, now: Now) -> Option<Record> {
        let record = Some(self.record()).filter(|it| !it.blamed_nodes.is_empty())?.clone();
        let (present, nodes) = (self.roster.present(self.clock.read()), &record.blamed_nodes);
        let staying = self.roster.machines.iter();
        let staying = staying.filter(|(slot, it)| present.contains(slot) && it.departure.is_none());
        let (blamed, others): (Vec<_>, Vec<_>) =
            staying.map(|(slot, it)| (*slot, nodes.contains(&it.name))).partition(|it| it.1);
        let min = self.coordinator.config().size.map_or(0, |range| range.min);
        if others.len() < min as usize {
            tracing::warn!(
                "keeping {} despite the fault, because the job needs at least {min} nodes \
                 (--nnodes)",
                nodes.join(", ")
            );
            return Some(Record { blamed_nodes: Vec::new(), ..record });
        }
        tracing::warn!("removing {} from the job", nodes.join(", "));
        let check = record.node_check.as_ref().filter(|it| it.has_blamed(nodes));
        let incident = record.incident.as_ref().map(|it| &it.verdict.summary);
        let why = check.map(|it| &it.summary).or(incident).cloned().unwrap_or_default();
        for (slot, _) in blamed {
            self.depart(slot, Departure::Removed(why.clone()));
        }
        // If its `run` is started again, the job goes on avoiding it.
        let avoided = || QuarantineDecision::Declined("it is removed from the job".into());
        let decisions: Vec<_> = nodes.iter().map(|node| (node.clone(), avoided())).collect();
        Some(record.with_quarantine_decisions(&decisions, now))
    }
}
