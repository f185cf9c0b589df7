//! The phases of a job, and the moves between them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use rankwarden_diagnosis::{Urgency, diagnose};
use rankwarden_protocol::{
    Action, Cause, Directive, Exit, Incident, Order, PROTOCOL_VERSION, Plan, Report, Slot, Verdict,
    Wants,
};

use crate::deadline::{Past, Pauses};
use crate::slots::Slots;
use crate::stragglers::Stragglers;
use crate::suspicion::Suspicion;
use crate::{Config, Loss, Now, Phase, Record, policy};

/// After a fault no collective can finish, so ranks get only a moment between SIGTERM and SIGKILL.
const FAULT_GRACE: Duration = Duration::from_secs(3);
/// A slot that has not confirmed its stop this long after the grace is given up.
const CONFIRM_WITHIN: Duration = Duration::from_secs(60);
/// A launcher can report SIGTERM before the shell has seen its pod's deletion. A signal that
/// nothing explains by then, as from a failing probe, would come again, and so costs a restart.
const EXPLAIN_WITHIN: Duration = Duration::from_secs(2);
/// Pauses before every rank has issued this many operations are start-up, and teach nothing.
const START_UP_OPERATIONS: u64 = 16;

/// One job's coordinator.
#[derive(Debug)]
pub struct Coordinator {
    config: Config,
    record: Record,
    slots: Slots,
    suspicion: Suspicion,
    stragglers: Stragglers,
    pauses: Pauses,
    phase_since: Duration,
    decided_at: Duration,
    loss_seen_at: Option<Duration>,
    /// The first and the latest moment of this attempt at which all ranks made progress.
    progress: Option<(Duration, Duration)>,
}

impl Coordinator {
    /// Takes up a job where `record` left it.
    pub fn new(config: Config, record: Record, now: Now) -> Self {
        Self {
            config,
            record,
            slots: Slots::default(),
            suspicion: Suspicion::default(),
            stragglers: Stragglers::default(),
            pauses: Pauses::default(),
            phase_since: now.monotonic,
            decided_at: now.monotonic,
            loss_seen_at: None,
            progress: None,
        }
    }

    /// Applies edited timeouts and budgets.
    pub fn configure(&mut self, config: Config) {
        self.config = config;
    }

    /// Takes a report from the slot at `address`.
    pub fn hear(&mut self, slot: Slot, address: IpAddr, report: Report, now: Now) {
        if slot < self.config.slots {
            self.slots.hear(slot, self.config.ranks_per_slot, address, report, now.monotonic);
        }
    }

    /// Forgets what a slot has said, because another pod now holds it.
    pub fn forget(&mut self, slot: Slot) {
        self.slots.forget(slot);
    }

    /// Says which slots are lost at present.
    pub fn set_lost(&mut self, lost: BTreeMap<Slot, Loss>) {
        self.slots.lost = lost;
    }

    /// The next record, if it is time for one. Nothing follows from it until it is committed.
    pub fn decide(&mut self, now: Now) -> Option<Record> {
        self.slots.age_exits(self.decided_at, now.monotonic);
        self.decided_at = now.monotonic;
        match self.record.phase {
            Phase::Starting => self.pass_barrier(now),
            Phase::Running => self.watch(now),
            Phase::Stopping => self.finish_stopping(now),
            Phase::Succeeded | Phase::Failed => None,
        }
    }

    /// Makes a record, which the shell has stored, the one that directives follow.
    pub fn commit(&mut self, record: Record, now: Now) {
        if (record.phase, record.attempt) != (self.record.phase, self.record.attempt) {
            self.phase_since = now.monotonic;
            (self.suspicion, self.stragglers) = Default::default();
            (self.progress, self.loss_seen_at) = (None, None);
            self.pauses.discard();
        }
        self.record = record;
    }

    /// The committed record.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// The fault that is named but not yet acted on. If the job goes on, it was no incident.
    pub fn suspicion(&self) -> Option<&Verdict> {
        self.suspicion.named.as_ref().map(|(verdict, _)| verdict)
    }

    /// Whether that fault is a wait, and not a death that is about to be acted on.
    pub fn is_stalled(&self) -> bool {
        self.suspicion.fatal_since.is_none()
    }

    /// The ranks that are late again and again at present. That is never acted on.
    pub fn straggler(&self) -> Option<&Verdict> {
        self.stragglers.named()
    }

    /// The slots that the barrier waits for.
    pub fn awaited_slots(&self, now: Now) -> Vec<Slot> {
        (0..self.config.slots).filter(|slot| !self.slots.is_ready(*slot, now.monotonic)).collect()
    }

    /// The slots that did not confirm in time that their ranks are gone. The shell replaces them.
    pub fn overdue_slots(&self, now: Now) -> Vec<Slot> {
        let late = self.record.phase == Phase::Stopping && self.is_overdue(now);
        self.unstopped_slots().filter(|_| late).collect()
    }

    /// What the slot should be doing.
    pub fn directive(&self, slot: Slot) -> Directive {
        let Record { phase, attempt, master, .. } = self.record;
        let Config { slots, ranks_per_slot, max_restarts, .. } = self.config;
        let order = match (phase, master) {
            (Phase::Running, Some(master)) => {
                Order::Run(Plan { attempt, slot, slots, ranks_per_slot, master, max_restarts })
            }
            (Phase::Running, None) => Order::Wait,
            (Phase::Starting, _) => Order::Stop {
                attempt: attempt.saturating_sub(1),
                grace: FAULT_GRACE,
                incident: None,
            },
            (Phase::Stopping, _) => Order::Stop {
                attempt,
                grace: self.grace(),
                incident: self.record.incident.clone().map(Box::new),
            },
            (Phase::Succeeded | Phase::Failed, _) => {
                Order::Exit { success: phase == Phase::Succeeded }
            }
        };
        let Wants { stacks, histories, output, .. } = &self.suspicion.wants;
        let stacks = stacks.iter().copied().filter(|rank| rank / ranks_per_slot == slot).collect();
        Directive {
            version: PROTOCOL_VERSION,
            order,
            wants: Wants {
                stacks,
                histories: histories.clone(),
                output: *output,
                times: self.stragglers.wants_times,
            },
        }
    }

    fn pass_barrier(&self, now: Now) -> Option<Record> {
        // A slot that is merely gone is replaced, and the barrier waits. One that dies as it starts
        // would do so for ever, and so costs a restart.
        let fatal = |cause| cause == Cause::Crashed || !self.config.replaces_slots;
        if let Some(verdict) =
            self.slots.loss(self.config.ranks_per_slot).filter(|verdict| fatal(verdict.cause))
        {
            return Some(self.stop_for(verdict, now.unix, now));
        }
        let master = self.slots.master().filter(|_| self.awaited_slots(now).is_empty())?;
        let started_at = self.record.started_at.or(Some(now.unix));
        Some(Record {
            phase: Phase::Running,
            master: Some(master),
            started_at,
            ..self.record.clone()
        })
    }

    fn watch(&mut self, now: Now) -> Option<Record> {
        let world_size = self.config.slots * self.config.ranks_per_slot;
        let evidence = self.slots.evidence(self.record.attempt, now.monotonic);
        let finding = diagnose(world_size, evidence.clone());
        let age = now.monotonic.saturating_sub(self.phase_since);
        self.stragglers.follow(&finding.verdict, world_size, age);
        let finished =
            evidence.clone().filter(|rank| rank.process.exit() == Some(Exit::SUCCESS)).count();
        // A rank that exits with 0 because it was told to end has not finished its work.
        let told_to_end = self.slots.terminating().next().is_some();
        let all_finished = finished == world_size as usize && !told_to_end;
        if all_finished && finding.urgency == Urgency::Healthy {
            return Some(Record { phase: Phase::Succeeded, ..self.record.clone() });
        }
        if let Some(verdict) = self.slots.loss(self.config.ranks_per_slot).filter(|_| !all_finished)
        {
            let first_seen = *self.loss_seen_at.get_or_insert(now.monotonic);
            let unexplained = self.config.replaces_slots && self.slots.lost.is_empty();
            let wait = unexplained && now.monotonic.saturating_sub(first_seen) < EXPLAIN_WITHIN;
            return (!wait).then(|| self.stop_for(verdict, now.unix, now));
        }

        let under_way =
            evidence.clone().filter(|rank| rank.operations >= START_UP_OPERATIONS).count();
        let stall = match &finding.urgency {
            Urgency::Stalled(stall) => Some(stall.clone()),
            Urgency::Healthy | Urgency::Fatal { .. } => None,
        };
        match &stall {
            Some(stall) if under_way == world_size as usize => {
                self.pauses.observe(stall.waited, now.monotonic)
            }
            _ => self.pauses.discard(),
        }
        if under_way == world_size as usize {
            let quiet = evidence.map(|rank| rank.quiet).max().unwrap_or_default();
            let first = self.progress.map_or(now.monotonic, |(first, _)| first);
            self.progress = Some((first, now.monotonic.saturating_sub(quiet)));
        }

        let place = stall.as_ref().and_then(|stall| stall.place.clone());
        let repeats =
            self.record.repeated_stall.as_ref().filter(|(last, _)| Some(last) == place.as_ref());
        let past = Past {
            age: Duration::try_from_secs_f64(now.unix - self.record.started_at.unwrap_or(now.unix))
                .unwrap_or_default(),
            longest_pause: self.pauses.longest(),
            repeats: repeats.map_or(0, |(_, repeats)| *repeats),
        };
        let deadline =
            stall.map(|stall| self.config.timeouts.deadline(finding.verdict.cause, &stall, past));
        if !self.suspicion.follow(finding, deadline.unwrap_or_default(), now) {
            return None;
        }
        let (verdict, detected_at) = self.suspicion.named.clone()?;
        let repeated_stall = place.map(|place| (place, past.repeats + 1));
        Some(Record { repeated_stall, ..self.stop_for(verdict, detected_at, now) })
    }

    fn finish_stopping(&self, now: Now) -> Option<Record> {
        let restart =
            self.record.incident.as_ref().is_some_and(|i| i.verdict.action == Action::Restart);
        let mut unstopped = self.unstopped_slots();
        // Past the deadline, go on without those slots. They must be on their way out first, or
        // the barrier would wait for them.
        let replaced =
            |slot| !restart || !self.config.replaces_slots || self.slots.lost.contains_key(&slot);
        let all_stopped = self.unstopped_slots().next().is_none();
        if !(all_stopped || self.is_overdue(now) && unstopped.all(replaced)) {
            return None;
        }
        Some(if restart && (all_stopped || self.config.replaces_slots) {
            Record {
                phase: Phase::Starting,
                attempt: self.record.attempt + 1,
                master: None,
                ..self.record.clone()
            }
        } else {
            Record { phase: Phase::Failed, ..self.record.clone() }
        })
    }

    /// The slots that may still hold a process. None does if the attempt never began.
    fn unstopped_slots(&self) -> impl Iterator<Item = Slot> {
        let slots = if self.record.master.is_some() { self.config.slots } else { 0 };
        (0..slots).filter(|slot| !self.slots.has_stopped(*slot, self.record.attempt))
    }

    fn is_overdue(&self, now: Now) -> bool {
        now.monotonic.saturating_sub(self.phase_since) > self.grace() + CONFIRM_WITHIN
    }

    fn grace(&self) -> Duration {
        let preempted =
            self.record.incident.as_ref().is_some_and(|i| i.verdict.cause == Cause::Preempted);
        if preempted { self.config.preemption_grace } else { FAULT_GRACE }
    }

    fn stop_for(&self, mut verdict: Verdict, detected_at: f64, now: Now) -> Record {
        let progress =
            self.progress.map_or(Duration::ZERO, |(first, last)| last.saturating_sub(first));
        let evicted = !self.slots.lost.is_empty();
        let choice =
            policy::choose(&verdict, evicted, &self.config, self.record.restarts_used, progress);
        verdict.action = choice.action;
        let attempt = self.record.attempt;
        let incident =
            Incident { verdict, attempt, decision: choice.reason, detected_at, acted_at: now.unix };
        Record {
            phase: Phase::Stopping,
            restarts_used: choice.restarts_used,
            incident: Some(incident),
            ..self.record.clone()
        }
    }
}
