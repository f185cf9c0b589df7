//! The launcher: starts the ranks of each attempt, passes their output and signals through, and
//! ends them. It starts nothing without an order, and needs no agent to keep ranks running.
//!
//! It can be a container's PID 1: it reaps whatever is left to it and handles its own signals.

pub(crate) mod assets;
mod attempt;
pub(crate) mod environment;
mod hardware;
pub(crate) mod inner;
mod inspect;
#[allow(unsafe_code)]
mod keeper;
mod lookout;
mod output;
mod procfs;
mod server;
mod signals;
mod sockets;
mod standby;
mod trees;

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

pub use keeper::keep_if_asked;
pub use lookout::{LOOKOUT_COMMAND, look_out};
use rankwarden_protocol::{Launcher, Order};
use rustix::process::Signal;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use self::attempt::Attempt;
use self::output::Output;
use self::server::Call;
use self::signals::Signals;
use self::standby::Standby;
use crate::SharedDir;
use crate::link::Status;

/// After its ranks have ended on a signal, the launcher stays this long for the agent to see it.
const LAST_WORDS: Duration = Duration::from_secs(2);
/// When the job is over, what the ranks left behind, such as a filter of their output, gets this
/// long to end by itself, and as long again after SIGTERM.
const EXIT_GRACE: Duration = Duration::from_secs(3);
/// A process that SIGKILL has not ended by then is stuck in the kernel, and is not waited for.
const UNKILLABLE_AFTER: Duration = Duration::from_secs(60);
/// Rendezvous ports lie below the ephemeral range, where an outgoing connection could take one.
const PORTS: std::ops::Range<u16> = 20_000..32_000;

/// What to launch, and where.
#[derive(Clone, Debug)]
pub struct Config {
    /// The program of each rank, or of a launcher that starts them all, and its arguments.
    pub command: Vec<OsString>,
    /// Shared with the agent.
    pub shared: SharedDir,
    /// Where to put the plugin and the Python shim. Its file system must allow execution.
    pub assets: PathBuf,
    /// Time from a forwarded signal to SIGKILL.
    pub grace: Duration,
    /// Whether those two folders are to be removed if the launcher is killed.
    pub temporary: bool,
}

/// How the launcher ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The job finished.
    Succeeded,
    /// The job was given up.
    Failed,
    /// This signal ended it.
    Signalled(i32),
}

impl Outcome {
    /// The exit code that says so.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Succeeded => 0,
            Self::Failed => 1,
            Self::Signalled(signal) => 128 + signal as u8,
        }
    }
}

/// Runs attempts as ordered, until the job is over or a signal ends it.
/// Unless `modules` is `None`, the next attempt has them and PyTorch imported.
pub async fn run(config: Config, modules: Option<Vec<String>>) -> io::Result<Outcome> {
    let mut signals = Signals::listen()?;
    assets::write(&config.assets)?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let (calls_in, mut calls) = mpsc::channel(1);
    let _server = server::start(&config.shared, calls_in)?;
    let port = PORTS.start + (RandomState::new().hash_one(()) % PORTS.len() as u64) as u16;
    let mut state = State {
        standby: Standby::new(&config, modules.as_deref()),
        config,
        attempt: Attempt::none(0),
        port,
        outputs: Vec::new(),
        outcome: None,
        signalled: None,
        leave_at: None,
    };
    let mut held: Option<(Call, Instant)> = None;
    let mut told = None;
    loop {
        let news = state.news();
        if let Some((call, _)) =
            held.take_if(|(_, until)| told != Some(news) || *until <= Instant::now())
        {
            told = Some(news);
            state.answer(call);
        }
        if let Some(outcome) = state.outcome() {
            state.flush(&mut signals).await;
            return Ok(outcome);
        }
        let wake_at =
            [held.as_ref().map(|(_, until)| *until), state.leave_at].into_iter().flatten().min();
        let (of_ranks, of_standby) = (state.attempt.keepers(), state.standby.keepers());
        tokio::select! {
            Some(call) = calls.recv() => {
                state.obey(&call.request.order);
                let until = Instant::now() + call.request.patience;
                held = Some((call, until));
            }
            signal = signals.next() => state.on_signal(signal),
            () = state.attempt.advance(&of_standby) => {}
            () = state.standby.advance(&state.config, &of_ranks) => {}
            () = sleep_until(wake_at.unwrap_or_else(Instant::now)), if wake_at.is_some() => {}
        }
    }
}

struct State {
    config: Config,
    attempt: Attempt,
    standby: Standby,
    /// Where the search for a free port begins. It moves on with each attempt.
    port: u16,
    /// Those of every attempt that are not all passed on.
    outputs: Vec<Output>,
    /// The job's outcome, and when the launcher learnt of it.
    outcome: Option<(Outcome, Instant)>,
    signalled: Option<Signal>,
    leave_at: Option<Instant>,
}

impl State {
    fn obey(&mut self, order: &Order) {
        let may_start =
            self.attempt.is_empty() && self.signalled.is_none() && self.outcome.is_none();
        match *order {
            Order::Run(plan) if plan.attempt > self.attempt.number && may_start => {
                self.leave_attempt();
                self.attempt = self.standby.start(&self.config, plan, self.attempt.started_any);
                self.outputs.retain(Output::is_open);
                self.outputs.extend(self.attempt.outputs());
            }
            Order::Stop { attempt, grace, .. } if attempt >= self.attempt.number => {
                self.attempt.stop(Signal::TERM, grace);
                if attempt > self.attempt.number && self.attempt.is_empty() {
                    // Other slots may have started it, and their ranks look for its port.
                    self.leave_attempt();
                    // A late order to run that attempt must find it spent.
                    self.attempt = Attempt::none(attempt);
                }
            }
            Order::Exit { success } => {
                self.standby.dismiss();
                let outcome = if success { Outcome::Succeeded } else { Outcome::Failed };
                let (_, since) = self.outcome.get_or_insert((outcome, Instant::now()));
                if !success || since.elapsed() >= EXIT_GRACE {
                    self.attempt.stop(Signal::TERM, EXIT_GRACE);
                }
                self.leave_at.get_or_insert(Instant::now() + UNKILLABLE_AFTER);
            }
            Order::Run(_) | Order::Stop { .. } | Order::Watch { .. } | Order::Wait => {}
        }
    }

    /// Gives up the attempt's port, and its folder, of which the agent has saved what is worth keeping.
    fn leave_attempt(&mut self) {
        let _ = std::fs::remove_dir_all(self.config.shared.attempt(self.attempt.number));
        self.port = next_port(self.free_port().unwrap_or(self.port));
    }

    fn on_signal(&mut self, signal: Signal) {
        match signal {
            Signal::CHILD => _ = procfs::reap(|_, _| {}),
            Signal::USR1 | Signal::USR2 => self.attempt.notify(signal),
            Signal::INT if self.signalled.is_some() => self.attempt.stop(signal, Duration::ZERO),
            _ => {
                self.signalled.get_or_insert(signal);
                self.standby.dismiss();
                self.attempt.stop(signal, self.config.grace);
                self.leave_at.get_or_insert(Instant::now() + self.config.grace + UNKILLABLE_AFTER);
            }
        }
    }

    /// How the launcher ends, once it is time to.
    fn outcome(&mut self) -> Option<Outcome> {
        let (now, empty) = (Instant::now(), self.attempt.is_empty() && self.standby.is_empty());
        if empty && self.signalled.is_some() {
            self.leave_at = self.leave_at.min(Some(now + LAST_WORDS));
        }
        let leave = (empty && self.outcome.is_some()) || self.leave_at.is_some_and(|at| at <= now);
        let outcome = self.outcome.map(|(outcome, _)| outcome);
        match (outcome, self.signalled) {
            _ if !leave => None,
            (Some(Outcome::Succeeded), _) | (_, None) => outcome,
            (_, Some(signal)) => Some(Outcome::Signalled(signal.as_raw())),
        }
    }

    /// Waits until the ranks' output is passed on. Only a signal makes it give up on a slow reader.
    async fn flush(&self, signals: &mut Signals) {
        let all = async {
            for output in &self.outputs {
                output.flush().await;
            }
        };
        let told_to_end = async {
            while self.signalled.is_none()
                && matches!(signals.next().await, Signal::CHILD | Signal::USR1 | Signal::USR2)
            {
            }
            tokio::time::sleep(LAST_WORDS).await;
        };
        tokio::select! {
            () = all => {}
            () = told_to_end => {}
        }
    }

    /// What the agent should hear of at once when it changes.
    fn news(&self) -> (Launcher, usize) {
        let terminating = self.signalled.is_some();
        let launcher = Launcher {
            attempt: self.attempt.number,
            empty: self.attempt.is_empty(),
            terminating,
            free_port: None,
        };
        (launcher, self.attempt.exits())
    }

    fn answer(&self, call: Call) {
        let (mut launcher, _) = self.news();
        launcher.free_port = launcher.empty.then(|| self.free_port()).flatten();
        let ranks = self.attempt.statuses(call.request.all_output);
        let status = Status { launcher, ranks, ..Status::default() };
        let _ = call.answer.send((status, self.attempt.trees()));
    }

    fn free_port(&self) -> Option<u16> {
        let candidates = std::iter::successors(Some(self.port), |port| Some(next_port(*port)));
        candidates.take(100).find(|port| TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port)).is_ok())
    }
}

fn next_port(port: u16) -> u16 {
    if PORTS.contains(&(port + 1)) { port + 1 } else { PORTS.start }
}
