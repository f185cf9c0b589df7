//! The signals that the launcher and its reapers handle. PID 1 has no default actions.

use std::future::poll_fn;
use std::io;
use std::task::Poll;
use std::time::Duration;

use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, timeout_at};

use super::procfs;

const HANDLED: [Signal; 7] = [
    Signal::TERM,
    Signal::INT,
    Signal::HUP,
    Signal::QUIT,
    Signal::USR1,
    Signal::USR2,
    Signal::CHILD,
];

pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    /// `more` are those that the user has asked for besides.
    pub fn listen(more: &[i32]) -> io::Result<Self> {
        let more = more.iter().filter_map(|number| Signal::from_named_raw(*number));
        let more = more.filter(|signal| !HANDLED.contains(signal));
        // Under nohup, SIGHUP stays ignored, for the ranks too.
        let wanted = HANDLED
            .into_iter()
            .chain(more)
            .filter(|signal| *signal != Signal::HUP || !procfs::ignores(*signal));
        let listen =
            |signal: Signal| Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?));
        wanted.map(listen).collect::<io::Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> Signal {
        poll_fn(|context| {
            let mut streams = self.0.iter_mut();
            let raised = streams.find_map(|(signal, stream)| {
                stream.poll_recv(context).is_ready().then_some(*signal)
            });
            raised.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// Slurm takes at most this long to send one signal to all processes of a task.
const SAME_SENDING: Duration = Duration::from_millis(250);

/// On a busy machine, the launcher may need this long to pass a signal on.
const RECENT: Duration = Duration::from_secs(2);

/// Keeps a reaper from passing on a signal that its rank has got already.
///
/// Depending on its configuration, Slurm signals either a task's first process or all its
/// descendants, and no variable tells which. In the second case the reaper gets the signal too, as it
/// does from a terminal that it shares with the rank.
pub struct Duplicates {
    shares_terminal: bool,
    received: Option<(i32, Instant)>,
    delivered: Option<i32>,
}

impl Duplicates {
    pub fn new(shares_terminal: bool) -> Self {
        Self { shares_terminal, received: None, delivered: None }
    }

    /// The reaper has got this signal itself.
    pub fn note(&mut self, signal: Signal) {
        if !matches!(signal, Signal::CHILD | Signal::CONT) {
            self.received = Some((signal.as_raw(), Instant::now()));
        }
    }

    /// The launcher has got this signal. Finds out whether all processes have.
    pub async fn expect(&mut self, signal: i32, signals: &mut Signals) {
        self.delivered = None;
        // Elsewhere, a signal to a reaper is more likely from `pkill rankwarden`, which misses the rank.
        let of_terminal = [Signal::INT, Signal::QUIT, Signal::HUP].map(Signal::as_raw);
        let is_from_terminal = self.shares_terminal && of_terminal.contains(&signal);
        if !is_from_terminal && std::env::var_os("SLURM_STEP_ID").is_none() {
            return;
        }
        let deadline = Instant::now() + SAME_SENDING;
        let is_same = |(got, at): &mut (i32, Instant)| *got == signal && at.elapsed() < RECENT;
        while self.received.take_if(is_same).is_none() {
            let Ok(got) = timeout_at(deadline, signals.next()).await else { return };
            self.note(got);
        }
        self.delivered = Some(signal);
    }

    /// Whether the rank has got this signal already.
    pub fn take(&mut self, signal: i32) -> bool {
        self.delivered.take() == Some(signal)
    }
}
