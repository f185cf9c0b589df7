//! The fields of a Kubernetes object that tell how a pod has fared.

use serde::Deserialize;

use super::documents::Pods;
use crate::logs::input::lenient::{Part, Parts, Text};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Object {
    pub kind: Text,
    pub metadata: Part<Metadata>,
    pub spec: Part<Spec>,
    pub status: Part<Status>,
    /// The pods of a list.
    pub items: Pods,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: Text,
    pub deletion_timestamp: Text,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub node_name: Text,
    pub containers: Parts<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Container {
    pub resources: Part<Resources>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub limits: Part<Limits>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Limits {
    #[serde(rename = "nvidia.com/gpu")]
    pub gpus: Text,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub phase: Text,
    pub reason: Text,
    pub message: Text,
    #[serde(rename = "podIP")]
    pub pod_ip: Text,
    pub start_time: Text,
    pub conditions: Parts<Condition>,
    pub container_statuses: Parts<ContainerStatus>,
    pub init_container_statuses: Parts<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: Text,
    pub status: Text,
    pub reason: Text,
    pub message: Text,
    pub last_transition_time: Text,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    pub state: Part<State>,
    pub last_state: Part<State>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct State {
    pub waiting: Part<Detail>,
    pub terminated: Part<Detail>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Detail {
    pub reason: Text,
    pub message: Text,
    pub exit_code: Text,
    pub started_at: Text,
    pub finished_at: Text,
}
