//! Follows the pods that ask to be watched, and gives each group of them a `WatchedJob` and its task.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::PostParams;
use kube::core::DeserializeGuard;
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Group, Member, WATCH_LABEL, owner};
use crate::api::{Owner, WatchedJob};
use crate::job::Job;
use crate::job::attached::Attached;
use crate::registry::Context;
use crate::watch::{Progress, follow};
use crate::{CallError, call, lock};

const LOOK_EVERY: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(5);

/// A `WatchedJob`'s namespace and name.
type Key = (String, String);
/// A job's UID, the job, and its task.
type Driven = (String, Arc<Job<Attached>>, JoinSet<()>);

#[derive(Default)]
pub struct Groups {
    pub jobs_seen: Progress,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    /// By UID.
    pods: HashMap<String, Arc<Member>>,
    jobs: HashMap<Key, Driven>,
}

fn key(group: &Group) -> Key {
    (group.namespace.clone(), group.name.clone())
}

impl Groups {
    /// Never returns.
    pub async fn run(&self, context: &Arc<Context>) {
        let (client, gpu) = (&context.client, &context.config.settings.quarantine.gpu_resource);
        let (pods_seen, jobs_seen) = (Progress::default(), &self.jobs_seen);
        let labelled =
            watcher::Config::default().labels(&format!("{WATCH_LABEL} in (observe,enforce)"));
        let uid = |pod: &Pod| pod.uid().unwrap_or_default();
        let pods = follow(Api::all(client.clone()), labelled, &pods_seen, uid, |uid, pod| {
            lock(&self.index).set_pod(uid, pod.and_then(|pod| Member::of(&pod, gpu)));
        });
        let jobs = async {
            tokio::join!(pods_seen.synced(), context.warden.nodes_seen.synced());
            let api = Api::<DeserializeGuard<WatchedJob>>::all(client.clone());
            let path = |it: &DeserializeGuard<_>| {
                format!("{}/{}", it.namespace().unwrap_or_default(), it.name_any())
            };
            follow(api, watcher::Config::default(), jobs_seen, path, |path, job| {
                let (namespace, name) = path.split_once('/').unwrap_or_default();
                let job = job.and_then(|job| job.0.ok());
                lock(&self.index).set_job((namespace.into(), name.into()), job, context);
            })
            .await;
        };
        let make = async {
            jobs_seen.synced().await;
            loop {
                sleep(self.make_jobs(client).await).await;
            }
        };
        tokio::join!(pods, jobs, make);
    }

    /// Ends every job's task.
    pub fn close(&self) {
        *lock(&self.index) = Index::default();
    }

    /// The job of the pod with this UID.
    pub fn job_of(&self, pod: &str) -> Option<Arc<Job<Attached>>> {
        let index = lock(&self.index);
        index.jobs.get(&key(&index.pods.get(pod)?.group)).map(|(_, job, _)| job.clone())
    }

    /// Returns how long to pause.
    async fn make_jobs(&self, client: &kube::Client) -> Duration {
        let missing: HashMap<_, _> = {
            let index = lock(&self.index);
            let live = index.pods.values().filter(|pod| pod.is_live());
            live.map(|pod| (key(&pod.group), pod))
                .filter(|(key, _)| !index.jobs.contains_key(key))
                .map(|(key, pod)| (key, pod.clone()))
                .collect()
        };
        let mut pause = LOOK_EVERY;
        for ((namespace, name), pod) in missing {
            match make_job(client, &pod.group).await {
                Ok(true) => {}
                Ok(false) => pause = RETRY,
                Err(error) if error.code == Some(409) => {}
                Err(error) => {
                    tracing::warn!(namespace, name, "cannot make a WatchedJob: {error}");
                    pause = RETRY;
                }
            }
        }
        pause
    }
}

/// It belongs to the pods' owner, and goes with that. Returns whether there is such an owner.
async fn make_job(client: &kube::Client, group: &Group) -> Result<bool, CallError> {
    let mut job = WatchedJob::new(&group.name, group.spec.clone());
    if let Some(named) = &mut job.spec.owner {
        let (owner, uid) = match &group.owner_uid {
            Some(uid) => (named.clone(), uid.clone()),
            None => match owner::read(client, &group.namespace, named).await? {
                Some(found) => owner::train_job(&found)
                    .unwrap_or((named.clone(), found.uid().unwrap_or_default())),
                None => return Ok(false),
            },
        };
        let Owner { api_version, kind, name } = owner.clone();
        job.metadata.owner_references =
            Some(vec![OwnerReference { api_version, kind, name, uid, ..Default::default() }]);
        *named = owner;
    }
    let api = Api::namespaced(client.clone(), &group.namespace);
    call(api.create(&PostParams::default(), &job)).await.map(|_| true)
}

impl Index {
    fn set_pod(&mut self, uid: &str, pod: Option<Member>) {
        let (old, pod) = (self.pods.remove(uid), pod.map(Arc::new));
        let left = old
            .map(|old| key(&old.group))
            .filter(|old| pod.as_ref().is_none_or(|new| key(&new.group) != *old));
        left.and_then(|key| self.jobs.get(&key)).inspect(|(_, job, _)| job.remove_pod(uid));
        if let Some(pod) = pod {
            self.jobs.get(&key(&pod.group)).inspect(|(_, job, _)| job.set_pod(pod.clone()));
            self.pods.insert(uid.into(), pod);
        }
    }

    fn set_job(&mut self, name: Key, resource: Option<WatchedJob>, context: &Arc<Context>) {
        let Some(resource) = resource.filter(|job| job.metadata.deletion_timestamp.is_none())
        else {
            return drop(self.jobs.remove(&name));
        };
        let uid = resource.uid().unwrap_or_default();
        if let Some((_, job, _)) = self.jobs.get(&name).filter(|(known, ..)| *known == uid) {
            return job.update(&resource);
        }
        let (job, mut task) = (Arc::new(Job::<Attached>::new(resource)), JoinSet::new());
        self.pods
            .values()
            .filter(|pod| key(&pod.group) == name)
            .for_each(|pod| job.set_pod(pod.clone()));
        task.spawn(job.clone().drive(context.clone()));
        self.jobs.insert(name, (uid, job, task));
    }
}
