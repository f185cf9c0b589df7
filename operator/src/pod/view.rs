//! What the operator keeps of one of its pods.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Pod, PodCondition, PodSpec, PodStatus};
use kube::ResourceExt;
use rankwarden_coordinator::Evictor;
use rankwarden_protocol::Slot;

use super::{ATTEMPT_ANNOTATION, GENERATION_ANNOTATION, SLOT_LABEL, avoids_until, trainer_index};
use crate::api::seconds;
use crate::kueue::KueueGroup;
use crate::quoting::quote;

/// Times are in Unix seconds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodView {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub version: String,
    /// Its job's UID.
    pub owner: String,
    /// `None` for a spare.
    pub slot: Option<Slot>,
    /// Of a slot's pods, the one with the highest generation holds it.
    pub generation: u32,
    /// The attempt for which it was created, or got its slot.
    pub attempt: u32,
    pub created: f64,
    pub ip: Option<IpAddr>,
    pub node: Option<String>,
    pub group: Option<KueueGroup>,
    pub is_in_gang: bool,
    pub avoids_until: Option<f64>,
    /// If it is being deleted, when it should be gone.
    pub gone_by: Option<f64>,
    /// See [`disruption`].
    pub disruption: Option<Disruption>,
    /// How its trainer ended.
    pub ended: Option<TrainerExit>,
    /// Whether all its containers have ended, so that it holds no resources.
    pub is_over: bool,
    /// Whether the kubelet has been given a deadline for that.
    pub has_deadline: bool,
    /// Why it has not started, until it has.
    pub pending: Option<Obstacle>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrainerExit {
    pub how: String,
    pub code: Option<i32>,
    pub out_of_memory: bool,
}

/// What keeps a pod from running.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Obstacle {
    /// As in the job's condition `PodsReady`.
    pub reason: &'static str,
    /// Empty if nothing is wrong.
    pub message: String,
}

impl Obstacle {
    pub const QUEUED: &str = "Queued";
    pub const UNSCHEDULABLE: &str = "Unschedulable";
    pub const STARTING: &str = "Starting";
}

impl PodView {
    /// `None` if the pod is not one of a job's.
    pub fn of(pod: &Pod) -> Option<Self> {
        let mut owners = pod.owner_references().iter();
        let owner = owners.find(|it| it.kind == "NcclJob" && it.controller == Some(true))?;
        let (spec, status) = (pod.spec.as_ref()?, pod.status.clone().unwrap_or_default());
        let trainer = &spec.containers.get(trainer_index(&spec.containers))?.name;
        let trainer = status.container_statuses.iter().flatten().find(|it| it.name == *trainer);
        let exit = trainer.and_then(|trainer| trainer.state.as_ref()?.terminated.as_ref());
        let is_over = matches!(status.phase.as_deref(), Some("Failed" | "Succeeded"));
        let ended = if let Some(exit) = exit {
            let (code, reason) =
                (exit.exit_code, exit.reason.as_deref().unwrap_or("no reason given"));
            let how = format!("its launcher ended with code {code} ({reason})");
            Some(TrainerExit { how, code: Some(code), out_of_memory: reason == "OOMKilled" })
        } else if is_over {
            let message = status.message.as_deref();
            let how = message.map_or("it failed before its launcher started".into(), quote);
            Some(TrainerExit { how, ..TrainerExit::default() })
        } else {
            None
        };
        let annotation = |name| pod.annotations().get(name);
        let is_pending = matches!(status.phase.as_deref(), None | Some("Pending"));
        Some(Self {
            name: pod.name_any(),
            namespace: pod.namespace()?,
            uid: pod.uid()?,
            version: pod.resource_version().unwrap_or_default(),
            owner: owner.uid.clone(),
            slot: pod.labels().get(SLOT_LABEL).map(|slot| slot.parse()).transpose().ok()?,
            generation: annotation(GENERATION_ANNOTATION)?.parse().ok()?,
            attempt: annotation(ATTEMPT_ANNOTATION)?.parse().ok()?,
            created: pod.metadata.creation_timestamp.as_ref().map_or(0.0, seconds),
            ip: status.pod_ip.as_ref().and_then(|ip| ip.parse().ok()),
            node: spec.node_name.clone(),
            group: KueueGroup::of(pod),
            is_in_gang: super::gang::is_in_gang(pod, &owner.name, &owner.uid),
            avoids_until: avoids_until(pod),
            gone_by: pod.metadata.deletion_timestamp.as_ref().map(seconds),
            disruption: disruption(&status),
            ended,
            is_over,
            has_deadline: spec.active_deadline_seconds.is_some(),
            pending: is_pending.then(|| obstacle(spec, &status)),
        })
    }

    pub fn is_deleted(&self) -> bool {
        self.gone_by.is_some()
    }

    pub fn is_gated(&self) -> bool {
        self.pending.as_ref().is_some_and(|it| it.reason == Obstacle::QUEUED)
    }

    pub fn is_unschedulable(&self) -> bool {
        self.pending.as_ref().is_some_and(|it| it.reason == Obstacle::UNSCHEDULABLE)
    }

    /// The number that it had as a spare, if it ever was one.
    pub fn spare_number(&self) -> Option<u32> {
        self.name.rsplit_once("-s")?.1.parse().ok()
    }
}

pub fn condition<'a>(status: &'a PodStatus, name: &str, value: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|it| it.type_ == name && it.status == value)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Disruption {
    pub evictor: Evictor,
    /// Such as "by Kueue (Reason): message".
    pub description: String,
}

/// Who is evicting the pod, and why.
pub fn disruption(status: &PodStatus) -> Option<Disruption> {
    let of_kueue = condition(status, "TerminationTarget", "True");
    let found = of_kueue.or(condition(status, "DisruptionTarget", "True"))?;
    let reason = found.reason.as_deref()?;
    let who = match reason {
        _ if of_kueue.is_some() => "Kueue",
        "PreemptionByScheduler" => "the scheduler for a pod of higher priority",
        "EvictionByEvictionAPI" => "a drain or another user of the Eviction API",
        "DeletionByTaintManager" => "a taint on its node",
        // The kubelet gives the same reason when its node shuts down.
        "TerminationByKubelet" if status.reason.as_deref() == Some("Evicted") => {
            "the kubelet because of node pressure"
        }
        "TerminationByKubelet" => "the kubelet",
        _ => "the cluster",
    };
    let message =
        found.message.as_deref().map(|it| format!(": {}", quote(it.trim_end_matches('.'))));
    Some(Disruption {
        evictor: if of_kueue.is_some() { Evictor::Kueue } else { Evictor::Kubernetes },
        description: format!("by {who} ({reason}){}", message.unwrap_or_default()),
    })
}

const GATED: &str = "SchedulingGated";

pub fn obstacle(spec: &PodSpec, status: &PodStatus) -> Obstacle {
    if let Some(gate) = spec.scheduling_gates.iter().flatten().next() {
        return Obstacle { reason: Obstacle::QUEUED, message: format!("waits for {}", gate.name) };
    }
    // The condition outlasts the gate until the scheduler has seen the pod.
    let unscheduled = condition(status, "PodScheduled", "False");
    if let Some(unscheduled) = unscheduled.filter(|it| it.reason.as_deref() != Some(GATED)) {
        let message = unscheduled.message.as_deref().map(quote).unwrap_or_default();
        return Obstacle { reason: Obstacle::UNSCHEDULABLE, message };
    }
    let containers =
        status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let mut waits = containers.filter_map(|container| container.state.as_ref()?.waiting.as_ref());
    let stuck = waits.find_map(|wait| {
        let is_pull = wait.reason.as_ref().is_some_and(|reason| reason.contains("Image"));
        let reason = if is_pull { "CannotPullImage" } else { "CannotStart" };
        Some(Obstacle { reason, message: quote(wait.message.as_ref()?) })
    });
    stuck.unwrap_or(Obstacle { reason: Obstacle::STARTING, message: String::new() })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::object;

    fn with_status(status: Value) -> PodView {
        let owner = json!({"apiVersion": "v1", "kind": "NcclJob", "name": "a", "uid": "1", "controller": true});
        let metadata = json!({"namespace": "team", "uid": "2", "ownerReferences": [owner],
            "annotations": {GENERATION_ANNOTATION: "1", ATTEMPT_ANNOTATION: "1"}});
        let spec = json!({"containers": [{"name": "trainer"}]});
        PodView::of(&object(json!({"metadata": metadata, "spec": spec, "status": status}))).unwrap()
    }

    #[test]
    fn an_eviction_is_described_by_its_kind() {
        let target = "DisruptionTarget";
        for (type_, reason, pod_reason, want) in [
            ("TerminationTarget", "Deactivated", None, "by Kueue"),
            (target, "PreemptionByScheduler", None, "by the scheduler for a pod of higher"),
            (target, "EvictionByEvictionAPI", None, "by a drain"),
            (target, "DeletionByTaintManager", None, "by a taint"),
            (target, "TerminationByKubelet", Some("Evicted"), "by the kubelet because of node"),
            (target, "TerminationByKubelet", Some("Terminated"), "by the kubelet ("),
        ] {
            let condition = json!({"type": type_, "status": "True", "reason": reason});
            let pod = with_status(json!({"reason": pod_reason, "conditions": [condition]}));
            let Disruption { evictor, description } = pod.disruption.unwrap();
            assert!(description.starts_with(want), "{description}");
            assert_eq!(evictor == Evictor::Kueue, type_ != target);
        }
    }

    #[test]
    fn the_kubelets_words_are_redacted() {
        let (said, kept) = ("exec: \"train --token=x\"", "exec: \"train --token=[redacted]\"");
        let failed = with_status(json!({"phase": "Failed", "message": said}));
        let container = json!({"name": "trainer", "state": {"waiting": {"message": said}}});
        let waiting = with_status(json!({"containerStatuses": [container]}));
        assert_eq!([failed.ended.unwrap().how, waiting.pending.unwrap().message], [kept; 2]);
    }
}
