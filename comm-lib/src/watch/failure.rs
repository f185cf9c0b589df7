//! How a communicator ends. The first failure wins, and one thread handles it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use rankwarden_page::Trouble;
use rankwarden_protocol::Symptom;

use super::{Tracker, desync, shutdown};
use crate::net::wire::Alarm;
use crate::sync::{lock, spawn, within};
use crate::{Error, OnFailure, log};

/// The longest wait for a communicator to be freed. NCCL's destroy waits for the node's other ranks,
/// and its abort for CUDA graphs, which the caller can only drop once it has its error.
const CLOSING: Duration = Duration::from_secs(5);
/// Standard error may be a pipe that nobody reads.
const LOGGING: Duration = Duration::from_secs(1);

pub struct FailureState {
    pub error: Error,
    /// Whether all have been told and have dumped, and any abort is over or overdue.
    pub is_handled: bool,
    wants_next_call: bool,
}

impl FailureState {
    /// A rank can hear of a mismatch before it has made its own call. That call is still recorded,
    /// because the majority is found by counting such calls.
    pub fn wants_next_call(&mut self) -> bool {
        std::mem::take(&mut self.wants_next_call)
    }
}

impl Tracker {
    /// Fails the communicator, and does not wait.
    pub fn fail(self: &Arc<Self>, error: Error) {
        self.begin(error, None, self.runtime.config.on_failure);
    }

    /// Fails the communicator, and returns the error that its callers are to get.
    pub fn give_up(self: &Arc<Self>, error: Error) -> Error {
        self.fail(error);
        self.outcome(lock(&self.state))
    }

    /// Fails the communicator because another rank has.
    pub(super) fn fail_on_alarm(self: &Arc<Self>, alarm: &Alarm) {
        let error = Error::PeerFailed { peer: alarm.origin, reason: alarm.reason.clone() };
        self.begin(error, Some(alarm.clone()), self.runtime.config.on_failure);
    }

    pub fn abort(self: &Arc<Self>) {
        self.begin(Error::Aborted, None, OnFailure::Return);
        self.close(false);
    }

    /// Refuses further calls. The other ranks are told only if that cuts an operation short.
    pub fn retire(self: &Arc<Self>) {
        self.refresh();
        if !lock(&self.state).queue.pending.is_empty() {
            self.begin(Error::Aborted, None, OnFailure::Return);
        }
        if self.mark(Error::Aborted, None) {
            self.settle(Error::Aborted);
        }
        self.outcome(lock(&self.state));
    }

    /// Retires it and frees the engine; gently if all its operations have finished.
    pub fn close(self: &Arc<Self>, is_whole: bool) {
        self.retire();
        let engine = self.engine.clone();
        if is_whole { _ = within(CLOSING, "close", move || engine.close()) } else { self.stop() }
    }

    fn begin(self: &Arc<Self>, error: Error, received: Option<Alarm>, then: OnFailure) {
        let symptom = received.as_ref().map(|alarm| Trouble::Symptom(alarm.symptom));
        if !self.mark(error.clone(), symptom.or(error.trouble())) {
            return;
        }
        let this = self.clone();
        let handle_failure = move || this.handle_failure(error, received, then);
        if spawn("failure", handle_failure.clone()).is_err() {
            handle_failure();
        }
    }

    /// Returns whether this is the first failure.
    fn mark(&self, error: Error, trouble: Option<Trouble>) -> bool {
        let mut state = lock(&self.state);
        if state.failure.is_some() {
            return false;
        }
        let is_mismatch = trouble == Some(Trouble::Symptom(Symptom::Disagreement));
        let wants_next_call = is_mismatch && state.queue.pending.is_empty();
        let poisons_stream = self.engine.needs_polling() && !state.queue.pending.is_empty();
        if poisons_stream {
            self.runtime.poison(Some(error.clone()));
        }
        state.failure =
            Some(FailureState { error: error.clone(), is_handled: false, wants_next_call });
        self.failing.store(true, Release);
        drop(state);
        if trouble.is_some() {
            self.runtime.set_trouble(trouble);
        }
        self.engine.interrupt();
        self.changed.notify_all();
        if poisons_stream {
            let is_behind = |other: &Arc<Self>| !lock(&other.state).queue.pending.is_empty();
            for other in self.runtime.trackers().into_iter().filter(is_behind) {
                other.fail(error.clone());
            }
        }
        true
    }

    fn handle_failure(&self, mut error: Error, received: Option<Alarm>, then: OnFailure) {
        let runtime = &self.runtime;
        if let Error::Timeout { desync, .. } = &mut error
            && runtime.config.desync_report
        {
            *desync = desync::survey(self).map(Box::new);
        }
        let dumped = runtime.spread_alarm(&received.unwrap_or_else(|| Alarm::of(self, &error)));
        let message =
            format!("rank {}, group {}: {error}{dumped}", runtime.config.rank, self.group.name);
        if then == OnFailure::Exit {
            shutdown::end_process(&runtime.config, message);
        }
        within(LOGGING, "log", move || log::warn(&message));
        self.engine.release();
        if then == OnFailure::Abort || self.engine.holds_a_call() {
            self.stop();
        }
        self.settle(error);
    }

    fn stop(&self) {
        let (runtime, engine) = (self.runtime.clone(), self.engine.clone());
        within(CLOSING, "abort", move || {
            let _watched = runtime.monitor.watch("aborting a communicator");
            engine.release();
            engine.abort();
        });
    }

    fn settle(&self, error: Error) {
        self.page().inspect(|(page, slot)| page.close(*slot));
        if let Some(failure) = &mut lock(&self.state).failure {
            (failure.error, failure.is_handled) = (error, true);
        }
        self.changed.notify_all();
    }
}
