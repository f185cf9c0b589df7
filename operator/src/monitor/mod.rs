//! Metrics, and the webhook to which incidents are posted.
//!
//! ```text
//! a job's task ─sample─▶ job ─▶ job_metrics ─────┐
//!                         │         meters ──────┼─▶ exposition ─▶ /metrics
//!                         ▼         quarantine ──┘
//!                      webhook
//! ```
//!
//! A scrape takes no job's lock. The names of metrics and labels are API, and `docs/reference/metrics.md` lists them.

mod exposition;
mod job;
mod job_metrics;
mod time_accounting;
mod webhook;

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::ResourceExt;
use rankwarden_protocol::Cause;

use self::exposition::{Exposition, Family};
pub use self::job::{JobMonitor, Sample};
use self::job_metrics::{FirstScrape, JobKey, JobMetrics, Scrape};
use self::webhook::Outbox;
use crate::api::word;
use crate::meters::{METERS, Meters};
use crate::quarantine::QuarantineController;
use crate::{Config, listen, lock, now};

const TIDY_EVERY: Duration = Duration::from_secs(10);
/// Prometheus sends this, and a person with curl does not.
const SCRAPE_HEADER: &str = "x-prometheus-scrape-timeout-seconds";

const BUILD: Family = Family("rankwarden_build_info", "1, with the operator's version.");
const LEADER: Family =
    Family("rankwarden_leader", "1 if this replica leads and has read the pods and nodes, else 0.");
const QUARANTINE: Family = Family("rankwarden_quarantine_info", "1 for each NodeQuarantine.");
const USED: Family = Family("rankwarden_quarantine_used", "Nodes that count against a limit.");
const ALLOWED: Family = Family("rankwarden_quarantine_allowed", "Nodes that a limit allows.");

/// One for the process.
pub struct Monitor {
    listener: Option<TcpListener>,
    outbox: Outbox,
    store: Arc<MetricsStore>,
}

/// What a scrape reads.
#[derive(Default)]
struct MetricsStore {
    term: Mutex<Weak<QuarantineController>>,
    /// Each is shared with its job's monitor, for as long as there is one. A job that is recreated
    /// under its name, or that comes back in a later term, goes on with the same counters.
    jobs: Mutex<BTreeMap<JobKey, Arc<Mutex<JobMetrics>>>>,
    /// That of the meters.
    first_scrape: Mutex<FirstScrape>,
}

impl Monitor {
    pub fn new(config: &Config) -> std::io::Result<Self> {
        let bind = |port| {
            listen(port).map_err(|error| {
                std::io::Error::new(error.kind(), format!("port {port}, for metrics: {error}"))
            })
        };
        // A Secret's value often ends with a newline.
        let url = std::env::var(webhook::VARIABLE).unwrap_or_default().trim().to_owned();
        let outbox = (!url.is_empty()).then(|| {
            let (outbox, queue) = Outbox::open();
            tokio::spawn(async move { webhook::deliver(&url, queue).await });
            outbox
        });
        let listener = config.metrics_port.map(bind).transpose()?;
        Ok(Self { listener, outbox: outbox.unwrap_or_default(), store: Arc::default() })
    }

    /// Serves metrics, until that fails.
    pub async fn run(&self) -> std::io::Result<()> {
        let tidy = async {
            loop {
                tokio::time::sleep(TIDY_EVERY).await;
                self.store.tidy(now().monotonic);
            }
        };
        let Some(listener) = &self.listener else { return tidy.await };
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener.try_clone()?)?;
        let (store, turn) = (self.store.clone(), Arc::new(tokio::sync::Mutex::new(())));
        let metrics = async move |headers: HeaderMap| {
            let is_prometheus = headers.contains_key(SCRAPE_HEADER);
            // Anyone may ask, so scrapes take turns, and on no thread that a job needs.
            let turn = turn.lock_owned().await;
            let text = tokio::task::spawn_blocking(move || {
                let _turn = turn;
                store.text(Scrape { now: now().monotonic, is_prometheus })
            });
            let text = text.await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
            ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)
        };
        let routes = axum::Router::new().route("/metrics", axum::routing::get(metrics));
        tokio::select! {
            result = axum::serve(listener, routes) => result,
            never = tidy => never,
        }
    }

    /// A term as leader has begun and has read the pods and nodes, or has ended.
    pub fn lead(&self, quarantines: Option<&Arc<QuarantineController>>) {
        *lock(&self.store.term) = quarantines.map(Arc::downgrade).unwrap_or_default();
    }

    pub fn follow(&self, job: ObjectReference) -> JobMonitor {
        let key = [&job.kind, &job.namespace, &job.name].map(|it| it.clone().unwrap_or_default());
        let job_metrics = lock(&self.store.jobs).entry(key).or_default().clone();
        JobMonitor::new(job, job_metrics, self.outbox.clone())
    }
}

impl MetricsStore {
    fn text(&self, scrape: Scrape) -> String {
        let mut to = Exposition::default();
        let is_first = lock(&self.first_scrape).is_now(scrape);
        to.extend(if is_first { Meters::new().collect() } else { METERS.collect() });
        #[cfg(target_os = "linux")]
        to.extend(prometheus::core::Collector::collect(
            &prometheus::process_collector::ProcessCollector::for_self(),
        ));
        to.add(&BUILD, [("version", env!("CARGO_PKG_VERSION"))], 1.);

        let term = lock(&self.term).upgrade();
        to.add(&LEADER, [], u8::from(term.is_some()).into());
        if let Some(quarantines) = term {
            write_quarantines(&quarantines, &mut to);
        }

        for (key, job_metrics) in lock(&self.jobs).iter() {
            lock(job_metrics).write(key, is_followed(job_metrics), scrape, &mut to);
        }
        to.text()
    }

    fn tidy(&self, now: Duration) {
        lock(&self.jobs).retain(|_, job| is_followed(job) || !lock(job).has_expired(now));
    }
}

fn is_followed(job_metrics: &Arc<Mutex<JobMetrics>>) -> bool {
    Arc::strong_count(job_metrics) > 1
}

fn write_quarantines(quarantines: &QuarantineController, to: &mut Exposition) {
    let (all, limits) = quarantines.usage();
    for (limit, usage) in [("maxNodes", limits.at_once), ("maxPerHour", limits.per_hour)] {
        to.add(&USED, [("limit", limit)], usage.used as f64);
        to.add(&ALLOWED, [("limit", limit)], usage.allowed as f64);
    }
    for quarantine in all {
        let Some(status) = &quarantine.status else { continue };
        let incident = quarantine.spec.incident.as_ref();
        let cause = incident.map_or("manual".into(), |it| word::<Cause>(&it.cause).to_string());
        let node = quarantine.name_any();
        to.add(
            &QUARANTINE,
            [("node_name", &*node), ("phase", &status.phase), ("cause", &cause)],
            1.,
        );
    }
}

#[cfg(test)]
mod tests {
    use rankwarden_coordinator::{Coordinator, Now, Record};

    use super::*;
    use crate::profile::JobProfile;

    #[test]
    fn a_job_that_is_made_again_has_one_set_of_series_and_a_deleted_one_soon_has_none() {
        let monitor = Monitor { listener: None, outbox: Outbox::default(), store: Arc::default() };
        let now = Now { monotonic: Duration::ZERO, unix: 0. };
        let coordinator = &Coordinator::new(Default::default(), Record::default(), now);
        let jobs = ["old", "new"].map(|uid| {
            let mut job =
                monitor.follow(ObjectReference { uid: Some(uid.into()), ..Default::default() });
            job.observe(Sample { coordinator, status: None, profile: &JobProfile::default, now });
            job
        });
        let series = |seconds| {
            let now = Duration::from_secs(seconds);
            monitor.store.tidy(now);
            let text = monitor.store.text(Scrape { now, is_prometheus: false });
            ["attempt{", "collectives_total{"]
                .map(|it| text.matches(&format!("\nrankwarden_job_{it}")).count())
        };
        assert_eq!(series(1000), [1, 1]);
        drop(jobs);
        assert_eq!([series(100), series(121)], [[0, 1], [0, 0]]);
        assert!(lock(&monitor.store.jobs).is_empty());
    }
}
