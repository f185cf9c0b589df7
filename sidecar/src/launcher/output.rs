//! Passes a rank's output through as it comes, byte for byte, and remembers its end.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IsTerminal};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::time::{Instant, sleep};

use super::logs::{Route, Stream};
use super::sink::{self, Sink};
use super::terminal;
use crate::lock;

const TAIL_BYTES: usize = 64 << 10;
/// How long an exit is held back so that the rank's last output is read first.
pub const CATCH_UP: Duration = Duration::from_millis(200);

/// One rank's standard output and error.
#[derive(Clone, Default)]
pub struct Output(Arc<Mutex<Captured>>);

#[derive(Default)]
struct Captured {
    tail: VecDeque<u8>,
    total: u64,
    writing: usize,
    /// Each is held by its thread until all that it carried is written out.
    pipes: Vec<Weak<Pipe>>,
    /// Whether another process reads them from now on.
    is_handed_over: bool,
    /// For a standby: whether its output is wanted, once that is known.
    gate: Option<Arc<OnceLock<bool>>>,
}

/// Our end of a pipe or a pseudo-terminal.
struct Pipe {
    reader: OwnedFd,
    route: Route,
}

impl Pipe {
    fn has(&self, flag: PollFlags) -> bool {
        let mut polled = [PollFd::new(&self.reader, PollFlags::IN)];
        poll(&mut polled, Some(&Timespec::default())).is_ok() && polled[0].revents().contains(flag)
    }
}

/// The ends that a rank writes to. A stream that goes straight to our terminal has none.
pub type Streams = BTreeMap<Stream, OwnedFd>;

impl Output {
    /// Output that stays in its pipes until [`Output::let_go`].
    pub fn held() -> Self {
        Self(Arc::new(Mutex::new(Captured { gate: Some(Arc::default()), ..Captured::default() })))
    }

    /// Passes held output on from now, or drops it.
    pub fn let_go(&self, is_wanted: bool) {
        if let Some(gate) = &lock(&self.0).gate {
            let _ = gate.set(is_wanted);
        }
    }

    /// Makes the pipes of the rank's standard output and error, which lead where the routes say.
    pub fn streams(&self, [of_output, of_errors]: [Route; 2]) -> io::Result<Streams> {
        let is_shared = of_errors.is_unchanged() && sink::is_console_one_file();
        let is_terminal = of_errors.is_unchanged() && io::stderr().is_terminal();
        let errors = self.pipe_to(of_errors, is_terminal)?;
        let output = match of_output.is_unchanged() {
            // For a pipe, the rank would buffer.
            true if io::stdout().is_terminal() => return Ok([(Stream::Err, errors)].into()),
            // One pipe keeps the order of the two.
            true if is_shared => errors.try_clone()?,
            _ => self.pipe_to(of_output, false)?,
        };
        Ok([(Stream::Out, output), (Stream::Err, errors)].into())
    }

    /// Whether some of it is waiting for the reader of ours.
    pub fn is_writing(&self) -> bool {
        lock(&self.0).writing > 0
    }

    /// Whether a pipe is still open, or not all of its contents are passed on.
    pub fn is_open(&self) -> bool {
        lock(&self.0).pipes.iter().any(|pipe| pipe.strong_count() > 0)
    }

    pub fn tail(&self) -> String {
        let mut captured = lock(&self.0);
        let is_cut = captured.total > captured.tail.len() as u64;
        let tail = captured.tail.make_contiguous();
        // Half a secret would not be recognised.
        let start = tail.iter().position(u8::is_ascii_whitespace).filter(|_| is_cut);
        String::from_utf8_lossy(&tail[start.unwrap_or(0)..]).into_owned()
    }

    pub fn total(&self) -> u64 {
        lock(&self.0).total
    }

    /// Whether the rank has written something that is not yet in the tail.
    pub fn has_unread(&self) -> bool {
        self.pipes().iter().any(|pipe| pipe.has(PollFlags::IN))
    }

    /// Waits until what the rank has written so far is in the tail.
    pub async fn catch_up(&self, deadline: Instant) {
        let is_held = lock(&self.0).gate.as_ref().is_some_and(|gate| gate.get().is_none());
        while !is_held && self.has_unread() && Instant::now() < deadline {
            sleep(Duration::from_millis(2)).await;
        }
    }

    /// Waits until all that the job has written is passed on, however slow our reader is. A pipe that
    /// a process still writes to belongs to one that outlives the job.
    pub async fn flush(&self) {
        let enough = self.total() + 2 * TAIL_BYTES as u64;
        let is_closing = || self.pipes().iter().any(|pipe| pipe.has(PollFlags::HUP));
        while is_closing() || (self.has_unread() || self.is_writing()) && self.total() < enough {
            sleep(Duration::from_millis(2)).await;
        }
    }

    /// Has `cat` pass on what such a process writes after we have exited. It would get SIGPIPE otherwise.
    pub async fn hand_over(&self) {
        let pipes = self.pipes();
        if std::mem::replace(&mut lock(&self.0).is_handed_over, true) {
            return;
        }
        while self.is_writing() {
            sleep(Duration::from_millis(2)).await;
        }
        for pipe in pipes {
            let start = || {
                let mut cat = Command::new("cat");
                cat.stdin(pipe.reader.try_clone()?).stdout(sink::after_the_job(&pipe.route)?);
                cat.stderr(Stdio::null()).current_dir("/").process_group(0).spawn()
            };
            if let Err(error) = start() {
                tracing::warn!(
                    "cannot pass on the output of a process that is left running: {error}"
                );
            }
        }
    }

    fn pipes(&self) -> Vec<Arc<Pipe>> {
        lock(&self.0).pipes.iter().filter_map(Weak::upgrade).collect()
    }

    fn pipe_to(&self, route: Route, is_terminal: bool) -> io::Result<OwnedFd> {
        let (reader, writer) = match is_terminal.then(terminal::open) {
            Some(Ok(ends)) => ends,
            _ => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
        };
        let (pipe, output) = (Arc::new(Pipe { reader, route }), self.clone());
        lock(&self.0).pipes.push(Arc::downgrade(&pipe));
        let pump = move || output.pump(&pipe, is_terminal);
        std::thread::Builder::new().name("output".into()).spawn(pump)?;
        Ok(writer)
    }

    fn pump(&self, pipe: &Pipe, is_terminal: bool) {
        let gate = lock(&self.0).gate.clone();
        if gate.is_some_and(|gate| !gate.wait()) {
            return;
        }
        // Room for all that a pipe holds, so that a read never splits what was written in one piece.
        // It is not zeroed, so only what output has reached takes memory.
        let mut buffer = Vec::with_capacity(TAIL_BYTES);
        let mut sink = Sink::open(pipe.route.clone());
        loop {
            // Reading under the lock leaves no moment at which bytes are in neither pipe nor tail.
            if poll(&mut [PollFd::new(&pipe.reader, PollFlags::IN)], None).is_err() {
                continue;
            }
            let mut captured = lock(&self.0);
            buffer.clear();
            let mut read = || rustix::io::read(&pipe.reader, spare_capacity(&mut buffer));
            let Some(Ok(length @ 1..)) = (!captured.is_handed_over).then(&mut read) else {
                drop(captured);
                return sink.flush();
            };
            let excess = (captured.tail.len() + length).saturating_sub(TAIL_BYTES);
            captured.tail.drain(..excess);
            captured.tail.extend(&buffer);
            captured.total += length as u64;
            captured.writing += 1;
            drop(captured);
            sink.write(&buffer);
            if is_terminal {
                terminal::copy_size(&pipe.reader);
            }
            lock(&self.0).writing -= 1;
        }
    }
}
