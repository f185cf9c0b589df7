//! All that files say about one attempt of a job that is over.

use serde::{Deserialize, Serialize};

use crate::{Clue, Rank, RankEvidence, Signature};

/// One attempt, after the fact. Its ranks' `quiet`, `idle` and `silent` mean nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Case {
    /// How many ranks the job has, as far as the files show.
    pub world_size: u32,
    /// Whether the logs give that size. Otherwise the job may have ranks that they do not show.
    pub is_size_known: bool,
    /// Whether the logs show a training step.
    pub has_stepped: bool,
    /// Doubts about whether the logs belong together.
    pub warnings: Vec<String>,
    /// The ranks of which anything is known, sorted.
    pub ranks: Vec<RankEvidence>,
    /// What logs, kernels, pods and RAS say.
    pub clues: Vec<Clue>,
    /// The ranks' last operations, for people; no rule reads them. Sorted by rank.
    pub timelines: Vec<Timeline>,
}

/// One rank's last operations on all of its communicators, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    /// The global rank.
    pub rank: Rank,
    /// At most [`Timeline::LENGTH`], among them its oldest unfinished one.
    pub moments: Vec<Moment>,
}

impl Timeline {
    /// How many operations a timeline keeps.
    pub const LENGTH: usize = 64;
}

/// One operation of one rank. Times are nanoseconds of that rank's own clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Moment {
    /// Its communicator's place in the rank's [`comms`](RankEvidence::comms).
    pub comm: u32,
    /// Its place in its lane, from 0.
    pub seq: u64,
    /// What was asked for.
    pub signature: Signature,
    /// Whether it has finished.
    pub finished: bool,
    /// When it was issued.
    pub issued_at: u64,
    /// When it was seen to start.
    pub started_at: Option<u64>,
    /// When it was seen to finish.
    pub finished_at: Option<u64>,
}
