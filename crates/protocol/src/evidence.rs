//! What is known about one rank. Evidence states facts and blames nobody.
//!
//! Times are durations up to the moment of the report, measured on the rank's own node, so no
//! clock is ever compared with another. A missing value means unknown.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Cause, Clue, CommState, Rank, Signature};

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
    /// Whether its main thread waits for its GPU, where that is measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<GpuState>,
    /// Whether PyTorch has seen all the rank's NCCL operations finish. Given while its GPU is
    /// [`GpuState::Blocked`], for sources that see no ends or see them too early.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nccl_is_finished: Option<bool>,
    /// Whether it is in a debugger, or traced.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_debugger: bool,
    /// Whether it has written files since it joined the job. One may be a checkpoint.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub wrote_files: bool,
    /// The longest timeout of its process groups, in milliseconds. Given only during a stall.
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
    /// If its main thread waits for a data loader: the workers that are busy with a batch.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub workers: Vec<ThreadStack>,
    /// The lines of code that have issued its recent collectives; given with its histories.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub call_sites: Vec<CallSite>,
    /// Whether it can report those lines, and has not yet.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_untold_call_sites: bool,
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

/// What a rank's main thread and the default stream of its GPU are doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GpuState {
    /// The thread stays in one native call, and the GPU does not get through the work that it has.
    Blocked,
    /// The thread stays in one native call, and the GPU gets through its work or has none.
    Free,
    /// The thread keeps running Python, so it is not blocked. The GPU is not looked at.
    #[serde(other)]
    HostRuns,
}

/// A line of code that has issued a collective.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallSite {
    /// What it asked for.
    pub signature: Signature,
    /// The innermost frame of the user's own code.
    pub frame: Frame,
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Exit {
    /// It exited with this code.
    Code(i32),
    /// This Linux signal killed it.
    Signal(i32),
    /// It ended abruptly, and its status went to a parent that cannot be asked, such as mpirun.
    Unknown,
}

impl Exit {
    /// Exit code 0.
    pub const SUCCESS: Self = Self::Code(0);

    /// The signal that ended it, also where a wrapping shell turned that into a code.
    pub fn signal(self) -> Option<i32> {
        match self {
            Self::Signal(signal) => Some(signal),
            Self::Code(code @ 129..=159) => Some(code - 128),
            Self::Code(_) | Self::Unknown => None,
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
            Self::Unknown => {
                f.write_str("ended abruptly (killed or crashed; its exit status is not known)")
            }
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
    /// Set if the error says more than that the rank crashed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// Whose error and exit status these are.
    #[serde(skip_serializing_if = "FailureOrigin::is_rank")]
    pub origin: FailureOrigin,
    /// Whether it is an error of I/O or the network, which may pass.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_io: bool,
    /// Where it was raised, innermost frame first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub frames: Vec<Frame>,
}

/// The process that a [`Failure`] was seen in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FailureOrigin {
    /// The rank itself.
    #[default]
    Rank,
    /// The launcher or container that started the rank. The rank is not blamed for it.
    Launcher,
}

impl FailureOrigin {
    fn is_rank(&self) -> bool {
        *self == Self::Rank
    }
}

/// A kind of communication error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
    /// Whether it is in Python itself, in PyTorch or in an installed package.
    pub fn is_library(&self) -> bool {
        let parts = ["-packages/", "/lib/python", "/lib64/python"];
        // PyTorch is also run from its source tree.
        let of_torch = ["distributed/", "nn/", "utils/", "cuda/", "autograd/", "optim/", "_"];
        let in_torch = self.file.rsplit_once("/torch/").map_or("", |(_, rest)| rest);
        self.file.starts_with('<')
            || parts.iter().any(|part| self.file.contains(part))
            || of_torch.iter().any(|part| in_torch.starts_with(part))
    }

    /// Whether its line waits for a GPU, as far as the text shows.
    pub fn waits_for_gpu(&self) -> bool {
        const WAITS: [&str; 6] =
            ["synchronize(", ".item(", ".cpu(", ".tolist(", ".numpy(", "block_until_ready"];
        self.file.contains("torch/cuda/")
            || self.code.as_ref().is_some_and(|code| WAITS.iter().any(|call| code.contains(call)))
    }

    /// Whether it is in a library whose ranks wait for each other without NCCL.
    pub fn bypasses_nccl(&self) -> bool {
        const LIBRARIES: [&str; 6] = [
            "/deep_ep/",
            "/nvshmem/",
            "/pplx_kernels/",
            "/_symmetric_memory/",
            "/custom_all_reduce",
            "/flashinfer/comm/",
        ];
        LIBRARIES.iter().any(|library| self.file.contains(library))
    }

    /// Where a thread is: its [`place`](Self::place), and its innermost frame if that is another.
    pub fn describe(frames: &[Self]) -> Option<String> {
        let (place, innermost) = (Self::place(frames)?, frames.first()?);
        if place == innermost {
            return Some(place.to_string());
        }
        let file = innermost.file.rsplit("-packages/").next().unwrap_or_default();
        Some(format!("{place}, inside {file}:{} in {}", innermost.line, innermost.function))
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
