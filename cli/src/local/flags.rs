//! The flags that `run` and `watch` share.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use rankwarden_coordinator::{Policy, Timeouts};
use rankwarden_operator::api::Recovery;
use rankwarden_protocol::{env, parse_duration};
use rankwarden_sidecar::launcher::{Options, SiteRules};

use super::{Job, policy};

#[derive(Debug, clap::Args)]
pub struct Supervision {
    /// How many restarts to allow without ten minutes of progress between them [default: 0, or the policy's].
    #[arg(long, alias = "max_restarts", env = "PET_MAX_RESTARTS", value_name = "N")]
    max_restarts: Option<u32>,
    /// A YAML file with an NcclJob's `recovery` block: restart limits, back-off and rules.
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// A shell command to run for each incident, which it gets as JSON on standard input.
    #[arg(long, value_name = "COMMAND")]
    on_incident: Option<OsString>,
    /// How long ranks may wait for one that is not working [default: the job's own collective timeout, or 2m if the wait cannot end].
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    stall_timeout: Option<Duration>,
    /// How long ranks may wait for one that is working, say on a checkpoint [default: the job's own collective timeout].
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    busy_timeout: Option<Duration>,
    /// The time from SIGTERM to SIGKILL [default: 30].
    #[arg(long, alias = "shutdown_timeout", env = "PET_SHUTDOWN_TIMEOUT", value_name = "SECONDS", value_parser = seconds)]
    shutdown_timeout: Option<Duration>,
    /// Report faults and what would be done, but do not stop or restart the ranks.
    #[arg(long)]
    observe: bool,
    /// Write the outcome and the incidents to this file, as JSON.
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Log rules and Xid classes that extend or override the built-in ones.
    #[arg(long, value_name = "FILE", env = env::RULES)]
    rules: Option<PathBuf>,
}

impl Supervision {
    /// A job with these settings, and as yet without a command.
    pub fn job(&self) -> anyhow::Result<Job> {
        let recovery = self.policy.as_deref().map(policy::read).transpose()?;
        let Policy { max_free_restarts, node_check, .. } = Recovery::default().policy();
        let without_file = Policy { max_free_restarts, node_check, ..Policy::default() };
        let mut policy = recovery.as_ref().map_or(without_file, Recovery::policy);
        policy.max_restarts = self.max_restarts.unwrap_or(policy.max_restarts);
        policy.observe |= self.observe;
        let stop = recovery.as_ref().and_then(Recovery::stop_timeout);
        let timeouts =
            Timeouts { stall: self.stall_timeout, busy: self.busy_timeout, start: None, stop };
        if let (Some(stall), Some(busy)) = (timeouts.stall, timeouts.busy) {
            ensure!(stall <= busy, "--stall-timeout cannot be longer than --busy-timeout");
        }
        if let Some(level) = std::env::var_os(env::WATCH_LEVEL) {
            ensure!(
                ["off", "light", "full"].map(OsStr::new).contains(&&*level),
                "{} must be off, light or full",
                env::WATCH_LEVEL
            );
        }
        let rules = self.rules.as_deref().map(SiteRules::load).transpose();
        Ok(Job {
            options: Options {
                rules: rules.map_err(anyhow::Error::from_boxed)?,
                ..Options::default()
            },
            policy,
            timeouts,
            grace: self.shutdown_timeout,
            on_incident: self.on_incident.clone(),
            report: self.report.clone(),
            ..Job::default()
        })
    }
}

/// torchrun takes a number of seconds.
pub fn seconds(text: &str) -> Result<Duration, String> {
    match text.parse() {
        Ok(seconds @ 0.0..=1e9) => Ok(Duration::from_secs_f64(seconds)),
        Ok(_) => Err("write a number of seconds from 0 to a billion".into()),
        Err(_) => parse_duration(text),
    }
}

/// The flag's value, or else that of a variable which torchrun reads for it.
pub fn or_variable(flag: Option<Duration>, name: &str) -> anyhow::Result<Option<Duration>> {
    let text = std::env::var(name).ok().filter(|_| flag.is_none());
    let parsed = text.map(|text| seconds(&text).map_err(|why| anyhow!("{name}: {why}")));
    Ok(flag.or(parsed.transpose()?))
}
