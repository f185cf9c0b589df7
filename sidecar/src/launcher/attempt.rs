//! The processes of one attempt, from their start until the last of their descendants is gone.

use std::collections::BTreeMap;
use std::io;
use std::process::Command;
use std::time::Duration;

use rankwarden_protocol::{Exit, Plan, Rank};
use rustix::process::Signal;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::child::{Child, ReaperEvent};
use super::launch::Launch;
use super::logs::{Route, Stream};
use super::options::Config;
use super::output::Output;
use super::procfs;
use super::reaper::{self, Instruction, Notice, Setup};
use super::registrar::{self, Registrar};
use super::trees::{Tree, Trees};
use crate::link::{CommandRole, Listener, Location, Request, Supervised};
use crate::{SharedDir, lock, sleep_until};

const SWEEP_EVERY: Duration = Duration::from_millis(20);

pub struct Attempt {
    pub number: u32,
    pub master_port: u16,
    /// The first exit of a child before the attempt was stopped.
    pub own_exit: Option<Exit>,
    /// All but its processes.
    planned: Supervised,
    /// One for each rank, or the only one of a command that runs once.
    children: Vec<Child>,
    registered: registrar::Outputs,
    /// The registrar answers until this is dropped.
    registrar: JoinSet<()>,
    notices: UnboundedReceiver<ReaperEvent>,
    stopping: bool,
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
            master_port: 0,
            own_exit: None,
            planned: Supervised::default(),
            children: Vec::new(),
            registered: Default::default(),
            registrar: JoinSet::new(),
            notices: unbounded_channel().1,
            stopping: false,
            sweep_at: None,
            inherited_children: Vec::new(),
        }
    }

    /// Starts the command. A process that cannot be started is reported with the reason.
    /// `adjust` can change what each inherits from its reaper.
    pub fn start(
        config: &Config,
        plan: Plan,
        new_output: fn() -> Output,
        mut adjust: impl FnMut(Rank, &mut Command) -> io::Result<()>,
    ) -> Self {
        let mut attempt = Self::none(plan.attempt);
        // Once a reaper runs, it can be killed, and its children then become the launcher's.
        attempt.inherited_children = procfs::Table::read().children(std::process::id()).to_vec();
        let (launch, options) = (Launch::new(config, plan), &config.options);
        launch.write_files();
        // Before any process starts, so that none finds the socket missing.
        let listener = Listener::bind(launch.shared.registrar_socket());
        let (events, notices) = unbounded_channel();
        let (role, ranks, world_size) = (launch.role, plan.ranks(), plan.world_size());
        let (is_last_attempt, processes) = (plan.attempt > plan.max_restarts, Vec::new());
        attempt.planned = Supervised { role, ranks, world_size, is_last_attempt, processes };
        (attempt.master_port, attempt.notices) = (plan.master.port(), notices);
        let (mut pipes, mut reapers) = (BTreeMap::new(), BTreeMap::new());
        for local_rank in 0..launch.count() {
            let rank = plan.ranks().start + local_rank;
            let mut child = Child::new(rank, new_output());
            let spawned =
                reaper::spawn(&launch.command, &Setup::of(config, local_rank), |reaper| {
                    let routes = options.logs.routes(&plan, local_rank, options.role());
                    let can_be_split = routes.iter().all(Route::is_unchanged);
                    for (stream, pipe) in child.output.streams(routes)? {
                        if can_be_split {
                            pipes.insert(rustix::fs::fstat(&pipe)?.st_ino, stream);
                        }
                        match stream {
                            Stream::Out => reaper.stdout(pipe),
                            Stream::Err => reaper.stderr(pipe),
                        };
                    }
                    launch.set_variables(reaper, options, local_rank);
                    adjust(rank, reaper)
                });
            match spawned {
                Ok((pid, link)) => {
                    child.connect(pid, link, local_rank as usize, events.clone());
                    reapers.insert(pid, child.output.clone());
                }
                Err(error) => child.on_notice(Some(Notice::CannotStart(error.to_string()))),
            }
            attempt.children.push(child);
        }
        let registrar = Registrar { launch, pipes, reapers, outputs: attempt.registered.clone() };
        match listener {
            Ok(listener) => _ = attempt.registrar.spawn(registrar.serve(listener)),
            Err(error) => {
                tracing::warn!("ranks that the command starts will not be watched: {error}")
            }
        }
        attempt
    }

    pub fn was_started(&self) -> bool {
        !self.children.is_empty()
    }

    /// Whether no process of the attempt is left.
    pub fn is_empty(&self) -> bool {
        self.sweep_at.is_none() && self.children.iter().all(|child| child.reaper().is_none())
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping
    }

    pub fn reapers(&self) -> Vec<u32> {
        self.children.iter().filter_map(Child::reaper).collect()
    }

    /// Each rank's first process, once that is known.
    pub fn pids(&self) -> impl Iterator<Item = Option<u32>> {
        self.children.iter().map(|child| child.pid)
    }

    pub fn exits(&self) -> usize {
        self.children.iter().filter(|child| child.exit.is_some()).count()
    }

    pub fn instruct_all(&self, instruction: Instruction) {
        for child in &self.children {
            child.instruct(instruction.clone());
        }
    }

    /// Signals the ranks, once, and kills them after `grace`. A later call can only shorten that.
    pub fn stop(&mut self, signal: Signal, grace: Duration) {
        self.stopping = true;
        for child in &mut self.children {
            child.stop(signal, grace);
        }
    }

    /// The same with SIGTERM, but the ranks in `hold` get it later, and those in `kill` get no more
    /// grace.
    pub fn stop_after_fault(&mut self, grace: Duration, hold: &[Rank], kill: &[Rank]) {
        self.stopping = true;
        for process in &mut self.children {
            match (hold.contains(&process.rank), kill.contains(&process.rank)) {
                (true, _) => process.hold(grace),
                (_, true) => process.stop(Signal::TERM, Duration::ZERO),
                _ => process.stop(Signal::TERM, grace),
            }
        }
    }

    /// Whether a rank has yet to get the signal that the others have got.
    pub fn is_holding(&self) -> bool {
        self.children.iter().any(Child::is_held)
    }

    /// Kills the ranks that still run, and leaves running what the others have left behind.
    pub fn release(&mut self) {
        // The ranks of a command that runs once can have process groups of their own.
        if self.planned.role != CommandRole::Rank && self.exits() == 0 {
            return self.stop(Signal::TERM, Duration::ZERO);
        }
        self.stopping = true;
        self.instruct_all(Instruction::Release);
    }

    /// Makes its folders again, if a cleaner of temporary files has removed them.
    pub fn restore_folders(&self, shared: &SharedDir) {
        let shared = shared.attempt(self.number);
        let mut folders: Vec<_> =
            self.planned.ranks.clone().map(|rank| shared.rank(rank)).collect();
        if !shared.registrations().exists() {
            // Those of the registered ranks that may still be running.
            let outputs = lock(&self.registered);
            folders.extend(outputs.keys().filter(|dir| outputs[*dir].is_open()).cloned());
        }
        for folder in folders.iter().filter(|folder| !folder.exists()) {
            let _ = std::fs::create_dir_all(folder);
        }
    }

    /// Waits for one thing to happen, and deals with it. Safe to cancel.
    /// `other_reapers` are the launcher's, but not of this attempt.
    pub async fn advance(&mut self, other_reapers: &[u32]) {
        tokio::select! {
            Some((index, notice)) = self.notices.recv() => self.on_notice(index, notice),
            () = sleep_until(self.children.iter().filter_map(Child::next_step_at).min()) => {
                self.children.iter_mut().for_each(Child::take_due_step);
            }
            () = sleep_until(self.sweep_at) => self.sweep(other_reapers),
        }
    }

    pub fn status(&self) -> Supervised {
        Supervised {
            processes: self.children.iter().map(Child::status).collect(),
            ..self.planned.clone()
        }
    }

    /// Where to find the targets of `request`.
    pub fn trees(&self, request: &Request) -> Trees {
        let mut trees = Trees {
            master_port: request.master_port.unwrap_or(self.master_port),
            ..Trees::default()
        };
        for (rank, target) in request.targets.iter().filter(|_| request.attempt == self.number) {
            trees.ranks.extend(self.tree(target.location.clone()).map(|tree| (*rank, tree)));
        }
        trees
    }

    fn tree(&self, location: Location) -> Option<Tree> {
        let first = self.children.first()?;
        let (roots, output, shared_output) = match &location {
            Location::Supervised(index) => {
                let child = self.children.get(*index)?;
                (Vec::from_iter(child.reaper()), child.output.clone(), None)
            }
            Location::Command => {
                let failed =
                    self.children.iter().find(|it| it.exit.is_some_and(|it| it.0 != Exit::SUCCESS));
                (self.reapers(), failed.unwrap_or(first).output.clone(), None)
            }
            Location::Registered { dir, .. } => {
                let own = lock(&self.registered).get(dir).cloned().unwrap_or_default();
                (self.reapers(), own, Some(first.output.clone()))
            }
        };
        Some(Tree { roots, location, output, shared_output })
    }

    pub fn outputs(&self) -> impl Iterator<Item = Output> {
        let registered: Vec<_> = lock(&self.registered).values().cloned().collect();
        self.children.iter().map(|child| child.output.clone()).chain(registered)
    }

    fn on_notice(&mut self, index: usize, notice: Option<Notice>) {
        match notice {
            None => self.sweep_at = Some(Instant::now() + SWEEP_EVERY),
            Some(Notice::Exited(exit)) if !self.stopping => _ = self.own_exit.get_or_insert(exit),
            Some(_) => {}
        }
        self.children[index].on_notice(notice);
    }

    fn sweep(&mut self, other_reapers: &[u32]) {
        let spared = [&self.reapers(), other_reapers, &self.inherited_children].concat();
        let left = procfs::kill_children(|pid| spared.contains(&pid));
        self.sweep_at = (left > 0).then(|| Instant::now() + SWEEP_EVERY);
    }
}
