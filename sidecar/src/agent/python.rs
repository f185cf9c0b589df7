//! Reads the files of one Python process's shim; `shim/_rankwarden/monitor.py` describes them.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rankwarden_protocol::{CommState, Failure, Frame, GpuState, GroupTimeout, Leaving};
use serde::Deserialize;

use super::scanning::Scanning;
use super::sources::flight_recorder::{self, Backend, Recorder};
use crate::rank_files;

pub const EXTENSION: &str = "python";

const MAX_STATE_BYTES: u64 = 4 << 20;

/// The shim's thread beats several times a second whenever it can get the GIL.
const BLOCKED_AFTER: Duration = Duration::from_secs(3);

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ShimState {
    pub pid: u32,
    exiting: bool,
    /// When its program ended, in seconds of the monotonic clock.
    ended_at: Option<f64>,
    pub leaving: Option<Leaving>,
    /// How many times the process has called `init_process_group`.
    world: u32,
    /// Those that are read while it runs.
    recorders: BTreeMap<Backend, flight_recorder::RecorderState>,
    /// Whether it has any, and whether it has written them on request.
    has_recorder: bool,
    pub has_served_request: bool,
    /// Whether a thread that has sent or received on Gloo waits for a work handle.
    waits_in_exchange: bool,
    timeouts: Vec<Timeout>,
    /// In milliseconds, also of groups that are still being built.
    pub longest_timeout: Option<u64>,
    /// The thread that trains: as a rule, the one that has made its process groups.
    pub thread: Option<u32>,
    /// Whether it uses CUDA, and its main thread has run no Python for over a second.
    in_one_call: bool,
    gpu: Option<GpuState>,
    nccl_is_finished: Option<bool>,
    exception: Option<Exception>,
}

/// That of one backend of one group.
#[derive(Debug, Deserialize)]
struct Timeout {
    size: u32,
    rank: u32,
    is_gloo: bool,
    is_catchable: bool,
    millis: u64,
}

#[derive(Debug, Deserialize)]
struct Exception {
    text: String,
    frames: Vec<Frame>,
}

#[derive(Default)]
pub struct PythonWatch {
    path: PathBuf,
    pub state: ShimState,
    recorders: BTreeMap<Backend, Recorder>,
    beat: Option<SystemTime>,
    since_beat: Duration,
}

impl PythonWatch {
    pub fn new(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    pub fn update(&mut self, step: Duration, has_exited: bool) {
        let beat = fs::symlink_metadata(&self.path).and_then(|file| file.modified()).ok();
        let unchanged = std::mem::replace(&mut self.beat, beat) == beat;
        self.since_beat = if unchanged { self.since_beat + step } else { Duration::ZERO };
        // Two writes can fall within one tick of the file system's clock, so a time that has not
        // moved does not prove that the file is the same.
        let json = rank_files::read(&self.path, MAX_STATE_BYTES);
        let Some(state) = json.and_then(|json| serde_json::from_slice::<ShimState>(&json).ok())
        else {
            return;
        };
        self.state = state;
        let context = flight_recorder::ShimStatus {
            world: self.state.world,
            waits_in_exchange: self.state.waits_in_exchange,
            // Without its heartbeat, the rank may have moved on since the dump.
            is_current: self.state.exiting || (!has_exited && self.is_heard()),
        };
        self.recorders.retain(|kind, _| self.state.recorders.contains_key(kind));
        for (kind, state) in std::mem::take(&mut self.state.recorders) {
            let recorder = self.recorders.entry(kind).or_insert_with(|| Recorder::new(kind));
            recorder.update(state, context, &self.path, step);
        }
    }

    pub fn recorders(&self) -> impl Iterator<Item = &Recorder> {
        self.recorders.values()
    }

    fn is_heard(&self) -> bool {
        self.since_beat < BLOCKED_AFTER
    }

    /// Whether it would serve a request for its flight records.
    pub fn can_dump(&self) -> bool {
        self.state.has_recorder && self.is_heard() && !self.state.exiting
    }

    /// The state of its GPU, and whether PyTorch has seen all its NCCL operations finish.
    pub fn gpu(&self) -> Option<(GpuState, Option<bool>)> {
        let state = self.state.gpu.filter(|_| self.is_heard() && !self.has_ended())?;
        Some((state, self.state.nccl_is_finished))
    }

    /// Whether `other` has taken its place, as the second program of a shell script does.
    pub fn is_followed_by(&self, other: &Self) -> bool {
        let place = |watch: &Self| watch.recorders().find_map(Recorder::rank);
        other.beat > self.beat
            && !other.state.exiting
            && (self.state.exiting || self.since_beat >= BLOCKED_AFTER)
            && place(self) == place(other)
    }

    /// Whether it is known to be in no collective that a recorder shows. Those are waited for without
    /// the GIL.
    pub fn is_outside_collectives(&self) -> bool {
        self.recorders().all(|recorder| recorder.is_at_rest().unwrap_or(!self.is_heard()))
    }

    /// The timeout of the group behind `comm`. Of several that may be it, the longest counts.
    pub fn timeout(&self, comm: &CommState) -> Option<GroupTimeout> {
        let is_gloo = comm.source.capabilities().is_on_host;
        let of_backend = || self.state.timeouts.iter().filter(|it| it.is_gloo == is_gloo);
        // For a send on NCCL, PyTorch makes a communicator of two ranks out of any group.
        let is_pair = !is_gloo && comm.position.as_ref().is_some_and(|it| it.lanes.is_empty());
        let fits = |it: &&Timeout| is_pair || (it.size, it.rank) == (comm.size, comm.local_rank);
        let longest = of_backend().filter(fits).max_by_key(|it| it.millis)?;
        let length = match longest.millis {
            u64::MAX => Duration::MAX,
            millis => Duration::from_millis(millis),
        };
        Some(GroupTimeout { length, is_catchable: longest.is_catchable })
    }

    /// Whether its main thread is known to have been in one native call for a while.
    pub fn is_in_one_call(&self) -> bool {
        self.state.in_one_call && self.is_heard() && !self.has_ended()
    }

    pub fn has_ended(&self) -> bool {
        self.state.exiting || self.state.ended_at.is_some()
    }

    pub fn ended_before(&self, time: f64) -> bool {
        self.state.ended_at.is_some_and(|at| at < time)
    }

    /// The uncaught exception that the interpreter is ending with.
    pub fn failure(&self, scanning: &Scanning) -> Option<Failure> {
        let exception = self.state.exception.as_ref()?;
        Some(scanning.rules().exception_failure(
            &scanning.secrets.redact(&exception.text),
            scanning.secrets.redacted(&exception.frames),
        ))
    }
}
