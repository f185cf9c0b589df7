//! A job's task: decide, store the decision in status, and only then carry it out.
//!
//! This is not a kube `Controller`, because agents' reports drive it more than changes of objects do.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::api::{Api, PostParams};
use kube::core::object::HasStatus;
use kube::{Resource, ResourceExt};
use rankwarden_coordinator::{REPORT_TTL, Record};
use rankwarden_protocol::{BundleId, BundleKind, Incident};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::recorder::RecordedIncidents;
use super::requeue::RequeueDelay;
use super::{Job, JobBackend, JobProfile, JobState, status};
use crate::api::{JobStatus, time};
use crate::context::Context;
use crate::evidence::{BundleIndex, Folder};
use crate::history::CulpritDetails;
use crate::monitor::{JobMonitor, Sample};
use crate::{CallError, Config, call, lock, now, only, watch};

/// Changes of status that store no decision are written at most this often. The details of a
/// lasting suspicion change all the time, and are refreshed more rarely still.
const WRITE_INTERVAL: Duration = Duration::from_secs(1);
const SUSPICION_WRITE_INTERVAL: Duration = Duration::from_secs(30);
/// After a failure.
const RETRY: Duration = Duration::from_secs(2);

/// The task's own state. What it records outside the job is in `recorder.rs`.
pub struct Driver<B: JobBackend> {
    pub job: Arc<Job<B>>,
    pub context: Arc<Context>,
    pub reference: ObjectReference,
    /// The ids of the Events of the stored status.
    pub published: HashSet<u64>,
    pub history: RecordedIncidents,
    name: String,
    api: Api<B::Resource>,
    pods: Api<Pod>,
    written_at: Instant,
    monitor: JobMonitor,
}

/// A status to write, and the record that it stores.
struct Proposal<R> {
    resource: R,
    record: Record,
    /// Of a new incident or dump, from before any rank was stopped.
    evidence: Option<(BundleId, BundleIndex, CulpritDetails)>,
}

impl<B: JobBackend> Job<B> {
    /// Runs until it is aborted.
    pub async fn drive(self: Arc<Self>) {
        let resource = lock(&self.state).resource.clone();
        let context = lock(&self.state).context.clone();
        let (job, namespace) = (resource.name_any(), resource.namespace().unwrap_or_default());
        let is_new = resource.status().is_none();
        let mut driver = Driver {
            job: self.clone(),
            reference: resource.object_ref(&()),
            published: HashSet::new(),
            history: RecordedIncidents::default(),
            name: job.clone(),
            api: Api::namespaced(context.client.clone(), &namespace),
            pods: Api::namespaced(context.client.clone(), &namespace),
            // What a new leader knows before every agent has reported is not worth a write.
            written_at: Instant::now() + if is_new { Duration::ZERO } else { REPORT_TTL },
            monitor: context.monitor.follow(resource.object_ref(&())),
            context,
        };
        driver.take_over().await;
        loop {
            let stepped = driver.step().await;
            driver.record_incidents().await;
            match stepped {
                Ok(cost) => self.delay(cost).await,
                Err(error) => {
                    tracing::warn!(
                        job,
                        namespace,
                        "a step failed, and will be tried again: {error}"
                    );
                    sleep(RETRY).await;
                }
            }
        }
    }

    /// Waits until the next reconcile is due.
    async fn delay(&self, cost: Duration) {
        let is_over = lock(&self.state).coordinator.record().phase.is_final();
        let (delay, began) = (RequeueDelay::after(cost, is_over), Instant::now());
        let after = async |pause, cue: &Notify| {
            sleep_until(began + pause).await;
            cue.notified().await;
        };
        tokio::select! {
            () = after(delay.with_changes, &self.changes) => {}
            () = after(delay.with_reports, &self.reports) => {}
            () = sleep_until(began + delay.with_nothing) => {}
        }
    }
}

impl<B: JobBackend> Driver<B> {
    /// Reconciles once. Returns how long that held the lock that reports need.
    async fn step(&mut self) -> Result<Duration, CallError> {
        let is_behind = |state: &JobState<B>| state.seen > watch::version(&state.resource);
        if is_behind(&lock(&self.job.state)) {
            self.refresh().await?;
        }
        let quarantined = self.request_quarantine().await;
        let mut began = Instant::now();
        let proposal = self.propose(quarantined);
        self.sample();
        if let Some(proposal) = proposal {
            self.store(proposal).await?;
            // What follows from a decision does not wait for the diagnosis that led to it.
            began = Instant::now();
        }
        let has_expired = B::has_expired(&lock(&self.job.state));
        let has_work = has_expired || B::has_work(&mut lock(&self.job.state));
        let cost = began.elapsed();
        // Leaders can overlap. One whose record is out of date must not touch a pod.
        if !has_work || !self.refresh().await? {
            return Ok(cost);
        }
        // The refresh may have brought an edit of its lifetime.
        if B::has_expired(&lock(&self.job.state)) && self.record_incidents().await {
            call(self.api.delete(&self.name, &only(self.reference.uid.clone()))).await?;
        } else {
            B::work(&self.job, &self.pods, &self.context).await?;
        }
        Ok(cost)
    }

    pub fn profile(&self) -> JobProfile {
        B::profile(&lock(&self.job.state))
    }

    fn sample(&mut self) {
        let state = &*lock(&self.job.state);
        self.monitor.observe(Sample {
            coordinator: &state.coordinator,
            status: state.resource.status(),
            profile: &|| B::profile(state),
            now: now(),
        });
    }

    fn propose(&self, quarantined: Option<Record>) -> Option<Proposal<B::Resource>> {
        let (context, state) = (&self.context, &mut *lock(&self.job.state));
        let wanted = state.coordinator.wanted_histories().to_vec();
        let decided = quarantined.or_else(|| B::decide(state, &context.nodes()));
        if state.coordinator.wanted_histories() != wanted {
            self.job.orders.notify_waiters();
        }
        let stored = state.coordinator.record();
        let (record, old) = (decided.unwrap_or_else(|| stored.clone()), state.stored());
        let new = if record == *stored && record.phase.is_final() {
            // A finished job's status is final, apart from its generation and completion time.
            JobStatus {
                observed_generation: state.resource.meta().generation,
                completion_time: old.completion_time.clone().or(Some(time(now().unix))),
                ..old.clone()
            }
        } else {
            let locate = |bundle| context.sink.locate(&Folder::of(&state.resource, bundle));
            let mut status = status::of_record(&record, &old, locate);
            status.observed_generation = state.resource.meta().generation;
            let description = B::describe(state, &mut status, &record);
            description.complete(status, &record, &state.coordinator, now().unix)
        };
        let gist = |it: &JobStatus| {
            it.suspicion.clone().map(|s| (s.cause, s.culprit_ranks, it.observed_generation))
        };
        let stands = gist(&new).is_some() && gist(&new) == gist(&old);
        let gap = if stands { SUSPICION_WRITE_INTERVAL } else { WRITE_INTERVAL };
        if record == *stored && (new == old || self.written_at.elapsed() < gap) {
            return None;
        }
        let evidence = added(stored, &record).map(|(bundle, incident)| {
            let ranks = state.coordinator.evidence(now());
            (
                bundle,
                BundleIndex::new(incident, &ranks),
                CulpritDetails::of(&incident.verdict, &ranks),
            )
        });
        let evidence_key =
            new.evidence_key.clone().or_else(|| evidence.as_ref().and(new_key(&context.config)));
        let mut resource = state.resource.clone();
        *resource.status_mut() = Some(JobStatus { evidence_key, ..new });
        Some(Proposal { resource, record, evidence })
    }

    async fn store(&mut self, proposal: Proposal<B::Resource>) -> Result<(), CallError> {
        let Proposal { resource, record, evidence } = proposal;
        let params = PostParams::default();
        let written = match call(self.api.replace_status(&self.name, &params, &resource)).await {
            Err(error) if error.code == Some(409) => return self.refresh().await.map(drop),
            written => written?,
        };
        self.written_at = self.written_at.max(Instant::now());
        let status = written.status().cloned().unwrap_or_default();
        self.adopt(written, record.clone());
        let profile = self.profile();
        if let Some((bundle, index, details)) = evidence {
            if bundle.kind == BundleKind::Incident {
                self.note_faults(&status, &profile);
                self.history.details.insert(bundle.number, details);
            }
            self.archive(bundle, index);
        }
        self.monitor.stored(&record, Some(&status), &profile);
        self.announce(&status, &profile).await;
        Ok(())
    }

    /// Reads the job, and returns whether we had its status already. If not, another operator has
    /// written one, or a write of ours went through unanswered, and that decision is adopted.
    async fn refresh(&mut self) -> Result<bool, CallError> {
        let current = call(self.api.get(&self.name)).await?;
        if current.uid() != self.reference.uid || current.meta().deletion_timestamp.is_some() {
            return Ok(false);
        }
        let is_same = current.status() == lock(&self.job.state).resource.status();
        if is_same {
            let record = lock(&self.job.state).coordinator.record().clone();
            self.adopt(current, record);
        } else {
            let record = current.status().map(status::to_record).unwrap_or_default();
            self.adopt(current, record);
            self.take_over().await;
        }
        Ok(is_same)
    }

    fn adopt(&self, resource: B::Resource, record: Record) {
        let mut state = lock(&self.job.state);
        state.coordinator.commit(record, now());
        state.resource = resource;
        state.configure();
        self.job.changes.notify_one();
        self.job.orders.notify_waiters();
    }
}

/// The dump or the incident that `record` adds to the one `before`.
fn added<'a>(before: &Record, record: &'a Record) -> Option<(BundleId, &'a Incident)> {
    let dump = record.dump.as_ref().filter(|_| record.dump != before.dump);
    let known = before.incident.as_ref().map(BundleId::of);
    let incident = record.incident.as_ref().filter(|it| Some(BundleId::of(it)) != known);
    dump.map(|dump| (BundleId::dump(dump.incident.number), &dump.incident))
        .or(incident.map(|it| (BundleId::of(it), it)))
}

/// A key begins with the operator's namespace and Service, which a tenant may not look up.
fn new_key(config: &Config) -> Option<String> {
    let bytes = ring::rand::generate::<[u8; 16]>(&ring::rand::SystemRandom::new()).ok()?;
    let random = u128::from_le_bytes(bytes.expose());
    Some(format!("{}/{}/{random:032x}", config.namespace, config.name))
}
