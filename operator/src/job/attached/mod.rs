//! The crew of a `WatchedJob`: pods of another owner, whose own command starts the ranks.

mod account;
mod owners;
mod place;
mod roll;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use rankwarden_coordinator::{
    Config, Coordinator, OwnerIntent, OwnerSummary, Phase, Policy, Record, RecoveryMethod,
};
use rankwarden_protocol::{Directive, Report, Slot};
use rankwarden_transport::Refusal;

use self::owners::{OwnerCache, READ_SLOWLY};
use self::roll::Roll;
use super::{Crew, Job, PARALLEL_CALLS, Profile, State, is_spread, sites};
use crate::api::{JobStatus, Owner, Recovery, WatchedJob, seconds};
use crate::attach::owner::{self, Kind};
use crate::attach::{Member, Wishes};
use crate::nodes::Nodes;
use crate::pod::past_deadline;
use crate::registry::Context;
use crate::{CallError, Settings, call, lock, now, only};

/// A job that is one of several of its owner, or has none, is deleted once it has no pods and no
/// condition has changed for this long.
const KEEP: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
pub struct Attached {
    roll: Roll,
    owners: OwnerCache,
    /// When the pods last changed.
    changed_at: Duration,
    /// When the first of the pods that are being deleted was seen to be.
    deleted_at: Option<Duration>,
    /// Whether a pod of the attempt has succeeded.
    has_finished_pods: bool,
}

impl Job<Attached> {
    pub fn set_pod(&self, pod: Arc<Member>) {
        self.edit(|roll| roll.set(pod));
    }

    pub fn remove_pod(&self, uid: &str) {
        self.edit(|roll| roll.remove(uid));
    }

    fn edit(&self, edit: impl FnOnce(&mut Roll)) {
        let crew = &mut lock(&self.state).crew;
        edit(&mut crew.roll);
        crew.changed_at = now().monotonic;
        self.news.notify_one();
    }
}

impl Attached {
    /// Those of the newest pod.
    fn wishes(&self) -> Option<&Wishes> {
        self.roll.pods().max_by(|a, b| a.created.total_cmp(&b.created)).map(|pod| &pod.wishes)
    }

    fn wants_enforcing(&self) -> bool {
        self.wishes().is_some_and(|it| it.enforce)
            && self.roll.current().all(|pod| pod.wishes.enforce)
    }

    /// Why the owners would not bring the job back.
    fn objection(&self) -> Option<String> {
        self.roll
            .current()
            .find_map(|pod| owner::objection(pod, &self.owners.known, self.has_finished_pods))
    }

    fn complaint(&self) -> Option<&String> {
        self.roll.current().find_map(|pod| pod.wishes.complaint.as_ref())
    }

    /// What the owner says. One that is not read, or none, goes by its pods.
    fn owner_summary(&self, job: &WatchedJob) -> OwnerSummary {
        let is_own = |it: &Owner| job.spec.owner.as_ref().is_some_and(|own| own.name == it.name);
        let owner = self.owners.known.iter().find(|(it, _)| is_own(it)).map(|(_, owner)| owner);
        let ends = self.roll.pods().map(|pod| pod.success.filter(|_| pod.controller.is_none()));
        let of_pods =
            || ends.collect::<Option<Vec<_>>>()?.into_iter().reduce(|all, one| all && one);
        let intent = if !self.owners.is_current(self.deleted_at) {
            OwnerIntent::Unknown
        } else if self.deleted_at.is_some() && owner.is_some_and(owner::has_called_off) {
            OwnerIntent::RemovePods
        } else {
            OwnerIntent::Run
        };
        OwnerSummary { success: owner.map_or_else(of_pods, owner::success), intent }
    }

    fn is_time_to_read(&self, now: Duration) -> bool {
        let objects = || self.wants_enforcing() && self.objection().is_some();
        self.owners.is_due(now, self.changed_at, self.deleted_at, objects)
    }
}

impl Crew for Attached {
    type Resource = WatchedJob;

    fn status(resource: &WatchedJob) -> Option<&JobStatus> {
        resource.status.as_ref()
    }

    fn with_status(resource: &WatchedJob, status: JobStatus) -> WatchedJob {
        WatchedJob { status: Some(status), ..resource.clone() }
    }

    fn config(&self, _: &WatchedJob) -> Config {
        let (wishes, usual) = (self.wishes().cloned().unwrap_or_default(), Recovery::default());
        Config {
            policy: Policy {
                observe: !self.wants_enforcing()
                    || self.complaint().is_some()
                    || self.objection().is_some(),
                max_restarts: wishes.max_restarts.unwrap_or(usual.max_restarts as u32),
                max_free_restarts: usual.max_free_restarts as u32,
                ..Policy::default()
            },
            timeouts: wishes.timeouts,
            preemption_grace: self.roll.pods().map(|pod| pod.grace).max().unwrap_or_default(),
            recovery: RecoveryMethod::ByOwner(wishes.workload),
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
        let State { coordinator, crew, .. } = state;
        let has_deleted = crew.roll.joined(coordinator).any(|pod| pod.is_deleted);
        crew.deleted_at = has_deleted.then(|| crew.deleted_at.unwrap_or(now().monotonic));
        crew.has_finished_pods = crew.roll.joined(coordinator).any(|pod| pod.success == Some(true));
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
            let wanted = crew.is_time_to_read(now().monotonic).then(|| {
                // A Job's pods can all be gone before it says how it has ended.
                let known =
                    crew.owners.known.keys().filter(|_| crew.roll.pods().next().is_none()).cloned();
                owner::wanted(crew.roll.pods()).into_iter().chain(known).collect::<Vec<_>>()
            });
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
            let result = owner::read(client, namespace, &owner).await;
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

/// A pod past its deadline fails whatever its exit code, and keeps its logs. So a Job cannot take a
/// trainer that exits cleanly on SIGTERM for finished. Returns the pod's UID.
async fn end(api: &Api<Pod>, context: &Context, pod: Arc<Member>) -> Result<String, CallError> {
    let counts_ends = pod.controller.as_ref().is_some_and(|it| it.class() != Kind::Keeper);
    let is_down = context.warden.nodes().get(pod.node.as_ref()).is_some_and(|node| node.is_down);
    let deadline = past_deadline(&pod.uid);
    let ended = match counts_ends && !is_down {
        true => call(api.patch(&pod.name, &PatchParams::default(), &Patch::Merge(deadline)))
            .await
            .map(drop),
        false => call(api.delete(&pod.name, &only(Some(pod.uid.clone())))).await.map(drop),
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
