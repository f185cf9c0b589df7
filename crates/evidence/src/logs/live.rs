//! Evidence about a running rank, from its output and its hardware.

use rankwarden_protocol::{Clue, Fact, Failure, FailureOrigin, Frame, Rank, XidClass};

use super::attempts::Attempt;

use super::clock::{MINUTE, Timestamp};
use super::hardware::LEAD;
use super::rank_map::events;
use super::rule::Meaning;
use super::rules::Rules;
use super::scanner::Scanner;
use super::{case, failure, traps};

/// A report carries at most this many clues of a rank's output, the latest.
const MAX_CLUES: usize = 8;

/// What the end of a running rank's output says.
#[derive(Debug, Default)]
pub struct OutputScan {
    /// The error that the output ends with. It counts only if the rank has exited by itself.
    pub failure: Option<Failure>,
    /// Errors and watchdog reports, except for those after which the rank trained on.
    pub clues: Vec<Clue>,
}

impl Rules {
    /// Scans the end of a rank's output, as log files are scanned.
    pub fn scan_output(&self, rank: Rank, output: &str) -> OutputScan {
        let is_native_frame = |line: &str| line.contains("frame #");
        let lines = output.split(['\n', '\r']);
        let lines: Vec<_> =
            lines.filter(|it| !it.trim().is_empty() && !is_native_frame(it)).collect();
        let source = format!("output of rank {rank}");
        let mut scanner = Scanner::new(&source, self);
        scanner.is_of_one_rank = true;
        for (index, line) in lines.iter().enumerate() {
            let is_recent = index + failure::RECENT_LINES >= lines.len();
            if is_recent || scanner.reads_ahead() || self.triggers.is_match(line) {
                scanner.take(index as u64 + 1, line);
            }
        }
        let mut segments = scanner.finish().segments;
        let failure = failure::last(segments.iter().flat_map(|it| &it.events), &lines, &self.job);

        segments.retain(|segment| segment.followers == 0);
        let mut attempt = Attempt { segments, ..Attempt::default() };
        traps::explain(&mut attempt);
        let mut clues = case::of_one_rank(&attempt, rank);
        if !has_port_broken_a_path(&attempt) {
            clues.retain(|clue| !matches!(clue.fact, Fact::PortDown { .. }));
        }
        clues.drain(..clues.len().saturating_sub(MAX_CLUES));
        for clue in &mut clues {
            // One rank's output says nothing reliable about peers, nodes or the time.
            (clue.source, clue.ranks, clue.peers) = (source.clone(), vec![rank], Vec::new());
            (clue.node, clue.gpu, clue.at, clue.line) = (None, None, None, None);
        }
        OutputScan { failure, clues }
    }

    /// Describes an uncaught exception, given its whole text.
    pub fn exception_failure(&self, text: &str, frames: Vec<Frame>) -> Failure {
        failure::describe(text, text, frames, &self.job)
    }

    /// An Xid that the GPU of a running rank has raised during this attempt.
    pub fn xid_clue(&self, rank: Rank, xid: u32, gpu: &str) -> Clue {
        let fact = Fact::Gpu { xid: Some(xid), class: self.xids.class(xid) };
        Clue { text: format!("Xid {xid} on {gpu}"), fact, ..lost_gpu_clue(rank, gpu) }
    }
}

/// The failure of a launcher for which no rank can be blamed. Its output may end with a table or a
/// usage message, so the last line that mentions an error is quoted, or else the last of all.
pub fn launcher_failure(output: &str) -> Failure {
    let mut lines = output.lines().rev().map(str::trim).filter(|line| !line.is_empty());
    let error = lines.clone().find(|line| line.contains("Error:") || line.contains("error:"));
    let line = error.or(lines.next()).unwrap_or_default().trim_end_matches(':');
    let (message, origin) = (failure::first_line(line), FailureOrigin::Launcher);
    Failure { message, origin, ..Failure::default() }
}

/// The output of a rank that prints little reaches back for hours. So NCCL's line about a port counts
/// only if the lines' times put it shortly before a network error.
fn has_port_broken_a_path(attempt: &Attempt) -> bool {
    let times = |meaning| -> Vec<Timestamp> {
        let all = events(attempt).map(|(_, event)| event);
        let standing = all
            .filter(|event| event.error().is_some_and(|it| it.means() == meaning && !it.outlived));
        standing.filter_map(|event| event.at).collect()
    };
    let errors = times(Meaning::Link);
    let is_near =
        |port: Timestamp| errors.iter().any(|error| (-MINUTE..=LEAD).contains(&error.since(port)));
    times(Meaning::Port).into_iter().any(is_near)
}

/// The GPU of a running rank, which the driver can no longer reach.
pub fn lost_gpu_clue(rank: Rank, gpu: &str) -> Clue {
    Clue {
        source: format!("GPU of rank {rank}"),
        text: format!("NVML reports that GPU {gpu} is lost"),
        fact: Fact::Gpu { xid: None, class: XidClass::NodeFault },
        ranks: vec![rank],
        gpu: Some(gpu.into()),
        ..Clue::default()
    }
}

/// A port of a running rank's node that has gone down during this attempt.
pub fn port_clue(rank: Rank, port_name: &str, times_down: u32) -> Clue {
    let often = if times_down == 1 { "once".into() } else { format!("{times_down} times") };
    Clue {
        source: format!("ports of the node of rank {rank}"),
        text: format!("{port_name} went down {often}"),
        fact: Fact::PortDown { times: times_down },
        ranks: vec![rank],
        ..Clue::default()
    }
}
