//! The `WatchedJob` resource. Its doc comments become the descriptions that `kubectl explain` shows.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::JobStatus;

/// What is known of a group of pods with the label rankwarden.dev/watch. The operator makes it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "rankwarden.dev",
    version = "v1alpha1",
    kind = "WatchedJob",
    namespaced,
    status = "JobStatus",
    doc = "What is known of a group of pods with the label rankwarden.dev/watch. The operator makes it.",
    printcolumn = r#"{"name": "Owner", "type": "string", "jsonPath": ".spec.owner.kind"}"#,
    printcolumn = r#"{"name": "Phase", "type": "string", "jsonPath": ".status.phase"}"#,
    printcolumn = r#"{"name": "Attempt", "type": "integer", "jsonPath": ".status.attempt"}"#,
    printcolumn = r#"{"name": "Last cause", "type": "string", "jsonPath": ".status.incidents[0].cause"}"#,
    printcolumn = r#"{"name": "Culprit", "type": "string", "jsonPath": ".status.incidents[0].culpritRanks"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1}"#
)]
pub struct WatchedJobSpec {
    /// Whose pods they are. Left out for pods that only the label rankwarden.dev/group joins.
    pub owner: Option<Owner>,
    /// Which of the owner's groups they are, or the value of that label.
    pub group: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Owner {
    /// Such as batch/v1.
    pub api_version: String,
    /// Such as Job, JobSet or StatefulSet.
    pub kind: String,
    /// Its name, in the same namespace.
    pub name: String,
}
