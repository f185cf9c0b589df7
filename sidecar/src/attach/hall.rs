//! Which seats belong to the attempt, and what their ranks are reported as. Pure.
//!
//! The pod's command may start its ranks again at any time, and ranks of two starts must never be
//! judged together. So later ones wait as newcomers, until the operator begins an attempt for them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rankwarden_protocol::{DiscoveredRanks, Launcher, MAX_RANKS_PER_SLOT, Order, Rank};
use tokio::time::Instant;

use crate::launcher::inner::Entry;
use crate::link::{RankStatus, Sight, Status};

#[derive(Clone, Debug)]
pub struct Seat {
    pub dir: PathBuf,
    pub entry: Entry,
    /// When its rank was seen to be gone.
    pub left_at: Option<Instant>,
}

type Seats = BTreeMap<Rank, Seat>;

#[derive(Debug, Default)]
pub struct Hall {
    pub attempt: u32,
    pub members: Seats,
    pub newcomers: Seats,
    /// Whether the attempt still takes members.
    is_open: bool,
}

fn world_size(seats: &Seats) -> Option<u32> {
    seats.values().next().map(|seat| seat.entry.world_size)
}

fn any_runs(seats: &Seats) -> bool {
    seats.values().any(|seat| seat.left_at.is_none())
}

fn fits(seats: &Seats, entry: &Entry) -> bool {
    !seats.contains_key(&entry.rank)
        && seats.len() < MAX_RANKS_PER_SLOT as usize
        && world_size(seats).is_none_or(|size| size == entry.world_size)
}

impl Hall {
    /// Takes a new seat, with the attempt that an earlier agent has given it to.
    pub fn admit(&mut self, seat: Seat, attempt: Option<u32>) {
        if attempt.is_some_and(|attempt| attempt > self.attempt) {
            *self = Self { attempt: attempt.unwrap_or_default(), ..Self::default() };
        }
        let joins =
            attempt.map_or(self.is_open && self.newcomers.is_empty(), |it| it == self.attempt);
        if joins && fits(&self.members, &seat.entry) {
            self.members.insert(seat.entry.rank, seat);
        } else if attempt.is_none() {
            if !fits(&self.newcomers, &seat.entry) {
                self.newcomers.clear();
            }
            self.newcomers.insert(seat.entry.rank, seat);
        }
    }

    pub fn obey(&mut self, order: &Order) {
        if let Order::Watch { attempt } = *order
            && attempt != self.attempt
            && !self.newcomers.is_empty()
        {
            (self.attempt, self.members) = (attempt, std::mem::take(&mut self.newcomers));
        }
        self.is_open = *order == Order::Watch { attempt: self.attempt };
        // Ranks that came and went while the attempt stood met its ruins, and tell nothing new.
        if self.is_open && !any_runs(&self.newcomers) {
            self.newcomers.clear();
        }
    }

    pub fn seats(&mut self) -> impl Iterator<Item = &mut Seat> {
        self.members.values_mut().chain(self.newcomers.values_mut())
    }

    pub fn status(&self, now: Instant) -> Status {
        let has_failed = |seat: &Seat| seat.left_at.is_some() && seat.entry.has_failed();
        let is_lost = self.members.values().any(has_failed);
        // A failure explains why its launcher ends the others.
        let has_vanished = |seat: &&Seat| {
            let is_explained = is_lost && seat.entry.dismissed_at().is_some();
            seat.left_at.is_some() && seat.entry.own_exit().is_none() && !is_explained
        };
        let status = |Seat { dir, entry, left_at }: &Seat| RankStatus {
            rank: entry.rank,
            pid: Some(entry.pid),
            sight: match entry.dismissed_at() {
                Some(at) => Sight::Dismissed(at),
                None if entry.heard => Sight::Wrapped,
                None => Sight::Unheard,
            },
            exit: entry.own_exit().zip(left_at.map(|at| now - at)),
            output: entry.output.clone(),
            seat: Some(dir.clone()),
            ..RankStatus::default()
        };
        Status {
            launcher: Launcher {
                attempt: self.attempt,
                empty: !any_runs(&self.members),
                ..Launcher::default()
            },
            ranks: self.members.values().map(status).collect(),
            ras: None,
            discovered: Some(DiscoveredRanks {
                world_size: world_size(&self.members).unwrap_or(0),
                vanished: self
                    .members
                    .values()
                    .filter(has_vanished)
                    .map(|it| it.entry.rank)
                    .collect(),
                pending: world_size(&self.newcomers),
                pending_run: any_runs(&self.newcomers),
                command_may_recover: false,
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use rankwarden_protocol::Exit;

    use super::*;

    fn seat(rank: Rank, pid: u32) -> Seat {
        let entry = Entry { rank, pid, world_size: 4, ..Entry::default() };
        Seat { dir: PathBuf::new(), entry, left_at: None }
    }

    fn pids(seats: &Seats) -> Vec<u32> {
        seats.values().map(|seat| seat.entry.pid).collect()
    }

    fn watching(seats: impl IntoIterator<Item = Seat>) -> Hall {
        let mut hall = Hall::default();
        seats.into_iter().for_each(|seat| hall.admit(seat, None));
        hall.obey(&Order::Watch { attempt: 1 });
        hall
    }

    #[test]
    fn ranks_of_two_starts_are_never_mixed() {
        let mut hall = watching([seat(0, 10)]);
        for seat in [seat(1, 11), seat(0, 20), seat(2, 22)] {
            hall.admit(seat, None);
        }
        assert_eq!((pids(&hall.members), pids(&hall.newcomers)), (vec![10, 11], vec![20, 22]));
        hall.admit(seat(0, 30), None);
        hall.obey(&Order::Watch { attempt: 1 });
        assert_eq!((pids(&hall.members), pids(&hall.newcomers)), (vec![10, 11], vec![30]));
        hall.obey(&Order::Watch { attempt: 2 });
        assert_eq!((hall.attempt, pids(&hall.members), hall.newcomers.len()), (2, vec![30], 0));
    }

    #[test]
    fn newcomers_that_die_while_the_attempt_stands_begin_no_other() {
        for (order, want) in [(Order::Watch { attempt: 1 }, 0), (Order::Wait, 1)] {
            let mut hall = watching([seat(0, 10)]);
            hall.admit(Seat { left_at: Some(Instant::now()), ..seat(0, 20) }, None);
            hall.obey(&order);
            assert_eq!(hall.newcomers.len(), want);
        }
    }

    #[test]
    fn a_new_agent_finds_the_attempt_that_the_old_one_had() {
        let mut hall = Hall::default();
        for (pid, attempt) in [(10, Some(2)), (20, Some(3)), (30, None)] {
            hall.admit(seat(0, pid), attempt);
        }
        assert_eq!(
            (hall.attempt, pids(&hall.members), pids(&hall.newcomers)),
            (3, vec![20], vec![30])
        );
    }

    #[test]
    fn only_an_end_that_nothing_explains_is_a_vanishing() {
        let now = Instant::now();
        let ended = |rank, is_told: bool, exit| {
            let signals = is_told.then_some((15, 1.0)).into_iter().collect();
            let entry = Entry { signals, exit, ..seat(rank, rank).entry };
            Seat { entry, left_at: Some(now), ..seat(rank, rank) }
        };
        let (failed, terminated) = (Some(Exit::Code(1)), Some(Exit::Signal(15)));
        for (case, seats, want) in [
            ("container killed", [ended(0, false, None), ended(1, false, None)], vec![0, 1]),
            (
                "launcher told to end",
                [ended(0, true, failed), ended(1, true, terminated)],
                vec![0, 1],
            ),
            ("after a failure", [ended(0, false, failed), ended(1, true, terminated)], vec![]),
            ("no launcher", [ended(0, false, failed), ended(1, false, None)], vec![1]),
        ] {
            assert_eq!(watching(seats).status(now).discovered.unwrap().vanished, want, "{case}");
        }
        // A rank that keeps its own seat writes its code before it is gone.
        let leaving = Seat { left_at: None, ..ended(0, false, failed) };
        assert_eq!(watching([leaving]).status(now).ranks[0].exit, None);
    }
}
