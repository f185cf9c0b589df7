//! Drives the coordinator outside Kubernetes, where its record is kept only in memory.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant, SystemTime};

use rankwarden_coordinator::{
    Config, Coordinator, Fate, Now, Phase, Placement, Reason, Record, Rejected,
};
use rankwarden_private::key;
use rankwarden_protocol::{
    Action, Cause, Directive, Incident, Rank, Report, Slot, Verdict, format_duration, rank_ranges,
};

use super::JobHistory;
use super::clock::AwakeClock;
use super::followers::Followers;

/// Node 0 says which machines it waits for after this long.
const TELL_OF_MISSING: Duration = Duration::from_secs(10);

pub struct LocalCoordinator {
    coordinator: Coordinator,
    /// That of node 0, or unspecified for the one at which each machine reaches it.
    address: IpAddr,
    join_timeout: Duration,
    began: Instant,
    clock: AwakeClock,
    phase_since: Duration,
    followers: Followers,
    /// The suspicion that the user has been told of, and its deadline.
    told: Option<(Cause, Vec<Rank>, String)>,
    told_of_missing: bool,
    pub history: JobHistory,
}

impl LocalCoordinator {
    pub fn new(config: Config, address: IpAddr, join_timeout: Duration) -> Self {
        let began = Instant::now();
        let coordinator = Coordinator::new(config, Record::default(), now(began));
        Self {
            coordinator,
            address,
            join_timeout,
            began,
            clock: AwakeClock::start(),
            phase_since: Duration::ZERO,
            followers: Followers::default(),
            told: None,
            told_of_missing: false,
            history: JobHistory::default(),
        }
    }

    /// Takes a report of this machine's own. Decisions are made at that pace.
    pub fn exchange(&mut self, report: Report) -> Directive {
        let _ = self.handle_report(0, report);
        self.advance();
        self.coordinator.directive(0)
    }

    pub fn handle_report(&mut self, slot: Slot, report: Report) -> Result<Directive, Rejected> {
        if slot > 0 {
            self.followers.note_contact(slot, 0, self.clock.read());
        }
        self.coordinator.handle_report(slot, Some(self.address), report, now(self.began))?;
        Ok(self.coordinator.directive(slot))
    }

    pub fn connect(&mut self, slot: Slot) {
        self.followers.note_contact(slot, 1, self.clock.read());
    }

    pub fn disconnect(&mut self, slot: Slot) {
        self.followers.note_contact(slot, -1, self.clock.read());
    }

    /// The other machines that are still there.
    pub fn present(&mut self) -> BTreeSet<Slot> {
        self.followers.present(self.clock.read())
    }

    /// Makes every decision that is due.
    pub fn advance(&mut self) -> Phase {
        let (now, awake) = (now(self.began), self.clock.read());
        self.coordinator.set_slot_status(self.followers.losses(awake), Placement::Placed);
        while let Some(record) =
            self.give_up(now, awake).or_else(|| self.coordinator.decide(&|_| None, now))
        {
            if record.phase != self.coordinator.record().phase {
                (self.phase_since, self.told) = (awake, None);
                if record.phase == Phase::Running && record.attempt > 1 {
                    tracing::info!("starting attempt {}", record.attempt);
                }
            }
            self.history.attempts = record.attempt;
            if let Some(incident) = &record.incident {
                self.history.note(incident);
            }
            self.coordinator.commit(record, now);
        }
        self.log_suspicion();
        self.log_straggler();
        self.coordinator.record().phase
    }

    /// No machine is replaced, so a barrier that waits for a lost one would wait for ever.
    fn give_up(&mut self, now: Now, awake: Duration) -> Option<Record> {
        let record = Some(self.coordinator.record()).filter(|it| it.phase == Phase::Starting)?;
        let mut losses = self.followers.losses(awake).into_values();
        let lost = losses.find(|it| it.fate == Fate::Unreachable { evicted: true });
        let missing = self.coordinator.awaited_slots(now);
        let waited = if missing.is_empty() { Duration::ZERO } else { awake - self.phase_since };
        let time = || format_duration(self.join_timeout);
        let (cause, why) = if let Some(loss) = lost {
            tracing::error!("giving up: {}", loss.detail);
            (loss.cause, loss.detail)
        } else if waited > self.join_timeout {
            let why = format!("{} did not join in {}", name_nodes(&missing), time());
            tracing::error!(
                "giving up: {why}. A machine that was refused says why in its own output. {}",
                key::ADVICE
            );
            (Cause::Rendezvous, why)
        } else {
            if waited > TELL_OF_MISSING && !std::mem::replace(&mut self.told_of_missing, true) {
                tracing::info!(
                    "waiting for {} to join, for {} at most (--rdzv-conf join_timeout)",
                    name_nodes(&missing),
                    time()
                );
            }
            return None;
        };
        let verdict = Verdict::new(cause, format!("The job could not start: {why}."));
        self.history.note(&Incident {
            verdict: Verdict { action: Action::Fail, ..verdict },
            number: self.history.incidents.last().map_or(1, |last| last.number + 1),
            observed: false,
            attempt: record.attempt,
            exit_code: None,
            decision: "Not restarting, because a missing machine cannot be replaced.".into(),
            detected_at: now.unix,
            acted_at: now.unix,
        });
        Some(record.enter(Phase::Failed, Reason::NotRecoverable))
    }

    /// Each set of ranks is told of once.
    fn log_straggler(&mut self) {
        let is_new = |new: &&Verdict| {
            self.history.stragglers.iter().all(|old| old.culprit_ranks != new.culprit_ranks)
        };
        if let Some(verdict) = self.coordinator.straggler().filter(is_new) {
            tracing::warn!("{}", rankwarden_render::headline(verdict));
            self.history.stragglers.push(verdict.clone());
        }
    }

    fn log_suspicion(&mut self) {
        // A crash or a mismatch is acted on in a moment, and told of then.
        let is_wait = self.coordinator.is_stalled();
        let suspicion = self.coordinator.suspicion();
        let deadline = self.coordinator.deadline_text().unwrap_or_default();
        match suspicion.map(|it| (it, (it.cause, it.culprit_ranks.clone(), deadline))) {
            Some((verdict, named)) if is_wait && self.told.as_ref() != Some(&named) => {
                tracing::warn!("waiting, {} {}", rankwarden_render::headline(verdict), named.2);
                self.told = Some(named);
            }
            None if self.told.take().is_some() => tracing::info!("the wait is over"),
            _ => {}
        }
    }
}

fn name_nodes(slots: &[Slot]) -> String {
    format!("{} {}", if slots.len() == 1 { "node" } else { "nodes" }, rank_ranges(slots))
}

fn now(began: Instant) -> Now {
    Now {
        monotonic: began.elapsed(),
        unix: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
    }
}
