//! Events found in a job's log, before they are assigned to ranks.

use std::sync::Arc;

use rankwarden_protocol::{Exit, Frame, Rank, TimedOut};

use super::activity::Activity;
use super::clock::Timestamp;
use super::line::{Line, Writer};
use super::rule::{Meaning, Rule};

/// The most bytes that are kept of an event's line.
pub const MAX_TEXT: usize = 400;

/// What a log format makes of a line.
pub enum Parsed {
    /// A part of a longer message. The next `lookahead` lines are read, with or without a trigger.
    Part { lookahead: u32 },
    /// A fact about a process. The same line may also be an error.
    Statement(Writer, EventKind),
    /// An error. The log rules add its meaning.
    Error(Writer, LoggedError),
}

impl Parsed {
    pub fn fatal(line: &Line, kind: ErrorKind) -> Self {
        let error = LoggedError { severity: Severity::Fatal, kind, ..LoggedError::default() };
        Self::Error(line.who.clone(), error)
    }
}

/// The lines of one attempt, from one pod or host, in one file.
#[derive(Debug, Default)]
pub struct Segment {
    pub file: String,
    /// The pod or host that a collector names.
    pub origin: Option<String>,
    /// How many attempts follow it in the same file.
    pub followers: usize,
    /// Whether another comes before it there.
    pub follows: bool,
    pub first: Option<Timestamp>,
    pub last: Option<Timestamp>,
    pub events: Vec<Event>,
    pub activity: Activity,
}

impl Segment {
    /// An empty segment from the same place.
    pub fn next(&self) -> Self {
        Self { file: self.file.clone(), origin: self.origin.clone(), ..Self::default() }
    }

    /// Whether it shows nothing but that a program starts.
    pub fn only_starts(&self) -> bool {
        let Activity { work, finish, error_lines, .. } = &self.activity;
        let is_start = |it: &Event| it.is_start() || matches!(it.kind, EventKind::Output);
        let is_idle = work.is_none() && finish.is_none();
        is_idle && error_lines.is_empty() && self.events.iter().all(is_start)
    }
}

/// How far a job had come at some line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    pub steps: u64,
    /// Those of them that a progress bar showed.
    pub bar_steps: u64,
}

impl Mark {
    /// Two new steps show that the job went on; one may have been in a buffer.
    pub fn is_outlived(self, later: Self) -> bool {
        later.steps >= self.steps + 2
    }

    /// Whether steps of one kind come before and after it. Standard output that was appended to standard
    /// error does not show that, as bars are on one and other steps on the other.
    pub fn is_amid_steps(self, later: Self) -> bool {
        match self.bar_steps {
            0 => Self::default().is_outlived(self) && self.is_outlived(later),
            _ => self.is_outlived_by_bar(later),
        }
    }

    /// The same as [`Self::is_outlived`], by the steps of progress bars alone.
    pub fn is_outlived_by_bar(self, later: Self) -> bool {
        later.bar_steps >= self.bar_steps + 2
    }
}

#[derive(Debug)]
pub struct Event {
    pub line: u64,
    pub text: String,
    pub at: Option<Timestamp>,
    pub who: Writer,
    pub kind: EventKind,
    pub mark: Mark,
    /// That of the report which it comes from.
    pub advice: Option<String>,
}

#[derive(Debug)]
pub enum EventKind {
    /// A rank wrote something.
    Output,
    /// A rank, or its launcher, says how large the job is.
    WorldSize { world: u32 },
    /// NCCL built a communicator. `who.member` is the process's rank in it.
    Comm { size: u32, bus: Option<String> },
    /// The address of `who.host`.
    Address(String),
    /// A launcher's command line.
    Launch { nodes: Option<u32>, per_node: u32, node: Option<u32> },
    /// A launcher or a server starts, or starts its ranks again.
    Restart,
    /// A launcher ends the process `who.pid`.
    Signalled,
    /// A launcher reports that a rank failed.
    Exit(Exit),
    /// The same from a report of the rules file. It becomes `Exit` or `Cleanup` when the run is settled.
    Reported(Exit),
    /// A launcher reports a rank that was ended from outside, or for another's failure.
    Cleanup,
    /// A launcher's last report on a failed run.
    FinalReport,
    /// The job has done its work.
    Finished,
    /// A server begins an orderly stop.
    Shutdown,
    /// These ranks are waited for. With `in_group`, they are numbered within a process group.
    Late { ranks: Vec<Rank>, in_group: bool },
    /// Slurm reports how tasks ended.
    Tasks { tasks: Vec<u32>, exit: Exit, out_of_memory: bool },
    /// Slurm begins to end all tasks.
    Teardown,
    /// A watchdog has given up on a collective.
    TimedOut(TimedOut),
    /// A group's counters, and the collective that failed in it.
    Progress { group: String, failed: Option<u64>, enqueued: i64, completed: i64 },
    /// How many parameters the rank's model has.
    Parameters(u64),
    /// The outermost frame of a script's stack that names no exception. A library's exception hook may print
    /// a crash like that, and a healthy job may print its stack.
    Stack(Frame),
    /// An error message.
    Error(LoggedError),
}

#[derive(Debug, Default)]
pub struct LoggedError {
    pub rule: Option<Arc<Rule>>,
    pub severity: Severity,
    pub kind: ErrorKind,
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// Whether training was seen to go on afterwards.
    pub outlived: bool,
    /// Whether a launcher raised it, and no rank.
    pub by_launcher: bool,
    /// Whether it was raised while the one before it was being handled.
    pub chained: bool,
    /// Whether its traceback begins in the program's main module, so that nothing can have caught it.
    pub is_uncaught: bool,
    /// Whether a logger or a parent process has put its prefix on it.
    pub is_logged: bool,
    /// Whether healthy jobs print it too, as a warning or while they exit.
    pub is_noise: bool,
    /// Whether a launcher's report repeats it.
    pub is_quoted: bool,
    /// Whether another rank has printed it for the one that raised it.
    pub is_relayed: bool,
}

/// How sure it is that an error ended its process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Severity {
    /// A line that only mentions it.
    #[default]
    Mention,
    /// A warning of NCCL's or of a kernel's.
    Warning,
    /// An exception, which may have been caught.
    Raised,
    /// An uncaught exception or an abort.
    Fatal,
}

/// How an error was reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ErrorKind {
    /// A line in the program's own words.
    #[default]
    Message,
    /// An exception or a panic.
    Exception,
    /// An abort of native code.
    Abort,
    /// A failed operation, for which the backend aborts later.
    Operation,
    /// The announcement of that abort. The program may print much before it happens.
    DelayedAbort,
}

impl LoggedError {
    /// Whether a scheduler or a signal has ended the job from outside.
    pub fn is_termination(&self) -> bool {
        use Meaning::{Evicted, Interrupted, Terminated, TimeLimit};
        matches!(self.means(), Evicted | TimeLimit | Terminated | Interrupted)
    }

    /// Whether a scheduler reports that the OOM killer has acted.
    pub fn is_oom_kill(&self) -> bool {
        self.rule.as_ref().is_some_and(|rule| rule.fatal && rule.means == Meaning::HostMemory)
    }

    pub fn means(&self) -> Meaning {
        self.rule.as_ref().map_or(Meaning::Crashed, |rule| rule.means)
    }
}

impl Event {
    pub fn error(&self) -> Option<&LoggedError> {
        match &self.kind {
            EventKind::Error(error) => Some(error),
            _ => None,
        }
    }

    /// Whether a launcher or a scheduler reports the end of ranks.
    pub fn is_ending(&self) -> bool {
        use EventKind::{Cleanup, Exit, Reported, Tasks};
        matches!(self.kind, Exit(_) | Reported(_) | Cleanup | Tasks { .. })
            || self.error().is_some_and(LoggedError::is_termination)
    }

    /// Whether it shows that a process has died of a failure.
    pub fn is_death(&self) -> bool {
        match &self.kind {
            EventKind::Exit(exit) | EventKind::Reported(exit) | EventKind::Tasks { exit, .. } => {
                exit.signal() != Some(15)
            }
            EventKind::Error(error) => {
                let is_fatal = error.is_uncaught || error.severity == Severity::Fatal;
                is_fatal && !error.outlived && !error.is_termination()
            }
            _ => false,
        }
    }

    pub fn is_fatal(&self) -> bool {
        self.is_ending() || self.error().is_some_and(|error| error.severity == Severity::Fatal)
    }

    /// The rank or node number in a start-up event, and whether it is a launcher's.
    pub fn starter(&self) -> Option<(u32, bool)> {
        match self.kind {
            EventKind::WorldSize { .. } => Some((self.who.rank?, false)),
            EventKind::Comm { .. } => Some((self.who.member?, false)),
            EventKind::Launch { node, .. } => Some((node?, true)),
            _ => None,
        }
    }

    pub fn is_start(&self) -> bool {
        use EventKind::{Comm, Launch, Restart, WorldSize};
        matches!(self.kind, WorldSize { .. } | Comm { .. } | Launch { .. } | Restart)
    }
}
