//! A job outside Kubernetes: launcher, agent and, on node 0, coordinator in one process.

mod guest;
mod host;
mod rendezvous;
mod shell;

use std::convert::Infallible;
use std::error::Error;
use std::ffi::OsString;
use std::fs::{DirBuilder, File};
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Context;
use rankwarden_coordinator::{Config, Policy, Timeouts};
use rankwarden_protocol::{Directive, Incident, Report, Verdict};
use rankwarden_sidecar::launcher::{self, Outcome};
use rankwarden_sidecar::{SharedDir, agent};
use rankwarden_transport::SharedSecret;
use tempfile::TempDir;

use self::guest::Guest;
use self::host::Host;
use self::rendezvous::Meeting;
pub use self::rendezvous::Rendezvous;
use self::shell::Shell;

/// From a forwarded signal to SIGKILL, as under torchrun.
const GRACE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Job {
    pub command: Vec<OsString>,
    /// On this machine.
    pub ranks: u32,
    pub max_restarts: u32,
    pub observe: bool,
    pub timeouts: Timeouts,
    /// What standbys import besides PyTorch; `None` for no standbys.
    pub standby: Option<Vec<String>>,
    /// `None` if this is the only machine.
    pub rendezvous: Option<Rendezvous>,
    /// Where to write the outcome and the [`Story`].
    pub report: Option<PathBuf>,
}

/// What has happened, as far as this machine knows.
#[derive(Default)]
pub struct Story {
    pub attempts: u32,
    pub incidents: Vec<Incident>,
    pub stragglers: Vec<Verdict>,
}

pub async fn run(job: Job) -> anyhow::Result<(Outcome, Story)> {
    // Opened first, so that a wrong path is found before the training and not after it.
    let open = |path: &PathBuf| {
        File::create(path).with_context(|| format!("cannot write the report {}", path.display()))
    };
    let report = job.report.as_ref().map(open).transpose()?;
    let (outcome, story) = match &job.rendezvous {
        None => {
            job.coordinate(Shell::new(job.config(), Ipv4Addr::LOCALHOST.into(), Duration::MAX))
                .await?
        }
        Some(rendezvous) => match rendezvous.meet().await? {
            Meeting { address, secret, listener: Some(listener) } => {
                let shell = Shell::new(job.config(), address.ip(), rendezvous.join_timeout);
                job.host(shell, listener, secret).await?
            }
            meeting => job.visit(rendezvous, &meeting).await?,
        },
    };
    report.map(|file| story.write(outcome, file)).transpose().context("cannot write the report")?;
    Ok((outcome, story))
}

impl Job {
    fn config(&self) -> Config {
        Config {
            slots: self.rendezvous.as_ref().map_or(1, |it| it.nodes),
            ranks_per_slot: self.ranks,
            policy: Policy {
                observe: self.observe,
                max_restarts: self.max_restarts,
                ..Policy::default()
            },
            timeouts: self.timeouts,
            preemption_grace: GRACE,
            ..Config::default()
        }
    }

    async fn coordinate(&self, mut shell: Shell) -> anyhow::Result<(Outcome, Story)> {
        let exchange = async |report| Ok::<_, Infallible>(shell.exchange(report));
        Ok((self.launch(Duration::ZERO, exchange).await?, shell.story))
    }

    async fn host(
        &self,
        shell: Shell,
        listener: TcpListener,
        secret: SharedSecret,
    ) -> anyhow::Result<(Outcome, Story)> {
        let shell = Arc::new(Mutex::new(shell));
        let host =
            Arc::new(Host::new(shell.clone(), secret.password, (self.config().slots, self.ranks)));
        let identity = tokio::sync::watch::channel(secret.identity).1;
        tokio::spawn(rankwarden_transport::serve(
            listener,
            identity,
            host.clone(),
            Default::default(),
        ));
        let exchange = async |report| Ok::<_, Infallible>(lock(&shell).exchange(report));
        let outcome = self.launch(Duration::ZERO, exchange).await?;
        host.see_off().await;
        Ok((outcome, std::mem::take(&mut lock(&shell).story)))
    }

    async fn visit(
        &self,
        rendezvous: &Rendezvous,
        meeting: &Meeting,
    ) -> anyhow::Result<(Outcome, Story)> {
        let folder = private_dir(&std::env::temp_dir())?;
        let mut guest =
            Guest::new(rendezvous, meeting, self.ranks, self.timeouts.for_busy(), folder.path())?;
        let exchange = async |report| guest.exchange(report).await;
        Ok((self.launch(Duration::from_secs(1), exchange).await?, guest.story))
    }

    /// Runs this machine's launcher and agent, until the launcher ends.
    async fn launch<E: Error>(
        &self,
        interval: Duration,
        exchange: impl AsyncFnMut(Report) -> Result<Directive, E>,
    ) -> anyhow::Result<Outcome> {
        // Containers often mount /dev/shm without the right to execute, which the plugin needs.
        let assets = private_dir(&std::env::temp_dir())?;
        let shared_dir =
            private_dir(Path::new("/dev/shm")).or_else(|_| private_dir(&std::env::temp_dir()))?;
        let shared = SharedDir(shared_dir.path().into());
        let node = self
            .rendezvous
            .as_ref()
            .map(|_| rustix::system::uname().nodename().to_string_lossy().into());
        let incidents = incident_dir(node.as_ref());
        let agent = agent::Config {
            shared: shared.clone(),
            node,
            incidents,
            interval,
            uploads: None,
            is_attached: false,
        };
        let (command, assets) = (self.command.clone(), assets.path().into());
        let launcher = launcher::Config { command, shared, assets, grace: GRACE, temporary: true };
        tokio::select! {
            outcome = launcher::run(launcher, self.standby.clone()) => {
                outcome.context("the launcher cannot start")
            }
            never = agent::run(agent, exchange) => never,
        }
    }
}

impl Story {
    fn note(&mut self, incident: &Incident) {
        self.incidents.pop_if(|last| last.number == incident.number);
        self.incidents.push(incident.clone());
    }

    fn write(&self, outcome: Outcome, mut file: File) -> std::io::Result<()> {
        let outcome = if outcome == Outcome::Succeeded { "succeeded" } else { "failed" };
        let report = serde_json::json!({
            "version": 1, "outcome": outcome, "attempts": self.attempts,
            "incidents": self.incidents, "stragglers": self.stragglers,
        });
        file.write_all(format!("{report:#}\n").as_bytes())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn private_dir(parent: &Path) -> anyhow::Result<TempDir> {
    let made = tempfile::Builder::new()
        .prefix("rankwarden-")
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir_in(parent);
    made.with_context(|| format!("cannot make a folder in {}", parent.display()))
}

/// A folder for this run's incidents, made when there is one. It holds output, so it is private.
/// Machines often share a home, so its name has that of the `node`.
fn incident_dir(node: Option<&String>) -> PathBuf {
    let xdg = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let state = xdg
        .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
        .map(|dir| dir.join("rankwarden"));
    let spare =
        std::env::temp_dir().join(format!("rankwarden.{}", rustix::process::getuid().as_raw()));
    let usable = |dir: &PathBuf| {
        DirBuilder::new().recursive(true).mode(0o700).create(dir).is_ok()
            && rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok()
    };
    let root = state.into_iter().chain([spare.clone()]).find(usable).unwrap_or(spare);
    root.join(format!(
        "{}-{}{}",
        jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ"),
        node.map(|node| format!("{}-", node.replace('/', "_"))).unwrap_or_default(),
        std::process::id()
    ))
}
