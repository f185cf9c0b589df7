//! A job's task: decide, store the decision in status, and only then carry it out.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, DeleteParams, PostParams, Preconditions};
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Resource, ResourceExt};
use rankwarden_coordinator::{Phase, Record};
use rankwarden_protocol::truncate;
use tokio::time::{Instant, sleep, timeout};

use super::{Job, now};
use crate::api::{NcclJob, NcclJobStatus};
use crate::registry::lock;
use crate::roster::Changes;
use crate::{Context, pod, status};

/// A job is looked at no more often than the first, and no less often than the second.
const FASTEST: Duration = Duration::from_millis(50);
const SLOWEST: Duration = Duration::from_millis(500);
/// Changes of status that store no decision are written at most this often. The details of a
/// suspicion that stands change all the time, and are refreshed more rarely still.
const RETELL: Duration = Duration::from_secs(1);
const RETELL_SUSPICION: Duration = Duration::from_secs(30);
/// After a failure, and before the same change to pods is asked for again.
const RETRY: Duration = Duration::from_secs(2);
const API_TIMEOUT: Duration = Duration::from_secs(15);
const PARALLEL_CALLS: usize = 16;

struct Driver {
    job: Arc<Job>,
    context: Arc<Context>,
    name: String,
    jobs: Api<NcclJob>,
    pods: Api<Pod>,
    written_at: Option<Instant>,
    changed: Option<(Changes, Instant)>,
    /// Why the last pod could not be made, and whether no later try can do better.
    trouble: Option<(String, bool)>,
}

impl Job {
    /// Runs until it is aborted.
    pub async fn drive(self: Arc<Self>, context: Arc<Context>) {
        let resource = lock(&self.state).resource.clone();
        let (client, namespace) = (&context.client, resource.namespace().unwrap_or_default());
        let (jobs, pods) = (
            Api::namespaced(client.clone(), &namespace),
            Api::namespaced(client.clone(), &namespace),
        );
        let (name, job) = (resource.name_any(), self.clone());
        let mut driver = Driver {
            job,
            context,
            name,
            jobs,
            pods,
            written_at: None,
            changed: None,
            trouble: None,
        };
        loop {
            let stored = timeout(API_TIMEOUT, driver.store()).await;
            match stored
                .map_err(|late| late.to_string())
                .and_then(|result| result.map_err(|error| error.to_string()))
            {
                Ok(()) => driver.change_pods().await,
                Err(error) => {
                    tracing::warn!(job = %driver.name, %namespace, "cannot write the status: {error}");
                    sleep(RETRY).await;
                }
            }
            sleep(FASTEST).await;
            let is_over =
                lock(&self.state).coordinator.record().phase.is_final() && driver.changed.is_none();
            let _ =
                timeout(if is_over { Duration::MAX } else { SLOWEST }, self.news.notified()).await;
        }
    }
}

impl Driver {
    async fn store(&mut self) -> kube::Result<()> {
        let Some((resource, record, is_decision)) = self.propose() else { return Ok(()) };
        match self.jobs.replace_status(&self.name, &PostParams::default(), &resource).await {
            Ok(written) => {
                self.written_at = Some(Instant::now());
                if is_decision {
                    self.announce(&written, &record);
                }
                self.adopt(written, record);
            }
            // Someone else has written: an edit, or another operator, whose decision then stands.
            Err(kube::Error::Api(status)) if status.code == 409 => {
                let current = self.jobs.get(&self.name).await?;
                if current.uid() == resource.uid() {
                    let record = current.status.as_ref().map(status::to_record).unwrap_or_default();
                    self.adopt(current, record);
                }
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// What to write, if anything: the resource, its record, and whether that is a new one.
    fn propose(&self) -> Option<(NcclJob, Record, bool)> {
        let mut state = lock(&self.job.state);
        if state.coordinator.record().phase.is_final() {
            return None;
        }
        let mut record = state.decide();
        if self.trouble.as_ref().is_some_and(|(_, hopeless)| *hopeless) {
            record.phase = Phase::Failed;
        }
        let is_decision = record != *state.coordinator.record();
        let (old, new) = (
            state.stored(),
            state.status(&record, self.trouble.as_ref().map(|(why, _)| why.as_str())),
        );
        let named =
            |status: &NcclJobStatus| status.suspicion.clone().map(|s| (s.cause, s.culprit_ranks));
        let gap = if named(&new).is_some() && named(&new) == named(&old) {
            RETELL_SUSPICION
        } else {
            RETELL
        };
        let is_due = new != old && self.written_at.is_none_or(|at| at.elapsed() >= gap);
        (is_decision || is_due)
            .then(|| (NcclJob { status: Some(new), ..state.resource.clone() }, record, is_decision))
    }

    fn adopt(&self, resource: NcclJob, record: Record) {
        let mut state = lock(&self.job.state);
        state.coordinator.commit(record, now());
        if resource.metadata.generation >= state.resource.metadata.generation {
            state.coordinator.configure(resource.spec.config());
            state.resource = resource;
        } else {
            // An edit arrived during the write. The next write will conflict, and read it whole.
            state.resource.status = resource.status;
        }
        self.job.news.notify_one();
    }

    /// Logs a stored decision and makes an Event of it, without holding the job up.
    fn announce(&self, resource: &NcclJob, record: &Record) {
        let message = resource.status.as_ref().map_or("", |status| &status.message);
        let (type_, reason, note) = match record.phase {
            Phase::Starting => return,
            Phase::Running => (
                EventType::Normal,
                "AttemptStarted",
                format!("Attempt {} started.", record.attempt),
            ),
            Phase::Stopping => (EventType::Warning, "Incident", message.into()),
            Phase::Succeeded => (EventType::Normal, "Succeeded", message.into()),
            Phase::Failed => (EventType::Warning, "Failed", message.into()),
        };
        tracing::info!(job = %self.name, namespace = resource.namespace(), reason, note);
        let note = Some(truncate(&note, status::MAX_TEXT));
        let event = Event {
            type_,
            reason: reason.into(),
            note,
            action: "Coordinate".into(),
            secondary: None,
        };
        // A recorder folds Events of one reason into the first, so each gets a new one.
        let (recorder, about) = (
            Recorder::new(self.context.client.clone(), "rankwarden".into()),
            resource.object_ref(&()),
        );
        tokio::spawn(async move {
            if let Err(error) = recorder.publish(&event, &about).await {
                tracing::warn!("cannot publish an Event: {error}");
            }
        });
    }

    async fn change_pods(&mut self) {
        let (changes, resource, attempt) = {
            let state = lock(&self.job.state);
            let changes = state.changes();
            if changes == Changes::default() {
                (self.changed, self.trouble) = (None, None);
                return;
            }
            (changes, state.resource.clone(), state.coordinator.record().attempt)
        };
        // The watch has yet to show what was asked for, or asking has just failed.
        if self
            .changed
            .as_ref()
            .is_some_and(|(last, at)| at.elapsed() < RETRY && is_part_of(&changes, last))
        {
            return;
        }
        let (pods, sidecars, resource) = (&self.pods, &self.context.sidecars, &resource);
        let deletions = stream::iter(changes.delete.clone()).for_each_concurrent(
            PARALLEL_CALLS,
            |pod| async move {
                let preconditions =
                    Some(Preconditions { uid: Some(pod.uid), resource_version: None });
                let params = DeleteParams { preconditions, ..DeleteParams::default() };
                if let Ok(Err(error)) = timeout(API_TIMEOUT, pods.delete(&pod.name, &params)).await
                {
                    tracing::warn!(pod = %pod.name, "cannot delete: {error}");
                }
            },
        );
        deletions.await;
        let creations = stream::iter(changes.create.clone()).map(|(slot, generation)| async move {
            let pod = pod::build(resource, sidecars, slot, generation, attempt);
            match timeout(API_TIMEOUT, pods.create(&PostParams::default(), &pod)).await {
                Ok(Ok(_)) => None,
                Ok(Err(kube::Error::Api(status))) => Some((status.message, status.code == 422)),
                Ok(Err(error)) => Some((error.to_string(), false)),
                Err(late) => Some((late.to_string(), false)),
            }
        });
        let mut troubles = creations.buffered(PARALLEL_CALLS).filter_map(std::future::ready);
        self.trouble = troubles.next().await;
        drop(troubles);
        self.changed = Some((changes, Instant::now()));
    }
}

fn is_part_of(changes: &Changes, whole: &Changes) -> bool {
    let deleted = |uid: &String| whole.delete.iter().any(|pod| pod.uid == *uid);
    changes.create.iter().all(|pod| whole.create.binary_search(pod).is_ok())
        && changes.delete.iter().all(|pod| deleted(&pod.uid))
}
