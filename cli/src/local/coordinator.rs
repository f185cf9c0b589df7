//! Drives the coordinator outside Kubernetes, where its record is kept only in memory.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant, SystemTime};

use rankwarden_coordinator::{
    Config, Coordinator, Fate, NodeInfo, Now, Phase, Placement, Reason, Record, Rejected,
};
use rankwarden_private::key;
use rankwarden_protocol::{
    Action, BundleId, Cause, Directive, Incident, Report, Slot, Verdict, format_duration,
    rank_ranges,
};
use rankwarden_transport::Refusal;

use super::JobHistory;
use super::announce::Announcer;
use super::clock::AwakeClock;
use super::peers::{Revision, SharedState};
use super::rendezvous::JoinToken;
use super::roster::{Machine, Roster};

/// The leader says which machines it waits for after this long.
const TELL_OF_MISSING: Duration = Duration::from_secs(10);

pub struct LocalCoordinator {
    pub(super) coordinator: Coordinator,
    /// This machine's.
    pub(super) own: Slot,
    pub(super) roster: Roster,
    /// Of the state that other machines copy.
    pub(super) revision: Revision,
    pub(super) clock: AwakeClock,
    /// When a machine last found no free slot.
    pub(super) refused_at: Option<Duration>,
    join_timeout: Duration,
    began: Instant,
    phase_since: Duration,
    announcer: Announcer,
    told_of_missing: bool,
    /// Whether this machine has been removed from the job, and has said so.
    pub has_left: bool,
    pub history: JobHistory,
}

impl LocalCoordinator {
    /// Goes on from `state`, in whose roster this machine has the slot `own`.
    pub fn new(config: Config, state: SharedState, own: Slot, join_timeout: Duration) -> Self {
        let (began, SharedState { revision, mut roster, record, history }) =
            (Instant::now(), state);
        roster.note_contact(own, 1, Duration::ZERO);
        Self {
            coordinator: Coordinator::new(config, record, now(began)),
            own,
            roster,
            revision,
            clock: AwakeClock::start(),
            refused_at: None,
            join_timeout,
            began,
            phase_since: Duration::ZERO,
            announcer: Announcer::default(),
            told_of_missing: false,
            has_left: false,
            history,
        }
    }

    pub fn state(&self) -> SharedState {
        let (roster, history) = (self.roster.clone(), self.history.clone());
        SharedState { revision: self.revision, roster, record: self.record().clone(), history }
    }

    pub fn record(&self) -> &Record {
        self.coordinator.record()
    }

    /// The address at which an earlier leader has seen this machine.
    pub fn own_ip(&self) -> Option<IpAddr> {
        Some(self.roster.machines.get(&self.own)?.address.ip()).filter(|ip| !ip.is_unspecified())
    }

    /// The slot of the machine with this token, which calls from `ip`.
    pub fn admit(&mut self, token: &JoinToken, ip: IpAddr) -> Result<Slot, Refusal> {
        if let Some(slot) = self.roster.slot_of(token.id) {
            return Ok(slot);
        }
        let Config { slots, size, .. } = *self.coordinator.config();
        let is_free = |slot: &Slot| !self.roster.machines.contains_key(slot);
        let wanted = token.node_rank.filter(|slot| *slot < slots).filter(is_free);
        let slot = match (wanted.or((0..slots).find(is_free)), token.node_rank) {
            // A dead machine may be about to give its slot up.
            (None, _) if size.is_some() => {
                self.refused_at = Some(self.clock.read());
                return Err(Refusal::Unavailable(format!(
                    "the job is full: it already has {slots} nodes (--nnodes and --spare-nodes)"
                )));
            }
            (_, Some(rank)) if wanted.is_none() && size.is_none() => {
                return Err(Refusal::Misfit(format!(
                    "another machine is node {rank} already; give each machine its own --node-rank"
                )));
            }
            (None, _) => {
                return Err(Refusal::Misfit(format!(
                    "the job is full: it already has {slots} nodes (--nnodes)"
                )));
            }
            (Some(slot), _) => slot,
        };
        self.roster.insert(slot, Machine::new(token, ip), self.clock.read());
        self.revision.serial += 1;
        if self.record().started_at.is_some() {
            tracing::info!("node {} has joined", self.roster.machines[&slot].name);
        }
        Ok(slot)
    }

    pub fn handle_report(&mut self, slot: Slot, mut report: Report) -> Result<Directive, Refusal> {
        self.roster.note_contact(slot, 0, self.clock.read());
        if self.is_elastic() {
            self.inspect_report(slot, &mut report).map_err(Refusal::Misfit)?;
        }
        let machine = self.roster.machines.get(&slot);
        let address = machine.map(|it| it.rank_address.unwrap_or(it.address.ip()));
        match self.coordinator.handle_report(slot, address, report, self.now()) {
            Ok(()) => Ok(self.coordinator.directive(slot)),
            Err(Rejected::Repeated) => Err(Refusal::Repeated),
            Err(Rejected::Foreign) => Err(Refusal::Foreign),
        }
    }

    /// Takes a report of this machine's own, and makes the decisions that are due. An error says why
    /// this machine must leave the job.
    pub fn exchange(&mut self, report: Report) -> Result<Directive, String> {
        if let Err(Refusal::Misfit(why)) = self.handle_report(self.own, report) {
            return Err(why);
        }
        self.advance();
        Ok(self.coordinator.directive(self.own))
    }

    /// The latest incident of which this machine has no more to save, given what it has `saved`.
    pub fn last_saved(&self, saved: BundleId) -> BundleId {
        let record = self.record();
        record.incident.as_ref().filter(|_| record.leaves_out(self.own)).map_or(saved, BundleId::of)
    }

    /// Notes that the machine with this id has opened or closed a connection.
    pub fn note_connection(&mut self, id: u64, change: i32) {
        if let Some(slot) = self.roster.slot_of(id) {
            self.roster.note_contact(slot, change, self.clock.read());
        }
    }

    /// The other machines that are still there.
    pub fn present(&mut self) -> BTreeSet<Slot> {
        let mut present = self.roster.present(self.clock.read());
        present.remove(&self.own);
        present
    }

    /// Makes every decision that is due.
    pub fn advance(&mut self) -> Phase {
        let (now, awake) = (self.now(), self.clock.read());
        while let Some(record) = self.next_record(now, awake) {
            self.commit(record);
        }
        self.announcer.follow(&self.coordinator, &mut self.history);
        self.record().phase
    }

    fn next_record(&mut self, now: Now, awake: Duration) -> Option<Record> {
        let is_elastic = self.is_elastic();
        let losses =
            if is_elastic { self.update_roster(awake) } else { self.roster.losses(awake, None) };
        self.coordinator.set_slot_status(losses, Placement::Placed);
        if let Some(record) = self.give_up(now, awake).or_else(|| self.remove_blamed(now)) {
            return Some(record);
        }
        let (machines, phase) = (&self.roster.machines, self.record().phase);
        // A job that can leave no machine out must blame none, but a check names them.
        let node_of = |slot| {
            let machine = machines.get(&slot).filter(|_| is_elastic || phase == Phase::Checking)?;
            Some(NodeInfo { node: machine.name.clone(), ..NodeInfo::default() })
        };
        let record = self.coordinator.decide(&node_of, now)?;
        let begins =
            phase == Phase::Starting && matches!(record.phase, Phase::Running | Phase::Checking);
        (!begins || self.may_begin(awake)).then_some(record)
    }

    pub(super) fn commit(&mut self, record: Record) {
        if record.phase != self.record().phase {
            (self.phase_since, self.told_of_missing) = (self.clock.read(), false);
        }
        self.announcer.record(self.coordinator.record(), &record, &self.roster);
        self.history.attempts = record.attempt;
        if let Some(incident) = &record.incident {
            self.history.note(incident);
        }
        if record.rescue != self.record().rescue {
            self.history.rescues.extend(record.rescue.clone());
        }
        if record.phase == Phase::Running {
            self.revision.attempt = record.attempt;
        }
        self.revision.serial += 1;
        self.coordinator.commit(record, self.now());
    }

    pub(super) fn now(&self) -> Now {
        now(self.began)
    }

    /// No machine is replaced, so a barrier that waits for too many would wait for ever.
    fn give_up(&mut self, now: Now, awake: Duration) -> Option<Record> {
        let record = Some(self.record()).filter(|it| it.phase == Phase::Starting)?.clone();
        let mut losses =
            self.roster.losses(awake, None).into_values().filter(|_| !self.is_elastic());
        let lost = losses.find(|it| it.fate == Fate::Unreachable { evicted: true });
        let (missing, time) =
            (self.describe_missing(now, awake), format_duration(self.join_timeout));
        let waited = awake.saturating_sub(self.phase_since);
        let (cause, why) = match (lost, missing) {
            (Some(loss), _) => {
                tracing::error!("giving up: {}", loss.detail);
                (loss.cause, loss.detail)
            }
            (None, Some(missing)) if waited > self.join_timeout => {
                let why = format!("{missing} did not join in {time}");
                tracing::error!(
                    "giving up: {why}. A machine that was refused says why in its own output. {}",
                    key::ADVICE
                );
                (Cause::Rendezvous, why)
            }
            (None, missing) => {
                if let Some(missing) = missing.filter(|_| waited > TELL_OF_MISSING)
                    && !std::mem::replace(&mut self.told_of_missing, true)
                {
                    tracing::info!(
                        "waiting for {missing} to join, for {time} at most (--rdzv-conf join_timeout)"
                    );
                }
                return None;
            }
        };
        let verdict = Verdict::new(cause, format!("The job could not start: {why}."));
        let verdict = Verdict { action: Action::Fail, ..verdict };
        let decision = "Not restarting, because a missing machine cannot be replaced.";
        let incident = Incident::immediate(verdict, decision, record.attempt, now.unix);
        let number = self.history.incidents.last().map_or(1, |last| last.number + 1);
        self.history.note(&Incident { number, ..incident });
        Some(record.enter(Phase::Failed, Reason::NotRecoverable))
    }

    /// The machines without which no attempt can begin, if there are any.
    fn describe_missing(&self, now: Now, awake: Duration) -> Option<String> {
        let (missing, config) = (self.coordinator.awaited_slots(now), self.coordinator.config());
        let nodes = |count| if count == 1 { "node" } else { "nodes" };
        let Some(range) = config.size else {
            let named = format!("{} {}", nodes(missing.len()), rank_ranges(&missing));
            return (!missing.is_empty()).then_some(named);
        };
        match (range.min as usize + missing.len()).saturating_sub(config.slots as usize) {
            0 if self.has_quorum(awake) => None,
            0 => Some("the unreachable nodes, which may be training on by themselves,".into()),
            more => Some(format!("{more} more {}", nodes(more))),
        }
    }
}

fn now(began: Instant) -> Now {
    Now {
        monotonic: began.elapsed(),
        unix: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
    }
}
