//! The types that rankwarden's parts share.
//!
//! A sidecar sends [`Report`]s that hold [`RankEvidence`]. Diagnosis turns evidence into a
//! [`Verdict`], and the coordinator answers each report with a [`Directive`].
//!
//! Running pods keep old binaries, so every message carries a version, ignores fields that it does
//! not know, and gives a default to fields that may be missing.

mod case;
mod clue;
mod collective;
mod evidence;
mod fault;
mod message;
mod position;
mod source;
mod text;
mod trace;
mod verdict;

pub mod env;

pub use case::{Case, Moment, Timeline};
pub use clue::*;
pub use collective::{Collective, DataType, Op, Signature};
pub use evidence::{
    CallSite, Exit, Failure, FailureOrigin, Frame, GpuState, Leaving, Process, RankEvidence,
    Symptom, ThreadStack, TrainerPhase,
};
pub use fault::{Fault, FaultKind, Injector, parse_faults};
pub use message::{
    BundleId, BundleKind, Directive, DiscoveredRanks, Launcher, Order, PROTOCOL_VERSION, Plan,
    Report, Save, StopKind, Version, Wants,
};
pub use position::{
    CommState, Digest, GroupTimeout, Lane, PeerCounts, Position, Unfinished, Waited,
};
pub use source::{Capabilities, Source};
pub use text::{
    format_duration, name_ranks, parse_duration, parse_rank_ranges, rank_ranges, sorted_ranks,
    truncate,
};
pub use trace::{Route, Stage, Trace, TracedOperation, Traffic, Transfer, split_tag, tag_name};
pub use verdict::{Action, Cause, Citation, Incident, Verdict, Wait};

/// A process's global rank in its job.
pub type Rank = u32;

/// The index of a pod or machine in its job.
pub type Slot = u32;

/// The most ranks that a job can have.
pub const MAX_RANKS: u32 = 1 << 20;

/// The most ranks that one launcher runs.
pub const MAX_RANKS_PER_SLOT: u32 = 128;
