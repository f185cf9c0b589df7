//! The backend of an `NcclJob`: pods that we create, each with a launcher.

mod assignments;
mod backoff;
mod describe;
mod plan;
mod pods;
mod queue;

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::ObjectMeta;
use rankwarden_coordinator::{Config, FIRST_SPARE, HOLD_ANSWER, Phase, Reason, Record};
use rankwarden_protocol::{Directive, Report, Slot, parse_rank_ranges};
use rankwarden_transport::Refusal;
use tokio::time::{Instant, timeout, timeout_at};

use self::assignments::{JobSnapshot, SlotAssignments};
use self::backoff::CreationBackoff;
use self::plan::Changes;
use super::conditions::Description;
use super::{Job, JobBackend, JobProfile, JobState, fill_in_node, is_spread, refusal, sites};
use crate::api::{JobStatus, NcclJob};
use crate::context::Context;
use crate::kueue::{self, WorkloadCache};
use crate::nodes::Nodes;
use crate::pod::{self, PodView, Sidecars};
use crate::{CallError, Settings, lock, now};

/// How long the watch may take to show our own changes to pods.
const SEEN_WITHIN: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Owned {
    assignments: SlotAssignments,
    /// The UID of the pod that last spoke for each slot, or under each spare's number.
    reporters: BTreeMap<Slot, String>,
    backoff: CreationBackoff,
    /// Why the last pod could not be created.
    creation_error: Option<CallError>,
    workloads: WorkloadCache,
    /// Whether Kueue keeps the job from running.
    is_held_by_kueue: bool,
}

impl Job<Owned> {
    /// Holds back the `answer` to a pod that can only wait for its next order, until there is one.
    /// A restart takes two such orders, and an agent that asked again would get each up to a
    /// second late.
    pub async fn next_order(&self, uid: &str, mut answer: Directive) -> Directive {
        let deadline = Instant::now() + HOLD_ANSWER;
        loop {
            let changed = self.orders.notified();
            {
                let JobState { coordinator, backend, .. } = &*lock(&self.state);
                let Some(slot) = backend.reported_slot(uid) else { return answer };
                answer = coordinator.directive(slot);
                if !coordinator.leaves_idle(slot, &answer) || Instant::now() >= deadline {
                    return answer;
                }
            }
            let _ = timeout_at(deadline, changed).await;
        }
    }

    async fn reconcile_workload(&self, context: &Context) {
        let Some((namespace, name)) = lock(&self.state).workload_to_read() else { return };
        let decide = |workload: &_| {
            let state = lock(&self.state);
            state.snapshot(state.coordinator.record(), &context.nodes()).edit_workload(workload)
        };
        let read = kueue::reconcile(&context.client, &namespace, &name, decide).await;
        lock(&self.state).backend.workloads.update(&name, read, now().monotonic);
    }
}

impl Owned {
    /// The slot that the pod holds, if the coordinator has that slot's report from this pod.
    fn reported_slot(&self, uid: &str) -> Option<Slot> {
        let slot = self.assignments.get(uid)?.slot?;
        (self.assignments.holder(slot)?.uid == uid && self.reporters.get(&slot)? == uid)
            .then_some(slot)
    }
}

impl JobBackend for Owned {
    type Resource = NcclJob;
    type Pod = PodView;

    fn pod_selector() -> String {
        pod::JOB_LABEL.into()
    }

    /// An owner reference does not reach across namespaces.
    fn key(job: &ObjectMeta) -> String {
        [&job.namespace, &job.uid].map(|it| it.as_deref().unwrap_or_default()).join("/")
    }

    fn read_pod(pod: &Pod, _: &Settings) -> Option<(String, PodView)> {
        PodView::of(pod).map(|pod| (format!("{}/{}", pod.namespace, pod.owner), pod))
    }

    fn set_pod(&mut self, uid: &str, pod: Option<PodView>) {
        match pod {
            Some(pod) => self.assignments.insert(pod),
            None => self.assignments.remove(uid),
        }
        self.workloads.note_change(now().monotonic);
    }

    fn config(&self, resource: &NcclJob, settings: &Settings) -> Config {
        let spec = resource.spec.template.spec.as_ref();
        let gpus = spec.and_then(|spec| pod::gpus(spec, &settings.quarantine.gpu_resource));
        Config {
            gpus_per_slot: gpus.unwrap_or(0),
            suspend: resource.spec.suspend || self.is_held_by_kueue,
            ..resource.spec.config()
        }
    }

    fn profile(state: &JobState<Self>) -> JobProfile {
        profile(&state.resource, &state.backend.assignments, &state.context.config.settings)
    }

    fn slot_of(state: &JobState<Self>, pod: &str) -> Option<Slot> {
        state.backend.assignments.get(pod)?.slot
    }

    fn handle_report(
        state: &mut JobState<Self>,
        uid: &str,
        mut report: Report,
    ) -> Result<Directive, Refusal> {
        let JobState { coordinator, backend: Self { assignments, reporters, .. }, .. } = state;
        let pod = assignments.get(uid).ok_or(Refusal::Forbidden)?;
        let as_spare = || {
            pod.spare_number()?
                .checked_add(FIRST_SPARE)
                .filter(|it| assignments.reporter(*it).is_some())
        };
        // A spare on its way out waits. So does a pod whose address the kubelet has yet to publish.
        let (Some(slot), Some(ip)) = (pod.slot.or_else(as_spare), pod.ip) else {
            return Ok(Directive::default());
        };
        assignments.reporter(slot).filter(|holder| holder.uid == uid).ok_or(Refusal::Forbidden)?;
        fill_in_node(&mut report, pod.node.as_ref())?;
        if reporters.insert(slot, uid.into()).is_none_or(|before| before != uid) {
            coordinator.forget(slot);
        }
        coordinator.handle_report(slot, Some(ip), report, now()).map_err(refusal)?;
        Ok(coordinator.directive(slot))
    }

    fn decide(state: &mut JobState<Self>, nodes: &Nodes) -> Option<Record> {
        let record = Some(state.coordinator.record()).filter(|it| !it.phase.is_final())?;
        // If a pod has been created before, a refusal comes from a policy and not from the template.
        let Self { creation_error, assignments, .. } = &state.backend;
        let is_invalid = creation_error.as_ref().is_some_and(|it| it.code == Some(422))
            && assignments.all().next().is_none();
        if record.started_at.is_none() && is_invalid || state.too_many().is_some() {
            return Some(record.enter(Phase::Failed, Reason::InvalidPod));
        }
        let snapshot = state.snapshot(record, nodes);
        let (losses, placement) = (snapshot.losses(), snapshot.placement());
        if snapshot.is_held_by_kueue() != state.backend.is_held_by_kueue {
            state.backend.is_held_by_kueue ^= true;
            state.configure();
        }
        let JobState { context, resource, coordinator, backend, .. } = state;
        let (Self { assignments, reporters, .. }, settings) = (backend, &context.config.settings);
        if losses.len() == resource.spec.slots() as usize && losses.len() > 1 {
            // With every slot to fill, the order starts afresh.
            assignments.last_nodes.clear();
        }
        let replaced = reporters.extract_if(.., |slot, uid| {
            assignments.reporter(*slot).map_or(*slot >= FIRST_SPARE, |pod| pod.uid != *uid)
        });
        for (slot, _) in replaced {
            coordinator.forget(slot);
        }
        coordinator.set_slot_status(losses, placement);
        let node_of = |slot| assignments.reporter(slot)?.node.as_ref();
        let sites = sites(nodes, settings, || profile(resource, assignments, settings), node_of);
        coordinator.decide(&sites, now())
    }

    fn describe(state: &JobState<Self>, status: &mut JobStatus, record: &Record) -> Description {
        let nodes = state.context.nodes();
        let snapshot = state.snapshot(record, &nodes);
        let ready = snapshot.usable_spares().filter(|it| it.pending.is_none());
        status.ready_spares = if record.phase.is_final() { 0 } else { ready.count() as i32 };
        let (spec, coordinator) = (&state.resource.spec, &state.coordinator);
        // The coordinator has yet to see a change of size.
        let is_resized = record.members != coordinator.record().members;
        let planned = record
            .members
            .as_ref()
            .filter(|_| is_resized)
            .map(|it| it.len() as i32 * spec.ranks_per_pod);
        status.ranks = Some(planned.unwrap_or(coordinator.world_size() as i32));
        status.workload = snapshot.next_workload_name();
        let too_many = state.too_many();
        let refused = state.backend.creation_error.as_ref().map(|it| it.message.as_str());
        describe::describe(&snapshot, &state.coordinator, too_many.as_deref().or(refused))
    }

    fn has_expired(state: &JobState<Self>) -> bool {
        state.snapshot(state.coordinator.record(), &state.context.nodes()).has_expired()
    }

    fn has_work(state: &mut JobState<Self>) -> bool {
        !state.plan().is_empty() || state.workload_to_read().is_some()
    }

    async fn work(job: &Job<Self>, api: &Api<Pod>, context: &Context) -> Result<(), CallError> {
        job.reconcile_workload(context).await;
        let (resource, changes, attempt) = {
            let mut state = lock(&job.state);
            (state.resource.clone(), state.plan(), state.coordinator.record().attempt)
        };
        let wanted = changes.create.len();
        let authority = context.credentials.borrow().authority.clone();
        let sidecars = Sidecars { config: &context.config, authority };
        let outcome = pods::apply(changes, attempt, &resource, api, &sidecars).await;
        if wanted > 0 {
            let backend = &mut lock(&job.state).backend;
            let made = outcome.creation_error.is_none().then_some(wanted);
            backend.backoff.note(made, resource.spec.size(), now().monotonic);
            backend.creation_error = outcome.creation_error;
        }
        // The next plan must see the changes of this one.
        let _ = timeout(SEEN_WITHIN, context.pods_seen.reached(outcome.version)).await;
        outcome.failure.map_or(Ok(()), Err)
    }
}

impl JobState<Owned> {
    fn snapshot<'a>(&'a self, record: &'a Record, nodes: &'a Nodes) -> JobSnapshot<'a> {
        let incompatible = self.coordinator.incompatible_slots().map(|(slot, _)| slot);
        let outdated = incompatible.filter(|slot| self.coordinator.needs_new_agent(*slot));
        let outdated = outdated.filter_map(|slot| self.backend.reporters.get(&slot)).collect();
        let (job, assignments) = (&self.resource, &self.backend.assignments);
        let workloads = &self.backend.workloads;
        JobSnapshot { job, record, assignments, nodes, workloads, outdated, now: now().unix }
    }

    /// Its namespace and name, if it is time to read it.
    fn workload_to_read(&self) -> Option<(String, String)> {
        let name = self.resource.status.as_ref()?.workload.as_ref()?;
        let is_due = self.backend.workloads.is_due(name, now().monotonic)
            && self.snapshot(self.coordinator.record(), &self.context.nodes()).follows_workload();
        self.resource.metadata.namespace.clone().zip(is_due.then(|| name.clone()))
    }

    /// The changes that are due.
    fn plan(&mut self) -> Changes {
        let record = self.coordinator.record();
        let mut changes = self.snapshot(record, &self.context.nodes()).changes();
        self.backend.creation_error.take_if(|_| changes.create.is_empty());
        if !self.backend.backoff.allows(record, now().monotonic) {
            changes.create.clear();
        }
        changes
    }

    /// Why a job that has yet to start is refused, if it is too large.
    fn too_many(&self) -> Option<String> {
        let max = self.context.config.settings.max_replicas;
        let is_new = self.coordinator.record().started_at.is_none();
        (is_new && self.resource.spec.slots() > max).then(|| {
            format!(
                "this cluster allows at most {max} replicas per job (the Helm value maxReplicas)"
            )
        })
    }
}

fn profile(job: &NcclJob, assignments: &SlotAssignments, settings: &Settings) -> JobProfile {
    let spec = job.spec.template.spec.as_ref();
    let trainer = spec.and_then(|it| it.containers.get(pod::trainer_index(&it.containers)));
    let gpus = spec.and_then(|spec| pod::gpus(spec, &settings.quarantine.gpu_resource));
    let holders = assignments.all().filter(|pod| pod.slot.is_some());
    let placed = assignments.all().filter(|pod| pod.node.is_some() && !pod.is_over).count();
    let gpus = gpus.unwrap_or(job.spec.ranks_per_pod as u32);
    let active = job.status.as_ref().and_then(|it| it.active_slots.as_deref());
    let slots = active.map_or(job.spec.slots(), |it| parse_rank_ranges(it).len() as u32);
    JobProfile {
        program: pod::program(job.metadata.namespace.as_ref(), trainer),
        is_spread: is_spread(holders.filter_map(|pod| pod.node.as_ref())),
        gpus: gpus.saturating_mul(slots),
        held_gpus: gpus.saturating_mul(placed as u32),
        owner: None,
    }
}
