//! What the agent knows of its slot, and how it keeps that up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rankwarden_protocol::{
    BundleId, Directive, DiscoveredRanks, Exit, Order, PROTOCOL_VERSION, Rank, RankEvidence,
    Report, Source, StopKind, Wants, env, name_ranks,
};
use tokio::time::{Instant, sleep, timeout};

use super::rank::RankWatch;
use super::scanning::Scanning;
use super::stopping::Stopping;
use super::{Config, dumps, recovery};
use crate::link::{Caller, CommandRole, Location, Request, Settings, Status, Target};
use crate::registry::{Registry, View};
use crate::{boot_id, node_clock};

/// The agent's clocks move at most this far in one step. If the agent or the whole machine was
/// paused, the ranks were not seen to stand still.
const LONGEST_STEP: Duration = Duration::from_secs(2);
const LAUNCHER_TIMEOUT: Duration = Duration::from_secs(10);
const INSPECTOR_TIMEOUT: Duration = Duration::from_secs(4);
/// How often the ranks' output is read while the coordinator asks for it.
const RESCAN: Duration = Duration::from_secs(2);
/// The user is told if a command has started no rank by then.
const EXPECT_RANKS_WITHIN: Duration = Duration::from_secs(120);

/// How much to find out about the ranks.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    Usual,
    /// With all ranks' output.
    Output,
    /// With that, and where to ask RAS.
    FinalDump,
    /// With that output, and all stacks.
    Stacks,
    /// With that output, and all threads of the ranks that are shutting down.
    Threads,
}

pub struct Agent {
    pub config: Config,
    /// To the launcher, or to an attached pod's inspector.
    link: Caller,
    pub directive: Directive,
    pub status: Status,
    registry: Registry,
    view: View,
    pub ranks: BTreeMap<Rank, RankWatch>,
    pub scanning: Scanning,
    pub stopping: Stopping,
    /// For how long ranks have been failing under a command that may deal with that.
    failing_for: Option<Duration>,
    polled_at: Instant,
    scanned_at: Instant,
    /// The latest incident that was dealt with.
    pub saved: BundleId,
    /// The latest attempt with an incident, and the number of its first.
    pub first_incident: Option<(u32, u32)>,
    /// The number of the latest dump.
    pub dumped: u32,
    /// The sources that it has said it watches.
    announced: BTreeSet<Source>,
    /// When to warn that no rank was found; `None` once one was.
    expects_ranks_by: Option<Instant>,
}

impl Agent {
    pub fn new(config: Config) -> Self {
        Self {
            link: Caller::new(&config.shared),
            registry: Registry::new(config.shared.clone()),
            config,
            directive: Directive::default(),
            status: Status::default(),
            view: View::default(),
            ranks: BTreeMap::new(),
            scanning: Scanning::new(Settings::default()),
            stopping: Stopping::default(),
            failing_for: None,
            polled_at: Instant::now(),
            scanned_at: Instant::now(),
            saved: BundleId::default(),
            first_incident: None,
            dumped: 0,
            announced: BTreeSet::new(),
            expects_ranks_by: Some(Instant::now() + EXPECT_RANKS_WITHIN),
        }
    }

    /// Passes the order on and takes in what has happened. Returns whether that is news, or `None`
    /// if the launcher did not answer.
    pub async fn poll(&mut self, mut patience: Duration, mut depth: Depth) -> Option<bool> {
        if depth == Depth::Usual
            && self.directive.wants.output
            && self.scanned_at.elapsed() >= RESCAN
        {
            depth = Depth::Output;
        }
        if depth != Depth::Usual {
            self.scanned_at = Instant::now();
        }
        let before = self.progress();
        let mut news = false;
        // An answer is about the ranks as they were known before it. If they have changed, ask again.
        loop {
            let request = self.request(std::mem::take(&mut patience), depth);
            let status = self.ask(&request).await?;
            if !self.follow(status) {
                break;
            }
            news = true;
        }
        let step =
            std::mem::replace(&mut self.polled_at, Instant::now()).elapsed().min(LONGEST_STEP);
        if self.fault_grace().is_some() && !self.status.is_rescuing && self.stopping.wait(step) {
            let ranks = name_ranks(&self.stopping.held);
            tracing::info!(
                "letting {ranks} finish what may be a checkpoint or an upload, before SIGTERM"
            );
        }
        for process in &self.view.ranks {
            let observation = self.status.observations.entry(process.rank).or_default();
            if let Some(watch) = self.ranks.get_mut(&process.rank) {
                news |= watch.update(process, observation, &self.scanning, step);
            }
        }
        let is_failing =
            self.view.command_handles_failures && self.ranks.values().any(RankWatch::is_failing);
        self.failing_for =
            is_failing.then(|| self.failing_for.map_or(Duration::ZERO, |time| time + step));
        self.announce();
        // Histories are wanted when ranks disagree, and then so are the lines that made the calls.
        if !self.directive.wants.histories.is_empty() {
            for (rank, watch) in self.ranks.iter().filter(|(_, watch)| watch.can_dump()) {
                let _ = dumps::ask_shim(watch.dir(), *rank);
            }
        }
        Some(news || before != self.progress())
    }

    /// A change of this is reported at once.
    fn progress(&self) -> impl PartialEq + use<> {
        let Status { launcher, test, rescue, .. } = &self.status;
        (*launcher, test.clone(), rescue.is_some(), self.discovered())
    }

    /// The grace period, while the ranks are being stopped after a fault.
    fn fault_grace(&self) -> Option<Duration> {
        match self.directive.order {
            Order::Stop { grace, how: StopKind::Fault, .. } if !self.status.launcher.empty => {
                Some(grace)
            }
            _ => None,
        }
    }

    fn request(&mut self, patience: Duration, depth: Depth) -> Request {
        let is_stopping = self.fault_grace().is_some();
        let any_failed = self.view.ranks.iter().any(|it| it.has_failed());
        let mut targets = BTreeMap::new();
        for process in &self.view.ranks {
            let Some(watch) = self.ranks.get(&process.rank) else { continue };
            let all_processes = || watch.own_processes().collect();
            let target = Target {
                location: process.location.clone(),
                has_failed: process.has_failed(),
                output: depth != Depth::Usual
                    || process.has_failed()
                    || any_failed && self.config.is_attached,
                measure: watch.needs_measuring(is_stopping),
                stack: match depth {
                    Depth::Stacks => Some(all_processes()),
                    Depth::Threads => watch.is_leaving().then(all_processes),
                    _ if self.directive.wants.stacks.contains(&process.rank) => watch.needs_stack(),
                    _ => None,
                },
                trainers: watch.trainers(),
                // They decide how the ranks are stopped, which in an attached pod is not up to us.
                writers: watch.writers(depth != Depth::Usual).filter(|_| !self.config.is_attached),
            };
            targets.insert(process.rank, target);
        }
        let (hold, kill) = self.holds_and_kills();
        Request {
            order: self.directive.order.clone(),
            rescue: self.directive.rescue.clone(),
            patience,
            hold,
            kill,
            rank_processes: self.ranks.values().flat_map(RankWatch::own_processes).collect(),
            attempt: self.status.launcher.attempt,
            targets,
            master_port: self.view.master_port,
            all_threads: depth == Depth::Threads,
            find_ras: depth == Depth::FinalDump,
        }
    }

    /// The planned ranks whose SIGTERM is to wait, and those to kill now.
    fn holds_and_kills(&mut self) -> (Vec<Rank>, Vec<Rank>) {
        let Some(grace) = self.fault_grace() else { return Default::default() };
        self.stopping.is_last = matches!(self.directive.order, Order::Stop { is_last: true, .. });
        let states = self.ranks.iter().map(|(rank, watch)| (*rank, watch.stop_state()));
        let (hold, kill) = self.stopping.decide(states, grace);
        if self.view.ranks.iter().all(|it| matches!(it.location, Location::Supervised(_))) {
            return (hold, kill);
        }
        // Signals go to the command, which stands for all its ranks.
        let all_if =
            |condition| self.status.supervised.ranks.clone().filter(move |_| condition).collect();
        (all_if(!hold.is_empty()), all_if(kill.len() == self.ranks.len()))
    }

    async fn ask(&mut self, request: &Request) -> Option<Status> {
        if !self.config.is_attached {
            return timeout(LAUNCHER_TIMEOUT, self.link.ask(request)).await.ok()?;
        }
        sleep(request.patience).await;
        // The inspector starts with the first rank, and ends with the container.
        let status = timeout(INSPECTOR_TIMEOUT, self.link.ask(request)).await;
        Some(status.ok().flatten().unwrap_or_default())
    }

    /// Takes the launcher's answer and reads the registry. Returns whether other targets follow from them.
    fn follow(&mut self, mut status: Status) -> bool {
        if let Some(settings) = status.settings.take() {
            self.scanning = Scanning::new(settings);
        }
        let earlier_attempt = self.status.launcher.attempt;
        let view = if self.config.is_attached {
            let (launcher, view) = self.registry.read_attached(&self.directive.order);
            status.launcher = launcher;
            view
        } else {
            if status.launcher.attempt != earlier_attempt {
                self.registry = Registry::new(self.config.shared.attempt(status.launcher.attempt));
            }
            self.registry.read_supervised(&status.supervised)
        };
        let is_new_attempt = status.launcher.attempt != earlier_attempt;
        if is_new_attempt {
            self.stopping = Stopping::default();
            self.expects_ranks_by =
                self.expects_ranks_by.map(|_| Instant::now() + EXPECT_RANKS_WITHIN);
        }
        let mut earlier = std::mem::take(&mut self.ranks);
        for process in &view.ranks {
            let same = earlier.remove(&process.rank).filter(|watch| watch.dir() == process.dir);
            self.ranks
                .insert(process.rank, same.unwrap_or_else(|| RankWatch::new(process.clone())));
        }
        let targets = |view: &View| -> Vec<_> {
            view.ranks.iter().map(|it| (it.rank, it.location.clone(), it.has_failed())).collect()
        };
        let has_changed = is_new_attempt || targets(&view) != targets(&self.view);
        (self.status, self.view) = (status, view);
        has_changed
    }

    /// Tells the user what is watched, or that nothing is.
    fn announce(&mut self) {
        // All of a slot's ranks run the same program.
        let in_use = self.ranks.values().take(1).flat_map(RankWatch::sources_in_use);
        if let Some(new) = Source::describe(in_use.filter(|it| self.announced.insert(*it))) {
            tracing::info!(target: "environment", "watching {new}");
        }
        if self.view.ranks.iter().any(|rank| !rank.is_placeholder) {
            self.expects_ranks_by = None;
        }
        let supervised = &self.status.supervised;
        let has_succeeded = matches!(supervised.exit(), Some((Exit::SUCCESS, _)));
        if self.view.ranks.is_empty()
            || self.expects_ranks_by.take_if(|at| has_succeeded || *at <= Instant::now()).is_none()
        {
            return;
        }
        if supervised.role == CommandRole::Any {
            tracing::warn!(
                "the command has not been seen to start a job of several ranks, so there are no \
                 ranks to watch yet"
            );
        } else {
            tracing::warn!(
                "the command looks like a launcher, but was not seen to start a rank, so a \
                 faulty rank cannot be identified; if it is not a launcher, set {}=false",
                env::COMMAND_IS_LAUNCHER
            );
        }
    }

    fn discovered(&self) -> Option<DiscoveredRanks> {
        let ranks = self.ranks.values().map(RankWatch::condition);
        let command_may_recover =
            self.failing_for.is_some_and(|time| recovery::is_possible(time, ranks));
        let world_size = self.status.supervised.world_size;
        let as_planned = DiscoveredRanks { world_size, ..DiscoveredRanks::default() };
        let ranks = self.view.discovered.clone().or(command_may_recover.then_some(as_planned))?;
        Some(DiscoveredRanks { command_may_recover, ..ranks })
    }

    pub fn report(&self) -> Report {
        let Wants { histories, times, .. } = &self.directive.wants;
        Report {
            version: PROTOCOL_VERSION,
            launcher: Some(self.status.launcher),
            ranks: self.evidence(|id| histories.iter().any(|wanted| wanted == id), *times),
            sequence: node_clock().as_micros() as u64,
            boot: boot_id(),
            saved_bundle: self.saved,
            discovered: self.discovered(),
            test: self.status.test.clone(),
            rescue: self.status.rescue.clone(),
        }
    }

    pub fn evidence(
        &self,
        wants_history: impl Fn(&str) -> bool,
        with_times: bool,
    ) -> Vec<RankEvidence> {
        let of = |(rank, watch): (&Rank, &RankWatch)| RankEvidence {
            rank: *rank,
            node: self.config.node.clone(),
            ..watch.evidence(&wants_history, with_times)
        };
        let vanished = self.view.discovered.as_ref().map_or(&[][..], |it| &it.vanished);
        self.ranks.iter().filter(|(rank, _)| !vanished.contains(rank)).map(of).collect()
    }
}
