//! What each slot is told. Apart from tests, which change nothing, it follows from the committed record.

use std::collections::BTreeSet;

use rankwarden_protocol::{
    Action, BundleId, Cause, Directive, Incident, Launcher, Order, Plan, Rank, Save, Slot,
    StopKind, Wants,
};

use crate::attached::Admission;
use crate::machine::Coordinator;
use crate::record::{Phase, Reason, Record};
use crate::requests::DUMP_WITHIN;
use crate::spares::FIRST_SPARE;

/// Of the culprits' slots, of the suspects', and of the job's first, this many each send their files.
const UPLOADERS: usize = 4;
/// The most slots that are asked to send their files of one incident.
pub const MAX_UPLOADS: usize = 3 * UPLOADERS;

impl Coordinator {
    /// What the slot should be doing.
    pub fn directive(&self, slot: Slot) -> Directive {
        let (order, report) = (self.order(slot), self.slots.get(slot));
        let rescue = self.record.rescue_order(&order).filter(|_| slot < FIRST_SPARE);
        let directive = Directive { order, rescue, ..Directive::default() };
        let Some(report) = report.filter(|_| self.gives_evidence(slot)) else { return directive };
        let save = |incident: &Incident| {
            Box::new(Save { incident: incident.clone(), upload: self.uploads(slot, incident) })
        };
        let incident = self.record.incident.as_ref().filter(|it| {
            let is_current = it.stops_ranks() || self.record.reason != Reason::Recovered;
            is_current && it.attempt == report.launcher.attempt && report.saved < BundleId::of(it)
        });
        let dump = self.record.dump.as_ref().map(|dump| &dump.incident);
        let dump = dump.filter(|it| self.decided_at.since(it.acted_at) < DUMP_WITHIN);
        let Wants { stacks, histories, output, .. } = &self.attempt.suspicion.wants;
        let wants_stack = |rank: &Rank| {
            self.attempt.gathering_since.is_some() || stacks.binary_search(rank).is_ok()
        };
        let wants = Wants {
            stacks: self.membership.ranks_of(slot).iter().copied().filter(wants_stack).collect(),
            // An agent that is asked for any reports five times as often.
            histories: histories.iter().filter(|id| report.has_communicator(id)).cloned().collect(),
            output: *output,
            times: self.attempt.stragglers.wants_times,
        };
        Directive { wants, save: incident.map(save), dump: dump.map(save), ..directive }
    }

    /// Whether the slot's agent understands requests for evidence, and its ranks are the job's.
    fn gives_evidence(&self, slot: Slot) -> bool {
        let is_member = || self.has_joined(slot) && !self.membership.outsiders.contains(&slot);
        let is_left_out = self.view(self.decided_at).is_left_out(slot);
        !self.is_incompatible(slot)
            && !is_left_out
            && (!self.config.recovery.is_by_owner() || is_member())
    }

    fn is_incompatible(&self, slot: Slot) -> bool {
        self.slots.get(slot).is_some_and(|report| report.is_incompatible())
    }

    fn order(&self, slot: Slot) -> Order {
        let Record { phase, attempt, .. } = self.record;
        if self.config.recovery.is_by_owner() {
            let is_member =
                matches!(phase, Phase::Running | Phase::Stopping) && self.gives_evidence(slot);
            let may_join = || {
                self.attempt.admission == Admission::Open
                    && self.view(self.decided_at).fits_in(slot)
            };
            return if is_member || may_join() { Order::Watch { attempt } } else { Order::Wait };
        }
        if let Some(test) = self.search.as_ref().and_then(|search| search.order(slot)) {
            return Order::Test(test);
        }
        let stop = |attempt| Order::Stop {
            attempt,
            grace: self.config.preemption_grace,
            how: StopKind::Planned,
            is_last: false,
        };
        match phase {
            _ if slot >= FIRST_SPARE => stop(0),
            Phase::Running if self.view(self.decided_at).is_left_out(slot) => stop(attempt),
            // The attempt after a preflight check keeps its number.
            Phase::Checking => stop(attempt - u32::from(self.record.master.is_none())),
            Phase::Running if !self.is_incompatible(slot) => {
                self.plan(slot).map_or(Order::Wait, Order::Run)
            }
            Phase::Running | Phase::Suspended => Order::Wait,
            Phase::Starting | Phase::Stopping => Order::Stop {
                attempt: attempt.saturating_sub((phase == Phase::Starting).into()),
                grace: self.config.preemption_grace,
                how: self.stop_kind(),
                is_last: phase == Phase::Stopping
                    && self.record.incident.as_ref().is_some_and(|it| {
                        it.attempt == attempt && it.verdict.action == Action::Fail
                    }),
            },
            Phase::Succeeded | Phase::Failed => Order::Exit { success: phase == Phase::Succeeded },
        }
    }

    fn plan(&self, slot: Slot) -> Option<Plan> {
        let view = self.view(self.decided_at);
        let ranks = view.planned_ranks(slot)?;
        Some(Plan {
            attempt: self.record.attempt,
            slot: view.position(slot)?,
            slots: view.planned_count(),
            first_rank: ranks.start,
            local_world_size: ranks.len() as u32,
            world_size: view.planned_world_size(),
            master: self.record.master?,
            max_restarts: self.config.policy.max_restarts,
        })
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
        self.slots.get(slot).is_some_and(|report| is_done(report.launcher)) && !asks
    }

    /// The ids of the communicators whose recent collectives are asked for.
    pub fn wanted_histories(&self) -> &[String] {
        &self.attempt.suspicion.wants.histories
    }

    /// Whether the slot is one of the few that send their files of `incident` to the operator.
    fn uploads(&self, slot: Slot, incident: &Incident) -> bool {
        let verdict = &incident.verdict;
        self.is_among_first(slot, 0..self.membership.world_size())
            || self.is_among_first(slot, verdict.culprit_ranks.iter().copied())
            || self.is_among_first(slot, verdict.suspect_ranks.iter().copied())
    }

    /// Whether the slot is one of the first [`UPLOADERS`] that hold these ranks.
    fn is_among_first(&self, slot: Slot, ranks: impl Iterator<Item = Rank>) -> bool {
        let mut seen = BTreeSet::new();
        let slots = ranks.filter_map(|rank| self.membership.slot_of(rank));
        slots.filter(|it| seen.insert(*it)).take(UPLOADERS).any(|it| it == slot)
    }

    fn stop_kind(&self) -> StopKind {
        let Record { reason, incident, .. } = &self.record;
        let can_save =
            |it: &Incident| matches!(it.verdict.cause, Cause::Preempted | Cause::Straggler);
        match reason {
            Reason::HungInShutdown => StopKind::Finished,
            Reason::Suspended
            | Reason::DeadlineExceeded
            | Reason::RestartRequested
            | Reason::Resizing => StopKind::Planned,
            _ if incident.as_ref().is_some_and(can_save) => StopKind::Planned,
            _ => StopKind::Fault,
        }
    }
}
