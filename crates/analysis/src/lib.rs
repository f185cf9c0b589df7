//! Reads whatever files a job left behind, and diagnoses it.

use std::io;
use std::path::PathBuf;

use rankwarden_protocol::{Case, Verdict, Wait};

/// Told how many bytes of the input have been read, and how many there are.
pub type Progress = Box<dyn Fn(u64, u64) + Send + Sync>;

/// How to read.
#[derive(Default)]
pub struct Options {
    /// A site's own log rules.
    pub rules: Option<PathBuf>,
    /// Called from any thread as the reading goes on.
    pub progress: Option<Progress>,
}

/// The answer, and what it rests on.
#[derive(Clone, Debug)]
pub struct Analysis {
    /// What happened to the job's last attempt.
    pub verdict: Verdict,
    /// Who waits for whom in it.
    pub waits: Vec<Wait>,
    /// All that is known of it.
    pub case: Case,
    /// Files that could not be used, and guesses that had to be made.
    pub warnings: Vec<String>,
}

/// Why there is no answer. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A path that was given cannot be opened.
    #[error("cannot read {}: {cause}", path.display())]
    Path {
        /// The path.
        path: PathBuf,
        /// Why not.
        cause: io::Error,
    },
    /// No file held evidence.
    #[error("nothing to read: found no flight recorder dump, log or incident")]
    Nothing,
}

/// Diagnoses the job that left these files, folders and archives. `-` is standard input.
pub fn analyze(paths: &[PathBuf], _options: &Options) -> Result<Analysis, Error> {
    for path in paths {
        path.metadata().map_err(|cause| Error::Path { path: path.clone(), cause })?;
    }
    Err(Error::Nothing)
}
