//! The processes that run in a cluster.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use rankwarden_sidecar::{SharedDir, agent, launcher};
use tokio::signal::unix::{SignalKind, signal};

use crate::args;

pub async fn operator(args: args::Operator) -> anyhow::Result<()> {
    let args::Operator { namespace, name, port, image, image_pull_policy } = args;
    let config = rankwarden_operator::Config { namespace, name, port, image, image_pull_policy };
    until_terminated(async { Ok(rankwarden_operator::run(config).await?) }).await
}

pub fn install(path: &Path) -> anyhow::Result<()> {
    let copy = || {
        fs::copy("/proc/self/exe", path)
            .and_then(|_| fs::set_permissions(path, Permissions::from_mode(0o755)))
    };
    copy().with_context(|| format!("cannot copy rankwarden to {}", path.display()))
}

pub async fn launch(args: args::Launch) -> anyhow::Result<ExitCode> {
    let args::Launch { shared, assets, grace, command } = args;
    let config =
        launcher::Config { command, shared: SharedDir(shared), assets, grace, temporary: false };
    Ok(launcher::run(config).await.context("the launcher cannot start")?.exit_code().into())
}

pub async fn agent(args: args::Agent) -> anyhow::Result<()> {
    let client =
        rankwarden_transport::Client::new(&args.operator, args.authority.as_bytes(), args.token)?;
    let (shared, interval) = (SharedDir(args.shared), Duration::from_secs(1));
    let config = agent::Config { shared, node: args.node, incidents: args.incidents, interval };
    until_terminated(async {
        agent::run(config, async |report| client.exchange(&report).await).await
    })
    .await
}

/// A container's first process gets no default action for SIGTERM.
async fn until_terminated(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        result = work => result,
        _ = terminate.recv() => Ok(()),
    }
}
