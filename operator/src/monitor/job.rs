//! Follows one job: updates its metrics, and announces its incidents.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use rankwarden_coordinator::{
    AttemptStats, CheckOutcome, CheckTrigger, Coordinator, Now, Phase, Record,
};
use rankwarden_protocol::{BundleId, Cause, Verdict, rank_ranges};

use super::job_metrics::{Gauges, JobMetrics, VerdictGauge};
use super::time_accounting::TimeAccounting;
use super::webhook::{Outbox, message};
use crate::api::{JobStatus, seconds};
use crate::lock;
use crate::meters::METERS;
use crate::profile::JobProfile;

/// A profile takes a walk over the job's pods.
const PROFILE_EVERY: Duration = Duration::from_secs(5);
/// An incident that was stored this many seconds before we took over may not have been posted.
const MAYBE_UNPOSTED: f64 = 30.;

/// One job's part, for as long as this replica drives it.
pub struct JobMonitor {
    job: ObjectReference,
    job_metrics: Arc<Mutex<JobMetrics>>,
    outbox: Outbox,
    time_accounting: TimeAccounting,
    /// The job's profile, with when and for how many ranks it was taken.
    profile: Option<(JobProfile, Duration, u32)>,
    /// The latest incident that has been announced; `None` before the first sample.
    announced: Option<BundleId>,
    /// The number of the latest check of the nodes that has ended; `None` before the first sample.
    checked: Option<u32>,
    /// The latest attempt whose rescue has been counted; `None` before the first sample.
    resumed: Option<u32>,
    trouble_since: Option<f64>,
}

/// A job at one moment. It is taken under the job's lock, at every reconcile.
pub struct Sample<'a> {
    pub coordinator: &'a Coordinator,
    pub status: Option<&'a JobStatus>,
    pub profile: &'a dyn Fn() -> JobProfile,
    pub now: Now,
}

impl JobMonitor {
    pub(super) fn new(
        job: ObjectReference,
        job_metrics: Arc<Mutex<JobMetrics>>,
        outbox: Outbox,
    ) -> Self {
        let (time_accounting, profile, announced, checked, resumed, trouble_since) =
            Default::default();
        Self {
            job,
            job_metrics,
            outbox,
            time_accounting,
            profile,
            announced,
            checked,
            resumed,
            trouble_since,
        }
    }

    pub fn observe(&mut self, Sample { coordinator, status, profile, now }: Sample) {
        let (record, stats) = (coordinator.record(), coordinator.stats());
        // A write that went through unanswered shows only here.
        self.announce(record, status, profile, now.unix);
        self.follow_check(record, status, profile);
        self.follow_rescue(record);
        self.trouble_since = stats.and_then(|it| it.trouble_since);
        let ranks = coordinator.world_size();
        self.profile.take_if(|(_, at, of)| *of != ranks || now.monotonic > *at + PROFILE_EVERY);
        let (JobProfile { gpus, held_gpus, .. }, ..) =
            *self.profile.get_or_insert_with(|| (profile(), now.monotonic, ranks));

        let entry =
            self.time_accounting.follow(record, stats, coordinator.suspicion().is_some(), now);
        if let Some((cause, took)) = entry.recovered {
            METERS.recovered(cause, took);
        }
        let gauges = Gauges {
            gpus,
            held_gpus,
            ranks,
            missing_ranks: record.members.as_ref().map_or(0, |members| {
                let config = coordinator.config();
                config.slots.saturating_sub(members.len() as u32) * config.ranks_per_slot
            }),
            blind: blind(record.phase, status, stats, ranks).map(String::from),
            verdicts: verdicts(record, coordinator.suspicion(), coordinator.straggler(), stats),
            stats: stats.cloned(),
            ..of_record(record, status)
        };
        let job_metrics = &mut *lock(&self.job_metrics);
        job_metrics.gauges = Some(gauges);
        job_metrics.touch(record.phase, now.monotonic);
        job_metrics.counters.operations += entry.operations;
        for (activity, seconds) in entry.seconds.into_iter().enumerate() {
            job_metrics.counters.seconds[activity] += seconds;
            job_metrics.counters.gpu_seconds[activity] += seconds * f64::from(gpus);
        }
    }

    /// This replica has stored `record`, in `status`. A job that has ended may be deleted before it
    /// is sampled again.
    pub fn stored(&mut self, record: &Record, status: Option<&JobStatus>, profile: &JobProfile) {
        self.announce(record, status, &|| profile.clone(), crate::now().unix);
        self.follow_check(record, status, &|| profile.clone());
        self.follow_rescue(record);
        if record.phase.is_final() {
            lock(&self.job_metrics).gauges = Some(of_record(record, status));
        }
    }

    /// Counts each attempt's rescue once.
    fn follow_rescue(&mut self, record: &Record) {
        let before = self.resumed.replace(record.rescue.as_ref().map_or(0, |it| it.attempt));
        let is_new = |attempt| before.is_some_and(|counted| counted < attempt);
        if let Some(rescue) = record.rescue.as_ref().filter(|it| is_new(it.attempt)) {
            let counters = &mut lock(&self.job_metrics).counters;
            counters.restored += u32::from(rescue.is_restored());
            counters.not_restored += u32::from(!rescue.is_restored());
            counters.steps_lost =
                counters.steps_lost.saturating_add(rescue.steps_lost.unwrap_or(0));
        }
    }

    /// Counts a check once. An incident is posted again if its check has found a node.
    fn follow_check(
        &mut self,
        record: &Record,
        status: Option<&JobStatus>,
        profile: &dyn Fn() -> JobProfile,
    ) {
        let ended = record.node_check.as_ref().filter(|it| it.outcome != CheckOutcome::Pending);
        let before = self.checked;
        self.checked = ended.map(|it| it.number).or(before).or(Some(0));
        if let Some(check) = ended.filter(|it| before.is_some_and(|number| number < it.number)) {
            *lock(&self.job_metrics).counters.node_checks.entry(check.outcome).or_default() += 1;
            let adds_node = check.trigger == CheckTrigger::RepeatedFault && !check.nodes.is_empty();
            if let Some(stored) = status.and_then(|it| it.incidents.first()).filter(|_| adds_node) {
                self.outbox.post(|| message(&self.job, profile().owner.as_ref(), stored));
            }
        }
    }

    /// Counts an incident once. It is posted again if it was held or observed and is now acted on.
    fn announce(
        &mut self,
        record: &Record,
        status: Option<&JobStatus>,
        profile: &dyn Fn() -> JobProfile,
        now: f64,
    ) {
        let latest = record.incident.as_ref().map(BundleId::of).unwrap_or_default();
        let announced = self.announced.replace(latest);
        let is_new = announced.is_none_or(|announced| announced < latest);
        let Some(incident) = record.incident.as_ref().filter(|_| is_new) else { return };
        if announced.is_some_and(|announced| announced.number < incident.number) {
            let cause = incident.verdict.cause;
            *lock(&self.job_metrics).counters.incidents.entry(cause).or_default() += 1;
            // A lost pod is reported by the cluster, so its ranks do not show when it was lost.
            if let Some(since) = self.trouble_since.filter(|_| cause != Cause::Preempted) {
                METERS.named(cause, (incident.detected_at - since).max(0.));
            }
        }
        let is_news = announced.is_some() || now - incident.acted_at < MAYBE_UNPOSTED;
        if let Some(stored) = status.and_then(|it| it.incidents.first()).filter(|_| is_news) {
            self.outbox.post(|| message(&self.job, profile().owner.as_ref(), stored));
        }
    }
}

fn of_record(record: &Record, status: Option<&JobStatus>) -> Gauges {
    let ended =
        status.and_then(|it| it.completion_time.as_ref()).filter(|_| record.phase.is_final());
    let Record { phase, reason, attempt, .. } = *record;
    let last =
        record.incident.as_ref().filter(|it| phase == Phase::Failed && it.attempt == attempt);
    let failure =
        last.map(|it| (it.verdict.cause.to_string(), it.verdict.node.clone().unwrap_or_default()));
    Gauges { phase, reason, attempt, failure, ended_at: ended.map(seconds), ..Gauges::default() }
}

/// Why a hang could go unnamed, if it could.
fn blind<'a>(
    phase: Phase,
    status: Option<&'a JobStatus>,
    stats: Option<&AttemptStats>,
    ranks: u32,
) -> Option<&'a str> {
    let mut conditions = status.into_iter().flat_map(|it| &it.conditions);
    match (conditions.find(|it| it.type_ == "Watching" && it.status == "False"), stats) {
        (Some(it), _) if matches!(phase, Phase::Starting | Phase::Running) => Some(&it.reason),
        (_, Some(it)) if it.reporting < ranks => Some("RanksSilent"),
        (_, Some(it)) if ranks > 1 && !it.sees_collectives => Some("NoCollectives"),
        _ => None,
    }
}

fn verdicts(
    record: &Record,
    suspicion: Option<&Verdict>,
    straggler: Option<&Verdict>,
    stats: Option<&AttemptStats>,
) -> Vec<VerdictGauge> {
    let Some(stats) = stats else { return Vec::new() };
    let fault = match record.open_incident() {
        Some(it) => Some((&it.verdict, if it.observed { "observed" } else { "held" })),
        None => suspicion.map(|it| (it, if stats.is_in_phase { "expected" } else { "suspected" })),
    };
    let named = |(verdict, state): (&Verdict, _)| VerdictGauge {
        cause: verdict.cause,
        state,
        ranks: rank_ranges(&verdict.culprit_ranks),
        node: verdict.node.clone().unwrap_or_default(),
    };
    fault.into_iter().chain(straggler.map(|it| (it, "suspected"))).map(named).collect()
}

#[cfg(test)]
mod tests {
    use rankwarden_coordinator::Reason;
    use rankwarden_protocol::{Incident, Rescue};
    use serde_json::json;

    use super::*;

    fn status(more: serde_json::Value) -> JobStatus {
        let mut status = json!(JobStatus::default());
        json_patch::merge(&mut status, &more);
        serde_json::from_value(status).unwrap()
    }

    fn record(number: u32, observed: bool) -> Record {
        let verdict = Verdict { culprit_ranks: vec![2, 3], ..Verdict::new(Cause::Absent, "") };
        let incident =
            Incident { verdict, number, observed, acted_at: 1000., ..Incident::default() };
        Record { incident: Some(incident), ..Record::default() }
    }

    #[test]
    fn an_incident_is_counted_once_and_a_new_leader_counts_none_of_the_old_ones() {
        let at = "2026-01-01T00:00:00Z";
        let status =
            status(json!({"incidents": [{"cause": "absent", "action": "restart", "summary": "",
            "number": 1, "attempt": 1, "decision": "", "detectedAt": at, "actedAt": at}]}));
        let (observed, enforced, next) = (record(1, true), record(1, false), record(2, false));
        for (case, records, now, want) in [
            ("new", vec![&Record::default(), &enforced, &enforced, &next], 2000., (2, 2)),
            (
                "observed, then enforced",
                vec![&Record::default(), &observed, &enforced],
                2000.,
                (1, 2),
            ),
            ("taken over", vec![&enforced, &enforced], 2000., (0, 0)),
            ("taken over at once", vec![&enforced, &enforced], 1010., (0, 1)),
        ] {
            let (job_metrics, (outbox, queue)) =
                (Arc::<Mutex<JobMetrics>>::default(), Outbox::open());
            let mut monitor =
                JobMonitor::new(ObjectReference::default(), job_metrics.clone(), outbox);
            records
                .iter()
                .for_each(|it| monitor.announce(it, Some(&status), &JobProfile::default, now));
            let counted: u32 = lock(&job_metrics).counters.incidents.values().sum();
            assert_eq!((counted, queue.len()), want, "{case}");
        }
    }

    #[test]
    fn lost_steps_are_counted_once_and_not_again_by_a_new_leader() {
        let resumed = |attempt, lost, reason: Option<&str>| {
            let (steps_lost, reason) = (Some(lost), reason.map(String::from));
            Record {
                rescue: Some(Rescue {
                    attempt,
                    step: Some(9),
                    steps_lost,
                    reason,
                    is_discarded: false,
                }),
                ..Record::default()
            }
        };
        let job_metrics = Arc::<Mutex<JobMetrics>>::default();
        let mut monitor =
            JobMonitor::new(Default::default(), job_metrics.clone(), Outbox::open().0);
        let (old, fallback) = (resumed(2, 500, Some("NaN")), resumed(3, 40, Some("NaN")));
        for record in [&old, &old, &fallback, &fallback, &resumed(4, 1, None)] {
            monitor.follow_rescue(record);
        }
        let counters = &lock(&job_metrics).counters;
        assert_eq!((counters.restored, counters.not_restored, counters.steps_lost), (1, 1, 41));
    }

    #[test]
    fn a_job_is_blind_for_its_condition_for_silent_ranks_and_without_collectives() {
        let unwatched = status(json!({"conditions": [{"type": "Watching", "status": "False",
            "reason": "NoAgent", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"}]}));
        let sees = |reporting, sees_collectives| {
            Some(AttemptStats { reporting, sees_collectives, ..AttemptStats::default() })
        };
        for (phase, status, stats, ranks, want) in [
            (Phase::Running, None, sees(4, true), 4, None),
            (Phase::Running, None, sees(3, true), 4, Some("RanksSilent")),
            (Phase::Running, None, sees(4, false), 4, Some("NoCollectives")),
            (Phase::Running, None, sees(1, false), 1, None),
            (Phase::Starting, None, None, 4, None),
            (Phase::Starting, Some(&unwatched), None, 0, Some("NoAgent")),
            (Phase::Running, Some(&unwatched), sees(0, false), 0, Some("NoAgent")),
            (Phase::Suspended, Some(&unwatched), None, 0, None),
        ] {
            assert_eq!(blind(phase, status, stats.as_ref(), ranks), want, "{phase:?} {stats:?}");
        }
    }

    #[test]
    fn a_verdict_says_whether_its_deadline_has_passed_or_the_trainer_expects_the_wait() {
        let wait = record(1, false).incident.unwrap().verdict;
        for (reason, observed, is_in_phase, state) in [
            (Reason::AttemptStarted, false, false, "suspected"),
            (Reason::AttemptStarted, false, true, "expected"),
            (Reason::Observing, true, true, "observed"),
            (Reason::Holding, false, false, "held"),
        ] {
            let record = record(1, observed).enter(Phase::Running, reason);
            let stats = AttemptStats { is_in_phase, ..AttemptStats::default() };
            let want = VerdictGauge {
                cause: Cause::Absent,
                state,
                ranks: "2-3".into(),
                node: String::new(),
            };
            assert_eq!(verdicts(&record, Some(&wait), None, Some(&stats)), [want]);
        }
    }
}
