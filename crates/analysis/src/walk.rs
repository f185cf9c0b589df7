//! The files below the paths that were given.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::Error;
use crate::unused::Unused;

/// A file to read.
pub struct InputFile {
    /// `None` for standard input.
    pub path: Option<PathBuf>,
    /// What it is called in warnings and citations.
    pub name: String,
    pub bytes: u64,
    /// Its modification time.
    pub modified: Option<SystemTime>,
}

#[derive(Default)]
pub struct Walk {
    pub sources: Vec<InputFile>,
    /// What could not be listed or opened.
    pub unread: Vec<(String, Unused)>,
    /// Links are followed, but to each file and folder only once.
    seen: HashSet<(u64, u64)>,
}

impl Walk {
    pub fn of(paths: &[PathBuf]) -> Result<Self, Error> {
        let mut walk = Self::default();
        for path in paths {
            if path == Path::new("-") {
                let is_new = walk.sources.iter().all(|source| source.path.is_some());
                let name = "standard input".into();
                let stdin = InputFile { path: None, name, bytes: 0, modified: None };
                walk.sources.extend(is_new.then_some(stdin));
                continue;
            }
            let metadata =
                path.metadata().map_err(|cause| Error::Path { path: path.clone(), cause })?;
            if metadata.is_dir() {
                walk.folder(path, if paths.len() == 1 { path } else { Path::new("") });
            } else if walk.is_new(&metadata) {
                // Even a pipe, such as a shell's `<(kubectl logs ...)`.
                walk.add(path, path.display().to_string(), &metadata);
            }
        }
        Ok(walk)
    }

    /// Names what it finds relative to `base`.
    fn folder(&mut self, root: &Path, base: &Path) {
        let mut pending = vec![root.to_owned()];
        while let Some(path) = pending.pop() {
            let short = path.strip_prefix(base).ok().filter(|_| path != root);
            let name = short.unwrap_or(&path).display().to_string();
            let visited = path.metadata().and_then(|metadata| {
                if metadata.is_dir() && self.is_new(&metadata) {
                    let entries = fs::read_dir(&path)?.map(|entry| Ok(entry?.path()));
                    let mut entries = entries.collect::<std::io::Result<Vec<_>>>()?;
                    entries.sort_by(|a, b| b.cmp(a));
                    pending.extend(entries);
                } else if metadata.is_file() && self.is_new(&metadata) {
                    // Opening anything else could block: PyTorch leaves pipes beside its dumps.
                    self.add(&path, name.clone(), &metadata);
                }
                Ok(())
            });
            self.unread.extend(visited.err().map(|error| (name, error.into())));
        }
    }

    fn is_new(&mut self, metadata: &fs::Metadata) -> bool {
        self.seen.insert((metadata.dev(), metadata.ino()))
    }

    fn add(&mut self, path: &Path, name: String, metadata: &fs::Metadata) {
        let (bytes, modified) = (metadata.len(), metadata.modified().ok());
        self.sources.push(InputFile { path: Some(path.to_owned()), name, bytes, modified });
    }
}
