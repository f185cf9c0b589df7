//! What a job's log says, before it is known whose lines are whose.

use std::sync::Arc;

use rankwarden_protocol::{Exit, Frame, TimedOut};

use super::clock::Stamp;
use super::line::Who;
use super::rules::{Meaning, Rule};

/// The lines of one attempt, from one pod or host, in one file.
#[derive(Debug, Default)]
pub struct Segment {
    pub file: String,
    /// The pod or host that a collector names.
    pub origin: Option<String>,
    /// How many attempts follow it in the same file.
    pub followers: usize,
    pub first: Option<Stamp>,
    pub last: Option<Stamp>,
    pub events: Vec<Event>,
}

#[derive(Debug)]
pub struct Event {
    pub line: u64,
    pub text: String,
    pub at: Option<Stamp>,
    pub who: Who,
    pub what: What,
}

#[derive(Debug)]
pub enum What {
    /// A rank wrote something.
    Spoke,
    /// A rank, or its launcher, says how large the job is.
    Hello {
        world: u32,
    },
    /// NCCL built a communicator. `who.member` is the process's rank in it.
    Comm {
        size: u32,
        bus: Option<String>,
    },
    /// The address of `who.host`.
    Address(String),
    /// A launcher's command line.
    Launch {
        nodes: Option<u32>,
        per_node: u32,
        node: Option<u32>,
    },
    /// A launcher starts its ranks again.
    Restart,
    /// A launcher ends the process `who.pid`.
    Dismissal,
    /// A launcher reports that a rank failed.
    Exit(Exit),
    /// Slurm reports how tasks ended.
    Tasks {
        tasks: Vec<u32>,
        exit: Exit,
        out_of_memory: bool,
    },
    /// Slurm begins to end all tasks.
    Teardown,
    /// A collective had run for `waited` milliseconds.
    TimedOut {
        work: TimedOut,
        waited: i64,
    },
    /// A group's counters, and the collective that failed in it.
    Progress {
        group: String,
        failed: Option<u64>,
        enqueued: i64,
        completed: i64,
    },
    Error(Error),
}

#[derive(Debug)]
pub struct Error {
    pub rule: Option<Arc<Rule>>,
    pub weight: Weight,
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// Whether training was seen to go on afterwards.
    pub outlived: bool,
    /// Whether a launcher raised it, and no rank.
    pub by_launcher: bool,
    /// Whether it was raised while the one before it was being handled.
    pub chained: bool,
}

/// How sure it is that an error ended its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    /// A line that only mentions it.
    Mention,
    /// A warning of NCCL's or of a kernel's.
    Warning,
    /// An exception, which may have been caught.
    Raised,
    /// An uncaught exception or an abort.
    Fatal,
}

impl Error {
    pub fn new(rule: Option<Arc<Rule>>, weight: Weight) -> Self {
        Self {
            rule,
            weight,
            frames: Vec::new(),
            outlived: false,
            by_launcher: false,
            chained: false,
        }
    }

    pub fn means(&self) -> Meaning {
        self.rule.as_ref().map_or(Meaning::Crashed, |rule| rule.means)
    }
}

impl Event {
    pub fn error(&self) -> Option<&Error> {
        match &self.what {
            What::Error(error) => Some(error),
            _ => None,
        }
    }

    /// Whether a launcher or a scheduler reports the end of ranks.
    pub fn is_ending(&self) -> bool {
        matches!(self.what, What::Exit(_) | What::Tasks { .. })
            || self
                .error()
                .is_some_and(|it| matches!(it.means(), Meaning::Evicted | Meaning::Terminated))
    }

    pub fn is_fatal(&self) -> bool {
        self.is_ending() || self.error().is_some_and(|error| error.weight == Weight::Fatal)
    }

    /// The number under which a rank or a launcher starts, and which of the two it is.
    pub fn starter(&self) -> Option<(u32, bool)> {
        match self.what {
            What::Hello { .. } => Some((self.who.rank?, false)),
            What::Comm { .. } => Some((self.who.member?, false)),
            What::Launch { node, .. } => Some((node?, true)),
            _ => None,
        }
    }

    pub fn is_start(&self) -> bool {
        matches!(
            self.what,
            What::Hello { .. } | What::Comm { .. } | What::Launch { .. } | What::Restart
        )
    }
}
