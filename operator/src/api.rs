//! The `NcclJob` resource. Its doc comments become the descriptions that `kubectl explain` shows.

use std::time::Duration;

use k8s_openapi::api::core::v1::PodTemplateSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use rankwarden_coordinator::{Config, Timeouts};
use rankwarden_protocol::{MAX_RANKS, MAX_RANKS_PER_SLOT, parse_duration};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Kubernetes' own default.
const TERMINATION_GRACE_SECONDS: i64 = 30;

/// A distributed training job that is watched, and restarted in place when a rank fails.
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "rankwarden.dev",
    version = "v1alpha1",
    kind = "NcclJob",
    namespaced,
    status = "NcclJobStatus"
)]
#[kube(
    doc = "A distributed training job that is watched, and restarted in place when a rank fails."
)]
#[kube(printcolumn = r#"{"name": "Phase", "type": "string", "jsonPath": ".status.phase"}"#)]
#[kube(printcolumn = r#"{"name": "Attempt", "type": "integer", "jsonPath": ".status.attempt"}"#)]
#[kube(
    printcolumn = r#"{"name": "Last cause", "type": "string", "jsonPath": ".status.incidents[0].cause"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Culprit", "type": "string", "jsonPath": ".status.incidents[0].culpritRanks"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1}"#
)]
pub struct NcclJobSpec {
    /// How many pods the job has.
    #[schemars(range(min = 1, max = MAX_RANKS))]
    pub replicas: i32,
    /// How many copies of the trainer's command each pod runs; usually its number of GPUs.
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = MAX_RANKS_PER_SLOT))]
    pub ranks_per_pod: i32,
    /// When a stall is acted on. Can be edited while the job runs.
    #[serde(default)]
    pub watch: Watch,
    /// What is done about a fault. Can be edited while the job runs.
    #[serde(default)]
    pub recovery: Recovery,
    /// The pods. The trainer is the container named "trainer", or else the first. Its command runs
    /// once for each rank, with the variables that torchrun sets.
    pub template: PodTemplateSpec,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Watch {
    /// How long ranks may wait for one that does nothing, such as 90s or 2m. By default 2m, but 10m
    /// for an absent rank in the job's first hour. It grows with the pauses that the job survives.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 32))]
    pub stall_timeout: Option<String>,
    /// How long ranks may wait for one that is working, say on a checkpoint. By default 30m.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 32))]
    pub busy_timeout: Option<String>,
    /// Which NCCL events are recorded: none, what is enqueued (light), or also what runs (full).
    /// By default the most that is safe and cheap on the job's NCCL. Applies to new pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("enum" = ["off", "light", "full"]))]
    pub level: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Recovery {
    /// How many restarts are allowed without ten minutes of progress between them. Restarts after
    /// a preemption are not counted.
    #[schemars(range(min = 0))]
    pub max_restarts: i32,
}

impl Default for Recovery {
    fn default() -> Self {
        Self { max_restarts: 10 }
    }
}

fn one() -> i32 {
    1
}

/// The job's state. The operator takes a job up again from this alone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NcclJobStatus {
    /// Starting, Running, Stopping, Succeeded or Failed.
    pub phase: String,
    /// The current attempt, from 1.
    pub attempt: i32,
    /// What the job is doing or waiting for.
    pub message: String,
    /// Restarts that count against maxRestarts.
    pub restarts: i32,
    /// When the first attempt began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<Time>,
    /// Where rank 0 of the current attempt listens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub master: Option<String>,
    /// A wait that is named but not yet acted on, or a straggler. If the job goes on, it was no incident.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suspicion: Option<VerdictStatus>,
    /// The latest incidents, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub incidents: Vec<IncidentStatus>,
    /// Where the last stall was. Each further stall there doubles the deadline.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeated_stall: Option<RepeatedStall>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VerdictStatus {
    /// Such as crashed, absent, frozen, mismatch, preempted or unknown.
    pub cause: String,
    /// The ranks at fault, as ranges.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub culprit_ranks: Option<String>,
    /// Where evidence only narrows it down, the ranks that may be at fault, as ranges.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suspect_ranks: Option<String>,
    /// restart or fail.
    pub action: String,
    /// What happened, in one sentence.
    pub summary: String,
    /// The facts behind it, each after its source.
    #[serde(default)]
    pub evidence: Vec<String>,
    /// The culprits' node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The communicator in which it showed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// The culprit's GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IncidentStatus {
    #[serde(flatten)]
    pub verdict: VerdictStatus,
    /// The attempt that it ended.
    pub attempt: i32,
    /// Why this action was chosen.
    pub decision: String,
    /// When it was first named.
    pub detected_at: Time,
    /// When the action was decided.
    pub acted_at: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RepeatedStall {
    /// The culprit's line of code.
    pub place: String,
    /// How many stalls in a row were there.
    pub count: i32,
}

impl NcclJobSpec {
    /// The coordinator's settings. The CRD's rules have checked the values.
    pub fn config(&self) -> Config {
        let duration = |text: &Option<String>| parse_duration(text.as_deref()?).ok();
        Config {
            slots: self.replicas.max(1) as u32,
            ranks_per_slot: self.ranks_per_pod.max(1) as u32,
            max_restarts: self.recovery.max_restarts.max(0) as u32,
            timeouts: Timeouts {
                stall: duration(&self.watch.stall_timeout),
                busy: duration(&self.watch.busy_timeout),
            },
            preemption_grace: self.termination_grace(),
            replaces_slots: true,
        }
    }

    pub fn termination_grace(&self) -> Duration {
        let seconds =
            self.template.spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds);
        Duration::from_secs(
            seconds.unwrap_or(TERMINATION_GRACE_SECONDS).clamp(1, i32::MAX.into()) as u64
        )
    }
}
