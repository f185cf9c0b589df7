//! The pods of an attached job, each with the slot under which the coordinator knows it. Pure.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use rankwarden_coordinator::{Coordinator, Now, OwnerSummary, Phase};
use rankwarden_protocol::{Directive, Report, Slot};
use rankwarden_transport::Refusal;

use super::pod_state::PodState;
use crate::attach::AttachedPod;
use crate::job::{fill_in_node, refusal};
use crate::nodes::Nodes;

#[derive(Default)]
pub struct PodStates {
    states: BTreeMap<Slot, PodState>,
    /// By UID. Slots are numbered in the order in which this leader saw the pods.
    slots: HashMap<String, Slot>,
    next_slot: Slot,
}

impl PodStates {
    pub fn set(&mut self, pod: Arc<AttachedPod>) {
        if let Some(state) = self.get_mut(&pod.uid) {
            (state.pod, state.is_gone) = (pod, false);
            return;
        }
        self.slots.insert(pod.uid.clone(), self.next_slot);
        self.states.insert(self.next_slot, PodState::new(pod));
        self.next_slot += 1;
    }

    pub fn remove(&mut self, uid: &str) {
        if let Some(state) = self.get_mut(uid) {
            state.is_gone = true;
        }
    }

    pub fn note_terminated(&mut self, uid: &str) {
        if let Some(state) = self.get_mut(uid) {
            state.is_terminated = true;
        }
    }

    fn get_mut(&mut self, uid: &str) -> Option<&mut PodState> {
        self.states.get_mut(self.slots.get(uid)?)
    }

    pub fn slot_of(&self, uid: &str) -> Option<Slot> {
        self.slots.get(uid).copied()
    }

    pub fn pod(&self, slot: Slot) -> Option<&AttachedPod> {
        self.states.get(&slot).map(|state| &*state.pod)
    }

    pub fn iter(&self) -> impl Iterator<Item = &AttachedPod> {
        self.states.values().filter(|state| !state.is_gone).map(|state| &*state.pod)
    }

    /// Also those that are gone, but still part of the attempt.
    pub fn with_gone(&self) -> impl Iterator<Item = &AttachedPod> {
        self.states.values().map(|state| &*state.pod)
    }

    /// The pods that find no node because of one that is no longer avoided. Their successors may use it.
    pub fn overdue(&self, now: f64) -> Vec<Arc<AttachedPod>> {
        let is_overdue =
            |pod: &AttachedPod| pod.is_unschedulable && pod.avoids_until.is_some_and(|at| at < now);
        let overdue = self.states.values().filter(|it| !it.is_leaving() && is_overdue(&it.pod));
        overdue.map(|it| it.pod.clone()).collect()
    }

    /// The live pods or, once there are none, the others. Sorted by name, so that a message about
    /// the first of them does not change.
    pub fn current(&self) -> impl Iterator<Item = &AttachedPod> {
        let has_live = self.iter().any(AttachedPod::is_live);
        let mut current: Vec<_> = self.iter().filter(|pod| pod.is_live() == has_live).collect();
        current.sort_unstable_by_key(|pod| &pod.name);
        current.into_iter()
    }

    /// The pods that have taken part in the attempt.
    pub fn joined(&self, coordinator: &Coordinator) -> impl Iterator<Item = &AttachedPod> {
        let joined = self.states.iter().filter(|(slot, _)| coordinator.has_joined(**slot));
        joined.map(|(_, state)| &*state.pod)
    }

    /// The pods that a restart has yet to terminate.
    pub fn to_terminate(&self, cutoff: f64) -> Vec<Arc<AttachedPod>> {
        let left = self.states.values().filter(|it| it.is_old(cutoff) && !it.is_leaving());
        left.map(|it| it.pod.clone()).collect()
    }

    /// Takes a report from the pod with this UID.
    pub fn handle_report(
        &mut self,
        uid: &str,
        mut report: Report,
        coordinator: &mut Coordinator,
        now: Now,
    ) -> Result<Directive, Refusal> {
        let (slot, own) = self.slot_of(uid).zip(self.get_mut(uid)).ok_or(Refusal::Forbidden)?;
        let launcher = report.launcher.ok_or(Refusal::Foreign)?;
        fill_in_node(&mut report, own.pod.node.as_ref())?;
        coordinator.handle_report(slot, None, report, now).map_err(refusal)?;
        own.note_report(launcher);
        Ok(coordinator.directive(slot))
    }

    /// Gives the coordinator the state of the pods. `cutoff` is that of a restart under way.
    pub fn update_coordinator(
        &mut self,
        coordinator: &mut Coordinator,
        nodes: &Nodes,
        cutoff: Option<f64>,
        owner: OwnerSummary,
        now: Now,
    ) {
        let runs = matches!(coordinator.record().phase, Phase::Running | Phase::Stopping);
        let is_needed = |slot| runs && coordinator.has_joined(slot);
        for (_, state) in self.states.extract_if(.., |slot, it| it.is_gone && !is_needed(*slot)) {
            self.slots.remove(&state.pod.uid);
        }
        let pods = self.states.iter().map(|(slot, state)| (*slot, state.summary(nodes, cutoff)));
        coordinator.set_pods(pods.collect(), owner, now);
    }
}
