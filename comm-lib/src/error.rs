//! What can go wrong.

use std::io;
use std::time::Duration;

/// Why an operation failed. Ranks are numbered within the communicator.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or an argument cannot work. Nothing was sent, and the communicator still works.
    #[error("{0}")]
    Invalid(String),
    /// The ranks did not find each other.
    #[error("rendezvous failed while {step}")]
    #[non_exhaustive]
    Rendezvous {
        /// What this rank was doing.
        step: String,
        /// What stopped it.
        source: io::Error,
    },
    /// A connection broke. That peer may itself only have lost another.
    #[error("lost the connection to rank {peer}")]
    #[non_exhaustive]
    PeerLost {
        /// The other end.
        peer: u32,
        /// What the socket said.
        source: io::Error,
    },
    /// An operation did not finish in time.
    #[error("gave up waiting for rank {peer} after {after:?}")]
    #[non_exhaustive]
    Timeout {
        /// The peer that was waited for, which may itself wait for another.
        peer: u32,
        /// The timeout.
        after: Duration,
    },
    /// Two ranks asked for different collectives.
    #[error("this rank called {ours}, but rank {peer} called {theirs}")]
    #[non_exhaustive]
    Mismatch {
        /// The other rank.
        peer: u32,
        /// This rank's call.
        ours: String,
        /// The other's.
        theirs: String,
    },
    /// An earlier operation failed, so this communicator is closed.
    #[error("the communicator was aborted after an earlier error")]
    Aborted,
}
