//! The thin shell round the coordinator, outside Kubernetes. There is nowhere to store a record but memory.

use std::net::IpAddr;
use std::time::{Duration, Instant, SystemTime};

use rankwarden_coordinator::{Config, Coordinator, Now, Phase, Reason, Record, Rejected};
use rankwarden_protocol::{
    Cause, Directive, Rank, Report, Slot, Verdict, format_duration, rank_ranges,
};

use super::Story;

pub struct Shell {
    coordinator: Coordinator,
    /// That of node 0.
    address: IpAddr,
    join_timeout: Duration,
    began: Instant,
    phase_since: Instant,
    /// The suspicion that the user has been told of.
    told: Option<(Cause, Vec<Rank>)>,
    pub story: Story,
}

impl Shell {
    pub fn new(config: Config, address: IpAddr, join_timeout: Duration) -> Self {
        let began = Instant::now();
        let coordinator = Coordinator::new(config, Record::default(), now(began));
        Self {
            coordinator,
            address,
            join_timeout,
            began,
            phase_since: began,
            told: None,
            story: Story::default(),
        }
    }

    /// Takes a report of this machine's own. Decisions are made at that pace.
    pub fn exchange(&mut self, report: Report) -> Directive {
        let _ = self.hear(0, report);
        self.advance();
        self.coordinator.directive(0)
    }

    pub fn hear(&mut self, slot: Slot, report: Report) -> Result<Directive, Rejected> {
        self.coordinator.hear(slot, self.address, report, now(self.began))?;
        Ok(self.coordinator.directive(slot))
    }

    /// Makes every decision that is due.
    pub fn advance(&mut self) -> Phase {
        let now = now(self.began);
        while let Some(record) =
            self.give_up(now).or_else(|| self.coordinator.decide(&|_| None, now))
        {
            if record.phase != self.coordinator.record().phase {
                (self.phase_since, self.told) = (Instant::now(), None);
                if record.phase == Phase::Running && record.attempt > 1 {
                    tracing::info!("starting attempt {}", record.attempt);
                }
            }
            self.story.attempts = record.attempt;
            record.incident.iter().for_each(|incident| self.story.note(incident));
            self.coordinator.commit(record, now);
        }
        self.tell_suspicion();
        self.tell_straggler();
        self.coordinator.record().phase
    }

    fn give_up(&self, now: Now) -> Option<Record> {
        let record = self.coordinator.record();
        let is_late =
            record.phase == Phase::Starting && self.phase_since.elapsed() > self.join_timeout;
        let missing =
            is_late.then(|| self.coordinator.awaited_slots(now)).filter(|it| !it.is_empty())?;
        tracing::error!(
            "giving up: nodes {} have not come in {}",
            rank_ranges(&missing),
            format_duration(self.join_timeout)
        );
        Some(record.enter(Phase::Failed, Reason::NotRecoverable))
    }

    /// Each set of ranks is told of once.
    fn tell_straggler(&mut self) {
        let is_new = |new: &&Verdict| {
            self.story.stragglers.iter().all(|old| old.culprit_ranks != new.culprit_ranks)
        };
        if let Some(verdict) = self.coordinator.straggler().filter(is_new) {
            tracing::warn!("{}", rankwarden_render::headline(verdict));
            self.story.stragglers.push(verdict.clone());
        }
    }

    fn tell_suspicion(&mut self) {
        // A crash or a mismatch is acted on in a moment, and told of then.
        let is_wait = self.coordinator.is_stalled();
        let suspicion = self.coordinator.suspicion();
        match suspicion.map(|verdict| (verdict, (verdict.cause, verdict.culprit_ranks.clone()))) {
            Some((verdict, named)) if is_wait && self.told.as_ref() != Some(&named) => {
                tracing::warn!("waiting, {}", rankwarden_render::headline(verdict));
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
