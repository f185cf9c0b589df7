//! The answer: who, why, and what to do.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Rank;

/// Why a job stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    /// An exception or a signal ended a rank.
    Crashed,
    /// A pod was evicted or deleted, or the launcher was told to end.
    Preempted,
    /// A rank was about to send NaN.
    Nan,
    /// Ranks disagree on a collective.
    Mismatch,
    /// A rank never joined a collective that others wait in.
    Absent,
    /// A rank's process is stopped.
    Frozen,
    /// Healthy.
    #[default]
    None,
    /// Stalled or dead, with no one to blame.
    #[serde(other)]
    Unknown,
}

impl Cause {
    /// What this cause calls for, before budgets and history.
    pub fn action(self) -> Action {
        match self {
            Self::None => Action::None,
            Self::Mismatch => Action::Fail,
            Self::Crashed
            | Self::Nan
            | Self::Preempted
            | Self::Absent
            | Self::Frozen
            | Self::Unknown => Action::Restart,
        }
    }
}

/// What to do about a verdict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    /// Stop every rank and start them again.
    Restart,
    /// End the job.
    Fail,
    /// Nothing.
    #[default]
    #[serde(other)]
    None,
}

// A unit variant serialises into a formatter as its JSON name.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A diagnosis.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Verdict {
    /// What happened.
    pub cause: Cause,
    /// The global ranks at fault, sorted.
    pub culprit_ranks: Vec<Rank>,
    /// Where evidence only narrows it down: the ranks that may be at fault, sorted.
    pub suspect_ranks: Vec<Rank>,
    /// What to do.
    pub action: Action,
    /// One sentence.
    pub summary: String,
    /// The facts behind it.
    pub evidence: Vec<Citation>,
    /// The culprits' node, if they share one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The communicator in which it showed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
}

impl Verdict {
    /// A verdict that names nobody yet, with the action that `cause` calls for.
    pub fn new(cause: Cause, summary: impl Into<String>) -> Self {
        Self { cause, action: cause.action(), summary: summary.into(), ..Self::default() }
    }

    /// Adds a fact to the evidence.
    pub fn cite(&mut self, source: impl Into<String>, detail: impl Into<String>) {
        self.evidence.push(Citation { source: source.into(), detail: detail.into() });
    }
}

/// One fact, and where it comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Citation {
    /// Such as "stack of rank 2".
    pub source: String,
    /// The fact; a stack has one line for each frame.
    pub detail: String,
}

/// A verdict that was acted on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Incident {
    /// The verdict, with the action that was taken.
    #[serde(flatten)]
    pub verdict: Verdict,
    /// The attempt that it ended.
    pub attempt: u32,
    /// Why this action was chosen.
    pub decision: String,
    /// When it was first named, in Unix seconds.
    pub detected_at: f64,
    /// When the action was decided, in Unix seconds.
    pub acted_at: f64,
}
