//! Reads the files of one Python process's shim; `shim/_rankwarden_shim.py` describes them.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rankwarden_evidence::Dump;
use rankwarden_protocol::{CommState, Failure, Frame, GroupTimeout, Leaving};
use serde::Deserialize;

use crate::link::Secrets;
use crate::rank_files;

pub const EXTENSION: &str = "python";

const MAX_STATE_BYTES: u64 = 4 << 20;
const MAX_DUMP_BYTES: u64 = 64 << 20;

/// The shim's thread beats several times a second whenever it can get the GIL.
const BLOCKED_AFTER: Duration = Duration::from_secs(3);

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct State {
    pub pid: u32,
    /// Grows when a Gloo collective begins or ends.
    pub changes: u64,
    pub operations: u64,
    /// Whether the dump is from after the last change.
    dumped: bool,
    exiting: bool,
    /// When its program ended, in seconds of the monotonic clock.
    ended_at: Option<f64>,
    pub leaving: Option<Leaving>,
    /// How many times the process has called `init_process_group`, and the first record since.
    world: u32,
    first_record: u64,
    /// Those on Gloo.
    groups: Vec<Group>,
    timeouts: Vec<Timeout>,
    /// In milliseconds, also of groups that are still being built.
    pub longest_timeout: Option<u64>,
    /// The thread that has made its process groups.
    pub thread: Option<u32>,
    /// Whether it uses CUDA, and its main thread has run no Python for over a second.
    in_one_call: bool,
    exception: Option<Exception>,
}

#[derive(Debug, Deserialize)]
struct Group {
    name: String,
    description: String,
    size: u32,
    rank: u32,
    reused: bool,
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

pub struct PythonWatch {
    path: PathBuf,
    pub state: State,
    dump: Option<Dump>,
    beat: Option<SystemTime>,
    since_beat: Duration,
}

impl PythonWatch {
    pub fn new(path: PathBuf) -> Self {
        Self { path, state: State::default(), dump: None, beat: None, since_beat: Duration::ZERO }
    }

    pub fn update(&mut self, step: Duration, has_exited: bool) {
        let beat = fs::symlink_metadata(&self.path).and_then(|file| file.modified()).ok();
        let unchanged = std::mem::replace(&mut self.beat, beat) == beat;
        self.since_beat = if unchanged { self.since_beat + step } else { Duration::ZERO };
        // Two writes can fall within one tick of the file system's clock, so a time that has not
        // moved does not prove that the file is the same.
        let json = rank_files::read(&self.path, MAX_STATE_BYTES);
        let Some(state) = json.and_then(|json| serde_json::from_slice::<State>(&json).ok()) else {
            return;
        };
        let before = std::mem::replace(&mut self.state, state);
        // Without its heartbeat, the rank may have moved on since the dump.
        let is_current = self.state.exiting || (!has_exited && self.since_beat < BLOCKED_AFTER);
        if !self.state.dumped || !is_current {
            self.dump = None;
        } else if self.dump.is_none() || before.changes != self.state.changes {
            self.dump = rank_files::read(&self.path.with_extension("flight"), MAX_DUMP_BYTES)
                .and_then(|json| Dump::from_json(&json).ok())
                .map(|dump| dump.since(self.state.first_record));
        }
    }

    /// Whether `other` has taken its place, as the second program of a shell script does.
    pub fn is_followed_by(&self, other: &Self) -> bool {
        let place = |watch: &Self| watch.state.groups.first().map(|world| world.rank);
        other.beat > self.beat
            && !other.state.exiting
            && (self.state.exiting || self.since_beat >= BLOCKED_AFTER)
            && place(self) == place(other)
    }

    /// Whether it is known to be in no Gloo collective. Those are waited for without the GIL.
    pub fn is_outside_collectives(&self) -> bool {
        let holds_gil = self.since_beat >= BLOCKED_AFTER;
        self.dump.as_ref().map_or(holds_gil, Dump::is_at_rest)
    }

    pub fn comms(&self) -> impl Iterator<Item = CommState> {
        self.state.groups.iter().filter(|group| !group.reused).map(|group| {
            let described = !["", "undefined"].contains(&group.description.as_str());
            CommState {
                id: format!("gloo:{}:{}", self.state.world, group.name),
                name: Some(if described { &group.description } else { &group.name }.clone()),
                size: group.size,
                local_rank: group.rank,
                closed: false,
                position: self.dump.as_ref().and_then(|dump| dump.position(&group.name)),
                timeout: None,
            }
        })
    }

    /// The timeout of the group behind `comm`. Of several that may be it, the longest counts.
    pub fn timeout(&self, comm: &CommState, is_gloo: bool) -> Option<GroupTimeout> {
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
        self.state.in_one_call && self.since_beat < BLOCKED_AFTER && !self.has_ended()
    }

    pub fn has_ended(&self) -> bool {
        self.state.exiting || self.state.ended_at.is_some()
    }

    pub fn ended_before(&self, time: f64) -> bool {
        self.state.ended_at.is_some_and(|at| at < time)
    }

    /// The uncaught exception that the interpreter is ending with.
    pub fn failure(&self, secrets: &Secrets) -> Option<Failure> {
        let exception = self.state.exception.as_ref()?;
        Some(rankwarden_evidence::failure(
            &secrets.redact(&exception.text),
            secrets.redacted(&exception.frames),
        ))
    }
}
