//! All that the agent knows of one rank: its sources of collectives, its Python shim and its process.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rankwarden_protocol::{
    CallSite, Clue, Exit, Failure, Frame, GpuState, Leaving, Process, RankEvidence, Source,
    ThreadStack,
};

use super::activity::{self, Activity};
use super::hints::Hints;
use super::python::{self, PythonWatch};
use super::recovery::Condition;
use super::scanning::Scanning;
use super::sources::{CollectiveSource, FileSources};
use super::stopping::StopState;
use super::writing::Writing;
use super::{dumps, failure};
use crate::files_in;
use crate::link::Observation;
use crate::registry::RankProcess;

/// A stack that is still wanted is read again when it is this old.
const STACK_LIFE: Duration = Duration::from_secs(5);
/// A collective shows this much later than it was issued, at most.
const PROGRESS_LAG: Duration = Duration::from_millis(600);
/// The extensions of the shim's empty files: see `shim/_rankwarden/markers.py`.
const IN_DEBUGGER: &str = "debugger";
const WROTE_FILES: &str = "wrote";

#[derive(Default)]
pub struct RankWatch {
    process: RankProcess,
    files: FileSources,
    /// `None` for a process that another has followed.
    pythons: BTreeMap<PathBuf, Option<PythonWatch>>,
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
    pub fn new(process: RankProcess) -> Self {
        // Its exit is news to the first update.
        Self { process: RankProcess { exit: None, ..process }, ..Self::default() }
    }

    /// Takes in what happened in the last `step`, and returns whether it is worth a report now.
    pub fn update(
        &mut self,
        process: &RankProcess,
        found: &Observation,
        scanning: &Scanning,
        step: Duration,
    ) -> bool {
        // A rank that comes to stand for its command can follow one exit with another.
        let exit_of = |it: &RankProcess| it.exit.map(|(exit, _)| exit);
        let had_exited = self.process.exit.is_some() && exit_of(&self.process) == exit_of(process);
        let (had_failed, was_leaving) = (self.failure.is_some(), self.leaving());
        if self.process.pid != process.pid {
            (self.activity, self.stack) = Default::default();
        }
        self.process.clone_from(process);
        self.find_files();
        // A heartbeat that the rank's parent has ended says nothing about the GIL.
        let without_beat = if self.is_terminated() { Duration::ZERO } else { step };
        for python in self.pythons.values_mut().flatten() {
            python.update(without_beat, process.exit.is_some());
        }
        self.retire_pythons();

        let secrets = &scanning.secrets;
        self.quiet += step;
        self.measure(found, step);
        self.stack = match &found.stack {
            Some(frames) => Some((secrets.redacted(frames), Duration::ZERO)),
            None => self.stack.take().map(|(frames, age)| (frames, age + step)),
        };
        if let Some(workers) = &found.workers {
            self.workers = secrets.redacted(workers);
        }
        if self.call_sites.is_none() && self.pythons().any(|it| it.state.has_served_request) {
            let sites = dumps::call_sites(&process.dir, process.rank);
            self.call_sites = Some(secrets.redacted(&sites));
        }
        if self.hints.read(&process.dir, secrets) || self.leaving() != was_leaving {
            self.activity.restart_clocks();
        }
        let progress = self.read_progress();
        if std::mem::replace(&mut self.progress, progress) != progress {
            (self.quiet, self.activity, self.stack, self.workers, self.clues) = Default::default();
        }
        for clue in &mut self.clues[1] {
            clue.grow_older(step);
        }
        if !process.is_placeholder
            && (found.output.is_some() || found.clues.len() >= self.clues[1].len())
        {
            self.clues[1] = secrets.redacted(&found.clues);
        }
        if !had_exited {
            let output = self.output(found).map(|text| secrets.redact(text));
            let mut printed = None;
            if let Some(output) =
                output.as_ref().filter(|_| process.has_own_output && !self.is_terminated())
            {
                let scan = scanning.rules().scan_output(process.rank, output);
                (self.clues[0], printed) = (scan.clues, scan.failure);
            }
            self.failure = self.find_failure(&output.unwrap_or_default(), printed, scanning);
        }
        found.stack.is_some()
            || (had_exited, had_failed) != (process.exit.is_some(), self.failure.is_some())
    }

    /// The end of its output, where that was asked for.
    pub fn output<'a>(&'a self, found: &'a Observation) -> Option<&'a str> {
        self.process.logged_output.as_deref().or(found.output.as_deref())
    }

    fn is_terminated(&self) -> bool {
        self.process.terminated_at.is_some()
    }

    /// Whether it has failed, is about to, or is being ended by its parent.
    pub fn is_failing(&self) -> bool {
        self.process.has_failed() || self.failure.is_some() || self.is_terminated()
    }

    pub fn condition(&self) -> Condition {
        Condition {
            is_ending: self.process.exit.is_some() || self.is_terminated(),
            has_raised: self.failure.is_some(),
            is_command: self.process.is_last_step,
            is_in_collective: self.stop_state().is_in_collective,
            quiet: self.quiet,
        }
    }

    /// The threads that train, where the shim tells them.
    pub fn trainers(&self) -> Vec<u32> {
        self.pythons().filter_map(|python| python.state.thread).collect()
    }

    fn measure(&mut self, found: &Observation, step: Duration) {
        self.activity.wait(step);
        self.writing.wait(step);
        if let Some(writes) = found.writes {
            let is_pytorch = self.pythons().next().is_some();
            self.writing.count(writes, is_pytorch);
        }
        let Some(work) = &found.work else { return };
        let own: Vec<_> = self.own_processes().collect();
        let trainers = self.trainers();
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
        all.next().filter(|_| self.process.exit.is_none() && all.next().is_none())
    }

    /// Whether it would serve a request for its flight records, and has not yet.
    pub fn can_dump(&self) -> bool {
        let runs = self.process.exit.is_none() && self.activity.stopped.is_none();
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
        let is_evidence = self.process.exit.is_none() && !self.is_terminated();
        (is_evidence || is_being_stopped) && self.activity.is_due()
    }

    /// The processes whose writes to count, if that is due or needed `now`.
    pub fn writers(&self, now: bool) -> Option<Vec<u32>> {
        let pids = || self.own_processes().collect::<BTreeSet<_>>().into_iter().collect();
        (self.process.exit.is_none() && (now || self.writing.is_due())).then(pids)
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
        let has_trouble = self.sources().any(|source| source.trouble().is_some());
        let is_since_collective = |since: &Duration| *since < self.quiet + PROGRESS_LAG;
        StopState {
            has_exited: self.process.exit.is_some() && !self.process.is_placeholder,
            has_failed: self.process.exit.is_some_and(|(exit, _)| exit != Exit::Code(0))
                || self.failure.is_some() && !is_own_end,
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
            since_any_write: self.writing.since_some,
            since_large_write: self.writing.since_much,
            idle: self.activity.idle,
            no_data: self.activity.no_data,
        }
    }

    /// The processes to read a stack from, best first, unless a recent one is at hand.
    pub fn needs_stack(&self) -> Option<Vec<u32>> {
        let stale =
            self.stack.as_ref().is_none_or(|(_, age)| *age >= STACK_LIFE && !self.is_terminated());
        (stale && self.process.exit.is_none()).then(|| self.own_processes().collect())
    }

    pub fn dir(&self) -> &Path {
        &self.process.dir
    }

    pub fn evidence(&self, wants_history: impl Fn(&str) -> bool, with_times: bool) -> RankEvidence {
        let process = match (self.process.exit, self.activity.stopped) {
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
        if self.process.exit.is_some() || self.process.pid.is_none() || self.is_terminated() {
            return None;
        }
        let first = self.pythons().find(|python| Some(python.state.pid) == self.process.pid);
        if let Some(first) = first.filter(|_| self.process.is_last_step) {
            return first.state.leaving;
        }
        let mut running = self.pythons().filter(|python| !python.has_ended()).peekable();
        let is_destroying =
            running.peek().is_some() && running.all(|python| python.state.leaving.is_some());
        is_destroying.then_some(Leaving::Destroying)
    }

    fn find_files(&mut self) {
        self.in_debugger = false;
        for path in files_in(&self.process.dir) {
            let extension = path.extension().unwrap_or_default();
            self.in_debugger |= extension == IN_DEBUGGER;
            self.wrote_files |= extension == WROTE_FILES;
            if extension == python::EXTENSION {
                self.pythons.entry(path.clone()).or_insert_with(|| Some(PythonWatch::new(path)));
            } else {
                self.files.add(path);
            }
        }
    }

    fn retire_pythons(&mut self) {
        let is_followed = |old: &PythonWatch| self.pythons().any(|new| old.is_followed_by(new));
        let followed: Vec<_> =
            self.pythons.values().map(|python| python.as_ref().is_some_and(is_followed)).collect();
        for (python, is_followed) in self.pythons.values_mut().zip(followed) {
            if is_followed {
                *python = None;
            }
        }
    }

    fn pythons(&self) -> impl Iterator<Item = &PythonWatch> {
        self.pythons.values().flatten()
    }

    /// The processes that communicate, then the one that was started, which may be a wrapper.
    pub fn own_processes(&self) -> impl Iterator<Item = u32> {
        let pythons = self.pythons().map(|python| python.state.pid);
        let all =
            self.sources().filter_map(CollectiveSource::pid).chain(pythons).chain(self.process.pid);
        all.filter(|_| !self.process.is_placeholder)
    }

    fn sources(&self) -> impl Iterator<Item = &dyn CollectiveSource> {
        let recorders = self.pythons().flat_map(PythonWatch::recorders);
        self.files.iter().chain(recorders.map(|recorder| recorder as &dyn CollectiveSource))
    }

    fn read_progress(&self) -> (u64, u64) {
        let counters = self.sources().map(CollectiveSource::counters);
        counters.fold((0, 0), |sum, one| (sum.0.wrapping_add(one.0), sum.1.wrapping_add(one.1)))
    }

    /// `printed` is the error that its own output ends with.
    fn find_failure(
        &self,
        output: &str,
        printed: Option<Failure>,
        scanning: &Scanning,
    ) -> Option<Failure> {
        let RankProcess { pid, terminated_at, known_until, .. } = self.process;
        if self.process.exit.is_none() {
            // The failure of a child is its parent's to deal with.
            let python = self.pythons().find(|python| Some(python.state.pid) == pid)?;
            // Its parent may have begun to end it since that was last looked at.
            let is_own = terminated_at.or(known_until).is_none_or(|at| python.ended_before(at));
            return is_own.then(|| python.failure(scanning))?;
        }
        let raised = || self.pythons().find_map(|python| python.failure(scanning));
        let trouble = self.sources().find_map(CollectiveSource::trouble);
        failure::of_exit(&self.process, output, raised, printed, trouble)
    }
}

#[cfg(test)]
mod tests {
    use Leaving::{Destroying, Exiting, Teardown};

    use super::*;
    use crate::link::Settings;

    fn own() -> RankProcess {
        RankProcess { pid: Some(7), is_last_step: true, ..RankProcess::default() }
    }

    fn watch(dir: &Path, process: RankProcess) -> RankWatch {
        let process = RankProcess { dir: dir.into(), ..process };
        let mut watch = RankWatch::new(process.clone());
        watch.update(
            &process,
            &Observation::default(),
            &Scanning::new(Settings::default()),
            Duration::ZERO,
        );
        watch
    }

    #[test]
    fn an_exception_counts_once_its_launcher_is_known_not_to_have_caused_it() {
        let dir = tempfile::tempdir().unwrap();
        let state = r#"{"pid": 7, "ended_at": 5, "exception": {"text": "KeyError", "frames": []}}"#;
        std::fs::write(dir.path().join("7.python"), state).unwrap();
        for (terminated_at, known_until, want) in [
            (None, Some(4.), false),
            (Some(4.5), Some(6.), false),
            (None, Some(6.), true),
            (None, None, true),
        ] {
            let watch = watch(dir.path(), RankProcess { terminated_at, known_until, ..own() });
            assert_eq!(watch.failure.is_some(), want, "{terminated_at:?} {known_until:?}");
        }
    }

    #[test]
    fn only_the_end_of_the_ranks_last_program_is_its_exit() {
        let exiting = |pid| format!(r#"{{"pid": {pid}, "leaving": "exiting", "ended_at": 1}}"#);
        let destroying = |pid| format!(r#"{{"pid": {pid}, "leaving": "destroying"}}"#);
        let last_step = |pid| format!(r#"{{"pid": {pid}, "leaving": "teardown"}}"#);
        let training = |pid| format!(r#"{{"pid": {pid}}}"#);
        for (case, process, states, want) in [
            ("alone", own(), vec![exiting(7)], Some(Exiting)),
            ("in a script", own(), vec![exiting(8)], None),
            (
                "launcher in a script",
                RankProcess { is_last_step: false, ..own() },
                vec![exiting(7)],
                None,
            ),
            ("launcher still runs", RankProcess::default(), vec![exiting(7)], None),
            (
                "told to end",
                RankProcess { terminated_at: Some(0.), ..own() },
                vec![exiting(7)],
                None,
            ),
            ("a child exits", own(), vec![training(7), exiting(8)], None),
            ("a child destroys", own(), vec![training(8), destroying(9)], None),
            ("destroys in a script", own(), vec![destroying(8)], Some(Destroying)),
            ("its last step", own(), vec![last_step(7)], Some(Teardown)),
            ("a wrapper may have more to do", own(), vec![last_step(8)], Some(Destroying)),
        ] {
            let dir = tempfile::tempdir().unwrap();
            for (number, state) in states.iter().enumerate() {
                std::fs::write(dir.path().join(format!("{number}.python")), state).unwrap();
            }
            let watch = watch(dir.path(), process);
            assert_eq!(watch.evidence(|_| false, false).leaving, want, "{case}");
        }
    }
}
