//! Saves one slot's evidence of an incident:
//!
//! ```text
//! attempt-N/incident.json     {"version": 1, "incident": ..., "ranks": [evidence, ...]}
//! attempt-N/ras.json          NCCL's own report on a stall, where it gave one
//! attempt-N/rank-R/           output.log, the rank's pages and flight recorder dumps, and the
//!                             pages' traces.json: {"version": 1, "traces": [trace, ...]}
//! ```
//!
//! A dump goes into `dump-N`, and a further incident of the same attempt into `incident-N`. Text is
//! redacted. The rank owns its folder, so no link in it is followed to what only the agent may read.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use rankwarden_page::PageReader;
use rankwarden_protocol::{BundleId, BundleKind, Incident, Rank, RankEvidence};
use rustix::fs::CWD;
use serde::Serialize;

use super::python;
use crate::link::Secrets;
use crate::rank_files::open;
use crate::{detached, files_in, make_private_dir};

const VERSION: u32 = 1;
/// Recovery waits no longer than this for a slow disk.
const DEADLINE: Duration = Duration::from_secs(2);
/// A job that restarts for ever must not fill its disk.
const KEEP: u32 = 32;
/// Of these files, and of this much of each, the text is kept.
const TEXT: [&str; 4] = [python::EXTENSION, "json", "log", "txt"];
const MAX_TEXT_BYTES: u64 = 1 << 20;

pub struct Bundle {
    pub id: BundleId,
    pub incident: Incident,
    /// Whether the attempt's folder holds another incident, which had left the ranks running.
    pub follows_another: bool,
    pub evidence: Vec<RankEvidence>,
    /// NCCL's RAS report.
    pub ras: Option<String>,
    pub ranks: Vec<RankFiles>,
    pub secrets: Secrets,
}

pub struct RankFiles {
    pub rank: Rank,
    pub dir: PathBuf,
    pub output: String,
}

/// The ranks' histories make it large, and a restart waits for it.
#[derive(Serialize)]
struct Index<'a> {
    version: u32,
    incident: &'a Incident,
    ranks: &'a [RankEvidence],
}

impl Bundle {
    /// Writes the bundle below `root`, and returns its folder.
    pub async fn save(self, root: &Path) -> io::Result<PathBuf> {
        let root = root.to_owned();
        let result = detached(move || self.write(&root));
        tokio::time::timeout(DEADLINE, result).await?.map_err(io::Error::other)?
    }

    fn write(&self, root: &Path) -> io::Result<PathBuf> {
        let (stem, number) = match self.id.kind {
            BundleKind::Incident if self.follows_another => ("incident", self.id.number),
            BundleKind::Incident => ("attempt", self.incident.attempt),
            BundleKind::Dump => ("dump", self.id.number),
        };
        let dir_of = |stem: &str, number: u32| root.join(format!("{stem}-{number}"));
        let remove_old = |stem: &str, number: u32| {
            if let Some(old) = number.checked_sub(KEEP) {
                let _ = fs::remove_dir_all(dir_of(stem, old));
            }
        };
        match self.id.kind {
            BundleKind::Incident => {
                remove_old("attempt", self.incident.attempt);
                remove_old("incident", self.id.number);
            }
            BundleKind::Dump => remove_old("dump", self.id.number),
        }
        let dir = dir_of(stem, number);
        make_private_dir(&dir)?;
        let index = Index { version: VERSION, incident: &self.incident, ranks: &self.evidence };
        write(&dir.join("incident.json"), serde_json::to_string(&index)? + "\n")?;
        if let Some(report) = &self.ras {
            write(&dir.join("ras.json"), report)?;
        }
        for RankFiles { rank, dir: source, output } in &self.ranks {
            let target = dir.join(format!("rank-{rank}"));
            make_private_dir(&target)?;
            copy_files(source, &target, &self.secrets)?;
            write(&target.join("output.log"), self.secrets.redact(output))?;
            let pages = files_in(&target).filter_map(|file| PageReader::open(&file).ok());
            let traces: Vec<_> = pages.flat_map(|page| page.traces()).collect();
            let traces = serde_json::json!({"version": VERSION, "traces": traces});
            write(&target.join("traces.json"), format!("{traces}\n"))?;
        }
        Ok(dir)
    }
}

/// The folder below `root` in which the incident's evidence was saved.
pub fn find_evidence(root: &Path, incident: &Incident) -> Option<PathBuf> {
    let names = [BundleId::of(incident).to_string(), format!("attempt-{}", incident.attempt)];
    names.map(|name| root.join(name)).into_iter().find(|folder| folder.exists())
}

fn copy_files(source: &Path, target: &Path, secrets: &Secrets) -> io::Result<()> {
    let attempt = source.parent().and_then(|attempt| open(CWD, attempt.as_os_str()));
    let Some(dir) = attempt.and_then(|attempt| open(attempt, source.file_name()?)) else {
        return Ok(());
    };
    // Opening a pipe would be felt at its other end.
    for path in files_in(source).filter(|path| path.is_file()) {
        let (name, extension) = (path.file_name().unwrap_or_default(), path.extension());
        // The rank may still be replacing its files; one that is gone or half made is no loss.
        let file = open(&dir, name).map(File::from).filter(|_| extension != Some("new".as_ref()));
        let Some(mut file) = file.filter(|file| file.metadata().is_ok_and(|it| it.is_file()))
        else {
            continue;
        };
        if extension.is_some_and(|extension| TEXT.iter().any(|text| extension == *text))
            || name == "phase"
        {
            let mut text = Vec::new();
            file.take(MAX_TEXT_BYTES).read_to_end(&mut text)?;
            write(&target.join(name), secrets.redact_json(&String::from_utf8_lossy(&text)))?;
        } else {
            io::copy(&mut file, &mut create(&target.join(name))?)?;
        }
    }
    Ok(())
}

/// It stays private when it is copied out of its folder.
fn create(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn write(path: &Path, text: impl AsRef<[u8]>) -> io::Result<()> {
    create(path)?.write_all(text.as_ref())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_link_is_followed_out_of_a_ranks_folder() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        for dir in ["attempt/rank-0", "private/rank-0", "target"] {
            fs::create_dir_all(at(dir)).unwrap();
        }
        for file in ["attempt/rank-0/1.flight", "private/rank-0/token"] {
            fs::write(at(file), "x").unwrap();
        }
        symlink(at("private/rank-0/token"), at("attempt/rank-0/error.json")).unwrap();
        symlink(at("private/rank-0"), at("attempt/rank-1")).unwrap();
        symlink(at("private"), at("linked")).unwrap();
        for source in ["attempt/rank-0", "attempt/rank-1", "linked/rank-0"] {
            copy_files(&at(source), &at("target"), &Secrets::default()).unwrap();
        }
        assert_eq!(files_in(&at("target")).collect::<Vec<_>>(), [at("target/1.flight")]);
    }
}
