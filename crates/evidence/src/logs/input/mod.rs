//! Tells what kind of text a file is, and hands it to its reader.
//!
//! Logs reach the scanner as plain lines, oldest first: `exports` takes them out of a log store's
//! records, and `order` recognises a log that is newest first.

mod error;
mod exports;
pub mod lenient;
mod numbering;
mod order;

use std::io::Read;

use serde::Deserialize;

pub use self::error::LogError;
pub use self::exports::JsonLine;
use self::exports::{Document, Layout, Lines, Record};
pub use self::numbering::Numbering;
use self::numbering::Unit;
use super::pattern::regex;
use super::pods::PodList;
use super::scanner::Scanner;
use super::{Log, LogContent, Rules, blocks, ras};

/// What kind of file it is shows within this many bytes.
const HEAD: u64 = 64 << 10;
/// A pod list or a RAS reply begins within this many.
const OPENING: usize = 512;
/// The most bytes of a file that are held at once: of a document, or to change the order of lines.
const MAX_HELD: usize = 256 << 20;

/// Reads one file that has been through [`decode`](crate::decode). `name` is its path, relative to what the user gave.
///
/// A log that breaks off with an error, as a truncated `.gz` does, gives what it said until then.
pub fn read(name: &str, mut input: impl Read, rules: &Rules) -> Result<Log, LogError> {
    let mut head = Vec::new();
    let failed = input.by_ref().take(HEAD).read_to_end(&mut head).err();
    let text = String::from_utf8_lossy(&head);
    if text.trim().is_empty() && (head.len() as u64) < HEAD {
        return Err(failed.map_or(LogError::Empty, LogError::Io));
    }
    if is_binary(&head) {
        return Err(LogError::Binary);
    }
    let rest = input.take(if failed.is_some() { 0 } else { u64::MAX });
    let file = File { name, rules, head: &text };
    match (file.read(&mut head.chain(rest)), failed) {
        (Ok(log), failed) => Ok(Log { omission: failed.map(LogError::Io).or(log.omission), ..log }),
        (Err(error), failed) => Err(failed.map_or(error, LogError::Io)),
    }
}

/// Runs of zeros are ignored: a log on NFS has them where writers raced.
fn is_binary(head: &[u8]) -> bool {
    let text = head.split(|byte| *byte == 0).filter(|run| !run.is_empty());
    let (runs, length) = text.fold((0, 0), |(runs, length), run| (runs + 1, length + run.len()));
    let control = head.iter().filter(|byte| matches!(byte, 1..=6 | 14..=26 | 28..=31)).count();
    length == 0 || (runs - 1 + control) * 50 > length
}

struct File<'a> {
    name: &'a str,
    rules: &'a Rules,
    head: &'a str,
}

impl File<'_> {
    fn read(&self, input: &mut dyn Read) -> Result<Log, LogError> {
        // A prompt or a warning may have been saved with a document.
        let opening = &self.head[..self.head.floor_char_boundary(OPENING)];
        if ras::is_reply(opening) {
            return Ok(Log::of(LogContent::Ras(ras::parse(self.name, &whole(input)?)?)));
        }
        if let Some(layout) = Layout::of(self.head)? {
            return self.export(layout.records(input), Unit::Line);
        }
        if let Some(list) = regex!(r#"(?m)^\{\s*"(?:apiVersion|items|kind)""#).find(opening) {
            let text = whole(input)?;
            let json = unwrapped(&text[list.start()..]);
            return self.pods(PodList::from_json(self.name, json)?);
        }
        if let Some(list) = regex!(r"(?m)^(?:- )?(?:apiVersion|items|kind):").find(opening)
            && regex!(r"(?m)^[ -]{0,4}apiVersion: ").is_match(self.head)
            && regex!(r#"(?m)^[ -]{0,4}kind: ["']?Pod(?:List)?\b"#).is_match(self.head)
        {
            let text = whole(input)?;
            let yaml = unwrapped(&text[list.start()..]);
            return self.pods(PodList::from_yaml(self.name, yaml)?);
        }
        if PodList::is_described(self.head) {
            return self.descriptions(input);
        }
        if Document::begins(unwrapped(self.head)) {
            return self.document(input);
        }
        self.plain(input)
    }

    fn pods(&self, list: Option<PodList>) -> Result<Log, LogError> {
        let log = list.map(|list| Log::of(LogContent::Pods(list)));
        log.ok_or_else(|| LogError::of_unknown(self.head))
    }

    fn descriptions(&self, input: &mut dyn Read) -> Result<Log, LogError> {
        let (pods, other) = PodList::from_descriptions(self.name, &whole(input)?)?;
        let mut log = self.pods(pods)?;
        log.contents
            .extend(self.scan(&mut other.as_bytes()).into_iter().flat_map(|it| it.contents));
        Ok(log)
    }

    fn document(&self, input: &mut dyn Read) -> Result<Log, LogError> {
        let text = whole(input)?;
        let json = unwrapped(&text);
        if let Some(stack) = torchrun_stack(json) {
            return self.scan(&mut stack.as_bytes());
        }
        let Document { records, error } = Document::parse(json);
        if !records.is_empty() {
            drop(text);
            return self.export(records.into_iter().map(Ok).chain(error.map(Err)), Unit::Record);
        }
        match error {
            None => match PodList::from_json(self.name, json) {
                Ok(None) | Err(_) => Err(LogError::of_unknown(&text)),
                Ok(pods) => self.pods(pods),
            },
            Some(LogError::Json(error)) if error.is_eof() => Err(error.into()),
            // A program may begin by printing its settings.
            Some(_) => self.plain(&mut text.as_bytes()),
        }
    }

    fn export(
        &self,
        records: impl Iterator<Item = Result<Record, LogError>>,
        unit: Unit,
    ) -> Result<Log, LogError> {
        let mut lines = Lines::new(records, Numbering::new(self.name, unit));
        match (self.scan(&mut lines), lines.finish()) {
            (Ok(log), (numbering, omission)) => {
                Ok(Log { numbering: Some(numbering), omission, ..log })
            }
            (Err(error), (_, omission)) => Err(omission.unwrap_or(error)),
        }
    }

    fn plain(&self, input: &mut dyn Read) -> Result<Log, LogError> {
        // A program's source holds the very messages that it may print.
        if regex!(r"\.(?:py|sh|sbatch|ipynb)$|(?:^|/)README(?:\.\w+)?$").is_match(self.name) {
            return Err(LogError::Foreign);
        }
        if !order::is_newest_first(self.head.lines()) {
            return self.scan(input);
        }
        let mut bytes = Vec::new();
        let failed = input.take(MAX_HELD as u64 + 1).read_to_end(&mut bytes).err();
        let is_cut = bytes.len() > MAX_HELD;
        let lines = || bytes.split_inclusive(|byte| *byte == b'\n');
        let mut numbering = Numbering::new(self.name, Unit::Line);
        (1..=lines().count() as u64).rev().for_each(|line| numbering.push(line));
        let mut reversed = Vec::with_capacity(bytes.len() + 1);
        for line in lines().rev() {
            reversed.extend_from_slice(line.strip_suffix(b"\n").unwrap_or(line));
            reversed.push(b'\n');
        }
        drop(bytes);
        let omission = failed.map(LogError::Io).or(is_cut.then_some(LogError::TooLongToReverse));
        match self.scan(&mut reversed.as_slice()) {
            Ok(log) => Ok(Log { numbering: Some(numbering), omission, ..log }),
            Err(error) => Err(omission.unwrap_or(error)),
        }
    }

    fn scan(&self, input: &mut dyn Read) -> Result<Log, LogError> {
        let mut scanner = Scanner::new(self.name, self.rules);
        let omission = blocks::scan(input, &mut scanner).err().map(LogError::Io);
        let omission = omission.or(scanner.is_full.then_some(LogError::TooManyEvents));
        match scanner.finish() {
            scanned if scanned.is_log => Ok(Log { omission, ..Log::of(LogContent::Text(scanned)) }),
            _ => Err(omission.unwrap_or_else(|| LogError::of_unknown(self.head))),
        }
    }
}

impl Log {
    fn of(content: LogContent) -> Self {
        Self { contents: vec![content], numbering: None, omission: None }
    }
}

fn whole(input: &mut dyn Read) -> Result<String, LogError> {
    let mut bytes = Vec::new();
    input.take(MAX_HELD as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_HELD {
        return Err(LogError::TooLarge);
    }
    Ok(String::from_utf8(bytes).unwrap_or_else(|e| String::from_utf8_lossy(e.as_bytes()).into()))
}

/// A document without the prompt, comment or Markdown fence that was saved with it.
fn unwrapped(text: &str) -> &str {
    let start = regex!(r"^(?:\s*(?:```|\$ |#|//).*\n){0,4}").find(text).map_or(0, |it| it.end());
    text[start..].trim_end().trim_end_matches('`')
}

/// The traceback in torchrun's `error.json`.
fn torchrun_stack(json: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct ErrorFile {
        message: Message,
    }
    #[derive(Deserialize)]
    struct Message {
        #[serde(rename = "extraInfo")]
        extra_info: ExtraInfo,
    }
    #[derive(Deserialize)]
    struct ExtraInfo {
        py_callstack: String,
    }
    Some(serde_json::from_str::<ErrorFile>(json).ok()?.message.extra_info.py_callstack)
}
