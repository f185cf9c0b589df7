//! The phases of a job, and the moves between them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use rankwarden_protocol::{
    Cause, Exit, RankEvidence, Report, Slot, Verdict, format_duration, rank_ranges,
};

use crate::attempt::{Attempt, Fault, Seen, View};
use crate::nodes::Sites;
use crate::pauses::Pauses;
use crate::slots::{FRESH, Slots};
use crate::{Census, Config, Loss, Now, Phase, Reason, Record, Rejected, Site, response};

/// One job's coordinator.
#[derive(Debug)]
pub struct Coordinator {
    pub(crate) config: Config,
    pub(crate) record: Record,
    pub(crate) slots: Slots,
    pub(crate) attempt: Attempt,
    pub(crate) pauses: Pauses,
    pub(crate) census: Census,
    placement: Placement,
    pub(crate) phase_since: Duration,
    /// Since when, in this phase, every slot has had a node.
    placed_since: Duration,
    /// When a slot last delayed its stop for a checkpoint.
    checkpoint_awaited_at: Duration,
    pub(crate) decided_at: Now,
}

/// How far the cluster has come in finding nodes for the slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Placement {
    /// The job waits in a queue, which does not count as being active.
    Queued,
    /// A slot has no node. That may take any time.
    Pending,
    /// Every slot has one.
    #[default]
    Placed,
}

impl Coordinator {
    /// Takes up a job where `record` left it.
    pub fn new(config: Config, record: Record, now: Now) -> Self {
        Self {
            config,
            pauses: Pauses::knowing(record.history.longest_pause, now.monotonic),
            record,
            slots: Slots::default(),
            census: Census::default(),
            attempt: Attempt::default(),
            placement: Placement::default(),
            phase_since: now.monotonic,
            placed_since: now.monotonic,
            checkpoint_awaited_at: now.monotonic,
            decided_at: now,
        }
    }

    /// Applies an edit.
    pub fn configure(&mut self, config: Config) {
        self.config = config;
    }

    /// Takes a report from the slot at `address`. One that is rejected changes nothing.
    pub fn hear(
        &mut self,
        slot: Slot,
        address: IpAddr,
        report: Report,
        now: Now,
    ) -> Result<(), Rejected> {
        if slot >= self.config.slots {
            return Err(Rejected::Foreign);
        }
        self.slots.hear(slot, self.config.ranks_per_slot, address, report, now.monotonic)
    }

    /// Whether a report since the last call may call for a decision at once. Stalls and mismatches
    /// do not count, as only a diagnosis finds them.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.slots.has_news)
    }

    /// Forgets what a slot has said, because another pod now holds it.
    pub fn forget(&mut self, slot: Slot) {
        self.slots.forget(slot);
    }

    /// Says which slots are lost at present, and whether the others have nodes.
    pub fn set_scene(&mut self, lost: BTreeMap<Slot, Loss>, placement: Placement) {
        (self.slots.lost, self.placement) = (lost, placement);
    }

    /// The next record, if it is time for one. Nothing follows from it until it is committed.
    pub fn decide(&mut self, sites: &dyn Fn(Slot) -> Option<Site>, now: Now) -> Option<Record> {
        let before = std::mem::replace(&mut self.decided_at, now).monotonic;
        self.slots.age_exits(before, now.monotonic);
        let gap = now.monotonic.saturating_sub(before);
        // No slot is late for the time in which we were held up ourselves.
        let blind = gap.saturating_sub(FRESH);
        self.phase_since = (self.phase_since + blind).min(now.monotonic);
        self.placed_since = (self.placed_since + blind).min(now.monotonic);
        if self.placement != Placement::Placed {
            self.placed_since = now.monotonic;
        }
        if self.slots.awaits_checkpoint(now.monotonic) {
            self.checkpoint_awaited_at = now.monotonic;
        }
        let mut next = match self.record.phase {
            _ if self.config.attached.is_some() => self.follow_owner(sites, now),
            Phase::Starting => self.interrupt(now).or_else(|| self.pass_barrier(sites, now)),
            Phase::Running => {
                self.interrupt(now).or_else(|| self.watch(sites, now)).or_else(|| self.dump(now))
            }
            Phase::Stopping => self.finish_stopping(sites, now),
            Phase::Suspended if !self.config.suspend => Some(self.next_attempt(Reason::Resumed)),
            Phase::Suspended | Phase::Succeeded | Phase::Failed => None,
        }?;
        next.history.has_trained |= self.attempt.has_trained;
        Some(next)
    }

    /// Makes a record, which the shell has stored, the one that directives follow.
    pub fn commit(&mut self, record: Record, now: Now) {
        if (record.phase, record.attempt) != (self.record.phase, self.record.attempt) {
            (self.phase_since, self.placed_since) = (now.monotonic, now.monotonic);
            self.attempt = Attempt::default();
            self.pauses.discard();
        }
        self.record = record;
    }

    /// What the user asked for.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The committed record.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// The fault that is named but not yet acted on. If the job goes on, it was no incident.
    pub fn suspicion(&self) -> Option<&Verdict> {
        self.attempt.suspicion.named.as_ref().map(|(verdict, _)| verdict)
    }

    /// When that fault will be acted on if it is a wait, and which setting changes that.
    pub fn deadline_text(&self) -> Option<String> {
        let deadline = self.attempt.deadline.filter(|_| self.suspicion().is_some())?;
        Some(deadline.describe(&self.config))
    }

    /// Whether that fault is a wait, and not a death that is about to be acted on.
    pub fn is_stalled(&self) -> bool {
        self.attempt.suspicion.fatal_since.is_none()
    }

    /// The ranks that are late again and again at present. That is never acted on.
    pub fn straggler(&self) -> Option<&Verdict> {
        self.attempt.stragglers.named()
    }

    /// What the ranks of `attempt` have last shown.
    pub fn evidence(&self, attempt: u32, now: Now) -> impl Iterator<Item = &RankEvidence> {
        self.slots.evidence(attempt, now.monotonic)
    }

    /// The slots that the barrier waits for.
    pub fn awaited_slots(&self, now: Now) -> Vec<Slot> {
        let is_ready = |slot| self.slots.is_ready(slot, self.record.attempt, now.monotonic);
        (0..self.config.slots).filter(|slot| !is_ready(*slot)).collect()
    }

    /// How long the attempt that follows a restart is held back.
    fn backoff(&self) -> Duration {
        match self.record.reason {
            Reason::Restarting => self.config.policy.backoff.after(&self.record.history),
            _ => Duration::ZERO,
        }
    }

    pub(crate) fn view(&self, now: Now) -> View<'_> {
        let age = now.monotonic.saturating_sub(self.phase_since);
        View { config: &self.config, record: &self.record, slots: &self.slots, age, now }
    }

    fn interrupt(&self, now: Now) -> Option<Record> {
        self.halt(now).or_else(|| self.restart_on_request(true))
    }

    /// Ends the job, or suspends it, where the user has asked for that.
    fn halt(&self, now: Now) -> Option<Record> {
        let active_for = self.record.active_since.map(|since| now.since(since));
        let is_late =
            active_for.zip(self.config.active_deadline).is_some_and(|(it, max)| it >= max);
        let (phase, reason) = match (is_late, self.config.suspend) {
            (true, _) => (Phase::Failed, Reason::DeadlineExceeded),
            (_, true) => (Phase::Suspended, Reason::Suspended),
            _ => {
                let is_active =
                    self.record.phase == Phase::Running || self.placement != Placement::Queued;
                let active_since = is_active.then_some(now.unix);
                return (is_active != active_for.is_some())
                    .then(|| Record { active_since, ..self.record.clone() });
            }
        };
        let phase = if self.record.phase == Phase::Running { Phase::Stopping } else { phase };
        Some(Record { active_since: None, ..self.record.enter(phase, reason) })
    }

    fn pass_barrier(&self, sites: Sites, now: Now) -> Option<Record> {
        let view = self.view(now);
        // A slot that is merely gone is replaced, and the barrier waits. One that dies as it starts
        // would do so for ever, and so costs a restart.
        let fatal = |it: &Verdict| it.cause != Cause::Preempted || !self.config.replaces_slots;
        if let Some(verdict) = self.slots.loss(self.config.ranks_per_slot).filter(fatal) {
            return response::respond(&view, Fault::sudden(verdict, now), sites);
        }
        let awaited = self.awaited_slots(now);
        if !awaited.is_empty() {
            let timeout = self.config.timeouts.for_start();
            let is_late = now.monotonic.saturating_sub(self.placed_since) >= timeout;
            return (is_late && self.config.replaces_slots && !self.config.policy.observe)
                .then(|| self.give_up_on(&awaited, sites, now))?;
        }
        let master = self.slots.master().filter(|_| view.age >= self.backoff())?;
        Some(Record {
            master: Some(master),
            started_at: self.record.started_at.or(Some(now.unix)),
            moving: Vec::new(),
            ..self.record.enter(Phase::Running, Reason::AttemptStarted)
        })
    }

    fn give_up_on(&self, slots: &[Slot], sites: Sites, now: Now) -> Option<Record> {
        let (size, timeout) = (self.config.ranks_per_slot, self.config.timeouts.for_start());
        let summary = format!(
            "The job never formed: the pods of slots {} have nodes, but did not report within {}.",
            rank_ranges(slots),
            format_duration(timeout)
        );
        let suspect_ranks = slots.iter().flat_map(|slot| slot * size..(slot + 1) * size).collect();
        let verdict = Verdict { suspect_ranks, ..Verdict::new(Cause::Rendezvous, summary) };
        let mut record = response::respond(&self.view(now), Fault::sudden(verdict, now), sites)?;
        record.displace(slots, sites, now);
        Some(record)
    }

    fn watch(&mut self, sites: Sites, now: Now) -> Option<Record> {
        let Self { config, record, slots, attempt, pauses, phase_since, .. } = self;
        let view =
            View { config, record, slots, age: now.monotonic.saturating_sub(*phase_since), now };
        let seen = attempt.look(&view, pauses);
        if matches!(seen, Seen::Finished) {
            return Some(record.enter(Phase::Succeeded, Reason::Finished));
        }
        self.remember().or_else(|| self.end_observed(now)).or_else(|| match seen {
            Seen::Fault(fault) => response::respond(&self.view(now), fault, sites),
            Seen::Lingering(verdict) if !self.config.policy.observe => {
                Some(response::dismiss(&self.view(now), verdict))
            }
            Seen::Moving if self.record.standing().is_some() => {
                Some(self.record.enter(Phase::Running, Reason::Recovered))
            }
            _ => None,
        })
    }

    /// Stores what a new coordinator would need to be as patient as this one. That is seldom.
    pub(crate) fn remember(&self) -> Option<Record> {
        let mut history = self.record.history.clone();
        history.sustained |= self.attempt.is_sustained();
        let pause = Some(self.pauses.longest())
            .filter(|it| it.saturating_mul(3) > self.config.timeouts.shortest());
        let pause = Duration::from_secs(pause.map_or(0, |it| it.as_secs_f64().ceil() as u64));
        if pause.abs_diff(history.longest_pause) > history.longest_pause / 4 {
            history.longest_pause = pause;
        }
        (history != self.record.history).then(|| Record { history, ..self.record.clone() })
    }

    /// An observed job ends as it would without us: when no rank is left.
    fn end_observed(&self, now: Now) -> Option<Record> {
        if !self.config.policy.observe || self.record.standing().is_none() {
            return None;
        }
        let exits = self
            .evidence(self.record.attempt, now)
            .filter_map(|rank| Some((rank.rank, rank.process.exit()?)));
        let exits: BTreeMap<_, _> = exits.collect();
        let is_lost = |rank| self.slots.lost.contains_key(&(rank / self.config.ranks_per_slot));
        let mut ranks = 0..self.config.world_size();
        let was_told = self.slots.terminating().next().is_some();
        if !was_told && ranks.clone().all(|rank| exits.get(&rank) == Some(&Exit::SUCCESS)) {
            return Some(self.record.enter(Phase::Succeeded, Reason::Finished));
        }
        let none_left = ranks.all(|rank| exits.contains_key(&rank) || is_lost(rank));
        none_left.then(|| self.record.enter(Phase::Failed, Reason::RanksFailed))
    }

    fn finish_stopping(&self, sites: Sites, now: Now) -> Option<Record> {
        let Record { reason, attempt, master, .. } = self.record;
        // No slot holds a process of an attempt that never began.
        let slots = if master.is_some() { self.config.slots } else { 0 };
        let unstopped: Vec<_> = (0..slots)
            .filter(|slot| !self.slots.has_stopped(*slot, attempt, now.monotonic))
            .collect();
        let timeout = self.config.preemption_grace + self.config.timeouts.for_stop();
        // A pod that is about to be deleted must not take its evidence with it.
        let is_saving =
            |incident| (0..slots).any(|slot| self.slots.is_saving(slot, incident, now.monotonic));
        let is_done = unstopped.is_empty() && !self.record.incident.iter().any(is_saving);
        // The taint comes before the move, or the new pod could land on the same node.
        let waited = now.monotonic.saturating_sub(self.phase_since.max(self.checkpoint_awaited_at));
        if !self.record.accused.is_empty() || !is_done && waited <= timeout {
            return None;
        }
        let mut next = match reason {
            Reason::RestartRequested => self.next_attempt(reason),
            Reason::Restarting if unstopped.is_empty() || self.config.replaces_slots => {
                Record { attempt: attempt + 1, ..self.next_attempt(reason) }
            }
            Reason::Restarting => self.record.enter(Phase::Failed, Reason::NotRecoverable),
            Reason::Suspended => self.record.enter(Phase::Suspended, reason),
            Reason::HungInShutdown => self.record.enter(Phase::Succeeded, reason),
            _ => self.record.enter(Phase::Failed, reason),
        };
        if next.phase == Phase::Starting && !unstopped.is_empty() {
            next.displace(&unstopped, sites, now);
            let (slots, timeout) = (rank_ranges(&unstopped), format_duration(timeout));
            let note = format!(
                " Replacing the pods of slots {slots}, which did not confirm within {timeout} \
                 that their ranks are gone."
            );
            let incident = next.incident.iter_mut().filter(|_| reason == Reason::Restarting);
            incident.for_each(|incident| incident.decision += &note);
        }
        Some(next)
    }

    fn next_attempt(&self, reason: Reason) -> Record {
        Record {
            attempt: self.record.attempt + u32::from(self.record.master.is_some()),
            master: None,
            history: self.record.history.carried_over(),
            ..self.record.enter(Phase::Starting, reason)
        }
    }
}
