//! The jobs and pods that the watches have seen, and a task for each job.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::core::DeserializeGuard;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use tokio::sync::watch;
use tokio::task::AbortHandle;

use crate::Context;
use crate::api::NcclJob;
use crate::job::Job;
use crate::pod::JOB_LABEL;
use crate::roster::PodView;

#[derive(Default)]
pub struct Registry {
    index: Mutex<Index>,
    pods_synced: watch::Sender<bool>,
    jobs_synced: watch::Sender<bool>,
}

/// All keys are UIDs.
#[derive(Default)]
struct Index {
    pods: HashMap<String, PodView>,
    jobs: HashMap<String, (Arc<Job>, AbortHandle)>,
}

impl Registry {
    /// Follows the cluster for ever. Pods come first, or every job would seem to have lost its own.
    pub async fn follow(&self, context: Arc<Context>) {
        let ours = watcher::Config::default().labels(JOB_LABEL);
        let pods =
            follow(Api::<Pod>::all(context.client.clone()), ours, &self.pods_synced, |uid, pod| {
                lock(&self.index).set_pod(uid, pod.as_ref().and_then(PodView::of));
            });
        let jobs = async {
            let _ = self.pods_synced.subscribe().wait_for(|synced| *synced).await;
            // One job that cannot be read must not stop the watch for all the others.
            let api = Api::<DeserializeGuard<NcclJob>>::all(context.client.clone());
            follow(api, watcher::Config::default(), &self.jobs_synced, |uid, job| {
                let job = job.and_then(|job| {
                    job.0
                        .inspect_err(|error| tracing::error!("cannot read job {uid}: {error}"))
                        .ok()
                });
                lock(&self.index).set_job(
                    uid,
                    job.filter(|job| job.metadata.deletion_timestamp.is_none()),
                    &context,
                );
            })
            .await;
        };
        tokio::join!(pods, jobs);
    }

    pub async fn synced(&self) {
        let _ = self.jobs_synced.subscribe().wait_for(|synced| *synced).await;
    }

    /// The job that owns the pod with this UID.
    pub fn job_of(&self, pod: &str) -> Option<Arc<Job>> {
        let index = lock(&self.index);
        index.jobs.get(&index.pods.get(pod)?.owner).map(|(job, _)| job.clone())
    }
}

impl Index {
    fn set_pod(&mut self, uid: &str, pod: Option<PodView>) {
        let old = self
            .pods
            .remove(uid)
            .filter(|old| pod.as_ref().is_none_or(|new| new.owner != old.owner));
        if let Some((job, _)) = old.and_then(|old| self.jobs.get(&old.owner)) {
            job.remove_pod(uid);
        }
        if let Some(pod) = pod {
            self.jobs.get(&pod.owner).inspect(|(job, _)| job.set_pod(pod.clone()));
            self.pods.insert(uid.into(), pod);
        }
    }

    fn set_job(&mut self, uid: &str, resource: Option<NcclJob>, context: &Arc<Context>) {
        match (resource, self.jobs.get(uid)) {
            (Some(resource), Some((job, _))) => job.update(resource),
            (Some(resource), None) => {
                let job = Arc::new(Job::new(resource));
                self.pods
                    .values()
                    .filter(|pod| pod.owner == uid)
                    .for_each(|pod| job.set_pod(pod.clone()));
                let task = tokio::spawn(job.clone().drive(context.clone())).abort_handle();
                self.jobs.insert(uid.into(), (job, task));
            }
            (None, _) => self.jobs.remove(uid).into_iter().for_each(|(_, task)| task.abort()),
        }
    }
}

/// Calls `set` with each object's UID and its new state, or `None` once it is gone.
async fn follow<K>(
    api: Api<K>,
    config: watcher::Config,
    synced: &watch::Sender<bool>,
    set: impl Fn(&str, Option<K>),
) where
    K: Resource + Clone + serde::de::DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    let mut events = std::pin::pin!(watcher(api, config).default_backoff());
    let (mut known, mut unconfirmed) = (HashSet::new(), HashSet::new());
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => unconfirmed = known.clone(),
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                let uid = object.uid().unwrap_or_default();
                set(&uid, Some(object));
                unconfirmed.remove(&uid);
                known.insert(uid);
            }
            Ok(Event::Delete(object)) => known
                .take(&object.uid().unwrap_or_default())
                .into_iter()
                .for_each(|uid| set(&uid, None)),
            Ok(Event::InitDone) => {
                // These were deleted while the watch was down.
                unconfirmed.drain().filter(|uid| known.remove(uid)).for_each(|uid| set(&uid, None));
                synced.send_replace(true);
            }
            Err(error) => tracing::warn!("a watch failed, and will be tried again: {error}"),
        }
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
