//! What runs beside the ranks: the launcher, which owns them, and the agent, which reports on them.
//!
//! ```text
//! agent ──link──▶ launcher ──▶ reaper ──▶ rank ──▶ its own children
//!   └──────── reads ──▶ shared folder ◀── writes ──┘
//! ```
//!
//! In a pod the two are separate containers; on one machine they are two tasks of one process.
//! Either way they share only a folder, which holds their socket and a folder for each rank.
//!
//! A pod of another owner has no launcher: see [`attach`]. In all cases the agent learns from one
//! registry which processes are the ranks.

pub mod agent;
pub mod attach;
pub mod check;
pub mod launcher;
mod link;
mod rank_files;
mod registry;

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rankwarden_protocol::Rank;
use tokio::sync::oneshot;
use tokio::time::Instant;

pub use rankwarden_private::make_private_dir;

/// In a rank's folder and followed by the rank: its flight record, and the pipe that asks for one.
const DUMP_PREFIX: &str = "comm_lib_trace_rank_";
const DUMP_PIPE: &str = "dump_";
/// A registered rank's record has the name of its folder, and this extension.
const RECORD_EXTENSION: &str = "jsonl";

/// The folder that a launcher shares with its agent. It should be in memory.
#[derive(Clone, Debug)]
pub struct SharedDir(pub PathBuf);

impl SharedDir {
    fn socket(&self) -> PathBuf {
        self.0.join("launcher.sock")
    }

    /// In an attempt's folder, where its ranks ask to register.
    fn registrar_socket(&self) -> PathBuf {
        self.0.join("register.sock")
    }

    fn registrations(&self) -> PathBuf {
        self.0.join("ranks")
    }

    fn journals(&self) -> PathBuf {
        self.0.join("imports")
    }

    fn rescue(&self) -> PathBuf {
        self.0.join("rescue")
    }

    /// Files of one attempt must not be taken for the next one's, so each has its own folder.
    fn attempt(&self, attempt: u32) -> Self {
        Self(self.0.join(format!("attempt-{attempt}")))
    }

    /// In an attempt's folder, that of a planned rank.
    fn rank(&self, rank: Rank) -> PathBuf {
        self.0.join(format!("rank-{rank}"))
    }
}

/// Runs on a thread that nothing waits for at exit, and whose panic costs only its result.
fn detached<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> oneshot::Receiver<T> {
    let (done, result) = oneshot::channel();
    let _ = std::thread::Builder::new().spawn(move || done.send(job()).is_ok());
    result
}

/// Locks, even after a panic elsewhere.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sleeps until `time`, or for ever if there is none.
async fn sleep_until(time: Option<Instant>) {
    match time {
        Some(time) => tokio::time::sleep_until(time).await,
        None => std::future::pending().await,
    }
}

/// The files in `dir`, if it can be read.
fn files_in(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The node's monotonic clock, which all its containers share and which outlasts their restarts.
fn node_clock() -> std::time::Duration {
    std::time::Duration::from_nanos(rankwarden_page::now())
}

/// A number for this boot of the node, with which that clock began.
fn boot_id() -> u64 {
    static ID: std::sync::LazyLock<u64> = std::sync::LazyLock::new(|| {
        let uuid = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        u64::from_str_radix(uuid.split('-').next().unwrap_or_default(), 16).unwrap_or_default()
    });
    *ID
}
