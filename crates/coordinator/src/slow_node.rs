//! Replaces a node whose ranks are stragglers, if a rule asks for that.
//!
//! The job first only avoids the node. If the same ranks are slow on their new node, the workload is
//! the cause. Only if they are not can the node be quarantined.

use std::time::Duration;

use rankwarden_protocol::{Action, Cause, Incident, Rank, Slot, Verdict, format_duration};

use crate::machine::Coordinator;
use crate::nodes::{NodeLookup, node_name};
use crate::policy::Rule;
use crate::record::{Phase, Reason, Record, SlowNode, SlowNodeState};
use crate::stragglers;
use crate::timing::Now;
use crate::view::View;

/// The source under which the incident cites what the move has shown.
const SOURCE: &str = "after the move";

#[derive(Debug, Default)]
pub struct SlowNodeWatch {
    /// That of the node which is slow at present.
    window: Option<Window>,
    /// Since when the job has trained with none of the moved ranks named.
    clear_since: Option<Duration>,
}

/// How much time one node has cost the job since `began`.
#[derive(Debug)]
struct Window {
    node: String,
    began: Duration,
    looked_at: Duration,
    lost: Duration,
}

impl SlowNodeWatch {
    /// Takes the node that is slow now, and its share. Returns whether it has been slow enough for long enough.
    fn follow(&mut self, slow: Option<(&String, f64)>, rule: &Rule, now: Duration) -> bool {
        self.window.take_if(|window| slow.is_none_or(|(node, _)| *node != window.node));
        let Some((node, share)) = slow else { return false };
        let new =
            || Window { node: node.clone(), began: now, looked_at: now, lost: Duration::ZERO };
        let window = self.window.get_or_insert_with(new);
        let passed = now.saturating_sub(std::mem::replace(&mut window.looked_at, now));
        window.lost += passed.mul_f64(share.clamp(0., 1.));
        let length = now.saturating_sub(window.began);
        if length < rule.slow_for {
            return false;
        }
        let is_enough = window.lost >= length.mul_f64(rule.lost_share);
        if !is_enough {
            self.window = None;
        }
        is_enough
    }
}

impl Coordinator {
    pub(crate) fn follow_slow_node(&mut self, node_of: NodeLookup, now: Now) -> Option<Record> {
        let policy = &self.config.policy;
        let mut rules = (1..).zip(&policy.rules);
        let (number, rule) = rules.find(|(_, rule)| rule.causes.contains(&Cause::Straggler))?;
        let (verdict, rule) = (self.straggler().cloned(), rule.clone());
        let named = verdict.as_ref().map_or(&[][..], |it| &it.culprit_ranks);
        let node = only_node(&self.view(now), named, node_of);
        let share = self.attempt.stragglers.lost_share;
        let watch = &mut self.attempt.slow_node;
        let is_slow = watch.follow(node.as_ref().map(|it| (it, share)), &rule, now.monotonic);
        let is_among = |ranks: &[Rank]| named.iter().any(|rank| ranks.contains(rank));
        let moved = self.record.slow_node.as_ref().filter(|it| it.state == SlowNodeState::Replaced);
        if let Some(moved) = moved {
            let is_named = is_among(&moved.ranks);
            let is_clear = !is_named && self.attempt.has_trained;
            watch.clear_since = is_clear.then(|| watch.clear_since.unwrap_or(now.monotonic));
            // A straggler takes a few rounds of times to show.
            let enough = rule.slow_for.max(3 * stragglers::period(self.membership.world_size()));
            return if is_named && is_slow && node.as_ref() != Some(&moved.node) {
                Some(clear(&self.record, moved))
            } else if now.monotonic.saturating_sub(watch.clear_since?) >= enough {
                Some(confirm(&self.record, moved, rule.action))
            } else {
                None
            };
        }
        if !is_slow || is_among(&self.record.slow_ranks) {
            return None;
        }
        replace(&self.view(now), verdict?, node?, (number, &rule), node_of)
    }
}

/// The node of these ranks, if they share one.
fn only_node(view: &View, ranks: &[Rank], node_of: NodeLookup) -> Option<String> {
    let slots = ranks.iter().filter_map(|rank| view.membership.slot_of(*rank));
    let mut nodes = slots.map(|slot| node_name(slot, node_of));
    nodes.next().filter(|first| nodes.all(|node| node == *first))
}

/// `None` until spares on other nodes are ready for all slots of `node`.
fn replace(
    view: &View,
    verdict: Verdict,
    node: String,
    (number, rule): (u32, &Rule),
    node_of: NodeLookup,
) -> Option<Record> {
    let View { record, now, .. } = *view;
    let is_on_it = |slot: &Slot| node_name(*slot, node_of) == node;
    let slots: Vec<_> = view.planned_slots().into_iter().filter(is_on_it).collect();
    if view.idle_spares(node_of).iter().filter(|slot| !is_on_it(slot)).count() < slots.len() {
        return None;
    }
    let decision = format!(
        "Asking the ranks to checkpoint, and restarting them without {node}, by rule {number}: it \
         has cost the job at least {:.0} % of its time for {}.",
        100. * rule.lost_share,
        format_duration(rule.slow_for)
    );
    let (ranks, state) = (verdict.culprit_ranks.clone(), SlowNodeState::Replaced);
    let verdict = Verdict { action: Action::Restart, node: Some(node.clone()), ..verdict };
    let mut next = record.enter(Phase::Stopping, Reason::Restarting);
    next.avoid(&node, true, now);
    next.add_moving(&slots);
    let slow_node = Some(SlowNode { node, ranks, state });
    Some(Record { slow_node, ..next.with_new_incident(verdict, &decision, now) })
}

fn clear(record: &Record, moved: &SlowNode) -> Record {
    let mut next = settle(record, moved, SlowNodeState::Cleared);
    next.avoided.retain(|it| it.node != moved.node);
    next.slow_ranks.extend(&moved.ranks);
    next.slow_ranks.sort_unstable();
    next
}

fn confirm(record: &Record, moved: &SlowNode, action: Action) -> Record {
    let mut next = settle(record, moved, SlowNodeState::Confirmed);
    // A quarantine cites the latest incident.
    if let Some(incident) = incident_of_move(&mut next).filter(|_| action == Action::Quarantine) {
        incident.verdict.action = action;
        next.blamed_nodes = vec![moved.node.clone()];
    }
    next
}

fn settle(record: &Record, moved: &SlowNode, state: SlowNodeState) -> Record {
    let (settled, mut next) = (SlowNode { state, ..moved.clone() }, record.clone());
    if let Some(Incident { verdict, .. }) = incident_of_move(&mut next) {
        verdict.cite(SOURCE, settled.describe());
        verdict.evidence.rotate_right(1);
        verdict.node.take_if(|_| state == SlowNodeState::Cleared);
    }
    Record { slow_node: Some(settled), ..next }
}

fn incident_of_move(record: &mut Record) -> Option<&mut Incident> {
    let node = record.slow_node.as_ref().map(|it| &it.node);
    let is_it = |it: &Verdict| it.cause == Cause::Straggler && it.node.as_ref() == node;
    record.incident.as_mut().filter(|incident| is_it(&incident.verdict))
}

impl SlowNode {
    /// What is known of it, for a user.
    pub fn describe(&self) -> String {
        let (node, ranks) = (&self.node, rankwarden_protocol::name_ranks(&self.ranks));
        match self.state {
            SlowNodeState::Replaced => {
                format!("The job has moved {ranks} off the slow node {node}.")
            }
            SlowNodeState::Confirmed => {
                format!(
                    "The slowness of {ranks} ended with the move, so node {node} was its cause."
                )
            }
            SlowNodeState::Cleared => format!(
                "The slowness followed {ranks} to another node, so the workload is its cause. Node \
                 {node} is cleared, and the job will not move {ranks} again."
            ),
        }
    }
}
