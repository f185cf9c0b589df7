//! The agent: reads what the ranks and their launcher show, reports it, and hands orders on.
//!
//! It holds no state that matters. If it dies the ranks run on, and a new one starts its clocks
//! from zero, which can only delay a verdict.

mod activity;
mod backoff;
mod bundle;
mod dump_request;
mod final_dump;
mod hints;
mod python;
mod rank;
mod recorder;
mod saving;
mod source;
mod stopping;
pub mod upload;
mod writing;

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use rankwarden_protocol::{
    BundleId, Directive, Order, PROTOCOL_VERSION, Rank, RankEvidence, Report, Source, StopKind,
    Wants, name_ranks,
};
use tokio::sync::mpsc::Sender;
use tokio::time::{Instant, sleep, timeout};

use self::rank::RankWatch;
use self::stopping::Stopping;
use crate::attach::StandIn;
use crate::link::{Caller, Request, Secrets, Status};
use crate::{SharedDir, boot_id, detached, node_clock};

/// How often the ranks are looked at. An exit is seen at once.
const TICK: Duration = Duration::from_millis(200);
/// The same while a stop waits for a checkpoint.
const SHORT_TICK: Duration = Duration::from_millis(20);
/// The agent's clocks move at most this far in one step. If the agent or the whole machine was
/// paused, the ranks were not seen to stand still.
const LONGEST_STEP: Duration = Duration::from_secs(2);
const LAUNCHER_TIMEOUT: Duration = Duration::from_secs(10);
/// How often the ranks' output is read while the coordinator asks for it.
const RESCAN: Duration = Duration::from_secs(2);
/// For this long after a new order, a slot whose ranks do not run reports at every look.
const EAGER: Duration = Duration::from_secs(5);
/// With many communicators a report is costly. So one without news is followed by a rest that is this
/// many times as long as it took to make, up to [`LONGEST_REST`].
const REST_FACTOR: u32 = 200;
const LONGEST_REST: Duration = Duration::from_secs(1);
const RECONNECT: Duration = Duration::from_millis(20);
/// Until then, the CPU is better left to the ranks that are starting.
const PREPARE_AFTER: Duration = Duration::from_secs(10);

/// Where the agent looks, and how often it speaks.
#[derive(Clone, Debug)]
pub struct Config {
    /// Shared with the launcher.
    pub shared: SharedDir,
    /// The name of this node.
    pub node: Option<String>,
    /// Where evidence is saved before ranks are stopped.
    pub incidents: PathBuf,
    /// Time between reports while the ranks run and there is no news.
    pub interval: Duration,
    /// Where to queue the evidence that is asked for.
    pub uploads: Option<Sender<upload::Upload>>,
    /// Whether the ranks are started by a command of the pod's own, and not by our launcher.
    pub is_attached: bool,
}

/// Reports through `exchange`, for ever.
pub async fn run<E: Error>(
    config: Config,
    mut exchange: impl AsyncFnMut(Report) -> Result<Directive, E>,
) -> ! {
    let mut agent = Agent::new(config);
    let (mut due_at, mut ordered_at, mut failures) = (Instant::now(), Instant::now(), 0);
    let mut fresh_order = false;
    tokio::spawn(prepare_for_output());
    loop {
        let tick = if agent.status.launcher.awaits_checkpoint { SHORT_TICK } else { TICK };
        let patience = if fresh_order { Duration::ZERO } else { tick };
        let Some(news) = agent.look(patience, Depth::Usual).await else {
            sleep(RECONNECT).await;
            continue;
        };
        let is_urgent = match agent.directive.order {
            Order::Run(_) | Order::Watch { .. } => !agent.directive.wants.histories.is_empty(),
            _ => ordered_at.elapsed() < EAGER,
        };
        fresh_order = false;
        if Instant::now() < due_at && (failures > 0 || !news && !is_urgent) {
            continue;
        }
        let began = Instant::now();
        let report = agent.report();
        let rest = if news { Duration::ZERO } else { began.elapsed() * REST_FACTOR };
        due_at = began + agent.config.interval.max(rest.min(LONGEST_REST));
        match exchange(report).await {
            Ok(mut directive) => {
                let is_over = matches!(directive.order, Order::Exit { .. });
                if std::mem::take(&mut failures) > 0 && !is_over {
                    tracing::info!("reports get through again");
                }
                if let Some(save) = directive.save.take() {
                    agent.save_evidence(&save).await;
                    due_at = Instant::now();
                }
                if let Some(dump) = directive.dump.take() {
                    agent.dump(&dump).await;
                }
                if directive.order != agent.directive.order {
                    ordered_at = Instant::now();
                }
                fresh_order = directive != agent.directive;
                agent.directive = directive;
            }
            Err(error) => {
                if failures == 0 {
                    let causes = std::iter::successors(Some(&error as &dyn Error), |error| {
                        (*error).source()
                    });
                    let causes: Vec<_> = causes.map(ToString::to_string).collect();
                    tracing::warn!("cannot report, and will keep trying: {}", causes.join(": "));
                }
                failures = u32::saturating_add(failures, 1);
                due_at = Instant::now() + backoff::after(failures);
            }
        }
    }
}

/// The patterns that output is searched for are compiled on first use, which a verdict would wait for.
async fn prepare_for_output() {
    sleep(PREPARE_AFTER).await;
    drop(detached(|| rankwarden_evidence::logs::scan_tail(0, &Secrets::default().redact(""))));
}

#[derive(Clone, Copy, PartialEq)]
enum Depth {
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

struct Agent {
    config: Config,
    launcher: Caller,
    stand_in: Option<StandIn>,
    directive: Directive,
    status: Status,
    ranks: BTreeMap<Rank, RankWatch>,
    stopping: Stopping,
    looked_at: Instant,
    scanned_at: Instant,
    /// The latest incident that was dealt with.
    saved: BundleId,
    /// The number of the latest dump.
    dumped: u32,
    /// The sources that it has said it watches.
    announced: BTreeSet<Source>,
}

impl Agent {
    fn new(config: Config) -> Self {
        let (directive, status, ranks) = Default::default();
        Self {
            launcher: Caller::new(&config.shared),
            stand_in: config.is_attached.then(|| StandIn::new(&config.shared)),
            config,
            directive,
            status,
            ranks,
            stopping: Stopping::default(),
            looked_at: Instant::now(),
            scanned_at: Instant::now(),
            saved: BundleId::default(),
            dumped: 0,
            announced: BTreeSet::new(),
        }
    }

    /// Passes the order on and takes in what has happened. Returns whether that is news, or `None`
    /// if the launcher did not answer.
    async fn look(&mut self, patience: Duration, depth: Depth) -> Option<bool> {
        let is_due = self.directive.wants.output && self.scanned_at.elapsed() >= RESCAN;
        let all_output = is_due || depth != Depth::Usual;
        if all_output {
            self.scanned_at = Instant::now();
        }
        let fault_grace = match self.directive.order {
            Order::Stop { grace, how: StopKind::Fault, .. } if !self.status.launcher.empty => {
                Some(grace)
            }
            _ => None,
        };
        let signs = self.ranks.iter().map(|(rank, watch)| (*rank, watch.stop_state()));
        let (hold, kill) =
            fault_grace.map(|grace| self.stopping.decide(signs, grace)).unwrap_or_default();
        let writers = |(rank, watch): (&Rank, &RankWatch)| {
            Some((*rank, watch.writers(depth != Depth::Usual)?))
        };
        let wanted = &self.directive.wants.stacks;
        let stack = |(rank, watch): (&Rank, &RankWatch)| match depth {
            Depth::Stacks => Some((*rank, watch.own_processes().collect())),
            Depth::Threads => watch.is_leaving().then(|| (*rank, watch.own_processes().collect())),
            _ => Some((*rank, watch.needs_stack().filter(|_| wanted.contains(rank))?)),
        };
        let request = Request {
            order: self.directive.order.clone(),
            patience,
            measure: self
                .ranks
                .iter()
                .filter(|(_, watch)| watch.needs_measuring(fault_grace.is_some()))
                .map(|(rank, _)| *rank)
                .collect(),
            stacks: self.ranks.iter().filter_map(stack).collect(),
            all_threads: depth == Depth::Threads,
            writers: self.ranks.iter().filter_map(writers).collect(),
            hold,
            kill,
            all_output,
            find_ras: depth == Depth::FinalDump,
            ..Request::default()
        };
        let mut status = timeout(LAUNCHER_TIMEOUT, self.ask(request)).await.ok()??;
        status.ranks.iter_mut().for_each(|rank| rank.secrets.extend(Secrets::own()));
        let step =
            std::mem::replace(&mut self.looked_at, Instant::now()).elapsed().min(LONGEST_STEP);
        let mut news =
            status.launcher != self.status.launcher || status.discovered != self.status.discovered;
        let attempt = status.launcher.attempt;
        if attempt != self.status.launcher.attempt {
            self.ranks.clear();
            self.stopping = Stopping::default();
        } else if fault_grace.is_some() && self.stopping.wait(step) {
            let ranks = name_ranks(&self.stopping.held);
            tracing::info!("letting {ranks} finish what may be a checkpoint, before SIGTERM");
        }
        for rank in &status.ranks {
            let planned = || self.config.shared.rank(attempt, rank.rank);
            let new = || RankWatch::new(rank.seat.clone().unwrap_or_else(planned));
            news |= self.ranks.entry(rank.rank).or_insert_with(new).update(rank, step);
        }
        self.status = status;
        self.announce_sources();
        // Histories are wanted when ranks disagree, and then so are the lines that made the calls.
        if !self.directive.wants.histories.is_empty() {
            for (rank, watch) in self.ranks.iter().filter(|(_, watch)| watch.can_dump()) {
                let _ = dump_request::send(watch.dir(), *rank);
            }
        }
        Some(news)
    }

    fn announce_sources(&mut self) {
        // All of a slot's ranks run the same program.
        let in_use = self.ranks.values().take(1).flat_map(RankWatch::sources_in_use);
        if let Some(new) = Source::describe(in_use.filter(|it| self.announced.insert(*it))) {
            tracing::info!(target: "environment", "watching {new}");
        }
    }

    async fn ask(&mut self, request: Request) -> Option<Status> {
        match &mut self.stand_in {
            Some(stand_in) => Some(stand_in.answer(request, &mut self.launcher).await),
            None => self.launcher.ask(&request).await,
        }
    }

    fn report(&self) -> Report {
        let Wants { histories, times, .. } = &self.directive.wants;
        let ranks = self.evidence(|id| histories.iter().any(|wanted| wanted == id), *times);
        Report {
            version: PROTOCOL_VERSION,
            launcher: Some(self.status.launcher),
            ranks,
            sequence: node_clock().as_micros() as u64,
            boot: boot_id(),
            saved_bundle: self.saved,
            discovered: self.status.discovered.clone(),
        }
    }

    fn evidence(
        &self,
        wants_history: impl Fn(&str) -> bool,
        with_times: bool,
    ) -> Vec<RankEvidence> {
        let of = |(rank, watch): (&Rank, &RankWatch)| RankEvidence {
            rank: *rank,
            node: self.config.node.clone(),
            ..watch.evidence(&wants_history, with_times)
        };
        let vanished =
            self.status.discovered.as_ref().map_or(&[][..], |discovered| &discovered.vanished);
        self.ranks.iter().filter(|(rank, _)| !vanished.contains(rank)).map(of).collect()
    }
}
