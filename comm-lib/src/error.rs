//! What can go wrong.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rankwarden_page::Trouble;
use rankwarden_protocol::{Symptom, name_ranks};

/// Why something failed. Ranks are those of the whole job, also in a group that was split off.
///
/// [`Invalid`](Self::Invalid), [`Unsupported`](Self::Unsupported) and [`Dump`](Self::Dump) leave a
/// communicator as it was. Any other error of an operation ends it, and every later call returns
/// that error again.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or an argument cannot work. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// There is no driver, GPU or NCCL, or this NCCL is too old for the call. Nothing was sent.
    #[error("{0}")]
    Unsupported(String),
    /// The ranks did not find each other.
    #[error("rendezvous failed while {step}")]
    #[non_exhaustive]
    Rendezvous {
        /// What this rank was doing.
        step: String,
        /// What stopped it.
        source: Arc<io::Error>,
    },
    /// A connection broke. That peer may itself only have lost another.
    #[error("lost the connection to rank {peer}")]
    #[non_exhaustive]
    PeerLost {
        /// The other end.
        peer: u32,
        /// What the socket said.
        source: Arc<io::Error>,
    },
    /// Another rank met an error first, and said so. That does not make it the cause.
    #[error("rank {peer} reported: {reason}")]
    #[non_exhaustive]
    PeerFailed {
        /// The rank that met the error.
        peer: u32,
        /// Its error.
        reason: String,
    },
    /// An operation did not finish in time.
    #[error("{operation} did not finish within {after:?}{}", .desync.as_ref().map(|d| format!(": {d}")).unwrap_or_default())]
    #[non_exhaustive]
    Timeout {
        /// Such as `all-reduce #7 of group world`.
        operation: String,
        /// The timeout.
        after: Duration,
        /// Who joined it and who did not, unless that report is switched off.
        desync: Option<Box<Desync>>,
    },
    /// Two ranks asked for different things. Only TCP notices this.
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
    /// The NaN check found one in a buffer that this rank was about to send.
    #[error("rank {rank} has NaN at index {index} of the buffer that it sends in {operation}")]
    #[non_exhaustive]
    Nan {
        /// This rank.
        rank: u32,
        /// Such as `all-reduce #7 of group world`.
        operation: String,
        /// The first element that is NaN.
        index: u64,
    },
    /// NCCL reported an error.
    #[error("NCCL failed while {step}: {message}")]
    #[non_exhaustive]
    Nccl {
        /// What it was doing.
        step: &'static str,
        /// The `ncclResult_t`.
        code: i32,
        /// Its meaning, and NCCL's last warning.
        message: String,
    },
    /// CUDA reported an error, which may be that of an earlier kernel.
    #[error("CUDA failed while {step}: {message}")]
    #[non_exhaustive]
    Cuda {
        /// What it was doing.
        step: &'static str,
        /// The driver's words.
        message: String,
    },
    /// This process ran out of threads, files or the like.
    #[error("cannot {step}")]
    #[non_exhaustive]
    System {
        /// What it tried.
        step: &'static str,
        /// What the system said.
        source: Arc<io::Error>,
    },
    /// A dump that was asked for could not be written.
    #[error("cannot write the flight record")]
    Dump(#[source] Arc<io::Error>),
    /// The program has aborted, shrunk or dropped the communicator.
    #[error("the communicator was aborted")]
    Aborted,
}

/// Where the ranks stood when an operation timed out. These are facts, not blame: a rank that has
/// not joined may be waiting elsewhere.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Desync {
    /// The ranks that have issued it.
    pub joined: Vec<u32>,
    /// Those that have not.
    pub not_joined: Vec<u32>,
    /// Those that did not answer in time.
    pub unanswered: Vec<u32>,
    /// Those of `joined` that are in another call than this rank, with that call.
    pub other_calls: Vec<(u32, String)>,
}

impl fmt::Display for Desync {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} joined", name_ranks(&self.joined))?;
        for (rank, call) in self.other_calls.iter().take(4) {
            write!(f, ", rank {rank} with {call}")?;
        }
        for (ranks, deed) in [(&self.not_joined, "join"), (&self.unanswered, "answer")] {
            if !ranks.is_empty() {
                write!(f, "; {} did not {deed}", name_ranks(ranks))?;
            }
        }
        Ok(())
    }
}

impl Error {
    pub(crate) fn system(step: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::System { step, source: source.into() }
    }

    pub(crate) fn rendezvous(step: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |source| Self::Rendezvous { step: step.into(), source: source.into() }
    }

    /// The error for the health page. With `None`, an exit that follows is blamed on this rank.
    pub(crate) fn trouble(&self) -> Option<Trouble> {
        let symptom = match self {
            Self::Nan { .. } => return Some(Trouble::Nan),
            Self::Timeout { .. } => Symptom::Timeout,
            Self::Rendezvous { source, .. } if source.kind() == io::ErrorKind::TimedOut => {
                Symptom::Timeout
            }
            Self::Mismatch { .. } => Symptom::Disagreement,
            Self::Nccl { message, .. } if message.contains("essage truncated") => {
                Symptom::Disagreement
            }
            // Only a CUDA error, a bad argument and bad usage are surely this rank's own.
            Self::Nccl { code: 1 | 4 | 5, .. } => return None,
            Self::Nccl { .. }
            | Self::Rendezvous { .. }
            | Self::PeerLost { .. }
            | Self::PeerFailed { .. } => Symptom::LostPeer,
            _ => return None,
        };
        Some(Trouble::Symptom(symptom))
    }
}
