//! The ranks of one attempt, from their start until the last of their processes is gone.

use std::io;
use std::process::Command;
use std::time::Duration;

use rankwarden_protocol::{Exit, Plan, Rank, env};
use rustix::process::Signal;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep_until};

use super::environment::{self, Variables};
use super::inner::Inner;
use super::keeper::{self, Instruction, Notice};
use super::output::{CATCH_UP, Output};
use super::trees::{Tree, Trees};
use super::{Config, procfs};
use crate::link::{Lines, RankStatus};

const SWEEP_EVERY: Duration = Duration::from_millis(20);

/// A notice from the keeper of the rank with this index; `None` if it died without its last word.
type Heard = (usize, Option<Notice>);

pub struct Attempt {
    pub number: u32,
    /// Whether this launcher has started ranks before.
    pub started_any: bool,
    pub master_port: u16,
    /// One for each rank, or else the inner launcher's alone.
    ranks: Vec<RankProcess>,
    inner: Option<Inner>,
    notices: UnboundedReceiver<Heard>,
    stopping: bool,
    kill_at: Option<Instant>,
    /// Set while the processes of a dead keeper, which fall to the launcher, are being killed.
    sweep_at: Option<Instant>,
    /// Children that the launcher had before, as after `exec` from a shell. They are not ours.
    strangers: Vec<u32>,
}

struct RankProcess {
    rank: Rank,
    /// Its process id and the line to it, while it lives.
    keeper: Option<(u32, UnboundedSender<Instruction>)>,
    pid: Option<u32>,
    exit: Option<(Exit, Instant)>,
    output: Output,
}

impl Attempt {
    /// An attempt that this launcher had no part in.
    pub fn none(number: u32) -> Self {
        Self {
            number,
            started_any: false,
            master_port: 0,
            ranks: Vec::new(),
            inner: None,
            notices: unbounded_channel().1,
            stopping: false,
            kill_at: None,
            sweep_at: None,
            strangers: Vec::new(),
        }
    }

    /// Starts the ranks. One that cannot be started counts as having exited with 127.
    /// `adjust` has the last word on what each inherits from its keeper.
    pub fn start(
        config: &Config,
        plan: Plan,
        started_before: bool,
        new_output: fn() -> Output,
        mut adjust: impl FnMut(Rank, &mut Command) -> io::Result<()>,
    ) -> Self {
        let common = environment::of_job(&plan, &config.assets, |name| std::env::var_os(name));
        if !started_before {
            log_variables(&common);
        }
        let (heard, notices) = unbounded_channel();
        let mut inner = Inner::new(&config.command, plan, &config.shared);
        let (command, count) = match &inner {
            Some(inner) => (inner.command.clone(), 1),
            None => (config.command.clone(), plan.ranks_per_slot),
        };
        if inner.is_some() && !started_before {
            tracing::info!("the command is a launcher, so it runs once and starts the ranks");
        }
        let folders = [config.shared.0.clone(), config.assets.clone()];
        let temporary = if config.temporary { &folders[..] } else { &[] };
        let start = |local_rank: u32| {
            let rank = plan.ranks().start + local_rank;
            let mut process =
                RankProcess { rank, keeper: None, pid: None, exit: None, output: new_output() };
            let dir = config.shared.rank(plan.attempt, rank);
            let spawned = keeper::spawn(&command, temporary, |keeper| {
                // Without its folder the rank runs unwatched.
                let _ = std::fs::create_dir_all(&dir);
                let streams = process.output.streams()?;
                // Our ranks are no business of an agent that is attached to this pod.
                keeper.envs(common.iter().cloned()).env_remove(env::SHIM);
                if let Some(inner) = &mut inner {
                    inner.configure(keeper, &streams);
                } else {
                    let inherited = |name: &str| std::env::var_os(name);
                    keeper.envs(environment::of_rank(&plan, local_rank, &dir, inherited));
                }
                streams.attach(keeper);
                adjust(rank, keeper)
            });
            match spawned {
                Ok((pid, link)) => {
                    let (instruct, instructions) = unbounded_channel();
                    tokio::spawn(relay(
                        local_rank as usize,
                        link,
                        instructions,
                        heard.clone(),
                        process.output.clone(),
                    ));
                    process.keeper = Some((pid, instruct));
                }
                Err(error) => {
                    tracing::error!("cannot start rank {rank}: {error}");
                    process.exit = Some((Exit::Code(127), Instant::now()));
                }
            }
            process
        };
        let ranks = (0..count).map(start).collect();
        let master_port = plan.master.port();
        let mut attempt = Self {
            started_any: true,
            master_port,
            ranks,
            inner,
            notices,
            ..Self::none(plan.attempt)
        };
        // On a large machine this takes a while, for which the ranks need not wait.
        let (children, keepers) = (procfs::Table::read(), attempt.keepers());
        attempt.strangers = children.children(std::process::id()).to_vec();
        attempt.strangers.retain(|pid| !keepers.contains(pid));
        attempt.pass_on_exit();
        attempt
    }

    /// Whether no process of the attempt is left.
    pub fn is_empty(&self) -> bool {
        self.sweep_at.is_none() && self.ranks.iter().all(|rank| rank.keeper.is_none())
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping
    }

    pub fn keepers(&self) -> Vec<u32> {
        self.ranks.iter().filter_map(|rank| Some(rank.keeper.as_ref()?.0)).collect()
    }

    /// Each rank's first process, once that is known.
    pub fn pids(&self) -> impl Iterator<Item = Option<u32>> {
        self.ranks.iter().map(|rank| rank.pid)
    }

    pub fn exits(&self) -> usize {
        let own = || self.ranks.iter().filter(|rank| rank.exit.is_some()).count();
        self.inner.as_ref().map_or_else(own, Inner::exits)
    }

    /// Passes a signal on that does not ask for the end.
    pub fn notify(&self, signal: Signal) {
        self.instruct(&Instruction::Notify(signal.as_raw()));
    }

    /// Signals the ranks, once, and kills them after `grace`. A later call can only shorten that.
    pub fn stop(&mut self, signal: Signal, grace: Duration) {
        let kill_at = Instant::now() + grace;
        if !std::mem::replace(&mut self.stopping, true) {
            self.instruct(&Instruction::Stop(signal.as_raw()));
            self.kill_at = Some(kill_at);
        }
        self.kill_at = self.kill_at.min(Some(kill_at));
    }

    /// Waits for one thing to happen, and deals with it. Safe to cancel.
    /// `other_keepers` are the launcher's, but not of this attempt.
    pub async fn advance(&mut self, other_keepers: &[u32]) {
        let at = |time: Option<Instant>| async move {
            match time {
                Some(time) => sleep_until(time).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            Some((index, notice)) = self.notices.recv() => self.on_notice(index, notice),
            () = at(self.kill_at) => {
                self.kill_at = None;
                self.instruct(&Instruction::Kill);
            }
            () = at(self.sweep_at) => self.sweep(other_keepers),
            () = at(self.inner.as_ref().and_then(|inner| inner.poll_at)) => {
                self.inner.iter_mut().for_each(Inner::poll);
            }
        }
    }

    pub fn statuses(&self, all_output: bool) -> Vec<RankStatus> {
        if let Some(inner) = &self.inner {
            return inner.statuses(&self.ranks[0].output, all_output);
        }
        let status = |process: &RankProcess| {
            let failed = process.exit.is_some_and(|(exit, _)| exit != Exit::SUCCESS);
            RankStatus {
                rank: process.rank,
                pid: process.pid,
                exit: process.exit.map(|(exit, at)| (exit, at.elapsed())),
                output: (all_output || failed).then(|| process.output.tail()),
                ..RankStatus::default()
            }
        };
        self.ranks.iter().map(status).collect()
    }

    pub fn trees(&self) -> Trees {
        let kept = self.ranks.iter().filter_map(|it| Some((it, it.keeper.as_ref()?.0)));
        let ranks = match &self.inner {
            Some(inner) => kept.flat_map(|(it, keeper)| inner.trees(keeper, &it.output)).collect(),
            None => kept
                .map(|(it, keeper)| {
                    (it.rank, Tree { keeper, output: it.output.clone(), inner: None })
                })
                .collect(),
        };
        Trees { ranks, master_port: self.master_port }
    }

    pub fn outputs(&self) -> impl Iterator<Item = Output> {
        let own = self.ranks.iter().map(|rank| rank.output.clone());
        own.chain(self.inner.iter().flat_map(Inner::outputs))
    }

    fn instruct(&self, instruction: &Instruction) {
        for (_, keeper) in self.ranks.iter().filter_map(|rank| rank.keeper.as_ref()) {
            let _ = keeper.send(instruction.clone());
        }
    }

    fn on_notice(&mut self, index: usize, notice: Option<Notice>) {
        let process = &mut self.ranks[index];
        match notice {
            Some(Notice::Started(pid)) => process.pid = Some(pid),
            Some(Notice::Exited(exit)) => process.exit = Some((exit, Instant::now())),
            Some(Notice::Empty) => process.keeper = None,
            None => {
                // The kernel kills a rank whose keeper has died.
                process.exit.get_or_insert((Exit::Signal(Signal::KILL.as_raw()), Instant::now()));
                process.keeper = None;
                self.sweep_at = Some(Instant::now() + SWEEP_EVERY);
            }
        }
        self.pass_on_exit();
    }

    fn pass_on_exit(&mut self) {
        if let Some(inner) = &mut self.inner
            && let Some((exit, _)) = self.ranks[0].exit
        {
            inner.end(exit);
        }
    }

    fn sweep(&mut self, other_keepers: &[u32]) {
        let spared = [&self.keepers(), other_keepers, &self.strangers].concat();
        let left = procfs::kill_children(|pid| spared.contains(&pid));
        self.sweep_at = (left > 0).then(|| Instant::now() + SWEEP_EVERY);
    }
}

/// Carries instructions to one keeper, and its notices back.
async fn relay(
    index: usize,
    mut keeper: Lines,
    mut instructions: UnboundedReceiver<Instruction>,
    heard: UnboundedSender<Heard>,
    output: Output,
) {
    loop {
        tokio::select! {
            Some(instruction) = instructions.recv() => drop(keeper.send(&instruction).await),
            notice = keeper.receive() => {
                let notice = notice.ok();
                if matches!(notice, Some(Notice::Exited(_))) {
                    output.catch_up(Instant::now() + CATCH_UP).await;
                }
                let last = matches!(notice, None | Some(Notice::Empty));
                if heard.send((index, notice)).is_err() || last {
                    return;
                }
            }
        }
    }
}

fn log_variables(variables: &Variables) {
    let settings: Vec<_> =
        variables.iter().map(|(name, value)| format!("{name}={}", value.display())).collect();
    tracing::info!(target: "environment", "ranks get torchrun's variables and {}", settings.join(" "));
}
