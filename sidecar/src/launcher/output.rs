//! Passes a rank's output through as it comes, byte for byte, and remembers its end.

use std::collections::VecDeque;
use std::io::{self, IsTerminal, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use tokio::time::{Instant, sleep};

const TAIL_BYTES: usize = 64 << 10;
/// How long an exit is held back so that the rank's last words are read first.
pub const CATCH_UP: Duration = Duration::from_millis(200);

/// One rank's standard output and error.
#[derive(Clone, Default)]
pub struct Output(Arc<Mutex<Seen>>);

#[derive(Default)]
struct Seen {
    tail: VecDeque<u8>,
    total: u64,
    writing: usize,
    /// Each is held by its thread until all that it carried is written out.
    pipes: Vec<Weak<PipeReader>>,
    /// For a standby: whether its output is wanted, once that is known.
    gate: Option<Arc<OnceLock<bool>>>,
}

/// The ends that a rank writes to.
pub struct Streams {
    /// `None` where it writes straight to our terminal.
    output: Option<PipeWriter>,
    errors: PipeWriter,
}

impl Streams {
    pub fn pipes(&self) -> impl Iterator<Item = &PipeWriter> {
        self.output.iter().chain([&self.errors])
    }

    pub fn attach(self, command: &mut Command) {
        command.stderr(self.errors);
        self.output.map(|output| command.stdout(output));
    }
}

impl Output {
    /// Output that stays in its pipes until [`Output::let_go`].
    pub fn held() -> Self {
        Self(Arc::new(Mutex::new(Seen { gate: Some(Arc::default()), ..Seen::default() })))
    }

    /// Passes held output on from now, or drops it.
    pub fn let_go(&self, is_wanted: bool) {
        self.seen().gate.iter().for_each(|gate| _ = gate.set(is_wanted));
    }

    /// The rank's standard output and error.
    pub fn streams(&self) -> io::Result<Streams> {
        let errors = self.pipe_to(|bytes| write_all(io::stderr().lock().as_fd(), bytes))?;
        let file =
            |fd: BorrowedFd<'_>| rustix::fs::fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
        let output = if io::stdout().is_terminal() {
            // For a pipe, the rank would buffer.
            None
        } else if file(io::stdout().as_fd()) == file(io::stderr().as_fd()) {
            // One pipe keeps the order of the two.
            Some(errors.try_clone()?)
        } else {
            Some(self.pipe_to(|bytes| write_all(io::stdout().lock().as_fd(), bytes))?)
        };
        Ok(Streams { output, errors })
    }

    /// Whether some of it is waiting for the reader of ours.
    pub fn is_writing(&self) -> bool {
        self.seen().writing > 0
    }

    /// Whether a pipe is still open, or not all of its contents are passed on.
    pub fn is_open(&self) -> bool {
        self.seen().pipes.iter().any(|pipe| pipe.strong_count() > 0)
    }

    pub fn tail(&self) -> String {
        let mut seen = self.seen();
        let is_cut = seen.total > seen.tail.len() as u64;
        let tail = seen.tail.make_contiguous();
        // Half a secret would not be recognised.
        let start = tail.iter().position(u8::is_ascii_whitespace).filter(|_| is_cut);
        String::from_utf8_lossy(&tail[start.unwrap_or(0)..]).into_owned()
    }

    pub fn total(&self) -> u64 {
        self.seen().total
    }

    /// Whether the rank has written something that is not yet in the tail.
    pub fn has_unread(&self) -> bool {
        let unread = |pipe: &Weak<PipeReader>| {
            pipe.upgrade().is_some_and(|p| rustix::io::ioctl_fionread(&*p) != Ok(0))
        };
        self.seen().pipes.iter().any(unread)
    }

    /// Waits until what the rank has written so far is in the tail.
    pub async fn catch_up(&self, deadline: Instant) {
        let is_held = self.seen().gate.as_ref().is_some_and(|gate| gate.get().is_none());
        while !is_held && self.has_unread() && Instant::now() < deadline {
            sleep(Duration::from_millis(2)).await;
        }
    }

    /// Waits until all is passed on, however slow our reader is. A pipe that stays open and silent
    /// was handed to some process outside the job.
    pub async fn flush(&self) {
        let mut moved = (self.total(), Instant::now());
        while self.is_open() && moved.1.elapsed() < Duration::from_secs(1) {
            sleep(Duration::from_millis(2)).await;
            if self.is_writing() || self.total() != moved.0 {
                moved = (self.total(), Instant::now());
            }
        }
    }

    /// `write` holds its stream's lock, so that the lines of different ranks stay whole.
    fn pipe_to(&self, write: fn(&[u8])) -> io::Result<PipeWriter> {
        let (reader, writer) = io::pipe()?;
        let (reader, output) = (Arc::new(reader), self.clone());
        self.seen().pipes.push(Arc::downgrade(&reader));
        std::thread::Builder::new()
            .name("output".into())
            .spawn(move || output.pump(&reader, write))?;
        Ok(writer)
    }

    fn pump(&self, pipe: &PipeReader, write: fn(&[u8])) {
        let gate = self.seen().gate.clone();
        if gate.is_some_and(|gate| !gate.wait()) {
            return;
        }
        // Room for all that a pipe holds, so that a read never splits what was written in one piece.
        // It is not zeroed, so only what output has reached takes memory.
        let mut buffer = Vec::with_capacity(TAIL_BYTES);
        loop {
            // Reading under the lock leaves no moment at which bytes are in neither pipe nor tail.
            if poll(&mut [PollFd::new(&pipe, PollFlags::IN)], None).is_err() {
                continue;
            }
            let mut seen = self.seen();
            buffer.clear();
            let Ok(length @ 1..) = rustix::io::read(pipe, spare_capacity(&mut buffer)) else {
                return;
            };
            let excess = (seen.tail.len() + length).saturating_sub(TAIL_BYTES);
            seen.tail.drain(..excess);
            seen.tail.extend(&buffer);
            seen.total += length as u64;
            seen.writing += 1;
            drop(seen);
            write(&buffer);
            self.seen().writing -= 1;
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
