//! Which pod holds which slot, which slots are lost, and which pods to make and delete. Pure.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::ResourceExt;
use rankwarden_coordinator::{Loss, Phase, Record};
use rankwarden_protocol::{Cause, Slot};

use crate::pod::{ATTEMPT_ANNOTATION, GENERATION_ANNOTATION, SLOT_LABEL, trainer_index};

/// What the operator keeps of one of its pods.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodView {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    /// Its job's UID.
    pub owner: String,
    pub slot: Slot,
    /// Of a slot's pods, the one with the highest generation holds it.
    pub generation: u32,
    /// The attempt that it was made for.
    pub attempt: u32,
    pub ip: Option<IpAddr>,
    pub node: Option<String>,
    pub deleting: bool,
    /// Why Kubernetes is taking it away.
    pub disruption: Option<String>,
    /// How it ended.
    pub ended: Option<String>,
    /// Why it has not started, until it has.
    pub pending: Option<String>,
}

impl PodView {
    /// `None` if the pod is not one of ours.
    pub fn of(pod: &Pod) -> Option<Self> {
        let owner = pod
            .owner_references()
            .iter()
            .find(|o| o.kind == "NcclJob" && o.controller == Some(true))?;
        let (spec, status) = (pod.spec.as_ref()?, pod.status.clone().unwrap_or_default());
        let trainer = &spec.containers.get(trainer_index(&spec.containers))?.name;
        let trainer =
            status.container_statuses.iter().flatten().find(|container| container.name == *trainer);
        let exit =
            trainer.and_then(|trainer| trainer.state.as_ref()?.terminated.as_ref()).map(|exit| {
                format!(
                    "its launcher ended with code {} ({})",
                    exit.exit_code,
                    exit.reason.as_deref().unwrap_or("no reason given")
                )
            });
        let has_ended = matches!(status.phase.as_deref(), Some("Failed" | "Succeeded"));
        let failure = has_ended.then(|| {
            status.message.clone().unwrap_or("it failed before its launcher started".into())
        });
        let disruption = status
            .conditions
            .iter()
            .flatten()
            .find(|c| c.type_ == "DisruptionTarget" && c.status == "True");
        Some(Self {
            name: pod.name_any(),
            namespace: pod.namespace()?,
            uid: pod.uid()?,
            owner: owner.uid.clone(),
            slot: pod.labels().get(SLOT_LABEL)?.parse().ok()?,
            generation: pod.annotations().get(GENERATION_ANNOTATION)?.parse().ok()?,
            attempt: pod.annotations().get(ATTEMPT_ANNOTATION)?.parse().ok()?,
            ip: status.pod_ip.as_ref().and_then(|ip| ip.parse().ok()),
            node: spec.node_name.clone(),
            deleting: pod.metadata.deletion_timestamp.is_some(),
            disruption: disruption.and_then(|condition| condition.reason.clone()),
            ended: exit.or(failure),
            pending: matches!(status.phase.as_deref(), None | Some("Pending"))
                .then(|| why_pending(&status)),
        })
    }

    fn loss(&self, record: &Record) -> Option<Loss> {
        let name = &self.name;
        // An earlier attempt has answered for a pod that died in it.
        let settled = record.phase == Phase::Starting && self.attempt < record.attempt;
        let (cause, detail) = match (&self.ended, &self.disruption) {
            (None, _) if !self.deleting => return None,
            (_, Some(reason)) => (Cause::Preempted, format!("pod {name} was evicted ({reason})")),
            (Some(how), None) if !self.deleting && !settled => {
                (Cause::Crashed, format!("pod {name} failed: {how}"))
            }
            _ => (Cause::Preempted, format!("pod {name} was deleted")),
        };
        Some(Loss { cause, detail, node: self.node.clone(), gone: self.ended.is_some() })
    }
}

fn why_pending(status: &PodStatus) -> String {
    let unscheduled = status
        .conditions
        .iter()
        .flatten()
        .find(|c| c.type_ == "PodScheduled" && c.status == "False");
    let containers =
        status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let mut waiting = containers
        .filter_map(|container| container.state.as_ref()?.waiting.as_ref()?.message.clone());
    unscheduled
        .and_then(|condition| condition.message.clone())
        .or_else(|| waiting.next())
        .unwrap_or_default()
}

/// A job's pods.
#[derive(Debug, Default)]
pub struct Roster {
    /// By slot and generation.
    pods: BTreeMap<(Slot, u32, String), PodView>,
    keys: BTreeMap<String, (Slot, u32, String)>,
}

/// What to do to a job's pods.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    /// Slots and generations.
    pub create: Vec<(Slot, u32)>,
    pub delete: Vec<PodView>,
}

impl Roster {
    pub fn insert(&mut self, pod: PodView) {
        self.remove(&pod.uid);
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

    pub fn holder(&self, slot: Slot) -> Option<&PodView> {
        let of_slot = (slot, 0, String::new())..(slot.saturating_add(1), 0, String::new());
        self.pods.range(of_slot).next_back().map(|(_, pod)| pod)
    }

    pub fn losses(&self, slots: u32, record: &Record) -> BTreeMap<Slot, Loss> {
        let vanished = |slot| Loss {
            cause: Cause::Preempted,
            detail: format!("the pod of slot {slot} was deleted"),
            node: None,
            gone: true,
        };
        let loss =
            |slot| self.holder(slot).map_or_else(|| Some(vanished(slot)), |pod| pod.loss(record));
        (0..slots).filter_map(|slot| Some((slot, loss(slot)?))).collect()
    }

    /// Pods are made only at the barrier, so a running attempt never changes its members. A name
    /// follows from the state, so a pod that is asked for twice is still made once.
    pub fn changes(&self, slots: u32, record: &Record, overdue: &[Slot]) -> Changes {
        let starting = record.phase == Phase::Starting;
        let losses = self.losses(slots, record);
        let vacant = |slot: &Slot| {
            starting && losses.get(slot).is_some_and(|loss| loss.cause != Cause::Crashed)
        };
        let generation =
            |slot| self.holder(slot).map_or(0, |pod| pod.generation + 1).max(record.attempt - 1);
        let unwanted = |pod: &&PodView| {
            let superseded = self.holder(pod.slot).is_some_and(|holder| holder.uid != pod.uid);
            // The pods of a finished job stay, for their logs.
            let never_needed = record.phase.is_final() && pod.pending.is_some();
            !pod.deleting
                && (superseded || never_needed || overdue.binary_search(&pod.slot).is_ok())
        };
        Changes {
            create: (0..slots).filter(vacant).map(|slot| (slot, generation(slot))).collect(),
            delete: self.pods.values().filter(unwanted).cloned().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(slot: Slot, generation: u32) -> PodView {
        let name = format!("job-{slot}-{generation}");
        PodView {
            uid: name.clone(),
            name,
            slot,
            generation,
            attempt: generation + 1,
            ..PodView::default()
        }
    }

    fn roster<const N: usize>(pods: [PodView; N]) -> Roster {
        let mut roster = Roster::default();
        pods.into_iter().for_each(|pod| roster.insert(pod));
        roster
    }

    fn record(phase: Phase, attempt: u32) -> Record {
        Record { phase, attempt, ..Record::default() }
    }

    #[test]
    fn a_deleted_pod_is_replaced_at_the_barrier_under_one_name() {
        let terminating = roster([pod(0, 0), PodView { deleting: true, ..pod(1, 0) }]);
        let running = record(Phase::Running, 1);
        assert_eq!(terminating.losses(2, &running)[&1].cause, Cause::Preempted);
        assert_eq!(terminating.changes(2, &running, &[]), Changes::default());
        for roster in [terminating, roster([pod(0, 0)])] {
            assert_eq!(roster.changes(2, &record(Phase::Starting, 2), &[]).create, [(1, 1)]);
        }
    }

    #[test]
    fn a_dead_launcher_is_one_crash_and_then_a_vacancy() {
        let dead = PodView { ended: Some("code 137".into()), ..pod(0, 0) };
        let mut roster = roster([dead.clone()]);
        for phase in [Phase::Starting, Phase::Running] {
            assert_eq!(roster.losses(1, &record(phase, 1))[&0].cause, Cause::Crashed);
            assert_eq!(roster.changes(1, &record(phase, 1), &[]), Changes::default());
        }
        let next = record(Phase::Starting, 2);
        assert_eq!(roster.changes(1, &next, &[]).create, [(0, 1)]);
        roster.insert(pod(0, 1));
        assert_eq!(roster.changes(1, &next, &[]), Changes { create: vec![], delete: vec![dead] });
    }

    #[test]
    fn a_pod_that_cannot_confirm_its_stop_is_deleted() {
        assert_eq!(
            roster([pod(0, 0), pod(1, 0)]).changes(2, &record(Phase::Stopping, 1), &[1]).delete,
            [pod(1, 0)]
        );
    }

    #[test]
    fn a_finished_job_keeps_only_the_pods_that_have_logs() {
        let pending = PodView { pending: Some(String::new()), ..pod(1, 0) };
        let roster =
            roster([PodView { ended: Some("code 1".into()), ..pod(0, 0) }, pending.clone()]);
        assert_eq!(
            roster.changes(3, &record(Phase::Failed, 1), &[]),
            Changes { create: vec![], delete: vec![pending] }
        );
    }
}
