//! Turns the lines of one file into events, sorted by pod and by attempt.

use std::collections::BTreeMap;

use super::event::Segment;
use super::input::JsonLine;
use super::kernel::{self, KernelLog};
use super::line::{Line, without_colours};
use super::origin::OriginScanner;
use super::pattern::{regex, short_host};
use super::rules::Rules;
use super::syslog::{self, Service};

/// The rest of a longer line is not read.
const MAX_LINE: usize = 16 << 10;
/// Of a progress bar's line, this many bytes at the end are always read.
const LAST_REDRAWS: usize = 300;
const MAX_ORIGINS: usize = 1 << 16;
const MAX_EVENTS: usize = 1 << 20;
/// The first lines are always read, for the log's start time and writer.
const OPENING_LINES: u32 = 40;

pub struct Scanner<'a> {
    name: &'a str,
    pub rules: &'a Rules,
    sources: BTreeMap<Option<String>, OriginScanner<'a>>,
    kernel: KernelLog,
    /// How many more lines are read whatever they hold.
    lookahead: u32,
    wants_work: bool,
    events: usize,
    is_log: bool,
    /// The services of a system log, by the origin that their lines are given.
    services: BTreeMap<String, String>,
    /// Whether the text is known to be the output of one rank.
    pub is_of_one_rank: bool,
    /// Whether lines were dropped, for a limit on events or on pods.
    pub is_full: bool,
}

/// The events of one text.
#[derive(Debug, Default)]
pub struct ScannedText {
    pub segments: Vec<Segment>,
    pub kernel: KernelLog,
    /// Whether anything in it looks like a log.
    pub is_log: bool,
}

impl<'a> Scanner<'a> {
    pub fn new(name: &'a str, rules: &'a Rules) -> Self {
        let (sources, events, is_log, services, is_of_one_rank, is_full) = Default::default();
        let (kernel, lookahead) = (KernelLog::new(name), OPENING_LINES);
        let wants_work = true;
        Self {
            name,
            rules,
            sources,
            kernel,
            lookahead,
            wants_work,
            events,
            is_log,
            services,
            is_of_one_rank,
            is_full,
        }
    }

    pub fn finish(self) -> ScannedText {
        let mut segments: Vec<_> =
            self.sources.into_values().flat_map(OriginScanner::finish).collect();
        syslog::keep_jobs(&mut segments, &self.services);
        let is_log = self.is_log
            || !self.kernel.events.is_empty()
            || segments.iter().any(|it| !it.events.is_empty() || it.activity.shows_a_program());
        ScannedText { segments, kernel: self.kernel, is_log }
    }

    /// Returns whether it told anything new.
    fn piece(&mut self, mut line: Line) -> bool {
        let is_event = self.kernel.take(&line, &self.rules.kernel, &self.rules.xids);
        if is_event || kernel::has_prefix(line.text) {
            self.is_log = true;
            return is_event;
        }
        let service = syslog::strip_prefix(&mut line);
        line.identify();
        self.is_log = self.is_log
            || line.at.is_some()
            || regex!(
                r"^slurmstepd|\bNCCL (?:INFO|version)|\d\d:\d\d:\d\d|\d%\||(?i:\b(?:step|epoch|loss|iter\w*)[ =:]+\d)"
            )
            .is_match(line.text);
        let origin = service.as_ref().map(Service::origin).or(line.origin.map(short_host));
        if self.sources.len() == MAX_ORIGINS && !self.sources.contains_key(&origin) {
            self.is_full = true;
            return false;
        }
        self.services.extend(service.map(|it| (it.origin(), it.host)));
        let source = self.sources.entry(origin.clone());
        let source = source.or_insert_with(|| {
            OriginScanner::new(self.name, origin, self.rules, self.is_of_one_rank)
        });
        self.events -= source.len();
        let (is_full, number) = (self.events + source.len() >= MAX_EVENTS, line.number);
        let outcome = source.take(line, is_full);
        self.events += source.len();
        self.is_full |= is_full;
        // With several pods, another one may have asked for the next lines.
        let is_only_reader = self.sources.len() == 1 && number > u64::from(OPENING_LINES);
        if outcome.has_recovered && is_only_reader && !self.is_of_one_rank {
            self.lookahead = 0;
        }
        self.lookahead = self.lookahead.max(outcome.lookahead);
        self.wants_work = outcome.wants_work;
        outcome.is_new
    }

    /// Takes a line, with its number from 1. Returns whether it told anything new.
    pub fn take(&mut self, number: u64, text: &str) -> bool {
        // Progress bars redraw one line, and only its start has the collector's prefix.
        let opening = without_colours(&text[..text.floor_char_boundary(300)]);
        let is_redrawn = text.trim_end_matches('\r').contains('\r');
        let start = is_redrawn.then(|| Line::collected(&opening));
        let (mut left, mut is_new) = (text.len(), false);
        for piece in text.trim_end_matches('\r').split('\r') {
            left = left.saturating_sub(piece.len() + 1);
            let piece = &piece[..piece.floor_char_boundary(MAX_LINE)];
            let is_needed = left < LAST_REDRAWS || self.lookahead > 0;
            if !is_needed && !self.rules.triggers.is_match(piece) {
                continue;
            }
            self.lookahead = self.lookahead.saturating_sub(1);
            let piece = without_colours(piece.trim_start_matches('\0'));
            let mut line =
                Line { number, is_of_one_rank: self.is_of_one_rank, ..Line::collected(&piece) };
            if let Some(start) = &start {
                line.origin = line.origin.or(start.origin);
                line.who.label = line.who.label.or(start.who.label);
            }
            let Some(record) = JsonLine::parse(line.text) else {
                is_new |= self.piece(line);
                continue;
            };
            (line.who.rank, line.at) = (record.rank, line.at.or(record.at));
            for text in record.message.lines() {
                is_new |= self.piece(Line { raw: text, text, who: line.who.clone(), ..line });
            }
        }
        is_new
    }

    /// Whether lines that may show work are worth reading.
    pub fn wants_work(&self) -> bool {
        self.wants_work
    }

    /// Whether the next line is read even without a trigger.
    pub fn reads_ahead(&self) -> bool {
        self.lookahead > 0
    }
}
