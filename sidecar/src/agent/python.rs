//! Reads the files of one Python process's shim; `shim/_rankwarden_shim.py` describes them.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rankwarden_evidence::Dump;
use rankwarden_protocol::{CommState, Failure, Frame, Leaving};
use serde::Deserialize;

use crate::link::Secrets;

pub const EXTENSION: &str = "python";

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
    groups: Vec<Group>,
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
        let beat = fs::metadata(&self.path).and_then(|file| file.modified()).ok();
        let unchanged = std::mem::replace(&mut self.beat, beat) == beat;
        self.since_beat = if unchanged { self.since_beat + step } else { Duration::ZERO };
        // Two writes can fall within one tick of the file system's clock, so a time that has not
        // moved does not prove that the file is the same.
        let Some(state) =
            fs::read(&self.path).ok().and_then(|json| serde_json::from_slice::<State>(&json).ok())
        else {
            return;
        };
        let before = std::mem::replace(&mut self.state, state);
        // Without its heartbeat, the rank may have moved on since the dump.
        let is_current = self.state.exiting || (!has_exited && self.since_beat < BLOCKED_AFTER);
        if !self.state.dumped || !is_current {
            self.dump = None;
        } else if self.dump.is_none() || before.changes != self.state.changes {
            self.dump = fs::read(self.path.with_extension("flight"))
                .ok()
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
            }
        })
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
            exception.frames.clone(),
        ))
    }
}
