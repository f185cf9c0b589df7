//! Reads whatever files a job left behind, and diagnoses it.
//!
//! `walk` lists the files, `read` unpacks each and tells by its content (`kind`) which reader it
//! is for, and `conclude` joins what they found and asks the rules. Only the result is redacted,
//! which costs nothing for each line of a log.

mod compression;
mod conclude;
mod kind;
mod read;
mod stale;
mod streams;
mod unused;
mod walk;

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use rankwarden_evidence::Secrets;
use rankwarden_evidence::logs::{Rules, RulesError};
use rankwarden_protocol::{Case, Verdict, Wait};
use rayon::prelude::*;

use crate::read::{FileContent, Reader};
use crate::streams::Metered;
use crate::walk::{InputFile, Walk};

/// Called with the number of bytes read so far, and the total.
pub type Progress = Box<dyn Fn(u64, u64) + Send + Sync>;

/// How to read.
#[derive(Default)]
pub struct Options {
    /// A site's own log rules.
    pub rules: Option<PathBuf>,
    /// Called from any thread as the reading goes on.
    pub progress: Option<Progress>,
}

/// The answer, and what it rests on. [`analyze`] leaves no secret in any of it.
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

impl Analysis {
    /// Takes out the secrets of this process's environment, and all that look like one.
    pub fn redacted(mut self) -> Self {
        let (Self { verdict, waits, case, warnings }, secrets) = (&mut self, Secrets::own());
        secrets.redact_all(verdict);
        secrets.redact_all(waits);
        secrets.redact_all(case);
        secrets.redact_all(warnings);
        self
    }
}

/// Why there is no answer. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A path that was given cannot be opened.
    #[error("cannot read {}: {cause}", path.display())]
    Path {
        /// The path.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// The rules file cannot be used.
    #[error(transparent)]
    Rules(#[from] RulesError),
    /// No file held evidence.
    #[error("nothing to read: found no flight recorder dump, log or incident{}", list(warnings))]
    Nothing {
        /// What was found instead.
        warnings: Vec<String>,
    },
}

/// The first few warnings, on one line.
fn list(warnings: &[String]) -> String {
    const MAX_LISTED: usize = 5;
    let listed = warnings.iter().take(MAX_LISTED);
    let listed: String = listed.map(|warning| format!("; {}", warning.escape_debug())).collect();
    if warnings.len() > MAX_LISTED { listed + "; and more" } else { listed }
}

/// Diagnoses the job that left these files, folders and archives. `-` is standard input.
pub fn analyze(paths: &[PathBuf], options: &Options) -> Result<Analysis, Error> {
    let rules = Rules::load(options.rules.as_deref())?;
    let Walk { sources, unread, .. } = Walk::of(paths)?;
    let total = sources.iter().map(|source| source.bytes).sum::<u64>();
    let done = AtomicU64::new(0);
    let advance = |count| {
        let done = done.fetch_add(count, Ordering::Relaxed) + count;
        options.progress.iter().for_each(|progress| progress(done, total.max(done)));
    };
    let found = sources.par_iter().map_init(|| Reader::new(&rules), |r, s| read(r, s, &advance));
    let times = sources.iter().filter_map(|it| Some((&*it.name, it.modified?))).collect();
    conclude::conclude(found.flatten_iter().collect(), unread, &times)
}

/// Diagnoses the job that left this one file or archive, by the built-in rules.
pub fn analyze_stream(name: &str, input: impl Read) -> Result<Analysis, Error> {
    let found = Reader::new(Rules::builtin()).read(name, input);
    conclude::conclude(found, Vec::new(), &stale::FileTimes::new())
}

fn read(
    reader: &mut Reader,
    source: &InputFile,
    advance: &impl Fn(u64),
) -> Vec<(String, FileContent)> {
    let input: io::Result<Box<dyn Read>> = match &source.path {
        Some(path) => File::open(path).map(|file| Box::new(file) as _),
        None => Ok(Box::new(io::stdin())),
    };
    let mut left = source.bytes;
    let meter = |count| {
        left = left.saturating_sub(count);
        advance(count);
        Ok(())
    };
    let found = match input {
        Ok(input) => reader.read(&source.name, Metered::new(input, meter)),
        Err(error) => vec![(source.name.clone(), FileContent::Unused(error.into()))],
    };
    advance(left);
    found
}
