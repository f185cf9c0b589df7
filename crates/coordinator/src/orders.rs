//! What each slot is told. It follows from the committed record, and from nothing undecided.

use rankwarden_protocol::{
    BundleId, Cause, Directive, Incident, Launcher, Order, PROTOCOL_VERSION, Plan, Save, Slot,
    StopKind, Wants,
};

use crate::requests::DUMP_WITHIN;
use crate::{Config, Coordinator, Phase, Reason, Record};

/// Of the culprits' slots, of the suspects', and of the job's first, this many each send their files.
const UPLOADERS: usize = 4;
/// The most slots that are asked to send their files of one incident.
pub const MAX_UPLOADS: usize = 3 * UPLOADERS;

impl Coordinator {
    /// What the slot should be doing.
    pub fn directive(&self, slot: Slot) -> Directive {
        let Record { phase, attempt, master, .. } = self.record;
        let Config { slots, ranks_per_slot, .. } = self.config;
        let max_restarts = self.config.policy.max_restarts;
        let (at, saved) = self.slots.saved(slot).unwrap_or_default();
        let incident = self.record.incident.as_ref().filter(|incident| {
            incident.attempt == at
                && (incident.stops_ranks() || self.record.reason != Reason::Recovered)
        });
        let order = match (phase, master) {
            (Phase::Running | Phase::Stopping, _) if self.config.attached.is_some() => {
                Order::Watch { attempt }
            }
            _ if self.config.attached.is_some() => Order::Wait,
            (Phase::Running, Some(master)) => Order::Run(Plan {
                attempt,
                slot,
                slots,
                first_rank: slot * ranks_per_slot,
                local_world_size: ranks_per_slot,
                world_size: self.config.world_size(),
                master,
                max_restarts,
            }),
            (Phase::Running | Phase::Suspended, _) => Order::Wait,
            (Phase::Starting | Phase::Stopping, _) => Order::Stop {
                attempt: attempt.saturating_sub((phase == Phase::Starting).into()),
                grace: self.config.preemption_grace,
                how: self.stop_kind(),
            },
            (Phase::Succeeded | Phase::Failed, _) => {
                Order::Exit { success: phase == Phase::Succeeded }
            }
        };
        let save = incident
            .filter(|it| saved < BundleId::of(it))
            .map(|it| Box::new(Save { incident: it.clone(), upload: self.uploads(slot, it) }));
        let Wants { stacks, histories, output, .. } = &self.attempt.suspicion.wants;
        let own = slot * ranks_per_slot..(slot + 1) * ranks_per_slot;
        let is_gathering = self.attempt.gathering_since.is_some();
        let dump = self.record.dump.as_ref().map(|dump| &dump.incident);
        let dump = dump
            .filter(|it| self.decided_at.since(it.acted_at) < DUMP_WITHIN)
            .map(|it| Box::new(Save { incident: it.clone(), upload: self.uploads(slot, it) }));
        let wants = Wants {
            stacks: own.filter(|rank| is_gathering || stacks.binary_search(rank).is_ok()).collect(),
            // An agent that is asked for any reports five times as often.
            histories: histories.iter().filter(|id| self.slots.is_in(slot, id)).cloned().collect(),
            output: *output,
            times: self.attempt.stragglers.wants_times,
        };
        Directive { version: PROTOCOL_VERSION, order, wants, save, dump }
    }

    /// Whether the slot holds no process, and `directive` gives it nothing to start, stop, save or
    /// show. It then has nothing to report until it is told something else.
    pub fn leaves_idle(&self, slot: Slot, directive: &Directive) -> bool {
        let Directive { order, wants, save, dump, .. } = directive;
        let attempt = match order {
            Order::Run(Plan { attempt, .. }) | Order::Stop { attempt, .. } => attempt,
            _ => return false,
        };
        let is_done = |it: Launcher| it.empty && !it.terminating && it.attempt >= *attempt;
        let asks = save.is_some() || dump.is_some() || !wants.histories.is_empty();
        self.slots.launcher(slot).is_some_and(is_done) && !asks
    }

    /// The ids of the communicators whose recent collectives are asked for.
    pub fn wanted_histories(&self) -> &[String] {
        &self.attempt.suspicion.wants.histories
    }

    /// Whether the slot is one of the few that send their files of `incident` to the operator.
    fn uploads(&self, slot: Slot, incident: &Incident) -> bool {
        let size = self.config.ranks_per_slot;
        let is_among = |ranks: &[u32]| {
            let slots = ranks.chunk_by(|a, b| a / size == b / size);
            slots.take(UPLOADERS).any(|ranks| ranks[0] / size == slot)
        };
        (slot as usize) < UPLOADERS
            || is_among(&incident.verdict.culprit_ranks)
            || is_among(&incident.verdict.suspect_ranks)
    }

    fn stop_kind(&self) -> StopKind {
        let Record { reason, incident, .. } = &self.record;
        match reason {
            Reason::HungInShutdown => StopKind::Finished,
            Reason::Suspended | Reason::DeadlineExceeded | Reason::RestartRequested => {
                StopKind::Planned
            }
            _ if incident.as_ref().is_some_and(|it| it.verdict.cause == Cause::Preempted) => {
                StopKind::Planned
            }
            _ => StopKind::Fault,
        }
    }
}
