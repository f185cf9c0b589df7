//! Reads text: logs of jobs and kernels, pod lists and RAS replies.
//!
//! One `scanner` turns lines into events, using the log `formats` and the [`Rules`]. [`read`] runs it
//! over a file, and [`Rules::scan_output`] over the output of a running rank. [`assemble`] sorts all
//! files' events into attempts, and ties each event to its ranks. Blame is left to the diagnosis.

mod activity;
mod attempts;
mod blocks;
mod case;
mod clock;
mod deaths;
mod errors;
mod event;
mod failure;
mod fit;
mod flood;
mod formats;
mod hardware;
mod input;
mod kernel;
mod line;
mod live;
mod mixed;
mod nodes;
mod origin;
mod outcome;
mod pattern;
mod pods;
mod prefix;
mod rank_map;
mod ras;
mod report;
mod rule;
mod rules;
mod runs;
mod scanner;
mod scope;
mod settle;
mod silence;
mod syslog;
mod totals;
mod traps;
mod triggers;
mod view;
mod wording;

use rankwarden_protocol::Case;

pub use fit::{Fit, LoggedEvents};
pub use input::{LogError, read};
pub use live::{OutputScan, launcher_failure, lost_gpu_clue, port_clue};
pub use rule::RulesError;
pub use rules::Rules;
pub use scope::JobScope;

use input::Numbering;
use pods::PodList;
use scanner::ScannedText;

/// What one file says.
#[derive(Debug)]
pub struct Log {
    contents: Vec<LogContent>,
    numbering: Option<Numbering>,
    /// Why a part of the file was left out.
    pub omission: Option<LogError>,
}

#[derive(Debug)]
enum LogContent {
    Text(ScannedText),
    Pods(PodList),
    Ras(ras::Reply),
}

/// Joins files into the job's attempts, oldest first.
pub fn assemble(logs: Vec<Log>) -> Vec<Case> {
    assemble_with_scope(logs).0
}

/// The same, with what a dump must fit to be of the last attempt.
pub fn assemble_with_scope(mut logs: Vec<Log>) -> (Vec<Case>, JobScope) {
    if logs.is_empty() {
        return Default::default();
    }
    let (mut segments, mut kernels, mut lists, mut replies) = (vec![], vec![], vec![], vec![]);
    let numberings: Vec<_> = logs.iter_mut().filter_map(|log| log.numbering.take()).collect();
    for content in logs.into_iter().flat_map(|log| log.contents) {
        match content {
            LogContent::Text(scanned) => {
                segments.extend(scanned.segments);
                kernels.push(scanned.kernel);
            }
            LogContent::Pods(list) => lists.push(list),
            LogContent::Ras(reply) => replies.push(reply),
        }
    }

    kernels.retain(|log| !log.events.is_empty());
    kernels.sort_by(|a, b| a.file.cmp(&b.file));
    lists.sort_by(|a, b| a.file.cmp(&b.file));
    let mut attempts = attempts::sort(segments, &kernels, &lists);
    attempts.iter_mut().for_each(traps::explain);
    let mut cases: Vec<_> = attempts.iter().map(case::build).collect();
    if let Some(last) = cases.last_mut() {
        last.warnings.extend(mixed::warning(&attempts));
    }
    // Two replies of different moments would contradict each other.
    let reply = replies.into_iter().max_by_key(|it| it.is_complete);
    if let Some((case, reply)) = cases.last_mut().zip(reply) {
        case.world_size = case.world_size.max(reply.world_size);
        case.is_size_known |= reply.world_size > 0;
        case.clues.extend(reply.into_clues());
    }
    Numbering::correct_sources(&numberings, &mut cases);
    (cases, attempts.last().map(JobScope::of).unwrap_or_default())
}
