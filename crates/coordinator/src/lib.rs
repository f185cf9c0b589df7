//! One job's state machine. Pure: reports and the time go in, decisions and directives come out.
//!
//! ```text
//! Starting ──all slots empty──▶ Running ──all ranks exit 0──▶ Succeeded
//!    ▲                             │ incident
//!    └──restart: next attempt── Stopping ──fail──▶ Failed
//! ```
//!
//! All that must outlive the coordinator is in its [`Record`]. [`Coordinator::decide`] only
//! proposes the next record; the shell stores it and then calls [`Coordinator::commit`]. Directives
//! follow from the committed record alone, so a decision is never carried out before it is stored,
//! and a new coordinator finishes what an old one began.

mod deadline;
mod machine;
mod policy;
mod record;
mod slots;
mod stragglers;
mod suspicion;

use std::time::Duration;

pub use deadline::Timeouts;
pub use machine::Coordinator;
pub use record::{Phase, Record};
pub use slots::Loss;

/// What the user asked for.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// Pods, or 1 on a single machine.
    pub slots: u32,
    /// Ranks in each.
    pub ranks_per_slot: u32,
    /// Restarts allowed without sustained progress between them.
    pub max_restarts: u32,
    /// When a stall is acted on.
    pub timeouts: Timeouts,
    /// How long ranks get to write a checkpoint when the job is preempted.
    pub preemption_grace: Duration,
    /// Whether a lost slot can be replaced. On a single machine it cannot.
    pub replaces_slots: bool,
}

/// The time, read by the shell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Now {
    /// On a clock that never jumps. Every deadline uses this one.
    pub monotonic: Duration,
    /// Unix seconds, for the record.
    pub unix: f64,
}
