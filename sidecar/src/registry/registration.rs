//! One registered rank: the events of its record, and what follows from them. Pure.
//!
//! `shim/_rankwarden/registry.py` and the NCCL plugin write the events. Times are seconds of the
//! node's monotonic clock.

use std::path::PathBuf;
use std::time::Duration;

use rankwarden_protocol::{Exit, Rank};
use rustix::process::Signal;
use serde::Deserialize;

use super::view::RankProcess;
use crate::link::Location;

/// The signals by which a parent ends a rank.
const ENDING: [Signal; 5] = [Signal::TERM, Signal::KILL, Signal::INT, Signal::HUP, Signal::QUIT];
/// A rank that dies of one of these, unless it was sent, has died of something else.
const SUDDEN: [Signal; 2] = [Signal::KILL, Signal::BUS];

#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum Event {
    /// Always the first.
    Started(Registration),
    /// Its parent is about to send it this signal.
    Signalled { signal: i32, at: f64 },
    /// Told by the rank as it ends, and by its parent afterwards.
    Exited { exit: Exit, at: f64, output: Option<String> },
    /// It has begun to destroy its process groups.
    Destroying,
    /// It has joined a job again, under the same numbers.
    Joined,
    /// The process runs on, but no longer as this rank.
    Left,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Registration {
    pub rank: Rank,
    pub world_size: u32,
    pub pid: u32,
    pub parent: u32,
    /// The port of its rendezvous; 0 if that is not known.
    pub master_port: u16,
    /// Whether its parent is a launcher such as torchrun, which has registered it.
    pub by_launcher: bool,
    pub has_own_output: bool,
    #[serde(skip)]
    pub dir: PathBuf,
    #[serde(skip)]
    pub life: Life,
}

/// What has happened to it since it started.
#[derive(Clone, Debug, Default)]
pub struct Life {
    /// When it was last seen alive, and when it was first seen to be gone.
    pub alive_at: f64,
    pub gone_at: Option<f64>,
    /// With the time at which its end was first told.
    pub exit: Option<(Exit, f64)>,
    pub has_left: bool,
    pub has_destroyed_groups: bool,
    /// Those that it was sent before that.
    signals: Vec<(i32, f64)>,
    output: Option<String>,
}

impl Registration {
    /// `None` unless the events begin with a valid start.
    pub fn new(dir: PathBuf, events: Vec<Event>, now: f64) -> Option<Self> {
        let mut events = events.into_iter();
        let Event::Started(started) = events.next()? else { return None };
        let mut registration =
            Self { dir, life: Life { alive_at: now, ..Life::default() }, ..started };
        for event in events {
            registration.apply(event);
        }
        (registration.rank < registration.world_size).then_some(registration)
    }

    pub fn apply(&mut self, event: Event) {
        let life = &mut self.life;
        match event {
            Event::Signalled { signal, at } if life.exit.is_none() => {
                life.signals.push((signal, at))
            }
            Event::Exited { exit, at, output } => {
                life.output = output;
                life.exit = match life.exit {
                    // It was on its way out already when its parent ended it.
                    Some(own) if exit.signal().is_some_and(|it| is_among(&ENDING, it)) => Some(own),
                    Some((_, first)) => Some((exit, first)),
                    None => Some((exit, at)),
                };
            }
            Event::Destroying => life.has_destroyed_groups = true,
            Event::Joined => life.has_destroyed_groups = false,
            Event::Left => life.has_left = true,
            Event::Started(_) | Event::Signalled { .. } => {}
        }
    }

    pub fn note_liveness(&mut self, is_alive: bool, now: f64) {
        match self.life.gone_at {
            None if is_alive => self.life.alive_at = now,
            None => self.life.gone_at = Some(now),
            Some(_) => {}
        }
    }

    pub fn runs(&self) -> bool {
        self.life.gone_at.is_none()
    }

    /// When its parent began to end it. A killed process closes its sockets long before it can be
    /// reaped, so its parent may signal one that has already died of something else.
    pub fn terminated_at(&self) -> Option<f64> {
        let Life { signals, exit, .. } = &self.life;
        if let Some(fatal) = exit.and_then(|(exit, _)| exit.signal())
            && is_among(&SUDDEN, fatal)
            && signals.iter().all(|(sent, _)| *sent != fatal)
        {
            return None;
        }
        signals.iter().find(|(signal, _)| is_among(&ENDING, *signal)).map(|(_, at)| *at)
    }

    /// How it has ended, unless its parent ended it.
    pub fn own_exit(&self) -> Option<Exit> {
        let (exit, _) = self.life.exit?;
        (!self.runs() && self.terminated_at().is_none()).then_some(exit)
    }

    pub fn has_failed(&self) -> bool {
        self.own_exit().is_some_and(|exit| exit != Exit::SUCCESS)
    }

    /// Whether it is gone, and neither it nor its parent has told why.
    pub fn has_vanished(&self) -> bool {
        !self.runs() && self.life.exit.is_none() && self.terminated_at().is_none()
    }

    /// The time since it ended.
    pub fn dead_for(&self, now: f64) -> Duration {
        let at = self.life.exit.map(|(_, at)| at).or(self.life.gone_at).unwrap_or(now);
        Duration::try_from_secs_f64(now - at).unwrap_or_default()
    }

    pub fn process(&self, now: f64) -> RankProcess {
        let Self { rank, pid, parent, by_launcher, has_own_output, .. } = *self;
        let dir = self.dir.clone();
        let running = self.runs().then_some(pid);
        RankProcess {
            rank,
            location: Location::Registered { dir: dir.clone(), pid: running, parent, by_launcher },
            dir,
            pid: Some(pid),
            has_own_output,
            exit: self.own_exit().map(|exit| (exit, self.dead_for(now))),
            terminated_at: self.terminated_at(),
            known_until: Some(now),
            logged_output: self.life.output.clone(),
            ..RankProcess::default()
        }
    }
}

fn is_among(signals: &[Signal], number: i32) -> bool {
    signals.iter().any(|signal| signal.as_raw() == number)
}

#[cfg(test)]
impl Registration {
    /// A running rank whose process id is 100 more than its number.
    pub fn of(rank: Rank, world_size: u32) -> Self {
        let (pid, by_launcher, has_own_output) = (100 + rank, true, true);
        Self { rank, world_size, pid, by_launcher, has_own_output, ..Self::default() }
    }

    /// The same after its parent has sent it `signals` at second 7, and it has ended at second 8.
    pub fn after(mut self, signals: &[i32], exit: Option<Exit>) -> Self {
        for &signal in signals {
            self.apply(Event::Signalled { signal, at: 7. });
        }
        if let Some(exit) = exit {
            self.apply(Event::Exited { exit, at: 8., output: None });
            self.life.gone_at = Some(8.);
        }
        self
    }

    /// The same after it has gone without a word, between two looks.
    pub fn gone(mut self, alive_at: f64, gone_at: f64) -> Self {
        (self.life.alive_at, self.life.gone_at) = (alive_at, Some(gone_at));
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_was_exiting_keeps_its_own_exit_when_its_parent_ends_it() {
        let events = [
            r#"{"event": "started", "at": 1, "rank": 1, "world_size": 2, "pid": 7}"#,
            r#"{"event": "exited", "at": 2, "exit": {"code": 3}}"#,
            r#"{"event": "signalled", "at": 3, "signal": 15}"#,
            r#"{"event": "exited", "at": 4, "exit": {"signal": 15}}"#,
        ];
        let events = events.map(|line| serde_json::from_str(line).unwrap());
        let mut rank = Registration::new(PathBuf::new(), events.into(), 5.).unwrap();
        assert_eq!(rank.own_exit(), None, "it still holds its lock");
        rank.note_liveness(false, 5.);
        assert_eq!(rank.process(5.).exit, Some((Exit::Code(3), Duration::from_secs(3))));
    }
}
