//! Watches one running attempt: whether it has finished, made progress, or met a fault to act on.

use std::mem::take;
use std::time::Duration;

use rankwarden_diagnosis::{Finding, Stall, Urgency, diagnose};
use rankwarden_protocol::{Cause, Exit, Rank, RankEvidence, Verdict, Wait, name_ranks};

use crate::attached::Admission;
use crate::cluster::Fate;
use crate::config::RecoveryMethod;
use crate::deadline::{Deadline, Limit, StallHistory};
use crate::hints;
use crate::last_wait::LastWait;
use crate::pauses::{Pauses, PhaseAllowance};
use crate::response::ConfirmedFault;
use crate::slow_node::SlowNodeWatch;
use crate::stats::{START_UP_OPERATIONS, StatsCollector};
use crate::stragglers::Stragglers;
use crate::suspicion::Suspicion;
use crate::timing::{Now, REPORT_TTL, SLOWEST_RECONNECT};
use crate::view::View;

/// An attempt that made progress for this long resets the job's restart budget.
const SUSTAINED: Duration = Duration::from_secs(600);
/// A launcher can report SIGTERM before the caller has seen its pod's deletion. A signal that
/// nothing explains by then, as from a failing probe, would come again, and so costs a restart.
const EXPLAIN_WITHIN: Duration = Duration::from_secs(2);
/// Evidence is saved this long before the job's own timeout expires, as ranks then abort.
const BEFORE_OWN_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct AttemptMonitor {
    pub suspicion: Suspicion,
    pub stragglers: Stragglers,
    pub slow_node: SlowNodeWatch,
    pub collector: StatsCollector,
    /// Whether every rank runs, and no fault is named. Only then is the job restarted by choice.
    pub is_healthy: bool,
    /// Since when enough slots have been ready for a larger size.
    pub can_grow_since: Option<Duration>,
    /// Since when stacks are gathered for a dump.
    pub gathering_since: Option<Duration>,
    /// Since when no process of an attached job is left.
    pub empty_since: Option<Duration>,
    /// Whether more of its pods may join.
    pub admission: Admission,
    /// Whether its pods have run a second job of the same size.
    pub has_second_job: bool,
    /// That of the present stall.
    pub deadline: Option<Deadline>,
    /// Whether the job's own timeout is about to end the wait that is named.
    pub is_about_to_time_out: bool,
    /// The number of the dump that saves the evidence of that wait.
    pub dump_before_timeout: Option<u32>,
    /// Whether all ranks have come past the collectives of their start-up.
    pub has_trained: bool,
    last_wait: Option<LastWait>,
    loss_seen_at: Option<Duration>,
    allowance: PhaseAllowance,
    /// The highest step that a trainer has reported, and when.
    step: Option<(u64, Duration)>,
    /// The first and the latest moment at which all ranks made progress.
    progress: Option<(Duration, Duration)>,
}

pub enum Assessment {
    /// Every rank reports, and the job moves.
    Moving,
    /// Nothing to act on.
    Unclear,
    Finished,
    /// The work is done, and ranks hang on their way out.
    Lingering(Verdict),
    Fault(ConfirmedFault),
}

impl AttemptMonitor {
    pub fn is_sustained(&self) -> bool {
        self.progress.is_some_and(|(first, last)| last.saturating_sub(first) >= SUSTAINED)
    }

    pub fn has_last_wait(&self) -> bool {
        self.last_wait.is_some()
    }

    /// For when the membership has changed, and rank numbers may mean other processes.
    pub fn forget_stall(&mut self) {
        (self.suspicion, self.stragglers, self.allowance) = Default::default();
        (self.deadline, self.last_wait, self.is_about_to_time_out) = (None, None, false);
        self.collector.forget_ranks();
    }

    pub fn assess(&mut self, view: &View, pauses: &mut Pauses) -> Assessment {
        let View { config, record, now, .. } = *view;
        let (ranks, world_size) = (view.evidence(), view.membership.world_size());
        let finding = diagnose_members(view, &ranks);
        self.stragglers.follow(&finding.verdict, finding.lost_share, world_size, view.age);
        self.is_healthy = false;
        self.collector.follow(&finding, &ranks, view);
        let all_report = ranks.len() == world_size as usize;
        let all_finished = view.has_finished();
        if all_finished && finding.urgency == Urgency::Healthy {
            return Assessment::Finished;
        }
        if let Some(verdict) = view.loss().filter(|_| !all_finished) {
            let first_seen = *self.loss_seen_at.get_or_insert(now.monotonic);
            let unexplained = config.recovery.replaces_lost_slots() && view.cluster.lost.is_empty();
            if unexplained && now.monotonic.saturating_sub(first_seen) < EXPLAIN_WITHIN {
                return Assessment::Unclear;
            }
            return Assessment::Fault(ConfirmedFault::sudden(verdict, now));
        }

        let stall = match &finding.urgency {
            Urgency::Stalled(stall) => Some(stall.clone()),
            Urgency::Healthy | Urgency::Fatal { .. } => None,
        };
        let is_fatal = matches!(finding.urgency, Urgency::Fatal { .. });
        let waited = stall.as_ref().map(|stall| stall.waited);
        let limit = hints::longest_limit(&ranks);
        let excused = self.allowance.follow(limit, waited.unwrap_or_default(), now.monotonic);
        self.follow_progress(&ranks, waited.map(|it| it.saturating_sub(excused)), view, pauses);
        let place = stall.as_ref().and_then(|stall| stall.place.clone());
        let last = record.history.repeated_stall.as_ref();
        let past = StallHistory {
            has_restart_left: config.policy.has_restart_left(&record.history),
            longest_pause: pauses.longest(),
            repeats: last.filter(|(last, _)| Some(last) == place.as_ref()).map_or(0, |(_, n)| *n),
        };
        let (mut finding, usual) = blame_silence(view, &ranks, past, finding);
        self.deadline = usual.map(|usual| hints::deadline(&mut finding.verdict, &ranks, usual));
        let deadline = self.deadline.map_or(Duration::ZERO, |deadline| match deadline.limit {
            Limit::Now => deadline.after,
            _ => deadline.after.saturating_add(excused),
        });
        // A silent slot is a loss, which no command can deal with.
        let is_held = view.may_command_recover() && finding.verdict.cause != Cause::Preempted;
        self.last_wait = self.last_wait.take().and_then(|it| it.update(&ranks, is_held, now));
        let standing = self.last_wait.as_ref().filter(|_| is_fatal);
        let named_at = standing
            .and_then(|it| it.explain(&mut finding.verdict, &ranks, config.recovery.is_by_owner()));
        let latest =
            waited.map(|_| (finding.verdict.culprit_ranks.clone(), take(&mut finding.waits)));
        let may_lack_culprit = finding.verdict.culprit_ranks.is_empty()
            && view.age < SLOWEST_RECONNECT
            && view.is_any_unreported();
        let is_actionable =
            self.suspicion.follow(finding, deadline, now) && !may_lack_culprit && !is_held;
        if self.suspicion.fatal_since.is_none() {
            self.follow_wait(stall.as_ref());
            self.remember_wait(latest, &ranks, now);
        }
        let is_finished = stall.as_ref().is_some_and(|stall| stall.is_finished);
        let is_moving = all_report && !is_fatal && waited.is_none_or(|waited| waited < REPORT_TTL);
        let is_running = |rank: &&RankEvidence| rank.process.exit().is_none();
        self.is_healthy = all_report
            && self.suspicion.named.is_none()
            && ranks.iter().all(is_running)
            && !hints::is_any_in_phase(&ranks);
        match self.suspicion.named.clone() {
            Some((verdict, _)) if is_actionable && is_finished => Assessment::Lingering(verdict),
            Some((verdict, detected_at)) if is_actionable => {
                let detected_at = named_at.unwrap_or(detected_at);
                let stall = place.map(|place| (place, past.repeats + 1));
                Assessment::Fault(ConfirmedFault {
                    verdict,
                    detected_at,
                    stall,
                    is_hang: !is_fatal,
                })
            }
            None if is_moving => Assessment::Moving,
            _ => Assessment::Unclear,
        }
    }

    fn follow_wait(&mut self, stall: Option<&Stall>) {
        let named = self.suspicion.named.as_ref();
        let expires_soon = |stall: &Stall| {
            let own = stall.timeout.filter(|_| stall.waiting && !stall.is_undated);
            own.is_some_and(|own| {
                let ahead = BEFORE_OWN_TIMEOUT.min(own.setting.length / 4);
                stall.waited.saturating_add(ahead) >= own.expires_at
            })
        };
        self.is_about_to_time_out = named.is_some() && stall.is_some_and(expires_soon);
        self.dump_before_timeout.take_if(|_| named.is_none());
    }

    /// `latest` has the culprits and the waits of the latest stall. What was named stays for a moment
    /// after those have changed.
    fn remember_wait(
        &mut self,
        latest: Option<(Vec<Rank>, Vec<Wait>)>,
        ranks: &[&RankEvidence],
        now: Now,
    ) {
        let Some(named @ (verdict, _)) = &self.suspicion.named else { return };
        if verdict.culprit_ranks.is_empty() {
            self.last_wait.take_if(|it| it.has_ended);
        } else if let Some((_, waits)) =
            latest.filter(|(culprits, _)| *culprits == verdict.culprit_ranks)
        {
            let is_due = self.is_about_to_time_out;
            self.last_wait = Some(LastWait::new(named, &waits, ranks, is_due, now));
        }
    }

    fn follow_progress(
        &mut self,
        ranks: &[&RankEvidence],
        stall: Option<Duration>,
        view: &View,
        pauses: &mut Pauses,
    ) {
        let now = view.now.monotonic;
        let all_report = ranks.len() == view.membership.world_size() as usize;
        let under_way =
            all_report && ranks.iter().all(|rank| rank.operations >= START_UP_OPERATIONS);
        self.has_trained |= under_way;
        match stall {
            Some(waited) if under_way && !hints::is_any_in_phase(ranks) => {
                pauses.observe(waited, now);
            }
            _ => pauses.discard(),
        }
        if let Some(step) = hints::step(ranks) {
            self.step.take_if(|(highest, _)| step > *highest);
            self.step.get_or_insert((step, now));
        }
        // Of a program whose collectives are not seen, staying alive is all that can be asked.
        let is_unwatched = all_report && ranks.iter().all(|rank| rank.comms.is_empty());
        if under_way || is_unwatched && stall.is_none() {
            let quiet = ranks.iter().map(|rank| rank.quiet).max().filter(|_| under_way);
            let first = self.progress.map_or(now, |(first, _)| first);
            // Where steps are reported, collectives alone are no progress.
            let moved = now.saturating_sub(quiet.unwrap_or_default());
            self.progress = Some((first, self.step.map_or(moved, |(_, at)| at)));
        }
    }
}

/// Diagnoses the members, and drops what the circumstances do not bear out.
fn diagnose_members(view: &View, ranks: &[&RankEvidence]) -> Finding {
    let membership = view.membership;
    let mut finding = diagnose(membership.world_size(), ranks.iter().copied());
    let culprits = &finding.verdict.culprit_ranks;
    let names_members =
        !culprits.is_empty() && culprits.iter().all(|it| membership.slot_of(*it).is_some());
    // The missing ranks may be an outsider's, which has yet to start them or has finished.
    let may_await_outsider =
        !membership.is_complete() && !membership.outsiders.is_empty() && !names_members;
    let is_ignored = match (view.config.recovery, &finding.urgency) {
        (RecoveryMethod::ByOwner(workload), _) => workload.is_idling(&finding, ranks),
        (_, Urgency::Stalled(_)) => {
            membership.has_overlap || may_await_outsider || view.has_incompatible_agent()
        }
        (_, Urgency::Fatal { .. }) if view.has_incompatible_agent() => {
            finding.verdict = undiagnosed_failure(ranks);
            false
        }
        _ => false,
    };
    if is_ignored {
        (finding.verdict, finding.urgency) = (Verdict::new(Cause::None, ""), Urgency::Healthy);
    }
    finding
}

/// Exit statuses alone do not tell a culprit from its victims.
fn undiagnosed_failure(ranks: &[&RankEvidence]) -> Verdict {
    let failed = ranks.iter().filter(|it| it.process.exit().is_some_and(|it| it != Exit::SUCCESS));
    let suspect_ranks: Vec<_> = failed.map(|it| it.rank).collect();
    let summary = format!(
        "The attempt ended with a failure of {}. The cause is not known, because the agents and \
         the operator run different rankwarden versions.",
        name_ranks(&suspect_ranks)
    );
    Verdict { suspect_ranks, ..Verdict::new(Cause::Unknown, summary) }
}

/// Returns the finding, with its deadline if it is a stall. A silent node may only be cut off from us, so it is blamed
/// once its peers stall or fail or, if it has none, once the cluster has given it up.
fn blame_silence(
    view: &View,
    ranks: &[&RankEvidence],
    past: StallHistory,
    finding: Finding,
) -> (Finding, Option<Deadline>) {
    let deadline = |cause, stall: &Stall| Some(view.config.timeouts.deadline(cause, stall, past));
    let silence = view.silence();
    let silence =
        silence.filter(|_| view.age > REPORT_TTL && finding.verdict.culprit_ranks.is_empty());
    let is_given_up = ranks.iter().all(|rank| rank.process.exit().is_some())
        && view.cluster.lost.values().all(|loss| loss.fate == Fate::Unreachable { evicted: true });
    match (silence, finding.urgency.clone()) {
        (Some(verdict), _) if is_given_up => {
            let urgency = Urgency::Fatal { patience: Duration::ZERO };
            (Finding { verdict, urgency, ..finding }, None)
        }
        (Some(verdict), Urgency::Fatal { .. }) => (Finding { verdict, ..finding }, None),
        (Some(verdict), Urgency::Stalled(stall)) => {
            let deadline = deadline(verdict.cause, &Stall { idle: Duration::MAX, ..stall });
            (Finding { verdict, ..finding }, deadline)
        }
        (None, Urgency::Stalled(stall)) => {
            let deadline = deadline(finding.verdict.cause, &stall);
            (finding, deadline)
        }
        _ => (finding, None),
    }
}
