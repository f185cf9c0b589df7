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
mod pair_test;
mod position;
mod rescue;
mod source;
mod text;
mod trace;
mod verdict;

pub mod env;
pub mod nccl_plugins;

pub use case::*;
pub use clue::*;
pub use collective::*;
pub use evidence::*;
pub use fault::*;
pub use message::*;
pub use pair_test::*;
pub use position::*;
pub use rescue::*;
pub use source::*;
pub use text::*;
pub use trace::*;
pub use verdict::*;

/// A process's global rank in its job.
pub type Rank = u32;

/// The index of a pod or machine in its job.
pub type Slot = u32;

/// The most ranks that a job can have.
pub const MAX_RANKS: u32 = 1 << 20;

/// The most ranks that one launcher runs.
pub const MAX_RANKS_PER_SLOT: u32 = 128;
