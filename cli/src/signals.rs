//! Signals to this process.

use tokio::signal::unix::{SignalKind, signal};

/// A container's first process gets no default action for SIGTERM.
pub fn terminated() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move { _ = terminate.recv().await })
}
