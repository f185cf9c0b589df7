//! One job's state machine. Pure: reports and the time go in, decisions and directives come out.
//!
//! ```text
//! Suspended ◀─▶ Starting ──all slots empty──▶ Running ──all ranks exit 0──▶ Succeeded
//!     ▲            ▲                             │ incident, suspension, deadline
//!     │            └──restart: next attempt── Stopping ──fail──▶ Failed
//!     └──────────────────────────────────────────┘
//! ```
//!
//! A job whose nodes are to be tested passes through `Checking` on its way from `Stopping` to
//! `Starting`, or before its first attempt.
//!
//! A job that is restarted by its owner leaves `Starting` when ranks appear, and returns to it when
//! none is left. `Succeeded` and `Failed` then last only until more ranks appear.
//!
//! All that must outlive the coordinator is in its [`Record`]. [`Coordinator::decide`] only
//! proposes the next record; the caller stores it and then calls [`Coordinator::commit`]. Directives
//! follow from the committed record alone, so a decision is never carried out before it is stored,
//! and a new coordinator finishes what an old one began.

mod attached;
mod attempt;
mod barrier;
mod checking;
mod choose_members;
mod cluster;
mod config;
mod deadline;
mod deadline_text;
mod hints;
mod last_wait;
mod machine;
mod membership;
mod nodes;
mod orders;
mod pauses;
mod policy;
mod record;
mod requests;
mod rescue;
mod response;
mod retry;
mod running;
mod search;
mod size;
mod slots;
mod slow_node;
mod spares;
mod stats;
mod stopping;
mod stragglers;
mod suspicion;
mod timing;
mod view;
mod workload;

pub use checking::{CHECK_SOURCE, NodeCheckPolicy};
pub use cluster::{
    Evictor, Fate, Lifecycle, Loss, OwnerIntent, OwnerSummary, Placement, PodSummary,
};
pub use config::{Config, RecoveryMethod, Requests};
pub use deadline::Timeouts;
pub use machine::Coordinator;
pub use nodes::{NodeInfo, QuarantineDecision, may_be_the_nodes_fault};
pub use orders::MAX_UPLOADS;
pub use policy::{Backoff, OwnerRestarts, Policy, Rule};
pub use record::{
    Avoided, CheckOutcome, CheckTrigger, Dump, NodeCheck, Phase, Reason, Record, RestartHistory,
    SlowNode, SlowNodeState,
};
pub use size::SizeRange;
pub use slots::Rejected;
pub use spares::FIRST_SPARE;
pub use stats::{AttemptStats, LateRank};
pub use timing::{HOLD_ANSWER, Now, REPORT_TTL};
pub use workload::Workload;
