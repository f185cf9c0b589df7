//! What the user asked for.

use std::time::Duration;

use crate::deadline::Timeouts;
use crate::policy::Policy;
use crate::size::SizeRange;
use crate::workload::Workload;

/// A job's settings.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    /// The pods or machines that run a launcher; 0 if the job is restarted by its owner.
    pub slots: u32,
    /// How many ranks each launcher starts. Those may start others, which then take their place.
    pub ranks_per_slot: u32,
    /// How many pods without a slot are to stand by.
    pub spares: u32,
    /// How many GPUs each slot holds; 0 if that is not known.
    pub gpus_per_slot: u32,
    /// How many of the slots an attempt may have; `None` for all.
    pub size: Option<SizeRange>,
    /// How the job is restarted.
    pub recovery: RecoveryMethod,
    /// What is done about a fault.
    pub policy: Policy,
    /// When a stall is acted on.
    pub timeouts: Timeouts,
    /// How long ranks get between SIGTERM and SIGKILL, to write a checkpoint.
    pub preemption_grace: Duration,
    /// Whether the job is to give its slots up for now.
    pub suspend: bool,
    /// How long the job may be active, without a suspension between.
    pub active_deadline: Option<Duration>,
    /// One-time requests from a user.
    pub requests: Requests,
}

/// Who starts a job's ranks again, and where. [`Policy::observe`] turns any of these off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RecoveryMethod {
    /// Our launchers do, on the same machines. A lost machine fails the job.
    #[default]
    InPlace,
    /// Our launchers do, on those of a pool of machines that are still there and good.
    InPlaceOrLeaveOut,
    /// Our launchers do, and a pod that is lost or on a bad node is replaced first.
    InPlaceOrReplace,
    /// We terminate the pods, and their owner recreates them. Their own command starts the ranks.
    ByOwner(Workload),
}

/// The ids of a user's latest requests.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Requests {
    /// To restart all ranks.
    pub restart: Option<String>,
    /// Whether to check the nodes in that restart.
    pub check_nodes: bool,
    /// To save the evidence as it is.
    pub dump: Option<String>,
}

impl RecoveryMethod {
    pub(crate) fn is_by_owner(self) -> bool {
        matches!(self, Self::ByOwner(_))
    }

    pub(crate) fn replaces_lost_slots(self) -> bool {
        self != Self::InPlace
    }
}
