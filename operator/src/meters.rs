//! The counters and histograms of the whole process. Every replica has every series from its start,
//! at zero, so `increase()` sees the first event of each kind.

use std::sync::LazyLock;
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, Opts};
use rankwarden_protocol::Cause;
use rankwarden_transport::Refusal;

use crate::api::CAUSES;

pub static METERS: LazyLock<Meters> = LazyLock::new(Meters::new);

pub struct Meters {
    naming: HistogramVec,
    recovery: HistogramVec,
    calls: HistogramVec,
    reports: IntCounterVec,
    admissions: IntCounterVec,
    posts: IntCounterVec,
}

impl Meters {
    pub fn new() -> Self {
        Self {
            naming: histogram(
                "rankwarden_time_to_name_seconds",
                "Time from a fault until it was diagnosed, for each incident.",
                ("cause", &CAUSES),
                &[0.5, 1., 2.5, 5., 7.5, 10., 30., 120., 600., 1800.],
            ),
            recovery: histogram(
                "rankwarden_time_to_recover_seconds",
                "Time from the decision to restart a job until it trained again.",
                ("cause", &CAUSES),
                &[2.5, 5., 10., 20., 40., 80., 160., 320., 640., 1800., 3600.],
            ),
            calls: histogram(
                "rankwarden_api_request_duration_seconds",
                "Calls to the Kubernetes API, without watches and the Lease.",
                ("outcome", &["ok", "conflict", "refused", "failed"]),
                &[0.01, 0.025, 0.1, 0.25, 1., 2.5, 10.],
            ),
            reports: counter(
                "rankwarden_reports_total",
                "Accepted reports and refused requests from agents.",
                &["taken", "standby", "repeated", "denied", "invalid", "throttled", "failed"],
            ),
            admissions: counter(
                "rankwarden_admissions_total",
                "Pods that the admission webhook was asked about.",
                &["injected", "skipped", "failed"],
            ),
            posts: counter(
                "rankwarden_incident_posts_total",
                "Incidents that were to be posted to the incident webhook.",
                &["delivered", "failed", "dropped"],
            ),
        }
    }

    pub fn named(&self, cause: Cause, seconds: f64) {
        self.naming.with_label_values(&[cause.to_string()]).observe(seconds);
    }

    pub fn recovered(&self, cause: Cause, seconds: f64) {
        self.recovery.with_label_values(&[cause.to_string()]).observe(seconds);
    }

    pub fn called(&self, outcome: &str, took: Duration) {
        self.calls.with_label_values(&[outcome]).observe(took.as_secs_f64());
    }

    pub fn count_report(&self, refusal: Option<&Refusal>) {
        let outcome = match refusal {
            None => "taken",
            Some(Refusal::NotLeader) => "standby",
            Some(Refusal::Repeated) => "repeated",
            Some(Refusal::Unauthenticated | Refusal::Forbidden | Refusal::Foreign) => "denied",
            Some(Refusal::TooOften) => "throttled",
            Some(Refusal::Unavailable(_)) => "failed",
            Some(_) => "invalid",
        };
        self.reports.with_label_values(&[outcome]).inc();
    }

    pub fn admitted(&self, outcome: &str) {
        self.admissions.with_label_values(&[outcome]).inc();
    }

    pub fn posted(&self, outcome: &str) {
        self.posts.with_label_values(&[outcome]).inc();
    }

    pub fn collect(&self) -> Vec<MetricFamily> {
        let Self { naming, recovery, calls, reports, admissions, posts } = self;
        let all: [&dyn Collector; _] = [naming, recovery, calls, reports, admissions, posts];
        all.into_iter().flat_map(Collector::collect).collect()
    }
}

fn histogram(name: &str, help: &str, label: (&str, &[&str]), buckets: &[f64]) -> HistogramVec {
    let options = HistogramOpts::new(name, help).buckets(buckets.into());
    let family = HistogramVec::new(options, &[label.0]).expect("the names are valid");
    for value in label.1 {
        family.with_label_values(&[value]);
    }
    family
}

fn counter(name: &str, help: &str, outcomes: &[&str]) -> IntCounterVec {
    let family =
        IntCounterVec::new(Opts::new(name, help), &["outcome"]).expect("the names are valid");
    for outcome in outcomes {
        family.with_label_values(&[outcome]);
    }
    family
}
