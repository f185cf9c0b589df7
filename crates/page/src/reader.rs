//! The agent's side of the page.
//!
//! A page belongs to its rank, and can be truncated or overwritten at any moment. So it is never
//! mapped here, where touching a part that is gone would raise SIGBUS. It is read as a file.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use rankwarden_protocol::{CommState, Source};
use rustix::fs::{Mode, OFlags};

use crate::layout::{self, CommSlot, Header, MAX_SLOTS, TROUBLES, file_len};
use crate::view::SlotView;
use crate::{Trouble, copy, position};

/// Why a page could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is no regular file, or has no page header, or none yet.
    #[error("not a health page")]
    NotAPage,
    /// A later release wrote it.
    #[error("the health page has version {0}, and this release reads version 1")]
    Version(u64),
}

/// Counters that change whenever the rank issues or finishes an operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Operations issued.
    pub issued: u64,
    /// Parts of operations finished, on the communicators that the page still holds.
    pub finishes: u64,
}

/// Reads one page, as often as needed.
pub struct PageReader {
    file: File,
    pid: u32,
    /// The latest that could be read.
    progress: Mutex<Progress>,
}

impl PageReader {
    /// Opens the page at `path`, which must be a regular file and no link to one.
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        // Opening a pipe would wake the process at its other end.
        if !path.symlink_metadata()?.is_file() {
            return Err(ReadError::NotAPage);
        }
        let file = open_regular(path)?;
        // The magic is written last, so the rest is complete only in a later copy.
        if read_header(&file).is_err_and(|error| matches!(error, ReadError::NotAPage)) {
            return Err(ReadError::NotAPage);
        }
        let pid = read_header(&file)?.pid as u32;
        Ok(Self { file, pid, progress: Mutex::default() })
    }

    /// The writer's process id, in its own namespace.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The writer's last communication error.
    pub fn trouble(&self) -> Option<Trouble> {
        let code = read_header(&self.file).ok()?.trouble as usize;
        TROUBLES.get(code.checked_sub(1)?).copied()
    }

    /// What writes the page.
    pub fn source(&self) -> Source {
        read_header(&self.file).map_or(Source::Other, |it| Source::from_code(it.source as u8))
    }

    /// A cheap sign of life. It does not change while the page cannot be read.
    pub fn progress(&self) -> Progress {
        let mut latest = self.progress.lock().unwrap_or_else(PoisonError::into_inner);
        if let Ok(progress) = self.read_progress() {
            *latest = progress;
        }
        *latest
    }

    /// The state of each communicator, with the history of those whose id `wants_history`, and if
    /// `with_times`, how long the latest collectives took.
    ///
    /// A truncated page gives none, as the rank may be waiting in one that was cut off.
    pub fn comms(&self, wants_history: impl Fn(&str) -> bool, with_times: bool) -> Vec<CommState> {
        let read = || {
            let slots = self.slots().collect::<io::Result<Vec<_>>>()?;
            position::of_all(&slots, self.source(), wants_history, with_times)
        };
        read().unwrap_or_default()
    }

    pub(crate) fn readable_slots(&self) -> impl Iterator<Item = SlotView<'_>> {
        self.slots().map_while(Result::ok)
    }

    fn slots(&self) -> impl Iterator<Item = io::Result<SlotView<'_>>> {
        let count = read_header(&self.file).map_or(0, |header| slot_count(&header));
        (0..count).filter_map(|index| SlotView::open(&self.file, index).transpose())
    }

    fn read_progress(&self) -> Result<Progress, ReadError> {
        let header = read_header(&self.file)?;
        let mut finishes = 0u64;
        for index in 0..slot_count(&header) {
            let offset = file_len(index) + offset_of!(CommSlot, head.finishes);
            finishes = finishes.wrapping_add(copy::once(&self.file, offset)?);
        }
        Ok(Progress { issued: header.issued, finishes })
    }
}

/// Whatever is at `path` by now, this neither follows it nor waits for it.
fn open_regular(path: &Path) -> Result<File, ReadError> {
    let flags =
        OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty()).map_err(io::Error::from)?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(ReadError::NotAPage) }
}

fn read_header(file: &File) -> Result<Header<u64>, ReadError> {
    let header = match copy::once::<Header<u64>>(file, 0) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            return Err(ReadError::NotAPage);
        }
        header => header?,
    };
    match header.version {
        _ if header.magic != layout::MAGIC => Err(ReadError::NotAPage),
        layout::VERSION => Ok(header),
        other => Err(ReadError::Version(other)),
    }
}

fn slot_count(header: &Header<u64>) -> usize {
    header.slots.min(MAX_SLOTS as u64) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_or_a_pipe_that_takes_a_pages_place_is_not_opened() {
        let dir = tempfile::tempdir().unwrap();
        let [file, link, pipe] = ["file", "link", "pipe"].map(|name| dir.path().join(name));
        std::fs::write(&file, "").unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, Mode::RWXU).unwrap();
        assert_eq!([file, link, pipe].map(|it| open_regular(&it).is_ok()), [true, false, false]);
    }
}
