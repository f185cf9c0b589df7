//! Facts from logs, kernels, pods and RAS that are not one rank's place in its collectives.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::evidence::millis;
use crate::{Cause, Exit, Failure, Op, Rank, Symptom};

/// One such fact. It is already tied to its attempt, and as far as possible to its ranks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Clue {
    /// Where it was found, such as `train.log:212`.
    pub source: String,
    /// The line.
    pub text: String,
    /// What it says.
    pub fact: Fact,
    /// The global ranks that it is about, sorted; empty if they are not known.
    pub ranks: Vec<Rank>,
    /// The ranks at the other end: of a broken path, or ahead in a communicator. Sorted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<Rank>,
    /// The node that it is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The GPU that it is about, by its PCI address or its UUID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<String>,
    /// Milliseconds since the attempt's first dated line, by the clock of whoever wrote it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at: Option<i64>,
    /// For what a running rank's hardware has reported: how long ago that was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub age: Option<Age>,
    /// What to do, if this turns out to be the cause.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advice: Option<String>,
    /// Its place in a log, which orders clues that have no times.
    #[serde(skip)]
    pub line: Option<LogLine>,
    /// For an error in a file whose rank is not known: its kind and its stack.
    #[serde(skip)]
    pub failure: Option<Box<Failure>>,
    /// Whether that error is known to have ended its program.
    #[serde(skip)]
    pub is_uncaught: bool,
}

/// A line of one of an attempt's logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogLine {
    /// Which log. Only lines of the same log can be compared.
    pub log: usize,
    /// From 1.
    pub number: u64,
}

/// How long ago an event happened. Repeats that are at most [`Age::MAX_GAP`] apart are one event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Age {
    /// Time since it first happened.
    #[serde(with = "millis")]
    pub first: Duration,
    /// Time since its latest repeat.
    #[serde(with = "millis")]
    pub latest: Duration,
}

impl Age {
    /// A repeat after a longer pause is a new event.
    pub const MAX_GAP: Duration = Duration::from_secs(5 * 60);
}

impl Clue {
    /// Whether it stands above `other`, if both are in one log.
    pub fn is_above(&self, other: &Self) -> Option<bool> {
        let (own, other) = self.line.zip(other.line).filter(|(a, b)| a.log == b.log)?;
        Some(own.number < other.number)
    }

    /// Keeps the age of a stored clue true as `time` passes.
    pub fn grow_older(&mut self, time: Duration) {
        if let Some(Age { first, latest }) = &mut self.age {
            (*first, *latest) = (first.saturating_add(time), latest.saturating_add(time));
        }
    }
}

/// What a clue says.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Fact {
    /// The ranks' output is among the files, so their silence means something.
    HasOutput,
    /// The ranks were alive until their launcher ended them.
    EndedByLauncher,
    /// Every pod of the job exited with code 0.
    Succeeded,
    /// A launcher or a framework says that the job has done its work.
    Finished,
    /// The last line that shows the job at work.
    Working,
    /// The job is over, and its work is unfinished or was never seen.
    Unfinished,
    /// A line that looks like an error, after which the job was not seen to continue.
    ErrorLine,
    /// A process that is not known has died, and this line does not say of what.
    Ended {
        /// How it ended, if the line says.
        exit: Option<Exit>,
    },
    /// The last output of a job that then ran into its time limit.
    Silent {
        /// How long it wrote nothing.
        millis: i64,
    },
    /// DDP has found that the ranks' models differ.
    Parameters {
        /// How many parameters this rank's has.
        count: u64,
    },
    /// Other ranks say that they wait for these.
    Awaited,
    /// The line on which a rank's failure or exit is known.
    Failed,
    /// An error that names a cause, after which the program was not seen to continue.
    Error {
        /// The cause.
        cause: Cause,
    },
    /// A communication error of a rank that is not known.
    Victim {
        /// Its kind.
        symptom: Symptom,
    },
    /// PyTorch's watchdog gave up on a collective.
    TimedOut(TimedOut),
    /// How far a rank had come when it was told of a timeout.
    Progress {
        /// The process group.
        group: String,
        /// The sequence number of its last enqueued collective.
        enqueued: i64,
        /// That of its last completed one.
        completed: i64,
    },
    /// The driver reported on a GPU.
    Gpu {
        /// The Xid, if it gave one.
        xid: Option<u32>,
        /// What that means.
        class: XidClass,
    },
    /// The driver's kernel module and its libraries do not fit together.
    Driver {
        /// Whether the node's own libraries have another version than its kernel module. Otherwise
        /// the driver may only be too old for the job's image.
        #[serde(default)]
        is_broken: bool,
    },
    /// The host or the container ran out of memory.
    HostMemory,
    /// A network port went down.
    PortDown {
        /// How often.
        times: u32,
    },
    /// The scheduler took a pod or a node away.
    Evicted,
    /// A launcher was told to end, which may be a clean-up after a failure.
    Terminated,
    /// A pod was never scheduled, or its container never started.
    NeverStarted,
    /// The store gave up waiting for its clients.
    Joined {
        /// How many came.
        joined: u32,
        /// How many should have.
        expected: u32,
    },
    /// RAS got no answer from a process.
    Unresponsive {
        /// Whether RAS considers it dead.
        dead: bool,
    },
    /// RAS counts fewer launches of an operation on the ranks than on their peers.
    Behind {
        /// The communicator's hash.
        comm: String,
        /// The operation.
        op: Op,
    },
    /// Something that this version has no name for.
    #[default]
    #[serde(other)]
    Other,
}

/// A collective, as PyTorch's watchdog describes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct TimedOut {
    /// The process group, where the log names it. The default group is `0`.
    pub group: Option<String>,
    /// The rank's number within that group.
    pub member: Option<u32>,
    /// The collective's sequence number.
    pub seq: u64,
    /// PyTorch's name for the operation, such as `ALLREDUCE`.
    pub op: String,
    /// Its input and output elements, from PyTorch 2.1.
    pub elements: Option<(u64, u64)>,
    /// For how many milliseconds it had run; 0 if the log does not say.
    pub waited: i64,
}

/// What an Xid means for a job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum XidClass {
    /// The GPU needs a reset or a repair.
    NodeFault,
    /// An NVLink failed.
    Nvlink,
    /// The program did something illegal.
    Application,
    /// The process is lost, but the GPU is fit for the next one.
    Restart,
    /// It only follows another error.
    Follows,
    /// Nothing.
    #[default]
    #[serde(other)]
    Harmless,
}
