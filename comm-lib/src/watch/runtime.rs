//! What a communicator shares with those that are split off from it. Its threads end with it.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, Weak};

use rankwarden_page::{Page, Trouble};
use rankwarden_protocol::{Fault, FaultKind, Injector};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::alarm::AlarmState;
use super::monitor::{self, Monitor};
use super::{Tracker, watchdog};
use crate::net::wire::{self, Request};
use crate::net::{self, Endpoint};
use crate::record::{Dump, Recorder};
use crate::sync::{Latch, lock, spawn, within};
use crate::{Config, Error, log};

pub struct Runtime {
    pub config: Config,
    pub endpoint: Arc<Endpoint>,
    pub injector: Injector,
    pub monitor: Monitor,
    pub(super) recorder: Recorder,
    /// A job goes on without one, unwatched.
    pub(super) page: Option<Arc<Page>>,
    pub(super) alarms: Mutex<HashMap<u64, Arc<AlarmState>>>,
    /// `None` on TCP.
    nccl_version: Option<String>,
    trackers: Mutex<Vec<Weak<Tracker>>>,
    has_trouble: AtomicBool,
    poisoned: Mutex<Option<Error>>,
    is_poisoned: AtomicBool,
    stopped: Arc<Latch>,
}

impl Runtime {
    /// Connects to the other ranks, and starts the threads.
    pub fn start(config: &Config, nccl_version: Option<String>) -> Result<Arc<Self>, Error> {
        config.check()?;
        let backend =
            nccl_version.as_ref().map_or("tcp".into(), |version| format!("nccl-{version}"));
        log::once(log::info, format!("backend={backend} {config}"));
        let pipe = config.dump_pipe.as_ref().map(|prefix| watchdog::open_pipe(prefix, config.rank));
        let pipe = pipe.transpose()?;
        make_room_for_sockets(config.world_size);
        let page = config.page_dir.as_deref().and_then(page_in);
        // Without a launcher a page serves only the transport's traces, which NCCL keeps to itself.
        let private = || Page::private().ok().map(Arc::new);
        let page = page.or_else(|| nccl_version.is_none().then(private)?);
        let endpoint = net::connect_all(config).inspect_err(|error| {
            page.as_ref().inspect(|page| page.set_trouble(error.trouble()));
        })?;
        let runtime = Arc::new(Self {
            config: config.clone(),
            endpoint: Arc::new(endpoint),
            injector: Injector::new(&config.faults, config.rank, config.attempt),
            monitor: Monitor::default(),
            recorder: Recorder::new(config.recorder_size, config.timing),
            page,
            alarms: Mutex::default(),
            nccl_version,
            trackers: Mutex::default(),
            has_trouble: AtomicBool::new(false),
            poisoned: Mutex::default(),
            is_poisoned: AtomicBool::new(false),
            stopped: Arc::default(),
        });
        runtime.start_threads(pipe).map_err(Error::system("start the watchdog"))?;
        Ok(runtime)
    }

    fn start_threads(self: &Arc<Self>, pipe: Option<std::fs::File>) -> io::Result<()> {
        let handles = || (Arc::downgrade(self), self.stopped.clone());
        let (runtime, stopped) = handles();
        spawn("watchdog", move || watchdog::run(&runtime, &stopped, pipe))?;
        if let Some(limit) = self.config.heartbeat_timeout {
            let (runtime, stopped) = handles();
            spawn("monitor", move || monitor::run(&runtime, &stopped, limit))?;
        }
        let runtime = Arc::downgrade(self);
        self.endpoint.serve(move |request, caller| {
            runtime.upgrade().map(|runtime| runtime.answer(request, caller));
        })
    }

    fn answer(self: Arc<Self>, request: Request, mut caller: TcpStream) -> io::Result<()> {
        match request {
            Request::Alarm(alarm) => self.handle_alarm(alarm, caller),
            Request::Question(question) => {
                // A rank that has dropped the communicator does not reply.
                let tracker = self.tracker(question.group).ok_or(io::ErrorKind::NotFound)?;
                let answer = question.answer(&lock(&tracker.state).queue);
                wire::send(&mut caller, self.endpoint.job, &answer)
            }
            Request::Data { .. } => Ok(()),
        }
    }

    /// Begins to watch a communicator, which may have failed elsewhere while it was being made here.
    pub(super) fn register(&self, tracker: &Arc<Tracker>) {
        let mut trackers = lock(&self.trackers);
        trackers.retain(|tracker| tracker.strong_count() > 0);
        trackers.push(Arc::downgrade(tracker));
        drop(trackers);
        let alarm_state = lock(&self.alarms).get(&tracker.group.id).cloned();
        alarm_state.inspect(|alarm_state| tracker.fail_on_alarm(&alarm_state.alarm));
    }

    pub(super) fn trackers(&self) -> Vec<Arc<Tracker>> {
        lock(&self.trackers).iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn tracker(&self, group: u64) -> Option<Arc<Tracker>> {
        self.trackers().into_iter().find(|tracker| tracker.group.id == group)
    }

    /// Tells the launcher whether an exit that follows is due to a communication error.
    pub fn set_trouble(&self, trouble: Option<Trouble>) {
        self.has_trouble.store(trouble.is_some(), Relaxed);
        self.page.as_ref().inspect(|page| page.set_trouble(trouble));
    }

    pub(super) fn set_first_trouble(&self, trouble: Trouble) {
        if !self.has_trouble.load(Relaxed) {
            self.set_trouble(Some(trouble));
        }
    }

    /// All communicators share one stream. Once an operation on it has failed, and until the program
    /// has been told, whatever follows may be working on garbage, and so fails too.
    pub(super) fn poison(&self, error: Option<Error>) {
        let mut poisoned = lock(&self.poisoned);
        self.is_poisoned.store(error.is_some(), SeqCst);
        *poisoned = error;
    }

    pub(super) fn poisoned(&self) -> Option<Error> {
        self.is_poisoned.load(SeqCst).then(|| lock(&self.poisoned).clone()).flatten()
    }

    /// Logs a fault that has fired.
    pub fn announce(&self, fired: Option<(FaultKind, &Fault)>) -> Option<FaultKind> {
        let (kind, fault) = fired?;
        log::warn(&format!("injected the fault {fault}"));
        Some(kind)
    }

    /// Writes the flight record, or gives up at the deadline.
    pub fn dump(self: &Arc<Self>, reason: &str) -> io::Result<()> {
        let (this, reason) = (self.clone(), reason.to_owned());
        let written = within(self.config.dump_timeout, "dump", move || {
            let trackers = this.trackers();
            let dump = Dump {
                rank: this.config.rank,
                reason,
                nccl_version: this.nccl_version.clone(),
                timeout: this.config.timeout,
                records: this.recorder.records(),
                groups: trackers.iter().map(|tracker| tracker.status()).collect(),
                traces: trackers.iter().filter_map(|tracker| tracker.trace()).collect(),
            };
            // A writer that hangs must not keep communicators alive.
            let writer = this.config.dump_writer.clone();
            drop((this, trackers));
            writer.write(&dump)
        });
        written.unwrap_or_else(|| Err(io::Error::other("the writer did not finish in time")))
    }

    /// Dumps, and returns the outcome as the end of a log message.
    pub(super) fn dump_and_describe(self: &Arc<Self>, reason: &str) -> String {
        let place = self.config.dump_writer.destination(self.config.rank);
        match self.dump(reason) {
            Ok(()) => format!("; the flight record is in {place}"),
            Err(error) => format!("; cannot write the flight record to {place}: {error}"),
        }
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.stopped.open();
        self.endpoint.close();
    }
}

/// Rank 0 has a socket for each rank while they meet, and an all-to-all on TCP has two.
fn make_room_for_sockets(ranks: u32) {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < 4 * u64::from(ranks)) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    }
}

/// The process has one page, however often it connects.
fn page_in(dir: &Path) -> Option<Arc<Page>> {
    static PAGES: Mutex<BTreeMap<PathBuf, Arc<Page>>> = Mutex::new(BTreeMap::new());
    let mut pages = lock(&PAGES);
    if !pages.contains_key(dir) {
        let page = Page::create(dir).ok()?;
        page.set_source(rankwarden_protocol::Source::CommLib);
        pages.insert(dir.to_owned(), Arc::new(page));
    }
    pages.get(dir).cloned()
}
