//! The line between agent and launcher: one line of JSON asks, one answers.
//!
//! Both ends are always the same binary, copied into the pod when it starts.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

pub use rankwarden_evidence::Secrets;
use rankwarden_protocol::{Clue, DiscoveredRanks, Exit, Frame, Launcher, Order, Rank, ThreadStack};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::SharedDir;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Request {
    pub order: Order,
    /// How long the launcher may hold its answer back while it has no news.
    pub patience: Duration,
    /// Ranks whose process trees to measure.
    pub measure: Vec<Rank>,
    /// Ranks whose stacks to read, each from the first of these processes that is in its tree.
    pub stacks: Vec<(Rank, Vec<u32>)>,
    /// Whether to read all their threads too.
    pub all_threads: bool,
    /// Ranks whose writes to count, each with its own processes.
    pub writers: Vec<(Rank, Vec<u32>)>,
    /// For a stop after a fault: ranks that are not to get SIGTERM yet,
    pub hold: Vec<Rank>,
    /// and those whose grace period ends now.
    pub kill: Vec<Rank>,
    /// Whether to send the output of all ranks, and not just of those that failed.
    pub all_output: bool,
    /// Whether to find out where the ranks' NCCL listens for RAS queries.
    pub find_ras: bool,
    /// For an inspector, which has started no ranks: those to look at.
    pub seated: Seated,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Seated {
    pub attempt: u32,
    pub master_port: u16,
    /// Each rank, its process if that still runs, and the parent of that.
    pub ranks: Vec<(Rank, Option<u32>, u32)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub launcher: Launcher,
    pub ranks: Vec<RankStatus>,
    pub ras: Option<SocketAddr>,
    #[serde(skip)]
    pub discovered: Option<DiscoveredRanks>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RankStatus {
    pub rank: Rank,
    /// In the launcher's namespace.
    pub pid: Option<u32>,
    pub sight: Sight,
    /// Under an inner launcher: the second of the monotonic clock up to which `sight` is known.
    pub seen_until: Option<f64>,
    /// How it ended, and how long ago.
    pub exit: Option<(Exit, Duration)>,
    /// The end of its output.
    pub output: Option<String>,
    pub work: Option<Work>,
    pub writes: Option<Writes>,
    pub stack: Option<Vec<Frame>>,
    pub threads: Vec<ThreadStack>,
    /// Some time after a stack: the busy workers of the data loader that it waits for, if any.
    pub workers: Option<Vec<ThreadStack>>,
    /// Why the launcher could not start it. That is not the rank's fault.
    pub start_error: Option<String>,
    /// What its GPU and its node have reported during the attempt.
    pub clues: Vec<Clue>,
    /// What the agent must keep out of its evidence.
    pub secrets: Secrets,
    /// Its folder, if that is a seat.
    #[serde(skip)]
    pub seat: Option<PathBuf>,
}

/// How far a status is about the rank itself. Under an inner launcher or in a seat, it may not be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Sight {
    /// The process is the rank's first.
    #[default]
    Own,
    /// Likewise, but the command may have more to do after it.
    Wrapped,
    /// Likewise, and its output is not known. Without an exception or a signal that struck it, its
    /// failure may be a victim's.
    Unheard,
    /// Its launcher began to end it at this second of the monotonic clock. What it has done since
    /// is no evidence.
    Dismissed(f64),
    /// The exit is not known to be its own doing: it is mostly the inner launcher's.
    StandIn,
    /// Likewise, and no process is known to be this rank. Its folder may hold any rank's files.
    Pooled,
}

/// What a process tree has done since it started, less what communication threads do to wait.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Work {
    pub total: Usage,
    /// Its live threads. Those that have ended count only in `total`.
    pub threads: Vec<Thread>,
    /// Bytes through its TCP sockets.
    pub sent: u64,
    pub received: u64,
    /// Bytes of standard output and error.
    pub printed: u64,
    /// Whether its output is held up by whoever reads ours.
    pub held_up: bool,
    /// Whether it has a GPU open, and a GPU is running kernels.
    pub uses_gpu: bool,
    /// Its processes that are stopped by a signal, and those that a debugger is attached to.
    pub stopped: Vec<u32>,
    pub traced: Vec<u32>,
    /// Whether one of its processes has a handler for SIGTERM.
    pub handles_sigterm: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu: Duration,
    /// Bytes, with those of standard output and error.
    pub written: u64,
    pub read: u64,
}

impl Usage {
    pub fn plus(self, other: Self) -> Self {
        Self {
            cpu: self.cpu + other.cpu,
            written: self.written + other.written,
            read: self.read + other.read,
        }
    }

    /// A sum falls when a process ends, which is no work.
    pub fn minus(self, other: Self) -> Self {
        Self {
            cpu: self.cpu.saturating_sub(other.cpu),
            written: self.written.saturating_sub(other.written),
            read: self.read.saturating_sub(other.read),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thread {
    /// A main thread has the id of its process.
    pub id: u32,
    pub process: u32,
    pub age: Duration,
    /// How long it has run or waited for a CPU.
    pub awake: Duration,
    pub usage: Usage,
    /// Whether it wants the CPU or waits for a disk at this moment.
    pub runnable: bool,
}

/// Bytes that a rank's own processes have written since they started. Cheap enough to count always.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Writes {
    /// To files. File systems that bypass the page cache, and those in memory, do not show here.
    pub to_files: u64,
    /// By their main threads, to anything but standard output and error.
    pub by_main_threads: u64,
}

/// The agent's end. It connects when it has something to ask.
pub struct Caller {
    socket: PathBuf,
    lines: Option<Lines>,
}

impl Caller {
    pub fn new(shared: &SharedDir) -> Self {
        Self { socket: shared.socket(), lines: None }
    }

    /// The connection is kept only after a whole exchange, so an answer is never mismatched.
    pub async fn ask(&mut self, request: &Request) -> Option<Status> {
        let mut lines = match self.lines.take() {
            Some(lines) => lines,
            None => Lines::new(UnixStream::connect(&self.socket).await.ok()?),
        };
        lines.send(request).await.ok()?;
        let status = lines.receive().await.ok()?;
        self.lines = Some(lines);
        Some(status)
    }
}

/// A stream of JSON lines.
pub struct Lines {
    stream: BufReader<UnixStream>,
    partial: Vec<u8>,
}

impl Lines {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream: BufReader::new(stream), partial: Vec::new() }
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.stream.write_all(&line).await
    }

    /// Safe to cancel: what was read of a line is kept for the next call.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        self.stream.read_until(b'\n', &mut self.partial).await?;
        match std::mem::take(&mut self.partial) {
            line if line.ends_with(b"\n") => Ok(serde_json::from_slice(&line)?),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}
