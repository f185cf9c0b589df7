//! The `NcclJob` resource. Its doc comments become the descriptions that `kubectl explain` shows.

use std::time::Duration;

use k8s_openapi::api::core::v1::PodTemplateSpec;
use kube::CustomResource;
use rankwarden_coordinator::{Config, RecoveryMethod, SizeRange, Timeouts};
use rankwarden_protocol::{MAX_RANKS, MAX_RANKS_PER_SLOT};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::recovery::duration;
use super::{JobStatus, Recovery};

/// Kubernetes' own default.
const TERMINATION_GRACE_SECONDS: i64 = 30;
const SHRINK_AFTER: Duration = Duration::from_secs(120);
const GROW_AFTER: Duration = Duration::from_secs(60);

/// A distributed training job that is watched, and restarted in place when a rank fails.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "rankwarden.dev",
    version = "v1alpha1",
    kind = "NcclJob",
    namespaced,
    status = "JobStatus",
    doc = "A distributed training job that is watched, and restarted in place when a rank fails.",
    printcolumn = r#"{"name": "Phase", "type": "string", "jsonPath": ".status.phase"}"#,
    printcolumn = r#"{"name": "Attempt", "type": "integer", "jsonPath": ".status.attempt"}"#,
    printcolumn = r#"{"name": "Last cause", "type": "string", "jsonPath": ".status.incidents[0].cause"}"#,
    printcolumn = r#"{"name": "Culprit", "type": "string", "jsonPath": ".status.incidents[0].culpritRanks"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1}"#
)]
pub struct NcclJobSpec {
    /// How many pods the job has.
    #[schemars(range(min = 1, max = MAX_RANKS))]
    pub replicas: i32,
    /// Lets the job run on as few as this many pods while the others are missing. By default it
    /// always runs on all. The program must be able to resume at another world size.
    #[schemars(range(min = 1, max = MAX_RANKS))]
    pub min_replicas: Option<i32>,
    /// How a job with minReplicas changes its size. Can be edited while the job runs.
    pub resize: Option<Resize>,
    /// How many copies of the trainer's command each pod runs; usually its number of GPUs.
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = MAX_RANKS_PER_SLOT))]
    pub ranks_per_pod: i32,
    /// Whether the trainer's command starts the pod's ranks itself, and so runs once in each pod.
    /// By default true for torchrun, accelerate and deepspeed.
    pub command_is_launcher: Option<bool>,
    /// How many more pods stand by, scheduled and idle, to take the slot of one that is lost.
    #[serde(default)]
    #[schemars(range(min = 0, max = 1024))]
    pub spares: i32,
    /// A node label, such as that of a rack. Slots are ordered by it, and a spare from the domain
    /// of a lost pod is preferred.
    #[schemars(length(min = 1, max = 317))]
    pub topology_key: Option<String>,
    /// Stops the ranks, with time for a checkpoint, and deletes the pods. Setting it to false
    /// starts the next attempt.
    #[serde(default)]
    pub suspend: bool,
    /// Fails the job once it has been active for this long. A suspension or a queue resets the clock.
    #[schemars(range(min = 1))]
    pub active_deadline_seconds: Option<i64>,
    /// Deletes the job and its pods this long after it has succeeded or failed.
    #[schemars(range(min = 0))]
    pub ttl_seconds_after_finished: Option<i64>,
    /// When a stall is acted on. Can be edited while the job runs.
    #[serde(default)]
    pub watch: Watch,
    /// What is done about a fault. Can be edited while the job runs.
    #[serde(default)]
    pub recovery: Recovery,
    /// Keeps the next attempt's Python interpreters ready in each pod, with PyTorch imported, so
    /// that a restart skips the imports. {} switches it on. It costs memory. Applies to new pods.
    pub standby: Option<Standby>,
    /// The pods. The trainer is the container named "trainer", or else the first. Its command runs
    /// once for each rank, with the variables that torchrun sets, unless it is itself a launcher.
    pub template: PodTemplateSpec,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Watch {
    /// How long ranks may wait for one that is not working, such as 90s or 2m. By default a late rank
    /// gets the job's own collective timeout, and a wait that cannot end gets 2m. It grows with the
    /// pauses that the job survives.
    #[schemars(length(max = 32))]
    pub stall_timeout: Option<String>,
    /// How long ranks may wait for one that is working, say on a checkpoint. By default the job's
    /// own collective timeout.
    #[schemars(length(max = 32))]
    pub busy_timeout: Option<String>,
    /// How long pods that have nodes may take to start, and ranks to find each other. By default 30m,
    /// or for ranks the job's own timeout if that is longer.
    #[schemars(length(max = 32))]
    pub start_timeout: Option<String>,
    /// Which NCCL events are recorded: none (off), what is enqueued (light), or also what runs
    /// (full). By default the most that is safe and cheap on the job's NCCL. Applies to new pods.
    #[schemars(extend("enum" = ["off", "light", "full"]))]
    pub level: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Resize {
    /// The job runs on minReplicas pods plus a multiple of this. By default 1.
    #[schemars(range(min = 1, max = MAX_RANKS))]
    pub step: Option<i32>,
    /// How long the job waits for missing pods before it starts without them. By default 2m.
    #[schemars(length(max = 32))]
    pub shrink_after: Option<String>,
    /// How long further pods must be ready before the job is restarted to take them in. By default 1m.
    #[schemars(length(max = 32))]
    pub grow_after: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Standby {
    /// Further packages or modules to import, such as transformers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 256), pattern(r"^\w+(\.\w+)*$")))]
    pub modules: Vec<String>,
}

fn one() -> i32 {
    1
}

impl NcclJob {
    pub fn template_labels(&self) -> impl Iterator<Item = (&String, &String)> {
        self.spec.template.metadata.iter().flat_map(|it| it.labels.iter().flatten())
    }
}

impl NcclJobSpec {
    /// The coordinator's settings. The CRD's rules have checked the values.
    pub fn config(&self) -> Config {
        let Self { watch, recovery, .. } = self;
        let seconds = |count: i64| Duration::from_secs(count.max(0) as u64);
        Config {
            slots: self.slots(),
            ranks_per_slot: self.ranks_per_pod.max(1) as u32,
            spares: self.spares.max(0) as u32,
            size: self.size_range(),
            policy: recovery.policy(),
            timeouts: Timeouts {
                stall: duration(&watch.stall_timeout),
                busy: duration(&watch.busy_timeout),
                start: duration(&watch.start_timeout),
                stop: recovery.stop_timeout(),
            },
            preemption_grace: self.termination_grace(),
            recovery: RecoveryMethod::InPlaceOrReplace,
            suspend: self.suspend,
            active_deadline: self.active_deadline_seconds.map(seconds),
            ..Config::default()
        }
    }

    pub fn size_range(&self) -> Option<SizeRange> {
        let resize = self.resize.clone().unwrap_or_default();
        Some(SizeRange {
            min: (self.min_replicas?.max(1) as u32).min(self.slots()),
            max: self.slots(),
            step: resize.step.unwrap_or(1).max(1) as u32,
            shrink_after: duration(&resize.shrink_after).unwrap_or(SHRINK_AFTER),
            grow_after: duration(&resize.grow_after).unwrap_or(GROW_AFTER),
        })
    }

    pub fn slots(&self) -> u32 {
        self.replicas.max(1) as u32
    }

    /// How many pods it has, spares included.
    pub fn size(&self) -> usize {
        self.slots() as usize + self.spares.max(0) as usize
    }

    pub fn termination_grace(&self) -> Duration {
        let spec = self.template.spec.as_ref();
        let seconds = spec.and_then(|spec| spec.termination_grace_period_seconds);
        let seconds = seconds.unwrap_or(TERMINATION_GRACE_SECONDS).clamp(1, i32::MAX.into());
        Duration::from_secs(seconds as u64)
    }
}
