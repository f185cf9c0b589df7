//! The backend of a `WatchedJob`: pods of another owner, whose own command starts the ranks.

mod create;
mod describe;
mod owner_cache;
mod pod_state;
mod pod_states;
mod queue;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::api::{DynamicObject, ObjectMeta, Patch, PatchParams};
use kube::{Api, ResourceExt};
use rankwarden_coordinator::{
    Config, Coordinator, OwnerIntent, OwnerRestarts, OwnerSummary, Phase, Policy, Record,
    RecoveryMethod,
};
use rankwarden_protocol::{Directive, Report, Slot};
use rankwarden_transport::Refusal;

pub use self::create::create_missing_jobs;
use self::owner_cache::{OwnerCache, READ_SLOWLY};
use self::pod_states::PodStates;
use super::conditions::Description;
use super::{Job, JobBackend, JobProfile, JobState, PARALLEL_CALLS, is_spread, sites};
use crate::api::{JobStatus, Owner, Recovery, WATCH_LABEL, WatchedJob, seconds, time, word};
use crate::attach::AttachedPod;
use crate::context::Context;
use crate::kueue::{self, WorkloadCache};
use crate::nodes::Nodes;
use crate::owners::{self, RestartQuery, Termination};
use crate::pod::past_deadline;
use crate::{CallError, Settings, call, lock, now, only};

/// A job that is one of several of its owner, or has none, is deleted once it has no pods and no
/// condition has changed for this long.
const KEEP: Duration = Duration::from_secs(24 * 3600);

/// A JobSet can have many Jobs.
const MAX_OWNERS: usize = 64;

#[derive(Default)]
pub struct Attached {
    pods: PodStates,
    owners: OwnerCache,
    /// When the pods last changed.
    changed_at: Duration,
    /// When the first of the pods that are being deleted was seen to be.
    deleted_at: Option<Duration>,
    restarts: OwnerRestarts,
    /// That asks about every pod, so it is kept until the pods, the owners or the attempt's members change.
    restarts_inputs: Option<(Duration, Option<Duration>, usize)>,
    workloads: WorkloadCache,
}

impl Attached {
    /// Its annotations are the job's.
    fn newest_pod(&self) -> Option<&AttachedPod> {
        self.pods.iter().max_by(|a, b| a.created.total_cmp(&b.created))
    }

    fn wants_enforcing(&self) -> bool {
        self.newest_pod().is_some_and(|pod| pod.options.enforce)
            && self.pods.current().all(|pod| pod.options.enforce)
    }

    /// How often the owners would bring the job back.
    fn owner_restarts(&self, job: &WatchedJob, coordinator: &Coordinator) -> OwnerRestarts {
        let has_finished_pods = self.pods.joined(coordinator).any(|pod| pod.success == Some(true));
        let (objects, top, mut first) = (&self.owners.known, job.spec.owner.as_ref(), None);
        for AttachedPod { name, uid, ownership: pod, .. } in self.pods.current() {
            let Some(owner) = &pod.controller else {
                return OwnerRestarts::Impossible(format!(
                    "no controller would recreate the pod {name}"
                ));
            };
            let has_ranks = self.pods.slot_of(uid).is_some_and(|slot| coordinator.has_joined(slot));
            let query = RestartQuery { owner, objects, pod, has_ranks, has_finished_pods };
            if let Err(why) = owners::check_restart(&query, top) {
                return OwnerRestarts::Impossible(why);
            }
            first.get_or_insert_with(|| owners::restarts(&query, top));
        }
        first.unwrap_or_default()
    }

    /// Whether it cannot be restarted, and has no pod that may be terminated either.
    fn cannot_be_stopped(&self) -> bool {
        self.objection().is_some()
            && self.pods.iter().all(|pod| pod.ownership.termination() == Termination::Keep)
    }

    fn objection(&self) -> Option<&String> {
        match &self.restarts {
            OwnerRestarts::Impossible(why) => Some(why),
            _ => None,
        }
    }

    /// The owners to read. Those of deleted pods come first.
    fn wanted_owners(&self, job: &WatchedJob) -> Vec<Owner> {
        let mut wanted: Vec<_> = job.spec.owner.iter().cloned().collect();
        let mut pods: Vec<_> = self.pods.with_gone().collect();
        pods.sort_by_key(|pod| !pod.is_deleted);
        let of_pods = pods.iter().flat_map(|pod| {
            let inner = pod.ownership.labelled_owner.iter().chain(&pod.ownership.controller);
            pod.group.spec.owner.iter().chain(inner)
        });
        // A Job's pods can all be gone before it says how it has ended.
        for owner in of_pods.chain(self.owners.known.keys()) {
            if wanted.len() < MAX_OWNERS && !wanted.contains(owner) {
                wanted.push(owner.clone());
            }
        }
        wanted
    }

    /// The owner that speaks for the job, with its object.
    fn owner(&self, job: &WatchedJob) -> Option<(&Owner, &DynamicObject)> {
        self.owners.speaking_for(job.spec.owner.as_ref()?)
    }

    /// Until the owner is read, a suspension stands.
    fn is_suspended(&self, job: &WatchedJob) -> bool {
        if !self.owners.is_read() {
            return job
                .status
                .as_ref()
                .is_some_and(|it| word::<Phase>(&it.phase) == Phase::Suspended);
        }
        self.owner(job).is_some_and(|(owner, object)| owners::is_suspended(owner, object))
    }

    fn annotation_error(&self) -> Option<&String> {
        self.pods.current().find_map(|pod| pod.options.annotation_error.as_ref())
    }

    /// What the owner says. One that is not read, or none, goes by its pods.
    fn owner_summary(&self, job: &WatchedJob, coordinator: &Coordinator) -> OwnerSummary {
        let owner = self.owner(job);
        let deleted = || self.pods.joined(coordinator).filter(|pod| pod.is_deleted);
        let is_removed = |pod: &AttachedPod| {
            let controller = pod.ownership.controller.as_ref().zip(pod.controller_uid.as_ref());
            controller
                .is_some_and(|(controller, uid)| self.owners.has_removed_pods(controller, uid))
        };
        let ends =
            self.pods.iter().map(|pod| pod.success.filter(|_| pod.ownership.controller.is_none()));
        let of_pods =
            || ends.collect::<Option<Vec<_>>>()?.into_iter().reduce(|all, one| all && one);
        // An owner that loses a pod to a drain may remove the others at once.
        let intent = if self.owners.is_read() && deleted().any(|pod| pod.disruption.is_some()) {
            OwnerIntent::Run
        } else if !self.owners.is_current(self.deleted_at) {
            OwnerIntent::Unknown
        } else if self.deleted_at.is_some()
            && (owner.is_some_and(|(owner, object)| owners::is_removing_pods(owner, object))
                || deleted().any(is_removed))
        {
            OwnerIntent::RemovePods
        } else {
            OwnerIntent::Run
        };
        OwnerSummary {
            success: owner.map_or_else(of_pods, |(owner, object)| owners::success(owner, object)),
            intent,
        }
    }

    fn is_time_to_read(&self) -> bool {
        let objects = self.objection().is_some() && self.wants_enforcing();
        self.owners.is_due(now().monotonic, self.changed_at, self.deleted_at, objects)
    }
}

impl JobBackend for Attached {
    type Resource = WatchedJob;
    type Pod = Arc<AttachedPod>;

    fn pod_selector() -> String {
        format!("{WATCH_LABEL} in (observe,enforce)")
    }

    fn key(job: &ObjectMeta) -> String {
        [&job.namespace, &job.name].map(|it| it.as_deref().unwrap_or_default()).join("/")
    }

    fn read_pod(pod: &Pod, settings: &Settings) -> Option<(String, Arc<AttachedPod>)> {
        let pod = AttachedPod::of(pod, &settings.quarantine.gpu_resource)?;
        Some((format!("{}/{}", pod.group.namespace, pod.group.name), Arc::new(pod)))
    }

    fn set_pod(&mut self, uid: &str, pod: Option<Arc<AttachedPod>>) {
        match pod {
            Some(pod) => self.pods.set(pod),
            None => self.pods.remove(uid),
        }
        self.changed_at = now().monotonic;
        self.workloads.note_change(self.changed_at);
    }

    fn config(&self, job: &WatchedJob, _: &Settings) -> Config {
        let (newest, usual) = (self.newest_pod(), Recovery::default());
        let options = newest.map(|pod| pod.options.clone()).unwrap_or_default();
        let workload = newest.map(|pod| pod.workload(job.spec.owner.as_ref())).unwrap_or_default();
        Config {
            policy: Policy {
                observe: !self.wants_enforcing()
                    || self.annotation_error().is_some()
                    || self.cannot_be_stopped(),
                max_restarts: options.max_restarts.unwrap_or(match self.restarts {
                    OwnerRestarts::Limited { .. } => u32::MAX,
                    _ => usual.max_restarts as u32,
                }),
                owner: self.restarts.clone(),
                max_free_restarts: usual.max_free_restarts as u32,
                ..Policy::default()
            },
            timeouts: options.timeouts,
            preemption_grace: self.pods.iter().map(|pod| pod.grace).max().unwrap_or_default(),
            recovery: RecoveryMethod::ByOwner(workload),
            suspend: self.is_suspended(job),
            ..Config::default()
        }
    }

    fn profile(state: &JobState<Self>) -> JobProfile {
        let (job, coordinator, pods) = (&state.resource, &state.coordinator, &state.backend.pods);
        let ranks = |pod: &AttachedPod| {
            pods.slot_of(&pod.uid).map_or(0, |it| coordinator.ranks_of(it).len())
        };
        let gpus = |pod: &AttachedPod| pod.gpus.unwrap_or(ranks(pod) as u32);
        let holders = pods.iter().filter(|pod| pod.is_live() || ranks(pod) > 0);
        let placed = pods.iter().filter(|pod| pod.node.is_some() && pod.success.is_none());
        JobProfile {
            gpus: holders.map(gpus).fold(0, u32::saturating_add),
            held_gpus: placed.map(gpus).fold(0, u32::saturating_add),
            owner: job.owner_references().first().map(|owner| ObjectReference {
                api_version: Some(owner.api_version.clone()),
                kind: Some(owner.kind.clone()),
                name: Some(owner.name.clone()),
                namespace: job.namespace(),
                uid: Some(owner.uid.clone()),
                ..ObjectReference::default()
            }),
            ..footprint(pods)
        }
    }

    /// Its first rank, which unlike its slot is the same under every leader.
    fn slot_of(state: &JobState<Self>, pod: &str) -> Option<Slot> {
        state.coordinator.ranks_of(state.backend.pods.slot_of(pod)?).first().copied()
    }

    fn handle_report(
        state: &mut JobState<Self>,
        uid: &str,
        report: Report,
    ) -> Result<Directive, Refusal> {
        state.backend.pods.handle_report(uid, report, &mut state.coordinator, now())
    }

    fn decide(state: &mut JobState<Self>, nodes: &Nodes) -> Option<Record> {
        let JobState { resource, coordinator, backend, .. } = state;
        let has_deleted = backend.pods.joined(coordinator).any(|pod| pod.is_deleted);
        backend.deleted_at = has_deleted.then(|| backend.deleted_at.unwrap_or(now().monotonic));
        let joined = backend.pods.joined(coordinator).count();
        let inputs = Some((backend.changed_at, backend.owners.read_at(), joined));
        if std::mem::replace(&mut backend.restarts_inputs, inputs) != inputs {
            backend.restarts = backend.owner_restarts(resource, coordinator);
        }
        state.configure();
        let (owner, cutoff) =
            (state.backend.owner_summary(&state.resource, &state.coordinator), state.cutoff());
        let JobState { context, coordinator, backend, .. } = state;
        backend.pods.update_coordinator(coordinator, nodes, cutoff, owner, now());
        // Until then it is not known what may be done.
        if !backend.owners.is_read() {
            return None;
        }
        let (pods, settings) = (&backend.pods, &context.config.settings);
        let node_of = |slot| pods.pod(slot)?.node.as_ref();
        coordinator.decide(&sites(nodes, settings, || footprint(pods), node_of), now())
    }

    fn describe(state: &JobState<Self>, status: &mut JobStatus, record: &Record) -> Description {
        let newest = state.backend.newest_pod().map(|pod| time(pod.created));
        let cutoff = status.ends_pods_up_to.take().or(newest);
        status.ends_pods_up_to = cutoff.filter(|_| record.phase == Phase::Stopping);
        status.workload = state.backend.workload_name(&state.resource).map(Into::into);
        describe::describe(&state.backend, &state.resource, &state.coordinator, record)
    }

    fn has_expired(JobState { resource, backend, .. }: &JobState<Self>) -> bool {
        let is_left = backend.owners.is_read() && backend.pods.iter().next().is_none();
        let conditions = resource.status.iter().flat_map(|it| &it.conditions);
        let latest = conditions.map(|it| seconds(&it.last_transition_time)).reduce(f64::max);
        let is_old = latest.is_some_and(|at| now().unix - at > KEEP.as_secs_f64());
        let is_settled = now().monotonic > backend.changed_at + READ_SLOWLY;
        resource.spec.group.is_some() && is_left && is_old && is_settled
    }

    fn has_work(state: &mut JobState<Self>) -> bool {
        state.backend.is_time_to_read()
            || !state.pods_to_terminate().is_empty()
            || state.workload_to_read().is_some()
    }

    async fn work(job: &Job<Self>, api: &Api<Pod>, context: &Context) -> Result<(), CallError> {
        let (namespace, pods, wanted) = {
            let state @ JobState { resource, backend, .. } = &*lock(&job.state);
            let wanted = backend.is_time_to_read().then(|| backend.wanted_owners(resource));
            (resource.namespace().unwrap_or_default(), state.pods_to_terminate(), wanted)
        };
        let calls = stream::iter(pods).map(|pod| terminate(api, context, pod));
        let mut terminated = calls.buffer_unordered(PARALLEL_CALLS);
        while let Some(uid) = terminated.next().await {
            lock(&job.state).backend.pods.note_terminated(&uid?);
        }
        let workload = lock(&job.state).workload_to_read();
        if let Some(name) = workload {
            let decide = |workload: &_| {
                let JobState { resource, coordinator, backend, .. } = &*lock(&job.state);
                backend.edit_workload(workload, resource, coordinator.record(), now().unix)
            };
            let read = kueue::reconcile(&context.client, &namespace, &name, decide).await;
            lock(&job.state).backend.workloads.update(&name, read, now().monotonic);
        }
        let Some(wanted) = wanted else { return Ok(()) };
        let (began, mut reads) = (now().monotonic, Vec::new());
        for owner in wanted {
            let result = owners::read(&context.client, &namespace, &owner).await;
            if let Err(error) = &result {
                tracing::warn!(namespace, "cannot read {} {}: {error}", owner.kind, owner.name);
            }
            reads.push((owner, result));
        }
        lock(&job.state).backend.owners.update(began, reads);
        Ok(())
    }
}

impl JobState<Attached> {
    /// The restart under way terminates the pods that were created up to this time.
    fn cutoff(&self) -> Option<f64> {
        let is_stopping = self.coordinator.record().phase == Phase::Stopping;
        self.resource.status.as_ref()?.ends_pods_up_to.as_ref().map(seconds).filter(|_| is_stopping)
    }

    /// The pods to terminate now.
    fn pods_to_terminate(&self) -> Vec<Arc<AttachedPod>> {
        let cutoff = self.cutoff().filter(|_| self.coordinator.may_end_pods(now()));
        let policy = &self.coordinator.config().policy;
        let is_waiting = self.coordinator.record().phase == Phase::Starting;
        match cutoff {
            Some(cutoff) => self.backend.pods.to_terminate(cutoff),
            None if is_waiting && !policy.observe && policy.can_restart() => {
                self.backend.pods.overdue(now().unix)
            }
            None => Vec::new(),
        }
    }

    /// Its name, if it is time to read it.
    fn workload_to_read(&self) -> Option<String> {
        let Self { resource, coordinator, backend, .. } = self;
        let name = backend.workload_name(resource)?;
        let is_due = backend.workloads.is_due(name, now().monotonic);
        (is_due && backend.follows_workload(resource, coordinator.record())).then(|| name.into())
    }
}

/// Returns the pod's UID.
async fn terminate(
    api: &Api<Pod>,
    context: &Context,
    pod: Arc<AttachedPod>,
) -> Result<String, CallError> {
    let is_down = context.nodes().get(pod.node.as_ref()).is_some_and(|node| node.is_down);
    let has_kubelet = pod.node.is_some() && !is_down;
    // Only a kubelet enforces a deadline.
    let ended = if pod.ownership.termination() == Termination::Fail && has_kubelet {
        let patch = Patch::Merge(past_deadline(&pod.uid));
        call(api.patch(&pod.name, &PatchParams::default(), &patch)).await.map(drop)
    } else {
        call(api.delete(&pod.name, &only(Some(pod.uid.clone())))).await.map(drop)
    };
    match ended {
        Err(error) if !matches!(error.code, Some(404 | 409)) => Err(error),
        _ => Ok(pod.uid.clone()),
    }
}

/// The part of the profile that the pods alone tell.
fn footprint(pods: &PodStates) -> JobProfile {
    JobProfile {
        program: pods.iter().map(|pod| &pod.program).min().cloned().unwrap_or_default(),
        is_spread: is_spread(pods.iter().filter_map(|pod| pod.node.as_ref())),
        ..JobProfile::default()
    }
}
