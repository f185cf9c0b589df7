//! The launcher's part in a rescue: it asks protected ranks to save their state, delays their stop
//! while they do, and removes the copies that no attempt will use.
//!
//! `shim/_rankwarden/rescue/folder.py` describes the files. A job that does not call
//! `rankwarden.protect` has no such folder, and nothing here delays it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rankwarden_protocol::{Rescue, RescueOrder, truncate};
use tokio::time::Instant;

use super::procfs;
use crate::link::Secrets;
use crate::{files_in, rank_files};

/// A rank rewrites its state file while its copy progresses, up to its own deadline.
const SILENT_FOR: Duration = Duration::from_secs(2);
/// No rank's deadline is longer.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// How many later attempts may restore a copy.
const USES: u32 = 2;
const MAX_FILE_BYTES: u64 = 16 << 10;
const MAX_REASON: usize = 600;

pub struct RescueFolder {
    root: PathBuf,
    /// The latest attempt whose ranks were asked to save.
    asked: u32,
    saving: Option<Saving>,
}

struct Saving {
    began: Instant,
    /// By process id: its state file, and since when that has been the same.
    states: BTreeMap<u32, (Vec<u8>, Instant)>,
}

impl RescueFolder {
    pub fn new(root: PathBuf) -> Self {
        Self { root, asked: 0, saving: None }
    }

    fn of_attempt(&self, attempt: u32) -> PathBuf {
        self.root.join(format!("attempt-{attempt}"))
    }

    /// Call with each order to stop `attempt`, this launcher's latest. Returns whether the stop must
    /// wait for a rank that is saving.
    pub fn before_stop(&mut self, order: Option<&RescueOrder>, attempt: u32) -> bool {
        let Some(order) = order else {
            self.remove_all();
            return false;
        };
        if order.refusal.is_some() {
            self.remove_before(order.attempt);
        }
        if order.attempt == attempt {
            self.ask(order);
        }
        self.poll(attempt)
    }

    /// This node keeps no copy. But if its ranks ended between two steps, the others would repeat
    /// one. Returns whether they must be waited for.
    pub fn before_leaving(&mut self, attempt: u32) -> bool {
        if fs::write(self.of_attempt(attempt).join("leaving"), "").is_err() {
            return false;
        }
        self.ask(&RescueOrder { attempt, is_planned: true, ..RescueOrder::default() });
        self.poll(attempt)
    }

    fn ask(&mut self, order: &RescueOrder) {
        if std::mem::replace(&mut self.asked, order.attempt) < order.attempt {
            let saving = Saving { began: Instant::now(), states: BTreeMap::new() };
            let written = write_request(&self.of_attempt(order.attempt), order);
            self.saving = written.is_ok().then_some(saving);
        }
    }

    /// Looks at the ranks of `attempt`, and returns whether one is still saving.
    pub fn poll(&mut self, attempt: u32) -> bool {
        let folder = self.of_attempt(attempt);
        self.saving.take_if(|saving| !saving.is_any_saving(&folder));
        self.is_saving()
    }

    pub fn is_saving(&self) -> bool {
        self.saving.is_some()
    }

    pub fn before_start(&mut self, attempt: u32) {
        self.saving = None;
        self.remove_before(attempt.saturating_sub(USES));
    }

    fn remove_before(&self, attempt: u32) {
        let number =
            |path: &Path| path.file_name()?.to_str()?.strip_prefix("attempt-")?.parse().ok();
        for folder in files_in(&self.root).filter(|it| number(it).is_some_and(|n: u32| n < attempt))
        {
            let _ = fs::remove_dir_all(folder);
        }
    }

    /// Ranks that find no folder save nothing.
    pub fn remove_all(&mut self) {
        self.saving = None;
        let _ = fs::remove_dir_all(&self.root);
    }

    /// Where the attempt has resumed, once its ranks have said so.
    pub fn outcome(&self, attempt: u32) -> Option<Rescue> {
        let json =
            rank_files::read(&self.of_attempt(attempt).join("outcome.json"), MAX_FILE_BYTES)?;
        let outcome: Rescue = serde_json::from_slice(&json).ok()?;
        let reason = outcome.reason.map(|it| truncate(&Secrets::own().redact(&it), MAX_REASON));
        Some(Rescue { attempt, reason, ..outcome })
    }
}

/// Fails if no rank has made the folder.
fn write_request(folder: &Path, order: &RescueOrder) -> std::io::Result<()> {
    let new = folder.join("request.new");
    fs::write(&new, serde_json::to_vec(order)?)?;
    fs::rename(new, folder.join("request.json"))
}

impl Saving {
    fn is_any_saving(&mut self, folder: &Path) -> bool {
        let (now, mut is_any) = (Instant::now(), false);
        for file in files_in(folder).filter(|it| it.extension() == Some("state".as_ref())) {
            let pid = file.file_stem().and_then(|it| it.to_str()?.parse().ok());
            let Some((pid, state)) = pid.zip(rank_files::read(&file, MAX_FILE_BYTES)) else {
                continue;
            };
            let (known, since) = self.states.entry(pid).or_insert((Vec::new(), now));
            if *known != state {
                (*known, *since) = (state, now);
            }
            let runs = procfs::state(pid).is_some_and(|it| !"TtZX".contains(it));
            is_any |= runs && known != b"done" && now - *since < SILENT_FOR;
        }
        is_any && now - self.began < LONGEST_WAIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder_with(attempts: &[u32]) -> (tempfile::TempDir, RescueFolder) {
        let shared = tempfile::tempdir().unwrap();
        let rescue = RescueFolder::new(shared.path().join("rescue"));
        attempts.iter().for_each(|it| fs::create_dir_all(rescue.of_attempt(*it)).unwrap());
        (shared, rescue)
    }

    fn left(rescue: &RescueFolder) -> Vec<u32> {
        (1..9).filter(|it| rescue.of_attempt(*it).exists()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_stop_waits_only_while_a_live_rank_shows_progress() {
        let order = RescueOrder { attempt: 1, ..RescueOrder::default() };
        let (_shared, mut unprotected) = folder_with(&[]);
        assert!(!unprotected.before_stop(Some(&order), 1));

        for (states, waits) in [
            (["armed", "saving 1", "saving 2", "done"], [true, true, true, false]),
            (["armed", "saving 1", "saving 1", "saving 2"], [true, true, false, false]),
        ] {
            let (_shared, mut rescue) = folder_with(&[1]);
            let folder = rescue.of_attempt(1);
            fs::write(folder.join(format!("{}.state", i32::MAX)), "armed").unwrap();
            for (state, want) in states.into_iter().zip(waits) {
                fs::write(folder.join(format!("{}.state", std::process::id())), state).unwrap();
                assert_eq!(rescue.before_stop(Some(&order), 1), want, "{states:?} {state}");
                tokio::time::advance(SILENT_FOR).await;
            }
            assert!(folder.join("request.json").exists());
        }
    }

    #[test]
    fn copies_go_after_two_uses_after_a_refusal_and_when_no_attempt_follows() {
        let (_shared, mut rescue) = folder_with(&[1, 2, 3]);
        rescue.before_start(4);
        assert_eq!(left(&rescue), [2, 3]);
        let refusal = RescueOrder { attempt: 3, refusal: Some("NaN".into()), ..Default::default() };
        rescue.before_stop(Some(&refusal), 3);
        assert_eq!(left(&rescue), [3]);
        rescue.before_stop(None, 3);
        assert!(!rescue.root.exists());
    }
}
