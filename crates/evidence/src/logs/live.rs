//! Clues about a rank that is being watched.

use rankwarden_protocol::{Clue, Fact, Rank, XidClass};

use super::attempts::Attempt;
use super::clock::{MINUTE, Stamp};
use super::hardware::LEAD;
use super::roster::events;
use super::rules::{Meaning, Rules};
use super::scanner::Scanner;
use super::{blocks, case, ras, traps};

/// A report carries at most this many clues of a rank's output, the latest.
const MAX_CLUES: usize = 8;

/// What the end of a live rank's output says. Errors that the rank has outlived are left out.
pub fn scan_tail(rank: Rank, text: &str) -> Vec<Clue> {
    let (rules, source) = (Rules::builtin(), format!("output of rank {rank}"));
    let mut scanner = Scanner::new(&source, rules);
    // Reading from memory cannot fail.
    let _ = blocks::scan(text.as_bytes(), &rules.triggers, &mut scanner);
    let mut segments = scanner.finish().segments;
    segments.retain(|segment| segment.followers == 0);
    let mut attempt = Attempt { segments, ..Attempt::default() };
    traps::explain(&mut attempt);
    let mut clues = case::of_one_rank(&attempt, rank);
    if !has_port_broken_a_path(&attempt) {
        clues.retain(|clue| !matches!(clue.fact, Fact::PortDown { .. }));
    }
    clues.drain(..clues.len().saturating_sub(MAX_CLUES));
    clues.into_iter().map(|clue| Clue { source: source.clone(), at: None, ..clue }).collect()
}

/// The output of a rank that prints little reaches back for hours. So NCCL's line about a port counts
/// only if the lines' times put it shortly before a network error.
fn has_port_broken_a_path(attempt: &Attempt) -> bool {
    let times = |meaning| -> Vec<Stamp> {
        let all = events(attempt).map(|(_, event)| event);
        let standing = all
            .filter(|event| event.error().is_some_and(|it| it.means() == meaning && !it.outlived));
        standing.filter_map(|event| event.at).collect()
    };
    let errors = times(Meaning::Link);
    let is_near =
        |port: Stamp| errors.iter().any(|error| (-MINUTE..=LEAD).contains(&error.since(port)));
    times(Meaning::Port).into_iter().any(is_near)
}

/// An Xid that the GPU of a live rank has raised during this attempt.
pub fn xid_clue(rank: Rank, xid: u32, gpu: &str) -> Clue {
    Clue {
        source: format!("GPU of rank {rank}"),
        text: format!("Xid {xid} on {gpu}"),
        fact: Fact::Gpu { xid: Some(xid), class: Rules::builtin().xid(xid) },
        ranks: vec![rank],
        gpu: Some(gpu.into()),
        ..Clue::default()
    }
}

/// The GPU of a live rank, which the driver can no longer reach.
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

/// A port of a live rank's node that has gone down during this attempt.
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

/// What a RAS reply says, in text or in JSON. A damaged one says nothing.
pub fn ras_clues(reply: &str) -> Vec<Clue> {
    ras::parse("NCCL RAS", reply).unwrap_or_default().clues
}
