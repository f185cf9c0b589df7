//! Where the lines that were scanned stand in their file.
//!
//! The scanner numbers lines in the order in which it gets them. Those numbers give the order of
//! events, and only citations are changed to the file's own.

use std::collections::HashMap;

use rankwarden_protocol::Case;

/// Past this many runs, citations name only the file.
const MAX_RUNS: usize = 1 << 21;

/// What a citation's number counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Line,
    /// A JSON document may be all on one line.
    Record,
}

#[derive(Debug)]
pub struct Numbering {
    file: String,
    unit: Unit,
    runs: Vec<Run>,
    scanned: u64,
}

/// Scanned lines whose places in the file are evenly spaced.
#[derive(Debug)]
struct Run {
    first: u64,
    length: u64,
    place: i64,
    step: i64,
}

impl Numbering {
    pub fn new(file: &str, unit: Unit) -> Self {
        Self { file: file.into(), unit, runs: Vec::new(), scanned: 0 }
    }

    /// Notes the place of the next scanned line.
    pub fn push(&mut self, place: u64) {
        let (place, is_full) = (place as i64, self.runs.len() == MAX_RUNS);
        self.scanned += 1;
        match self.runs.last_mut() {
            _ if is_full => {}
            Some(run) if run.length == 1 => (run.step, run.length) = (place - run.place, 2),
            Some(run) if run.place + run.step * run.length as i64 == place => run.length += 1,
            _ => self.runs.push(Run { first: self.scanned, length: 1, place, step: 0 }),
        }
    }

    /// Changes the clues' sources from scanned lines to places in their files.
    pub fn correct_sources(numberings: &[Self], cases: &mut [Case]) {
        let by_file: HashMap<_, _> = numberings.iter().map(|it| (it.file.as_str(), it)).collect();
        let corrected = |source: &str| {
            let (file, line) = source.rsplit_once(':')?;
            Some(by_file.get(file)?.source(line.parse().ok()?))
        };
        for case in cases {
            let of_ranks = case.ranks.iter_mut().flat_map(|rank| &mut rank.clues);
            for clue in case.clues.iter_mut().chain(of_ranks) {
                if let Some(source) = corrected(&clue.source) {
                    clue.source = source;
                }
            }
        }
    }

    fn source(&self, line: u64) -> String {
        let run = self.runs[..self.runs.partition_point(|run| run.first <= line)].last();
        let run = run.filter(|run| line - run.first < run.length);
        match (run.map(|run| run.place + run.step * (line - run.first) as i64), self.unit) {
            (Some(place), Unit::Line) => format!("{}:{place}", self.file),
            (Some(place), Unit::Record) => format!("{}, record {place}", self.file),
            (None, _) => self.file.clone(),
        }
    }
}
