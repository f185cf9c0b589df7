//! Passes a rank's output through as it comes, byte for byte, and remembers its end.

use std::collections::VecDeque;
use std::io::{self, IsTerminal, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use tokio::time::{Instant, sleep};

const TAIL_BYTES: usize = 64 << 10;

/// One rank's standard output and error.
#[derive(Clone, Default)]
pub struct Output(Arc<Mutex<Seen>>);

#[derive(Default)]
struct Seen {
    tail: VecDeque<u8>,
    total: u64,
    /// Each is held by its thread until all that it carried is written out.
    pipes: Vec<Weak<PipeReader>>,
}

impl Output {
    /// The rank's standard output. A terminal is left to the rank, which would buffer for a pipe.
    pub fn stdout(&self) -> io::Result<Stdio> {
        if io::stdout().is_terminal() { Ok(Stdio::inherit()) } else { self.pipe_to(io::stdout()) }
    }

    pub fn stderr(&self) -> io::Result<Stdio> {
        self.pipe_to(io::stderr())
    }

    pub fn tail(&self) -> String {
        String::from_utf8_lossy(self.seen().tail.make_contiguous()).into_owned()
    }

    pub fn total(&self) -> u64 {
        self.seen().total
    }

    /// Waits until what the rank has written so far is in the tail.
    pub async fn catch_up(&self, deadline: Instant) {
        let unread = |pipe: &Weak<PipeReader>| {
            pipe.upgrade().is_some_and(|p| rustix::io::ioctl_fionread(&*p) != Ok(0))
        };
        while self.seen().pipes.iter().any(unread) && Instant::now() < deadline {
            sleep(Duration::from_millis(2)).await;
        }
    }

    /// Waits until the rank's pipes are closed and all of their contents passed on.
    pub async fn flush(&self, deadline: Instant) {
        while self.seen().pipes.iter().any(|pipe| pipe.strong_count() > 0)
            && Instant::now() < deadline
        {
            sleep(Duration::from_millis(2)).await;
        }
    }

    fn pipe_to(&self, out: impl AsFd + Send + 'static) -> io::Result<Stdio> {
        let (reader, writer) = io::pipe()?;
        let (reader, output) = (Arc::new(reader), self.clone());
        self.seen().pipes.push(Arc::downgrade(&reader));
        std::thread::Builder::new()
            .name("output".into())
            .spawn(move || output.pump(&reader, out.as_fd()))?;
        Ok(writer.into())
    }

    fn pump(&self, mut pipe: &PipeReader, out: BorrowedFd<'_>) {
        let mut buffer = vec![0; TAIL_BYTES];
        loop {
            // Reading under the lock leaves no moment at which bytes are in neither pipe nor tail.
            if poll(&mut [PollFd::new(&pipe, PollFlags::IN)], None).is_err() {
                continue;
            }
            let mut seen = self.seen();
            let Ok(length @ 1..) = pipe.read(&mut buffer) else { return };
            let excess = (seen.tail.len() + length).saturating_sub(TAIL_BYTES);
            seen.tail.drain(..excess);
            seen.tail.extend(&buffer[..length]);
            seen.total += length as u64;
            drop(seen);
            write_all(out, &buffer[..length]);
        }
    }

    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Output that nobody reads any more is dropped: that must not end the job.
fn write_all(out: BorrowedFd<'_>, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        match rustix::io::write(out, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&out, PollFlags::OUT)], None),
            Err(_) => return,
        }
    }
}
