//! One job: its coordinator and its pods, which watches and reports feed and a task acts on.
//!
//! What is done with the pods is up to the job's [`JobBackend`].

pub mod attached;
mod conditions;
mod driver;
mod index;
mod loss;
pub mod owned;
mod recorder;
mod requeue;
mod status;

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ObjectMeta;
use kube::core::object::HasStatus;
use kube::{Api, Resource, ResourceExt};
use rankwarden_coordinator::{
    Config, Coordinator, MAX_UPLOADS, NodeInfo, Record, Rejected, Requests,
};
use rankwarden_protocol::{BundleId, BundleKind, Directive, Report, Slot, truncate};
use rankwarden_transport::{Bytes, Refusal};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use self::conditions::Description;
pub use self::index::JobIndex;
use crate::api::{CHECK_PREFIX, DUMP_ANNOTATION, JobStatus, RESTART_ANNOTATION};
use crate::context::Context;
use crate::evidence::Folder;
use crate::nodes::Nodes;
use crate::profile::JobProfile;
use crate::{CallError, Settings, lock, now, watch};

/// Of a request's id.
const MAX_ID: usize = 100;
/// Of one job's changes to its pods.
const PARALLEL_CALLS: usize = 16;

/// The pods of one kind of job.
pub trait JobBackend: Default + Send + Sized + 'static {
    /// What the job's state is stored in.
    type Resource: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + HasStatus<Status = JobStatus>
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned
        + Send
        + Sync;

    /// What is kept of each of its pods.
    type Pod: Clone + Send;

    /// Selects the pods of all jobs of this kind.
    fn pod_selector() -> String;

    /// What identifies a job to its pods.
    fn key(job: &ObjectMeta) -> String;

    /// The key of the pod's job, and what is kept of the pod. `None` if it belongs to no job.
    fn read_pod(pod: &Pod, settings: &Settings) -> Option<(String, Self::Pod)>;

    /// Notes the new state of the pod with this UID, or that it is gone.
    fn set_pod(&mut self, uid: &str, pod: Option<Self::Pod>);

    fn config(&self, resource: &Self::Resource, settings: &Settings) -> Config;

    fn profile(state: &JobState<Self>) -> JobProfile;

    /// The number in the name of the file that the pod with this UID uploads.
    fn slot_of(state: &JobState<Self>, pod: &str) -> Option<Slot>;

    /// Takes a report from the pod with this UID.
    fn handle_report(
        state: &mut JobState<Self>,
        pod: &str,
        report: Report,
    ) -> Result<Directive, Refusal>;

    /// Shows the coordinator the pods and their nodes, and returns the record that it proposes.
    fn decide(state: &mut JobState<Self>, nodes: &Nodes) -> Option<Record>;

    /// The message and the conditions for `record`. Sets the fields of `status` that only this kind has.
    fn describe(state: &JobState<Self>, status: &mut JobStatus, record: &Record) -> Description;

    /// Whether the job is to be deleted.
    fn has_expired(state: &JobState<Self>) -> bool;

    /// Whether what is stored calls for a change in the cluster.
    fn has_work(state: &mut JobState<Self>) -> bool;

    /// Makes those changes. `pods` are those of the job's namespace.
    fn work(
        job: &Job<Self>,
        pods: &Api<Pod>,
        context: &Context,
    ) -> impl Future<Output = Result<(), CallError>> + Send;
}

pub struct Job<B: JobBackend> {
    state: Mutex<JobState<B>>,
    /// These two wake the task: for what may call for a decision now, and for any other report.
    changes: Notify,
    reports: Notify,
    /// Wakes the agents whose answers are held back.
    orders: Notify,
    /// The recent incidents and dumps, each with a slot that has sent its files. Locked during an
    /// upload, so that no job takes more than one at a time.
    uploaded: tokio::sync::Mutex<BTreeSet<(BundleId, Slot)>>,
}

pub struct JobState<B: JobBackend> {
    context: Arc<Context>,
    /// As last read or written.
    resource: B::Resource,
    /// The latest version of it that the watch has shown.
    seen: u64,
    coordinator: Coordinator,
    backend: B,
}

impl<B: JobBackend> Job<B> {
    pub fn new(resource: B::Resource, context: Arc<Context>) -> Self {
        let record = resource.status().map(status::to_record).unwrap_or_default();
        let coordinator = Coordinator::new(Config::default(), record, now());
        let mut state = JobState { context, resource, seen: 0, coordinator, backend: B::default() };
        state.configure();
        let (changes, reports, orders, uploaded) = Default::default();
        Self { state: Mutex::new(state), changes, reports, orders, uploaded }
    }

    /// Notes that the job has changed. The watch may lag behind our own writes, so if the change is
    /// not one of those, the task reads the job itself.
    pub fn update(&self, resource: &B::Resource) {
        lock(&self.state).seen = watch::version(resource);
        self.changes.notify_one();
    }

    fn set_pod(&self, uid: &str, pod: Option<B::Pod>) {
        lock(&self.state).backend.set_pod(uid, pod);
        self.changes.notify_one();
    }

    /// Takes a report from the pod with this UID.
    pub fn report(&self, uid: &str, report: Report) -> Result<Directive, Refusal> {
        let state = &mut *lock(&self.state);
        let directive = B::handle_report(state, uid, report)?;
        if state.coordinator.take_changes() { &self.changes } else { &self.reports }.notify_one();
        Ok(directive)
    }

    /// Takes the files of a recent incident or dump from the pod with this UID, which may be on its
    /// way out.
    pub async fn upload(
        &self,
        uid: &str,
        bundle: BundleId,
        archive: impl Future<Output = Result<Bytes, Refusal>>,
    ) -> Result<(), Refusal> {
        let mut uploaded = self.uploaded.lock().await;
        let (slot, folder, sink) = {
            let state = lock(&self.state);
            let JobStatus { incidents, dump, .. } = state.stored();
            let is_recent = |BundleId { kind, number, .. }| match kind {
                BundleKind::Incident => incidents.iter().any(|it| it.number() == number),
                BundleKind::Dump => dump.as_ref().is_some_and(|it| it.number as u32 == number),
            };
            uploaded.retain(|(bundle, _)| is_recent(*bundle));
            let has_room =
                uploaded.iter().filter(|(other, _)| *other == bundle).count() < MAX_UPLOADS;
            let slot = B::slot_of(&state, uid).filter(|_| is_recent(bundle) && has_room);
            let folder = Folder::of(&state.resource, bundle);
            (slot.ok_or(Refusal::Unwanted)?, folder, state.context.sink.clone())
        };
        if uploaded.contains(&(bundle, slot)) {
            return Err(Refusal::Repeated);
        }
        sink.put_slot(&folder, slot, archive).await?;
        uploaded.insert((bundle, slot));
        Ok(())
    }
}

impl<B: JobBackend> JobState<B> {
    fn stored(&self) -> JobStatus {
        self.resource.status().cloned().unwrap_or_default()
    }

    fn configure(&mut self) {
        let id = |name| self.resource.annotations().get(name).map(|id| truncate(id, MAX_ID));
        let restart = id(RESTART_ANNOTATION);
        let check_nodes = restart.as_ref().is_some_and(|id| id.starts_with(CHECK_PREFIX));
        let requests = Requests { restart, check_nodes, dump: id(DUMP_ANNOTATION) };
        self.coordinator.configure(Config {
            requests,
            ..self.backend.config(&self.resource, &self.context.config.settings)
        });
    }
}

/// Looks up what is known of a slot's node, which `node_of` names. That is done only for a fault.
fn sites<'a>(
    nodes: &'a Nodes,
    settings: &'a Settings,
    profile: impl FnOnce() -> JobProfile + 'a,
    node_of: impl Fn(Slot) -> Option<&'a String> + 'a,
) -> impl Fn(Slot) -> Option<NodeInfo> + 'a {
    let profile = LazyCell::new(profile);
    move |slot| {
        let jobs_to_blame = if profile.is_spread { settings.quarantine.jobs_to_blame } else { 0 };
        Some(nodes.site(node_of(slot)?, &profile.program, jobs_to_blame, now().unix))
    }
}

/// Whether these are several nodes.
fn is_spread<'a>(mut nodes: impl Iterator<Item = &'a String>) -> bool {
    nodes.next().is_some_and(|first| nodes.any(|node| node != first))
}

/// Puts the pod's node into its report. One that names another node is refused.
fn fill_in_node(report: &mut Report, node: Option<&String>) -> Result<(), Refusal> {
    for rank in &mut report.ranks {
        if std::mem::replace(&mut rank.node, node.cloned()).is_some_and(|it| Some(&it) != node) {
            return Err(Refusal::Foreign);
        }
    }
    Ok(())
}

fn refusal(rejected: Rejected) -> Refusal {
    match rejected {
        Rejected::Repeated => Refusal::Repeated,
        Rejected::Foreign => Refusal::Foreign,
    }
}
