//! The status of an `NcclJob` or a `WatchedJob`. Its doc comments become the descriptions that `kubectl explain` shows.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// The job's state. The operator takes a job up again from this alone.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JobStatus {
    /// Starting, Running, Stopping, Checking, Suspended, Succeeded or Failed.
    pub phase: String,
    /// Why it is in that phase, such as Restarting, Holding or ReachedMaxRestarts.
    pub reason: Option<String>,
    /// The generation of the spec that this follows.
    pub observed_generation: Option<i64>,
    /// Running, Stalled, Complete and Failed. An NcclJob also has PodsReady, PodsStuck,
    /// SparesRefused, Suspended and, while that is false, Watching. A WatchedJob has
    /// Watching, Enforcing and BadAnnotation.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The current attempt, from 1.
    pub attempt: i32,
    /// How many ranks the job has, once that is known.
    pub ranks: Option<i32>,
    /// For a job with minReplicas: the slots of the latest attempt, as ranges in the order of their ranks.
    pub active_slots: Option<String>,
    /// What the job is doing or waiting for.
    pub message: String,
    /// Restarts that count against maxRestarts.
    pub restarts: i32,
    /// Restarts that count against maxFreeRestarts.
    #[serde(default)]
    pub free_restarts: i32,
    /// Spares that are running, and can take a slot at once.
    #[serde(default)]
    pub ready_spares: i32,
    /// Since when activeDeadlineSeconds is counted.
    pub active_since: Option<Time>,
    /// When the job succeeded or failed.
    pub completion_time: Option<Time>,
    /// When the first attempt began.
    pub start_time: Option<Time>,
    /// Where rank 0 of the current attempt listens.
    pub master: Option<String>,
    /// A wait that is named but not yet acted on, or a straggler. If the job goes on, it was no incident.
    pub suspicion: Option<VerdictStatus>,
    /// The latest incidents, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub incidents: Vec<IncidentStatus>,
    /// Where the last stall was. Each further stall there doubles the deadline.
    pub repeated_stall: Option<RepeatedStall>,
    /// Whether this attempt has made progress for ten minutes, which earns both budgets back.
    #[serde(default)]
    pub sustained_progress: bool,
    /// The longest recent pause that the job came back from, if that lengthens the stall deadline.
    pub longest_pause_seconds: Option<i64>,
    /// Whether an attempt has come past its start-up. A config error then moves its node's ranks.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_trained: bool,
    /// The error that ended the last attempt, and how far that had come. The same again fails the job.
    pub last_error: Option<String>,
    /// The node of the last fault. Another there moves the job off it.
    pub last_node: Option<String>,
    /// Faults that a bad node could explain, since the last check of the nodes. The second starts one.
    pub unexplained_faults: Option<i32>,
    /// The latest check of the job's nodes, or of a spare that failed.
    pub node_check: Option<NodeCheckStatus>,
    /// The latest node that the job has left for being slow.
    pub slow_node: Option<SlowNodeStatus>,
    /// The ranks that were slow on two nodes, and are not moved again, as ranges.
    pub slow_ranks: Option<String>,
    /// Where the job has resumed after its latest restart, if its script calls rankwarden.protect.
    pub rescue: Option<RescueStatus>,
    /// The nodes that the latest incident blames, until they are quarantined or avoided.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub accused_nodes: Vec<String>,
    /// The slots that get another pod for the next attempt, as ranges.
    pub moving_slots: Option<String>,
    /// The nodes that new pods keep off, though they are not quarantined.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub avoided_nodes: Vec<AvoidedNode>,
    /// The value of the annotation rankwarden.dev/restart that was last served.
    pub restarted_for: Option<String>,
    /// The evidence that was last saved on request, or just before the job's own timeout expired.
    pub dump: Option<DumpStatus>,
    /// Lets whoever can read this status fetch the job's evidence from the operator.
    pub evidence_key: Option<String>,
    /// The name of its Workload, if it is queued by Kueue.
    pub workload: Option<String>,
    /// While a WatchedJob is restarted: its pods that were created up to this time are terminated.
    pub ends_pods_up_to: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DumpStatus {
    #[serde(flatten)]
    pub verdict: VerdictStatus,
    /// The value of the annotation rankwarden.dev/dump that was last served.
    pub id: String,
    /// Its place among the job's dumps, from 1.
    pub number: i32,
    /// The attempt in which it was taken.
    pub attempt: i32,
    /// When it was taken.
    pub time: Time,
    /// Where it goes: a URL, or the operator's pod that first stores it and a folder.
    pub bundle: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeCheckStatus {
    /// Its place among the job's checks, from 1.
    pub number: i32,
    /// Request, Preflight, RepeatedFault or IdleSpare.
    pub trigger: String,
    /// Pending, Passed, BadNode, Fabric or Inconclusive.
    pub outcome: String,
    /// The result in words.
    pub summary: String,
    /// The bad nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SlowNodeStatus {
    /// Its name.
    pub name: String,
    /// The stragglers that were on it, as ranges.
    pub ranks: String,
    /// Replaced, until the move shows its cause. Then Confirmed, or Cleared if the ranks are still slow.
    pub state: String,
    /// The same in words.
    pub summary: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RescueStatus {
    /// The attempt that has resumed.
    pub attempt: i32,
    /// The number of steps that were finished in the state that it began with, if that is known.
    pub step: Option<i64>,
    /// How many finished steps it has to repeat, if that is known.
    pub steps_lost: Option<i64>,
    /// Why nothing was rescued. If it is set, step is that of the script's own checkpoint.
    pub reason: Option<String>,
    /// The same in words.
    pub summary: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AvoidedNode {
    /// Its name.
    pub name: String,
    /// Whether a pod waits for another node, and does not just prefer one.
    pub required: bool,
    /// When it is no longer avoided.
    pub until: Time,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VerdictStatus {
    /// Such as crashed, absent, frozen, mismatch, preempted or unknown.
    pub cause: String,
    /// The ranks at fault, as ranges.
    pub culprit_ranks: Option<String>,
    /// Where evidence only narrows it down, the ranks that may be at fault, as ranges.
    pub suspect_ranks: Option<String>,
    /// restart, quarantine, fail, hold or none.
    pub action: String,
    /// What happened, in one sentence.
    pub summary: String,
    /// The facts behind it, each after its source.
    #[serde(default)]
    pub evidence: Vec<String>,
    /// The culprits' node.
    pub node: Option<String>,
    /// The communicator in which it showed.
    pub group: Option<String>,
    /// The culprit's GPU.
    pub gpu: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IncidentStatus {
    #[serde(flatten)]
    pub verdict: VerdictStatus,
    /// Its place among the job's incidents, from 1.
    pub number: i32,
    /// Whether the action was only named, because recovery.mode is observe.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub observed: bool,
    /// The code with which the culprit ended, if it died. A signal counts as 128 plus its number.
    pub exit_code: Option<i32>,
    /// What became of the nodes that it blames.
    pub quarantine: Option<String>,
    /// Where the next attempt has resumed, if the script calls rankwarden.protect.
    pub rescue: Option<RescueStatus>,
    /// Where its evidence goes: a URL, or the operator's pod that first stores it and a folder.
    pub bundle: Option<String>,
    /// The attempt in which it happened.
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

impl IncidentStatus {
    /// Its number, as the coordinator counts.
    pub fn number(&self) -> u32 {
        self.number.max(0) as u32
    }
}
