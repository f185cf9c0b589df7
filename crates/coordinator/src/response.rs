//! From a confirmed fault to the record that responds to it.

use std::time::Duration;

use rankwarden_protocol::{Action, Cause, Exit, Incident, RankEvidence, Slot, Verdict};

use crate::cluster::Evictor;
use crate::config::RecoveryMethod;
use crate::nodes::{self, NodeLookup};
use crate::policy::{FaultFacts, PolicyDecision};
use crate::record::{Phase, Reason, Record, RestartHistory};
use crate::timing::Now;
use crate::view::View;
use crate::{checking, rescue, retry};

/// A fault that is certain enough, and old enough, to act on.
pub struct ConfirmedFault {
    pub verdict: Verdict,
    pub detected_at: f64,
    /// The line of code of a stall, and how many stalls in a row have been there.
    pub stall: Option<(String, u32)>,
    /// Whether the ranks stand still, as opposed to having failed.
    pub is_hang: bool,
}

impl ConfirmedFault {
    pub fn sudden(verdict: Verdict, now: Now) -> Self {
        Self { verdict, detected_at: now.unix, stall: None, is_hang: false }
    }
}

/// `None` if the job is to stay as it is, for an incident that is recorded already.
pub fn respond(view: &View, mut fault: ConfirmedFault, node_of: NodeLookup) -> Option<Record> {
    let View { config, record, membership, now, .. } = *view;
    let is_running = record.phase == Phase::Running;
    // A pod that is taken from a held job is a new matter. Its peers' later errors are not.
    let is_lost = fault.verdict.cause == Cause::Preempted && !config.policy.observe;
    let standing =
        record.open_incident().filter(|it| !is_lost || it.verdict.cause == Cause::Preempted);
    if let Some(incident) = standing {
        fault.detected_at = incident.detected_at;
        if incident.verdict.cause != fault.verdict.cause {
            let action = incident.verdict.cause.action();
            fault.verdict = Verdict { action, ..incident.verdict.clone() };
        }
    }
    let mut verdict = fault.verdict;
    let nodes = nodes::blame_nodes(&mut verdict, membership, node_of);
    let held =
        standing.filter(|it| !it.observed).map_or(Duration::ZERO, |it| now.since(it.acted_at));
    let ranks = view.evidence();
    let is_config = verdict.cause == Cause::Config;
    let on_nodes = is_config.then(|| retry::node_config_error(view, &ranks, node_of)).flatten();
    // Another process may have held the GPU's memory, or the next batch may be shorter.
    if on_nodes.is_some() || verdict.cause == Cause::OutOfMemory && verdict.action == Action::Fail {
        verdict.action = Action::Restart;
    }
    let held = if is_running { held } else { Duration::MAX };
    let mut facts =
        FaultFacts { has_node: !nodes.is_empty(), held, ..facts(view, &verdict, &ranks) };
    if let Some(error) = &on_nodes {
        facts.error = Some(error.description.clone());
    }
    let PolicyDecision { action, reason, blames_node, history, decision } =
        config.policy.choose(&facts, &record.history, config.recovery.replaces_lost_slots());
    let decision = match reason {
        Reason::ReachedMaxRestarts => {
            format!("{decision} To change that, set {}.", restart_limit_setting(config.recovery))
        }
        _ => decision,
    };
    let inaction = explain_inaction(view, verdict.cause, action, &decision, fault.is_hang);
    let observed = inaction.is_some();
    let (action, decision) = match (config.policy.can_restart(), observed) {
        (true, _) => (action, decision),
        (false, true) => (verdict.action, decision),
        (false, false) => (action, format!("{decision} Terminating the pods, to free their GPUs.")),
    };
    if verdict.cause == Cause::Preempted
        && view.cluster.lost.values().any(|it| it.evicted_by.is_some())
    {
        (verdict.culprit_ranks, verdict.node) = Default::default();
    }
    use Cause::{Config, Crashed, CudaError, GpuFault, Nan, OutOfMemory};
    let has_died =
        matches!(facts.cause, Config | Crashed | CudaError | GpuFault | Nan | OutOfMemory);
    let mut incident = Incident {
        exit_code: facts.exit_codes.iter().copied().find(|code| *code != 0 && has_died),
        verdict: Verdict { action, ..verdict },
        number: standing.map_or_else(|| next_number(record), |it| it.number),
        observed,
        attempt: record.attempt,
        decision: inaction.unwrap_or(decision),
        detected_at: fault.detected_at,
        acted_at: now.unix,
        rescue: None,
    };
    let mut next = record.enter(Phase::Stopping, reason);
    (next.quarantine_decision, next.moving) = (None, Vec::new());
    if !incident.stops_ranks() {
        (next.phase, next.reason) = match (observed, is_running) {
            (true, true) => (Phase::Running, Reason::Observing),
            (true, false) => (Phase::Failed, Reason::RanksFailed),
            (false, _) => (Phase::Running, Reason::Holding),
        };
        let is_new = standing.is_none() || next.reason != record.reason;
        return is_new.then_some(Record { incident: Some(incident), ..next });
    }

    let all_slots = view.all_slots();
    let is_theirs =
        matches!(facts.cause, Cause::Preempted | Cause::OutOfMemory) || all_slots.len() == 1;
    let node = nodes.first().filter(|_| nodes.len() == 1 && !is_theirs).cloned();
    let is_on = |slot: &Slot| node_of(*slot).is_some_and(|info| nodes.contains(&info.node));
    let slots = || all_slots.iter().copied().filter(is_on).collect::<Vec<_>>();
    let can_move = config.recovery != RecoveryMethod::InPlaceOrLeaveOut
        || !view.idle_spares(node_of).is_empty();
    let is_moved = action == Action::Restart && can_move;
    if blames_node {
        (next.blamed_nodes, next.moving) = (nodes.clone(), slots());
    } else if let Some(error) =
        on_nodes.filter(|_| is_moved && config.recovery.replaces_lost_slots())
    {
        next.move_slots(&error.slots, node_of, now);
        let slots = view.name_slots(&error.slots);
        incident.decision += &format!(" Moving {slots}, as the error may be specific to a node.");
    } else if is_moved && node.is_some() && node == history.last_node {
        next.move_slots(&slots(), node_of, now);
        incident.decision +=
            &format!(" Moving the job off {}, which also had the previous fault.", nodes[0]);
    }
    if config.recovery.is_by_owner() {
        // The owner recreates all pods, and those avoid the same nodes.
        next.moving.clear();
    }
    next.history = RestartHistory { last_node: node, repeated_stall: fault.stall, ..history };
    checking::count_fault(&mut next, facts.cause, view);
    if next.is_check_pending() {
        incident.decision += " The nodes are checked first, as this is the second such fault.";
    }
    Some(Record { incident: Some(incident), ..next })
}

/// What the restart limit is called where the user writes it.
fn restart_limit_setting(recovery: RecoveryMethod) -> &'static str {
    match recovery {
        RecoveryMethod::ByOwner(_) => "the annotation rankwarden.dev/max-restarts",
        RecoveryMethod::InPlaceOrReplace => "recovery.maxRestarts",
        RecoveryMethod::InPlace | RecoveryMethod::InPlaceOrLeaveOut => "--max-restarts",
    }
}

/// The decision to record if the ranks are left alone, whatever `action` the policy has chosen.
fn explain_inaction(
    view: &View,
    cause: Cause,
    action: Action,
    decision: &str,
    is_hang: bool,
) -> Option<String> {
    match view.config.recovery {
        // A job that got a signal ends, even if it is only observed.
        RecoveryMethod::InPlace if cause == Cause::Preempted => None,
        _ if view.config.policy.observe => Some(format!(
            "Only observing, so no action is taken. The decision would be: {decision}"
        )),
        RecoveryMethod::ByOwner(_) if action != Action::Hold && view.has_restarted() => {
            Some("Not restarting, because the ranks have already restarted.".into())
        }
        // An owner sees a failure by itself, but not a hang.
        RecoveryMethod::ByOwner(_) if is_hang && !view.config.policy.can_restart() => None,
        RecoveryMethod::ByOwner(_) if action == Action::Fail => {
            Some(format!("{decision} The controller that owns the pods decides what happens next."))
        }
        _ => None,
    }
}

/// Stops the ranks that hang after their work is done.
pub fn stop_lingering_ranks(view: &View, verdict: Verdict) -> Record {
    let decision = "Stopping the remaining ranks; the job counts as finished.";
    let next = view.record.enter(Phase::Stopping, Reason::HungInShutdown);
    next.with_new_incident(verdict, decision, view.now)
}

impl Record {
    /// The same, with an incident that is acted on at once.
    pub(crate) fn with_new_incident(self, verdict: Verdict, decision: &str, now: Now) -> Self {
        let incident = Incident::immediate(verdict, decision, self.attempt, now.unix);
        let incident = Some(Incident { number: next_number(&self), ..incident });
        Self { incident, quarantine_decision: None, ..self }
    }
}

fn next_number(record: &Record) -> u32 {
    record.incident.as_ref().map_or(1, |last| last.number.saturating_add(1))
}

fn facts(view: &View, verdict: &Verdict, all: &[&RankEvidence]) -> FaultFacts {
    let culprits = &verdict.culprit_ranks;
    let is_named = |rank: u32| culprits.is_empty() || culprits.binary_search(&rank).is_ok();
    let named: Vec<_> = all.iter().copied().filter(|it| is_named(it.rank)).collect();
    let code = |exit| match exit {
        Exit::Code(code) => Some(code),
        other => other.signal().map(|signal| signal.saturating_add(128)),
    };
    let lost = view.cluster.lost.iter().filter(|(slot, loss)| {
        culprits.is_empty() || view.lost_ranks(**slot, loss).into_iter().any(is_named)
    });
    let exit_codes = named.iter().filter_map(|rank| rank.process.exit().and_then(code));
    FaultFacts {
        cause: verdict.cause,
        called_for: verdict.action,
        exit_codes: exit_codes.chain(lost.filter_map(|(_, loss)| loss.exit_code)).collect(),
        // The rescued state may be its cause, and the script's checkpoint has yet to be tried.
        error: retry::error_fingerprint(verdict, &named, all)
            .filter(|_| !view.record.is_restored()),
        is_rescue_discarded: rescue::is_discarded(view),
        evicted: !view.cluster.lost.is_empty(),
        restart_condition: restart_condition(view),
        ..FaultFacts::default()
    }
}

fn restart_condition(view: &View) -> Option<&'static str> {
    if view.cluster.lost.values().any(|it| it.evicted_by == Some(Evictor::Kueue)) {
        return Some("Kueue admits the job again");
    }
    // Outside Kubernetes, the other machines may be about to get the same signal.
    let is_elastic_run = view.config.recovery == RecoveryMethod::InPlaceOrLeaveOut;
    is_elastic_run.then_some("enough nodes are available to the job")
}
