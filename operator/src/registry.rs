//! One term as leader: the jobs and pods that the watches have seen, and a task for each job.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use k8s_openapi::api::core::v1::Pod;
use kube::core::DeserializeGuard;
use kube::runtime::watcher;
use kube::{Api, Resource, ResourceExt};
use rankwarden_transport::Refusal;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::api::NcclJob;
use crate::attach::Groups;
use crate::certificate::Credentials;
use crate::evidence::Sink;
use crate::job::Job;
use crate::job::attached::Attached;
use crate::job::owned::Owned;
use crate::monitor::Monitor;
use crate::pod::{JOB_LABEL, PodView, Sidecars};
use crate::quarantine::Warden;
use crate::watch::{Progress, follow};
use crate::{Config, lock};

/// What every job's task needs.
pub struct Context {
    pub client: kube::Client,
    pub config: Arc<Config>,
    pub credentials: watch::Receiver<Credentials>,
    pub sink: Arc<Sink>,
    pub monitor: Arc<Monitor>,
    pub warden: Warden,
    pub pods_seen: Progress,
}

pub struct Registry {
    pub context: Arc<Context>,
    pub jobs_seen: Progress,
    index: Mutex<Index>,
    groups: Groups,
}

/// All keys are UIDs.
#[derive(Default)]
struct Index {
    pods: HashMap<String, PodView>,
    jobs: HashMap<String, (Arc<Job<Owned>>, JoinSet<()>)>,
}

impl Context {
    pub fn sidecars(&self) -> Sidecars {
        self.config.sidecars(&self.credentials.borrow())
    }
}

/// A job of either kind.
pub enum AnyJob {
    Owned(Arc<Job<Owned>>),
    Attached(Arc<Job<Attached>>),
}

impl Registry {
    pub fn new(context: Context) -> Self {
        Self {
            context: Arc::new(context),
            jobs_seen: Progress::default(),
            index: Mutex::default(),
            groups: Groups::default(),
        }
    }

    /// Follows the cluster for ever. Pods and nodes come first, or every job would seem to have lost
    /// its own.
    pub async fn run(&self) {
        fn uid(object: &impl Resource) -> String {
            object.uid().unwrap_or_default()
        }
        let context = &self.context;
        let ours = watcher::Config::default().labels(JOB_LABEL);
        let pods = follow(
            Api::<Pod>::all(context.client.clone()),
            ours,
            &context.pods_seen,
            uid,
            |uid, pod| {
                lock(&self.index).set_pod(uid, pod.as_ref().and_then(PodView::of));
            },
        );
        let jobs = async {
            tokio::join!(context.pods_seen.synced(), context.warden.nodes_seen.synced());
            // One job that cannot be read must not stop the watch for all the others.
            let api = Api::<DeserializeGuard<NcclJob>>::all(context.client.clone());
            follow(api, watcher::Config::default(), &self.jobs_seen, uid, |uid, job| {
                let job = job.and_then(|job| {
                    job.0
                        .inspect_err(|error| tracing::error!("cannot read job {uid}: {error}"))
                        .ok()
                });
                let job = job.filter(|job| job.metadata.deletion_timestamp.is_none());
                lock(&self.index).set_job(uid, job, context);
            })
            .await;
        };
        tokio::join!(pods, jobs, self.groups.run(context), context.warden.run());
    }

    /// Ends every job's task, though a request may still hold on to the registry.
    pub fn close(&self) {
        *lock(&self.index) = Index::default();
        self.groups.close();
    }

    /// The job that owns the pod with this UID.
    pub fn job_of(&self, pod: &str) -> Result<AnyJob, Refusal> {
        // Until the WatchedJobs are listed the pod may be one of theirs, and must keep its evidence.
        let is_listed = self.groups.jobs_seen.is_synced();
        let stranger = || match is_listed {
            true => Refusal::Forbidden,
            false => Refusal::Unavailable("the watched jobs are not known yet".into()),
        };
        let owned = |index: &Index| Some(index.jobs.get(&index.pods.get(pod)?.owner)?.0.clone());
        let owned = owned(&lock(&self.index)).map(AnyJob::Owned);
        owned.or_else(|| self.groups.job_of(pod).map(AnyJob::Attached)).ok_or_else(stranger)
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
            (Some(resource), Some((job, _))) => job.update(&resource),
            (Some(resource), None) => {
                let (job, mut task) = (Arc::new(Job::<Owned>::new(resource)), JoinSet::new());
                self.pods
                    .values()
                    .filter(|pod| pod.owner == uid)
                    .for_each(|pod| job.set_pod(pod.clone()));
                task.spawn(job.clone().drive(context.clone()));
                self.jobs.insert(uid.into(), (job, task));
            }
            (None, _) => drop(self.jobs.remove(uid)),
        }
    }
}
