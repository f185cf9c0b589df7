//! Writes one stream of a rank to where its route leads, and reports what cannot be written.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::logs::{Console, Route, Stream};
use crate::lock;

/// A longer line is passed on in pieces.
const MAX_LINE: usize = 1 << 20;

static HAS_LOST_OUTPUT: AtomicBool = AtomicBool::new(false);

/// Whether standard output or a log file is incomplete. Without us, the rank's write would have failed.
pub fn has_lost_output() -> bool {
    HAS_LOST_OUTPUT.load(Ordering::Relaxed)
}

pub struct Sink {
    route: Route,
    file: Option<LogFile>,
    filtered: Option<LogFile>,
    /// The start of a line that is to get a prefix.
    line: Vec<u8>,
    after_return: bool,
}

struct LogFile(PathBuf, File);

impl Sink {
    pub fn open(route: Route) -> Self {
        if let Some(folder) = &route.folder {
            let _ = fs::create_dir_all(folder);
        }
        let filtered = match &route.console {
            Console::Prefixed { filter: Some((_, path)), .. } => LogFile::open(path),
            _ => None,
        };
        let file = route.file.as_deref().and_then(LogFile::open);
        Self { route, file, filtered, line: Vec::new(), after_return: false }
    }

    pub fn write(&mut self, bytes: &[u8]) {
        if let Some(file) = &self.file {
            file.write(bytes);
        }
        match self.route.console {
            Console::Unchanged => to_console(self.route.stream, bytes),
            Console::Hidden => {}
            Console::Prefixed { .. } => self.write_lines(bytes),
        }
    }

    /// As in Python's text files, a carriage return ends a line too.
    fn write_lines(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            let ends_return = std::mem::replace(&mut self.after_return, piece.ends_with(b"\r"));
            if ends_return && piece == b"\n" {
                continue;
            }
            self.line.extend(piece);
            let end = self.line.last_mut().filter(|byte| matches!(byte, b'\n' | b'\r'));
            if end.map(|end| *end = b'\n').is_some() || self.line.len() > MAX_LINE {
                self.flush();
            }
        }
    }

    /// Passes on what there is of the present line.
    pub fn flush(&mut self) {
        let line = std::mem::take(&mut self.line);
        let Console::Prefixed { prefix, filter } = &self.route.console else { return };
        if line.is_empty() {
            return;
        }
        let prefixed = [prefix.as_bytes(), &line].concat();
        to_console(self.route.stream, &prefixed);
        if let (Some((texts, _)), Some(file)) = (filter, &self.filtered) {
            let line = String::from_utf8_lossy(&line);
            if texts.iter().any(|text| line.contains(text)) {
                file.write(&prefixed);
            }
        }
    }
}

/// What a process would write to that outlives the job.
pub fn after_the_job(route: &Route) -> io::Result<Stdio> {
    Ok(match (&route.file, &route.console, route.stream) {
        (Some(path), ..) => File::options().append(true).open(path)?.into(),
        (None, Console::Unchanged, Stream::Out) => io::stdout().into(),
        (None, Console::Unchanged, Stream::Err) => io::stderr().into(),
        (None, ..) => Stdio::null(),
    })
}

impl LogFile {
    fn open(path: &Path) -> Option<Self> {
        let file = File::options().append(true).create(true).open(path);
        let file = file.inspect_err(|error| report(&path.to_string_lossy(), error, true)).ok()?;
        Some(Self(path.into(), file))
    }

    fn write(&self, bytes: &[u8]) {
        if let Err(error) = write_all(self.1.as_fd(), bytes) {
            report(&self.0.to_string_lossy(), &error.into(), true);
        }
    }
}

/// It holds the stream's lock, so that the lines of different ranks stay whole.
fn to_console(stream: Stream, bytes: &[u8]) {
    let (name, written) = match stream {
        Stream::Out => ("standard output", write_all(io::stdout().lock().as_fd(), bytes)),
        Stream::Err => ("standard error", write_all(io::stderr().lock().as_fd(), bytes)),
    };
    match written {
        // A reader such as `head` may leave early, and a terminal may be closed.
        Ok(()) | Err(Errno::PIPE) => {}
        Err(Errno::IO) if is_device(stream) => {}
        Err(error) => report(name, &error.into(), stream == Stream::Out || is_console_one_file()),
    }
}

fn is_device(stream: Stream) -> bool {
    let stat = match stream {
        Stream::Out => rustix::fs::fstat(io::stdout()),
        Stream::Err => rustix::fs::fstat(io::stderr()),
    };
    stat.is_ok_and(|stat| rustix::fs::FileType::from_raw_mode(stat.st_mode).is_char_device())
}

/// Whether our standard output and error lead to the same place.
pub fn is_console_one_file() -> bool {
    let file = |fd: BorrowedFd<'_>| rustix::fs::fstat(fd).ok().map(|it| (it.st_dev, it.st_ino));
    file(io::stdout().as_fd()) == file(io::stderr().as_fd())
}

/// Once for each place. The job goes on, as the disk may have room again later.
fn report(place: &str, error: &io::Error, holds_results: bool) {
    static REPORTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    HAS_LOST_OUTPUT.fetch_or(holds_results, Ordering::Relaxed);
    if lock(&REPORTED).insert(place.into()) {
        tracing::error!("cannot write to {place}, so some of the job's output is lost: {error}");
    }
}

fn write_all(out: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(out, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&out, PollFlags::OUT)], None),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
