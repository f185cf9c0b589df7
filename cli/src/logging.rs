//! Our own messages. They go to standard error, so standard output holds only the job's.

use std::fmt;
use std::io::{self, Write};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use tracing::{Event, Subscriber};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::args::Command;

/// How long a message may take before its writer goes on without it.
const PATIENCE: Duration = Duration::from_millis(200);

pub fn start(command: &Command) {
    // The demo's trainer is not the user's, so how it is started and watched is of no interest.
    let variables = if matches!(command, Command::Demo(_)) { "warn" } else { "info" };
    let default =
        || EnvFilter::new(format!("off,rankwarden=info,kube=warn,environment={variables}"));
    let filter = EnvFilter::try_from_env("RANKWARDEN_LOG").unwrap_or_else(|_| default());
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false);
    match command {
        Command::Operator(_) | Command::Agent(_) | Command::Upkeep { .. } => {
            logger.with_writer(io::stderr).init()
        }
        Command::Demo(_) | Command::Run(_) | Command::Watch(_) | Command::Launch(_) => {
            let queue = StderrQueue::open();
            logger.event_format(Prefixed).with_writer(move || queue.clone()).init();
        }
        // Without a subscriber comm-lib would print its settings, which the demo's user did not choose.
        Command::DemoTrainer(_) => logger.with_writer(io::sink).init(),
        _ => {}
    }
}

/// For messages that mix with a job's output.
struct Prefixed;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static>
    FormatEvent<S, N> for Prefixed
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        write!(writer, "rankwarden: ")?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}

/// Standard error, written by a thread of its own. If nobody reads it, the launcher must still
/// forward signals and end its ranks.
#[derive(Clone)]
struct StderrQueue(SyncSender<(Vec<u8>, SyncSender<()>)>);

impl StderrQueue {
    fn open() -> Self {
        let (messages, queue) = sync_channel::<(Vec<u8>, SyncSender<()>)>(256);
        std::thread::spawn(move || {
            for (message, _written) in queue {
                let _ = io::stderr().write_all(&message);
            }
        });
        Self(messages)
    }
}

impl Write for StderrQueue {
    fn write(&mut self, message: &[u8]) -> io::Result<usize> {
        let (written, wait) = sync_channel(0);
        if self.0.try_send((message.to_vec(), written)).is_ok() {
            let _ = wait.recv_timeout(PATIENCE);
        }
        Ok(message.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
