//! The ranks of one attempt, from their start until the last of their processes is gone.

use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rankwarden_protocol::{Exit, Plan, Rank, env};
use rustix::process::Signal;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, sleep_until};

use super::environment::{self, Variables};
use super::inner::{self, Inner};
use super::output::Output;
use super::process::{RankProcess, ReaperEvent};
use super::reaper::{self, Instruction, Notice, Setup};
use super::trees::{Tree, Trees};
use super::{Config, limits, procfs};
use crate::link::{RankStatus, Secrets};

const SWEEP_EVERY: Duration = Duration::from_millis(20);

pub struct Attempt {
    pub number: u32,
    /// Whether this launcher has started ranks before.
    pub started_any: bool,
    pub master_port: u16,
    /// One for each rank, or else the inner launcher's alone.
    ranks: Vec<RankProcess>,
    inner: Option<Inner>,
    notices: UnboundedReceiver<ReaperEvent>,
    stopping: bool,
    /// The folders that its ranks write to.
    folders: Vec<PathBuf>,
    /// Set while the processes of a dead reaper, which fall to the launcher, are being killed.
    sweep_at: Option<Instant>,
    /// Children that the launcher had before, as after `exec` from a shell. They are not ours.
    inherited_children: Vec<u32>,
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
            folders: Vec::new(),
            sweep_at: None,
            inherited_children: Vec::new(),
        }
    }

    /// Starts the ranks. One that cannot be started is reported with the reason.
    /// `adjust` has the last word on what each inherits from its reaper.
    pub fn start(
        config: &Config,
        plan: Plan,
        started_before: bool,
        new_output: fn() -> Output,
        mut adjust: impl FnMut(Rank, &mut Command) -> io::Result<()>,
    ) -> Self {
        // Once a reaper runs, it can be killed, and its children then become the launcher's.
        let inherited_children = procfs::Table::read().children(std::process::id()).to_vec();
        let Config { options, .. } = config;
        let mut common = environment::of_job(&plan, &config.assets, |name| std::env::var_os(name));
        common.retain(|(name, _)| options.variables.iter().all(|(set, _)| set != name));
        if !started_before {
            log_variables(&common);
        }
        let (heard, notices) = unbounded_channel();
        let mut inner = Inner::new(&config.command, plan, &config.shared);
        let (command, count) = match &inner {
            Some(inner) => (inner.command.clone(), 1),
            None => (config.command.clone(), plan.local_world_size),
        };
        if inner.is_some() && !started_before {
            tracing::info!("the command is a launcher, so it runs once and starts the ranks");
        }
        let temporary =
            config.temporary.then(|| vec![config.shared.0.clone(), config.assets.clone()]);
        let setup = Setup {
            temporary: temporary.unwrap_or_default(),
            open_files: limits::raise_open_files(),
            cpus: Vec::new(),
            signals: options.stop_signals.clone(),
        };
        let start = |local_rank: u32| {
            let rank = plan.ranks().start + local_rank;
            let mut process = RankProcess::new(rank, new_output());
            let dir = config.shared.rank(plan.attempt, rank);
            let cpus = options.cpus.get(local_rank as usize).cloned().unwrap_or_default();
            let spawned = reaper::spawn(&command, &Setup { cpus, ..setup.clone() }, |reaper| {
                // Without its folder the rank runs unwatched.
                let _ = std::fs::create_dir_all(&dir);
                let routes = options.logs.routes(&plan, local_rank, options.role());
                let streams = process.output.streams_to(routes)?;
                // Our ranks are no business of an agent that is attached to this pod.
                reaper.envs(common.iter().cloned()).env_remove(env::SHIM);
                if let Some(inner) = &mut inner {
                    inner.configure(reaper, &streams);
                } else {
                    let inherited = |name: &str| std::env::var_os(name);
                    reaper.envs(environment::of_rank(&plan, local_rank, &dir, inherited));
                    reaper.envs(inner::guard(local_rank));
                }
                reaper.envs(environment::of_options(options, &plan, local_rank));
                streams.attach(reaper);
                adjust(rank, reaper)
            });
            match spawned {
                Ok((pid, link)) => process.connect(pid, link, local_rank as usize, heard.clone()),
                Err(error) => process.on_notice(Some(Notice::CannotStart(error.to_string()))),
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
            folders: plan.ranks().map(|rank| config.shared.rank(plan.attempt, rank)).collect(),
            ..Self::none(plan.attempt)
        };
        // On a large machine this takes a while, for which the ranks need not wait.
        attempt.inherited_children = inherited_children;
        attempt.pass_on_exit();
        attempt
    }

    /// Whether no process of the attempt is left.
    pub fn is_empty(&self) -> bool {
        self.sweep_at.is_none() && self.ranks.iter().all(|rank| rank.reaper().is_none())
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping
    }

    pub fn reapers(&self) -> Vec<u32> {
        self.ranks.iter().filter_map(RankProcess::reaper).collect()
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
        self.ranks.iter().for_each(|rank| rank.instruct(Instruction::Notify(signal.as_raw())));
    }

    /// Signals the ranks, once, and kills them after `grace`. A later call can only shorten that.
    pub fn stop(&mut self, signal: Signal, grace: Duration) {
        self.stopping = true;
        self.ranks.iter_mut().for_each(|rank| rank.stop(signal, grace));
    }

    /// The same with SIGTERM, but the ranks in `hold` get it later, and those in `kill` get no more
    /// grace. An inner launcher stands for all its ranks.
    pub fn stop_after_fault(&mut self, grace: Duration, hold: &[Rank], kill: &[Rank]) {
        self.stopping = true;
        let of_inner = self.inner.as_ref().map(|inner| {
            let statuses = inner.statuses(&self.ranks[0].output, false);
            (!hold.is_empty(), statuses.iter().all(|status| kill.contains(&status.rank)))
        });
        for process in &mut self.ranks {
            match of_inner.unwrap_or((hold.contains(&process.rank), kill.contains(&process.rank))) {
                (true, _) => process.hold(grace),
                (_, true) => process.stop(Signal::TERM, Duration::ZERO),
                _ => process.stop(Signal::TERM, grace),
            }
        }
    }

    /// Whether a rank has yet to get the signal that the others have got.
    pub fn is_holding(&self) -> bool {
        self.ranks.iter().any(RankProcess::is_held)
    }

    /// Kills the ranks that still run, and leaves running what the others have left behind.
    pub fn release(&mut self) {
        // An inner launcher's ranks have process groups of their own.
        if self.inner.is_some() && self.ranks[0].exit.is_none() {
            return self.stop(Signal::TERM, Duration::ZERO);
        }
        self.stopping = true;
        self.ranks.iter().for_each(|rank| rank.instruct(Instruction::Release));
    }

    /// Makes its folders again, if a cleaner of temporary files has removed them.
    pub fn restore_folders(&mut self) {
        for folder in self.folders.iter().filter(|folder| !folder.exists()) {
            let _ = std::fs::create_dir_all(folder);
        }
        self.inner.iter_mut().for_each(Inner::restore_files);
    }

    /// Waits for one thing to happen, and deals with it. Safe to cancel.
    /// `other_reapers` are the launcher's, but not of this attempt.
    pub async fn advance(&mut self, other_reapers: &[u32]) {
        let at = |time: Option<Instant>| async move {
            match time {
                Some(time) => sleep_until(time).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            Some((index, notice)) = self.notices.recv() => self.on_notice(index, notice),
            () = at(self.ranks.iter().filter_map(RankProcess::next_step_at).min()) => {
                self.ranks.iter_mut().for_each(RankProcess::take_due_step);
            }
            () = at(self.sweep_at) => self.sweep(other_reapers),
            () = at(self.inner.as_ref().and_then(|inner| inner.poll_at)) => {
                self.inner.iter_mut().for_each(Inner::poll);
            }
        }
    }

    pub fn statuses(&self, all_output: bool) -> Vec<RankStatus> {
        if let Some(inner) = &self.inner {
            let mut statuses = inner.statuses(&self.ranks[0].output, all_output);
            statuses
                .iter_mut()
                .for_each(|it| it.start_error.clone_from(&self.ranks[0].start_error));
            return statuses;
        }
        let status = |process: &RankProcess| {
            let failed = process.exit.is_some_and(|(exit, _)| exit != Exit::SUCCESS);
            RankStatus {
                rank: process.rank,
                pid: process.pid,
                exit: process.exit.map(|(exit, at)| (exit, at.elapsed())),
                output: (all_output || failed).then(|| process.output.tail()),
                start_error: process.start_error.clone(),
                ..RankStatus::default()
            }
        };
        self.ranks.iter().map(status).collect()
    }

    pub fn trees(&self) -> Trees {
        let kept = self.ranks.iter().filter_map(|it| Some((it, it.reaper()?)));
        let ranks = match &self.inner {
            Some(inner) => kept.flat_map(|(it, reaper)| inner.trees(reaper, &it.output)).collect(),
            None => kept
                .map(|(it, reaper)| {
                    (it.rank, Tree { reaper, output: it.output.clone(), inner: None })
                })
                .collect(),
        };
        Trees { ranks, master_port: self.master_port }
    }

    pub fn outputs(&self) -> impl Iterator<Item = Output> {
        let own = self.ranks.iter().map(|rank| rank.output.clone());
        own.chain(self.inner.iter().flat_map(Inner::outputs))
    }

    fn on_notice(&mut self, index: usize, notice: Option<Notice>) {
        if notice.is_none() {
            self.sweep_at = Some(Instant::now() + SWEEP_EVERY);
        }
        self.ranks[index].on_notice(notice);
        self.pass_on_exit();
    }

    fn pass_on_exit(&mut self) {
        if let Some(inner) = &mut self.inner
            && let Some((exit, _)) = self.ranks[0].exit
        {
            inner.end(exit);
        }
    }

    fn sweep(&mut self, other_reapers: &[u32]) {
        let spared = [&self.reapers(), other_reapers, &self.inherited_children].concat();
        let left = procfs::kill_children(|pid| spared.contains(&pid));
        self.sweep_at = (left > 0).then(|| Instant::now() + SWEEP_EVERY);
    }
}

fn log_variables(variables: &Variables) {
    let settings: Vec<_> =
        variables.iter().map(|(name, value)| format!("{name}={}", value.display())).collect();
    let settings = Secrets::own().redact(&settings.join(" "));
    let nccl = match variables.iter().any(|(name, _)| *name == environment::PLUGIN) {
        true => "NCCL with the profiler plugin, or where that does not load with",
        false => "NCCL, like Gloo, with",
    };
    tracing::info!(target: "environment", "will watch {nccl} PyTorch's flight recorder");
    tracing::info!(target: "environment", "ranks get torchrun's variables and {settings}");
}
