//! Unpacks a stream, and hands each file in it to its reader.

use std::cell::Cell;
use std::io::{self, Read};

use flate2::read::MultiGzDecoder;
use rankwarden_evidence::logs::{self, Log, Rules};
use rankwarden_evidence::{Bundle, DumpReader, MAX_DUMP_BYTES, Summary, decode};

use crate::kind::{FileKind, HEAD, is_dump_or_incident, is_incident};
use crate::streams::{Lenient, Metered, peek};

/// How many layers of gzip and tar a file may have around it.
const MAX_LAYERS: usize = 6;
/// The most bytes that one file that was given may inflate to, over all its layers.
const MAX_INFLATED: u64 = 64 << 30;
/// A file may inflate to this much at any ratio, and beyond that to `MAX_RATIO` times what has
/// been read of it. Logs that repeat one line reach 300 times, and zeros 1,000.
const FREE_INFLATED: u64 = 256 << 20;
const MAX_RATIO: u64 = 500;
/// The most files in one archive, and the most bytes for the name and attributes of each.
const MAX_ENTRIES: usize = 1 << 20;
const MAX_HEADER: u64 = 1 << 20;

/// What one file turned out to be.
pub enum FileContent {
    Dump(Box<Summary>),
    Log(Box<Log>),
    Bundle(Box<Bundle>),
    /// It was not used, for this reason.
    Unused(String),
}

/// Reads streams one after another, in the same memory.
pub struct Reader<'a> {
    rules: &'a Rules,
    dumps: DumpReader,
    bytes: Vec<u8>,
    found: Vec<(String, FileContent)>,
}

/// How many bytes one stream has had before and after decompression.
#[derive(Default)]
struct Budget {
    packed: Cell<u64>,
    inflated: Cell<u64>,
}

impl<'a> Reader<'a> {
    pub fn new(rules: &'a Rules) -> Self {
        Self { rules, dumps: DumpReader::default(), bytes: Vec::new(), found: Vec::new() }
    }

    /// The files in `input`, with their names.
    pub fn read(&mut self, name: &str, input: impl Read) -> Vec<(String, FileContent)> {
        let budget = Budget::default();
        let mut input = Metered::new(input, |count| {
            budget.packed.update(|packed| packed + count);
            Ok(())
        });
        self.file(name, &mut input, &budget, 0);
        std::mem::take(&mut self.found)
    }

    fn file(&mut self, name: &str, input: &mut dyn Read, budget: &Budget, layers: usize) {
        let content = self.content(name, input, budget, layers);
        let content = content.unwrap_or_else(|error| Some(FileContent::Unused(explain(&error))));
        self.found.extend(content.map(|content| (name.to_owned(), content)));
    }

    /// `None` for an archive, whose files are added to `found` one by one.
    fn content(
        &mut self,
        name: &str,
        input: &mut dyn Read,
        budget: &Budget,
        layers: usize,
    ) -> io::Result<Option<FileContent>> {
        let (kind, mut input) = peek(input, FileKind::of);
        Ok(Some(match kind {
            FileKind::Empty => {
                input.read(&mut [0]).map(|_| FileContent::Unused("it is empty".into()))?
            }
            FileKind::Packed(format) => {
                FileContent::Unused(format!("it is packed with {format}; unpack it"))
            }
            FileKind::Gzip | FileKind::Tar if layers >= MAX_LAYERS => FileContent::Unused(format!(
                "it is packed in more than the limit of {MAX_LAYERS} layers"
            )),
            FileKind::Gzip => {
                let mut inflated = Metered::new(MultiGzDecoder::new(input), |n| budget.spend(n));
                self.file(name, &mut inflated, budget, layers + 1);
                return Ok(None);
            }
            FileKind::Tar => return self.archive(name, input, budget, layers + 1).map(|()| None),
            FileKind::Pickle => self.data(name, input, kind)?,
            FileKind::Text => match peek(decode(input), is_dump_or_incident) {
                (true, json) => self.data(name, json, kind)?,
                (false, text) => self.text(name, text),
            },
        }))
    }

    fn archive(
        &mut self,
        name: &str,
        input: impl Read,
        budget: &Budget,
        layers: usize,
    ) -> io::Result<()> {
        // The tar crate reads a long name into memory, however long it is said to be.
        let allowed = Cell::new(MAX_HEADER);
        let mut archive = tar::Archive::new(Metered::new(input, |count| {
            let left = allowed.get().checked_sub(count);
            left.map(|left| allowed.set(left)).ok_or(io::Error::other("a header in it is too long"))
        }));
        for (count, entry) in archive.entries()?.enumerate() {
            if count >= MAX_ENTRIES {
                let reason = format!("it has more files than the limit of {MAX_ENTRIES}");
                return Err(io::Error::other(reason));
            }
            let mut entry = entry?;
            allowed.set(u64::MAX);
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            // macOS adds a file of attributes for each file.
            let is_attributes = path.rsplit('/').next().is_some_and(|file| file.starts_with("._"));
            if entry.header().entry_type().is_file() && !is_attributes {
                let name = format!("{name}/{}", path.trim_start_matches("./"));
                self.file(&name, &mut entry, budget, layers);
            }
            if !entry.header().entry_type().is_gnu_sparse() {
                io::copy(&mut entry, &mut io::sink())?;
                allowed.set(MAX_HEADER);
            }
        }
        Ok(())
    }

    fn data(
        &mut self,
        name: &str,
        mut input: impl Read,
        kind: FileKind,
    ) -> io::Result<FileContent> {
        let mut buffer = std::mem::take(&mut self.bytes);
        buffer.clear();
        let read = (&mut input).take(MAX_DUMP_BYTES as u64 + 1).read_to_end(&mut buffer);
        let bytes = buffer.as_slice();
        // What follows the end of a whole dump, such as a damaged checksum, does not spoil it.
        let content = match self.dumps.read(bytes) {
            Ok(dump) => FileContent::Dump(Box::new(dump.into())),
            Err(error) if kind == FileKind::Text && error.is_foreign() => {
                match Bundle::from_json(bytes) {
                    Ok(bundle) => FileContent::Bundle(Box::new(bundle)),
                    Err(error) if is_incident(bytes) => FileContent::Unused(error.to_string()),
                    Err(_) => self.text(name, bytes.chain(input)),
                }
            }
            Err(error) => read.map(|_| FileContent::Unused(error.to_string()))?,
        };
        self.bytes = buffer;
        Ok(content)
    }

    /// A log is used as far as it can be read.
    fn text(&mut self, name: &str, input: impl Read) -> FileContent {
        let mut input = Lenient { input, error: None };
        let log = logs::read(name, &mut input, self.rules);
        // Read on a little: a truncated file should be reported as that, and not as foreign.
        let _ = io::copy(&mut (&mut input).take(2 * HEAD as u64), &mut io::sink());
        match (log, input.error) {
            (Ok(log), error) => {
                let rest = error.map(|e| format!("the rest, because {}", explain(&e)));
                self.found.extend(rest.map(|rest| (name.to_owned(), FileContent::Unused(rest))));
                FileContent::Log(Box::new(log))
            }
            (Err(_), Some(error)) => FileContent::Unused(explain(&error)),
            (Err(error), None) => FileContent::Unused(error.to_string()),
        }
    }
}

fn explain(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "it is truncated".into(),
        _ => error.to_string(),
    }
}

impl Budget {
    fn spend(&self, count: u64) -> io::Result<()> {
        self.inflated.update(|inflated| inflated + count);
        let limit = match self.inflated.get() {
            bytes if bytes > MAX_INFLATED => format!("{} GiB", MAX_INFLATED >> 30),
            bytes if bytes > FREE_INFLATED + self.packed.get() * MAX_RATIO => {
                format!("{MAX_RATIO} times its size")
            }
            _ => return Ok(()),
        };
        Err(io::Error::other(format!("it decompresses to more than {limit}")))
    }
}
