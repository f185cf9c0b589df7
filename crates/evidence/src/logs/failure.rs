//! The error that a running rank ended with.
//!
//! Programs catch and log errors, so this only ever explains an exit that has happened.

use rankwarden_protocol::{Failure, Frame, truncate};

use super::event::{ErrorKind, Event, LoggedError, Severity};
use super::formats::abort;
use super::rule::{Meaning, RuleTable};

/// An error that is followed by more lines than this, native stacks aside, is not why the rank ended.
pub const RECENT_LINES: usize = 30;
/// The same for an error that was only logged.
const LAST_LINES: usize = 5;
const MAX_MESSAGE: usize = 300;

/// Chooses the error that ended a rank among the `events` that were found in its output, `lines`.
pub fn last<'a>(
    events: impl Iterator<Item = &'a Event>,
    lines: &[&str],
    rules: &RuleTable,
) -> Option<Failure> {
    use ErrorKind::{Abort, DelayedAbort, Exception, Operation};
    let mut errors: Vec<(usize, &Event, &LoggedError)> =
        events.filter_map(|event| Some((event.line as usize, event, event.error()?))).collect();
    errors.sort_by_key(|(number, ..)| *number);
    let before = |end: usize, count: usize| {
        errors.iter().filter(move |(number, ..)| *number <= end && number + count > end)
    };
    // The first of a backend's lines about one failure is the most specific.
    let failed_operation = |end| {
        let mut recent = before(end, RECENT_LINES);
        let (number, event, _) =
            recent.find(|(.., it)| matches!(it.kind, Operation | DelayedAbort))?;
        Some(describe(&event.text, lines[number - 1], Vec::new(), rules))
    };
    if let Some((number, ..)) = errors.iter().find(|(.., error)| error.kind == DelayedAbort) {
        return failed_operation(*number);
    }

    let last = |kind| before(lines.len(), RECENT_LINES).rfind(|(.., error)| error.kind == kind);
    let thrown = last(Abort).or(last(Exception));
    if let (None, Some(failure)) = (thrown, failed_operation(lines.len())) {
        return Some(failure);
    }
    // A program may catch an error, log it in its own words and exit.
    let caught = before(lines.len(), LAST_LINES).rfind(|(.., error)| {
        let is_own_and_fatal = error.severity == Severity::Fatal && error.means().cause().is_some();
        is_own_and_fatal || error.means().symptom().is_some()
    });
    let (number, event, error) = thrown.or(caught)?;

    // The message may go on over the next lines, and it may wrap a communication error.
    let mut text = lines[number - 1..].join("\n");
    let mut is_chained = error.chained;
    for (earlier, _, cause) in errors.iter().rev() {
        if is_chained && earlier < number && cause.kind == Exception {
            text.extend(["\n", lines[earlier - 1]]);
            is_chained = cause.chained;
        }
    }
    let message = abort::without_wrapper(&event.text);
    Some(describe(message, &text, error.frames.clone(), rules))
}

/// Applies the rules to the whole `text` of an error, and keeps the first line of `message`.
pub fn describe(message: &str, text: &str, frames: Vec<Frame>, rules: &RuleTable) -> Failure {
    let means = rules.find(text).map_or(Meaning::Crashed, |rule| rule.means);
    of_meaning(means, first_line(message), text, frames)
}

/// A rank's failure with this `message`, of an error whose whole text is `text`.
pub fn of_meaning(means: Meaning, message: String, text: &str, frames: Vec<Frame>) -> Failure {
    let (symptom, cause, is_io) = (means.symptom(), means.cause(), is_io_error(text));
    Failure { message, symptom, cause, is_io, frames, ..Failure::default() }
}

pub fn first_line(text: &str) -> String {
    truncate(text.trim_start().lines().next().unwrap_or_default().trim_end(), MAX_MESSAGE)
}

/// Libraries name their own errors, so this goes by keywords. In doubt an error counts as an I/O
/// error, which only lets the job use its restarts. That includes the errors of child processes,
/// which mostly copy data, and of parsers, whose file may have been truncated.
fn is_io_error(text: &str) -> bool {
    const WORDS: &str = "errno|os error|oserror|ioerror|eoferror|i/o|input/output|no space|quota|\
        no such file|file handle|failed writing|failed reading|iostream|unexpected pos|broken pipe|\
        connect|network|socket|timeout|timed out|http|url|ssl|dns|rpc|unavailable|unreachable|\
        throttl|rate limit|ratelimit|too many requests|boto|clienterror|servererror|commerror|\
        incompleteread|checkpointexception|calledprocesserror|subprocesserror|dataloader worker (|\
        jsondecodeerror|unpicklingerror|truncated";
    let text = text.to_ascii_lowercase();
    WORDS.split('|').any(|word| text.contains(word))
}
