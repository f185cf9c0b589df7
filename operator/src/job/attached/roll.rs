//! The pods of an attached job, each with the slot under which the coordinator knows it. Pure.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use rankwarden_coordinator::{Coordinator, Now, OwnerSummary, Phase};
use rankwarden_protocol::{Directive, Report, Slot};
use rankwarden_transport::Refusal;

use super::place::Place;
use crate::attach::Member;
use crate::job::{place, refusal};
use crate::nodes::Nodes;

#[derive(Default)]
pub struct Roll {
    places: BTreeMap<Slot, Place>,
    /// By UID. Slots are numbered in the order in which this leader saw the pods.
    slots: HashMap<String, Slot>,
    next_slot: Slot,
}

impl Roll {
    pub fn set(&mut self, pod: Arc<Member>) {
        if let Some(place) = self.get_mut(&pod.uid) {
            (place.pod, place.is_gone) = (pod, false);
            return;
        }
        self.slots.insert(pod.uid.clone(), self.next_slot);
        self.places.insert(self.next_slot, Place::new(pod));
        self.next_slot += 1;
    }

    pub fn remove(&mut self, uid: &str) {
        if let Some(place) = self.get_mut(uid) {
            place.is_gone = true;
        }
    }

    pub fn note_ended(&mut self, uid: &str) {
        if let Some(place) = self.get_mut(uid) {
            place.is_ended = true;
        }
    }

    fn get_mut(&mut self, uid: &str) -> Option<&mut Place> {
        self.places.get_mut(self.slots.get(uid)?)
    }

    pub fn slot_of(&self, uid: &str) -> Option<Slot> {
        self.slots.get(uid).copied()
    }

    pub fn pod(&self, slot: Slot) -> Option<&Member> {
        self.places.get(&slot).map(|place| &*place.pod)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Member> {
        self.places.values().filter(|place| !place.is_gone).map(|place| &*place.pod)
    }

    /// The live pods or, once there are none, the others. Sorted by name, so that a message about
    /// the first of them does not change.
    pub fn current(&self) -> impl Iterator<Item = &Member> {
        let has_live = self.pods().any(Member::is_live);
        let mut current: Vec<_> = self.pods().filter(|pod| pod.is_live() == has_live).collect();
        current.sort_unstable_by_key(|pod| &pod.name);
        current.into_iter()
    }

    /// The pods that have taken part in the attempt.
    pub fn joined(&self, coordinator: &Coordinator) -> impl Iterator<Item = &Member> {
        let joined = self.places.iter().filter(|(slot, _)| coordinator.has_joined(**slot));
        joined.map(|(_, place)| &*place.pod)
    }

    /// The pods that a restart has yet to terminate.
    pub fn to_end(&self, cutoff: f64) -> Vec<Arc<Member>> {
        let left = self.places.values().filter(|it| it.is_old(cutoff) && !it.is_leaving());
        left.map(|it| it.pod.clone()).collect()
    }

    /// Takes a report from the pod with this UID.
    pub fn hear(
        &mut self,
        uid: &str,
        mut report: Report,
        coordinator: &mut Coordinator,
        now: Now,
    ) -> Result<Directive, Refusal> {
        let (slot, own) = self.slot_of(uid).zip(self.get_mut(uid)).ok_or(Refusal::Forbidden)?;
        let launcher = report.launcher.ok_or(Refusal::Foreign)?;
        place(&mut report, own.pod.node.as_ref())?;
        coordinator.handle_report(slot, None, report, now).map_err(refusal)?;
        own.note_report(launcher);
        Ok(coordinator.directive(slot))
    }

    /// Tells the coordinator how the pods stand. `cutoff` is that of a restart under way.
    pub fn brief(
        &mut self,
        coordinator: &mut Coordinator,
        nodes: &Nodes,
        cutoff: Option<f64>,
        owner: OwnerSummary,
        now: Now,
    ) {
        let runs = matches!(coordinator.record().phase, Phase::Running | Phase::Stopping);
        let is_needed = |slot| runs && coordinator.has_joined(slot);
        for (_, place) in self.places.extract_if(.., |slot, it| it.is_gone && !is_needed(*slot)) {
            self.slots.remove(&place.pod.uid);
        }
        let pods = self.places.iter().map(|(slot, place)| (*slot, place.summary(nodes, cutoff)));
        coordinator.set_pods(pods.collect(), owner, now);
    }
}
