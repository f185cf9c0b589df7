//! The heartbeat monitor. Whoever makes a call that can get stuck goes on duty first; if a duty
//! lasts too long, the monitor dumps and ends the process. It calls neither CUDA nor NCCL.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rankwarden_page::Trouble;
use rankwarden_protocol::Symptom;

use super::{Runtime, shutdown};
use crate::sync::{Latch, lock};

/// Time is counted in ticks, so a process that was stopped is not late when it goes on.
const TICK: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Monitor {
    /// Each duty, while its guard lives, and how long it has lasted.
    duties: Mutex<Vec<(Weak<Duty>, Duration)>>,
}

/// What a thread is doing.
pub struct Duty(&'static str);

impl Monitor {
    /// The duty ends when the result is dropped.
    pub fn on_duty(&self, what: &'static str) -> Arc<Duty> {
        let (duty, mut duties) = (Arc::new(Duty(what)), lock(&self.duties));
        duties.retain(|(duty, _)| duty.strong_count() > 0);
        duties.push((Arc::downgrade(&duty), Duration::ZERO));
        duty
    }

    fn overdue(&self, limit: Duration) -> Option<&'static str> {
        lock(&self.duties).iter_mut().find_map(|(duty, lasted)| {
            *lasted += TICK;
            duty.upgrade().filter(|_| *lasted > limit.max(TICK)).map(|duty| duty.0)
        })
    }
}

pub fn run(runtime: &Weak<Runtime>, stopped: &Latch, limit: Duration) {
    while !stopped.wait(TICK) {
        let Some(runtime) = runtime.upgrade() else { return };
        if let Some(what) = runtime.monitor.overdue(limit) {
            // CUDA calls get stuck behind collectives that wait for another rank.
            runtime.set_first_trouble(Trouble::Symptom(Symptom::Timeout));
            let reason = format!("the watchdog has been stuck for {limit:?} while {what}");
            let dumped = runtime.dump_and_say(&reason);
            let news = format!("rank {}: {reason}{dumped}", runtime.config.rank);
            shutdown::end_process(&runtime.config, news);
        }
    }
}
