//! The launcher's end of the link. Slow work, such as reading a stack, is done here, so that the
//! launcher itself never misses a signal or a deadline for it.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::hardware::Hardware;
use super::inspect;
use super::trees::Trees;
use crate::SharedDir;
use crate::link::{Lines, Request, Secrets, Status};

const CHECK_SOCKET: Duration = Duration::from_secs(1);

/// A request for the launcher, and the way back.
pub struct Call {
    pub request: Request,
    pub answer: oneshot::Sender<(Status, Trees)>,
}

/// Serves one agent at a time, until the result is dropped.
pub fn start(shared: &SharedDir, calls: mpsc::Sender<Call>) -> io::Result<JoinSet<()>> {
    let path = shared.socket();
    let mut listener = listen(&path)?;
    let mut tasks = JoinSet::new();
    tasks.spawn(async move {
        let (mut hardware, secrets) = (Hardware::watch(), Secrets::own());
        loop {
            match timeout(CHECK_SOCKET, listener.accept()).await {
                Ok(Ok((stream, _))) => {
                    _ = converse(Lines::new(stream), &calls, &mut hardware, secrets).await
                }
                Ok(Err(_)) => sleep(Duration::from_millis(100)).await,
                // A cleaner of temporary files may have removed it.
                Err(_) if !path.exists() => listener = listen(&path).unwrap_or(listener),
                Err(_) => {}
            }
        }
    });
    Ok(tasks)
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    let _ = std::fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    // In a pod the agent may be another user. On a shared machine the folder keeps others out.
    std::fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

async fn converse(
    mut agent: Lines,
    calls: &mpsc::Sender<Call>,
    hardware: &mut Hardware,
    secrets: &Secrets,
) -> Option<()> {
    let mut readings = inspect::Readings::default();
    loop {
        let request: Request = agent.receive().await.ok()?;
        let (answer, answered) = oneshot::channel();
        calls.send(Call { request: request.clone(), answer }).await.ok()?;
        let (mut status, trees) = answered.await.ok()?;
        hardware.add_to(&mut status, &trees).await;
        if request.find_ras {
            status.ras = inspect::ras(trees.clone()).await;
        }
        inspect::add_to(&mut status, trees, request, &mut readings).await;
        status.ranks.iter_mut().for_each(|rank| rank.secrets.clone_from(secrets));
        agent.send(&status).await.ok()?;
    }
}
