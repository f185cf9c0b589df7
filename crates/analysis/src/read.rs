//! Unpacks a stream, and hands each file in it to its reader.

use std::cell::Cell;
use std::io::{self, Read};

use rankwarden_evidence::logs::{self, Log, LogError, Rules};
use rankwarden_evidence::{Bundle, DumpReader, MAX_DUMP_BYTES, Summary, decode};

use crate::kind::{FileKind, HEAD, is_dump_or_incident, is_incident};
use crate::streams::{Lenient, Metered, peek};
use crate::unused::Unused;

/// How many layers of compression and archives a file may have around it.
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
/// A larger zip file is copied to a temporary file, and not into memory.
const MAX_ZIP_IN_MEMORY: usize = 64 << 20;

/// What one file turned out to be.
pub enum FileContent {
    Dump(Box<Summary>),
    Log(Box<Log>),
    Bundle(Box<Bundle>),
    /// It was not used, for this reason.
    Unused(Unused),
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
        let content = content.unwrap_or_else(|error| Some(FileContent::Unused(error.into())));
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
                input.read(&mut [0]).map(|_| FileContent::Unused(LogError::Empty.into()))?
            }
            FileKind::Checkpoint => {
                FileContent::Unused(Unused::Unrelated("it is a checkpoint".into()))
            }
            FileKind::Packed(format) => {
                return Err(io::Error::other(format!("it is packed by {format}; save it as text")));
            }
            FileKind::Compressed(_) | FileKind::Tar | FileKind::Zip if layers >= MAX_LAYERS => {
                let reason = format!("it is packed in more than the limit of {MAX_LAYERS} layers");
                return Err(io::Error::other(reason));
            }
            FileKind::Compressed(compression) => {
                let mut inflated = Metered::new(compression.decoder(input), |n| budget.spend(n));
                self.file(name, &mut inflated, budget, layers + 1);
                return Ok(None);
            }
            FileKind::Tar => return self.tar(name, input, budget, layers + 1).map(|()| None),
            FileKind::Zip => return self.zip(name, input, budget, layers + 1).map(|()| None),
            FileKind::Pickle => self.data(name, input, kind)?,
            FileKind::Text => match peek(decode(input), is_dump_or_incident) {
                (true, json) => self.data(name, json, kind)?,
                (false, text) => self.text(name, text),
            },
        }))
    }

    fn tar(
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
            check_count(count + 1)?;
            let mut entry = entry?;
            allowed.set(u64::MAX);
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            if let Some(name) = inner_name(name, &path)
                && entry.header().entry_type().is_file()
            {
                self.file(&name, &mut entry, budget, layers);
            }
            if !entry.header().entry_type().is_gnu_sparse() {
                io::copy(&mut entry, &mut io::sink())?;
                allowed.set(MAX_HEADER);
            }
        }
        Ok(())
    }

    /// A zip file has its index at its end, so it is copied before it is read.
    fn zip(
        &mut self,
        name: &str,
        mut input: impl Read,
        budget: &Budget,
        layers: usize,
    ) -> io::Result<()> {
        let mut copy = tempfile::spooled_tempfile(MAX_ZIP_IN_MEMORY);
        io::copy(&mut input, &mut copy)?;
        let mut archive = zip::ZipArchive::new(io::BufReader::new(copy))
            .map_err(|error| io::Error::other(format!("it is truncated or damaged: {error}")))?;
        check_count(archive.len())?;
        for index in 0..archive.len() {
            let path = archive.name_for_index(index).and_then(Result::ok).unwrap_or_default();
            let Some(name) = inner_name(name, &path) else { continue };
            match archive.by_index(index) {
                Ok(entry) if entry.is_file() => {
                    self.file(&name, &mut Metered::new(entry, |n| budget.spend(n)), budget, layers);
                }
                Ok(_) => {}
                Err(error) => {
                    self.found.push((name, FileContent::Unused(Unused::Unread(error.to_string()))));
                }
            }
            // Once a limit is reached, no later file is begun.
            budget.spend(0)?;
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
                    Err(error) if is_incident(bytes) => {
                        FileContent::Unused(Unused::Unread(error.to_string()))
                    }
                    Err(_) => self.text(name, bytes.chain(input)),
                }
            }
            Err(error) => read.map(|_| FileContent::Unused(error.into()))?,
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
        match (log, input.error.map(LogError::Io)) {
            (Ok(mut log), error) => {
                let part = error.or(log.omission.take()).map(Unused::in_part);
                self.found.extend(part.map(|part| (name.to_owned(), FileContent::Unused(part))));
                FileContent::Log(Box::new(log))
            }
            (Err(error), cause) => FileContent::Unused(cause.unwrap_or(error).into()),
        }
    }
}

/// The name of a file in an archive. `None` for the attributes that macOS adds for each file.
fn inner_name(archive: &str, path: &str) -> Option<String> {
    let is_attributes = path.rsplit('/').next().is_some_and(|file| file.starts_with("._"));
    (!is_attributes).then(|| format!("{archive}/{}", path.trim_start_matches("./")))
}

fn check_count(files: usize) -> io::Result<()> {
    if files > MAX_ENTRIES {
        return Err(io::Error::other(format!("it has more files than the limit of {MAX_ENTRIES}")));
    }
    Ok(())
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
