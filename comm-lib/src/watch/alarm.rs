//! How every rank of the job learns of a failure.
//!
//! Each rank passes the alarm to those at distances 1, 2, 4, ... on both sides. That takes at most 32
//! connections, and gets past dead or stopped ranks, rank 0 included. A receiver acknowledges twice:
//! when it has failed its own communicator, and when it has dumped.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use rankwarden_page::Trouble;
use rankwarden_protocol::Symptom;

use super::{Runtime, Tracker};
use crate::Error;
use crate::net::wire::{self, Alarm, Request};
use crate::sync::{Latch, lock, spawn};

/// A rank that takes longer to answer is not waited for.
const PATIENCE: Duration = Duration::from_secs(1);

/// This rank's part in one group's failure.
pub struct AlarmState {
    pub alarm: Alarm,
    passed_on: AtomicBool,
    dumped: Latch,
    /// The outcome of the dump, as the end of a log message.
    dump: OnceLock<String>,
}

impl Alarm {
    pub fn of(tracker: &Tracker, error: &Error) -> Self {
        let symptom = match error.trouble() {
            Some(Trouble::Symptom(symptom)) => symptom,
            _ => Symptom::LostPeer,
        };
        let origin = tracker.runtime.config.rank;
        Self { group: tracker.group.id, origin, reason: error.to_string(), symptom }
    }
}

impl Runtime {
    /// Dumps and alarms the neighbours, once for each group, and waits for their dumps and ours.
    /// Returns the outcome of ours, as the end of a log message.
    pub(super) fn spread_alarm(self: &Arc<Self>, alarm: &Alarm) -> String {
        let alarm_state = self.alarm_state(alarm);
        if !alarm_state.passed_on.swap(true, Relaxed) {
            thread::scope(|scope| {
                for rank in neighbours(self.config.rank, self.config.world_size) {
                    let _ = thread::Builder::new()
                        .spawn_scoped(scope, move || self.send_alarm(rank, alarm));
                }
                if self.config.dump_on_failure {
                    let reason = format!("rank {} reported: {}", alarm.origin, alarm.reason);
                    alarm_state.dump.get_or_init(|| self.dump_and_describe(&reason));
                }
                alarm_state.dumped.open();
            });
        }
        alarm_state.dumped.wait(self.config.dump_timeout);
        alarm_state.dump.get().cloned().unwrap_or_default()
    }

    pub(super) fn handle_alarm(
        self: &Arc<Self>,
        alarm: Alarm,
        mut caller: TcpStream,
    ) -> io::Result<()> {
        let alarm_state = self.alarm_state(&alarm);
        self.tracker(alarm.group).inspect(|tracker| tracker.fail_on_alarm(&alarm));
        // That does nothing if this rank is not in the group, or has left it.
        let is_handled = self.tracker(alarm.group).is_some_and(|t| !t.is_over(u64::MAX));
        if !is_handled && !alarm_state.passed_on.load(Relaxed) {
            let this = self.clone();
            spawn("alarm", move || _ = this.spread_alarm(&alarm))?;
        }
        caller.write_all(&[1])?;
        alarm_state.dumped.wait(self.config.dump_timeout);
        caller.write_all(&[2])
    }

    fn send_alarm(&self, rank: u32, alarm: &Alarm) -> io::Result<()> {
        let mut stream = self.endpoint.call(rank, &Request::Alarm(alarm.clone()), PATIENCE)?;
        [PATIENCE, self.config.dump_timeout].into_iter().try_for_each(|patience| {
            stream.set_read_timeout(Some(patience))?;
            wire::read_exact(&mut stream, &mut [0])
        })
    }

    fn alarm_state(&self, alarm: &Alarm) -> Arc<AlarmState> {
        let new = || {
            let (passed_on, dumped, dump) = Default::default();
            Arc::new(AlarmState { alarm: alarm.clone(), passed_on, dumped, dump })
        };
        lock(&self.alarms).entry(alarm.group).or_insert_with(new).clone()
    }
}

fn neighbours(rank: u32, size: u32) -> BTreeSet<u32> {
    let distances = (0..31).map(|power| 1 << power).take_while(|distance| *distance < size);
    distances.flat_map(|far| [(rank + far) % size, (rank + size - far) % size]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_alarm_gets_round_a_dead_rack() {
        let (size, dead) = (1000, 1..=72);
        let (mut told, mut telling) = (BTreeSet::from([0]), vec![0]);
        while let Some(rank) = telling.pop() {
            let alive = neighbours(rank, size).into_iter().filter(|rank| !dead.contains(rank));
            telling.extend(alive.filter(|rank| told.insert(*rank)));
        }
        assert_eq!(told.len(), 1000 - 72);
        assert!(neighbours(5, 1 << 16).len() <= 32 && neighbours(0, 1).is_empty());
    }
}
