//! The watchdog: polls every communicator's engine and deadline, and the pipe that asks for dumps.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::fs::{CWD, Mode, OFlags, mkfifoat, open};

use super::{Runtime, Tracker};
use crate::sync::{Latch, lock, spawn};
use crate::{Error, log};

const INTERVAL: Duration = Duration::from_millis(50);
/// A longer gap between two rounds means that this process was stopped, as when the whole job is
/// suspended. That time does not count towards timeouts.
const LONGEST_STEP: Duration = Duration::from_secs(1);

pub fn run(runtime: &Weak<Runtime>, stopped: &Latch, mut pipe: Option<File>) {
    let mut last_round = Instant::now();
    while !stopped.wait(INTERVAL) {
        let Some(runtime) = runtime.upgrade() else { return };
        let step = std::mem::replace(&mut last_round, Instant::now()).elapsed().min(LONGEST_STEP);
        let _watched = runtime.monitor.watch("polling its communicators");
        for tracker in runtime.trackers() {
            tracker.refresh();
            if let Some(error) = overdue(&tracker, step) {
                tracker.fail(error);
            }
        }
        if pipe.as_mut().is_some_and(|pipe| pipe.read(&mut [0; 256]).is_ok_and(|read| read > 0)) {
            dump_on_request(runtime.clone());
        }
    }
}

fn overdue(tracker: &Tracker, step: Duration) -> Option<Error> {
    let after = tracker.runtime.config.timeout.filter(|_| !tracker.is_failing())?;
    let queue = &mut lock(&tracker.state).queue;
    queue.age(step).filter(|age| *age >= after)?;
    let operation = queue.pending.front()?.describe(&tracker.group);
    Some(Error::Timeout { operation, after, desync: None })
}

fn dump_on_request(runtime: Arc<Runtime>) {
    let _ = spawn("pipe", move || {
        let dumped = runtime.dump_and_describe("it was asked for through the pipe");
        log::info(&format!("rank {}: a dump was asked for{dumped}", runtime.config.rank));
    });
}

/// Makes the FIFO `PREFIXRANK.pipe`, or opens the one that is there.
pub fn open_pipe(prefix: &Path, rank: u32) -> Result<File, Error> {
    let mut path = prefix.as_os_str().to_owned();
    path.push(format!("{rank}.pipe"));
    let path = PathBuf::from(path);
    let make = || {
        match mkfifoat(CWD, &path, Mode::from_raw_mode(0o666)) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let pipe = File::from(open(&path, flags, Mode::empty())?);
        let is_fifo = pipe.metadata()?.file_type().is_fifo();
        if is_fifo { Ok(pipe) } else { Err(io::Error::other("another file is in its place")) }
    };
    make().map_err(|error| Error::Invalid(format!("cannot make the pipe {path:?}: {error}")))
}
