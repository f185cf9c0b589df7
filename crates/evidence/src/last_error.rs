//! The error that a failed rank ended with, and what the log rules make of it.
//!
//! Programs catch and log errors, so this only ever explains an exit that has happened.

use rankwarden_protocol::{Failure, Frame, truncate};

use crate::logs::{Rules, is_exception, is_nccl2_failure};

/// An error that is followed by more lines than this, stacks aside, is not why the rank ended.
const RECENT_LINES: usize = 30;
/// The same for an error that was only logged.
const LAST_LINES: usize = 5;
const MAX_MESSAGE: usize = 300;
const MAX_FRAMES: usize = 64;
const WATCHDOG_FAILED: &str = "watchdog thread terminated with exception: ";
const NCCL2_ABORTS: &str = "] Aborting process on rank ";

/// Describes an error, given its whole text, by the built-in log rules.
pub fn failure(text: &str, frames: Vec<Frame>) -> Failure {
    let means = Rules::builtin().job.find(text).map(|rule| rule.means);
    let message =
        truncate(text.trim_start().lines().next().unwrap_or_default().trim_end(), MAX_MESSAGE);
    let (symptom, cause) = means.map_or((None, None), |means| (means.symptom(), means.cause()));
    Failure { message, symptom, cause, is_io: is_io_error(text), frames }
}

/// Libraries name their own errors, so this goes by words. In doubt an error counts as one of I/O,
/// which only lets the job use the restarts that it was given. So does that of a child process, which
/// mostly copies data, and that of a parser whose file may have been cut short.
pub(crate) fn is_io_error(text: &str) -> bool {
    const WORDS: &str = "errno|os error|oserror|ioerror|eoferror|i/o|input/output|no space|quota|\
        no such file|file handle|failed writing|failed reading|iostream|unexpected pos|broken pipe|\
        connect|network|socket|timeout|timed out|http|url|ssl|dns|rpc|unavailable|unreachable|\
        throttl|rate limit|ratelimit|too many requests|boto|clienterror|servererror|commerror|\
        incompleteread|checkpointexception|calledprocesserror|subprocesserror|dataloader worker (|\
        jsondecodeerror|unpicklingerror|truncated";
    let text = text.to_ascii_lowercase();
    WORDS.split('|').any(|word| text.contains(word))
}

/// Finds the last error at the end of a rank's output.
pub fn last_error(output: &str) -> Option<Failure> {
    let lines = output
        .split(['\n', '\r'])
        .map(without_rank)
        .filter(|line| !line.is_empty() && !line.starts_with("frame #"));
    let lines: Vec<_> = lines.collect();
    // nccl2 waits for its dump before it aborts, and the program may print much in that time.
    let aborts = lines.iter().position(|line| line.contains(NCCL2_ABORTS));
    if let Some(failure) = aborts.and_then(|at| nccl2_failure(&lines[..=at])) {
        return Some(failure);
    }
    let first_recent = lines.len().saturating_sub(RECENT_LINES);
    let recent = &lines[first_recent..];
    // NCCL's errors go on over lines that look like errors themselves; an abort's cause comes first.
    let abort = recent.iter().rposition(|line| line.starts_with("what():"));
    // Two watchdogs that abort at once cut each other's `what()` off, but each has logged its error.
    let logged = || recent.iter().rposition(|line| line.contains(WATCHDOG_FAILED));
    let is_raised = |at: usize| is_error(lines[at]) || ends_traceback(&lines[..at], lines[at]);
    let raised = || (first_recent..lines.len()).rposition(is_raised);
    // A program may catch the error that shows it to be a victim, log it in its own words and exit.
    let is_symptom = |line: &&str| failure(line, Vec::new()).symptom.is_some();
    let caught =
        || recent.iter().rposition(is_symptom).filter(|at| at + LAST_LINES >= recent.len());
    let thrown = abort.or_else(logged).or_else(raised);
    if let Some(failure) = nccl2_failure(&lines).filter(|_| thrown.is_none()) {
        return Some(failure);
    }
    let mut start = first_recent + thrown.or_else(caught)?;
    let (mut text, frames) = (lines[start..].join("\n"), traceback(&lines[..start]));
    // A program may have wrapped the error that shows it to be a victim.
    while let Some(cause) = lines[..start].iter().rposition(|line| is_error(line))
        && lines[cause..start].iter().any(|line| line.contains("above exception"))
    {
        text.extend(["\n", lines[cause]]);
        start = cause;
    }
    let logged = text.split_once(WATCHDOG_FAILED).filter(|_| abort.is_none());
    let text =
        logged.filter(|(before, _)| !before.contains('\n')).map_or(&*text, |(_, error)| error);
    Some(failure(text.trim_start_matches("what():"), frames))
}

/// nccl2 throws nothing. Of the lines that it logs at the end of these, the first says most.
fn nccl2_failure(lines: &[&str]) -> Option<Failure> {
    let recent = &lines[lines.len().saturating_sub(RECENT_LINES)..];
    let line = recent.iter().find(|line| is_nccl2_failure(line))?;
    Some(failure(&line[line.find("[TC]")?..], Vec::new()))
}

/// The frames of the Python traceback that these lines end with, innermost first.
fn traceback(lines: &[&str]) -> Vec<Frame> {
    let frame = |line: &&str| {
        let (file, rest) = line.strip_prefix("File \"")?.rsplit_once("\", line ")?;
        let (line, function) = rest.split_once(", in ")?;
        Some(Frame {
            file: truncate(file, 512),
            line: line.parse().ok()?,
            function: truncate(function, 128),
            code: None,
        })
    };
    // One that an earlier error has ended is that error's.
    let own =
        lines.iter().rev().take_while(|line| !is_error(line) && !line.starts_with("Traceback"));
    let is_near = lines.iter().rev().take(8).any(|line| frame(line).is_some());
    own.filter_map(frame).take(if is_near { MAX_FRAMES } else { 0 }).collect()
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
    let is_named_so = is_name
        && !name.starts_with("nccl")
        && ["Error", "Exception"].iter().any(|end| name.ends_with(end));
    is_named_so || line.contains(" panicked at ") || line.contains("Terminating process because")
}

/// An exception of any name, such as `queue.Empty`, right after a frame, its code and its carets.
fn ends_traceback(before: &[&str], line: &str) -> bool {
    is_exception(line) && !traceback(&before[before.len().saturating_sub(3)..]).is_empty()
}

#[cfg(test)]
mod tests {
    use rankwarden_protocol::{Cause, Symptom};

    use super::*;

    #[test]
    fn an_error_has_the_frames_of_its_own_traceback() {
        let caught =
            "Traceback (most recent call last):\n  File \"a.py\", line 1, in f\nOSError: no\n";
        let last = "Traceback (most recent call last):\n  File \"b.py\", line 2, in <module>\n    g()\n\
                    [rank1]:   File \"c d.py\", line 3, in g\n    x[0]\n    ~^^^\nKeyError: 0\n";
        let places = |output: String| {
            last_error(&output).unwrap().frames.iter().map(Frame::to_string).collect::<Vec<_>>()
        };
        assert_eq!(places(format!("{caught}{last}")), ["c d.py:3 in g", "b.py:2 in <module>"]);
        assert!(places(format!("{caught}Error: out of luck\n")).is_empty());
    }

    #[test]
    fn only_communication_errors_have_a_symptom() {
        for (output, message, symptom) in [
            (
                "step 4\nTraceback:\n  File \"t.py\"\n[rank2]: ValueError: bad batch\n",
                "ValueError: bad batch",
                None,
            ),
            (
                "ERROR:root:failed: RuntimeError('[gloo] Connection closed by peer')\nbye",
                "ERROR:root:failed: RuntimeError('[gloo] Connection closed by peer')",
                Some(Symptom::LostPeer),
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
            (
                "[rank1]:[E1226] Process group watchdog thread terminated with exception: CUDA error: \
                 unspecified launch failure\nterminate called recursively",
                Some(Cause::CudaError),
            ),
            ("MemoryError", None),
        ] {
            assert_eq!(last_error(output).unwrap().cause, cause, "{output}");
        }
    }

    #[test]
    fn an_exception_of_any_name_counts_only_at_the_end_of_a_traceback() {
        let frame = "Traceback (most recent call last):\n  File \"a.py\", line 1, in f\n    g()\n";
        let caught = format!("{frame}RuntimeError: [gloo] Timed out waiting 2000ms\n");
        for last in ["StopIteration", "_queue.Empty", "subprocess.TimeoutExpired: after 5 s"] {
            let failure = last_error(&format!("{caught}{frame}{last}\n")).unwrap();
            assert_eq!((failure.message.as_str(), failure.symptom), (last, None));
        }
        let failure = last_error(&format!("{caught}trainer.Loop: giving up\n")).unwrap();
        assert_eq!(failure.symptom, Some(Symptom::Timeout));
    }

    #[test]
    fn errors_of_files_and_the_network_are_told_from_those_of_the_program() {
        for (text, want) in [
            ("OSError: [Errno 5] Input/output error", true),
            ("botocore.exceptions.ClientError: An error occurred (SlowDown)", true),
            ("httpx.ReadTimeout", true),
            ("RuntimeError: PytorchStreamWriter failed writing file data/3", true),
            ("StepError: step 7 failed\nConnectionResetError: reset by peer", true),
            ("KeyError: 'label'", false),
            ("RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x3 and 5x2)", false),
        ] {
            assert_eq!(failure(text, Vec::new()).is_io, want, "{text}");
        }
    }

    #[test]
    fn an_error_that_the_program_outlived_is_not_its_last() {
        assert_eq!(last_error(&format!("OSError: try again\n{}", "step\n".repeat(40))), None);
    }
}
