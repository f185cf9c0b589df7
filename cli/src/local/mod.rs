//! A job outside Kubernetes: launcher, agent and, on node 0, coordinator in one process.

mod clock;
mod coordinator;
mod flags;
mod folders;
mod follower;
mod followers;
mod leader;
mod on_incident;
mod policy;
mod rendezvous;

use std::convert::Infallible;
use std::error::Error;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, bail};
use rankwarden_coordinator::{Config, Policy, Timeouts};
use rankwarden_private::key;
use rankwarden_protocol::{Directive, Incident, Order, Report, Verdict, Version};
use rankwarden_sidecar::launcher::{self, Outcome};
use rankwarden_sidecar::{SharedDir, agent};
use rankwarden_transport::SharedSecret;

use self::coordinator::LocalCoordinator;
pub use self::flags::{Supervision, or_variable, seconds};
pub use self::folders::private_dir;
use self::follower::Follower;
use self::leader::Leader;
use self::on_incident::OnIncident;
use self::rendezvous::Endpoint;
pub use self::rendezvous::{Rendezvous, endpoint};
use crate::signals::terminated;

/// From SIGTERM to SIGKILL, as under torchrun.
const GRACE: Duration = Duration::from_secs(30);
/// A machine whose connection has been gone for this long is given up.
const LOST_AFTER: Duration = Duration::from_secs(30);
/// Without node 0, ranks that stand still are given up after this long, or after the busy timeout.
const STILL_WITHOUT_LEADER: Duration = Duration::from_secs(30 * 60);

#[derive(Default)]
pub struct Job {
    pub command: Vec<OsString>,
    /// On this machine.
    pub ranks: u32,
    pub options: launcher::Options,
    pub policy: Policy,
    pub timeouts: Timeouts,
    /// `None` for the default.
    pub grace: Option<Duration>,
    /// What standbys import besides PyTorch; `None` for no standbys.
    pub standby: Option<Vec<String>>,
    /// `None` if this is the only machine.
    pub rendezvous: Option<Rendezvous>,
    /// This machine's address for the ranks, in place of the one at which others reach it.
    pub local_addr: Option<String>,
    pub on_incident: Option<OsString>,
    /// Where to write the outcome and the [`JobHistory`].
    pub report: Option<PathBuf>,
}

/// What has happened, as far as this machine knows.
#[derive(Default)]
pub struct JobHistory {
    pub attempts: u32,
    pub incidents: Vec<Incident>,
    pub stragglers: Vec<Verdict>,
}

pub async fn run_to_exit_code(job: Job) -> anyhow::Result<ExitCode> {
    let (outcome, history) = run(job).await?;
    if outcome == Outcome::Succeeded && launcher::has_lost_output() {
        bail!("the job has finished, but some of its output could not be written");
    }
    let last = history
        .incidents
        .last()
        .filter(|it| outcome == Outcome::Failed && it.attempt == history.attempts);
    let code = last.and_then(|incident| u8::try_from(incident.exit_code?).ok());
    Ok(code.unwrap_or(outcome.exit_code()).into())
}

pub async fn run(job: Job) -> anyhow::Result<(Outcome, JobHistory)> {
    // Node 0 has two connections from each other machine.
    launcher::check_open_files(job.ranks, 2 * job.config().slots).map_err(anyhow::Error::msg)?;
    // Opened first, so that a wrong path is found before the training and not after it.
    let open = |path: &PathBuf| {
        crate::output::create_private(path)
            .with_context(|| format!("cannot write the report {}", path.display()))
    };
    // A scheduler gives all its tasks the same path.
    let is_later_task =
        job.rendezvous.as_ref().is_some_and(|it| it.by_scheduler && it.node_rank != Some(0));
    let report = job.report.as_ref().filter(|_| !is_later_task).map(open).transpose()?;
    let endpoint = match &job.rendezvous {
        Some(rendezvous) => Some((rendezvous, rendezvous.prepare().await?)),
        None => None,
    };
    if let Some(it @ Rendezvous { by_scheduler: true, node_rank: Some(0), .. }) = &job.rendezvous {
        tracing::info!(
            "all {} tasks form one job, which {}:{} coordinates",
            it.nodes,
            it.host,
            it.port
        );
    }
    let node =
        endpoint.as_ref().map(|_| rustix::system::uname().nodename().to_string_lossy().into());
    let job_key = match &endpoint {
        Some((_, endpoint)) => endpoint.secret.job_key.clone(),
        None => key::random().context("cannot make a key for the job")?,
    };
    let incidents = folders::for_incidents(node.as_ref());
    let machine = Machine { job: &job, incidents, node, job_key };
    let (outcome, history) = match endpoint {
        None => machine.run_alone().await?,
        Some((rendezvous, Endpoint { address, secret, listener: Some(listener) })) => {
            machine.lead_several(rendezvous, address.ip(), listener, secret).await?
        }
        Some((rendezvous, endpoint)) => machine.follow(rendezvous, &endpoint).await?,
    };
    // Several machines may have been given one path. A link such as /dev/stdout leads to other text too.
    if let Some(file) =
        report.as_ref().filter(|_| !job.report.as_deref().is_some_and(Path::is_symlink))
    {
        let _ = (file.lock(), file.set_len(0));
    }
    report
        .map(|file| history.write(outcome, file))
        .transpose()
        .context("cannot write the report")?;
    Ok((outcome, history))
}

impl Job {
    fn config(&self) -> Config {
        Config {
            slots: self.rendezvous.as_ref().map_or(1, |it| it.nodes),
            ranks_per_slot: self.ranks,
            policy: self.policy.clone(),
            timeouts: self.timeouts,
            preemption_grace: self.grace.unwrap_or(GRACE),
            ..Config::default()
        }
    }

    async fn local_addr(&self) -> anyhow::Result<Option<IpAddr>> {
        let Some(host) = &self.local_addr else { return Ok(None) };
        let found = tokio::net::lookup_host((host.trim_matches(['[', ']']), 0)).await;
        let found = found.with_context(|| format!("cannot look up --local-addr {host}"))?;
        Ok(found.map(|address| address.ip()).min_by_key(IpAddr::is_ipv6))
    }
}

/// This machine's part in a job.
struct Machine<'a> {
    job: &'a Job,
    /// Its name, if the job has several.
    node: Option<String>,
    incidents: PathBuf,
    job_key: String,
}

impl Machine<'_> {
    async fn run_alone(&self) -> anyhow::Result<(Outcome, JobHistory)> {
        let address = self.job.local_addr().await?.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let coordinator =
            Mutex::new(LocalCoordinator::new(self.job.config(), address, Duration::MAX));
        self.lead(&coordinator, address, async {}).await
    }

    async fn lead_several(
        &self,
        rendezvous: &Rendezvous,
        address: IpAddr,
        listener: TcpListener,
        secret: SharedSecret,
    ) -> anyhow::Result<(Outcome, JobHistory)> {
        let offered = self.job.local_addr().await?.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        let coordinator = Arc::new(Mutex::new(LocalCoordinator::new(
            self.job.config(),
            offered,
            rendezvous.join_timeout,
        )));
        let leader = Arc::new(Leader::new(
            coordinator.clone(),
            secret.password,
            (rendezvous.nodes, self.job.ranks),
        ));
        let identity = tokio::sync::watch::channel(secret.identity).1;
        tokio::spawn(rankwarden_transport::serve(
            listener,
            identity,
            leader.clone(),
            Default::default(),
        ));
        self.lead(&coordinator, address, leader.wait_for_followers(rendezvous.exit_timeout)).await
    }

    /// Runs the coordinator's machine, and `afterwards` once its own ranks are gone.
    async fn lead(
        &self,
        coordinator: &Mutex<LocalCoordinator>,
        address: IpAddr,
        afterwards: impl Future<Output = ()>,
    ) -> anyhow::Result<(Outcome, JobHistory)> {
        let mut hook = OnIncident::new(self.job.on_incident.clone(), self.incidents.clone());
        let exchange = async |report: Report| {
            let (mut coordinator, saved) = (lock(coordinator), report.saved_bundle);
            hook.run_for(&coordinator.history.incidents, saved);
            let mut directive = coordinator.exchange(report);
            direct_to(&mut directive, address);
            Ok::<_, Infallible>(directive)
        };
        let outcome = self.launch(Duration::ZERO, exchange).await?;
        let wind_up = async {
            afterwards.await;
            let incidents = lock(coordinator).history.incidents.clone();
            hook.finish(&incidents).await;
        };
        tokio::select! {
            () = wind_up => {}
            () = terminated()? => {}
            _ = tokio::signal::ctrl_c() => {}
        }
        Ok((outcome, std::mem::take(&mut lock(coordinator).history)))
    }

    async fn follow(
        &self,
        rendezvous: &Rendezvous,
        endpoint: &Endpoint,
    ) -> anyhow::Result<(Outcome, JobHistory)> {
        let patience = self.job.timeouts.busy.unwrap_or(STILL_WITHOUT_LEADER);
        let mut follower = Follower::new(rendezvous, endpoint, self.job.ranks, patience)?;
        let exchange = async |report| follower.exchange(report).await;
        Ok((self.launch(Duration::from_secs(1), exchange).await?, follower.history))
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
        let agent = agent::Config {
            shared: shared.clone(),
            node: self.node.clone(),
            incidents: self.incidents.clone(),
            interval,
            uploads: None,
            is_attached: false,
        };
        let mut options = self.job.options.clone();
        options.variables.push((rankwarden_protocol::env::JOB_KEY, self.job_key.clone()));
        let launcher = launcher::Config {
            command: self.job.command.clone(),
            shared,
            assets: assets.path().into(),
            grace: self.job.grace.unwrap_or(GRACE),
            temporary: true,
            options,
        };
        tokio::select! {
            outcome = launcher::run(launcher, self.job.standby.clone()) => {
                outcome.context("the launcher cannot start the ranks")
            }
            never = agent::run(agent, exchange) => never,
        }
    }
}

/// Rank 0 is on node 0, which may know itself by an address that leads nowhere from other machines. So
/// unless it was given one, each machine uses the `address` at which it has reached node 0.
fn direct_to(directive: &mut Directive, address: IpAddr) {
    if let Order::Run(plan) = &mut directive.order
        && plan.master.ip().is_unspecified()
    {
        plan.master.set_ip(address);
    }
}

fn version_mismatch(of_node_0: Version, of_other: Version) -> String {
    format!(
        "node 0 speaks protocol version {of_node_0} and this machine version {of_other}. Install \
         the same rankwarden release on all machines"
    )
}

impl JobHistory {
    fn note(&mut self, incident: &Incident) {
        match self.incidents.iter_mut().rfind(|it| it.number == incident.number) {
            Some(known) => known.clone_from(incident),
            None => self.incidents.push(incident.clone()),
        }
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
