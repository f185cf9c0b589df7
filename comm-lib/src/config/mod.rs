//! A job's settings. They are fixed when it connects, and hold for the groups that it splits off.

mod variables;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::{DumpWriter, Error, Fault, FileWriter};

/// During the rendezvous, rank 0 holds a socket for each rank and sends it every address.
const MAX_WORLD_SIZE: u32 = 1 << 16;
const MAX_RECORDS: usize = 1 << 20;
const TEN_MINUTES: Duration = Duration::from_secs(600);

/// How to join a job and watch it. Start from [`Config::from_env`] or [`Config::new`], then change
/// fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// This process's rank.
    pub rank: u32,
    /// How many ranks the job has; at most 65,536.
    pub world_size: u32,
    /// The host on which rank 0 listens.
    pub master_addr: String,
    /// The port on which rank 0 listens.
    pub master_port: u16,
    /// Only a rank with rank 0's key can join. By default it is derived from `RANKWARDEN_SECRET`, or
    /// from a key file in the user's home directory.
    pub job_key: Option<String>,
    /// Whether torchrun's store holds that port. Rank 0 then publishes its own port in the store.
    pub agent_store: bool,
    /// How often the launcher has started the job, this time included. Faults can name it.
    pub attempt: u32,
    /// How long connecting, splitting and shrinking may take. Ten minutes by default.
    pub rendezvous_timeout: Duration,
    /// How long an operation may be the oldest unfinished one. Ten minutes by default; under a
    /// rankwarden launcher there is no limit, because the coordinator knows whether the late rank
    /// is at work.
    pub timeout: Option<Duration>,
    /// What follows a failure, once all ranks have been told and have dumped.
    pub on_failure: OnFailure,
    /// Whether calls on NCCL return only when they have finished, as they do on TCP.
    pub blocking_wait: bool,
    /// Whether a timeout asks the other ranks if they have joined the operation. On by default.
    pub desync_report: bool,
    /// How long the watchdog itself may be stuck before the process is ended. Eight minutes by
    /// default; under a rankwarden launcher there is no limit.
    pub heartbeat_timeout: Option<Duration>,
    /// Whether to print every thread's native stack before ending the process. Off by default.
    pub native_stacks: bool,
    /// How many operations the flight recorder keeps; 2,000 by default, at most 1,048,576.
    pub recorder_size: usize,
    /// Whether the flight recorder measures how long operations run. Off by default.
    pub timing: bool,
    /// Whether a failure writes a dump. On by default.
    pub dump_on_failure: bool,
    /// How long a dump may take. 15 seconds by default.
    pub dump_timeout: Duration,
    /// Where dumps go. By default, to `comm_lib_trace_rank_RANK` in the launcher's folder for this
    /// rank, or else in `~/.cache/rankwarden`.
    pub dump_writer: Arc<dyn DumpWriter>,
    /// With a prefix here, a byte written to the FIFO `PREFIXRANK.pipe` asks for a dump.
    pub dump_pipe: Option<PathBuf>,
    /// Whether to look for NaN in every buffer that this rank sends. Off by default.
    pub nan_check: bool,
    /// Whether to make NCCL's communicators non-blocking (from NCCL 2.14), so that a start which
    /// hangs can be aborted. Off by default, because NCCL then starts a thread for every call.
    pub nonblocking: bool,
    /// The NCCL library. By default the loader looks for `libnccl.so.2`, then `libnccl.so`.
    pub nccl_library: Option<PathBuf>,
    /// Faults to inject. None by default.
    pub faults: Vec<Fault>,
    /// The folder for the health page, which a rankwarden launcher provides.
    pub page_dir: Option<PathBuf>,
}

/// What follows a failure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnFailure {
    /// Return the error. NCCL's kernels stay on the GPU until the communicator is aborted, shrunk or
    /// dropped. If a call is blocked inside NCCL, it is aborted all the same.
    Return,
    /// Abort the communicator, which frees its stream, and return the error.
    #[default]
    Abort,
    /// End the process with exit code 1, without running destructors or exit handlers.
    Exit,
}

impl Config {
    /// The defaults, for a job without a launcher.
    pub fn new(
        rank: u32,
        world_size: u32,
        master_addr: impl Into<String>,
        master_port: u16,
    ) -> Self {
        Self {
            rank,
            world_size,
            master_addr: master_addr.into(),
            master_port,
            job_key: None,
            agent_store: false,
            attempt: 1,
            rendezvous_timeout: TEN_MINUTES,
            timeout: Some(TEN_MINUTES),
            on_failure: OnFailure::default(),
            blocking_wait: false,
            desync_report: true,
            heartbeat_timeout: Some(Duration::from_secs(480)),
            native_stacks: false,
            recorder_size: 2000,
            timing: false,
            dump_on_failure: true,
            dump_timeout: Duration::from_secs(15),
            dump_writer: Arc::new(FileWriter::in_cache()),
            dump_pipe: None,
            nan_check: false,
            nonblocking: false,
            nccl_library: None,
            faults: Vec::new(),
            page_dir: None,
        }
    }

    /// Reads the variables that torchrun and rankwarden set (`RANK`, `WORLD_SIZE`, `MASTER_ADDR`,
    /// `MASTER_PORT`), and the settings in `RANKWARDEN_*` and `TORCH_NCCL_*`.
    pub fn from_env() -> Result<Self, Error> {
        let config = variables::read(&|name| std::env::var_os(name))?;
        config.check().map(|()| config)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self { rank, world_size, recorder_size, .. } = *self;
        let times = [
            ("rendezvous_timeout", Some(self.rendezvous_timeout)),
            ("timeout", self.timeout),
            ("heartbeat_timeout", self.heartbeat_timeout),
            ("dump_timeout", Some(self.dump_timeout)),
        ];
        let zero = times.iter().find(|(_, time)| *time == Some(Duration::ZERO));
        Err(Error::Invalid(if rank >= world_size {
            format!("rank {rank} is not in a job of {world_size} ranks")
        } else if world_size > MAX_WORLD_SIZE {
            format!("a job can have at most {MAX_WORLD_SIZE} ranks, not {world_size}")
        } else if world_size > 1 && self.master_port == 0 {
            "the master's port cannot be 0".into()
        } else if recorder_size > MAX_RECORDS {
            format!(
                "the flight recorder can keep at most {MAX_RECORDS} operations, not \
                 {recorder_size}"
            )
        } else if let Some((name, _)) = zero {
            format!("{name} must be more than zero")
        } else {
            return Ok(());
        }))
    }
}

/// The settings, on one line.
impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |time: Option<Duration>| time.map_or("off".into(), |time| format!("{time:?}"));
        let path =
            |path: &Option<PathBuf>| path.as_ref().map_or("unset".into(), |p| format!("{p:?}"));
        let faults: Vec<_> = self.faults.iter().map(Fault::to_string).collect();
        let settings = [
            ("rank", format!("{}/{}", self.rank, self.world_size)),
            ("master", format!("{}:{}", self.master_addr.escape_debug(), self.master_port)),
            ("rendezvous_timeout", time(Some(self.rendezvous_timeout))),
            ("timeout", time(self.timeout)),
            ("on_failure", format!("{:?}", self.on_failure).to_lowercase()),
            ("blocking_wait", self.blocking_wait.to_string()),
            ("desync_report", self.desync_report.to_string()),
            ("heartbeat_timeout", time(self.heartbeat_timeout)),
            ("native_stacks", self.native_stacks.to_string()),
            ("recorder_size", self.recorder_size.to_string()),
            ("timing", self.timing.to_string()),
            ("dump_on_failure", self.dump_on_failure.to_string()),
            ("dump_timeout", time(Some(self.dump_timeout))),
            ("dump_writer", format!("{:?}", self.dump_writer.destination(self.rank))),
            ("dump_pipe", path(&self.dump_pipe)),
            ("nan_check", self.nan_check.to_string()),
            ("nonblocking", self.nonblocking.to_string()),
            ("nccl_library", path(&self.nccl_library)),
            ("faults", format!("{:?}", faults.join(";"))),
        ];
        f.write_str(&settings.map(|(name, value)| format!("{name}={value}")).join(" "))
    }
}
