//! Registers a rank that nothing else has registered, as in a program without Python.
//!
//! The sidecar's `registry` reads the record. It stays locked while the process lives.

use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use rankwarden_page::{CommInfo, now};
use rankwarden_protocol::env;

/// The variables in which MPI launchers give a process its rank and the job's size.
const MPI: [(&str, &str); 2] =
    [("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")];

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

struct Record {
    file: File,
    pid: u32,
    /// The id of its first communicator, and its rank in that.
    first: (u64, u32),
}

static RECORD: OnceLock<Record> = OnceLock::new();

/// Returns the rank's folder. `first` is the first communicator of the process.
pub fn register(first: &CommInfo) -> Option<PathBuf> {
    let shared = std::env::var_os(env::SHARED).filter(|folder| !folder.is_empty())?;
    // The first communicator may be a part of the job.
    let of_mpi = place_in_mpi().filter(|(_, size)| *size > first.size);
    let (rank, world_size) = of_mpi.unwrap_or((first.rank, first.size));
    if world_size < 2 || std::env::var_os(env::PLANNED_WORLD_SIZE).is_some() {
        return None;
    }
    let (pid, parent) = (std::process::id(), std::os::unix::process::parent_id());
    let dir = Path::new(&shared).join(format!("ranks/{:020}-{pid}", now()));
    fs::create_dir_all(&dir).ok()?;
    let file =
        File::options().append(true).create(true).open(dir.with_added_extension("jsonl")).ok()?;
    // SAFETY: the descriptor is open, and the library is never unloaded.
    let is_set_up = unsafe {
        libc::lockf(file.as_raw_fd(), libc::F_TLOCK, 0) == 0
            && on_exit(note_exit, std::ptr::null_mut()) == 0
    };
    if !is_set_up {
        return None;
    }
    RECORD.set(Record { file, pid, first: (first.id, first.rank) }).ok()?;
    note(
        "started",
        &format!(r#","rank":{rank},"world_size":{world_size},"pid":{pid},"parent":{parent}"#),
    );
    Some(dir)
}

/// A process that has several ranks of one communicator, one on each GPU, is no single rank.
pub fn note_communicator(comm: &CommInfo) {
    if RECORD.get().is_some_and(|record| record.first.0 == comm.id && record.first.1 != comm.rank) {
        note("left", "");
    }
}

extern "C" fn note_exit(status: c_int, _: *mut c_void) {
    note("exited", &format!(r#","exit":{{"code":{}}}"#, status & 255));
}

/// `fields` are JSON members, each after a comma. A forked child writes nothing.
fn note(event: &str, fields: &str) {
    if let Some(record) = RECORD.get().filter(|record| record.pid == std::process::id()) {
        let at = Duration::from_nanos(now()).as_secs_f64();
        let line = format!("{{\"event\":\"{event}\",\"at\":{at}{fields}}}\n");
        let _ = (&record.file).write_all(line.as_bytes());
    }
}

fn place_in_mpi() -> Option<(u32, u32)> {
    let number = |name| std::env::var(name).ok()?.parse().ok();
    MPI.into_iter().find_map(|(rank, size)| number(rank).zip(number(size)))
}
