//! The heartbeat monitor. A thread registers each call that can get stuck; if one lasts too long, the
//! monitor dumps and ends the process. It calls neither CUDA nor NCCL.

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
    /// Each call, while its guard lives, and how long it has lasted.
    calls: Mutex<Vec<(Weak<WatchedCall>, Duration)>>,
}

/// What a thread is doing.
pub struct WatchedCall(&'static str);

impl Monitor {
    /// The call is watched until the result is dropped.
    pub fn watch(&self, what: &'static str) -> Arc<WatchedCall> {
        let (call, mut calls) = (Arc::new(WatchedCall(what)), lock(&self.calls));
        calls.retain(|(call, _)| call.strong_count() > 0);
        calls.push((Arc::downgrade(&call), Duration::ZERO));
        call
    }

    fn overdue(&self, limit: Duration) -> Option<&'static str> {
        lock(&self.calls).iter_mut().find_map(|(call, lasted)| {
            *lasted += TICK;
            call.upgrade().filter(|_| *lasted > limit.max(TICK)).map(|call| call.0)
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
            let dumped = runtime.dump_and_describe(&reason);
            let message = format!("rank {}: {reason}{dumped}", runtime.config.rank);
            shutdown::end_process(&runtime.config, message);
        }
    }
}
