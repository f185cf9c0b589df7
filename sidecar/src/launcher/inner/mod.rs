//! A command that is itself a launcher, such as torchrun. It runs once, and starts the slot's ranks.
//!
//! ```text
//! launcher ──▶ reaper ──▶ inner launcher ──▶ ranks
//!    ├── plan.json ──────────▶ │ its shim gives each rank its folder and its pipes,
//!    └◀───── ledger ───────────┘ and writes down their starts, signals and exits
//! ```
//!
//! `shim/_rankwarden/children.py` is the other end. Files carry this, so neither waits for the other.

mod command;
mod roster;

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rankwarden_protocol::{Exit, Plan, Rank, env, name_ranks};
use tokio::time::Instant;

use self::command::Kind;
pub use self::command::is_python;
pub use self::roster::Entry;
use self::roster::Roster;
use super::environment::{self, Variables};
use super::output::{CATCH_UP, Output, Streams};
use super::trees::Tree;
use crate::SharedDir;
use crate::link::{RankStatus, Sight};

/// Names the folder of the plan and the ledger. Ranks do not inherit it.
const FOLDER: &str = "RANKWARDEN_INNER_DIR";
const POLL_EVERY: Duration = Duration::from_millis(50);
/// A launcher that has shown no rank by then is said to be unwatched.
const EXPECT_RANKS_WITHIN: Duration = Duration::from_secs(120);

pub struct Inner {
    /// With the flags that tell it its place.
    pub command: Vec<OsString>,
    /// When to call [`Inner::poll`].
    pub poll_at: Option<Instant>,
    plan: Plan,
    shared: SharedDir,
    defaults: Variables,
    roster: Roster,
    /// Each planned rank's output.
    outputs: BTreeMap<Rank, Output>,
    /// Kept open for the shim, which opens them again through `/proc`.
    pipes: Vec<Streams>,
    /// The text of `plan.json`.
    plan_text: String,
    ledger: Option<File>,
    unread: Vec<u8>,
    /// Entries, with when they were read. An exit waits here for the rank's last words.
    pending: VecDeque<(Entry, Instant)>,
    /// The second of the monotonic clock before which all entries have been noted.
    noted_until: f64,
    started_at: Instant,
    /// The kinds of warning that have been given.
    warned: Vec<Warning>,
}

#[derive(Clone, Copy, PartialEq)]
enum Warning {
    Strayed,
    Unseen,
    Restarts,
}

/// Whether the command runs once and starts the ranks itself.
pub fn is_launcher(command: &[OsString]) -> bool {
    command::recognise(command, users_word()).is_some()
}

/// The variable by which the shim refuses to run a launcher that a rank's script turns out to start.
/// Each copy of it would train the whole job. The first rank may start one, as for an evaluation.
pub fn guard(local_rank: u32) -> Option<(&'static str, &'static str)> {
    (local_rank > 0 && users_word().is_none()).then_some(("RANKWARDEN_REFUSE_LAUNCHER", "1"))
}

impl Inner {
    /// `None` if the command is a rank's own.
    pub fn new(command: &[OsString], plan: Plan, shared: &SharedDir) -> Option<Self> {
        let kind = command::recognise(command, users_word())?;
        let ranks = plan.ranks();
        let hostfile = folder(shared, &plan).join("hostfile");
        let picks_gpus = std::env::var_os("CUDA_VISIBLE_DEVICES").is_some();
        let mut defaults = command::variables(command, &plan);
        defaults.retain(|(name, _)| std::env::var_os(name).is_none());
        Some(Self {
            command: command::with_flags(command, kind, &plan, &hostfile, picks_gpus),
            poll_at: Some(Instant::now()),
            plan,
            shared: shared.clone(),
            defaults,
            roster: Roster::new(ranks.clone(), kind == Kind::Wrapper),
            outputs: ranks.map(|rank| (rank, Output::default())).collect(),
            pipes: Vec::new(),
            plan_text: String::new(),
            ledger: None,
            unread: Vec::new(),
            pending: VecDeque::new(),
            noted_until: 0.,
            started_at: Instant::now(),
            warned: Vec::new(),
        })
    }

    /// Sets the inner launcher's variables. `streams` are its own.
    pub fn configure(&mut self, reaper: &mut Command, streams: &Streams) {
        let first = self.shared.rank(self.plan.attempt, self.plan.ranks().start);
        reaper.env_remove(env::RANK_DIR).envs(self.defaults.iter().cloned());
        reaper.envs(environment::of_inner(&self.plan, &first, |name| std::env::var_os(name)));
        match self.write_files(streams) {
            Ok(folder) => _ = reaper.env(FOLDER, folder),
            Err(error) => tracing::warn!("cannot prepare to watch the command's ranks: {error}"),
        }
    }

    /// Takes in what the shim has written since the last call.
    pub fn poll(&mut self) {
        let (now, clock) = (Instant::now(), crate::node_clock());
        self.poll_at = self.poll_at.map(|_| now + POLL_EVERY);
        let _ = self.ledger.as_mut().map(|ledger| ledger.read_to_end(&mut self.unread));
        let whole = self.unread.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
        let lines = self.unread[..whole].split(|byte| *byte == b'\n');
        let entries = lines.filter_map(|line| serde_json::from_slice(line).ok());
        self.pending.extend(entries.map(|entry| (entry, now)));
        self.unread.drain(..whole);
        while let Some((entry, _)) = self.pending.pop_front_if(|(entry, at)| {
            let unread = self.outputs.get(&entry.rank).is_some_and(Output::has_unread);
            entry.exit.is_none() || !unread || now - *at >= CATCH_UP
        }) {
            self.note(entry, now);
        }
        if self.pending.is_empty() {
            self.noted_until = clock.as_secs_f64();
        }
        if self.roster.is_unused() && self.started_at.elapsed() >= EXPECT_RANKS_WITHIN {
            self.warn_unseen();
        }
    }

    /// Notes that the inner launcher has exited.
    pub fn end(&mut self, exit: Exit) {
        self.poll();
        for (entry, at) in std::mem::take(&mut self.pending) {
            self.note(entry, at);
        }
        if self.roster.is_unused() && exit == Exit::SUCCESS {
            self.warn_unseen();
        }
        self.roster.end(exit, Instant::now());
        self.poll_at = None;
        self.pipes.clear();
    }

    /// `own` is the inner launcher's output.
    pub fn statuses(&self, own: &Output, all_output: bool) -> Vec<RankStatus> {
        let mut statuses = self.roster.statuses(Instant::now());
        for status in &mut statuses {
            let failed = status.exit.is_some_and(|(exit, _)| exit != Exit::SUCCESS);
            let is_launchers = status.pid.is_none() && (failed || status.sight == Sight::Pooled);
            let output = if is_launchers { own } else { &self.outputs[&status.rank] };
            status.seen_until = self.poll_at.map(|_| self.noted_until);
            let logged = status.output.take();
            status.output = (all_output || failed).then(|| logged.unwrap_or_else(|| output.tail()));
        }
        statuses
    }

    pub fn exits(&self) -> usize {
        self.roster.statuses(Instant::now()).iter().filter(|rank| rank.exit.is_some()).count()
    }

    /// `reaper` is the inner launcher's, and `own` its output.
    pub fn trees(&self, reaper: u32, own: &Output) -> BTreeMap<Rank, Tree> {
        let tree = |status: RankStatus| {
            let output = self.outputs[&status.rank].clone();
            (status.rank, Tree { reaper, output, inner: Some((status.pid, own.clone())) })
        };
        self.roster.statuses(Instant::now()).into_iter().map(tree).collect()
    }

    pub fn outputs(&self) -> impl Iterator<Item = Output> {
        self.outputs.values().cloned()
    }

    fn write_files(&mut self, own: &Streams) -> io::Result<PathBuf> {
        let inode = |pipe| rustix::fs::fstat(pipe).map(|stat| stat.st_ino);
        let mut ranks = BTreeMap::new();
        for (rank, output) in &self.outputs {
            let dir = self.shared.rank(self.plan.attempt, *rank);
            fs::create_dir_all(&dir)?;
            let streams = output.streams()?;
            let mut pipes = BTreeMap::new();
            for (theirs, ours) in own.pipes().zip(streams.pipes()) {
                let path = format!("/proc/{}/fd/{}", std::process::id(), ours.as_raw_fd());
                pipes.insert(inode(theirs)?, (path, rustix::fs::fstat(ours)?.st_ino));
            }
            self.pipes.push(streams);
            let files = environment::of_folder(&dir, |name| std::env::var_os(name));
            let files: BTreeMap<_, _> =
                files.iter().map(|(name, path)| (name, path.to_string_lossy())).collect();
            ranks.insert(rank, serde_json::json!({"files": files, "pipes": pipes}));
        }
        let plan = serde_json::json!({
            "world_size": self.plan.world_size(),
            "restarts": self.plan.attempt.saturating_sub(1),
            "not_for_ranks": self.defaults.iter().map(|it| it.0).chain([FOLDER]).collect::<Vec<_>>(),
            "ranks": ranks,
        });
        self.plan_text = plan.to_string();
        self.write_folder()
    }

    /// Writes the folder again if a cleaner of temporary files has removed it.
    pub fn restore_files(&mut self) {
        if self.ledger.is_some() && !folder(&self.shared, &self.plan).join("plan.json").exists() {
            self.poll();
            let _ = self.write_folder();
        }
    }

    fn write_folder(&mut self) -> io::Result<PathBuf> {
        let folder = folder(&self.shared, &self.plan);
        fs::create_dir_all(&folder)?;
        fs::write(folder.join("hostfile"), command::hostfile(&self.plan))?;
        fs::write(folder.join("plan.json"), &self.plan_text)?;
        fs::write(folder.join("ledger"), "")?;
        self.ledger = Some(File::open(folder.join("ledger"))?);
        Ok(folder)
    }

    fn note(&mut self, entry: Entry, at: Instant) {
        if !entry.watched && self.is_first(Warning::Strayed) {
            let planned: Vec<_> = self.outputs.keys().copied().collect();
            tracing::warn!(
                "the command started rank {} of {}, where {} of {} should run, so its ranks are \
                 not told apart and none will be named; give rankwarden the launcher's number of \
                 ranks (--nproc-per-node, or ranksPerPod), and leave the rendezvous to rankwarden",
                entry.rank,
                entry.world_size,
                name_ranks(&planned),
                self.plan.world_size(),
            );
        }
        if entry.watched && entry.max_restarts > 0 && self.is_first(Warning::Restarts) {
            tracing::warn!(
                "the command's own restarts will not be used, because a rank's failure ends the \
                 attempt; give rankwarden the budget (--max-restarts, or maxRestarts)"
            );
        }
        self.roster.note(entry, at);
    }

    fn warn_unseen(&mut self) {
        if self.is_first(Warning::Unseen) {
            tracing::warn!(
                "the command is taken for a launcher, but was not seen to start a rank, so none \
                 will be named; if it is no launcher, set {}=false",
                env::COMMAND_IS_LAUNCHER
            );
        }
    }

    fn is_first(&mut self, warning: Warning) -> bool {
        let is_first = !self.warned.contains(&warning);
        self.warned.extend(is_first.then_some(warning));
        is_first
    }
}

fn folder(shared: &SharedDir, plan: &Plan) -> PathBuf {
    shared.attempt(plan.attempt).join("inner")
}

fn users_word() -> Option<bool> {
    let word = std::env::var(env::COMMAND_IS_LAUNCHER).ok().filter(|word| !word.is_empty())?;
    let said = word.to_lowercase().parse().ok();
    if said.is_none() {
        tracing::warn!("{} must be true or false, and is ignored", env::COMMAND_IS_LAUNCHER);
    }
    said
}
