//! What each planned rank is reported as, given what the inner launcher has done. Pure.

use std::ops::Range;
use std::time::Duration;

use rankwarden_protocol::{Exit, Rank};
use rustix::process::Signal;
use serde::Deserialize;
use tokio::time::Instant;

use crate::link::{RankStatus, Sight};

/// The signals by which a launcher ends a rank.
const ENDING: [Signal; 5] = [Signal::TERM, Signal::KILL, Signal::INT, Signal::HUP, Signal::QUIT];
/// A rank that dies of one of these was not obeying any of those.
const STRIKING: [Signal; 2] = [Signal::KILL, Signal::BUS];

/// All that the shim in the inner launcher knows of one process that it has started.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Entry {
    pub pid: u32,
    pub rank: Rank,
    pub world_size: u32,
    /// Whether its numbers are the plan's, so that it was given its own folder.
    pub watched: bool,
    /// How often its launcher would restart it.
    pub max_restarts: u32,
    /// Whether its standard error is kept apart from the other ranks'.
    pub heard: bool,
    /// What its launcher has sent it, and when on the monotonic clock.
    pub signals: Vec<(i32, f64)>,
    pub exit: Option<Exit>,
    /// The end of the file that its standard error went to, once it has failed.
    pub output: Option<String>,
    /// In a seat: the process that started it, and the port of its rendezvous.
    pub parent: u32,
    pub master_port: u16,
}

impl Entry {
    /// When its launcher began to end it, unless it has died of something else all the same: a
    /// killed process closes its sockets long before it can be reaped.
    pub fn dismissed_at(&self) -> Option<f64> {
        let was_sent = |signal: i32| self.signals.iter().any(|(sent, _)| *sent == signal);
        let among = |set: &[Signal], signal: i32| set.iter().any(|it| it.as_raw() == signal);
        let signal = self.exit.and_then(Exit::signal);
        if signal.is_some_and(|signal| among(&STRIKING, signal) && !was_sent(signal)) {
            return None;
        }
        self.signals.iter().find(|(signal, _)| among(&ENDING, *signal)).map(|(_, at)| *at)
    }

    pub fn own_exit(&self) -> Option<Exit> {
        self.exit.filter(|_| self.dismissed_at().is_none())
    }

    pub fn has_failed(&self) -> bool {
        self.own_exit().is_some_and(|exit| exit != Exit::SUCCESS)
    }
}

/// The ranks of one slot under an inner launcher.
pub struct Roster {
    ranks: Range<Rank>,
    /// Whether the command may have more to do when its ranks have ended.
    is_wrapped: bool,
    /// Each rank's latest process, and when that entry came.
    seats: Vec<Option<(Entry, Instant)>>,
    /// Whether it has started a rank that is not the plan's.
    has_strayed: bool,
    exit: Option<(Exit, Instant)>,
}

impl Roster {
    pub fn new(ranks: Range<Rank>, is_wrapped: bool) -> Self {
        let seats = vec![None; ranks.len()];
        Self { ranks, is_wrapped, seats, has_strayed: false, exit: None }
    }

    pub fn note(&mut self, entry: Entry, now: Instant) {
        if !entry.watched || !self.ranks.contains(&entry.rank) {
            self.has_strayed = true;
            return;
        }
        // After a failure the attempt is lost, and the inner launcher's restart must not hide why.
        let is_lost = self.entries().any(Entry::has_failed);
        let seat = &mut self.seats[(entry.rank - self.ranks.start) as usize];
        let is_news = seat.as_ref().is_none_or(|(old, _)| {
            if old.pid == entry.pid { old.exit.is_none() } else { !is_lost }
        });
        if is_news {
            *seat = Some((entry, now));
        }
    }

    /// Notes the end of the inner launcher itself.
    pub fn end(&mut self, exit: Exit, now: Instant) {
        self.exit.get_or_insert((exit, now));
    }

    pub fn is_unused(&self) -> bool {
        !self.has_strayed && self.entries().next().is_none()
    }

    /// Each rank's process, exit and sight, and the output that came with its entry.
    pub fn statuses(&self, now: Instant) -> Vec<RankStatus> {
        let aged = |(exit, at): (Exit, Instant)| -> (Exit, Duration) { (exit, now - at) };
        let is_lost = self.entries().any(Entry::has_failed);
        // The ranks' failure explains the launcher's, and the rest of them have no part in it.
        let end = self.exit.filter(|_| !is_lost).map(aged);
        let last = self.last_to_finish().filter(|_| end.is_none_or(|it| it.0 != Exit::SUCCESS));
        let status = |(rank, seat): (Rank, &Option<(Entry, Instant)>)| {
            let stand_in = |sight| RankStatus { rank, sight, exit: end, ..RankStatus::default() };
            let Some((entry, at)) = seat else { return stand_in(Sight::Pooled) };
            let exit = entry.own_exit().map(|exit| aged((exit, *at)));
            if last == Some(rank) || (exit.is_none() && end.is_some()) {
                return stand_in(Sight::StandIn);
            }
            // Only its last words tell a victim of a watchdog from a rank that broke by itself.
            let aborted = entry.exit.and_then(Exit::signal) == Some(Signal::ABORT.as_raw());
            let sight = match entry.dismissed_at() {
                Some(at) => Sight::Dismissed(at),
                None if aborted && !entry.heard => Sight::StandIn,
                None if self.is_wrapped => Sight::Wrapped,
                None => Sight::Own,
            };
            let (pid, output) = (Some(entry.pid), entry.output.clone());
            RankStatus { rank, pid, exit, sight, output, ..RankStatus::default() }
        };
        self.ranks.clone().zip(&self.seats).map(status).collect()
    }

    /// Once all ranks have exited with 0, the last of them. It ends as the inner launcher does.
    fn last_to_finish(&self) -> Option<Rank> {
        let finished = |seat: &Option<(Entry, Instant)>| {
            let (entry, at) = seat.as_ref()?;
            (entry.own_exit() == Some(Exit::SUCCESS)).then_some((*at, entry.rank))
        };
        let all: Option<Vec<_>> = self.seats.iter().map(finished).collect();
        all?.into_iter().max().map(|(_, rank)| rank)
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.seats.iter().flatten().map(|(entry, _)| entry)
    }
}

#[cfg(test)]
mod tests {
    use Sight::{Dismissed, Own, Pooled, StandIn};

    use super::*;

    const OK: Option<Exit> = Some(Exit::SUCCESS);
    const ONE: Option<Exit> = Some(Exit::Code(1));
    const KILLED: Option<Exit> = Some(Exit::Signal(9));
    const ABORTED: Option<Exit> = Some(Exit::Signal(6));

    fn entry(rank: Rank, signals: &[i32], exit: Option<Exit>) -> Entry {
        let signals = signals.iter().map(|signal| (*signal, 7.0)).collect();
        Entry { pid: rank, rank, watched: true, heard: true, signals, exit, ..Entry::default() }
    }

    #[test]
    fn a_rank_answers_only_for_its_own_end() {
        let dismissed = (Dismissed(7.0), None);
        let again = |rank| Entry { pid: 99, ..entry(rank, &[], None) };
        let finished = || vec![entry(2, &[], OK), entry(3, &[], OK)];
        for (case, entries, end, want) in [
            ("starting", vec![], None, [(Pooled, None); 2]),
            ("never started", vec![], ONE, [(Pooled, ONE); 2]),
            (
                "other numbers",
                vec![Entry { watched: false, ..entry(2, &[], KILLED) }, entry(0, &[], ONE)],
                OK,
                [(Pooled, OK); 2],
            ),
            (
                "killed",
                vec![entry(2, &[], KILLED), entry(3, &[15], Some(Exit::Signal(15)))],
                ONE,
                [(Own, KILLED), dismissed],
            ),
            (
                "reaped after its victim",
                vec![entry(2, &[], ONE), entry(3, &[15], KILLED)],
                ONE,
                [(Own, ONE), (Own, KILLED)],
            ),
            (
                "ignored SIGTERM",
                vec![entry(2, &[], ONE), entry(3, &[15, 9], KILLED)],
                ONE,
                [(Own, ONE), dismissed],
            ),
            (
                "was only notified",
                vec![entry(2, &[10], ONE), entry(3, &[10], None)],
                None,
                [(Own, ONE), (Own, None)],
            ),
            (
                "restarted by its launcher",
                vec![entry(2, &[], ONE), entry(3, &[15], OK), again(2), again(3)],
                None,
                [(Own, ONE), dismissed],
            ),
            (
                "aborted unheard",
                vec![Entry { heard: false, ..entry(2, &[], ABORTED) }, entry(3, &[15], None)],
                None,
                [(StandIn, ABORTED), dismissed],
            ),
            (
                "launcher killed",
                vec![entry(2, &[], OK), entry(3, &[], None)],
                KILLED,
                [(Own, OK), (StandIn, KILLED)],
            ),
            ("launcher not yet done", finished(), None, [(Own, OK), (StandIn, None)]),
            ("launcher fails last", finished(), ONE, [(Own, OK), (StandIn, ONE)]),
            ("finished", finished(), OK, [(Own, OK); 2]),
            ("next step", [finished(), vec![again(2), again(3)]].concat(), None, [(Own, None); 2]),
        ] {
            let (mut roster, now) = (Roster::new(2..4, false), Instant::now());
            entries.into_iter().for_each(|entry| roster.note(entry, now));
            end.into_iter().for_each(|exit| roster.end(exit, now));
            let statuses = roster.statuses(now).into_iter();
            let got: Vec<_> = statuses.map(|it| (it.sight, it.exit.map(|it| it.0))).collect();
            assert_eq!(got, want, "{case}");
        }
    }
}
