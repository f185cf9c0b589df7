//! What the operator keeps of a pod that asks to be watched.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use rankwarden_coordinator::Workload;

use super::group::PodGroup;
use super::options::WatchOptions;
use crate::api::{Owner, seconds};
use crate::kueue::WORKLOAD_ANNOTATION;
use crate::owners::{self, PodOwnership};
use crate::pod::{self, JOB_LABEL, Obstacle};
use crate::quoting::quote;
use crate::wire::is_name;

/// Says why the webhook has left a pod without an agent.
pub const UNWATCHED_ANNOTATION: &str = "rankwarden.dev/unwatched";

#[derive(Clone, Debug, PartialEq)]
pub struct AttachedPod {
    pub name: String,
    pub uid: String,
    pub group: PodGroup,
    pub options: WatchOptions,
    pub ownership: PodOwnership,
    /// Whether the kubelet may kill the container with its ranks for a probe that fails.
    pub is_probed: bool,
    pub has_agent: bool,
    /// Why the webhook has left it without one.
    pub unwatched_because: Option<String>,
    pub controller_uid: Option<String>,
    /// The name of its owner's Workload, if Kueue has admitted that.
    pub kueue_workload: Option<String>,
    pub is_unschedulable: bool,
    /// When the first of the nodes that it must keep off is no longer avoided.
    pub avoids_until: Option<f64>,
    /// In Unix seconds, by the API server's clock.
    pub created: f64,
    pub node: Option<String>,
    pub grace: Duration,
    /// See [`pod::gpus`].
    pub gpus: Option<u32>,
    /// See [`pod::program`].
    pub program: String,
    pub is_running: bool,
    pub is_deleted: bool,
    /// Whether it has been terminated with a deadline that has passed.
    pub is_terminated: bool,
    /// See [`pod::disruption`].
    pub disruption: Option<pod::Disruption>,
    /// Whether it has succeeded or failed, if it has.
    pub success: Option<bool>,
    /// The latest exit of the container with its ranks.
    pub last_exit: Option<ContainerExit>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContainerExit {
    /// Distinguishes it from the container's other exits.
    pub id: Option<String>,
    pub code: i32,
    pub out_of_memory: bool,
}

impl AttachedPod {
    pub fn of(pod: &Pod, gpu_resource: &str) -> Option<Self> {
        let options = WatchOptions::of(pod, gpu_resource)
            .filter(|_| !pod.labels().contains_key(JOB_LABEL))?;
        let (spec, status) = (pod.spec.as_ref()?, pod.status.clone().unwrap_or_default());
        let trainer = spec.containers.get(options.trainer)?;
        let container =
            status.container_statuses.iter().flatten().find(|it| it.name == trainer.name);
        let states = container.into_iter().flat_map(|it| it.state.iter().chain(&it.last_state));
        let last_exit =
            states.filter_map(|state| state.terminated.as_ref()).next().map(|it| ContainerExit {
                id: it.container_id.clone(),
                code: it.exit_code,
                out_of_memory: it.reason.as_deref() == Some("OOMKilled"),
            });
        let (phase, grace) = (status.phase.as_deref(), spec.termination_grace_period_seconds);
        Some(Self {
            name: pod.name_any(),
            uid: pod.uid()?,
            group: PodGroup::of(pod, options.pods_per_group),
            ownership: PodOwnership::of(pod),
            is_probed: trainer.liveness_probe.is_some() || trainer.startup_probe.is_some(),
            has_agent: pod::has_agent(spec),
            unwatched_because: pod.annotations().get(UNWATCHED_ANNOTATION).map(|it| quote(it)),
            controller_uid: owners::controller(pod.owner_references()).map(|(_, uid)| uid),
            kueue_workload: pod
                .annotations()
                .get(WORKLOAD_ANNOTATION)
                .filter(|it| is_name(it))
                .cloned(),
            is_unschedulable: pod::obstacle(spec, &status).reason == Obstacle::UNSCHEDULABLE,
            avoids_until: pod::avoids_until(pod),
            created: pod.metadata.creation_timestamp.as_ref().map_or(0.0, seconds),
            node: spec.node_name.clone(),
            grace: Duration::from_secs(grace.unwrap_or(0).clamp(0, i32::MAX.into()) as u64),
            gpus: pod::gpus(spec, gpu_resource),
            program: pod::program(pod.metadata.namespace.as_ref(), Some(trainer)),
            is_running: phase == Some("Running"),
            is_deleted: pod.metadata.deletion_timestamp.is_some(),
            is_terminated: spec.active_deadline_seconds == Some(1),
            disruption: pod::disruption(&status),
            success: matches!(phase, Some("Succeeded" | "Failed"))
                .then(|| phase == Some("Succeeded")),
            last_exit,
            options,
        })
    }

    /// What it does. `top` is the owner of its `WatchedJob`.
    pub fn workload(&self, top: Option<&Owner>) -> Workload {
        let stated = self.options.workload.or_else(|| self.ownership.workload(top));
        stated.unwrap_or(self.options.likely_workload)
    }

    /// Whether it is neither over nor on its way out.
    pub fn is_live(&self) -> bool {
        self.success.is_none() && !self.is_deleted && !self.is_terminated
    }
}
