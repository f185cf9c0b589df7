//! The error that a failed rank ended with, and what the log rules make of it.
//!
//! Programs catch and log errors, so this only ever explains an exit that has happened.

use rankwarden_protocol::{Failure, Frame, truncate};

use crate::logs::Rules;

/// An error that is followed by more lines than this, stacks aside, is not why the rank ended.
const RECENT_LINES: usize = 30;
const MAX_MESSAGE: usize = 300;

/// Describes an error, given its whole text, by the built-in log rules.
pub fn failure(text: &str, frames: Vec<Frame>) -> Failure {
    let means = Rules::builtin().job.find(text).map(|rule| rule.means);
    let message =
        truncate(text.trim_start().lines().next().unwrap_or_default().trim_end(), MAX_MESSAGE);
    let (symptom, cause) = means.map_or((None, None), |means| (means.symptom(), means.cause()));
    Failure { message, symptom, cause, frames }
}

/// Finds the last error at the end of a rank's output.
pub fn last_error(output: &str) -> Option<Failure> {
    let lines = output
        .split(['\n', '\r'])
        .map(without_rank)
        .filter(|line| !line.is_empty() && !line.starts_with("frame #"));
    let lines: Vec<_> = lines.collect();
    let first_recent = lines.len().saturating_sub(RECENT_LINES);
    let recent = &lines[first_recent..];
    // NCCL's errors go on over lines that look like errors themselves; an abort's cause comes first.
    let abort = recent.iter().rposition(|line| line.starts_with("what():"));
    let mut start = first_recent + abort.or(recent.iter().rposition(|line| is_error(line)))?;
    let mut text = lines[start..].join("\n");
    // A program may have wrapped the error that shows it to be a victim.
    while let Some(cause) = lines[..start].iter().rposition(|line| is_error(line))
        && lines[cause..start].iter().any(|line| line.contains("above exception"))
    {
        text.extend(["\n", lines[cause]]);
        start = cause;
    }
    Some(failure(text.trim_start_matches("what():"), Vec::new()))
}

/// Drops PyTorch's `[rank3]:`.
fn without_rank(line: &str) -> &str {
    let rest = line.strip_prefix("[rank").and_then(|rest| rest.split_once("]:"));
    rest.map_or(line, |(_, rest)| rest).trim()
}

/// `ValueError: ...`, `torch.OutOfMemoryError: ...`, `Error: ...`, a panic, or a fatal log line.
fn is_error(line: &str) -> bool {
    let name = line.split(':').next().unwrap_or_default();
    let is_name = name.chars().all(|c| c.is_alphanumeric() || matches!(c, '.' | '_'));
    let is_exception = is_name
        && !name.starts_with("nccl")
        && ["Error", "Exception"].iter().any(|end| name.ends_with(end));
    is_exception || line.contains(" panicked at ") || line.contains("Terminating process because")
}

#[cfg(test)]
mod tests {
    use rankwarden_protocol::{Cause, Symptom};

    use super::*;

    #[test]
    fn only_communication_errors_have_a_symptom() {
        for (output, message, symptom) in [
            (
                "step 4\nTraceback:\n  File \"t.py\"\n[rank2]: ValueError: bad batch\n",
                "ValueError: bad batch",
                None,
            ),
            (
                "ConnectionResetError: Connection reset by peer",
                "ConnectionResetError: Connection reset by peer",
                None,
            ),
            (
                "RuntimeError: [gloo/transport/tcp/pair.cc:561] Connection closed by peer\r\n",
                "RuntimeError: [gloo/transport/tcp/pair.cc:561] Connection closed by peer",
                Some(Symptom::LostPeer),
            ),
            (
                "  what():  watchdog: NCCL error: remote process exited or there was a network error\n\
                 ncclRemoteError: A call failed\nframe #0: c10::Error::Error",
                "watchdog: NCCL error: remote process exited or there was a network error",
                Some(Symptom::LostPeer),
            ),
            (
                "RuntimeError: [gloo] Connection closed by peer\n\n\
                 The above exception was the direct cause of the following exception:\n\n\
                 Traceback (most recent call last):\nStepError: step 7 failed",
                "StepError: step 7 failed",
                Some(Symptom::LostPeer),
            ),
            (
                "  what():  op.preamble.length <= op.nbytes. 1024 vs 512",
                "op.preamble.length <= op.nbytes. 1024 vs 512",
                Some(Symptom::Disagreement),
            ),
            (
                "RuntimeError: [gloo] Timed out waiting 2000ms\nretrying\nKeyError: 'lr'",
                "KeyError: 'lr'",
                None,
            ),
        ] {
            let failure = last_error(output).unwrap();
            assert_eq!((failure.message.as_str(), failure.symptom), (message, symptom));
        }
    }

    #[test]
    fn an_error_that_says_more_than_a_crash_has_a_cause() {
        for (output, cause) in [
            ("RuntimeError: CUDA error: misaligned address", Some(Cause::CudaError)),
            ("torch.OutOfMemoryError: CUDA out of memory.", Some(Cause::OutOfMemory)),
            ("RuntimeError: CUDA error: uncorrectable ECC error", Some(Cause::GpuFault)),
            (
                "DistBackendError: NCCL error\nLast error:\nDuplicate GPU detected",
                Some(Cause::Config),
            ),
            ("  what():  NCCL error\nNET/IB : Got completion from peer a<1>", Some(Cause::Link)),
            ("DistStoreError: Timed out waiting for clients.", Some(Cause::Rendezvous)),
            ("AssertionError: found NaN in local grad norm", Some(Cause::Nan)),
            ("MemoryError", None),
        ] {
            assert_eq!(last_error(output).unwrap().cause, cause, "{output}");
        }
    }

    #[test]
    fn an_error_that_the_program_outlived_is_not_its_last() {
        assert_eq!(last_error(&format!("OSError: try again\n{}", "step\n".repeat(40))), None);
    }
}
