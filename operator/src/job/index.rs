//! The jobs of one kind and their pods, as the watches have shown them, and a task for each job.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use educe::Educe;
use k8s_openapi::api::core::v1::Pod;
use kube::core::DeserializeGuard;
use kube::runtime::watcher;
use kube::{Api, Resource, ResourceExt};
use tokio::task::JoinSet;

use super::{Job, JobBackend};
use crate::context::Context;
use crate::lock;
use crate::watch::{WatchProgress, follow};

/// Dropping it ends every job's task.
#[derive(Default)]
pub struct JobIndex<B: JobBackend> {
    pub jobs_seen: WatchProgress,
    entries: Mutex<Entries<B>>,
}

#[derive(Educe)]
#[educe(Default)]
struct Entries<B: JobBackend> {
    /// By UID, each with its job's key.
    pods: HashMap<String, (String, B::Pod)>,
    jobs: HashMap<String, RunningJob<B>>,
}

struct RunningJob<B: JobBackend> {
    uid: Option<String>,
    job: Arc<Job<B>>,
    /// Dropping it ends the job's task.
    _task: JoinSet<()>,
}

impl<B: JobBackend> JobIndex<B> {
    /// Follows the cluster for ever. Jobs are listed after pods and nodes, or every job would seem to
    /// have lost its pods.
    pub async fn run(&self, pods_seen: &WatchProgress, context: &Arc<Context>) {
        let (client, ours) =
            (&context.client, watcher::Config::default().labels(&B::pod_selector()));
        let uid = |pod: &Pod| pod.uid().unwrap_or_default();
        let pods = follow(Api::all(client.clone()), ours, pods_seen, uid, |uid, pod| {
            let pod = pod.and_then(|pod| B::read_pod(&pod, &context.config.settings));
            lock(&self.entries).set_pod(uid, pod);
        });
        let jobs = async {
            tokio::join!(pods_seen.synced(), context.quarantines.nodes_seen.synced());
            // One job that cannot be read must not stop the watch for all the others.
            let api = Api::<DeserializeGuard<B::Resource>>::all(client.clone());
            let key = |job: &DeserializeGuard<B::Resource>| B::key(job.meta());
            follow(api, watcher::Config::default(), &self.jobs_seen, key, |key, job| {
                let log = |error: &_| tracing::error!("cannot read job {key}: {error}");
                let job = job.and_then(|job| job.0.inspect_err(log).ok());
                let job = job.filter(|job| job.meta().deletion_timestamp.is_none());
                lock(&self.entries).set_job(key, job, context);
            })
            .await;
        };
        tokio::join!(pods, jobs);
    }

    /// The job of the pod with this UID.
    pub fn job_of(&self, pod: &str) -> Option<Arc<Job<B>>> {
        let entries = lock(&self.entries);
        Some(entries.jobs.get(&entries.pods.get(pod)?.0)?.job.clone())
    }

    /// The pods whose job does not exist, each with that job's key.
    pub fn pods_without_job(&self) -> Vec<(String, B::Pod)> {
        let entries = lock(&self.entries);
        entries.pods.values().filter(|(key, _)| !entries.jobs.contains_key(key)).cloned().collect()
    }
}

impl<B: JobBackend> Entries<B> {
    fn set_pod(&mut self, uid: &str, new: Option<(String, B::Pod)>) {
        if let Some((old_key, _)) = self.pods.remove(uid)
            && new.as_ref().is_none_or(|(key, _)| *key != old_key)
            && let Some(running) = self.jobs.get(&old_key)
        {
            running.job.set_pod(uid, None);
        }
        if let Some((key, pod)) = new {
            if let Some(running) = self.jobs.get(&key) {
                running.job.set_pod(uid, Some(pod.clone()));
            }
            self.pods.insert(uid.into(), (key, pod));
        }
    }

    fn set_job(&mut self, key: &str, resource: Option<B::Resource>, context: &Arc<Context>) {
        let Some(resource) = resource else { return drop(self.jobs.remove(key)) };
        let uid = resource.uid();
        if let Some(running) = self.jobs.get(key).filter(|running| running.uid == uid) {
            return running.job.update(&resource);
        }
        let (job, mut task) = (Arc::new(Job::new(resource, context.clone())), JoinSet::new());
        for (uid, (_, pod)) in self.pods.iter().filter(|(_, (own, _))| own == key) {
            job.set_pod(uid, Some(pod.clone()));
        }
        task.spawn(job.clone().drive());
        self.jobs.insert(key.into(), RunningJob { uid, job, _task: task });
    }
}
