//! Saves one slot's evidence of an incident:
//!
//! ```text
//! attempt-N/incident.json     {"version": 1, "incident": ..., "ranks": [evidence, ...]}
//! attempt-N/ras.json          NCCL's own report on a stall, where it gave one
//! attempt-N/rank-R/           output.log, the rank's pages and flight recorder dumps, and the
//!                             pages' traces.json: {"version": 1, "traces": [trace, ...]}
//! ```

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use rankwarden_page::PageReader;
use rankwarden_protocol::{Incident, RankEvidence};

use crate::link::RankStatus;
use crate::{detached, files_in};

const VERSION: u32 = 1;
/// Recovery waits no longer than this for a slow disk.
const DEADLINE: Duration = Duration::from_secs(2);
/// A job that restarts for ever must not fill its disk.
const KEEP_ATTEMPTS: u32 = 32;

pub struct Bundle {
    pub incident: Incident,
    pub evidence: Vec<RankEvidence>,
    /// NCCL's RAS report.
    pub ras: Option<String>,
    /// Each rank's status, with its output, and its folder.
    pub ranks: Vec<(RankStatus, PathBuf)>,
}

impl Bundle {
    /// Writes the bundle below `root`, and returns its folder.
    pub async fn save(self, root: &Path) -> io::Result<PathBuf> {
        let root = root.to_owned();
        let result = detached(move || self.write(&root));
        tokio::time::timeout(DEADLINE, result).await?.map_err(io::Error::other)?
    }

    fn write(&self, root: &Path) -> io::Result<PathBuf> {
        let dir_of = |attempt: u32| root.join(format!("attempt-{attempt}"));
        if let Some(old) = self.incident.attempt.checked_sub(KEEP_ATTEMPTS) {
            let _ = fs::remove_dir_all(dir_of(old));
        }
        let dir = dir_of(self.incident.attempt);
        fs::create_dir_all(&dir)?;
        let index = serde_json::json!({"version": VERSION, "incident": self.incident, "ranks": self.evidence});
        fs::write(dir.join("incident.json"), format!("{index}\n"))?;
        self.ras.iter().try_for_each(|report| fs::write(dir.join("ras.json"), report))?;
        for (status, source) in &self.ranks {
            let target = dir.join(format!("rank-{}", status.rank));
            fs::create_dir_all(&target)?;
            fs::write(target.join("output.log"), status.output.as_deref().unwrap_or_default())?;
            for file in files_in(source).filter(|file| file.is_file()) {
                // The rank may still be replacing its files; one that is gone is no loss.
                match file.file_name().map(|name| fs::copy(&file, target.join(name))) {
                    Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => {
                        return Err(error);
                    }
                    _ => {}
                }
            }
            let pages = files_in(&target).filter_map(|file| PageReader::open(&file).ok());
            let traces: Vec<_> = pages.flat_map(|page| page.traces()).collect();
            let traces = serde_json::json!({"version": VERSION, "traces": traces});
            fs::write(target.join("traces.json"), format!("{traces}\n"))?;
        }
        Ok(dir)
    }
}
