//! Answers the agent in a launcher's place. The trainer owns the seats, so no link in them is followed.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{CWD, FlockOperation, fcntl_lock};
use tokio::time::{Instant, sleep, timeout};

use super::hall::{Hall, Seat};
use super::seat::HELD;
use crate::launcher::inner::Entry;
use crate::link::{Caller, RankStatus, Request, Seated, Secrets, Status};
use crate::{SharedDir, files_in, rank_files};

const ENTRY: &str = "seat.json";
/// Followed by the attempt, an empty file in each of its seats. The next agent reads it.
const MARK: &str = "attempt-";
const MAX_ENTRY_BYTES: u64 = 1 << 20;
const INSPECTOR_TIMEOUT: Duration = Duration::from_secs(4);

pub struct StandIn {
    seats: PathBuf,
    hall: Hall,
    known: BTreeSet<PathBuf>,
    /// The seats that have their mark.
    marked: BTreeSet<PathBuf>,
    /// As the inspector last told them. They outlive it, for the last error of a rank.
    secrets: Secrets,
}

impl StandIn {
    pub fn new(shared: &SharedDir) -> Self {
        let (hall, known, marked, secrets) = Default::default();
        Self { seats: shared.seats(), hall, known, marked, secrets }
    }

    pub async fn answer(&mut self, request: Request, inspector: &mut Caller) -> Status {
        sleep(request.patience).await;
        self.read();
        let attempt = self.hall.attempt;
        self.hall.obey(&request.order);
        self.tidy();
        let mut status = self.hall.status(Instant::now());
        if self.hall.seats().next().is_none() {
            return status;
        }
        let has_failed = self.hall.members.values().any(|seat| seat.entry.has_failed());
        let mut request = Request { seated: self.seated(), ..request };
        request.all_output |= has_failed;
        // What the agent wants of the last attempt's ranks is not asked of these.
        let runs = |rank| self.hall.members.get(&rank).is_some_and(|seat| seat.left_at.is_none());
        request.measure.retain(|rank| attempt == self.hall.attempt && runs(*rank));
        request.stacks.retain(|(rank, _)| attempt == self.hall.attempt && runs(*rank));
        request.writers.clear();
        let seen = timeout(INSPECTOR_TIMEOUT, inspector.ask(&request)).await.ok().flatten();
        let seen = seen.unwrap_or_default();
        status.ras = seen.ras;
        for (own, RankStatus { work, stack, workers, clues, secrets, .. }) in
            status.ranks.iter_mut().zip(seen.ranks)
        {
            (own.work, own.stack, own.clues, self.secrets) = (work, stack, clues, secrets);
            own.workers = workers;
        }
        status.ranks.iter_mut().for_each(|rank| rank.secrets.clone_from(&self.secrets));
        status
    }

    fn seated(&self) -> Seated {
        let members = self.hall.members.values();
        let rank = |Seat { entry, left_at, .. }: &Seat| {
            (entry.rank, left_at.is_none().then_some(entry.pid), entry.parent)
        };
        Seated {
            attempt: self.hall.attempt,
            master_port: members.clone().next().map_or(0, |seat| seat.entry.master_port),
            ranks: members.map(rank).collect(),
        }
    }

    fn read(&mut self) {
        let is_dir = |path: &PathBuf| path.symlink_metadata().is_ok_and(|it| it.is_dir());
        if !is_dir(&self.seats) {
            return;
        }
        let new: BTreeSet<_> =
            files_in(&self.seats).filter(|dir| !self.known.contains(dir)).collect();
        for dir in new.into_iter().filter(is_dir) {
            let Some(entry) = entry(&dir).filter(|it| it.rank < it.world_size) else { continue };
            let attempt = files_in(&dir)
                .find_map(|file| file.file_name()?.to_str()?.strip_prefix(MARK)?.parse().ok());
            self.known.insert(dir.clone());
            self.hall.admit(Seat { dir, entry, left_at: None }, attempt);
        }
        for seat in self.hall.seats().filter(|seat| seat.left_at.is_none()) {
            // In this order, since the last entry is written before the lock is let go.
            seat.left_at = (!is_held(&seat.dir)).then(Instant::now);
            entry(&seat.dir)
                .into_iter()
                .for_each(|entry| seat.entry = Entry { rank: seat.entry.rank, ..entry });
        }
    }

    /// Marks the attempt's seats, and clears away those that are of no more use.
    fn tidy(&mut self) {
        for Seat { dir, .. } in self.hall.members.values() {
            if self.marked.insert(dir.clone()) {
                let _ = File::create_new(dir.join(format!("{MARK}{}", self.hall.attempt)));
            }
        }
        let kept: BTreeSet<_> = self.hall.seats().map(|seat| seat.dir.clone()).collect();
        // A rank that still runs may be writing its hints there.
        let is_spent = |dir: &PathBuf| !kept.contains(dir) && !is_held(dir);
        self.known.retain(|dir| !is_spent(dir) || fs::remove_dir_all(dir).is_err());
        self.marked.retain(|dir| self.known.contains(dir));
    }
}

fn entry(dir: &Path) -> Option<Entry> {
    serde_json::from_slice(&rank_files::read(&dir.join(ENTRY), MAX_ENTRY_BYTES)?).ok()
}

fn is_held(dir: &Path) -> bool {
    rank_files::open(CWD, dir.join(HELD).as_os_str())
        .is_some_and(|file| fcntl_lock(file, FlockOperation::NonBlockingLockShared).is_err())
}
