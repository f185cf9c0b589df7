//! The signals that the launcher and its reapers handle. PID 1 has no default actions.

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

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
