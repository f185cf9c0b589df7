//! All that the agent knows of one rank: its pages, its Python shim and its process.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rankwarden_page::{PageReader, ReadError, Trouble};
use rankwarden_protocol::{
    CallSite, Cause, Clue, Exit, Failure, Frame, GpuState, Leaving, Process, RankEvidence, Source,
    ThreadStack,
};
use rustix::process::Signal;

use super::activity::{self, Activity};
use super::dump_request;
use super::hints::Hints;
use super::python::{self, PythonWatch};
use super::source::CollectiveSource;
use super::stopping::StopState;
use super::writing::Writing;
use crate::files_in;
use crate::link::{RankStatus, Sight};

/// A stack that is still wanted is read again when it is this old.
const STACK_LIFE: Duration = Duration::from_secs(5);
/// A collective shows this much later than it was issued, at most.
const PROGRESS_LAG: Duration = Duration::from_millis(600);
/// The extensions of the shim's empty files: see `shim/_rankwarden/markers.py`.
const IN_DEBUGGER: &str = "debugger";
const WROTE_FILES: &str = "wrote";

pub struct RankWatch {
    dir: PathBuf,
    /// `None` for a page that this release cannot read.
    pages: BTreeMap<PathBuf, Option<PageReader>>,
    /// `None` for a process that another has followed.
    pythons: BTreeMap<PathBuf, Option<PythonWatch>>,
    pid: Option<u32>,
    sight: Sight,
    exit: Option<(Exit, Duration)>,
    failure: Option<Failure>,
    /// Operations issued, and a number that moves when any finishes.
    progress: (u64, u64),
    /// From its latest output, and from its hardware.
    clues: [Vec<Clue>; 2],
    quiet: Duration,
    activity: Activity,
    writing: Writing,
    in_debugger: bool,
    wrote_files: bool,
    hints: Hints,
    /// With its age.
    stack: Option<(Vec<Frame>, Duration)>,
    workers: Vec<ThreadStack>,
    call_sites: Option<Vec<CallSite>>,
}

impl RankWatch {
    pub fn new(dir: PathBuf) -> Self {
        let (pages, pythons, progress, quiet, activity) = Default::default();
        Self {
            dir,
            pages,
            pythons,
            pid: None,
            sight: Sight::default(),
            exit: None,
            failure: None,
            clues: Default::default(),
            progress,
            quiet,
            activity,
            writing: Writing::default(),
            in_debugger: false,
            wrote_files: false,
            hints: Hints::default(),
            stack: None,
            workers: Vec::new(),
            call_sites: None,
        }
    }

    /// Takes in what happened in the last `step`, and returns whether it is worth a report now.
    pub fn update(&mut self, status: &RankStatus, step: Duration) -> bool {
        // Under an inner launcher, a wrapper's next step can follow one exit with another.
        self.exit.take_if(|(old, _)| status.exit.is_some_and(|(new, _)| new != *old));
        let had_ended = (self.exit.is_some(), self.failure.is_some());
        let was_leaving = self.leaving();
        if (self.pid, self.sight) != (status.pid, status.sight) && !is_dismissed(status.sight) {
            // Under an inner launcher, another process now stands for the rank.
            (self.activity, self.stack) = Default::default();
        }
        (self.pid, self.exit, self.sight) = (status.pid, status.exit, status.sight);
        self.find_files();
        // A heartbeat that the rank's launcher has ended says nothing about the GIL.
        let unheard = if is_dismissed(self.sight) { Duration::ZERO } else { step };
        self.pythons
            .values_mut()
            .flatten()
            .for_each(|python| python.update(unheard, status.exit.is_some()));
        self.retire_pythons();

        self.quiet += step;
        self.measure(status, step);
        self.stack = match &status.stack {
            Some(frames) => Some((status.secrets.redacted(frames), Duration::ZERO)),
            None => self.stack.take().map(|(frames, age)| (frames, age + step)),
        };
        if let Some(workers) = &status.workers {
            self.workers = status.secrets.redacted(workers);
        }
        if self.call_sites.is_none() && self.pythons().any(|it| it.state.has_served_request) {
            let sites = dump_request::call_sites(&self.dir, status.rank);
            self.call_sites = Some(status.secrets.redacted(&sites));
        }
        if self.hints.read(&self.dir, &status.secrets) || self.leaving() != was_leaving {
            self.activity.restart_clocks();
        }
        let progress = self.read_progress();
        if std::mem::replace(&mut self.progress, progress) != progress {
            (self.quiet, self.activity, self.stack, self.workers, self.clues) = Default::default();
        }
        let output = status.output.as_ref().filter(|_| !had_ended.0);
        let output = output.map(|text| status.secrets.redact(text));
        if let Some(output) = &output
            && matches!(self.sight, Sight::Own | Sight::Wrapped)
        {
            self.clues[0] = rankwarden_evidence::logs::scan_tail(status.rank, output);
        }
        self.clues[1].iter_mut().for_each(|clue| clue.grow_older(step));
        if status.output.is_some() || status.clues.len() >= self.clues[1].len() {
            self.clues[1] = status.secrets.redacted(&status.clues);
        }
        if !had_ended.0 {
            self.failure = self.find_failure(output.as_deref(), status);
        }
        status.stack.is_some() || had_ended != (self.exit.is_some(), self.failure.is_some())
    }

    fn measure(&mut self, status: &RankStatus, step: Duration) {
        self.activity.wait(step);
        self.writing.wait(step);
        if let Some(writes) = status.writes {
            let is_pytorch = self.pythons().next().is_some();
            self.writing.count(writes, is_pytorch);
        }
        let Some(work) = &status.work else { return };
        let own: Vec<_> = self.own_processes().collect();
        let trainers: Vec<_> = self.pythons().filter_map(|python| python.state.thread).collect();
        let innermost = self.stack.as_ref().and_then(|(frames, _)| frames.first());
        let context = activity::Context {
            own: &own,
            trainers: &trainers,
            quiet: (self.progress.0 > 0).then_some(self.quiet),
            waits_for_gpu: self.gpu().is_some_and(|(state, _)| state == GpuState::Blocked)
                || (self.is_in_one_call() && innermost.is_some_and(Frame::waits_for_gpu)),
        };
        self.activity.measure(work.clone(), context);
        self.writing.note(self.activity.saved);
    }

    fn gpu(&self) -> Option<(GpuState, Option<bool>)> {
        let mut all = self.pythons().filter_map(PythonWatch::gpu);
        // Several processes have no one state.
        all.next().filter(|_| self.exit.is_none() && all.next().is_none())
    }

    /// Whether it would serve a request for its flight records, and has not yet.
    pub fn can_dump(&self) -> bool {
        let runs = self.exit.is_none() && self.activity.stopped.is_none();
        runs && self.call_sites.is_none() && self.pythons().any(PythonWatch::can_dump)
    }

    /// Its sources that have recorded anything.
    pub fn sources_in_use(&self) -> impl Iterator<Item = Source> {
        self.sources().filter(|source| source.counters().0 > 0).map(CollectiveSource::source)
    }

    fn is_in_one_call(&self) -> bool {
        self.pythons().any(PythonWatch::is_in_one_call)
    }

    /// While it `is_being_stopped`, what it has left behind is measured too.
    pub fn needs_measuring(&self, is_being_stopped: bool) -> bool {
        let is_evidence = self.exit.is_none() && !is_dismissed(self.sight);
        (is_evidence || is_being_stopped) && self.activity.is_due()
    }

    /// The processes whose writes to count, if that is due or needed `now`.
    pub fn writers(&self, now: bool) -> Option<Vec<u32>> {
        let pids = || self.own_processes().collect::<BTreeSet<_>>().into_iter().collect();
        (self.exit.is_none() && (now || self.writing.is_due())).then(pids)
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving().is_some()
    }

    /// What decides how it is stopped after a fault.
    pub fn stop_state(&self) -> StopState {
        let comms = self.sources().flat_map(|source| source.read(&|_| false, false));
        let (on_host, on_gpu): (Vec<_>, Vec<_>) =
            comms.filter(|comm| !comm.closed).partition(|it| it.source.capabilities().is_on_host);
        let [waits_on_host, has_unfinished] = [&on_host, &on_gpu].map(|comms| {
            comms.iter().filter_map(|comm| comm.position.as_ref()).any(|it| it.oldest().is_some())
        });
        // A host runs ahead of its GPU, so only a host that spins in one call is known to wait for it.
        let waits_for_gpu = match self.pythons().next() {
            Some(_) => !on_gpu.is_empty() && self.is_in_one_call() && self.activity.is_main_running,
            None => has_unfinished,
        };
        let has_ended = self.pythons().any(PythonWatch::has_ended);
        let is_own_end = self
            .failure
            .as_ref()
            .map_or(self.leaving() == Some(Leaving::Exiting), |it| it.symptom.is_none());
        let has_trouble = self.readers().any(|page| page.trouble().is_some());
        let is_since_collective = |since: &Duration| *since < self.quiet + PROGRESS_LAG;
        StopState {
            has_exited: self.exit.is_some() && self.sight != Sight::Pooled,
            handles_sigterm: self.activity.handles_sigterm(),
            is_in_exit_handlers: has_ended && is_own_end,
            is_in_collective: waits_on_host
                || has_unfinished
                || has_trouble
                || has_ended && !is_own_end,
            is_blocked: waits_on_host || waits_for_gpu,
            since_write: self
                .writing
                .since_some
                .filter(is_since_collective)
                .filter(|_| self.progress.0 > 0),
            since_large_write: self.writing.since_much,
            idle: self.activity.idle,
            no_data: self.activity.no_data,
        }
    }

    /// The processes to read a stack from, best first, unless a recent one is at hand.
    pub fn needs_stack(&self) -> Option<Vec<u32>> {
        let stale = self
            .stack
            .as_ref()
            .is_none_or(|(_, age)| *age >= STACK_LIFE && !is_dismissed(self.sight));
        (stale && self.exit.is_none()).then(|| self.own_processes().collect())
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn evidence(&self, wants_history: impl Fn(&str) -> bool, with_times: bool) -> RankEvidence {
        let process = match (self.exit, self.activity.stopped) {
            (Some((exit, since)), _) => Process::Exited { exit, since },
            (None, Some(since)) => Process::Stopped { since },
            (None, None) if self.needs_measuring(false) && self.activity.is_overdue() => {
                Process::Unknown
            }
            (None, None) => Process::Running,
        };
        let mut comms: Vec<_> =
            self.sources().flat_map(|source| source.read(&wants_history, with_times)).collect();
        // Only a stall needs these, and a large job's reports should stay small.
        let is_still = self.quiet >= activity::PERIOD;
        let timed = || self.pythons().filter(|_| is_still);
        for comm in &mut comms {
            comm.timeout = timed().filter_map(|python| python.timeout(comm)).max();
        }
        let (gpu, nccl_is_finished) = self.gpu().filter(|_| is_still).unzip();
        let mut recorded = self.pythons().filter(|it| it.recorders().next().is_some()).peekable();
        RankEvidence {
            process,
            failure: self.failure.clone(),
            quiet: self.quiet,
            idle: self.activity.idle,
            silent: self.activity.silent,
            inactive: self.activity.inactive,
            operations: self.progress.0,
            in_debugger: self.in_debugger || self.activity.is_traced,
            wrote_files: self.wrote_files,
            longest_timeout: timed().filter_map(|python| python.state.longest_timeout).max(),
            outside_collectives: recorded.peek().is_some()
                && recorded.all(PythonWatch::is_outside_collectives),
            gpu,
            nccl_is_finished: nccl_is_finished.flatten(),
            leaving: self.leaving(),
            comms,
            workers: self.workers.clone(),
            call_sites: self.call_sites.clone().unwrap_or_default(),
            has_untold_call_sites: self.can_dump(),
            stack: self.stack.as_ref().map(|(frames, _)| frames.clone()),
            clues: self.clues.concat(),
            step: self.hints.step,
            phase: self.hints.phase.clone(),
            ..RankEvidence::default()
        }
    }

    /// The end of a program is the rank's only if nothing runs after it: not a wrapper's next step,
    /// and not the trainer whose child it is.
    fn leaving(&self) -> Option<Leaving> {
        if self.exit.is_some() || !matches!(self.sight, Sight::Own | Sight::Wrapped) {
            return None;
        }
        let first = self.pythons().find(|python| Some(python.state.pid) == self.pid);
        if let Some(first) = first.filter(|_| self.sight == Sight::Own) {
            return first.state.leaving;
        }
        let mut running = self.pythons().filter(|python| !python.has_ended()).peekable();
        let is_destroying =
            running.peek().is_some() && running.all(|python| python.state.leaving.is_some());
        is_destroying.then_some(Leaving::Destroying)
    }

    fn find_files(&mut self) {
        self.in_debugger = false;
        for path in files_in(&self.dir) {
            let extension = path.extension().unwrap_or_default();
            self.in_debugger |= extension == IN_DEBUGGER;
            self.wrote_files |= extension == WROTE_FILES;
            if extension == python::EXTENSION {
                self.pythons.entry(path.clone()).or_insert_with(|| Some(PythonWatch::new(path)));
            } else if extension == rankwarden_page::EXTENSION && !self.pages.contains_key(&path) {
                match PageReader::open(&path) {
                    Ok(reader) => _ = self.pages.insert(path, Some(reader)),
                    // It is still being made.
                    Err(ReadError::NotAPage) => {}
                    Err(error) => {
                        tracing::warn!(
                            "cannot read {}, so this rank is not watched: {error}",
                            path.display()
                        );
                        self.pages.insert(path, None);
                    }
                }
            }
        }
    }

    fn retire_pythons(&mut self) {
        let is_followed = |old: &PythonWatch| self.pythons().any(|new| old.is_followed_by(new));
        let followed: Vec<_> =
            self.pythons.values().map(|python| python.as_ref().is_some_and(is_followed)).collect();
        self.pythons
            .values_mut()
            .zip(followed)
            .for_each(|(python, followed)| _ = python.take_if(|_| followed));
    }

    fn pythons(&self) -> impl Iterator<Item = &PythonWatch> {
        self.pythons.values().flatten()
    }

    fn readers(&self) -> impl Iterator<Item = &PageReader> {
        self.pages.values().flatten()
    }

    /// The processes that communicate, then the one that was started, which may be a wrapper.
    pub fn own_processes(&self) -> impl Iterator<Item = u32> {
        let pythons = self.pythons().map(|python| python.state.pid);
        let all = self.readers().map(PageReader::pid).chain(pythons).chain(self.pid);
        all.filter(|_| self.sight != Sight::Pooled)
    }

    fn sources(&self) -> impl Iterator<Item = &dyn CollectiveSource> {
        let recorders = self.pythons().flat_map(PythonWatch::recorders);
        let pages = self.readers().map(|page| page as &dyn CollectiveSource);
        pages.chain(recorders.map(|recorder| recorder as &dyn CollectiveSource))
    }

    fn read_progress(&self) -> (u64, u64) {
        let counters = self.sources().map(CollectiveSource::counters);
        counters.fold((0, 0), |sum, one| (sum.0.wrapping_add(one.0), sum.1.wrapping_add(one.1)))
    }

    fn find_failure(&self, output: Option<&str>, status: &RankStatus) -> Option<Failure> {
        let secrets = &status.secrets;
        let Some((exit, _)) = self.exit else {
            // The failure of a child is its parent's to deal with.
            let python = self.pythons().find(|python| Some(python.state.pid) == self.pid)?;
            // Its launcher may have begun to end it since that was last looked at.
            let until =
                if let Sight::Dismissed(at) = self.sight { Some(at) } else { status.seen_until };
            let is_own = until.is_none_or(|at| python.ended_before(at));
            return python.failure(secrets).filter(|_| is_own);
        };
        if exit == Exit::SUCCESS {
            return None;
        }
        let is_launchers = matches!(self.sight, Sight::StandIn | Sight::Pooled);
        let of_launcher = || is_launchers.then(|| launchers_error(output.unwrap_or_default()));
        if let Some(message) = status.start_error.clone().or_else(of_launcher) {
            return Some(Failure { message, cause: Some(Cause::Unknown), ..Failure::default() });
        }
        // What a rank printed says nothing about a signal that struck it.
        let by_itself = exit.signal().is_none_or(|signal| signal == Signal::ABORT.as_raw());
        let printed = || rankwarden_evidence::last_error(output.filter(|_| by_itself)?);
        let failure = self.pythons().find_map(|python| python.failure(secrets)).or_else(printed);
        let is_mute = self.sight == Sight::Unheard && by_itself && failure.is_none();
        let (symptom, cause, unnamed) = match self.readers().find_map(PageReader::trouble) {
            Some(Trouble::Nan) if by_itself => (None, Some(Cause::Nan), "NaN in a send buffer"),
            Some(Trouble::Symptom(it)) if by_itself => (Some(it), None, "a communication error"),
            _ if is_mute => {
                return Some(Failure { cause: Some(Cause::Unknown), ..Failure::default() });
            }
            _ => return failure,
        };
        let unnamed = || Failure { message: unnamed.into(), ..Failure::default() };
        Some(Failure { symptom, cause, ..failure.unwrap_or_else(unnamed) })
    }
}

fn is_dismissed(sight: Sight) -> bool {
    matches!(sight, Sight::Dismissed(_))
}

/// A launcher may end with a table, or with its parser's complaint and no exception.
fn launchers_error(output: &str) -> String {
    let mut lines = output.lines().rev().map(str::trim).filter(|line| !line.is_empty());
    let error = lines.clone().find(|line| line.contains("Error:") || line.contains("error:"));
    let line = error.or(lines.next()).unwrap_or_default();
    rankwarden_evidence::failure(line.trim_end_matches(':'), Vec::new()).message
}

#[cfg(test)]
mod tests {
    use Leaving::{Destroying, Exiting, Teardown};

    use super::*;

    #[test]
    fn an_exception_counts_once_its_launcher_is_known_not_to_have_caused_it() {
        let dir = tempfile::tempdir().unwrap();
        let state = r#"{"pid": 7, "ended_at": 5, "exception": {"text": "KeyError", "frames": []}}"#;
        std::fs::write(dir.path().join("7.python"), state).unwrap();
        let mut watch = RankWatch::new(dir.path().into());
        for (sight, seen_until, want) in [
            (Sight::Own, Some(4.), false),
            (Sight::Dismissed(4.5), Some(6.), false),
            (Sight::Own, Some(6.), true),
            (Sight::Own, None, true),
        ] {
            let status = RankStatus { pid: Some(7), sight, seen_until, ..Default::default() };
            watch.update(&status, Duration::ZERO);
            assert_eq!(watch.failure.is_some(), want, "{sight:?} {seen_until:?}");
        }
    }

    #[test]
    fn only_the_end_of_the_ranks_last_program_is_its_exit() {
        let exiting = |pid| format!(r#"{{"pid": {pid}, "leaving": "exiting", "ended_at": 1}}"#);
        let destroying = |pid| format!(r#"{{"pid": {pid}, "leaving": "destroying"}}"#);
        let last_step = |pid| format!(r#"{{"pid": {pid}, "leaving": "teardown"}}"#);
        let training = |pid| format!(r#"{{"pid": {pid}}}"#);
        for (case, sight, states, want) in [
            ("alone", Sight::Own, vec![exiting(7)], Some(Exiting)),
            ("in a script", Sight::Own, vec![exiting(8)], None),
            ("launcher in a script", Sight::Wrapped, vec![exiting(7)], None),
            ("launcher still runs", Sight::StandIn, vec![exiting(7)], None),
            ("told to end", Sight::Dismissed(0.0), vec![exiting(7)], None),
            ("a child exits", Sight::Own, vec![training(7), exiting(8)], None),
            ("a child destroys", Sight::Own, vec![training(8), destroying(9)], None),
            ("destroys in a script", Sight::Own, vec![destroying(8)], Some(Destroying)),
            ("its last step", Sight::Own, vec![last_step(7)], Some(Teardown)),
            ("a wrapper may have more to do", Sight::Own, vec![last_step(8)], Some(Destroying)),
        ] {
            let dir = tempfile::tempdir().unwrap();
            for (number, state) in states.iter().enumerate() {
                std::fs::write(dir.path().join(format!("{number}.python")), state).unwrap();
            }
            let mut watch = RankWatch::new(dir.path().into());
            watch.update(&RankStatus { pid: Some(7), sight, ..Default::default() }, Duration::ZERO);
            assert_eq!(watch.evidence(|_| false, false).leaving, want, "{case}");
        }
    }
}
