//! The line between agent and launcher: one line of JSON asks, one answers.
//!
//! Both ends are always the same binary, copied into the pod when it starts.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

pub use rankwarden_evidence::Secrets;
use rankwarden_protocol::{Clue, Exit, Frame, Launcher, Order, Rank, Seating};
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
    /// Whether to send the output of all ranks, and not just of those that failed.
    pub all_output: bool,
    /// Whether to find out where the ranks' NCCL listens for RAS queries.
    pub find_ras: bool,
    /// For a lookout, which has started no ranks: those to look at.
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
    pub seating: Option<Seating>,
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
    pub stack: Option<Vec<Frame>>,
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
    pub cpu: Duration,
    /// Bytes written, other than to standard output and error.
    pub written: u64,
    pub read: u64,
    /// Bytes through its TCP sockets.
    pub transferred: u64,
    /// Bytes of standard output and error.
    pub printed: u64,
    /// Whether its output is held up by whoever reads ours.
    pub held_up: bool,
    /// Whether a thread, other than those that poll, wants the CPU or waits for a disk at this moment.
    pub runnable: bool,
    /// Its processes that are stopped.
    pub stopped: Vec<u32>,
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
