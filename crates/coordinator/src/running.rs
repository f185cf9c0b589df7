//! The phase `Running`: when the attempt ends, or its record changes.

use std::time::Duration;

use rankwarden_protocol::Cause;

use crate::attached::Admission;
use crate::attempt::Assessment;
use crate::cluster::OwnerIntent;
use crate::config::RecoveryMethod;
use crate::machine::Coordinator;
use crate::nodes::NodeLookup;
use crate::record::{Phase, Reason, Record};
use crate::timing::{Now, RECONNECT};
use crate::view::View;
use crate::{rescue, response};

/// Once the last rank is gone, the kubelet may take this long to say how its container ended.
const KUBELET_DELAY: Duration = Duration::from_secs(8);

impl Coordinator {
    /// Whether the pods of a job that is restarted by its owner hold the ranks of several jobs.
    /// Nothing is diagnosed then.
    pub fn holds_several_jobs(&self) -> bool {
        let is_larger = |size| size > self.membership.world_size();
        self.attempt.has_second_job
            || !self.membership.outsiders.is_empty()
            || self.view(self.decided_at).other_world_sizes().any(is_larger)
    }

    pub(crate) fn run(&mut self, node_of: NodeLookup, now: Now) -> Option<Record> {
        if self.config.recovery.is_by_owner() {
            if self.view(now).lacks_information(now.monotonic < self.created_at + RECONNECT) {
                self.attempt.admission = Admission::Closed;
                return None;
            }
            self.follow_pods(now);
        }
        let next = rescue::note_outcome(&self.view(now));
        let next = next.or_else(|| self.interrupt(now)).or_else(|| self.watch(node_of, now));
        next.or_else(|| self.dump(now)).or_else(|| self.manage_nodes(node_of, now))
    }

    /// Tests the spares. While nothing is wrong, replaces a slow node or takes in more slots.
    fn manage_nodes(&mut self, node_of: NodeLookup, now: Now) -> Option<Record> {
        if matches!(self.config.recovery, RecoveryMethod::InPlace | RecoveryMethod::ByOwner(_)) {
            return None;
        }
        let is_healthy = self.attempt.is_healthy
            && self.record.open_incident().is_none()
            && !self.config.policy.observe;
        let next = self.test_spares(node_of, now);
        if next.is_some() || !is_healthy {
            return next;
        }
        self.follow_slow_node(node_of, now).or_else(|| self.grow(node_of, now))
    }

    fn follow_pods(&mut self, now: Now) {
        let view = self.view(now);
        let is_open =
            view.is_intact() && self.record.open_incident().is_none() && self.is_stalled();
        let admission = if is_open { Admission::Open } else { Admission::Closed };
        let sees_second_job =
            is_open && view.other_world_sizes().any(|size| size == self.membership.world_size());
        let are_ranks_gone = view.are_ranks_gone(admission);
        let attempt = &mut self.attempt;
        attempt.admission = admission;
        attempt.has_second_job |= sees_second_job;
        attempt.empty_since = are_ranks_gone.then(|| attempt.empty_since.unwrap_or(now.monotonic));
        // An owner deletes the other pods after a failure. That is not a second fault.
        let has_failed = match self.record.open_incident() {
            Some(incident) => incident.verdict.cause != Cause::Preempted,
            None => self.is_failing(),
        };
        if has_failed {
            self.cluster.lost.retain(|_, loss| loss.cause != Cause::Preempted);
        }
    }

    fn watch(&mut self, node_of: NodeLookup, now: Now) -> Option<Record> {
        let assessment = self.evaluate(now);
        if matches!(assessment, Assessment::Finished) {
            return Some(self.record.enter(Phase::Succeeded, Reason::Finished));
        }
        if let Some(record) = self.updated_history().or_else(|| self.end_observed(now)) {
            return Some(record);
        }
        let may_stop = !self.config.policy.observe && !self.config.recovery.is_by_owner();
        let stands = self.record.open_incident().is_some();
        let empty_for = self.attempt.empty_since.map(|since| now.monotonic.saturating_sub(since));
        let answer = match assessment {
            Assessment::Fault(fault) => response::respond(&self.view(now), fault, node_of),
            Assessment::Lingering(verdict) if may_stop => {
                Some(response::stop_lingering_ranks(&self.view(now), verdict))
            }
            Assessment::Moving if stands && empty_for.is_none() => {
                Some(self.record.enter(Phase::Running, Reason::Recovered))
            }
            _ => None,
        };
        // The attempt keeps its number until the owner starts more ranks, which it may never do.
        let is_over = empty_for.is_some_and(|time| stands || time > KUBELET_DELAY);
        let ended = match empty_for {
            Some(_) if self.config.suspend => Some((Phase::Suspended, Reason::Suspended)),
            _ => is_over.then_some((Phase::Starting, Reason::RanksEnded)),
        };
        answer.or_else(|| ended.map(|(phase, reason)| self.record.enter(phase, reason)))
    }

    fn evaluate(&mut self, now: Now) -> Assessment {
        if self.is_undiagnosable(now) {
            (self.attempt.suspicion, self.attempt.stragglers) = Default::default();
            let view = self.view(now);
            let has_finished = view.has_incompatible_agent() && view.has_finished();
            return if has_finished { Assessment::Finished } else { Assessment::Unclear };
        }
        let Self { config, record, slots, spares, cluster, membership, attempt, pauses, .. } = self;
        let age = now.monotonic.saturating_sub(self.phase_since);
        attempt
            .assess(&View { config, record, slots, spares, cluster, membership, age, now }, pauses)
    }

    /// Whether nothing that the ranks of an owner's pods do can be taken for a fault.
    fn is_undiagnosable(&self, now: Now) -> bool {
        // An owner also removes its pods because of a failure, and is quick about it.
        self.config.recovery.is_by_owner()
            && !self.is_failing()
            && (self.cluster.owner.intent == OwnerIntent::RemovePods
                || self.holds_several_jobs()
                || self.view(now).has_incompatible_agent())
    }

    /// Whether a rank has been named for a failure, which is about to become an incident.
    fn is_failing(&self) -> bool {
        let is_named = self.suspicion().is_some_and(|verdict| !verdict.culprit_ranks.is_empty());
        is_named && !self.is_stalled() && self.record.open_incident().is_none()
    }

    /// Stores what a new coordinator would need to be as patient as this one. That is seldom.
    fn updated_history(&self) -> Option<Record> {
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

    /// An observed job with launchers ends as it would without us: when no rank is left.
    fn end_observed(&self, now: Now) -> Option<Record> {
        let (view, config) = (self.view(now), &self.config);
        let is_observed = config.policy.observe && self.record.open_incident().is_some();
        if !is_observed || config.recovery.is_by_owner() {
            return None;
        }
        if view.has_finished() {
            return Some(self.record.enter(Phase::Succeeded, Reason::Finished));
        }
        let is_over =
            |slot| view.has_exited(slot, |_| true) || self.cluster.lost.contains_key(&slot);
        let are_all_over = view.planned_slots().into_iter().all(is_over);
        are_all_over.then(|| self.record.enter(Phase::Failed, Reason::RanksFailed))
    }
}
