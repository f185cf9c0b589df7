//! Watches operations, so that none can hang unnoticed.
//!
//! ```text
//! Runtime     one for each `connect`: recorder, page, endpoint, and three threads
//!   watchdog    polls each communicator's engine and deadline
//!   monitor     ends the process if the watchdog or an abort is stuck
//!   listener    hears other ranks' alarms and questions
//! Tracker     one for each communicator: its queue of operations, and its failure
//! ```
//!
//! A failure goes in this order: ask who joined (after a timeout), tell the other ranks while
//! dumping, wait for their dumps, abort, and only then give the caller the error.

mod alarm;
mod desync;
mod failure;
mod monitor;
mod queue;
mod runtime;
#[allow(unsafe_code)]
mod shutdown;
mod tracker;
mod watchdog;

use rankwarden_protocol::Trace;
pub use runtime::Runtime;
pub use tracker::Tracker;

use crate::Error;

/// A backend's engine, as its tracker sees it. Any thread may call these; all but `close` more than once.
pub trait Watched: Send + Sync + 'static {
    /// Whether operations finish unnoticed until [`poll`](Self::poll) is called.
    fn needs_polling(&self) -> bool {
        false
    }

    /// Tells the tracker what has finished, and returns any asynchronous error.
    fn poll(&self, _tracker: &Tracker) -> Result<(), Error> {
        Ok(())
    }

    /// The tracker has failed: calls that wait should return.
    fn interrupt(&self);

    /// The other ranks have been told: data that was held back may go.
    fn release(&self) {}

    /// Whether a call is stuck in it, or has been left half done, so that only an abort can help.
    fn holds_a_call(&self) -> bool {
        false
    }

    /// Stops everything and frees it. This can hang.
    fn abort(&self);

    /// Frees it once all has finished. This can wait for other ranks.
    fn close(&self) {
        self.abort();
    }

    /// The trace that the plugin keeps, if it records this communicator.
    fn plugin_trace(&self) -> Option<Trace> {
        None
    }
}
