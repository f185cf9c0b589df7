//! The launcher: starts the ranks of each attempt, passes their output and signals through, and
//! ends them. It starts nothing without an order, and needs no agent to keep ranks running.
//!
//! It can be a container's PID 1: it reaps whatever is left to it and handles its own signals.

pub(crate) mod assets;
mod attempt;
mod child;
mod command;
mod descendants;
mod environment;
mod gpu_load;
mod hardware;
mod inspect;
mod inspector;
mod launch;
mod limits;
mod logs;
mod options;
mod output;
mod procfs;
#[allow(unsafe_code)]
mod reaper;
pub(crate) mod registrar;
mod rendezvous_port;
mod rescue;
mod server;
mod signals;
mod sink;
mod site_rules;
mod sockets;
mod stacks;
mod standby;
mod terminal;
mod tester;
mod their_plugin;
mod trees;

use std::io;
use std::path::Path;
use std::time::Duration;

pub use command::is_launcher;
pub use environment::RUN_ID;
pub use inspector::{INSPECTOR_COMMAND, run_inspector};
pub use limits::check_open_files;
pub use logs::{Logs, Selection};
pub use options::{Config, Options};
use rankwarden_protocol::{Exit, Launcher, Order, StopKind};
pub use reaper::reap_if_asked;
use rustix::process::Signal;
pub use sink::has_lost_output;
pub use site_rules::SiteRules;
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use self::attempt::Attempt;
use self::descendants::Spared;
use self::launch::Launch;
use self::output::Output;
use self::reaper::Instruction;
pub use self::rendezvous_port::PORTS;
use self::rendezvous_port::RendezvousPort;
use self::rescue::RescueFolder;
use self::server::Call;
use self::signals::Signals;
use self::standby::Standby;
use self::tester::Tester;
use crate::link::{Request, Status};
use crate::{make_private_dir, sleep_until};

/// After its ranks have ended on a signal, the launcher stays this long for the agent to see it.
const LINGER: Duration = Duration::from_secs(2);
/// When the job is over, what the ranks left behind, such as a filter of their output, gets this
/// long to end by itself.
const EXIT_GRACE: Duration = Duration::from_secs(3);
/// A process that SIGKILL has not ended by then is stuck in the kernel, and is not waited for.
const UNKILLABLE_AFTER: Duration = Duration::from_secs(60);
const CHECK_FOLDERS: Duration = Duration::from_millis(500);
const CHECK_RESCUE: Duration = Duration::from_millis(10);

/// How the launcher ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The job finished.
    Succeeded,
    /// The job was given up.
    Failed,
    /// The job was given up, after the command of `watch` had exited with this code by itself.
    CommandFailed(u8),
    /// This signal ended it.
    Signalled(i32),
}

impl Outcome {
    /// The exit code that says so.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Succeeded => 0,
            Self::Failed => 1,
            Self::CommandFailed(code) => code,
            Self::Signalled(signal) => 128 + signal as u8,
        }
    }
}

/// Runs attempts as ordered, until the job is over or a signal ends it.
/// Unless `modules` is `None`, the next attempt has them and PyTorch imported.
pub async fn run(config: Config, modules: Option<Vec<String>>) -> io::Result<Outcome> {
    let mut signals = Signals::listen(&config.options.stop_signals)?;
    limits::raise_open_files();
    assets::write(&config.assets)?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let (calls_in, mut calls) = mpsc::channel(1);
    let _server = server::start(&config.shared, config.options.rules.clone(), calls_in)?;
    let mut supervisor = Supervisor {
        standby: Standby::new(&config, modules.as_deref()),
        rescue: RescueFolder::new(config.shared.rescue()),
        config,
        attempt: Attempt::none(0),
        tester: Tester::default(),
        port: RendezvousPort::starting_at(fastrand::u16(PORTS)),
        outputs: Vec::new(),
        outcome: None,
        signalled: None,
        term_held_since: None,
        leave_at: None,
    };
    let mut held: Option<(Call, Instant)> = None;
    let mut told = None;
    let mut check_folders = interval(CHECK_FOLDERS);
    check_folders.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        supervisor.release_term();
        let news = supervisor.news();
        if let Some((call, _)) =
            held.take_if(|(_, until)| told != Some(news) || *until <= Instant::now())
        {
            told = Some(news);
            supervisor.answer(call);
        }
        if let Some(outcome) = supervisor.outcome() {
            supervisor.flush(&mut signals).await;
            return Ok(outcome);
        }
        let answer_at = held.as_ref().map(|(_, until)| *until);
        let (of_ranks, of_standby) = (supervisor.attempt.reapers(), supervisor.standby.reapers());
        tokio::select! {
            Some(call) = calls.recv() => {
                supervisor.apply(&call.request)?;
                let until = Instant::now() + call.request.patience;
                held = Some((call, until));
            }
            _ = check_folders.tick() => drop(supervisor.restore_folders()),
            signal = signals.next() => supervisor.on_signal(signal),
            () = supervisor.attempt.advance(&of_standby) => {}
            () = supervisor.standby.advance(&supervisor.config, &of_ranks) => {}
            () = supervisor.tester.advance() => {}
            () = sleep_until(answer_at) => {}
            () = sleep(CHECK_RESCUE), if supervisor.term_held_since.is_some() => {}
            () = sleep_until(supervisor.leave_at) => {}
        }
    }
}

struct Supervisor {
    config: Config,
    attempt: Attempt,
    standby: Standby,
    tester: Tester,
    rescue: RescueFolder,
    port: RendezvousPort,
    /// Those of earlier attempts that are not all passed on.
    outputs: Vec<Output>,
    /// The job's outcome, and when the launcher learnt of it.
    outcome: Option<(Outcome, Instant)>,
    signalled: Option<Signal>,
    /// While SIGTERM waits for protected ranks to begin their next step.
    term_held_since: Option<Instant>,
    leave_at: Option<Instant>,
}

impl Supervisor {
    fn apply(&mut self, request: &Request) -> io::Result<()> {
        let may_start =
            self.attempt.is_empty() && self.signalled.is_none() && self.outcome.is_none();
        if !matches!(request.order, Order::Test(_) | Order::Wait) {
            self.tester.stop();
        }
        match request.order {
            Order::Test(test) if may_start && self.tester.is_new(&test) => {
                self.tester.note_settings(&self.config, self.attempt.number);
                self.port.advance();
                self.tester.start(&self.config, test);
            }
            Order::Run(plan)
                if plan.attempt > self.attempt.number && may_start && self.tester.is_empty() =>
            {
                self.restore_folders()?;
                self.restore_assets()?;
                self.leave_attempt();
                self.rescue.before_start(plan.attempt);
                if self.attempt.was_started() {
                    // `analyze` tells by this that the job has gone on after a failure.
                    tracing::info!("starting attempt {}", plan.attempt);
                } else {
                    Launch::new(&self.config, plan).log();
                }
                self.attempt = self.standby.start(&self.config, plan);
            }
            Order::Stop { attempt, grace, how, is_last } if attempt >= self.attempt.number => {
                if self.rescue.before_stop(request.rescue.as_ref(), self.attempt.number) {
                    return Ok(());
                }
                match how {
                    StopKind::Fault => {
                        self.attempt.instruct_all(Instruction::Spare(match is_last {
                            true if self.can_be_outlived() => {
                                Spared::AllBut(request.rank_processes.clone())
                            }
                            true => Spared::Nothing,
                            false => Spared::Store,
                        }));
                        self.attempt.stop_after_fault(grace, &request.hold, &request.kill)
                    }
                    StopKind::Finished => self.leave_finished(),
                    StopKind::Planned => self.attempt.stop(Signal::TERM, grace),
                }
                if attempt > self.attempt.number && self.attempt.is_empty() {
                    // Other slots may have started it, and their ranks look for its port.
                    self.leave_attempt();
                    // A late order to run that attempt must find it spent.
                    self.attempt = Attempt::none(attempt);
                }
            }
            Order::Exit { success } => {
                self.rescue.remove_all();
                self.standby.dismiss();
                let outcome = if success { Outcome::Succeeded } else { self.failure() };
                let (_, since) = self.outcome.get_or_insert((outcome, Instant::now()));
                if !success {
                    self.attempt.stop(Signal::TERM, self.config.grace);
                } else if since.elapsed() >= EXIT_GRACE && !self.attempt.is_stopping() {
                    self.log_leftovers();
                    self.leave_finished();
                }
                self.leave_at.get_or_insert(Instant::now() + self.config.grace + UNKILLABLE_AFTER);
            }
            Order::Run(_)
            | Order::Stop { .. }
            | Order::Test(_)
            | Order::Watch { .. }
            | Order::Wait => {}
        }
        Ok(())
    }

    fn failure(&self) -> Outcome {
        match self.attempt.own_exit.filter(|_| self.config.options.only_watches) {
            Some(Exit::Code(code @ 1..)) => Outcome::CommandFailed(code as u8),
            Some(Exit::Signal(signal)) => Outcome::CommandFailed(128 + signal as u8),
            _ => Outcome::Failed,
        }
    }

    /// In a container, no process outlives the first.
    fn can_be_outlived(&self) -> bool {
        self.config.temporary && std::process::id() != 1
    }

    /// As under torchrun, what a finished job has left behind goes on running.
    fn leave_finished(&mut self) {
        if self.can_be_outlived() {
            self.attempt.release();
        } else {
            self.attempt.stop(Signal::TERM, self.config.grace);
        }
    }

    fn log_leftovers(&self) {
        let table = procfs::Table::under(self.attempt.reapers());
        let left = self.attempt.reapers().into_iter().flat_map(|reaper| table.below(reaper));
        let pids: Vec<_> = left.map(|pid| pid.to_string()).collect();
        match self.can_be_outlived() {
            _ if pids.is_empty() => {}
            true => tracing::info!("the job has left processes running: {}", pids.join(" ")),
            false => tracing::warn!(
                "the job has left processes running, which end with this container: {}",
                pids.join(" ")
            ),
        }
    }

    /// A cleaner of temporary files, such as logind's RemoveIPC, can remove them under a running job.
    fn restore_folders(&mut self) -> io::Result<()> {
        if self.config.temporary {
            restore(&self.config.shared.0)?;
        }
        self.attempt.restore_folders(&self.config.shared);
        Ok(())
    }

    fn restore_assets(&self) -> io::Result<()> {
        if self.config.temporary {
            restore(&self.config.assets)?;
        }
        if !assets::is_whole(&self.config.assets) {
            assets::write(&self.config.assets)?;
        }
        Ok(())
    }

    /// Gives up the attempt's port, and its folder, of which the agent has saved what is worth keeping.
    fn leave_attempt(&mut self) {
        self.tester.note_settings(&self.config, self.attempt.number);
        let _ = std::fs::remove_dir_all(self.config.shared.attempt(self.attempt.number).0);
        self.outputs.extend(self.attempt.outputs());
        self.outputs.retain(Output::is_open);
        self.port.advance();
    }

    fn ends_job(&self, signal: Signal) -> bool {
        !matches!(signal, Signal::CHILD | Signal::USR1 | Signal::USR2)
            || self.config.options.stop_signals.contains(&signal.as_raw())
    }

    fn on_signal(&mut self, signal: Signal) {
        if signal == Signal::CHILD {
            procfs::reap(|_, _| {});
            return;
        }
        let number = signal.as_raw();
        self.attempt.instruct_all(Instruction::Expect(number));
        match signal {
            _ if !self.ends_job(signal) => self.attempt.instruct_all(Instruction::Notify(number)),
            Signal::INT if self.signalled.is_some() => self.attempt.stop(signal, Duration::ZERO),
            _ => {
                self.signalled.get_or_insert(signal);
                self.standby.dismiss();
                if signal == Signal::TERM && self.rescue.before_leaving(self.attempt.number) {
                    self.term_held_since.get_or_insert_with(Instant::now);
                } else {
                    self.rescue.remove_all();
                    self.attempt.stop(signal, self.config.grace);
                }
                self.leave_at.get_or_insert(Instant::now() + self.config.grace + UNKILLABLE_AFTER);
            }
        }
    }

    /// The ranks keep at least half of their grace period.
    fn release_term(&mut self) {
        let (grace, attempt) = (self.config.grace, self.attempt.number);
        let is_over =
            |since: &mut Instant| since.elapsed() > grace / 2 || !self.rescue.poll(attempt);
        if let Some(since) = self.term_held_since.take_if(is_over) {
            self.rescue.remove_all();
            self.attempt.stop(Signal::TERM, grace.saturating_sub(since.elapsed()));
        }
    }

    /// How the launcher ends, once it is time to.
    fn outcome(&mut self) -> Option<Outcome> {
        let (now, empty) = (Instant::now(), self.attempt.is_empty() && self.standby.is_empty());
        if empty && self.signalled.is_some() {
            self.leave_at = self.leave_at.map(|at| at.min(now + LINGER));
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
            for output in self.outputs.iter().cloned().chain(self.attempt.outputs()) {
                output.flush().await;
                if self.can_be_outlived() {
                    output.hand_over().await;
                }
            }
        };
        let told_to_end = async {
            while self.signalled.is_none() && !self.ends_job(signals.next().await) {}
            sleep(LINGER).await;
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
            empty: self.attempt.is_empty() && self.tester.is_empty(),
            terminating,
            awaits_checkpoint: self.attempt.is_holding() || self.rescue.is_saving(),
            free_port: None,
        };
        (launcher, self.attempt.exits())
    }

    fn answer(&mut self, call: Call) {
        let (mut launcher, _) = self.news();
        launcher.free_port = self.attempt.is_empty().then(|| self.port.offer()).flatten();
        let (supervised, test) = (self.attempt.status(), self.tester.latest.clone());
        let (is_rescuing, rescue) =
            (self.rescue.is_saving(), self.rescue.outcome(launcher.attempt));
        let status =
            Status { launcher, supervised, test, is_rescuing, rescue, ..Status::default() };
        let _ = call.answer.send((status, self.attempt.trees(&call.request)));
    }
}

fn restore(folder: &Path) -> io::Result<()> {
    make_private_dir(folder)
        .map_err(|e| io::Error::new(e.kind(), format!("cannot use {}: {e}", folder.display())))
}
