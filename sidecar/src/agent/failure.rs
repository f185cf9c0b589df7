//! What a rank that has exited has failed of. Pure.

use rankwarden_evidence::logs::launcher_failure;
use rankwarden_page::Trouble;
use rankwarden_protocol::{Cause, Exit, Failure, FailureOrigin};
use rustix::process::Signal;

use crate::registry::RankProcess;

/// `raised` gives its uncaught exception, `printed` is the error that its own output ends with, and
/// `trouble` is what its communicators have recorded.
pub fn of_exit(
    process: &RankProcess,
    output: &str,
    raised: impl FnOnce() -> Option<Failure>,
    printed: Option<Failure>,
    trouble: Option<Trouble>,
) -> Option<Failure> {
    let (exit, _) = process.exit.filter(|_| process.has_failed())?;
    let not_its_own =
        |message| Failure { message, origin: FailureOrigin::Launcher, ..Failure::default() };
    if let Some(error) = &process.start_error {
        return Some(not_its_own(error.clone()));
    }
    if process.exit_origin == FailureOrigin::Launcher {
        return Some(launcher_failure(output));
    }
    // What a rank printed says nothing about a signal that killed it.
    let by_itself =
        exit != Exit::Unknown && exit.signal().is_none_or(|it| it == Signal::ABORT.as_raw());
    // An end whose status is not known may be a victim's abort.
    let is_relevant = |it: &Failure| by_itself || exit == Exit::Unknown && it.symptom.is_some();
    let failure = raised().or(printed.filter(is_relevant));
    let (symptom, cause, unnamed) = match trouble {
        Some(Trouble::Nan) if by_itself => (None, Some(Cause::Nan), "NaN in a send buffer"),
        Some(Trouble::Symptom(it)) if by_itself => (Some(it), None, "a communication error"),
        // Only its output would tell a watchdog's victim from a rank that broke by itself.
        _ if by_itself && !process.has_own_output && failure.is_none() => {
            return Some(not_its_own(String::new()));
        }
        _ => return failure,
    };
    let unnamed = || Failure { message: unnamed.into(), ..Failure::default() };
    Some(Failure { symptom, cause, ..failure.unwrap_or_else(unnamed) })
}
