//! The answer: who, why, and what to do.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Op, Rank, Rescue};

/// Why a job stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    /// An exception or a signal ended a rank.
    Crashed,
    /// A pod was evicted or deleted, or the launcher was told to end.
    Preempted,
    /// An illegal access or an assert on a GPU.
    CudaError,
    /// A rank was about to send NaN.
    Nan,
    /// A GPU or the host ran out of memory.
    OutOfMemory,
    /// A fatal Xid, an uncorrectable ECC error, or a broken driver.
    GpuFault,
    /// The job is misconfigured.
    Config,
    /// A network path failed or stalls.
    Link,
    /// A rank enqueued a collective that its GPU never started.
    GpuStuck,
    /// Groups wait for each other in a cycle.
    Deadlock,
    /// The job never formed.
    Rendezvous,
    /// A rank is late again and again, though the job goes on.
    Straggler,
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
    /// What this cause calls for, before budgets and history. Evidence can refine it: host memory
    /// calls for a restart, and a bad port for a quarantine.
    pub fn action(self) -> Action {
        match self {
            Self::None | Self::Straggler => Action::None,
            Self::Mismatch | Self::Config | Self::Deadlock | Self::OutOfMemory => Action::Fail,
            Self::GpuFault => Action::Quarantine,
            _ => Action::Restart,
        }
    }
}

/// What to do about a verdict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    /// Stop every rank and start them again.
    Restart,
    /// Keep jobs off the culprit's node, and restart elsewhere.
    Quarantine,
    /// End the job.
    Fail,
    /// Leave the job as it is, for a debugger.
    Hold,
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
    /// The culprit's GPU, by its PCI address or its UUID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<String>,
}

/// Some ranks wait for some others in one place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wait {
    /// The communicator's name.
    pub group: String,
    /// The operation, or [`Op::Other`] if it is not known.
    pub op: Op,
    /// A collective's place in its lane, from 0, if it is known.
    pub seq: Option<u64>,
    /// Sorted.
    pub waiters: Vec<Rank>,
    /// Sorted; empty if every rank that reported has joined.
    pub awaited: Vec<Rank>,
}

impl Wait {
    /// Such as `all-reduce #7` or `a receive`.
    pub fn describe(&self) -> String {
        match self.seq {
            Some(seq) => format!("{} #{}", self.op, seq.saturating_add(1)),
            None if self.op == Op::Other => "a collective".into(),
            None => format!("a {}", self.op),
        }
    }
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

    /// Adds advice on what to do.
    pub fn advise(&mut self, advice: impl Into<String>) {
        self.cite(ADVICE, advice);
    }

    /// Makes this its only advice.
    pub fn replace_advice(&mut self, advice: impl Into<String>) {
        self.evidence.retain(|citation| !citation.is_advice());
        self.advise(advice);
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

/// Advice is stored among the evidence, under this source.
const ADVICE: &str = "advice";

impl Citation {
    /// Whether it says what to do, and not what happened.
    pub fn is_advice(&self) -> bool {
        self.source == ADVICE
    }
}

/// A verdict that was acted on, or would have been.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Incident {
    /// The verdict, with the action that was taken.
    #[serde(flatten)]
    pub verdict: Verdict,
    /// Its place among the job's incidents, from 1.
    pub number: u32,
    /// Whether the action was only reported, because the job is only observed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub observed: bool,
    /// The attempt in which it happened.
    pub attempt: u32,
    /// The code with which the culprit ended, if it died. A signal counts as 128 plus its number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// Why this action was chosen.
    pub decision: String,
    /// When it was first named, in Unix seconds.
    pub detected_at: f64,
    /// When the action was decided, in Unix seconds.
    pub acted_at: f64,
    /// Where the next attempt has resumed, if the script is protected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rescue: Option<Rescue>,
}

impl Incident {
    /// One that is acted on as soon as it is found, at `unix` seconds. It has yet to be numbered.
    pub fn immediate(
        verdict: Verdict,
        decision: impl Into<String>,
        attempt: u32,
        unix: f64,
    ) -> Self {
        let (decision, detected_at, acted_at) = (decision.into(), unix, unix);
        Self { verdict, attempt, decision, detected_at, acted_at, ..Self::default() }
    }

    /// Whether the ranks are stopped for it.
    pub fn stops_ranks(&self) -> bool {
        !self.observed && self.verdict.action != Action::Hold
    }
}
