//! A job on one machine: launcher, agent and coordinator in one process.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::{DirBuilder, File};
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use rankwarden_coordinator::{Config, Coordinator, Now, Phase, Policy, Record, Timeouts};
use rankwarden_protocol::{Cause, Directive, Incident, Rank, Report, Verdict};
use rankwarden_sidecar::launcher::{self, Outcome};
use rankwarden_sidecar::{SharedDir, agent};
use tempfile::TempDir;

/// From a forwarded signal to SIGKILL, as under torchrun.
const GRACE: Duration = Duration::from_secs(30);

pub struct Job {
    pub command: Vec<OsString>,
    pub ranks: u32,
    pub max_restarts: u32,
    pub observe: bool,
    pub timeouts: Timeouts,
    /// Where to write the [`Ending`].
    pub report: Option<PathBuf>,
}

pub struct Ending {
    pub outcome: Outcome,
    pub attempts: u32,
    pub incidents: Vec<Incident>,
    pub stragglers: Vec<Verdict>,
}

pub async fn run(job: Job) -> anyhow::Result<Ending> {
    // Opened first, so that a wrong path is found before the training and not after it.
    let open = |path: &PathBuf| {
        File::create(path).with_context(|| format!("cannot write the report {}", path.display()))
    };
    let report = job.report.as_ref().map(open).transpose()?;
    // Containers often mount /dev/shm without the right to execute, which the plugin needs.
    let assets = private_dir(&std::env::temp_dir())?;
    let shared_dir =
        private_dir(Path::new("/dev/shm")).or_else(|_| private_dir(&std::env::temp_dir()))?;
    let shared = SharedDir(shared_dir.path().into());

    let mut shell = Shell::new(Config {
        slots: 1,
        ranks_per_slot: job.ranks,
        policy: Policy {
            observe: job.observe,
            max_restarts: job.max_restarts,
            ..Policy::default()
        },
        timeouts: job.timeouts,
        preemption_grace: GRACE,
        ..Config::default()
    });
    let agent = agent::Config {
        shared: shared.clone(),
        node: None,
        incidents: incident_dir(),
        interval: Duration::ZERO,
        uploads: None,
    };
    let launcher = launcher::Config {
        command: job.command,
        shared,
        assets: assets.path().into(),
        grace: GRACE,
        temporary: true,
    };
    let outcome = tokio::select! {
        outcome = launcher::run(launcher) => outcome.context("the launcher cannot start")?,
        never = agent::run(agent, async |report| Ok::<_, Infallible>(shell.exchange(report))) => never,
    };
    let ending = Ending {
        outcome,
        attempts: shell.coordinator.record().attempt,
        incidents: shell.incidents,
        stragglers: shell.stragglers,
    };
    report.map(|file| ending.write(file)).transpose().context("cannot write the report")?;
    Ok(ending)
}

/// Local mode's thin shell round the coordinator. There is nowhere to store a record but memory.
struct Shell {
    coordinator: Coordinator,
    began: Instant,
    incidents: Vec<Incident>,
    stragglers: Vec<Verdict>,
    /// The suspicion that the user has been told of.
    told: Option<(Cause, Vec<Rank>)>,
}

impl Shell {
    fn new(config: Config) -> Self {
        let began = Instant::now();
        Self {
            coordinator: Coordinator::new(config, Record::default(), now(began)),
            began,
            incidents: Vec::new(),
            stragglers: Vec::new(),
            told: None,
        }
    }

    fn exchange(&mut self, report: Report) -> Directive {
        let now = now(self.began);
        let _ = self.coordinator.hear(0, Ipv4Addr::LOCALHOST.into(), report, now);
        while let Some(record) = self.coordinator.decide(&|_| None, now) {
            let is_new_phase = record.phase != self.coordinator.record().phase;
            if is_new_phase && record.phase == Phase::Running && record.attempt > 1 {
                tracing::info!("starting attempt {}", record.attempt);
            }
            if let Some(incident) = &record.incident {
                self.incidents.pop_if(|last| last.number == incident.number);
                self.incidents.push(incident.clone());
            }
            self.told.take_if(|_| is_new_phase);
            self.coordinator.commit(record, now);
        }
        self.tell_suspicion();
        self.tell_straggler();
        self.coordinator.directive(0)
    }

    /// Each set of ranks is told of once.
    fn tell_straggler(&mut self) {
        let is_new = |new: &&Verdict| {
            self.stragglers.iter().all(|old| old.culprit_ranks != new.culprit_ranks)
        };
        if let Some(verdict) = self.coordinator.straggler().filter(is_new) {
            tracing::warn!("{}", rankwarden_render::headline(verdict));
            self.stragglers.push(verdict.clone());
        }
    }

    fn tell_suspicion(&mut self) {
        // A crash or a mismatch is acted on in a moment, and told of then.
        let is_wait = self.coordinator.is_stalled();
        let suspicion = self.coordinator.suspicion();
        match suspicion.map(|verdict| (verdict, (verdict.cause, verdict.culprit_ranks.clone()))) {
            Some((verdict, named)) if is_wait && self.told.as_ref() != Some(&named) => {
                tracing::warn!("waiting, {}", rankwarden_render::headline(verdict));
                self.told = Some(named);
            }
            None if self.told.take().is_some() => {
                tracing::info!("the wait is over; that was no incident")
            }
            _ => {}
        }
    }
}

impl Ending {
    fn write(&self, mut file: File) -> std::io::Result<()> {
        let outcome = if self.outcome == Outcome::Succeeded { "succeeded" } else { "failed" };
        let report = serde_json::json!({"version": 1, "outcome": outcome, "attempts": self.attempts, "incidents": self.incidents, "stragglers": self.stragglers});
        file.write_all(format!("{report:#}\n").as_bytes())
    }
}

fn now(began: Instant) -> Now {
    Now {
        monotonic: began.elapsed(),
        unix: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
    }
}

pub fn private_dir(parent: &Path) -> anyhow::Result<TempDir> {
    let made = tempfile::Builder::new()
        .prefix("rankwarden-")
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir_in(parent);
    made.with_context(|| format!("cannot make a folder in {}", parent.display()))
}

/// A folder for this run's incidents, made when there is one. It holds output, so it is private.
fn incident_dir() -> PathBuf {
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
        "{}-{}",
        jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ"),
        std::process::id()
    ))
}
