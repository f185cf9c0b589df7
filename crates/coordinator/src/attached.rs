//! A job whose pods belong to another owner, and whose ranks are started by its own command.
//!
//! ```text
//! Starting ──ranks appear──▶ Running ──incident──▶ Stopping ──its pods are gone──▶ Starting
//!     ▲                         │ no rank is left
//!     └─────────────────────────┘
//! ```
//!
//! Each rank is a slot of its own. An attempt is one start of the ranks, whoever caused it. Succeeded
//! and Failed last only until more ranks appear.

use std::time::Duration;

use rankwarden_diagnosis::{Finding, Urgency};
use rankwarden_protocol::{Action, Cause, Op, RankEvidence, Wait};

use crate::attempt::{Fault, Seen, View};
use crate::nodes::Sites;
use crate::{Config, Coordinator, Now, Phase, Reason, Record, hints, response};

/// Once the last rank is gone, the kubelet may take this long to say how its container ended.
const LAST_NEWS: Duration = Duration::from_secs(8);
/// Pods are ended after this long, even if their agents have not saved their evidence.
const SAVE_WITHIN: Duration = Duration::from_secs(10);

/// What a job does, as far as its pods show that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Workload {
    /// It trains, so no rank has anything to wait for but the others.
    #[default]
    Training,
    /// It never ends, and so may be a server.
    Endless,
    /// It waits for requests.
    Serving,
}

/// What the shell knows of an attached job's pods.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Census {
    /// The attempt that could begin now, and its number of ranks.
    pub offer: Option<(u32, u32)>,
    /// Whether an agent has yet to find a new coordinator, or the owner to say why pods are leaving.
    pub is_partial: bool,
    /// Whether no process of the current attempt is left.
    pub is_empty: bool,
    /// Whether ranks run that have started since.
    pub has_successors: bool,
    /// Whether nothing that happens is a fault: the pods hold several jobs, or their owner is ending them.
    pub is_unjudged: bool,
    /// Whether a pod is left that a restart must end.
    pub has_old_pods: bool,
    /// Whether the job has succeeded or failed for good.
    pub success: Option<bool>,
}

impl Workload {
    /// Whether a finding may be no more than the job's way of doing nothing.
    pub(crate) fn excuses(self, finding: &Finding, ranks: &[&RankEvidence]) -> bool {
        let cause = finding.verdict.cause;
        let Urgency::Stalled(stall) = &finding.urgency else {
            return self == Self::Serving && cause == Cause::Straggler;
        };
        // A server's ranks wait for the one that takes requests to hand some out.
        let awaits_work = |wait: &Wait| {
            let handed = [Op::Broadcast, Op::Scatter].map(|op| op.to_string());
            wait.operation.ends_with("receive")
                || handed.iter().any(|op| wait.operation.starts_with(op))
        };
        let is_a_wait = matches!(cause, Cause::Absent | Cause::Unknown);
        match self {
            // Output is not seen here, so a job in which nobody waits may well be printing.
            _ if !stall.waiting => true,
            Self::Training => false,
            Self::Endless => {
                let names_none = finding.waits.is_empty();
                is_a_wait
                    && hints::step(ranks).is_none()
                    && (names_none || finding.waits.iter().any(awaits_work))
            }
            Self::Serving => is_a_wait,
        }
    }
}

impl Coordinator {
    /// Says how an attached job's pods stand.
    pub fn set_census(&mut self, census: Census) {
        self.census = census;
    }

    /// Whether the pods of an attached job are to be ended now.
    pub fn may_end_pods(&self, now: Now) -> bool {
        let is_saving = |incident| {
            (0..self.config.slots).any(|slot| self.slots.is_saving(slot, incident, now.monotonic))
        };
        // The taint comes before the move, or the new pod could land on the same node.
        self.record.phase == Phase::Stopping
            && self.record.accused.is_empty()
            && (self.view(now).age > SAVE_WITHIN || !self.record.incident.iter().any(is_saving))
    }

    pub(crate) fn follow_owner(&mut self, sites: Sites, now: Now) -> Option<Record> {
        match self.record.phase {
            // What one pod tells may be long over, which only the others can show.
            Phase::Running if self.census.is_partial => None,
            Phase::Running => self
                .restart_on_request(!self.config.policy.observe)
                .or_else(|| self.watch_attached(sites, now))
                .or_else(|| self.dump(now)),
            Phase::Stopping => {
                let timeout = self.config.preemption_grace + self.config.timeouts.for_stop();
                let is_done = !self.census.has_old_pods || self.view(now).age > timeout;
                (is_done && self.record.accused.is_empty())
                    .then(|| self.after_attempt(self.record.reason))
            }
            _ => self.restart_on_request(false).or_else(|| self.await_ranks(now)),
        }
    }

    fn await_ranks(&self, now: Now) -> Option<Record> {
        let record = &self.record;
        if let Some((attempt, size)) = self.census.offer {
            return Some(Record {
                attempt,
                world_size: Some(size),
                started_at: record.started_at.or(Some(now.unix)),
                active_since: record.active_since.or(Some(now.unix)),
                moving: Vec::new(),
                history: record.history.carried_over(),
                ..record.enter(Phase::Running, Reason::AttemptStarted)
            });
        }
        let (phase, reason) = match self.census.success? {
            true => (Phase::Succeeded, Reason::Finished),
            false => (Phase::Failed, Reason::RanksFailed),
        };
        (phase != record.phase).then(|| record.enter(phase, reason))
    }

    /// The attempt keeps its number until there is another, which there may never be.
    fn after_attempt(&self, reason: Reason) -> Record {
        self.record.enter(Phase::Starting, reason)
    }

    fn watch_attached(&mut self, sites: Sites, now: Now) -> Option<Record> {
        let empty_since = &mut self.attempt.empty_since;
        *empty_since = self.census.is_empty.then(|| empty_since.unwrap_or(now.monotonic));
        let empty_for = empty_since.map(|since| now.monotonic.saturating_sub(since));
        // An owner ends a job because of a failure too, and is quick about it.
        let seen = if self.census.is_unjudged && !self.is_dying() {
            self.look_away()
        } else {
            self.look(now)
        };
        let stands = self.record.standing().is_some();
        let answer = match seen {
            Seen::Finished => Some(self.record.enter(Phase::Succeeded, Reason::Finished)),
            Seen::Fault(fault) => self.respond_for_owner(fault, sites, now),
            Seen::Moving if stands && empty_for.is_none() => {
                Some(self.record.enter(Phase::Running, Reason::Recovered))
            }
            _ => self.remember(),
        };
        let is_over = empty_for.is_some_and(|time| stands || time > LAST_NEWS);
        answer.or_else(|| is_over.then(|| self.after_attempt(Reason::RanksEnded)))
    }

    fn look_away(&mut self) -> Seen {
        (self.attempt.suspicion, self.attempt.stragglers) = Default::default();
        Seen::Unclear
    }

    /// Whether a rank has been named for a failure, which is about to become an incident.
    fn is_dying(&self) -> bool {
        let is_named = self.suspicion().is_some_and(|verdict| !verdict.culprit_ranks.is_empty());
        is_named && !self.is_stalled() && self.record.standing().is_none()
    }

    fn look(&mut self, now: Now) -> Seen {
        let is_dying = self.is_dying();
        let Self { config, record, slots, attempt, pauses, phase_since, .. } = self;
        if record.standing().map_or(is_dying, |it| it.verdict.cause != Cause::Preempted) {
            slots.lost.retain(|_, loss| loss.cause != Cause::Preempted);
        }
        let age = now.monotonic.saturating_sub(*phase_since);
        attempt.look(&View { config, record, slots, age, now }, pauses)
    }

    /// All that can be done to such a job is to have it restarted.
    fn respond_for_owner(&self, fault: Fault, sites: Sites, now: Now) -> Option<Record> {
        let view = self.view(now);
        let next = response::respond(&view, fault.clone(), sites)?;
        let incident = next.incident.as_ref().filter(|incident| incident.stops_ranks());
        let decision = match incident {
            None => return Some(next),
            Some(_) if self.census.is_empty && self.census.has_successors => {
                "Not restarting, because the ranks have started again already.".into()
            }
            Some(it) if it.verdict.action == Action::Fail => {
                format!("{} The job is left to its owner.", it.decision)
            }
            Some(_) => return Some(next),
        };
        let mut observing = Config::clone(&self.config);
        observing.policy.observe = true;
        let mut next = response::respond(&View { config: &observing, ..view }, fault, sites)?;
        next.incident.iter_mut().for_each(|incident| incident.decision.clone_from(&decision));
        Some(next)
    }
}
