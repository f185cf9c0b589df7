//! The rank registry: which processes are the ranks of this pod or machine, whoever has started them.
//!
//! ```text
//! a launcher's shim ─┐
//! the rank's shim ───┼─ register ─▶ ranks/NAME.jsonl ─▶ registry ─▶ agent
//! the NCCL plugin ───┘                                     ▲
//!                             our launcher, if any ─ its processes and their exits
//! ```
//!
//! A rank's record stays locked while it lives. A lock shows a death across containers, so a pod need
//! not share its process namespace. The job owns these files, so no link among them is followed.

mod attached;
mod groups;
mod registration;
mod supervised;
mod view;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use rankwarden_protocol::{Launcher, Order};
use rustix::fs::{FlockOperation, fcntl_lock};

use self::groups::Groups;
use self::registration::{Event, Registration};
pub use self::view::{RankProcess, View};
use crate::link::Supervised;
use crate::{RECORD_EXTENSION, SharedDir, files_in, node_clock, rank_files};

/// Followed by the attempt, an empty file in each of its ranks' folders. The next agent reads it.
const ATTEMPT_MARKER: &str = "attempt-";
const MAX_RECORD_BYTES: u64 = 1 << 20;

pub struct Registry {
    shared: SharedDir,
    groups: Groups,
    /// By the rank's folder.
    records: BTreeMap<PathBuf, Record>,
}

/// It is kept open, so that a cleaner of temporary files cannot make its rank look dead.
struct Record {
    file: File,
    world_size: u32,
    /// All that has been read of it, and how much of that is parsed.
    bytes: Vec<u8>,
    parsed: usize,
    has_attempt_marker: bool,
}

impl Registry {
    /// Reads the ranks that register in `shared`.
    pub fn new(shared: SharedDir) -> Self {
        Self { shared, groups: Groups::default(), records: BTreeMap::new() }
    }

    /// The ranks of a pod that has no launcher of ours. `order` says which attempt they belong to.
    /// Also returns the state that a launcher would have told.
    pub fn read_attached(&mut self, order: &Order) -> (Launcher, View) {
        let now = node_clock().as_secs_f64();
        self.read(now, &[]);
        self.groups.apply(order);
        self.mark_attempt();
        self.remove_unused();
        let (attempt, empty) = (self.groups.attempt, !groups::any_runs(&self.groups.members));
        (Launcher { attempt, empty, ..Launcher::default() }, attached::view(&self.groups, now))
    }

    /// The ranks below the processes that our launcher has started for one attempt.
    pub fn read_supervised(&mut self, supervised: &Supervised) -> View {
        let now = node_clock().as_secs_f64();
        let pids: Vec<_> = supervised.processes.iter().filter_map(|it| it.pid).collect();
        self.groups.is_open = groups::any_runs(&self.groups.members);
        self.read(now, &pids);
        supervised::advance(&mut self.groups, supervised, now);
        self.remove_unused();
        let size = groups::world_size(&self.groups.members).unwrap_or_default();
        let is_of_another_job = |(dir, record): (&PathBuf, &Record)| {
            record.world_size >= size && !self.groups.is_member(dir) && record.is_locked()
        };
        let has_several_jobs = self.records.iter().any(is_of_another_job);
        let planned_dir = |rank| self.shared.rank(rank);
        supervised::view(&self.groups.members, supervised, has_several_jobs, planned_dir, now)
    }

    /// The launcher tells when the processes with the ids in `supervised` end.
    fn read(&mut self, now: f64, supervised: &[u32]) {
        self.admit_new(now);
        for registration in self.groups.all_mut() {
            let Some(record) = self.records.get_mut(&registration.dir) else { continue };
            // In this order, because a rank writes its last event before its lock is released.
            let is_alive = supervised.contains(&registration.pid) || record.is_locked();
            for event in record.new_events() {
                registration.apply(event);
            }
            registration.note_liveness(is_alive, now);
        }
    }

    fn admit_new(&mut self, now: f64) {
        let folder = self.shared.registrations();
        if !is_dir(&folder) {
            return;
        }
        let is_record = |path: &PathBuf| path.extension() == Some(RECORD_EXTENSION.as_ref());
        let mut paths: Vec<_> = files_in(&folder).filter(is_record).collect();
        // Their names sort by age.
        paths.sort_unstable();
        for path in paths {
            let dir = path.with_extension("");
            if self.records.contains_key(&dir) || !is_dir(&dir) {
                continue;
            }
            let Some(mut record) = Record::open(&path) else { continue };
            let Some(registration) = Registration::new(dir.clone(), record.new_events(), now)
            else {
                continue;
            };
            record.world_size = registration.world_size;
            self.groups.admit(registration, marked_attempt(&dir));
            self.records.insert(dir, record);
        }
    }

    fn mark_attempt(&mut self) {
        for Registration { dir, .. } in self.groups.members.values() {
            if let Some(record) = self.records.get_mut(dir)
                && !std::mem::replace(&mut record.has_attempt_marker, true)
            {
                let _ =
                    File::create_new(dir.join(format!("{ATTEMPT_MARKER}{}", self.groups.attempt)));
            }
        }
    }

    fn remove_unused(&mut self) {
        self.records.retain(|dir, record| {
            // A rank that still runs may be writing its hints there.
            if self.groups.contains(dir) || record.is_locked() {
                return true;
            }
            let _ = fs::remove_dir_all(dir);
            let path = dir.with_added_extension(RECORD_EXTENSION);
            // One that cannot be removed must not be taken for new.
            fs::remove_file(&path).is_err() && path.exists()
        });
    }
}

impl Record {
    fn open(path: &Path) -> Option<Self> {
        let file = rank_files::open_file(path)?;
        Some(Self { file, world_size: 0, bytes: Vec::new(), parsed: 0, has_attempt_marker: false })
    }

    fn is_locked(&self) -> bool {
        fcntl_lock(&self.file, FlockOperation::NonBlockingLockShared).is_err()
    }

    fn new_events(&mut self) -> Vec<Event> {
        let room = MAX_RECORD_BYTES - self.bytes.len() as u64;
        let _ = (&self.file).take(room).read_to_end(&mut self.bytes);
        let mut events = Vec::new();
        for line in self.bytes[self.parsed..].split_inclusive(|byte| *byte == b'\n') {
            if line.ends_with(b"\n") {
                self.parsed += line.len();
                events.extend(serde_json::from_slice(line).ok());
            }
        }
        events
    }
}

fn is_dir(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|it| it.is_dir())
}

fn marked_attempt(dir: &Path) -> Option<u32> {
    files_in(dir)
        .find_map(|file| file.file_name()?.to_str()?.strip_prefix(ATTEMPT_MARKER)?.parse().ok())
}
