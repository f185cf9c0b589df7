//! Which pod holds which slot, and which slots are lost. Pure.

use std::collections::{BTreeMap, BTreeSet};

use rankwarden_coordinator::{FIRST_SPARE, Fate, Loss, Phase, Placement, Record};
use rankwarden_protocol::{Cause, Slot};

use crate::api::NcclJob;
use crate::job::loss::PodHealth;
use crate::kueue::WorkloadCache;
use crate::nodes::{NodeView, Nodes};
use crate::pod::{self, PodView};

/// A pod that is of no use from its start is kept for this many seconds. Its successor may fare no
/// better, and must not be created in a tight loop.
pub const PROBATION: f64 = 60.0;

/// A deleted pod that is still there this many seconds after its grace period is stuck.
const STUCK_AFTER: f64 = 10.0;

/// By slot and generation. Spares come first.
type PodOrder = (Option<Slot>, u32, String);

/// A job's pods.
#[derive(Debug, Default)]
pub struct SlotAssignments {
    pods: BTreeMap<PodOrder, PodView>,
    keys: BTreeMap<String, PodOrder>,
    /// Where each slot last was.
    pub last_nodes: BTreeMap<Slot, String>,
}

/// A job and its pods, at one moment.
pub struct JobSnapshot<'a> {
    pub job: &'a NcclJob,
    pub record: &'a Record,
    pub assignments: &'a SlotAssignments,
    pub nodes: &'a Nodes,
    pub workloads: &'a WorkloadCache,
    /// The UIDs of the pods whose agents cannot start the attempt, because of their version.
    pub outdated: BTreeSet<&'a String>,
    /// In Unix seconds.
    pub now: f64,
}

impl SlotAssignments {
    pub fn insert(&mut self, pod: PodView) {
        self.remove(&pod.uid);
        if let (Some(slot), Some(node), false) = (pod.slot, &pod.node, pod.is_deleted()) {
            self.last_nodes.insert(slot, node.clone());
        }
        let key = (pod.slot, pod.generation, pod.uid.clone());
        self.keys.insert(pod.uid.clone(), key.clone());
        self.pods.insert(key, pod);
    }

    pub fn remove(&mut self, uid: &str) {
        self.keys.remove(uid).and_then(|key| self.pods.remove(&key));
    }

    pub fn get(&self, uid: &str) -> Option<&PodView> {
        self.pods.get(self.keys.get(uid)?)
    }

    pub fn all(&self) -> impl Iterator<Item = &PodView> + Clone {
        self.pods.values()
    }

    /// Those that are not being deleted.
    pub fn live(&self) -> impl Iterator<Item = &PodView> {
        self.all().filter(|pod| !pod.is_deleted())
    }

    pub fn spares(&self) -> impl Iterator<Item = &PodView> + Clone {
        self.all().take_while(|pod| pod.slot.is_none())
    }

    pub fn holder(&self, slot: Slot) -> Option<&PodView> {
        let of_slot =
            (Some(slot), 0, String::new())..(Some(slot.saturating_add(1)), 0, String::new());
        self.pods.range(of_slot).next_back().map(|(_, pod)| pod)
    }

    /// The pod that reports to the coordinator under this number: a slot's holder, or a spare.
    pub fn reporter(&self, number: Slot) -> Option<&PodView> {
        match number.checked_sub(FIRST_SPARE) {
            None => self.holder(number),
            spare => self.spares().find(|pod| {
                pod.spare_number() == spare && !pod.is_deleted() && pod.ended.is_none()
            }),
        }
    }
}

impl JobSnapshot<'_> {
    pub fn losses(&self) -> BTreeMap<Slot, Loss> {
        let vanished = |slot| Loss {
            cause: Cause::Preempted,
            detail: format!("the pod of slot {slot} was deleted"),
            node: None,
            fate: Fate::Gone,
            exit_code: None,
            evicted_by: None,
        };
        let loss = |slot| {
            self.assignments.holder(slot).map_or_else(|| Some(vanished(slot)), |pod| self.loss(pod))
        };
        (0..self.job.spec.slots()).filter_map(|slot| Some((slot, loss(slot)?))).collect()
    }

    pub fn placement(&self) -> Placement {
        let is_placed = |slot| {
            self.assignments.holder(slot).is_some_and(|pod| pod.node.is_some() && !pod.is_deleted())
        };
        if (0..self.job.spec.slots()).all(is_placed) {
            Placement::Placed
        } else if self.assignments.live().all(PodView::is_gated)
            && (self.is_queued() || self.assignments.live().next().is_some())
        {
            Placement::Queued
        } else {
            Placement::Pending
        }
    }

    /// Whether the slot may get another pod now: at the barrier, or while the attempt runs without it.
    pub fn is_open(&self, slot: Slot) -> bool {
        let phase = self.record.phase;
        phase == Phase::Starting || phase == Phase::Running && self.record.leaves_out(slot)
    }

    pub fn is_stuck(&self, pod: &PodView) -> bool {
        !pod.is_over && pod.gone_by.is_some_and(|at| self.now - at > STUCK_AFTER)
    }

    /// Whether the job should not begin anything on the pod's node.
    pub fn is_on_bad_node(&self, pod: &PodView) -> bool {
        let template = self.job.spec.template.spec.as_ref();
        let is_out = |node: &NodeView| {
            node.is_quarantined() && !template.is_some_and(pod::wants_quarantined_nodes)
        };
        self.nodes.get(pod.node.as_ref()).is_some_and(|node| node.is_down || is_out(node))
    }

    pub fn is_on_avoided_node(&self, pod: &PodView) -> bool {
        self.record.required_avoided(self.now).any(|it| pod.node.as_ref() == Some(&it.node))
    }

    fn loss(&self, pod: &PodView) -> Option<Loss> {
        let (name, record) = (&pod.name, self.record);
        let is_open = pod.slot.is_some_and(|slot| self.is_open(slot));
        let is_new = self.now - pod.created < PROBATION;
        // An earlier attempt has answered for whatever became of a pod in it. Nobody answers for one
        // that is left out.
        let is_left_out = is_open && record.phase == Phase::Running;
        let is_settled = is_open && pod.attempt < record.attempt || is_left_out && !is_new;
        let is_on_probation = is_open && !is_settled && is_new;
        let is_down = self.nodes.get(pod.node.as_ref()).is_some_and(|node| node.is_down);
        let health = PodHealth {
            name,
            node: pod.node.as_ref(),
            is_node_down: is_down && !is_on_probation,
            is_deleted: pod.is_deleted(),
            has_ended: pod.ended.is_some(),
            disruption: pod.disruption.as_ref(),
            // Kueue fails a pod that it has pinned to a node which is then tainted.
            crash: pod.ended.as_ref().filter(|_| !is_settled && pod.node.is_some()),
        };
        let is_moving = pod.attempt < record.attempt
            && pod.slot.is_some_and(|slot| record.moving.binary_search(&slot).is_ok());
        health.loss().or_else(|| {
            let detail = if pod.ended.is_some() {
                format!("pod {name} has ended")
            } else if self.outdated.contains(&pod.uid) && !is_on_probation {
                format!("the agent of pod {name} must be updated")
            } else if is_left_out && self.is_on_avoided_node(pod)
                || is_settled && (is_moving || self.is_on_bad_node(pod))
            {
                format!("pod {name} must leave its node")
            } else {
                return None;
            };
            Some(health.preempted(detail))
        })
    }
}
