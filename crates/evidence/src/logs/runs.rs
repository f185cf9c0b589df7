//! Tells apart the runs that were appended to one file.

use std::collections::{HashMap, HashSet};

use rankwarden_protocol::Frame;

use super::activity::Activity;
use super::event::{Event, EventKind, LoggedError, Mark, Segment, Severity};
use super::flood::shape;
use super::formats::python;
use super::pattern::regex;
use super::rule::Meaning;

const OPENING_LINES: usize = 5;
const MIN_LENGTH: usize = 16;

/// The first lines of a file. If one of them comes again after a death, the program has started again.
#[derive(Default)]
pub struct Opening {
    /// Each line's shape, and whether it occurs only once in a run.
    lines: Vec<(u64, bool)>,
    seen: usize,
}

impl Opening {
    /// Whether `text` begins a new run. A line that is repeated within a run, as by each rank, does not.
    pub fn comes_again(&mut self, text: &str, has_died: bool) -> bool {
        let is_opening = self.seen < OPENING_LINES && !has_died;
        self.seen += 1;
        if text.bytes().filter(u8::is_ascii_alphabetic).count() < MIN_LENGTH {
            return false;
        }
        let shape = shape(text.as_bytes());
        match self.lines.iter_mut().find(|(known, _)| *known == shape) {
            Some((_, is_unique)) if has_died => return *is_unique,
            Some((_, is_unique)) => *is_unique = false,
            None if is_opening => self.lines.push((shape, true)),
            None => {}
        }
        false
    }
}

/// A launcher makes its final report once. Where one makes a second, the run ended with the report before.
/// `is_live` says whether the text is a running rank's.
pub fn split_at_reports(mut segment: Segment, is_live: bool) -> Vec<Segment> {
    segment.events.sort_by_key(|event| event.line);
    let (mut reporters, mut cuts, mut end_of_report) = (HashMap::new(), Vec::new(), 0);
    for (at, event) in segment.events.iter().enumerate() {
        if matches!(event.kind, EventKind::FinalReport) {
            let (reporter, pid) = ((event.who.label, &event.who.host), event.who.pid);
            if reporters.get(&reporter).is_some_and(|old| pid.is_none() || *old != pid) {
                reporters.clear();
                cuts.push(end_of_report);
            }
            reporters.insert(reporter, pid);
            end_of_report = at + 1;
        } else if at == end_of_report && at > 0 && is_part_of_report(event) {
            end_of_report += 1;
        }
    }
    let mut start = cuts.last().copied().unwrap_or(0);
    while let Some(at) = dies_again(&segment.events[start..]).filter(|_| !is_live) {
        start += at;
        cuts.push(start);
    }
    let rerun = rerun(&segment.events[start..], &segment.activity).filter(|_| !is_live);
    cuts.extend(rerun.map(|at| start + at));
    let mut events = std::mem::take(&mut segment.events).into_iter();
    let (mut runs, mut start) = (Vec::new(), 0);
    for cut in cuts {
        let events: Vec<_> = events.by_ref().take(cut - start).collect();
        let last = events.iter().rev().find_map(|event| event.at);
        let first = segment.first.take().or(events.iter().find_map(|event| event.at));
        let end = events.last().map_or(0, |event| event.line);
        segment.activity.error_lines.retain(|(quote, _)| quote.line > end);
        runs.push(Segment { events, first, last, ..segment.next() });
        start = cut;
    }
    segment.events = events.collect();
    segment.first = segment.first.or(segment.events.iter().find_map(|event| event.at));
    runs.push(segment);
    runs
}

/// An exception that has ended a script, as Python printed it.
#[derive(Clone, Copy)]
struct Crash<'a> {
    event: &'a Event,
    error: &'a LoggedError,
    /// Its outermost frame.
    script: &'a Frame,
}

impl<'a> Crash<'a> {
    fn of(event: &'a Event) -> Option<Self> {
        let error = event.error().filter(|it| it.is_uncaught && !it.chained && !it.is_logged)?;
        let is_own = !(error.by_launcher || error.is_quoted || error.is_relayed);
        let script = error.frames.last().filter(|it| is_own && !it.is_library())?;
        Some(Self { event, error, script })
    }

    /// Whether the script could not be compiled.
    fn never_ran(&self) -> bool {
        self.error.frames.len() == 1 && python::names_syntax_error(&self.event.text)
    }

    /// Whether the call of `main` has moved. Another statement may stand in a script twice, and ranks may
    /// fail in different ones.
    fn is_edited_in(&self, script: &Frame) -> bool {
        let was = self.script;
        was.line != script.line && was.code.as_deref() == Some("main()") && was.code == script.code
    }

    /// How many of `events` belong to its run.
    fn end_of_run(&self, events: &[Event]) -> Option<usize> {
        let is_own = |it: &Event| it.text == self.event.text || is_part_of_report(it);
        events.iter().rposition(is_own).map(|last| last + 1)
    }

    /// Whether `later`, of the same script, cannot be of the same run.
    fn precedes_run_of(&self, later: &Self) -> bool {
        let is_edited = self.never_ran() != later.never_ran() || self.is_edited_in(later.script);
        // Nodes may have different copies of the script, and the others then time out.
        let is_edited = is_edited && later.error.means().symptom().is_none();
        let rank = self.event.who.rank.filter(|_| self.error.severity == Severity::Fatal);
        let is_same_rank = rank.is_some() && rank == later.event.who.rank;
        self.event.text != later.event.text && (is_edited || is_same_rank)
    }
}

/// Where a run begins that only its crash announces: a rank dies a second time, or the script has changed.
fn dies_again(events: &[Event]) -> Option<usize> {
    // By script and rank. A script's first crash is also kept under no rank.
    let mut first: HashMap<_, Crash> = HashMap::new();
    for (at, event) in events.iter().enumerate() {
        if let EventKind::Stack(script) = &event.kind
            && let Some(earlier) = first.get(&(&script.file, None))
            && earlier.is_edited_in(script)
        {
            return earlier.end_of_run(&events[..at]);
        }
        let Some(crash) = Crash::of(event) else { continue };
        let keys = [event.who.rank, None].map(|rank| (&crash.script.file, rank));
        let mut earlier = keys.iter().filter_map(|key| first.get(key));
        if let Some(earlier) = earlier.find(|it| it.precedes_run_of(&crash)) {
            return earlier.end_of_run(&events[..at]);
        }
        for key in keys {
            first.entry(key).or_insert(crash);
        }
    }
    None
}

/// Where a run begins that only its work announces. Steps after a final report may also be another node's,
/// or standard output that was joined to standard error, so they need a second sign.
fn rerun(events: &[Event], activity: &Activity) -> Option<usize> {
    let cannot_start = |event: &Event| {
        let rule = event.error().and_then(|error| error.rule.as_ref());
        event.mark.steps == 0 && rule.is_some_and(|it| it.fatal && it.means == Meaning::Config)
    };
    let is_end = |it: &&Event| matches!(it.kind, EventKind::FinalReport) || cannot_start(it);
    let end = events.iter().rfind(is_end).filter(|it| it.mark.is_outlived(activity.mark))?;
    let is_last = |it: &Event| it.mark == end.mark && (it.is_fatal() || it.line == end.line);
    let (before, after) = events.split_at(events.iter().rposition(is_last)? + 1);
    let times =
        activity.work.as_ref().and_then(|it| it.at).zip(before.iter().rev().find_map(|it| it.at));
    let is_later = times.is_some_and(|(work, end)| work.since(end) > 0);
    let has_finished = is_later && after.iter().any(|it| matches!(it.kind, EventKind::Finished));
    // What is left of a failed run is ended with SIGTERM, and not with SIGHUP or SIGINT.
    let by_user = regex!(r"Received (?:1|2|Signals\.SIG(?:HUP|INT)) death signal");
    let is_stopped = after.iter().any(|it| by_user.is_match(&it.text));
    (before.iter().any(cannot_start) || has_finished || is_stopped).then_some(before.len())
}

/// Takes out the events after a launcher's final report, if a rank that died before it dies again in
/// them. They are of the next run, whose first lines may come after its ranks' errors.
pub fn take_next_run(events: &mut Vec<Event>) -> Vec<Event> {
    events.sort_by_key(|event| event.line);
    let Some(report) = events.iter().rposition(|it| matches!(it.kind, EventKind::FinalReport))
    else {
        return Vec::new();
    };
    let end =
        report + 1 + events[report + 1..].iter().take_while(|it| is_part_of_report(it)).count();
    let dead_rank = |it: &Event| it.who.rank.filter(|_| it.is_death());
    let (before, after) = events.split_at(end);
    let dead: HashSet<_> = before.iter().filter_map(dead_rank).collect();
    let is_running = !after.iter().any(Event::is_ending);
    if !is_running || !after.iter().filter_map(dead_rank).any(|rank| dead.contains(&rank)) {
        return Vec::new();
    }
    events.drain(end..).map(|event| Event { mark: Mark::default(), ..event }).collect()
}

fn is_part_of_report(event: &Event) -> bool {
    event.is_ending() || event.error().is_some_and(|error| error.is_quoted)
}

/// Sets how many attempts follow each segment. Where other ranks start or other hosts fail after a
/// failure, the file is several nodes' logs, concatenated.
pub fn count_followers(segments: &mut [Segment]) {
    let mut followers = 0;
    let mut later = None::<(HashSet<_>, HashSet<_>)>;
    for (at, segment) in segments.iter_mut().enumerate().rev() {
        let starters: HashSet<_> = segment.events.iter().filter_map(Event::starter).collect();
        let reports = segment.events.iter().filter(|it| matches!(it.kind, EventKind::FinalReport));
        let hosts: HashSet<_> = reports.filter_map(|event| event.who.host.clone()).collect();
        match &mut later {
            Some(later) if is_other_node((&starters, &hosts), (&later.0, &later.1)) => {
                later.0.extend(starters);
                later.1.extend(hosts);
            }
            _ => followers += usize::from(later.replace((starters, hosts)).is_some()),
        }
        (segment.followers, segment.follows) = (followers, at > 0);
    }
}

type Members<'a> = (&'a HashSet<(u32, bool)>, &'a HashSet<String>);

fn is_other_node((starters, hosts): Members, (later_starters, later_hosts): Members) -> bool {
    if starters.is_empty() || later_starters.is_empty() {
        !hosts.is_empty() && !later_hosts.is_empty() && hosts.is_disjoint(later_hosts)
    } else {
        starters.is_disjoint(later_starters)
    }
}
