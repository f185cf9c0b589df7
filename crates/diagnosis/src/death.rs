//! How one rank failed: of a fault of its own, or as the victim of another's.

use rankwarden_protocol::{
    Cause, Clue, Exit, Fact, FailureOrigin, RankEvidence, Symptom, XidClass,
};

const SIGABRT: i32 = 6;
/// SIGILL, SIGBUS, SIGFPE, SIGKILL and SIGSEGV. A lost peer causes none of these.
const OWN_FAULT_SIGNALS: [i32; 5] = [4, 7, 8, 9, 11];

/// What a running job's evidence says of why a rank failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Death {
    /// It had a fault of its own.
    Own,
    /// It met a communication error.
    Victim(Symptom),
    /// It aborted or exited, and nothing shows why.
    Unexplained,
}

impl Death {
    /// `None` unless the rank has failed.
    pub fn of(rank: &RankEvidence) -> Option<Self> {
        has_failed(rank).then(|| match symptom(rank) {
            Some(symptom) => Self::Victim(symptom),
            None if has_own_fault(rank, &rank.clues) => Self::Own,
            None => Self::Unexplained,
        })
    }
}

/// Whether a rank that failed without a communication error shows a fault of its own. A stuck watchdog
/// is not one: a GPU that waits for a peer blocks CUDA calls too.
pub fn has_own_fault<'a>(rank: &RankEvidence, clues: impl IntoIterator<Item = &'a Clue>) -> bool {
    let signal = rank.process.exit().and_then(Exit::signal);
    let has_raised = rank.failure.as_ref().is_some_and(|failure| match failure.cause {
        // The rank's own output is not seen.
        _ if is_launchers(rank) => !failure.message.is_empty(),
        None | Some(Cause::GpuStuck) => !may_have_aborted(rank) || !failure.frames.is_empty(),
        Some(_) => true,
    });
    let is_fault = |clue: &Clue| match clue.fact {
        Fact::Error { cause } => {
            !matches!(cause, Cause::GpuStuck | Cause::Link | Cause::Rendezvous)
        }
        Fact::Gpu { class, .. } => {
            matches!(class, XidClass::NodeFault | XidClass::Application | XidClass::Restart)
        }
        Fact::HostMemory | Fact::Driver { .. } => true,
        _ => false,
    };
    signal.is_some_and(|signal| signal != SIGABRT) || has_raised || clues.into_iter().any(is_fault)
}

/// Whether the rank has failed, or is on its way out with an uncaught error.
pub fn has_failed(rank: &RankEvidence) -> bool {
    rank.process.exit().map_or(rank.failure.is_some(), |exit| exit != Exit::SUCCESS)
}

/// Whether its exit is only that of the launcher which started it.
pub fn is_launchers(rank: &RankEvidence) -> bool {
    rank.failure.as_ref().is_some_and(|failure| failure.origin == FailureOrigin::Launcher)
}

/// An abort is how a watchdog ends a rank that has waited too long.
pub fn may_have_aborted(rank: &RankEvidence) -> bool {
    rank.process.exit().is_some_and(|exit| exit == Exit::Unknown || exit.signal() == Some(SIGABRT))
}

/// Whether it died of a signal that a lost peer cannot cause.
pub fn was_killed(rank: &RankEvidence) -> bool {
    rank.process.exit().and_then(Exit::signal).is_some_and(|s| OWN_FAULT_SIGNALS.contains(&s))
}

/// The communication error that the rank failed of, if it did. An exit handler that crashes
/// afterwards does not make the rank any less a victim.
pub fn symptom(rank: &RankEvidence) -> Option<Symptom> {
    let failure = has_failed(rank).then_some(rank.failure.as_ref())?;
    failure.and_then(|failure| failure.symptom).or_else(|| behind_trap(rank))
}

/// A kernel that gives up waiting says so only in the rank's output, and then traps. The rank fails of
/// a CUDA error, or aborts.
fn behind_trap(rank: &RankEvidence) -> Option<Symptom> {
    let symptom = rank.clues.iter().find_map(|clue| match clue.fact {
        Fact::Victim { symptom } => Some(symptom),
        _ => None,
    })?;
    let is_trap = match &rank.failure {
        Some(failure) => failure.cause == Some(Cause::CudaError),
        None => !was_killed(rank),
    };
    let is_own = |clue: &Clue| clue.fact == Fact::Error { cause: Cause::CudaError };
    (is_trap && !rank.clues.iter().any(is_own)).then_some(symptom)
}
