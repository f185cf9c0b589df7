//! Reads text: logs of jobs and kernels, pod lists and RAS replies.
//!
//! One `scanner` turns lines into events, using the log `formats` and the [`Rules`]. [`read`] runs it
//! over a file, and [`Rules::scan_output`] over the output of a running rank. [`assemble`] sorts all
//! files' events into attempts, and ties each event to its ranks. Blame is left to the diagnosis.

mod attempts;
mod blocks;
mod case;
mod clock;
mod deaths;
mod event;
mod failure;
mod formats;
mod hardware;
mod kernel;
mod line;
mod live;
mod nodes;
mod origin;
mod pattern;
mod pods;
mod rank_map;
mod ras;
mod rule;
mod rules;
mod scanner;
mod traps;
mod view;

use std::io::{self, Read};

use rankwarden_protocol::Case;
use serde_json::Value;

pub use live::{OutputScan, launcher_failure, lost_gpu_clue, port_clue};
pub use rule::RulesError;
pub use rules::Rules;

use line::JsonLine;
use pods::PodList;
use scanner::{ScannedText, Scanner};

/// What kind of file it is shows within this many bytes.
const HEAD: u64 = 64 << 10;
/// A pod list or a RAS reply begins within this many.
const OPENING: usize = 512;
/// A pod list or a RAS reply is read whole.
const MAX_DOCUMENT: u64 = 256 << 20;

/// What one file says.
#[derive(Debug)]
pub struct Log(LogContent);

#[derive(Debug)]
enum LogContent {
    Text(ScannedText),
    Pods(PodList),
    Ras(ras::Reply),
}

/// Why a file was not used.
#[derive(Debug, thiserror::Error)]
pub enum LogError {
    /// It holds nothing but white space.
    #[error("it is empty")]
    Empty,
    /// It is not text.
    #[error("it is binary, and not a log")]
    Binary,
    /// It is text of some other kind.
    #[error("it is not a log, a pod list or a RAS reply")]
    Foreign,
    /// It begins as a pod list or a RAS reply, and does not go on as one.
    #[error("it is truncated or damaged JSON: {0}")]
    Json(#[from] serde_json::Error),
    /// It is a pod list or a RAS reply past the limit.
    #[error("it is a document of more than {} MiB", MAX_DOCUMENT >> 20)]
    TooLarge,
    /// It could not be read.
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// Reads one file that has been through [`decode`](crate::decode). `name` is its path, relative to what the user gave.
///
/// A log that breaks off with an error, as a truncated `.gz` does, gives what it said until then.
pub fn read(name: &str, mut input: impl Read, rules: &Rules) -> Result<Log, LogError> {
    let mut head = Vec::new();
    let mut failed = input.by_ref().take(HEAD).read_to_end(&mut head).err();
    let text = String::from_utf8_lossy(&head);
    if text.trim().is_empty() && (head.len() as u64) < HEAD {
        return Err(failed.map_or(LogError::Empty, LogError::Io));
    }
    if is_binary(&head) {
        return Err(LogError::Binary);
    }
    // A prompt or a warning may have been saved with a document.
    let opening = &text[..text.floor_char_boundary(OPENING)];
    let is_ras = ras::is_reply(opening);
    let list = pattern::regex!(r#"(?m)^\{\s*"(?:apiVersion|items|kind)""#).find(opening);
    if let Some(start) = list.map(|it| it.start()).or(is_ras.then_some(0)) {
        input.take(MAX_DOCUMENT).read_to_end(&mut head)?;
        if head.len() as u64 > MAX_DOCUMENT {
            return Err(LogError::TooLarge);
        }
        let text = String::from_utf8_lossy(&head);
        if is_ras {
            return Ok(Log(LogContent::Ras(ras::parse(name, &text)?)));
        }
        let document = serde_json::from_str(text[start..].trim_end().trim_end_matches('`'))?;
        let pods = PodList::parse(name, &document).ok_or(LogError::Foreign)?;
        return Ok(Log(LogContent::Pods(pods)));
    }
    if let Ok(document) = serde_json::from_str::<Value>(&text) {
        if let Some(pods) = PodList::parse(name, &document) {
            return Ok(Log(LogContent::Pods(pods)));
        }
        // The only other useful document is torchrun's error file.
        match document.pointer("/message/extraInfo/py_callstack").and_then(Value::as_str) {
            Some(stack) => head = stack.into(),
            None if JsonLine::parse(text.trim()).is_some_and(|it| !it.message.is_empty()) => {}
            None => return Err(LogError::Foreign),
        }
    }
    let mut scanner = Scanner::new(name, rules);
    let rest = input.take(if failed.is_some() { 0 } else { u64::MAX });
    failed = blocks::scan(head.chain(rest), &mut scanner).err().or(failed);
    match scanner.finish() {
        scanned if scanned.is_log => Ok(Log(LogContent::Text(scanned))),
        _ => Err(failed.map_or(LogError::Foreign, LogError::Io)),
    }
}

/// Runs of zeros are ignored: a log on NFS has them where writers raced.
fn is_binary(head: &[u8]) -> bool {
    let text = head.split(|byte| *byte == 0).filter(|run| !run.is_empty());
    let (runs, length) = text.fold((0, 0), |(runs, length), run| (runs + 1, length + run.len()));
    let control = head.iter().filter(|byte| matches!(byte, 1..=6 | 14..=26 | 28..=31)).count();
    length == 0 || (runs - 1 + control) * 50 > length
}

/// Joins files into the job's attempts, oldest first.
pub fn assemble(logs: Vec<Log>) -> Vec<Case> {
    if logs.is_empty() {
        return Vec::new();
    }
    let (mut segments, mut kernels, mut lists, mut replies) = (vec![], vec![], vec![], vec![]);
    for Log(content) in logs {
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
    // Two replies of different moments would contradict each other.
    let reply = replies.into_iter().max_by_key(|it| it.is_complete);
    if let Some((case, reply)) = cases.last_mut().zip(reply) {
        case.world_size = case.world_size.max(reply.world_size);
        case.clues.extend(reply.clues);
    }
    cases
}
