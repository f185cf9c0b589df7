//! The launcher's end of the link. Slow work, such as reading a stack, is done here, so that the
//! launcher itself never misses a signal or a deadline for it.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;

use tokio::net::UnixListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::hardware::Hardware;
use super::inspect;
use super::trees::Trees;
use crate::SharedDir;
use crate::link::{Lines, Request, Secrets, Status};

/// A request for the launcher, and the way back.
pub struct Call {
    pub request: Request,
    pub answer: oneshot::Sender<(Status, Trees)>,
}

/// Serves one agent at a time, until the result is dropped.
pub fn start(shared: &SharedDir, calls: mpsc::Sender<Call>) -> io::Result<JoinSet<()>> {
    let path = shared.socket();
    let _ = std::fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    // In a pod the agent may be another user. On a shared machine the folder keeps others out.
    std::fs::set_permissions(&path, Permissions::from_mode(0o666))?;
    let mut tasks = JoinSet::new();
    tasks.spawn(async move {
        let (mut hardware, secrets) = (Hardware::watch(), Secrets::of_environment());
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    _ = converse(Lines::new(stream), &calls, &mut hardware, &secrets).await
                }
                Err(_) => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
            }
        }
    });
    Ok(tasks)
}

async fn converse(
    mut agent: Lines,
    calls: &mpsc::Sender<Call>,
    hardware: &mut Hardware,
    secrets: &Secrets,
) -> Option<()> {
    loop {
        let mut request: Request = agent.receive().await.ok()?;
        let (measure, stacks) =
            (std::mem::take(&mut request.measure), std::mem::take(&mut request.stacks));
        let find_ras = request.find_ras;
        let (answer, answered) = oneshot::channel();
        calls.send(Call { request, answer }).await.ok()?;
        let (mut status, trees) = answered.await.ok()?;
        hardware.add_to(&mut status, &trees).await;
        if find_ras {
            status.ras = inspect::ras(trees.clone()).await;
        }
        inspect::add_to(&mut status, trees, measure, stacks).await;
        status.ranks.iter_mut().for_each(|rank| rank.secrets.clone_from(secrets));
        agent.send(&status).await.ok()?;
    }
}
