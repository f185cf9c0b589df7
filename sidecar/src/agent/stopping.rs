//! After a fault: which ranks get SIGTERM later, and which get SIGKILL sooner. Pure.
//!
//! SIGTERM in the middle of a checkpoint leaves half of one, from which the next attempt may fail to
//! resume. A rank that is blocked in a dead collective never gets to run its handler for the signal.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwarden_protocol::Rank;

/// A checkpoint may take this many grace periods, while the rank keeps writing.
const LONGEST_CHECKPOINT: u32 = 10;
/// What a rank goes on with after its own end, such as an upload, may take this many while data moves.
const LONGEST_UPLOAD: u32 = 60;
/// A rank that has been idle for this long is not between two files of a checkpoint.
const IDLE_IN_CHECKPOINT: Duration = Duration::from_secs(10);
/// A thread that saves in the background leaves no longer gap.
const GAP_IN_BACKGROUND: Duration = Duration::from_millis(2500);
/// After SIGTERM, every rank has this long to show that it works,
const LEAST_GRACE: Duration = Duration::from_secs(3);
/// which it has not if it was measured as doing nothing for this long.
const STILL: Duration = Duration::from_secs(2);
const TELL_AFTER: Duration = Duration::from_secs(1);

/// What a rank shows of itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct StopState {
    /// Whether only processes that it has left behind can be running.
    pub has_exited: bool,
    /// Whether it has exited with an error, or is about to for a peer's fault.
    pub has_failed: bool,
    pub handles_sigterm: bool,
    /// Whether its script has ended, and threads or exit handlers of its own may be saving.
    pub is_in_exit_handlers: bool,
    /// Whether it has issued a collective that is unfinished or has failed.
    pub is_in_collective: bool,
    /// Whether that keeps its own code from running.
    pub is_blocked: bool,
    /// Time since it wrote anything that may be a checkpoint, if that was after its last collective.
    pub since_write: Option<Duration>,
    /// Time since it or its descendants wrote or sent anything.
    pub since_any_write: Option<Duration>,
    /// Time since it wrote a lot, whatever its collectives were doing.
    pub since_large_write: Option<Duration>,
    pub idle: Duration,
    /// Time since it moved data through files or sockets.
    pub no_data: Duration,
}

/// One attempt's stop.
#[derive(Debug, Default)]
pub struct Stopping {
    /// The ranks that the verdict says have hung.
    pub hung: Vec<Rank>,
    /// Those whose signal waits because they seem to be saving.
    pub held: Vec<Rank>,
    /// Whether no restart follows.
    pub is_last: bool,
    /// Whether a rank has failed before we signalled it. Until then, torchrun stops none.
    has_seen_failure: bool,
    is_told: bool,
    age: Duration,
    /// At which age each rank was let have its signal.
    signalled: BTreeMap<Rank, Duration>,
}

impl Stopping {
    /// Returns whether it is time to tell the user why the stop is slow, which happens once.
    pub fn wait(&mut self, step: Duration) -> bool {
        self.age += step;
        !self.held.is_empty()
            && self.age > TELL_AFTER
            && !std::mem::replace(&mut self.is_told, true)
    }

    /// The ranks whose signal is to wait, and those to kill now.
    pub fn decide(
        &mut self,
        ranks: impl Iterator<Item = (Rank, StopState)>,
        grace: Duration,
    ) -> (Vec<Rank>, Vec<Rank>) {
        let (mut hold, mut kill) = (Vec::new(), Vec::new());
        self.held.clear();
        let ranks: Vec<_> = ranks.collect();
        self.has_seen_failure |=
            ranks.iter().any(|(rank, it)| it.has_failed && !self.signalled.contains_key(rank));
        for (rank, signs) in ranks {
            let has_hung = self.hung.contains(&rank);
            let longest_hold = signs.longest_hold(has_hung, self, grace);
            if !self.signalled.contains_key(&rank) && self.age < longest_hold {
                hold.push(rank);
                self.held.extend((!signs.has_exited || self.age >= LEAST_GRACE).then_some(rank));
                continue;
            }
            let signalled = *self.signalled.entry(rank).or_insert(self.age);
            if self.age - signalled >= LEAST_GRACE && signs.is_past_saving(has_hung) {
                kill.push(rank);
            }
        }
        (hold, kill)
    }
}

impl StopState {
    /// For how long its signal may wait, given what it seems to be saving.
    fn longest_hold(&self, has_hung: bool, stop: &Stopping, grace: Duration) -> Duration {
        let Stopping { is_last, age, has_seen_failure, .. } = *stop;
        let in_background = self.since_large_write.is_some_and(|since| since < GAP_IN_BACKGROUND);
        let is_free = !has_hung && !self.is_in_collective && !self.is_blocked;
        let in_foreground = is_free
            && self.since_write.is_some_and(|since| since < grace)
            && self.idle < IDLE_IN_CHECKPOINT;
        let is_exiting = self.is_in_exit_handlers && !has_hung;
        let has_written = |within| self.since_any_write.is_some_and(|since| since < within);
        // What it has left behind is measured only from now on.
        let may_upload = age < LEAST_GRACE || has_written(GAP_IN_BACKGROUND);
        let periods = match () {
            () if self.has_exited && is_last && may_upload => LONGEST_UPLOAD,
            () if self.has_exited => 0,
            () if is_exiting && is_last && !has_seen_failure => LONGEST_UPLOAD,
            () if is_exiting && has_written(IDLE_IN_CHECKPOINT) => LONGEST_UPLOAD,
            () if in_background && is_last && self.is_blocked => LONGEST_UPLOAD,
            () if in_foreground || is_exiting && self.idle < IDLE_IN_CHECKPOINT => {
                LONGEST_CHECKPOINT
            }
            () if in_background || is_exiting => 1,
            () => 0,
        };
        grace.saturating_mul(periods)
    }

    fn is_past_saving(&self, has_hung: bool) -> bool {
        if self.has_exited {
            return self.idle >= STILL && !self.handles_sigterm;
        }
        self.is_blocked && self.no_data >= STILL || has_hung && self.idle >= STILL
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn s(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    /// The seconds at which a rank gets SIGTERM and, if that is before its grace has ended, SIGKILL.
    fn stop(has_hung: bool, signs: impl Fn(u64) -> StopState) -> (u64, Option<u64>) {
        let hung = has_hung.then_some(0).into_iter().collect();
        run(Stopping { hung, ..Stopping::default() }, signs)
    }

    fn run(mut stopping: Stopping, signs: impl Fn(u64) -> StopState) -> (u64, Option<u64>) {
        let mut signalled = None;
        for second in 0.. {
            let (hold, kill) = stopping.decide([(0, signs(second))].into_iter(), s(30));
            signalled = signalled.or(hold.is_empty().then_some(second));
            match signalled {
                Some(at) if !kill.is_empty() => return (at, Some(second)),
                Some(at) if second >= at + 30 => return (at, None),
                _ => _ = stopping.wait(s(1)),
            }
        }
        unreachable!()
    }

    #[test]
    fn a_checkpoint_finishes_before_the_signal_but_not_for_ever() {
        let writing = StopState { since_write: Some(s(0)), ..StopState::default() };
        let blocked = StopState { is_in_collective: true, is_blocked: true, ..writing };
        assert_eq!(stop(false, |at| if at < 90 { writing } else { blocked }).0, 90);
        assert_eq!(stop(false, |_| writing).0, 300);
        let paused =
            |at| StopState { since_write: Some(s(at)), idle: s(at), ..StopState::default() };
        assert_eq!((stop(false, paused).0, stop(true, paused).0), (10, 0));
        let in_background =
            |at: u64| StopState { since_large_write: Some(s(at.saturating_sub(5))), ..blocked };
        assert_eq!(stop(false, in_background).0, 8);
    }

    /// It moves data until second `end`, and then does nothing.
    fn uploads_until(end: u64, at: u64) -> StopState {
        let since = s(at.saturating_sub(end));
        StopState {
            idle: since,
            no_data: since,
            since_any_write: Some(since),
            ..StopState::default()
        }
    }

    #[test]
    fn exit_handlers_go_on_while_they_work() {
        let exiting = |signs| StopState { is_in_exit_handlers: true, ..signs };
        assert_eq!(stop(false, |at| exiting(uploads_until(0, at))).0, 30);
        assert_eq!(stop(false, |at| exiting(uploads_until(900, at))).0, 910);
        assert_eq!(stop(false, |at| exiting(uploads_until(9000, at))).0, 1800);
        let computes = |at| StopState { idle: s(0), ..exiting(uploads_until(0, at)) };
        assert_eq!(stop(false, computes).0, 300);
    }

    #[test]
    fn with_no_restart_to_come_quiet_exit_handlers_go_on_as_under_torchrun() {
        let quiet = |at| StopState { is_in_exit_handlers: true, ..uploads_until(0, at) };
        let after = |peers: &[StopState]| {
            let mut stopping = Stopping { is_last: true, ..Stopping::default() };
            peers.iter().for_each(|peer| _ = stopping.decide([(1, *peer)].into_iter(), s(30)));
            run(stopping, quiet).0
        };
        let failed = StopState { has_failed: true, ..StopState::default() };
        assert_eq!(after(&[StopState::default(), failed]), 1800, "our signal ended the peer");
        assert_eq!(after(&[failed]), 30);
    }

    #[test]
    fn what_a_dead_rank_has_left_may_finish_an_upload_unless_a_restart_waits() {
        let left = |at| StopState { has_exited: true, ..uploads_until(600, at) };
        assert_eq!(run(Stopping { is_last: true, ..Stopping::default() }, left).0, 603);
        let unmeasured = |_| StopState { has_exited: true, ..StopState::default() };
        assert_eq!(run(Stopping { is_last: true, ..Stopping::default() }, unmeasured).0, 3);
        assert_eq!(stop(false, left).0, 0);
    }

    #[test]
    fn only_a_rank_that_cannot_save_loses_its_grace_period() {
        let still = StopState { idle: s(9), no_data: s(9), ..StopState::default() };
        let blocked = StopState { is_in_collective: true, is_blocked: true, idle: s(0), ..still };
        let exited = StopState { has_exited: true, ..still };
        for (case, has_hung, signs, want) in [
            ("its handler waits for a server", false, still, None),
            ("blocked, and spinning", false, blocked, Some(3)),
            ("blocked, but a thread saves", false, StopState { no_data: s(0), ..blocked }, None),
            ("hung", true, still, Some(3)),
            ("hung, but its handler works", true, StopState { idle: s(0), ..still }, None),
            ("what it left ignores the signal", false, exited, Some(3)),
            (
                "the trainer below a shell has a handler",
                false,
                StopState { handles_sigterm: true, ..exited },
                None,
            ),
        ] {
            assert_eq!(stop(has_hung, |_| signs), (0, want), "{case}");
        }
    }
}
