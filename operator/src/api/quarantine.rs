//! The `NodeQuarantine` resource. Its doc comments become the descriptions that `kubectl explain` shows.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// Keeps new pods off the node with the same name. Deleting it releases the node.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "rankwarden.dev",
    version = "v1alpha1",
    kind = "NodeQuarantine",
    status = "QuarantineStatus",
    doc = "Keeps new pods off the node with the same name. Deleting it releases the node.",
    printcolumn = r#"{"name": "Phase", "type": "string", "jsonPath": ".status.phase"}"#,
    printcolumn = r#"{"name": "Cause", "type": "string", "jsonPath": ".spec.incident.cause"}"#,
    printcolumn = r#"{"name": "Job", "type": "string", "jsonPath": ".spec.incident.job"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.message"}"#
)]
pub struct NodeQuarantineSpec {
    /// Why, in words.
    #[schemars(length(max = 1024))]
    pub reason: String,
    /// manual: the node stays quarantined until this is deleted. automatic: it is probed after a wait, and
    /// released if it passes.
    #[serde(default)]
    pub release: Release,
    /// Leaves the node in service. Set it to false to carry a reported quarantine out.
    #[serde(default)]
    pub report_only: bool,
    /// The incident behind it. The operator sets this.
    pub incident: Option<QuarantineIncident>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Release {
    #[default]
    Manual,
    Automatic,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct QuarantineIncident {
    /// The job's namespace and name.
    pub job: String,
    /// The incident's number in that job.
    pub number: i32,
    /// When it was acted on.
    pub time: Time,
    /// Such as gpu-fault or link.
    pub cause: String,
    /// Whether the node failed the job's pair tests.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub failed_check: bool,
    /// The GPU, where it is known.
    pub gpu: Option<String>,
    /// The facts behind it, each after its source.
    #[serde(default)]
    pub evidence: Vec<String>,
    /// Where its full evidence goes.
    pub bundle: Option<String>,
    /// Why the operator only reported it.
    pub spared_because: Option<String>,
}

/// How far the quarantine has come.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct QuarantineStatus {
    /// Reported, Quarantined, Probing, ProbeFailed or NoSuchNode.
    pub phase: String,
    /// What it waits for.
    pub message: String,
    /// How many quarantines of this node have followed each other within a week, this one included.
    pub offence: Option<i32>,
}
