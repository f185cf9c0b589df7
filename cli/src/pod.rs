//! The processes that run in a job's pod.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use rankwarden_protocol::parse_duration;
use rankwarden_sidecar::{SharedDir, agent, attach, launcher};
use rankwarden_transport::{Client, ClientError, MAX_EVIDENCE_BYTES};
use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::signals::terminated;

/// An agent that is told to end sends what evidence it has left for this long.
const LAST_UPLOADS: Duration = Duration::from_secs(20);
/// Before that, one without a launcher makes one more report, and after a failure waits for the verdict.
const LAST_REPORT: Duration = Duration::from_millis(1500);
const LAST_VERDICT: Duration = Duration::from_secs(10);
const START_AGAIN: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
pub struct LaunchArgs {
    #[arg(long)]
    pub shared: PathBuf,
    #[arg(long)]
    pub assets: PathBuf,
    #[arg(long, value_parser = parse_duration)]
    pub grace: Duration,
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}

#[derive(Debug, clap::Args)]
pub struct AgentArgs {
    #[arg(long)]
    pub shared: PathBuf,
    #[arg(long)]
    pub incidents: PathBuf,
    #[arg(long)]
    pub operator: String,
    #[arg(long)]
    pub address: Option<IpAddr>,
    #[arg(long)]
    pub token: PathBuf,
    #[arg(long, env = "RANKWARDEN_AUTHORITY", allow_hyphen_values = true)]
    pub authority: String,
    #[arg(long, env = "RANKWARDEN_NODE")]
    pub node: Option<String>,
    /// The pod has no launcher of ours.
    #[arg(long)]
    pub attached: bool,
}

pub fn install(path: &Path, assets: Option<&Path>) -> anyhow::Result<()> {
    let copy = || {
        fs::copy("/proc/self/exe", path)
            .and_then(|_| fs::set_permissions(path, Permissions::from_mode(0o755)))
            .with_context(|| format!("cannot copy rankwarden to {}", path.display()))
    };
    let Some(assets) = assets else { return copy() };
    if let Err(error) = attach::install(assets).map_err(Into::into).and_then(|()| copy()) {
        eprintln!("This pod's ranks will not be watched: {error:#}");
    }
    Ok(())
}

pub async fn launch(args: LaunchArgs) -> anyhow::Result<ExitCode> {
    let LaunchArgs { shared, assets, grace, command } = args;
    let shared = SharedDir(shared);
    let options = launcher::Options { rules: launcher::SiteRules::of_pod(), ..Default::default() };
    let config = launcher::Config { command, shared, assets, grace, temporary: false, options };
    let standby = std::env::var(rankwarden_protocol::env::STANDBY).ok().filter(|it| !it.is_empty());
    let modules = standby.map(|it| it.split(',').map(String::from).collect());
    let outcome = launcher::run(config, modules).await.context("the launcher cannot start")?;
    Ok(outcome.exit_code().into())
}

pub async fn agent(args: AgentArgs) -> anyhow::Result<()> {
    let client = Client::new(&args.operator, args.address, args.authority.as_bytes(), args.token)?;
    let (uploads, queue) = tokio::sync::mpsc::channel(8);
    let config = agent::Config {
        shared: SharedDir(args.shared),
        node: args.node,
        incidents: args.incidents,
        interval: Duration::from_secs(1),
        uploads: Some(uploads),
        is_attached: args.attached,
    };
    let send = async |bundle, archive| client.upload(bundle, archive).await;
    let mut uploads =
        pin!(agent::upload::send_all(queue, MAX_EVIDENCE_BYTES, send, ClientError::is_final));
    let (mut gate, (set_may_go, mut may_go)) =
        (attach::ShutdownGate::default(), watch::channel(true));
    let exchange = async |report| {
        let answer = client.exchange(&report).await;
        set_may_go.send_replace(gate.may_go(&report, answer.as_ref().ok()));
        answer
    };
    let told_to_end = terminated()?;
    let leave = async {
        told_to_end.await;
        if args.attached {
            may_go.mark_unchanged();
            let _ = timeout(LAST_REPORT, may_go.changed()).await;
            let _ = timeout(LAST_VERDICT, may_go.wait_for(|it| *it)).await;
        }
    };
    tokio::select! {
        never = agent::run(config, exchange) => never,
        () = &mut uploads => return Ok(()),
        () = leave => {}
    }
    let _ = timeout(LAST_UPLOADS, uploads).await;
    Ok(())
}

/// Some owners restart a whole group of pods when any of their containers exits.
pub async fn attend(arguments: &[OsString]) -> anyhow::Result<()> {
    let mut told_to_end = pin!(terminated()?);
    loop {
        let child = tokio::process::Command::new("/proc/self/exe").args(arguments).spawn();
        let mut child =
            child.inspect_err(|error| eprintln!("Cannot start the agent: {error}")).ok();
        let ended = async {
            if let Some(child) = &mut child {
                let how = child.wait().await.map_or_else(|it| it.to_string(), |it| it.to_string());
                eprintln!("The agent exited ({how}). Restarting it.");
            }
            sleep(START_AGAIN).await;
        };
        tokio::select! {
            () = ended => continue,
            () = &mut told_to_end => {}
        }
        if let Some(child) = &mut child
            && let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid as i32))
        {
            let _ = kill_process(pid, Signal::TERM);
            let _ = child.wait().await;
        }
        return Ok(());
    }
}

pub fn register(shared: PathBuf, assets: &Path) -> anyhow::Result<()> {
    println!("{}", attach::register(&SharedDir(shared), assets, std::io::stdin().lock())?);
    Ok(())
}

pub async fn run_inspector(shared: PathBuf) -> anyhow::Result<()> {
    Ok(launcher::run_inspector(SharedDir(shared)).await?)
}
