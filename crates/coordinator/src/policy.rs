//! From a cause to an action, given the user's rules and the job's history.

use std::time::Duration;

use rankwarden_protocol::{Action, Cause, format_duration};

use crate::checking::NodeCheckPolicy;
use crate::record::{Reason, RestartHistory};

/// What is done about a fault.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    /// Whether to leave the ranks alone, and only say what would be done.
    pub observe: bool,
    /// Restarts allowed without sustained progress between them.
    pub max_restarts: u32,
    /// The same for those that are not the job's fault.
    pub max_free_restarts: u32,
    /// The wait before a restart.
    pub backoff: Backoff,
    /// The first that matches overrides what a cause calls for.
    pub rules: Vec<Rule>,
    /// See [`NodeCheckPolicy`].
    pub node_check: NodeCheckPolicy,
    /// Of a job that is restarted by its owner.
    pub owner: OwnerRestarts,
}

/// How often an owner would bring its job back.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum OwnerRestarts {
    /// As often as it is asked to.
    #[default]
    Unlimited,
    /// It counts every restart, whatever the cause.
    Limited {
        /// Such as "JobSet train".
        owner: String,
        /// How many it has counted.
        used: u32,
        /// How many it allows.
        max: u32,
    },
    /// Not once more, for this reason, which follows the word "because".
    Impossible(String),
}

/// The first restart after progress comes at once, the next after `initial`, and so on, doubling.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Backoff {
    /// The shortest wait.
    pub initial: Duration,
    /// The longest.
    pub max: Duration,
}

/// A user's rule. A list that is empty matches everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    /// The verdict has one of these causes.
    pub causes: Vec<Cause>,
    /// A culprit ended with one of these codes; a signal counts as 128 plus its number.
    pub exit_codes: Vec<i32>,
    /// What to do.
    pub action: Action,
    /// Whether a restart is free. `None` leaves that to the cause.
    pub free: Option<bool>,
    /// How long a hold lasts. Then the rules after it decide.
    pub hold_for: Duration,
    /// For `straggler`: the share of the job's time that one node must cost,
    pub lost_share: f64,
    /// and for how long.
    pub slow_for: Duration,
}

/// What is known of a fault.
#[derive(Clone, Debug, Default)]
pub struct FaultFacts {
    pub cause: Cause,
    /// What the evidence calls for.
    pub called_for: Action,
    pub exit_codes: Vec<i32>,
    /// What is the same only if a restart has not helped: see [`crate::retry`].
    pub error: Option<String>,
    /// Whether a failed restore has ended the attempt, which is not the job's doing.
    pub is_rescue_discarded: bool,
    /// Whether the cluster has taken a slot away, which is not the job's doing.
    pub evicted: bool,
    /// What a restart after that eviction depends on, as a clause that follows "if".
    pub restart_condition: Option<&'static str>,
    /// Whether there is a node to quarantine.
    pub has_node: bool,
    /// How long the job has been held for it.
    pub held: Duration,
}

#[derive(Debug, PartialEq)]
pub struct PolicyDecision {
    pub action: Action,
    pub reason: Reason,
    /// Whether its node is blamed for the fault. A job that fails for it still says so.
    pub blames_node: bool,
    pub history: RestartHistory,
    pub decision: String,
}

impl Backoff {
    /// The wait before the attempt that follows `history`.
    pub(crate) fn after(&self, history: &RestartHistory) -> Duration {
        let earlier = history.restarts.saturating_add(history.free_restarts).checked_sub(2);
        earlier
            .map_or(Duration::ZERO, |n| self.initial.saturating_mul(1 << n.min(31)).min(self.max))
    }
}

impl Rule {
    fn matches(&self, facts: &FaultFacts) -> bool {
        let has_code = |code| facts.exit_codes.contains(code);
        (self.causes.is_empty() || self.causes.contains(&facts.cause))
            && (self.exit_codes.is_empty() || self.exit_codes.iter().any(has_code))
            && (self.action != Action::Hold || facts.held < self.hold_for)
    }
}

impl Policy {
    pub(crate) fn has_restart_left(&self, history: &RestartHistory) -> bool {
        history.carried_over().restarts < self.max_restarts && (self.observe || self.can_restart())
    }

    /// Whether the owner, if there is one, would bring the job back.
    pub fn can_restart(&self) -> bool {
        !matches!(self.owner, OwnerRestarts::Impossible(_))
    }

    /// `replaces_slots` is false outside Kubernetes.
    pub(crate) fn choose(
        &self,
        facts: &FaultFacts,
        before: &RestartHistory,
        replaces_slots: bool,
    ) -> PolicyDecision {
        // Rules are about the script's own errors.
        let is_discard = facts.is_rescue_discarded && facts.cause == Cause::Crashed;
        let rule = (1..).zip(&self.rules).find(|(_, rule)| !is_discard && rule.matches(facts));
        let wanted = rule.map_or(facts.called_for, |(_, rule)| rule.action);
        let is_hardware = facts.has_node && facts.called_for == Action::Quarantine;
        let blames_node = match wanted {
            Action::Quarantine => facts.has_node,
            Action::Fail => is_hardware,
            _ => false,
        };
        let mut history =
            RestartHistory { last_error: facts.error.clone(), ..before.carried_over() };
        let fail = |reason, why: &str| PolicyDecision {
            action: Action::Fail,
            reason,
            blames_node,
            history: before.carried_over(),
            decision: format!("Not restarting, because {why}."),
        };
        if let OwnerRestarts::Impossible(why) = &self.owner {
            return fail(Reason::NotRecoverable, why);
        }
        let is_eviction = facts.cause == Cause::Preempted && facts.evicted;
        let is_repeat = facts.error.is_some() && facts.error == before.carried_over().last_error;
        match (rule, wanted) {
            _ if is_eviction && !replaces_slots => {
                return fail(Reason::NotRecoverable, "a lost machine cannot be replaced");
            }
            _ if facts.cause == Cause::Preempted && !replaces_slots => {
                return fail(Reason::NotRecoverable, "the job got a termination signal");
            }
            (Some((number, rule)), Action::Hold) => {
                let time = format_duration(rule.hold_for);
                return PolicyDecision {
                    action: Action::Hold,
                    reason: Reason::Holding,
                    blames_node,
                    history: before.clone(),
                    decision: format!("Leaving the job as it is for {time}, by rule {number}."),
                };
            }
            (Some((number, _)), Action::Fail) => {
                return fail(Reason::FailedByRule, &format!("rule {number} says to fail"));
            }
            // What has worked for so long may have met a passing error, and gets one more try.
            (None, Action::Fail) if !before.sustained => {
                return fail(Reason::NotRecoverable, "the same program would fail again");
            }
            (None, Action::Restart) if is_repeat => {
                return fail(
                    Reason::RepeatedError,
                    "the previous attempt had the same error at the same place, and this one got \
                     no further. To restart anyway, add a recovery rule with the action restart",
                );
            }
            _ => {}
        }
        let is_free = rule.and_then(|(_, rule)| rule.free);
        let is_free = is_free.unwrap_or(is_eviction || is_discard || is_hardware && blames_node);
        let (used, max, kind) = match is_free {
            true => (&mut history.free_restarts, self.max_free_restarts, "free restart"),
            false => (&mut history.restarts, self.max_restarts, "restart"),
        };
        if *used >= max {
            let why = match is_free {
                true => format!(
                    "all {max} free restarts (maxFreeRestarts) were used without sustained \
                     progress"
                ),
                false if max == 0 => "no restarts are allowed".into(),
                false => format!("the restart limit of {max} is reached"),
            };
            let reason =
                if is_free { Reason::ReachedMaxFreeRestarts } else { Reason::ReachedMaxRestarts };
            return fail(reason, &why);
        }
        *used += 1;
        let mut decision = match &self.owner {
            OwnerRestarts::Limited { owner, used: theirs, max: allowed }
                if self.max_restarts == u32::MAX
                    || allowed.saturating_sub(*theirs) <= max - *used =>
            {
                format!("(restart {} of {allowed} that {owner} allows)", theirs + 1)
            }
            _ => format!("({kind} {used} of {max})"),
        };
        let wait = self.backoff.after(&history);
        if !wait.is_zero() {
            decision = format!("in {} {decision}", format_duration(wait));
        }
        let by = rule.map(|(number, _)| format!(", by rule {number}")).unwrap_or_default();
        let restart = match facts.restart_condition.filter(|_| is_eviction) {
            Some(condition) => format!("Stopping all ranks. If {condition}, they will restart"),
            None => "Restarting all ranks".into(),
        };
        PolicyDecision {
            action: if blames_node { Action::Quarantine } else { Action::Restart },
            reason: Reason::Restarting,
            blames_node,
            history,
            decision: format!("{restart} {decision}{by}."),
        }
    }
}

#[cfg(test)]
mod tests {
    use Action::{Fail, Hold, Quarantine, Restart};
    use Cause::{Crashed, GpuFault, Mismatch, Nan, Preempted};

    use super::*;

    const fn s(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn facts(cause: Cause) -> FaultFacts {
        FaultFacts { cause, called_for: cause.action(), has_node: true, ..FaultFacts::default() }
    }

    fn policy(rules: &[Rule]) -> Policy {
        let backoff = Backoff { initial: s(5), max: s(30) };
        Policy {
            max_restarts: 2,
            max_free_restarts: 3,
            backoff,
            rules: rules.into(),
            ..Policy::default()
        }
    }

    /// The action, its reason, and the restarts and free restarts used after it.
    fn choose(
        rules: &[Rule],
        facts: FaultFacts,
        history: RestartHistory,
    ) -> (Action, Reason, u32, u32) {
        let choice = policy(rules).choose(&facts, &history, true);
        (choice.action, choice.reason, choice.history.restarts, choice.history.free_restarts)
    }

    #[test]
    fn history_refines_what_a_cause_calls_for() {
        use Reason::*;
        let new = RestartHistory::default;
        let used = |restarts, free_restarts| RestartHistory { restarts, free_restarts, ..new() };
        let evicted = || FaultFacts { evicted: true, ..facts(Preempted) };
        let error = |text: &str| FaultFacts { error: Some(text.into()), ..facts(Crashed) };
        let after_a = || RestartHistory { last_error: Some("a".into()), ..used(1, 0) };
        let sustained = |history| RestartHistory { sustained: true, ..history };
        let nowhere = FaultFacts { has_node: false, ..facts(GpuFault) };
        for (case, facts, history, want) in [
            ("crash", facts(Crashed), used(1, 3), (Restart, Restarting, 2, 3)),
            ("budget", facts(Crashed), used(2, 0), (Fail, ReachedMaxRestarts, 2, 0)),
            ("earned back", facts(Crashed), sustained(used(2, 3)), (Restart, Restarting, 1, 0)),
            ("eviction", evicted(), used(2, 0), (Restart, Restarting, 2, 1)),
            ("evictions", evicted(), used(0, 3), (Fail, ReachedMaxFreeRestarts, 0, 3)),
            ("hardware", facts(GpuFault), used(2, 0), (Quarantine, Restarting, 2, 1)),
            ("no node", nowhere, new(), (Restart, Restarting, 1, 0)),
            ("hopeless", facts(Mismatch), new(), (Fail, NotRecoverable, 0, 0)),
            ("one more try", facts(Mismatch), sustained(new()), (Restart, Restarting, 1, 0)),
            ("same error", error("a"), after_a(), (Fail, RepeatedError, 1, 0)),
            ("other error", error("b"), after_a(), (Restart, Restarting, 2, 0)),
            ("much later", error("a"), sustained(after_a()), (Restart, Restarting, 1, 0)),
        ] {
            assert_eq!(choose(&[], facts, history), want, "{case}");
        }
    }

    #[test]
    fn the_first_rule_that_matches_decides_within_the_budgets() {
        let rule = |causes: &[Cause], codes: &[i32], action| Rule {
            causes: causes.into(),
            exit_codes: codes.into(),
            action,
            free: codes.contains(&75).then_some(true),
            hold_for: s(60),
            ..Rule::default()
        };
        let rules = [
            rule(&[Nan], &[], Hold),
            rule(&[Crashed], &[3, 4], Fail),
            rule(&[], &[75], Restart),
            rule(&[Nan], &[], Quarantine),
            rule(&[Mismatch, GpuFault], &[], Restart),
        ];
        let exit = |cause, code| FaultFacts { exit_codes: vec![1, code], ..facts(cause) };
        for (case, facts, want) in [
            ("hold", exit(Nan, 75), (Hold, 0, 0)),
            ("after the hold", FaultFacts { held: s(60), ..facts(Nan) }, (Quarantine, 1, 0)),
            ("cause and code", exit(Crashed, 4), (Fail, 0, 0)),
            ("another code", exit(Crashed, 5), (Restart, 1, 0)),
            ("free", exit(Crashed, 75), (Restart, 0, 1)),
            ("not hopeless", facts(Mismatch), (Restart, 1, 0)),
            ("in place", facts(GpuFault), (Restart, 1, 0)),
        ] {
            let (action, _, restarts, free) = choose(&rules, facts, RestartHistory::default());
            assert_eq!((action, restarts, free), want, "{case}");
        }
        let spent = RestartHistory { free_restarts: 3, ..RestartHistory::default() };
        assert_eq!(choose(&rules, exit(Crashed, 75), spent).0, Fail);
    }

    #[test]
    fn a_job_that_fails_of_bad_hardware_still_accuses_its_node() {
        let fail = policy(&[Rule { action: Fail, ..Rule::default() }]);
        let blames_node =
            |cause| fail.choose(&facts(cause), &RestartHistory::default(), true).blames_node;
        assert_eq!((blames_node(GpuFault), blames_node(Crashed)), (true, false));
    }

    #[test]
    fn the_wait_doubles_from_the_second_restart_free_ones_included() {
        let wait = |free_restarts| {
            let history =
                RestartHistory { restarts: 1, free_restarts, ..RestartHistory::default() };
            policy(&[]).backoff.after(&history).as_secs()
        };
        assert_eq!([0, 1, 2, 3, 4, u32::MAX].map(wait), [0, 5, 10, 20, 30, 30]);
    }
}
