//! Follows one attempt's findings over time: when a fault is named, and when to act on it.
//!
//! Reports are not taken at one instant. When a long pause ends, some show the job before and some
//! after, and the mixture can look like a different stall of the same great length. So a verdict on
//! a stall counts only once it has lasted longer than the time between reports. So does a deadline
//! that has become shorter.

use std::time::Duration;

use rankwarden_diagnosis::{Finding, Urgency};
use rankwarden_protocol::{Cause, Rank, Verdict, Wants};

use crate::deadline::LONG;
use crate::timing::{Now, REPORT_TTL, VERDICT_SETTLES};

/// A wait is named after this long, or at its deadline if that is sooner.
const NAME_AFTER: Duration = Duration::from_secs(5);
/// Stacks are asked for this long before that, so that they are there in time.
const ASK_AHEAD: Duration = Duration::from_secs(2);
/// Stacks that are this much overdue are done without.
const STACKS_OVERDUE: Duration = Duration::from_secs(2);
/// Stacks are read at least once a minute, so a wait that they have not shown for longer is over.
const UNSEEN: Duration = Duration::from_secs(90);

/// What makes two verdicts on a stall the same: the cause, the culprits, and whether a rank waits.
type VerdictKey = (Cause, Vec<Rank>, bool);

#[derive(Debug, Default)]
pub struct Suspicion {
    /// The current verdict, and when its culprits were first named.
    pub named: Option<(Verdict, f64)>,
    pub wants: Wants,
    pub fatal_since: Option<Duration>,
    asked_since: Option<Duration>,
    standing: Option<(VerdictKey, Duration)>,
    deadline: Duration,
    /// Since when all deadlines have been shorter than that, and the longest of them.
    shorter: Option<(Duration, Duration)>,
    /// The culprits of a wait that only stacks show, and when it was first and last seen.
    undated: Option<(Vec<Rank>, Duration, Duration)>,
}

impl Suspicion {
    /// Takes the latest finding, and returns whether to act on it. `deadline` is that of its stall.
    pub fn follow(&mut self, finding: Finding, deadline: Duration, now: Now) -> bool {
        let stands = self.stands(&finding, now);
        let deadline = self.settled(deadline, now);
        let (ask, name, act) = match &finding.urgency {
            Urgency::Healthy => (false, false, false),
            Urgency::Fatal { patience } => {
                let since = *self.fatal_since.get_or_insert(now.monotonic);
                (true, true, now.monotonic.saturating_sub(since) >= *patience)
            }
            Urgency::Stalled(stall) => {
                let name_at = match stall.waiting {
                    true => NAME_AFTER.min(deadline),
                    false if deadline == Duration::MAX => {
                        LONG.saturating_add(stall.waited.saturating_sub(stall.inactive))
                    }
                    false => deadline,
                };
                let ask = stall.waited.saturating_add(ASK_AHEAD.min(name_at / 2)) >= name_at;
                let asked_for = self.asked_since.map(|since| now.monotonic.saturating_sub(since));
                let informed =
                    stall.complete || asked_for.is_some_and(|t| t >= ASK_AHEAD + STACKS_OVERDUE);
                if !stands && ask && self.named.is_some() {
                    // The old verdict stays until the new one has settled.
                    self.wants = finding.wants;
                    return false;
                }
                let sure = informed && stands;
                let lasted = match stall.is_undated {
                    true => self.seen_for(&finding.verdict.culprit_ranks, now).min(stall.waited),
                    false => stall.waited,
                };
                (ask, sure && stall.waited >= name_at, sure && lasted >= deadline)
            }
        };
        if !matches!(finding.urgency, Urgency::Fatal { .. }) {
            self.fatal_since = None;
        }
        // Where nobody is known to wait, only the stacks can show that somebody does.
        let is_blind = !matches!(&finding.urgency, Urgency::Stalled(stall) if stall.waiting);
        self.asked_since = ask.then(|| self.asked_since.unwrap_or(now.monotonic));
        self.wants = if ask || is_blind { finding.wants } else { Wants::default() };
        self.wants.output = ask;
        let verdict = finding.verdict;
        let earlier = self.named.take().filter(|(old, _)| {
            let sharpened = old.cause == verdict.cause && old.culprit_ranks.is_empty();
            let was_named = |rank| old.culprit_ranks.binary_search(rank).is_ok();
            sharpened || verdict.culprit_ranks.iter().any(was_named)
        });
        self.named = name.then(|| (verdict, earlier.map_or(now.unix, |(_, at)| at)));
        act
    }

    fn seen_for(&mut self, culprits: &[Rank], Now { monotonic: now, .. }: Now) -> Duration {
        self.undated
            .take_if(|(old, _, last)| old != culprits || now.saturating_sub(*last) >= UNSEEN);
        let first = self.undated.as_ref().map_or(now, |(_, first, _)| *first);
        self.undated = Some((culprits.into(), first, now));
        now.saturating_sub(first)
    }

    fn settled(&mut self, deadline: Duration, Now { monotonic: now, .. }: Now) -> Duration {
        let (since, longest) = self.shorter.take().unwrap_or((now, deadline));
        let longest = longest.max(deadline);
        if longest >= self.deadline || now.saturating_sub(since) > VERDICT_SETTLES {
            self.deadline = longest;
        } else {
            self.shorter = Some((since, longest));
        }
        self.deadline
    }

    fn stands(&mut self, finding: &Finding, now: Now) -> bool {
        let Verdict { cause, culprit_ranks, .. } = &finding.verdict;
        let waiting = matches!(&finding.urgency, Urgency::Stalled(stall) if stall.waiting);
        let key = (*cause, culprit_ranks.clone(), waiting);
        self.standing.take_if(|(old, _)| *old != key);
        let (_, since) = self.standing.get_or_insert((key, now.monotonic));
        // A verdict that names nobody must outlast every report that it began with.
        now.monotonic.saturating_sub(*since)
            > if culprit_ranks.is_empty() { REPORT_TTL } else { VERDICT_SETTLES }
    }
}
