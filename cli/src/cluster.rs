//! The processes that run in a cluster.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow};
use rankwarden_sidecar::{SharedDir, agent, launcher};
use rankwarden_transport::{Client, ClientError, MAX_EVIDENCE_BYTES};
use tokio::signal::unix::{SignalKind, signal};

use crate::args;

/// An agent that is told to end sends what evidence it has left for this long.
const LAST_UPLOADS: Duration = Duration::from_secs(20);

pub async fn operator(args: args::Operator) -> anyhow::Result<()> {
    let args::Operator {
        namespace,
        name,
        port,
        metrics_port,
        image,
        image_pull_policy,
        pod,
        volume,
        settings,
    } = args;
    let settings =
        settings.parse().map_err(|error| anyhow!("a value of the chart is wrong: {error}"))?;
    // The kubelet sets this for each Service of the pod's namespace.
    let variable = format!("{}_SERVICE_HOST", name.to_uppercase().replace('-', "_"));
    let service_address = std::env::var(variable).ok().and_then(|address| address.parse().ok());
    let config = rankwarden_operator::Config {
        namespace,
        name,
        pod,
        service_address,
        port,
        metrics_port,
        image,
        image_pull_policy,
        volume,
        settings,
    };
    Ok(rankwarden_operator::run(config, terminated()?).await?)
}

pub async fn upkeep(arguments: &[String]) -> anyhow::Result<()> {
    rankwarden_operator::upkeep::run(arguments).await.map_err(anyhow::Error::from_boxed)
}

pub fn crds(folders: &[PathBuf]) -> anyhow::Result<()> {
    for (name, yaml) in rankwarden_operator::crds() {
        if folders.is_empty() {
            print!("---\n{yaml}");
        }
        for path in folders.iter().map(|folder| folder.join(name)) {
            fs::write(&path, &yaml).with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    Ok(())
}

pub fn bundle(folder: &Path) -> anyhow::Result<()> {
    let exported = rankwarden_operator::export(folder, std::io::stdout().lock());
    exported.with_context(|| format!("cannot read the bundle in {}", folder.display()))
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
    let client = Client::new(&args.operator, args.address, args.authority.as_bytes(), args.token)?;
    let (uploads, queue) = tokio::sync::mpsc::channel(8);
    let config = agent::Config {
        shared: SharedDir(args.shared),
        node: args.node,
        incidents: args.incidents,
        interval: Duration::from_secs(1),
        uploads: Some(uploads),
    };
    let send = async |mark, archive| client.upload(mark, archive).await;
    let mut uploads = std::pin::pin!(agent::upload::send_all(
        queue,
        MAX_EVIDENCE_BYTES,
        send,
        ClientError::is_final
    ));
    tokio::select! {
        never = agent::run(config, async |report| client.exchange(&report).await) => never,
        () = &mut uploads => return Ok(()),
        () = terminated()? => {}
    }
    let _ = tokio::time::timeout(LAST_UPLOADS, uploads).await;
    Ok(())
}

/// A container's first process gets no default action for SIGTERM.
fn terminated() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move { _ = terminate.recv().await })
}
