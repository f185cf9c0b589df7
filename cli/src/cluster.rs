//! The operator's subcommands.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::signals::terminated;

#[derive(Debug, clap::Args)]
pub struct OperatorArgs {
    #[arg(long)]
    pub namespace: String,
    #[arg(long)]
    pub name: String,
    #[arg(long)]
    pub port: u16,
    #[arg(long)]
    pub metrics_port: Option<u16>,
    #[arg(long)]
    pub image: String,
    #[arg(long)]
    pub image_pull_policy: String,
    #[arg(long, env = "RANKWARDEN_POD")]
    pub pod: String,
    #[arg(long, default_value = "/evidence")]
    pub volume: PathBuf,
    #[arg(long)]
    pub temporary_volume: bool,
    #[arg(long, env = "RANKWARDEN_SETTINGS", default_value = "{}")]
    pub settings: String,
}

pub async fn operator(args: OperatorArgs) -> anyhow::Result<()> {
    let OperatorArgs {
        namespace,
        name,
        port,
        metrics_port,
        image,
        image_pull_policy,
        pod,
        volume,
        temporary_volume,
        settings,
    } = args;
    let settings =
        settings.parse().map_err(|error| anyhow!("a Helm chart value is invalid: {error}"))?;
    // Each agent keeps a connection, and a container's soft limit can be 1,024 files.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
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
        is_volume_temporary: temporary_volume,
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
            crate::output::print(&format!("---\n{yaml}"))?;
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
