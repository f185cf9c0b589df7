//! Decides, once a run's lines are all read, which of its errors the job outlived and which exits were
//! only the launcher's clean-up.

use rankwarden_protocol::Exit;

use super::activity::{Activity, Quote};
use super::event::{ErrorKind, Event, EventKind, LoggedError, MAX_TEXT, Mark, Segment, Severity};
use super::rule::Meaning;
use super::wording::looks_like_error;
use crate::secrets::truncate;

/// Standard output that was buffered when a program died can follow its traceback for this many lines,
const BUFFERED_LINES: u64 = 200;
/// or for this many bytes from each process that shares the file,
const BUFFER: u64 = 8 << 10;
/// of which there may be a node's worth even if no line says so.
const MIN_PROCESSES: u32 = 8;
/// A frame of a traceback has at most this many lines.
const FRAME_LINES: u64 = 3;
const SIGINT: i32 = 2;
const SIGQUIT: i32 = 3;
const SIGKILL: i32 = 9;
const SIGTERM: i32 = 15;

/// The events must be in the order of their lines. `is_live` says whether they are a running rank's, whose
/// launcher tells how it ended.
pub fn settle(segment: &mut Segment, is_live: bool) {
    segment.events.iter_mut().for_each(|it| it.text = truncate(&it.text, MAX_TEXT));
    let end = segment.activity.mark;
    if !is_live && !is_orderly(&segment.events, &segment.activity) {
        segment.events.retain(|it| !matches!(it.kind, EventKind::Shutdown));
    }
    excuse_teardown(&mut segment.events, end);
    excuse_helpers(&mut segment.events);
    sort_out_exits(&mut segment.events);
    let activity = &mut segment.activity;
    discount_early_exits(&mut segment.events, activity);
    let stop = segment.events.iter().find(|it| matches!(it.kind, EventKind::Shutdown));
    let stop = stop.filter(|it| !it.mark.is_outlived(end)).map(|it| it.line);
    let finish = take_finish(&mut segment.events, end);
    if let Some(stop) = stop.filter(|_| finish.is_some()) {
        activity.error_lines.retain(|(quote, _)| quote.line < stop);
    }
    let over = activity.over.as_ref().filter(|_| !is_live && !activity.totals.is_short());
    if let Some(last) = finish.as_ref().or(over) {
        let excused = excuse_broken_connections(&mut segment.events, last.line);
        activity.error_lines.retain(|(quote, _)| !excused.contains(&quote.line));
    }
    let processes = world_size(&segment.events).unwrap_or(0).max(MIN_PROCESSES);
    let buffered = if is_live { 0 } else { BUFFER * u64::from(processes) };
    let finish_line = finish.as_ref().map(|it| it.line);
    mark_outlived(&mut segment.events, &segment.activity, finish_line, buffered);
    segment.activity.crash_above_work = crash_above_work(&segment.events, end);
    segment
        .events
        .retain(|it| !(matches!(it.kind, EventKind::Late { .. }) && it.mark.is_outlived(end)));
    let activity = &mut segment.activity;
    let is_cut_off = |(frame, _): &(Quote, Mark)| frame.line + FRAME_LINES > activity.last_line;
    activity.error_lines.extend(activity.open_traceback.take().filter(is_cut_off));
    segment.activity.error_lines.retain(|(_, mark)| !mark.is_outlived(end));
    segment.activity.finish = finish;
}

/// Whether a server's shutdown can be the job's orderly end. A server also shuts down when its engine has
/// failed, and one that runs beside a training loop says nothing of that.
fn is_orderly(events: &[Event], activity: &Activity) -> bool {
    let is_fault = |event: &Event| match &event.kind {
        EventKind::Reported(exit) => {
            *exit != Exit::Unknown
                && !matches!(exit.signal(), Some(SIGINT | SIGQUIT | SIGKILL | SIGTERM))
        }
        EventKind::Error(error) if error.severity >= Severity::Raised => {
            let is_ranks_end = error.kind == ErrorKind::Exception
                && (error.severity, error.means()) == (Severity::Fatal, Meaning::Crashed);
            is_ranks_end || error.is_oom_kill() || error.means().cause().is_some()
        }
        _ => false,
    };
    !activity.trains()
        && !events.iter().any(|it| is_fault(it) && !it.mark.is_outlived(activity.mark))
}

/// A server that was asked to stop reports its own workers as dead, and may kill itself.
fn excuse_teardown(events: &mut Vec<Event>, end: Mark) {
    let is_shutdown =
        |it: &Event| matches!(it.kind, EventKind::Shutdown) && !it.mark.is_outlived(end);
    let Some(at) = events.iter().position(is_shutdown) else { return };
    if events[..at].iter().any(|it| it.is_death() && !it.mark.is_outlived(end)) {
        return;
    }
    let line = events[at].line;
    events.retain(|it| it.line < line || !matches!(it.kind, EventKind::Reported(_)));
    for event in events {
        if let EventKind::Error(error) = &mut event.kind {
            let is_teardown = event.line >= line && !error.is_uncaught && !error.is_termination();
            error.outlived = is_teardown || error.means() == Meaning::Interrupted;
        }
    }
}

/// A process that is no known rank, and after whose death the training went on to its finish, did not train.
fn excuse_helpers(events: &mut Vec<Event>) {
    let is_finish = |it: &&Event| matches!(it.kind, EventKind::Finished) && it.who.pid.is_none();
    let Some(finish) = events.iter().rfind(is_finish).map(|it| it.mark) else { return };
    events.retain(|it| {
        let is_rank = it.who.rank.is_some() || it.who.local.is_some();
        !matches!(it.kind, EventKind::Reported(_)) || is_rank || !it.mark.is_amid_steps(finish)
    });
}

/// Once a rank has died, its launcher ends the others with SIGTERM or SIGKILL, and some report those too.
fn sort_out_exits(events: &mut [Event]) {
    let signal = |event: &Event| match event.kind {
        EventKind::Reported(exit) if event.who.rank.is_some() => Some(exit.signal()),
        _ => None,
    };
    let signals: Vec<_> = events.iter().filter_map(signal).collect();
    let has_own_death = signals.iter().any(|it| !matches!(it, Some(SIGKILL | SIGTERM)));
    let has_several_kills = signals.iter().filter(|it| **it == Some(SIGKILL)).count() > 1;
    for event in events {
        let EventKind::Reported(exit) = event.kind else { continue };
        event.kind = match exit.signal() {
            Some(SIGTERM) => EventKind::Cleanup,
            Some(SIGKILL) if has_own_death && event.who.rank.is_some() => EventKind::Cleanup,
            Some(SIGKILL) if has_several_kills => {
                (event.who.rank, event.who.host, event.who.pid) = (None, None, None);
                EventKind::Exit(exit)
            }
            _ => EventKind::Exit(exit),
        };
    }
}

/// A launcher's word that one process has finished speaks of the job only if the others follow.
fn discount_early_exits(events: &mut Vec<Event>, activity: &mut Activity) {
    let is_exit = |it: &Event| matches!(it.kind, EventKind::Finished) && it.who.pid.is_some();
    let launched = events.iter().find_map(|event| match event.kind {
        EventKind::Launch { per_node, .. } => Some(per_node),
        _ => None,
    });
    let assumed = || if activity.totals.is_short() { world_size(events).unwrap_or(2) } else { 0 };
    if events.iter().filter(|it| is_exit(it)).count() < launched.unwrap_or_else(assumed) as usize
        && let Some(last) = events.extract_if(.., |it| is_exit(it)).last()
        && !last.mark.is_outlived(activity.mark)
    {
        activity.over = Some(Quote::new(last.line, last.at, &last.text));
    }
}

fn world_size(events: &[Event]) -> Option<u32> {
    let sizes = events.iter().filter_map(|event| match event.kind {
        EventKind::WorldSize { world: size } | EventKind::Comm { size, .. } => Some(size),
        _ => None,
    });
    sizes.max()
}

/// The last word that the job has finished, unless more work followed.
fn take_finish(events: &mut Vec<Event>, end: Mark) -> Option<Quote> {
    let is_finish = |it: &mut Event| matches!(it.kind, EventKind::Finished | EventKind::Shutdown);
    let last = events.extract_if(.., is_finish).last()?;
    let is_denied = last.mark.is_outlived(end) || looks_like_error(&last.text);
    (!is_denied).then(|| Quote::new(last.line, last.at, &last.text))
}

/// Ranks that have finished close their connections at different times. That is no failure, unless a rank
/// died of it. Returns the lines that are excused.
fn excuse_broken_connections(events: &mut [Event], finish: u64) -> Vec<u64> {
    let has_exit = events.iter().any(|it| it.is_death() && it.error().is_none());
    let mut excused = Vec::new();
    for event in events.iter_mut().filter(|it| !has_exit && it.line > finish) {
        if let EventKind::Error(error) = &mut event.kind
            && error.means() == Meaning::LostPeer
            && !error.is_uncaught
        {
            error.outlived = true;
            excused.push(event.line);
        }
    }
    excused
}

/// A batch script prints "finished" after a crash too, so that word does not excuse a death.
fn mark_outlived(events: &mut [Event], activity: &Activity, finish: Option<u64>, buffered: u64) {
    let has_gone_on = |event: &Event| {
        let is_uncaught = event.error().is_some_and(|error| error.is_uncaught);
        event.mark.is_outlived(activity.mark)
            && (!is_uncaught
                || finish > Some(event.line)
                || is_past_buffers(activity, event, buffered))
    };
    let has_died = events.iter().any(|it| it.is_death() && !has_gone_on(it));
    let is_outlived = |event: &Event, error: &LoggedError| {
        let has_finished = !has_died && finish.is_some_and(|line| line > event.line);
        error.outlived
            || match error.means() {
                _ if error.severity == Severity::Fatal => false,
                Meaning::Interrupted => has_gone_on(event),
                // A program may take a few more steps on a signal, and then save and say that it is done.
                _ if error.is_termination() => has_gone_on(event) && has_finished,
                _ => has_gone_on(event) || has_finished,
            }
    };
    // Other ranks' buffered output can make the last uncaught error look outlived. It stands if a rank has
    // exited with an error code, and no other error explains that.
    let own = events.iter().filter_map(|it| Some((it, it.error().filter(|it| is_own(it))?)));
    let is_unexplained =
        events.iter().any(has_error_code) && own.clone().all(|(it, error)| is_outlived(it, error));
    let standing = own.rev().find(|(_, it)| is_unexplained && it.is_uncaught).map(|it| it.0.mark);
    for event in events {
        let outlived =
            standing != Some(event.mark) && event.error().is_some_and(|it| is_outlived(event, it));
        if let EventKind::Error(error) = &mut event.kind {
            error.outlived = outlived;
        }
    }
}

/// The last uncaught exception that only the order of lines shows to be outlived. A progress bar or a
/// logger's prefix would show that the lines are in the order in which they were written.
fn crash_above_work(events: &[Event], end: Mark) -> Option<Quote> {
    let is_in_doubt = |it: &&Event| {
        it.error().is_some_and(|error| error.is_uncaught && error.outlived && !error.is_logged)
            && !it.mark.is_amid_steps(end)
            && !it.mark.is_outlived_by_bar(end)
    };
    events.iter().rfind(is_in_doubt).map(|it| Quote::new(it.line, it.at, &it.text))
}

/// Whether some work cannot have been done before `event`. Progress bars are not buffered, and other output
/// for up to `buffered` bytes. Most lines are never read, so each is taken to be as long as the last work.
fn is_past_buffers(activity: &Activity, event: &Event, buffered: u64) -> bool {
    let is_logged = event.error().is_some_and(|error| error.is_logged);
    let is_far = |work: &Quote| {
        let lines = work.line.saturating_sub(event.line);
        lines > BUFFERED_LINES && (is_logged || lines * work.length() > buffered)
    };
    event.mark.is_outlived_by_bar(activity.mark) || activity.work.as_ref().is_some_and(is_far)
}

fn is_own(error: &LoggedError) -> bool {
    error.severity >= Severity::Raised
        && error.means() != Meaning::Wrapper
        && error.means().symptom().is_none()
        && !error.by_launcher
}

fn has_error_code(event: &Event) -> bool {
    matches!(event.kind, EventKind::Exit(exit @ Exit::Code(_)) | EventKind::Tasks { exit: exit @ Exit::Code(_), .. } if exit.signal().is_none())
}
