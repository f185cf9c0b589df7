//! One job's metrics between scrapes, and which of them a scrape gets. Pure.
//!
//! `increase()` misses what a counter has counted before its first sample and after its last. So the
//! first sample that Prometheus takes is zero, and counters outlast their job by a little.

use std::collections::HashMap;
use std::time::Duration;

use rankwarden_coordinator::{AttemptStats, CheckOutcome, Phase, Reason};
use rankwarden_protocol::Cause;

use super::exposition::{Exposition, Family};
use super::time_accounting::ACTIVITIES;
use crate::api::{CAUSES, name, word};

/// Time for a last scrape at any usual interval.
const LINGER: Duration = Duration::from_secs(120);
/// Counters that nobody has scraped for this long had no Prometheus, so they do not start at zero.
const YOUNG: Duration = Duration::from_secs(300);

const PHASE: Family = Family("rankwarden_job_phase", "1 for the phase that the job is in.");
const ENDED: Family =
    Family("rankwarden_job_end_timestamp_seconds", "When the job succeeded or failed.");
const ATTEMPT: Family = Family("rankwarden_job_attempt", "The current attempt, from 1.");
const GPUS: Family = Family("rankwarden_job_gpus", "GPUs that the job's ranks ask for.");
const HELD_GPUS: Family =
    Family("rankwarden_job_held_gpus", "GPUs of the job's pods that have nodes, spares included.");
const RANKS: Family = Family("rankwarden_job_ranks", "Ranks that the job is known to have.");
const MISSING: Family =
    Family("rankwarden_job_missing_ranks", "Ranks that a job with minReplicas runs without.");
const REPORTING: Family =
    Family("rankwarden_job_reporting_ranks", "Ranks that have reported lately, or have exited.");
const BLIND: Family = Family("rankwarden_job_blind", "1 while a hang could go undetected.");
const VERDICT: Family =
    Family("rankwarden_job_verdict", "1 while a stall, a fault or a straggler is reported.");
const STEP: Family = Family("rankwarden_job_step", "The step that the trainer has reported.");
const WAIT: Family = Family(
    "rankwarden_job_oldest_wait_seconds",
    "How long ranks have waited for one that does not move.",
);
const DURATION: Family = Family(
    "rankwarden_job_collective_duration_seconds",
    "Mean time that a rank has spent in one of its latest collectives.",
);
const LATENESS: Family = Family(
    "rankwarden_job_rank_lateness_ratio",
    "How late one of the slowest ranks is against its group's median rank, as a share of the time.",
);
const COLLECTIVES: Family = Family(
    "rankwarden_job_collectives_total",
    "Collectives, sends and receives issued, in the mean over the ranks.",
);
const INCIDENTS: Family =
    Family("rankwarden_job_incidents_total", "Incidents, whether acted on or only observed.");
const NODE_CHECKS: Family =
    Family("rankwarden_job_node_checks_total", "Checks of the job's nodes, by what they found.");
const RESCUES: Family = Family(
    "rankwarden_job_rescues_total",
    "Restarts of a protected script, by what it resumed from.",
);
const STEPS_LOST: Family = Family(
    "rankwarden_job_steps_lost_total",
    "Finished steps that a protected script had to repeat.",
);
const TIME: Family =
    Family("rankwarden_job_time_seconds_total", "The job's time, by what it was spent on.");
const GPU_TIME: Family =
    Family("rankwarden_job_gpu_time_seconds_total", "The job's time multiplied by its GPUs.");

/// A job's kind, namespace and name.
pub type JobKey = [String; 3];

#[derive(Default)]
pub struct JobMetrics {
    /// `None` until the job has been sampled.
    pub gauges: Option<Gauges>,
    pub counters: Counters,
    /// When the job was last sampled, and last seen not to be over.
    seen_at: Duration,
    active_at: Option<Duration>,
    first_scrape: FirstScrape,
}

/// Knows which scrape is to get zeros.
#[derive(Default)]
pub struct FirstScrape {
    /// When the counters began to count.
    began: Duration,
    is_over: bool,
}

#[derive(Default)]
pub struct Gauges {
    pub phase: Phase,
    pub reason: Reason,
    pub ended_at: Option<f64>,
    /// The cause and the node of the incident that it has failed of.
    pub failure: Option<(String, String)>,
    pub attempt: u32,
    pub gpus: u32,
    pub held_gpus: u32,
    pub ranks: u32,
    pub missing_ranks: u32,
    pub blind: Option<String>,
    pub verdicts: Vec<VerdictGauge>,
    pub stats: Option<AttemptStats>,
}

#[derive(Debug, PartialEq)]
pub struct VerdictGauge {
    pub cause: Cause,
    pub state: &'static str,
    pub ranks: String,
    pub node: String,
}

#[derive(Default)]
pub struct Counters {
    pub operations: f64,
    pub incidents: HashMap<Cause, u32>,
    pub node_checks: HashMap<CheckOutcome, u32>,
    pub restored: u32,
    pub not_restored: u32,
    pub steps_lost: u64,
    pub seconds: [f64; ACTIVITIES.len()],
    pub gpu_seconds: [f64; ACTIVITIES.len()],
}

#[derive(Clone, Copy)]
pub struct Scrape {
    pub now: Duration,
    pub is_prometheus: bool,
}

impl FirstScrape {
    pub fn is_now(&mut self, scrape: Scrape) -> bool {
        let is_first = scrape.is_prometheus && !std::mem::replace(&mut self.is_over, true);
        is_first && scrape.now.saturating_sub(self.began) < YOUNG
    }
}

impl JobMetrics {
    /// Notes that the job has been sampled.
    pub fn touch(&mut self, phase: Phase, now: Duration) {
        self.seen_at = now;
        if !phase.is_final() && self.active_at.replace(now).is_none() {
            self.first_scrape.began = now;
        }
    }

    /// Whether metrics that are no longer updated have had their last scrape.
    pub fn has_expired(&self, now: Duration) -> bool {
        now.saturating_sub(self.seen_at) > LINGER
    }

    /// `is_followed` is false once the job is deleted, or another replica has it.
    pub fn write(&mut self, key: &JobKey, is_followed: bool, scrape: Scrape, to: &mut Exposition) {
        let Some(gauges) = &self.gauges else { return };
        // Prometheus has its own use for `job`, and most set-ups for `namespace`.
        let [kind, namespace, job] = key.each_ref().map(String::as_str);
        let job = [("job_kind", kind), ("job_namespace", namespace), ("job_name", job)];
        let mut add = |family: &Family, labels: &[(&str, &str)], value: f64| {
            to.add(family, job.iter().chain(labels).copied(), value);
        };
        let phase = name(gauges.phase);
        if let Some(at) = gauges.ended_at {
            let reason = name(gauges.reason);
            let mut labels = vec![("phase", phase.as_str()), ("reason", &reason)];
            if let Some((cause, node)) = &gauges.failure {
                labels.extend([("cause", cause.as_str()), ("node_name", node)]);
            }
            add(&ENDED, &labels, at);
        }
        if is_followed {
            add(&PHASE, &[("phase", &phase)], 1.);
            if !gauges.phase.is_final() {
                gauges.write(&mut add);
            }
        }
        let is_recent = self.active_at.is_some_and(|at| scrape.now.saturating_sub(at) <= LINGER);
        if is_recent || is_followed && !gauges.phase.is_final() {
            let is_first = self.first_scrape.is_now(scrape);
            is_first.then(Counters::default).as_ref().unwrap_or(&self.counters).write(&mut add);
        }
    }
}

impl Gauges {
    fn write(&self, add: &mut impl FnMut(&Family, &[(&str, &str)], f64)) {
        add(&ATTEMPT, &[], self.attempt.into());
        add(&GPUS, &[], self.gpus.into());
        add(&HELD_GPUS, &[], self.held_gpus.into());
        add(&RANKS, &[], self.ranks.into());
        add(&MISSING, &[], self.missing_ranks.into());
        if let Some(reason) = &self.blind {
            add(&BLIND, &[("reason", reason)], 1.);
        }
        for VerdictGauge { cause, state, ranks, node } in &self.verdicts {
            let cause = &*cause.to_string();
            let labels =
                [("cause", cause), ("state", state), ("ranks", ranks), ("node_name", node)];
            add(&VERDICT, &labels, 1.);
        }
        let Some(stats) = &self.stats else { return };
        add(&REPORTING, &[], stats.reporting.into());
        add(&WAIT, &[], stats.oldest_wait.as_secs_f64());
        if let Some(step) = stats.step {
            add(&STEP, &[], step as f64);
        }
        for (op, duration) in &stats.durations {
            add(&DURATION, &[("op", &op.to_string())], duration.as_secs_f64());
        }
        for late in &stats.late {
            let node = late.node.as_deref().unwrap_or_default();
            add(&LATENESS, &[("rank", &late.rank.to_string()), ("node_name", node)], late.share);
        }
    }
}

impl Counters {
    fn write(&self, add: &mut impl FnMut(&Family, &[(&str, &str)], f64)) {
        add(&COLLECTIVES, &[], self.operations);
        let usual = CAUSES.map(word::<Cause>);
        let others = self.incidents.keys().copied().filter(|it| !usual.contains(it));
        for cause in usual.into_iter().chain(others) {
            let count = self.incidents.get(&cause).copied().unwrap_or(0);
            add(&INCIDENTS, &[("cause", &cause.to_string())], count.into());
        }
        use CheckOutcome::{BadNode, Fabric, Inconclusive, Passed};
        for outcome in [Passed, BadNode, Fabric, Inconclusive] {
            let count = self.node_checks.get(&outcome).copied().unwrap_or(0);
            add(&NODE_CHECKS, &[("outcome", &name(outcome))], count.into());
        }
        add(&RESCUES, &[("resumed_from", "rescue")], self.restored.into());
        add(&RESCUES, &[("resumed_from", "checkpoint")], self.not_restored.into());
        add(&STEPS_LOST, &[], self.steps_lost as f64);
        for (index, activity) in ACTIVITIES.into_iter().enumerate() {
            add(&TIME, &[("activity", activity)], self.seconds[index]);
            add(&GPU_TIME, &[("activity", activity)], self.gpu_seconds[index]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CRASHES: &str = r#"rankwarden_job_incidents_total{job_kind="K",job_namespace="a",job_name="b",cause="crashed"}"#;

    fn crashed(phase: Phase) -> JobMetrics {
        let gauges =
            Gauges { phase, ended_at: phase.is_final().then_some(5.), ..Gauges::default() };
        let counters = Counters { incidents: [(Cause::Crashed, 1)].into(), ..Counters::default() };
        JobMetrics {
            gauges: Some(gauges),
            counters,
            active_at: Some(Duration::ZERO),
            ..JobMetrics::default()
        }
    }

    fn text(
        job_metrics: &mut JobMetrics,
        is_followed: bool,
        seconds: u64,
        is_prometheus: bool,
    ) -> String {
        let scrape = Scrape { now: Duration::from_secs(seconds), is_prometheus };
        let mut exposition = Exposition::default();
        job_metrics.write(&["K", "a", "b"].map(String::from), is_followed, scrape, &mut exposition);
        exposition.text()
    }

    fn families(text: &str) -> Vec<&str> {
        text.lines()
            .filter_map(|it| it.strip_prefix("# TYPE rankwarden_job_")?.split(' ').next())
            .collect()
    }

    #[test]
    fn only_the_first_sample_that_prometheus_takes_is_zero() {
        let mut job_metrics = crashed(Phase::Running);
        for (is_prometheus, count) in [(false, 1), (true, 0), (true, 1), (false, 1)] {
            assert!(
                text(&mut job_metrics, true, 0, is_prometheus)
                    .contains(&format!("{CRASHES} {count}\n"))
            );
        }
    }

    #[test]
    fn a_prometheus_that_comes_much_later_does_not_take_old_incidents_for_new() {
        for (scraped_at, count) in [(1010, 0), (2000, 1)] {
            let mut job_metrics = JobMetrics { active_at: None, ..crashed(Phase::Running) };
            for seconds in [1000, scraped_at] {
                job_metrics.touch(Phase::Running, Duration::from_secs(seconds));
            }
            assert!(
                text(&mut job_metrics, true, scraped_at, true)
                    .contains(&format!("{CRASHES} {count}\n"))
            );
        }
    }

    #[test]
    fn counters_outlast_a_job_for_a_last_scrape_and_a_finished_job_keeps_two_series() {
        let deleted = text(&mut crashed(Phase::Running), false, 100, false);
        assert!(
            deleted.contains(CRASHES) && families(&deleted).iter().all(|it| it.ends_with("_total"))
        );
        assert!(crashed(Phase::Running).has_expired(Duration::from_secs(121)));

        let mut failed = crashed(Phase::Failed);
        let at_once = text(&mut failed, false, 100, false);
        assert!(at_once.contains(CRASHES) && families(&at_once).contains(&"end_timestamp_seconds"));
        assert_eq!(
            families(&text(&mut failed, true, 121, false)),
            ["end_timestamp_seconds", "phase"]
        );
    }
}
