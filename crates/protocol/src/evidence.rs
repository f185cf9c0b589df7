//! What is known about one rank. Evidence states facts and blames nobody.
//!
//! Times are durations up to the moment of the report, measured on the rank's own node, so no
//! clock is ever compared with another. A missing value means unknown.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Cause, Clue, Collective, Op, Rank, Signature, Transfer};

/// One rank at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RankEvidence {
    /// Its global rank.
    pub rank: Rank,
    /// The node that it runs on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The state of its process.
    pub process: Process,
    /// The error that it is dying of, or died of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
    /// Time since it last issued or finished any operation.
    #[serde(with = "millis")]
    pub quiet: Duration,
    /// Time since its process tree last worked: CPU, files or sockets.
    #[serde(with = "millis")]
    pub idle: Duration,
    /// Time since it last left a trace of progress: files, sockets or output, but not CPU alone.
    #[serde(with = "millis")]
    pub silent: Duration,
    /// Time since it last used a CPU or a GPU, did I/O or printed.
    #[serde(with = "millis")]
    pub inactive: Duration,
    /// How many operations it has issued in this attempt.
    pub operations: u64,
    /// Whether it is known to be in no collective, even where its positions are unknown.
    pub outside_collectives: bool,
    /// Whether it is in a debugger, or traced.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_debugger: bool,
    /// Whether it has written files since it joined the job. One may be a checkpoint.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub wrote_files: bool,
    /// The longest timeout of its process groups, in milliseconds. Given while it stands still.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub longest_timeout: Option<u64>,
    /// How far it has come in shutting down, if it has begun to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leaving: Option<Leaving>,
    /// Its communicators.
    pub comms: Vec<CommState>,
    /// Its main Python thread, innermost frame first. `None` until asked for; empty if unreadable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stack: Option<Vec<Frame>>,
    /// All its Python threads, if it was ended while it was shutting down.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub threads: Vec<ThreadStack>,
    /// Where it issued its latest operation, innermost frame first, where that is recorded.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub last_call: Vec<Frame>,
    /// What its sidecar has scraped from its output, its GPU and its node.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub clues: Vec<Clue>,
    /// The step that its trainer says it has finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<u64>,
    /// The phase that its trainer says it is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<TrainerPhase>,
}

/// One thread of a process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ThreadStack {
    /// What the program calls it.
    pub name: String,
    /// Innermost first.
    pub frames: Vec<Frame>,
}

/// A stretch of work, such as a checkpoint, for which a trainer asks for its own timeout.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TrainerPhase {
    /// What the trainer calls it.
    pub name: String,
    /// How many milliseconds a stall in it may last. `None` for as long as a busy rank's.
    pub timeout: Option<u64>,
}

/// A stage of a rank's shutdown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Leaving {
    /// It is inside the call that destroys all its process groups, and more code follows that call.
    Destroying,
    /// Its script has ended without an error, and exit handlers or other threads are left.
    Exiting,
    /// Only teardown is left: it destroys its process groups as the script's last step, or the
    /// interpreter has run all exit handlers.
    Teardown,
    /// A stage that this version has no name for.
    #[serde(other)]
    Other,
}

/// The state of a rank's process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "kebab-case")]
pub enum Process {
    /// Alive.
    Running,
    /// Stopped by a signal or a debugger.
    Stopped {
        /// For how long.
        #[serde(with = "millis")]
        since: Duration,
    },
    /// Ended.
    Exited {
        /// How.
        exit: Exit,
        /// How long ago.
        #[serde(with = "millis")]
        since: Duration,
    },
    /// Not known.
    #[default]
    #[serde(other)]
    Unknown,
}

impl Process {
    /// How it ended, if it has.
    pub fn exit(self) -> Option<Exit> {
        match self {
            Self::Exited { exit, .. } => Some(exit),
            _ => None,
        }
    }
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Exit {
    /// It exited with this code.
    Code(i32),
    /// This Linux signal killed it.
    Signal(i32),
}

impl Exit {
    /// Exit code 0.
    pub const SUCCESS: Self = Self::Code(0);

    /// The signal that ended it, also where a wrapping shell turned that into a code.
    pub fn signal(self) -> Option<i32> {
        match self {
            Self::Signal(signal) => Some(signal),
            Self::Code(code @ 129..=159) => Some(code - 128),
            Self::Code(_) => None,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: [&str; 15] = [
            "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV",
            "USR2", "PIPE", "ALRM", "TERM",
        ];
        match *self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(n @ 1..=15) => write!(f, "was killed by SIG{}", NAMES[n as usize - 1]),
            Self::Signal(n) => write!(f, "was killed by signal {n}"),
        }
    }
}

/// A rank's last error.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Failure {
    /// The error's text, on one line.
    pub message: String,
    /// Set if the error is about communication, and so may be another rank's doing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub symptom: Option<Symptom>,
    /// Set if the error says more than that the rank crashed. `Unknown` means that the exit is not
    /// the rank's, but that of a launcher which started it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// Whether it is an error of I/O or the network, which may pass.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_io: bool,
    /// Where it was raised, innermost frame first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub frames: Vec<Frame>,
}

/// A kind of communication error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Symptom {
    /// It waited longer than its framework allows.
    Timeout,
    /// It received something other than what it asked for.
    Disagreement,
    /// A connection to a peer broke.
    #[serde(other)]
    LostPeer,
}

/// One line of a stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frame {
    /// The source file.
    pub file: String,
    /// The line in it.
    pub line: u32,
    /// The function.
    pub function: String,
    /// The text of the line, where it was read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
}

impl Frame {
    /// Whether it is in Python itself or in an installed package.
    pub fn is_library(&self) -> bool {
        let parts = ["-packages/", "/lib/python", "/lib64/python"];
        self.file.starts_with('<') || parts.iter().any(|part| self.file.contains(part))
    }

    /// Whether its line waits for a GPU, as far as the text shows.
    pub fn waits_for_gpu(&self) -> bool {
        const WAITS: [&str; 6] =
            ["synchronize(", ".item(", ".cpu(", ".tolist(", ".numpy(", "block_until_ready"];
        self.file.contains("torch/cuda/")
            || self.code.as_ref().is_some_and(|code| WAITS.iter().any(|call| code.contains(call)))
    }

    /// The innermost frame of the user's own code, or else the innermost of all.
    pub fn place(frames: &[Self]) -> Option<&Self> {
        frames.iter().find(|frame| !frame.is_library()).or(frames.first())
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{} in {}", self.file, self.line, self.function)
    }
}

/// One rank's side of one communicator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CommState {
    /// The same on all of its ranks, and on no other communicator of the attempt.
    pub id: String,
    /// What the program calls it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// How many ranks it has.
    pub size: u32,
    /// This rank's number within it.
    pub local_rank: u32,
    /// Whether this rank has destroyed or aborted it.
    pub closed: bool,
    /// How far this rank has come. `None` if only its membership is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<Position>,
    /// The timeout that the program has given it. Given while the rank stands still.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<GroupTimeout>,
}

/// How long a framework lets a rank wait in a collective.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct GroupTimeout {
    /// Its length. [`Duration::MAX`] if the program has switched it off.
    #[serde(with = "millis")]
    pub length: Duration,
    /// Whether it ends in an error that the program may catch and survive, as on Gloo.
    pub is_catchable: bool,
}

/// How far one rank has come on one communicator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Position {
    /// Its sequences of collectives. It has issued nothing in a lane that is not listed.
    pub lanes: Vec<Lane>,
    /// Whether it is in a collective.
    pub unfinished: Unfinished,
    /// When it issued that oldest collective, as any number that grows with all of this rank's
    /// operations. It orders one rank's communicators, and means nothing across ranks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<u64>,
    /// Whether that collective has begun to run on its GPU, where starts are recorded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started: Option<bool>,
    /// Its last finished collective and that one's `order`, if the end may have been reported early
    /// and nothing has started on this communicator since.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doubtful: Option<(Collective, u64)>,
    /// Its network transfers that have not moved for a second or more.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub transfers: Vec<Transfer>,
    /// How long it spent in its latest finished collectives, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waited: Vec<Waited>,
    /// Its sends and receives, by peer. `None` where they are not recorded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peers: Option<Vec<PeerCounts>>,
    /// Its recent collectives, oldest first; given when asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<Vec<Collective>>,
}

impl Position {
    /// How many collectives it has issued in the lane of `op`.
    pub fn issued(&self, op: Option<Op>) -> u64 {
        self.lanes.iter().find(|lane| lane.op == op).map_or(0, |lane| lane.issued)
    }

    /// Its oldest unfinished collective, if it is known to have one.
    pub fn oldest(&self) -> Option<Collective> {
        match self.unfinished {
            Unfinished::Oldest(collective) => Some(collective),
            Unfinished::Nothing | Unfinished::Unseen => None,
        }
    }

    /// Its traffic with the communicator's rank `peer`, if such traffic is recorded.
    pub fn with_peer(&self, peer: u32) -> Option<PeerCounts> {
        let found = self.peers.as_ref()?.iter().find(|counts| counts.peer == peer);
        Some(found.copied().unwrap_or(PeerCounts { peer, ..PeerCounts::default() }))
    }
}

/// One rank's time in one collective. All ranks leave it together, so the one that came last has
/// spent the least, and no two clocks need be compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waited {
    /// The operation.
    pub op: Op,
    /// Its place in its lane, from 0.
    pub seq: u64,
    /// How many of the lane's next collectives are counted in with it.
    #[serde(default)]
    pub more: u32,
    /// Microseconds from its start, or else from its issue, to its end.
    pub micros: u64,
    /// Microseconds of the rank's own clock at its end, from any origin.
    pub at: u64,
}

/// Whether a rank has a collective in flight on a communicator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "kebab-case")]
pub enum Unfinished {
    /// All that it issued has finished.
    Nothing,
    /// This is the oldest that has not.
    Oldest(Collective),
    /// Its source does not see collectives finish.
    #[default]
    #[serde(other)]
    Unseen,
}

/// Collectives that share one sequence of numbers. NCCL numbers each operation by itself;
/// PyTorch's flight recorder has one sequence for a whole group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lane {
    /// The operation, or `None` for a sequence that all operations share.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub op: Option<Op>,
    /// How many the rank has issued.
    pub issued: u64,
    /// How many of them it is known to have finished, beyond what [`Position::unfinished`] shows.
    pub finished: u64,
    /// The latest of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last: Option<Signature>,
    /// Digests of their signatures. A lane that lost an event has none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub digests: Vec<Digest>,
}

/// The wrapping sum of [`Signature::hash_at`] over a lane's first `upto` collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    /// How many collectives it covers.
    pub upto: u64,
    /// The sum.
    pub sum: u64,
}

/// Point-to-point operations between a rank and one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerCounts {
    /// The peer's rank within the communicator.
    pub peer: u32,
    /// Sends issued.
    pub sends: u64,
    /// Receives issued.
    pub receives: u64,
    /// Whether a send is known to be unfinished. A small send finishes before it is received.
    pub sending: bool,
    /// How many sends have finished, where that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent: Option<u64>,
    /// How many of the sends and of the receives were issued after this rank's earliest unfinished
    /// collective, on any communicator. Zero where that is not known.
    pub queued: [u64; 2],
}

impl PeerCounts {
    /// Sends that no collective is known to hold back.
    pub fn due_sends(self) -> u64 {
        self.sends.saturating_sub(self.queued[0])
    }

    /// Receives that no collective is known to hold back.
    pub fn due_receives(self) -> u64 {
        self.receives.saturating_sub(self.queued[1])
    }

    /// Sends that are not known to be unfinished.
    pub fn finished_sends(self) -> u64 {
        self.sent.unwrap_or(self.sends.saturating_sub(self.sending.into()))
    }
}

/// Durations travel as whole milliseconds.
pub(crate) mod millis {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(value: &Duration, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_u64(u64::try_from(value.as_millis()).unwrap_or(u64::MAX))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        let millis = u64::deserialize(from)?;
        Ok(if millis == u64::MAX { Duration::MAX } else { Duration::from_millis(millis) })
    }
}
