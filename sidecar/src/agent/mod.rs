//! The agent: reads what the ranks and their launcher show, reports it, and hands orders on.
//!
//! It holds no state that matters. If it dies the ranks run on, and a new one starts its clocks
//! from zero, which can only delay a verdict.

mod activity;
mod backoff;
mod bundle;
mod dumps;
mod failure;
mod hints;
mod observer;
mod python;
mod rank;
mod recovery;
mod saving;
mod scanning;
mod sources;
mod stopping;
pub mod upload;
mod writing;

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use rankwarden_evidence::logs::Rules;
use rankwarden_protocol::{Directive, Order, Report};
use tokio::sync::mpsc::Sender;
use tokio::time::{Instant, sleep};

pub use self::bundle::find_evidence;
use self::observer::{Agent, Depth};
use crate::link::Secrets;
use crate::{SharedDir, detached};

/// How often the ranks are looked at. An exit is seen at once.
const TICK: Duration = Duration::from_millis(200);
/// The same while a stop waits for a checkpoint.
const SHORT_TICK: Duration = Duration::from_millis(20);
/// For this long after a new order, a slot whose ranks do not run reports at every look.
const EAGER: Duration = Duration::from_secs(5);
/// With many communicators a report is costly. So one without news is followed by a rest that is this
/// many times as long as it took to make, up to [`LONGEST_REST`].
const REST_FACTOR: u32 = 200;
const LONGEST_REST: Duration = Duration::from_secs(1);
const RECONNECT: Duration = Duration::from_millis(20);
/// Until then, or their first collective, the CPU is better left to the ranks that are starting.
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
    let (mut fresh_order, mut prepare_at) = (false, Some(Instant::now() + PREPARE_AFTER));
    loop {
        let tick = if agent.status.launcher.awaits_checkpoint { SHORT_TICK } else { TICK };
        let patience = if fresh_order { Duration::ZERO } else { tick };
        let Some(news) = agent.poll(patience, Depth::Usual).await else {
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
        let has_started = report.ranks.iter().any(|rank| rank.operations > 0);
        if prepare_at.take_if(|at| has_started || *at <= began).is_some() {
            prepare_for_output();
        }
        let rest = if news { Duration::ZERO } else { began.elapsed() * REST_FACTOR };
        due_at = began + agent.config.interval.max(rest.min(LONGEST_REST));
        match exchange(report).await {
            Ok(mut directive) => {
                let is_over = matches!(directive.order, Order::Exit { .. });
                if std::mem::take(&mut failures) > 0 && !is_over {
                    tracing::info!("reports reach the coordinator again");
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
                    tracing::warn!(
                        "cannot report to the coordinator, and will keep trying: {}",
                        causes.join(": ")
                    );
                }
                failures = u32::saturating_add(failures, 1);
                due_at = Instant::now() + backoff::after(failures);
            }
        }
    }
}

/// The patterns that output is searched for are compiled on first use, which a verdict would wait for.
fn prepare_for_output() {
    drop(detached(|| Rules::builtin().scan_output(0, &Secrets::default().redact(""))));
}
