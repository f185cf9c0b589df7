//! What the caller knows about the slots, besides their reports.

use std::collections::BTreeMap;

use rankwarden_protocol::{Cause, RankEvidence, Slot};

/// As last set by the caller.
#[derive(Debug, Default)]
pub struct ClusterState {
    pub all_lost: BTreeMap<Slot, Loss>,
    /// Those of them that the attempt needs.
    pub lost: BTreeMap<Slot, Loss>,
    pub placement: Placement,
    /// These two are set only for a job that is restarted by its owner.
    pub pods: BTreeMap<Slot, PodSummary>,
    pub owner: OwnerSummary,
}

/// Why a slot can no longer take part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    /// `Preempted`; or, if its launcher or container died, `Crashed` or `OutOfMemory`.
    pub cause: Cause,
    /// Such as "pod a-1 was deleted".
    pub detail: String,
    /// Its node.
    pub node: Option<String>,
    /// What has become of its processes.
    pub fate: Fate,
    /// The exit code of a launcher or container that died.
    pub exit_code: Option<i32>,
    /// Who has evicted its pod, if anyone has. Its ranks are then no culprits.
    pub evicted_by: Option<Evictor>,
}

/// Who has evicted a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evictor {
    /// Kueue, which evicts the whole job and may not admit it again.
    Kueue,
    /// The scheduler, a drain, a taint or the kubelet. The pod can be replaced.
    Kubernetes,
}

/// What has become of a lost slot's processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// They have ended.
    Gone,
    /// They are being terminated.
    Leaving,
    /// Their node is silent. They may be dead, or still training.
    Unreachable {
        /// Whether the cluster has given the node up.
        evicted: bool,
    },
}

impl Loss {
    pub(crate) fn is_certain(&self) -> bool {
        !matches!(self.fate, Fate::Unreachable { .. })
    }
}

/// How far the cluster has come in finding nodes for the slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Placement {
    /// The job waits in a queue, which does not count as being active.
    Queued,
    /// A slot has no node. That may take any time.
    Pending,
    /// Every slot has one.
    #[default]
    Placed,
}

/// One pod of a job that is restarted by its owner.
#[derive(Clone, Debug)]
pub struct PodSummary {
    /// See [`Lifecycle`].
    pub lifecycle: Lifecycle,
    /// Whether a report from it is to be expected.
    pub has_running_agent: bool,
    /// Whether the restart that is under way waits for it to end.
    pub blocks_restart: bool,
    /// It counts only if it costs the attempt a rank.
    pub loss: Option<Loss>,
    /// What its container's exit says about each rank that has vanished with it.
    pub vanished_evidence: Option<Box<RankEvidence>>,
}

/// How far a pod is on its way out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifecycle {
    /// Nobody has asked it to end.
    Live,
    /// It is being deleted or terminated.
    Terminating,
    /// It is deleted, and its node is down.
    Abandoned,
    /// It has succeeded or failed, or is gone.
    Ended,
}

/// The owner of such a job's pods.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OwnerSummary {
    /// Whether the job has succeeded or failed for good.
    pub success: Option<bool>,
    /// See [`OwnerIntent`].
    pub intent: OwnerIntent,
}

/// Whether an owner wants its pods to run, which decides whether a deleted pod is a fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OwnerIntent {
    /// It does.
    #[default]
    Run,
    /// It is removing them on purpose.
    RemovePods,
    /// It has not been read since a pod was deleted.
    Unknown,
}
