//! Drives the coordinator outside Kubernetes, where its record is kept only in memory.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant, SystemTime};

use rankwarden_coordinator::{
    Config, Coordinator, Fate, Now, Phase, Placement, Reason, Record, Rejected,
};
use rankwarden_protocol::{
    Cause, Directive, Rank, Report, Slot, Verdict, format_duration, rank_ranges,
};

use super::clock::AwakeClock;
use super::followers::Followers;
use super::{JobHistory, key};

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
    fn give_up(&self, now: Now, awake: Duration) -> Option<Record> {
        let record = Some(self.coordinator.record()).filter(|it| it.phase == Phase::Starting)?;
        let mut losses = self.followers.losses(awake).into_values();
        let missing = self.coordinator.awaited_slots(now);
        if let Some(loss) = losses.find(|it| it.fate == Fate::Unreachable { evicted: true }) {
            tracing::error!("giving up: {}", loss.detail);
        } else if awake - self.phase_since > self.join_timeout && !missing.is_empty() {
            let (nodes, time) = (rank_ranges(&missing), format_duration(self.join_timeout));
            let noun = if missing.len() == 1 { "node" } else { "nodes" };
            tracing::error!(
                "giving up: {noun} {nodes} did not join in {time}. A machine that was refused \
                 says why in its own output. {}",
                key::ADVICE
            );
        } else {
            return None;
        }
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
            None if self.told.take().is_some() => {
                tracing::info!("the wait is over; that was no incident")
            }
            _ => {}
        }
    }
}

fn now(began: Instant) -> Now {
    Now {
        monotonic: began.elapsed(),
        unix: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
    }
}
