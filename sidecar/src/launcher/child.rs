//! One process that the launcher has started: its reaper, its exit, and how far it is in being stopped.

use std::time::Duration;

use rankwarden_protocol::{Exit, Rank};
use rustix::process::Signal;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::Instant;

use super::output::{CATCH_UP, Output};
use super::reaper::{Instruction, Notice};
use crate::link::{Lines, ProcessStatus};

/// A hold ends after this long unless the agent renews it, so that a stop never depends on the agent.
const HOLD: Duration = Duration::from_secs(10);

/// A notice from the reaper of the rank with this index; `None` if it died without saying that nothing is left.
pub type ReaperEvent = (usize, Option<Notice>);

pub struct Child {
    pub rank: Rank,
    pub pid: Option<u32>,
    pub exit: Option<(Exit, Instant)>,
    pub start_error: Option<String>,
    pub output: Output,
    /// Its process id and the line to it, while it lives.
    reaper: Option<(u32, UnboundedSender<Instruction>)>,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Running,
    Held { until: Instant, grace: Duration },
    Signalled { kill_at: Instant },
    Killed,
}

impl Child {
    pub fn new(rank: Rank, output: Output) -> Self {
        let (pid, exit, start_error, reaper) = Default::default();
        Self { rank, pid, exit, start_error, output, reaper, stage: Stage::Running }
    }

    /// Takes its new reaper, whose notices go to `events` under `index`.
    pub fn connect(
        &mut self,
        reaper: u32,
        link: Lines,
        index: usize,
        events: UnboundedSender<ReaperEvent>,
    ) {
        let (instruct, instructions) = unbounded_channel();
        tokio::spawn(relay(index, link, instructions, events, self.output.clone()));
        self.reaper = Some((reaper, instruct));
    }

    pub fn status(&self) -> ProcessStatus {
        let exit = self.exit.map(|(exit, at)| (exit, at.elapsed()));
        ProcessStatus { pid: self.pid, exit, start_error: self.start_error.clone() }
    }

    pub fn reaper(&self) -> Option<u32> {
        self.reaper.as_ref().map(|(pid, _)| *pid)
    }

    pub fn instruct(&self, instruction: Instruction) {
        if let Some((_, reaper)) = &self.reaper {
            let _ = reaper.send(instruction);
        }
    }

    pub fn on_notice(&mut self, notice: Option<Notice>) {
        match notice {
            Some(Notice::Started(pid)) => self.pid = Some(pid),
            Some(Notice::CannotStart(error)) => {
                self.start_error =
                    Some(format!("rankwarden could not start rank {}: {error}", self.rank));
                self.exit = Some((Exit::Code(127), Instant::now()));
            }
            Some(Notice::Exited(exit)) => self.exit = Some((exit, Instant::now())),
            Some(Notice::LeftRunning(pids)) => {
                let pids: Vec<_> = pids.iter().map(u32::to_string).collect();
                tracing::info!("the job has left processes running: {}", pids.join(" "));
            }
            Some(Notice::Empty) => self.reaper = None,
            None => {
                // The kernel kills a rank whose reaper has died.
                self.exit.get_or_insert((Exit::Signal(Signal::KILL.as_raw()), Instant::now()));
                self.reaper = None;
            }
        }
    }

    /// Signals it, once, and kills it after `grace`. A later call can only shorten that.
    pub fn stop(&mut self, signal: Signal, grace: Duration) {
        let kill_at = Instant::now() + grace;
        self.stage = match self.stage {
            Stage::Running | Stage::Held { .. } => {
                self.instruct(Instruction::Stop(signal.as_raw()));
                Stage::Signalled { kill_at }
            }
            Stage::Signalled { kill_at: earlier } => {
                Stage::Signalled { kill_at: kill_at.min(earlier) }
            }
            Stage::Killed => Stage::Killed,
        };
    }

    /// Puts SIGTERM off for a while, unless it was sent.
    pub fn hold(&mut self, grace: Duration) {
        if matches!(self.stage, Stage::Running | Stage::Held { .. }) {
            self.stage = Stage::Held { until: Instant::now() + HOLD, grace };
        }
    }

    pub fn is_held(&self) -> bool {
        self.reaper.is_some() && matches!(self.stage, Stage::Held { .. })
    }

    pub fn next_step_at(&self) -> Option<Instant> {
        match self.stage {
            Stage::Held { until: at, .. } | Stage::Signalled { kill_at: at } => Some(at),
            Stage::Running | Stage::Killed => None,
        }
    }

    pub fn take_due_step(&mut self) {
        match self.stage {
            Stage::Held { until, grace } if until <= Instant::now() => {
                self.stop(Signal::TERM, grace)
            }
            Stage::Signalled { kill_at } if kill_at <= Instant::now() => {
                self.instruct(Instruction::Kill);
                self.stage = Stage::Killed;
            }
            _ => {}
        }
    }
}

/// Carries instructions to one reaper, and its notices back.
async fn relay(
    index: usize,
    mut reaper: Lines,
    mut instructions: UnboundedReceiver<Instruction>,
    events: UnboundedSender<ReaperEvent>,
    output: Output,
) {
    loop {
        tokio::select! {
            Some(instruction) = instructions.recv() => drop(reaper.send(&instruction).await),
            notice = reaper.receive() => {
                let notice = notice.ok();
                if matches!(notice, Some(Notice::Exited(_))) {
                    output.catch_up(Instant::now() + CATCH_UP).await;
                }
                if matches!(notice, Some(Notice::Empty)) {
                    let _ = reaper.send(&Instruction::Acknowledge).await;
                    let _closed = reaper.receive::<Notice>().await;
                }
                let last = matches!(notice, None | Some(Notice::Empty));
                if events.send((index, notice)).is_err() || last {
                    return;
                }
            }
        }
    }
}
