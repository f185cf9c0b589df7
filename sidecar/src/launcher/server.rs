//! The launcher's or inspector's end of the link. Slow work, such as reading a stack, is done here, so
//! that the launcher itself never misses a signal or a deadline for it.

use std::io;

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::hardware::Hardware;
use super::inspect;
use super::site_rules::SiteRules;
use super::trees::Trees;
use crate::SharedDir;
use crate::link::{Lines, Listener, Request, Secrets, Settings, Status};

/// A request for the launcher, and the way back.
pub struct Call {
    pub request: Request,
    pub answer: oneshot::Sender<(Status, Trees)>,
}

/// Serves one agent at a time, until the result is dropped.
pub fn start(
    shared: &SharedDir,
    rules: Option<SiteRules>,
    calls: mpsc::Sender<Call>,
) -> io::Result<JoinSet<()>> {
    let mut listener = Listener::bind(shared.socket())?;
    let mut tasks = JoinSet::new();
    tasks.spawn(async move {
        let (text, rules) = rules.map(|it| (it.text, it.rules)).unzip();
        let settings = Settings { secrets: Secrets::own().clone(), rules: text };
        let mut hardware = Hardware::watch(rules);
        loop {
            serve(listener.accept().await, &calls, &mut hardware, settings.clone()).await;
        }
    });
    Ok(tasks)
}

async fn serve(
    mut agent: Lines,
    calls: &mpsc::Sender<Call>,
    hardware: &mut Hardware,
    settings: Settings,
) -> Option<()> {
    let (mut readings, mut settings) = (inspect::PendingStacks::default(), Some(settings));
    loop {
        let request: Request = agent.receive().await.ok()?;
        let (answer, answered) = oneshot::channel();
        calls.send(Call { request: request.clone(), answer }).await.ok()?;
        let (mut status, trees) = answered.await.ok()?;
        if request.find_ras {
            status.ras = inspect::ras(trees.clone()).await;
        }
        let clues = hardware.clues(status.launcher.attempt, &request, &trees).await;
        status.observations = inspect::observe(trees, request, &mut readings).await;
        for (rank, observation) in &mut status.observations {
            observation.clues = clues.iter().filter(|it| it.ranks == [*rank]).cloned().collect();
        }
        status.settings = settings.take();
        agent.send(&status).await.ok()?;
    }
}
