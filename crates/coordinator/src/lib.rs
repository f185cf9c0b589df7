//! One job's state machine. Pure: reports and the time go in, decisions and directives come out.
//!
//! ```text
//! Suspended ◀─▶ Starting ──all slots empty──▶ Running ──all ranks exit 0──▶ Succeeded
//!     ▲            ▲                             │ incident, suspension, deadline
//!     │            └──restart: next attempt── Stopping ──fail──▶ Failed
//!     └──────────────────────────────────────────┘
//! ```
//!
//! All that must outlive the coordinator is in its [`Record`]. [`Coordinator::decide`] only
//! proposes the next record; the shell stores it and then calls [`Coordinator::commit`]. Directives
//! follow from the committed record alone, so a decision is never carried out before it is stored,
//! and a new coordinator finishes what an old one began.

mod attached;
mod attempt;
mod deadline;
mod deadline_text;
mod hints;
mod last_wait;
mod machine;
mod nodes;
mod orders;
mod pauses;
mod policy;
mod record;
mod requests;
mod response;
mod retry;
mod slots;
mod stragglers;
mod suspicion;
mod vitals;

use std::time::Duration;

pub use attached::{Census, Workload};
pub use deadline::Timeouts;
pub use machine::{Coordinator, Placement};
pub use nodes::{Avoided, Ruling, Site, may_be_the_nodes_fault};
pub use orders::MAX_UPLOADS;
pub use policy::{Backoff, Policy, Rule};
pub use record::{History, Phase, Reason, Record};
pub use requests::{Dump, Requests};
pub use slots::{Fate, Loss, Rejected};
pub use vitals::*;

/// What the user asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    /// Pods, or machines.
    pub slots: u32,
    /// Ranks in each.
    pub ranks_per_slot: u32,
    /// What is done about a fault.
    pub policy: Policy,
    /// When a stall is acted on.
    pub timeouts: Timeouts,
    /// How long ranks get between SIGTERM and SIGKILL, to write a checkpoint.
    pub preemption_grace: Duration,
    /// Whether a lost slot can be replaced. Outside Kubernetes it cannot.
    pub replaces_slots: bool,
    /// Whether the job is to give its slots up for now.
    pub suspend: bool,
    /// How long the job may be active, without a suspension between.
    pub active_deadline: Option<Duration>,
    /// What a user has asked for, once.
    pub requests: Requests,
    /// If the job's ranks are started by its own command, and its pods by their owner: what it does.
    pub attached: Option<Workload>,
}

impl Config {
    /// How many ranks the job has.
    pub fn world_size(&self) -> u32 {
        self.slots * self.ranks_per_slot
    }
}

/// The time, read by the shell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Now {
    /// On a clock that never jumps. Every deadline uses this one.
    pub monotonic: Duration,
    /// Unix seconds, for the record.
    pub unix: f64,
}

impl Now {
    /// The time since a moment in the record; zero if another clock put that ahead of ours.
    fn since(self, unix: f64) -> Duration {
        Duration::try_from_secs_f64(self.unix - unix).unwrap_or_default()
    }
}
