//! The `Incident` resource. Its doc comments become the descriptions that `kubectl explain` shows.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{IncidentStatus, Owner};

/// On an `Incident`: the name by which users know its job, cut to the length of a label.
pub const INCIDENT_JOB_LABEL: &str = "rankwarden.dev/job";

/// One fault of one job. The operator writes it, and it outlives the job.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "rankwarden.dev",
    version = "v1alpha1",
    kind = "Incident",
    namespaced,
    doc = "One fault of one job. The operator writes it, and it outlives the job.",
    printcolumn = r#"{"name": "Job", "type": "string", "jsonPath": ".spec.job.name"}"#,
    printcolumn = r#"{"name": "Cause", "type": "string", "jsonPath": ".spec.cause"}"#,
    printcolumn = r#"{"name": "Culprit", "type": "string", "jsonPath": ".spec.culpritRanks"}"#,
    printcolumn = r#"{"name": "Node", "type": "string", "jsonPath": ".spec.node"}"#,
    printcolumn = r#"{"name": "Action", "type": "string", "jsonPath": ".spec.action"}"#,
    printcolumn = r#"{"name": "Time", "type": "string", "jsonPath": ".spec.actedAt"}"#,
    printcolumn = r#"{"name": "Job namespace", "type": "string", "jsonPath": ".metadata.namespace", "priority": 1}"#,
    printcolumn = r#"{"name": "Owner", "type": "string", "jsonPath": ".spec.job.owner.name", "priority": 1}"#,
    printcolumn = r#"{"name": "Number", "type": "integer", "jsonPath": ".spec.number", "priority": 1}"#,
    printcolumn = r#"{"name": "Observed", "type": "boolean", "jsonPath": ".spec.observed", "priority": 1}"#,
    printcolumn = r#"{"name": "Summary", "type": "string", "jsonPath": ".spec.summary", "priority": 1}"#
)]
pub struct IncidentSpec {
    /// The job that it happened to.
    pub job: IncidentJob,
    #[serde(flatten)]
    pub incident: IncidentStatus,
    /// The first culprit's Python stack or traceback, innermost frame first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stack: Vec<String>,
    /// The first culprit's last lines about errors.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub error_lines: Vec<String>,
    /// Set if the fault counts against its node: a hash of the job's namespace, image and script.
    pub program: Option<String>,
    /// Lets whoever can read this fetch its bundle from the operator.
    pub evidence_key: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct IncidentJob {
    /// NcclJob or WatchedJob.
    pub kind: String,
    /// Its name, in the same namespace.
    pub name: String,
    /// Tells it from other jobs of that name.
    pub uid: String,
    /// Whose pods a WatchedJob stood for.
    pub owner: Option<Owner>,
}

/// The value of [`INCIDENT_JOB_LABEL`] for a job or an owner with this name.
pub fn job_label(name: &str) -> &str {
    name[..name.floor_char_boundary(63)].trim_end_matches(['-', '.', '_'])
}
