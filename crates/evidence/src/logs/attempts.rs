//! Sorts the parts of all files into attempts: by their folders, by restarts within a file, and by
//! their times.

use std::collections::{BTreeSet, HashMap, HashSet};

use rankwarden_protocol::Rank;

use super::clock::{HOUR, MINUTE, Timestamp};
use super::event::{Event, EventKind, Segment};
use super::kernel::KernelLog;
use super::pattern::{capture, regex};
use super::pods::{Pod, PodList};

/// Only the last attempts are kept.
const MAX_ATTEMPTS: usize = 64;

#[derive(Default)]
pub struct Attempt<'a> {
    pub segments: Vec<Segment>,
    /// Segments without events. They only show whether the job worked.
    pub quiet: Vec<Segment>,
    pub kernels: Vec<&'a KernelLog>,
    /// Each with the name of its file.
    pub pods: Vec<(&'a str, &'a Pod)>,
    pub is_last: bool,
}

impl Attempt<'_> {
    pub fn all_segments(&self) -> impl Iterator<Item = &Segment> + Clone {
        self.segments.iter().chain(&self.quiet)
    }
}

/// An attempt while it is being gathered.
#[derive(Default)]
struct PartialAttempt {
    folder: Option<u64>,
    segments: Vec<Segment>,
    quiet: Vec<Segment>,
    directories: BTreeSet<String>,
    /// Each file and pod, with how many attempts follow in it.
    sources: HashMap<(String, Option<String>), usize>,
    /// Ranks with a launcher's report of their end, and ranks with a fatal error.
    failed: HashSet<(Rank, bool)>,
    greeted: HashSet<Rank>,
    /// When it first failed, and when it last wrote.
    failure: Option<i64>,
    end: Option<i64>,
    /// Whether a launcher or a scheduler has reported its end.
    has_ended: bool,
}

/// The number in a folder such as `attempt-2`, `attempt_0` or `run3`, or else the job's.
fn folder(path: &str) -> Option<u64> {
    attempt_number(path).or_else(|| job_id(path))
}

pub fn attempt_number(path: &str) -> Option<u64> {
    let numbered = regex!(r"(?i)(?:^|[/_.-])(?:attempt|try|retry|restart|run)[-_ ]?(\d+)/");
    capture(numbered, path)?.parse().ok()
}

/// The job's id in the names that Slurm and PBS give to its output.
pub fn job_id(path: &str) -> Option<u64> {
    capture(regex!(r"(?:^|/)slurm-(\d+)\.(?:out|err)(?:\.\w+)?$|\.[oe](\d{3,})$"), path)?
        .parse()
        .ok()
}

fn directory(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(directory, _)| directory)
}

pub fn sort<'a>(
    mut segments: Vec<Segment>,
    kernels: &'a [KernelLog],
    lists: &'a [PodList],
) -> Vec<Attempt<'a>> {
    // A file without events may be from another job.
    let has_events = segments.iter().any(|segment| !segment.events.is_empty());
    let quiet: Vec<_> = segments
        .extract_if(.., |it| has_events && it.events.is_empty() && it.followers == 0 && !it.follows)
        .collect();
    segments
        .sort_by(|a, b| (&a.file, &a.origin, b.followers).cmp(&(&b.file, &b.origin, a.followers)));
    let zero = segments.iter().find_map(|segment| segment.first);
    let time = |at: Option<Timestamp>| Some(at?.since(zero?));
    let has_folders = segments.iter().any(|segment| folder(&segment.file).is_some());
    let (mut dated, undated): (Vec<_>, Vec<_>) = segments
        .into_iter()
        .partition(|it| if has_folders { folder(&it.file).is_some() } else { it.first.is_some() });
    dated.sort_by_cached_key(|segment| (folder(&segment.file), time(segment.first)));

    let mut drafts = vec![PartialAttempt::default()];
    for (index, segment) in dated.into_iter().enumerate() {
        if index > 0 && !drafts[drafts.len() - 1].takes(&segment, time(segment.first)) {
            drafts.push(PartialAttempt::default());
        }
        let last = drafts.len() - 1;
        drafts[last].add(segment, time);
    }
    drafts.drain(..drafts.len().saturating_sub(MAX_ATTEMPTS));
    for segment in undated {
        // A run without times may follow one with times in the same file.
        let source = (segment.file.clone(), segment.origin.clone());
        if drafts[drafts.len() - 1].sources.get(&source).is_some_and(|it| *it > segment.followers) {
            let mut draft = PartialAttempt::default();
            draft.add(segment, time);
            drafts.push(draft);
            continue;
        }
        while drafts.len() <= segment.followers {
            drafts.insert(0, PartialAttempt::default());
        }
        let at = place(&drafts, &segment, time(segment.first));
        drafts[at].segments.push(segment);
    }
    for draft in &mut drafts {
        draft.directories.extend(draft.segments.iter().map(|it| directory(&it.file).into()));
    }
    for segment in quiet {
        let number = folder(&segment.file);
        let by_number = drafts.iter().rposition(|it| number.is_some() && it.folder == number);
        let at = by_number.unwrap_or_else(|| place(&drafts, &segment, time(segment.last)));
        drafts[at].quiet.push(segment);
    }

    let directories: Vec<_> =
        drafts.iter_mut().map(|it| std::mem::take(&mut it.directories)).collect();
    let folders: Vec<_> = drafts.iter().map(|draft| draft.folder).collect();
    // A file in the folder of some attempts' logs belongs only to those attempts.
    let belongs = |file: &str, at: usize| match folder(file) {
        Some(number) if folders.contains(&Some(number)) => folders[at] == Some(number),
        _ => {
            let is_beside = |set: &BTreeSet<String>| set.contains(directory(file));
            directory(file).is_empty()
                || is_beside(&directories[at])
                || !directories.iter().any(is_beside)
        }
    };
    let attempts = drafts.into_iter().enumerate().map(|(at, draft)| {
        let lists = lists.iter().filter(|list| belongs(&list.file, at));
        Attempt {
            segments: draft.segments,
            quiet: draft.quiet,
            kernels: kernels.iter().filter(|log| belongs(&log.file, at)).collect(),
            pods: lists.flat_map(|it| it.pods.iter().map(|pod| (&*it.file, pod))).collect(),
            is_last: at + 1 == folders.len(),
        }
    });
    attempts.collect()
}

/// The attempt of a segment: by its time if it has one, then by directory, or else counting from the end.
fn place(drafts: &[PartialAttempt], segment: &Segment, time: Option<i64>) -> usize {
    let by_time = time.and_then(|time| {
        drafts.iter().position(|it| it.end.is_some_and(|end| time <= end + MINUTE))
    });
    let beside = drafts.iter().rposition(|it| it.directories.contains(directory(&segment.file)));
    let beside = beside.and_then(|at| at.checked_sub(segment.followers));
    by_time.or(beside).unwrap_or(drafts.len() - 1 - segment.followers)
}

impl PartialAttempt {
    /// A segment begins a new attempt if a rank starts or dies in it after this attempt is over.
    fn takes(&self, segment: &Segment, start: Option<i64>) -> bool {
        let before = self.sources.get(&(segment.file.clone(), segment.origin.clone()));
        let overlaps = start.zip(self.failure).is_some_and(|(start, failure)| start < failure);
        if self.folder != folder(&segment.file)
            || (before.is_some_and(|it| *it != segment.followers) && !overlaps)
        {
            return false;
        }
        let is_after =
            |time: Option<i64>| start.zip(time).is_some_and(|(start, time)| start > time);
        let greets_again = || greeted(segment).any(|rank| self.greeted.contains(&rank));
        let dies_again = || failed(segment).any(|it| self.failed.contains(&it));
        let is_over = is_after(self.end.map(|end| end + MINUTE));
        let is_long_over = self.has_ended && is_after(self.end.map(|end| end + HOUR));
        let starts_again = (is_after(self.failure) || is_over) && greets_again();
        !(is_long_over || starts_again || (is_over && dies_again()))
    }

    fn add(&mut self, segment: Segment, time: impl Fn(Option<Timestamp>) -> Option<i64>) {
        self.folder = folder(&segment.file);
        self.sources.insert((segment.file.clone(), segment.origin.clone()), segment.followers);
        self.greeted.extend(greeted(&segment));
        self.failed.extend(failed(&segment));
        let failures = segment.events.iter().filter(|event| event.is_fatal());
        self.failure = failures.filter_map(|event| time(event.at)).chain(self.failure).min();
        self.end = self.end.max(time(segment.last));
        self.has_ended |= segment.events.iter().any(|it| it.is_ending() && it.at.is_some());
        self.directories.insert(directory(&segment.file).into());
        self.segments.push(segment);
    }
}

fn greeted(segment: &Segment) -> impl Iterator<Item = Rank> {
    let is_start = |event: &&Event| matches!(event.kind, EventKind::WorldSize { .. });
    segment.events.iter().filter(is_start).filter_map(|event| event.who.rank)
}

fn failed(segment: &Segment) -> impl Iterator<Item = (Rank, bool)> {
    let key = |event: &Event| Some((event.who.rank?, event.is_ending()));
    segment.events.iter().filter(|event| event.is_fatal()).filter_map(key)
}
