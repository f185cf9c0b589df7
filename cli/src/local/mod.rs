//! A job outside Kubernetes: launcher, agent and, on node 0, coordinator in one process.

mod announce;
mod clock;
mod coordinator;
mod elastic;
mod exits;
mod failover;
mod flags;
mod folders;
mod follower;
mod machine;
mod on_incident;
mod peers;
mod policy;
mod rendezvous;
mod roster;
mod server;

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, bail};
use rankwarden_coordinator::{Config, Policy, RecoveryMethod, Timeouts};
use rankwarden_private::key;
use rankwarden_protocol::{Incident, Rescue, Verdict, Version};
use rankwarden_sidecar::launcher::{self, Outcome};
use serde::{Deserialize, Serialize};

pub use self::elastic::SETTLE;
pub use self::flags::{Supervision, or_variable, seconds};
pub use self::folders::private_dir;
use self::machine::Machine;
pub use self::rendezvous::{Rendezvous, endpoint};

/// From SIGTERM to SIGKILL, as under torchrun.
const GRACE: Duration = Duration::from_secs(30);
/// A machine whose connection has been gone for this long is given up.
const LOST_AFTER: Duration = Duration::from_secs(30);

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
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct JobHistory {
    pub attempts: u32,
    pub incidents: Vec<Incident>,
    pub stragglers: Vec<Verdict>,
    /// One for each attempt in which a protected script has resumed.
    pub rescues: Vec<Rescue>,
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
    // The leader has up to five connections with each other machine, and only two in a fixed job.
    let connections = if job.config().size.is_some() { 5 } else { 2 };
    launcher::check_open_files(job.ranks, connections * job.config().slots)
        .map_err(anyhow::Error::msg)?;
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
    let node = endpoint.as_ref().map(|_| host_name());
    let job_key = match &endpoint {
        Some((_, endpoint)) => endpoint.secret.job_key.clone(),
        None => key::random().context("cannot make a key for the job")?,
    };
    let incidents = folders::for_incidents(node.as_ref());
    let machine = Machine { job: &job, incidents, node, job_key };
    let (outcome, history) = match endpoint {
        None => machine.run_alone().await?,
        Some((rendezvous, endpoint)) => machine.run_with_others(rendezvous, endpoint).await?,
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
        let size = self.rendezvous.as_ref().and_then(|it| it.size);
        Config {
            size,
            recovery: size.map_or(RecoveryMethod::InPlace, |_| RecoveryMethod::InPlaceOrLeaveOut),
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

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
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
            "incidents": self.incidents, "stragglers": self.stragglers, "rescues": self.rescues,
        });
        file.write_all(format!("{report:#}\n").as_bytes())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
