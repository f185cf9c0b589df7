//! The one interface to everything that records a rank's collectives.

pub mod flight_recorder;
mod page;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::{Path, PathBuf};

use rankwarden_page::Trouble;
use rankwarden_protocol::{CommState, Source};

/// The sources that are a file in the rank's folder. Flight recorders come with the shim's state.
const FILE_KINDS: &[FileKind] = &[page::KIND];

struct FileKind {
    /// Of its files. No other file in the rank's folder may have it.
    extension: &'static str,
    open: fn(&Path) -> Opened,
}

/// `None` while the file is still being made. After an error, the file is not tried again.
type Opened = Result<Option<Box<dyn CollectiveSource>>, Box<dyn Error>>;

pub trait CollectiveSource {
    /// Which it is, and so what it can see.
    fn source(&self) -> Source;

    /// Operations issued, and a number that moves when any finishes.
    fn counters(&self) -> (u64, u64);

    /// Its communicators, with the history of those whose id `wants_history`.
    fn read(&self, wants_history: &dyn Fn(&str) -> bool, with_times: bool) -> Vec<CommState>;

    /// The process that writes it, where the shim does not tell that.
    fn pid(&self) -> Option<u32> {
        None
    }

    /// The error that has ended its communicators.
    fn trouble(&self) -> Option<Trouble> {
        None
    }
}

/// Those of one rank. `None` for a file that cannot be read.
#[derive(Default)]
pub struct FileSources(BTreeMap<PathBuf, Option<Box<dyn CollectiveSource>>>);

impl FileSources {
    /// Opens this file of the rank's folder, if it is a source that is not open yet.
    pub fn add(&mut self, path: PathBuf) {
        let kind = FILE_KINDS.iter().find(|kind| path.extension() == Some(kind.extension.as_ref()));
        let Some(kind) = kind.filter(|_| !self.0.contains_key(&path)) else { return };
        match (kind.open)(&path) {
            Ok(None) => {}
            Ok(source) => _ = self.0.insert(path, source),
            Err(error) => {
                tracing::warn!(
                    "cannot read {}, so this rank is not watched: {error}",
                    path.display()
                );
                self.0.insert(path, None);
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &dyn CollectiveSource> {
        self.0.values().flatten().map(|source| &**source as &dyn CollectiveSource)
    }
}
