//! The link between the agent and the launcher or inspector: one line of JSON asks, one answers.
//!
//! Both ends are always the same binary, copied into the pod when it starts.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

pub use rankwarden_evidence::Secrets;
use rankwarden_protocol::{
    Clue, Exit, Frame, Launcher, Order, Rank, Rescue, RescueOrder, TestReport, ThreadStack,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use crate::SharedDir;

const CHECK_SOCKET_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Request {
    pub order: Order,
    pub rescue: Option<RescueOrder>,
    /// How long the launcher may hold its answer back while it has no news.
    pub patience: Duration,
    /// For a stop after a fault: planned ranks that are not to get SIGTERM yet,
    pub hold: Vec<Rank>,
    /// and those whose grace period ends now.
    pub kill: Vec<Rank>,
    /// The ranks' own processes, as opposed to those that they have started for other work.
    pub rank_processes: Vec<u32>,
    /// The attempt that the targets are of.
    pub attempt: u32,
    /// The ranks to look at.
    pub targets: BTreeMap<Rank, Target>,
    /// The port of their rendezvous, if it is not the plan's.
    pub master_port: Option<u16>,
    /// Whether to read all threads with a stack.
    pub all_threads: bool,
    /// Whether to find out where the ranks' NCCL listens for RAS queries.
    pub find_ras: bool,
}

/// One rank, and what is wanted of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Target {
    pub location: Location,
    pub has_failed: bool,
    /// Whether to send the end of its output.
    pub output: bool,
    /// Whether to measure its process tree.
    pub measure: bool,
    /// Its stack is read from the first of these processes that is in its tree.
    pub stack: Option<Vec<u32>>,
    /// The threads that train. Their stack is read in place of the main thread's.
    pub trainers: Vec<u32>,
    /// Its own processes, if their writes are to be counted.
    pub writers: Option<Vec<u32>>,
}

/// Where a rank's processes and its output are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Location {
    /// It stands for the whole command.
    #[default]
    Command,
    /// It is the launcher's process with this index.
    Supervised(usize),
    /// It has registered with this folder. Once it has ended, it has no process id.
    Registered { dir: PathBuf, pid: Option<u32>, parent: u32, by_launcher: bool },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub launcher: Launcher,
    pub supervised: Supervised,
    pub observations: BTreeMap<Rank, Observation>,
    pub ras: Option<SocketAddr>,
    pub test: Option<TestReport>,
    /// Whether a stop waits for ranks that are saving their state.
    pub is_rescuing: bool,
    pub rescue: Option<Rescue>,
    /// In the first answer on a connection.
    pub settings: Option<Settings>,
}

/// What the agent needs from the trainer's container.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    /// What it must keep out of its evidence.
    pub secrets: Secrets,
    /// The text of the site's log rules.
    pub rules: Option<String>,
}

/// What the launcher has started for its attempt.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Supervised {
    pub role: CommandRole,
    /// The planned ranks of this slot, and the planned size of the job.
    pub ranks: Range<Rank>,
    pub world_size: u32,
    /// Whether as many attempts have gone before as the job may have restarts.
    pub is_last_attempt: bool,
    /// One for each planned rank, or the only one of a command that runs once.
    pub processes: Vec<ProcessStatus>,
}

/// What the user's command is to the job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum CommandRole {
    /// It runs once for each rank.
    #[default]
    Rank,
    /// It is a launcher such as torchrun, and is told the plan.
    Launcher,
    /// It calls such a launcher, and may do more before and after.
    Wrapper,
    /// It is told nothing, and may start any ranks: the command of `watch`.
    Any,
}

impl CommandRole {
    pub fn is_launcher(self) -> bool {
        matches!(self, Self::Launcher | Self::Wrapper)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProcessStatus {
    pub pid: Option<u32>,
    /// How it ended, and how long ago.
    pub exit: Option<(Exit, Duration)>,
    /// Why the launcher could not start it.
    pub start_error: Option<String>,
}

impl Supervised {
    pub fn process(&self, pid: u32) -> Option<&ProcessStatus> {
        self.processes.iter().find(|process| process.pid == Some(pid))
    }

    /// The earliest failure of its processes, or their success once they have all exited.
    pub fn exit(&self) -> Option<(Exit, Duration)> {
        let exits = || self.processes.iter().filter_map(|process| process.exit);
        let failure =
            exits().filter(|(exit, _)| *exit != Exit::SUCCESS).max_by_key(|(_, since)| *since);
        let all_have_exited = exits().count() == self.processes.len();
        failure.or(exits().next().filter(|_| all_have_exited))
    }
}

/// What was found out about a [`Target`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Observation {
    /// The end of its output.
    pub output: Option<String>,
    pub work: Option<Work>,
    pub writes: Option<Writes>,
    pub stack: Option<Vec<Frame>>,
    pub threads: Vec<ThreadStack>,
    /// Some time after a stack: the busy workers of the data loader that it waits for, if any.
    pub workers: Option<Vec<ThreadStack>>,
    /// What its GPU and its node have reported during the attempt.
    pub clues: Vec<Clue>,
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

/// A Unix socket in the shared folder.
pub struct Listener {
    path: PathBuf,
    socket: UnixListener,
}

impl Listener {
    pub fn bind(path: PathBuf) -> io::Result<Self> {
        let _ = std::fs::remove_file(&path);
        let socket = UnixListener::bind(&path)?;
        // In a pod the agent may be another user. On a shared machine the folder keeps others out.
        std::fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        Ok(Self { path, socket })
    }

    pub async fn accept(&mut self) -> Lines {
        loop {
            match timeout(CHECK_SOCKET_EVERY, self.socket.accept()).await {
                Ok(Ok((stream, _))) => return Lines::new(stream),
                Ok(Err(_)) => sleep(Duration::from_millis(100)).await,
                // A cleaner of temporary files may have removed it.
                Err(_) if !self.path.exists() => {
                    if let Ok(again) = Self::bind(self.path.clone()) {
                        *self = again;
                    }
                }
                Err(_) => {}
            }
        }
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
