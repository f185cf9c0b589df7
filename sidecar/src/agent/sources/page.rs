//! A health page, which the NCCL plugin or comm-lib writes.

use std::path::Path;

use rankwarden_page::{PageReader, ReadError, Trouble};
use rankwarden_protocol::{CommState, Source};

use super::{CollectiveSource, FileKind, Opened};

pub const KIND: FileKind = FileKind { extension: rankwarden_page::EXTENSION, open };

fn open(path: &Path) -> Opened {
    match PageReader::open(path) {
        Ok(reader) => Ok(Some(Box::new(reader))),
        Err(ReadError::NotAPage) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

impl CollectiveSource for PageReader {
    fn source(&self) -> Source {
        PageReader::source(self)
    }

    fn counters(&self) -> (u64, u64) {
        let progress = self.progress();
        (progress.issued, progress.finishes)
    }

    fn read(&self, wants_history: &dyn Fn(&str) -> bool, with_times: bool) -> Vec<CommState> {
        self.comms(wants_history, with_times)
    }

    fn pid(&self) -> Option<u32> {
        Some(PageReader::pid(self))
    }

    fn trouble(&self) -> Option<Trouble> {
        PageReader::trouble(self)
    }
}
