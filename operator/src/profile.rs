//! A summary of a job's pods, for metrics, Events and quarantines.

use k8s_openapi::api::core::v1::ObjectReference;

/// What the rest of the operator needs to know of a job's pods.
#[derive(Clone, Debug, Default)]
pub struct JobProfile {
    /// See [`program`](crate::pod::program).
    pub program: String,
    /// Whether they are on several nodes. If not, a fault says nothing about its node.
    pub is_spread: bool,
    /// How many GPUs they hold. With claims, each rank is taken to have one.
    pub gpus: u32,
    /// How many GPUs those of them hold that have nodes, spares included.
    pub held_gpus: u32,
    /// Whose pods they are, if not the job's own.
    pub owner: Option<ObjectReference>,
}
