//! The crew of a `WatchedJob`: pods of another owner, whose own command starts the ranks.

mod account;
mod create;
mod owner_cache;
mod place;
mod roll;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::{Api, ResourceExt};
use rankwarden_coordinator::{
    Config, Coordinator, OwnerIntent, OwnerSummary, Phase, Policy, Record, RecoveryMethod,
};
use rankwarden_protocol::{Directive, Report, Slot};
use rankwarden_transport::Refusal;

pub use self::create::create_missing_jobs;
use self::owner_cache::{OwnerCache, READ_SLOWLY};
use self::roll::Roll;
use super::{Crew, Job, PARALLEL_CALLS, Profile, State, is_spread, sites};
use crate::api::{JobStatus, Owner, Recovery, WATCH_LABEL, WatchedJob, seconds};
use crate::attach::Member;
use crate::context::Context;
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
    roll: Roll,
    owners: OwnerCache,
    /// When the pods last changed.
    changed_at: Duration,
    /// When the first of the pods that are being deleted was seen to be.
    deleted_at: Option<Duration>,
    /// Why the owners would not bring the job back, if it asks to be restarted.
    objection: Option<String>,
}

impl Attached {
    /// Its annotations are the job's.
    fn newest_pod(&self) -> Option<&Member> {
        self.roll.pods().max_by(|a, b| a.created.total_cmp(&b.created))
    }

    fn wants_enforcing(&self) -> bool {
        self.newest_pod().is_some_and(|pod| pod.wishes.enforce)
            && self.roll.current().all(|pod| pod.wishes.enforce)
    }

    /// Whether the owners would bring the job back, or else why not.
    fn check_restart(&self, job: &WatchedJob, coordinator: &Coordinator) -> Result<(), String> {
        let has_finished_pods = self.roll.joined(coordinator).any(|pod| pod.success == Some(true));
        for Member { name, uid, owned: pod, .. } in self.roll.current() {
            let owner = pod
                .controller
                .as_ref()
                .ok_or_else(|| format!("no controller would recreate the pod {name}"))?;
            let has_ranks = self.roll.slot_of(uid).is_some_and(|slot| coordinator.has_joined(slot));
            let query = RestartQuery {
                owner,
                objects: &self.owners.known,
                pod,
                has_ranks,
                has_finished_pods,
            };
            owners::check_restart(&query, job.spec.owner.as_ref())?;
        }
        Ok(())
    }

    /// The owners to read.
    fn wanted_owners(&self, job: &WatchedJob) -> Vec<Owner> {
        // A Job's pods can all be gone before it says how it has ended.
        if self.roll.pods().next().is_none() {
            return self.owners.known.keys().cloned().collect();
        }
        let mut wanted: Vec<_> = job.spec.owner.iter().cloned().collect();
        for pod in self.roll.pods() {
            let inner = pod.owned.labelled_owner.iter().chain(&pod.owned.controller);
            for owner in pod.group.spec.owner.iter().chain(inner.filter(|_| pod.wishes.enforce)) {
                if wanted.len() < MAX_OWNERS && !wanted.contains(owner) {
                    wanted.push(owner.clone());
                }
            }
        }
        wanted
    }

    fn complaint(&self) -> Option<&String> {
        self.roll.current().find_map(|pod| pod.wishes.complaint.as_ref())
    }

    /// What the owner says. One that is not read, or none, goes by its pods.
    fn owner_summary(&self, job: &WatchedJob) -> OwnerSummary {
        let owner = job.spec.owner.as_ref().and_then(|owner| self.owners.speaking_for(owner));
        let ends =
            self.roll.pods().map(|pod| pod.success.filter(|_| pod.owned.controller.is_none()));
        let of_pods =
            || ends.collect::<Option<Vec<_>>>()?.into_iter().reduce(|all, one| all && one);
        let intent = if !self.owners.is_current(self.deleted_at) {
            OwnerIntent::Unknown
        } else if self.deleted_at.is_some()
            && owner.is_some_and(|(owner, object)| owners::is_removing_pods(owner, object))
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

    fn is_time_to_read(&self, now: Duration) -> bool {
        self.owners.is_due(now, self.changed_at, self.deleted_at, self.objection.is_some())
    }
}

impl Crew for Attached {
    type Resource = WatchedJob;
    type Pod = Arc<Member>;

    fn pod_selector() -> String {
        format!("{WATCH_LABEL} in (observe,enforce)")
    }

    fn key(job: &ObjectMeta) -> String {
        [&job.namespace, &job.name].map(|it| it.as_deref().unwrap_or_default()).join("/")
    }

    fn read_pod(pod: &Pod, settings: &Settings) -> Option<(String, Arc<Member>)> {
        let pod = Member::of(pod, &settings.quarantine.gpu_resource)?;
        Some((format!("{}/{}", pod.group.namespace, pod.group.name), Arc::new(pod)))
    }

    fn set_pod(&mut self, uid: &str, pod: Option<Arc<Member>>) {
        match pod {
            Some(pod) => self.roll.set(pod),
            None => self.roll.remove(uid),
        }
        self.changed_at = now().monotonic;
    }

    fn status(resource: &WatchedJob) -> Option<&JobStatus> {
        resource.status.as_ref()
    }

    fn with_status(resource: &WatchedJob, status: JobStatus) -> WatchedJob {
        WatchedJob { status: Some(status), ..resource.clone() }
    }

    fn config(&self, job: &WatchedJob) -> Config {
        let (newest, usual) = (self.newest_pod(), Recovery::default());
        let wishes = newest.map(|pod| pod.wishes.clone()).unwrap_or_default();
        let workload = newest.map(|pod| pod.workload(job.spec.owner.as_ref())).unwrap_or_default();
        Config {
            policy: Policy {
                observe: !self.wants_enforcing()
                    || self.complaint().is_some()
                    || self.objection.is_some(),
                max_restarts: wishes.max_restarts.unwrap_or(usual.max_restarts as u32),
                max_free_restarts: usual.max_free_restarts as u32,
                ..Policy::default()
            },
            timeouts: wishes.timeouts,
            preemption_grace: self.roll.pods().map(|pod| pod.grace).max().unwrap_or_default(),
            recovery: RecoveryMethod::ByOwner(workload),
            ..Config::default()
        }
    }

    fn profile(state: &State<Self>, _: &Settings) -> Profile {
        profile(&state.resource, &state.crew.roll, &state.coordinator)
    }

    /// Its first rank, which unlike its slot is the same under every leader.
    fn slot_of(state: &State<Self>, pod: &str) -> Option<Slot> {
        state.coordinator.ranks_of(state.crew.roll.slot_of(pod)?).first().copied()
    }

    fn hear(state: &mut State<Self>, uid: &str, report: Report) -> Result<Directive, Refusal> {
        state.crew.roll.hear(uid, report, &mut state.coordinator, now())
    }

    fn decide(state: &mut State<Self>, nodes: &Nodes, settings: &Settings) -> Option<Record> {
        let State { resource, coordinator, crew, .. } = state;
        let has_deleted = crew.roll.joined(coordinator).any(|pod| pod.is_deleted);
        crew.deleted_at = has_deleted.then(|| crew.deleted_at.unwrap_or(now().monotonic));
        crew.objection = if crew.wants_enforcing() {
            crew.check_restart(resource, coordinator).err()
        } else {
            None
        };
        state.configure();
        let (owner, cutoff) = (state.crew.owner_summary(&state.resource), state.cutoff());
        let State { coordinator, crew, .. } = state;
        crew.roll.brief(coordinator, nodes, cutoff, owner, now());
        // Until then it is not known what may be done.
        if !crew.owners.is_read() {
            return None;
        }
        let roll = &crew.roll;
        let node_of = |slot| roll.pod(slot)?.node.as_ref();
        coordinator.decide(&sites(nodes, settings, || footprint(roll), node_of), now())
    }

    fn describe(state: &State<Self>, status: JobStatus, record: &Record, _: &Context) -> JobStatus {
        account::complete(state, status, record, now().unix)
    }

    fn has_work(state: &mut State<Self>, _: &Context) -> bool {
        state.crew.is_time_to_read(now().monotonic)
            || state.has_expired()
            || !state.doomed().is_empty()
    }

    async fn work(job: &Job<Self>, context: &Context) -> Result<(), CallError> {
        let (resource, doomed, has_expired, wanted) = {
            let state = lock(&job.state);
            let crew = &state.crew;
            let wanted =
                crew.is_time_to_read(now().monotonic).then(|| crew.wanted_owners(&state.resource));
            (state.resource.clone(), state.doomed(), state.has_expired(), wanted)
        };
        let (client, namespace) = (&context.client, &resource.namespace().unwrap_or_default());
        if has_expired {
            let jobs = Api::<WatchedJob>::namespaced(client.clone(), namespace);
            return call(jobs.delete(&resource.name_any(), &only(resource.uid()))).await.map(drop);
        }
        let api = &Api::<Pod>::namespaced(client.clone(), namespace);
        let mut ended =
            stream::iter(doomed).map(|pod| end(api, context, pod)).buffer_unordered(PARALLEL_CALLS);
        while let Some(uid) = ended.next().await {
            lock(&job.state).crew.roll.note_ended(&uid?);
        }
        let Some(wanted) = wanted else { return Ok(()) };
        let (began, mut readings) = (now().monotonic, Vec::new());
        for owner in wanted {
            let result = owners::read(client, namespace, &owner).await;
            if let Err(error) = &result {
                tracing::warn!(namespace, "cannot read {} {}: {error}", owner.kind, owner.name);
            }
            readings.push((owner, result));
        }
        lock(&job.state).crew.owners.update(began, readings);
        Ok(())
    }
}

impl State<Attached> {
    /// Pods that were made up to this time are those that the present restart ends.
    fn cutoff(&self) -> Option<f64> {
        let is_stopping = self.coordinator.record().phase == Phase::Stopping;
        self.resource.status.as_ref()?.ends_pods_up_to.as_ref().map(seconds).filter(|_| is_stopping)
    }

    /// The pods to end now.
    fn doomed(&self) -> Vec<Arc<Member>> {
        let cutoff = self.cutoff().filter(|_| self.coordinator.may_end_pods(now()));
        cutoff.map(|cutoff| self.crew.roll.to_end(cutoff)).unwrap_or_default()
    }

    fn has_expired(&self) -> bool {
        let Attached { roll, changed_at, owners, .. } = &self.crew;
        let is_left = owners.is_read() && roll.pods().next().is_none();
        let latest = self
            .resource
            .status
            .iter()
            .flat_map(|it| &it.conditions)
            .map(|it| seconds(&it.last_transition_time));
        let is_old = latest.reduce(f64::max).is_some_and(|at| now().unix - at > KEEP.as_secs_f64());
        let is_settled = now().monotonic > *changed_at + READ_SLOWLY;
        self.resource.spec.group.is_some() && is_left && is_old && is_settled
    }
}

/// Returns the pod's UID.
async fn end(api: &Api<Pod>, context: &Context, pod: Arc<Member>) -> Result<String, CallError> {
    let is_down = context.warden.nodes().get(pod.node.as_ref()).is_some_and(|node| node.is_down);
    // Only a kubelet enforces a deadline.
    let ended = if pod.owned.termination() == Termination::Fail && !is_down {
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

fn profile(job: &WatchedJob, roll: &Roll, coordinator: &Coordinator) -> Profile {
    let ranks =
        |pod: &Member| roll.slot_of(&pod.uid).map_or(0, |it| coordinator.ranks_of(it).len());
    let gpus = |pod: &Member| pod.gpus.unwrap_or(ranks(pod) as u32);
    let holders = roll.pods().filter(|pod| pod.is_live() || ranks(pod) > 0);
    Profile {
        gpus: holders.map(gpus).fold(0, u32::saturating_add),
        owner: job.owner_references().first().map(|owner| ObjectReference {
            api_version: Some(owner.api_version.clone()),
            kind: Some(owner.kind.clone()),
            name: Some(owner.name.clone()),
            namespace: job.namespace(),
            uid: Some(owner.uid.clone()),
            ..ObjectReference::default()
        }),
        ..footprint(roll)
    }
}

/// The part of the profile that the pods alone tell.
fn footprint(roll: &Roll) -> Profile {
    Profile {
        program: roll.pods().map(|pod| &pod.program).min().cloned().unwrap_or_default(),
        is_spread: is_spread(roll.pods().filter_map(|pod| pod.node.as_ref())),
        ..Profile::default()
    }
}
