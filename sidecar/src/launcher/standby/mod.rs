//! Standby: the next attempt's interpreters, started while this attempt runs.
//!
//! ```text
//! rank ──what it imports──▶ journal ──▶ standby ◀──warm, release── launcher
//! ```
//!
//! A standby is the rank's own command, which `shim/_rankwarden/standby.py` holds in Python's
//! start-up. It has all the variables of the attempt that is expected next, but for the master's
//! address. The slowest rank sets the pace of a restart, so the pool is used whole or not at all.

mod pool;
mod rules;

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use rankwarden_protocol::{Plan, Rank};
use tokio::time::Instant;

use self::pool::StandbyPool;
use super::attempt::Attempt;
use super::output::Output;
use super::{Config, assets, command};
use crate::sleep_until;

/// Tells the shim its part. The rank's children do not inherit it.
const ROLE: &str = "RANKWARDEN_STANDBY_ROLE";
/// A new attempt has the machine to itself for this long.
const HEAD_START: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub struct Standby {
    /// `None` if standby is off.
    journals: Option<Journals>,
    /// The attempt to prepare, and when to look at the journals again.
    expected: Option<(Plan, Instant)>,
    /// It stays after its dismissal, until its processes are gone.
    pool: Option<StandbyPool>,
    has_said_no_restarts: bool,
}

/// Where the ranks write down their imports, and of which packages.
struct Journals {
    folder: PathBuf,
    packages: String,
}

impl Journals {
    /// The value of [`ROLE`]. Only a standby has a `line`.
    fn role(&self, rank: Rank, line: Option<i32>) -> OsString {
        let line = line.map(|fd| fd.to_string()).unwrap_or_default();
        let mut role = OsString::from(format!("{line}:{}:", self.packages));
        role.push(self.folder.join(rank.to_string()));
        role
    }

    /// `None` unless every rank has one. That shows that the shim runs under this command: without
    /// it, nothing would hold a standby back.
    fn lengths(&self, plan: &Plan) -> Option<Vec<u64>> {
        let length = |rank: Rank| Some(self.folder.join(rank.to_string()).metadata().ok()?.len());
        plan.ranks().map(length).collect()
    }
}

impl Standby {
    /// `modules` are imported besides PyTorch; `None` switches standby off.
    pub fn new(config: &Config, modules: Option<&[String]>) -> Self {
        let journals = modules.and_then(|modules| {
            let is_launcher = command::is_launcher(&config.command);
            if let Some(why) = rules::refusal(&config.command, is_launcher) {
                tracing::warn!("there will be no standby: {why}");
                return None;
            }
            Some(Journals { folder: config.shared.journals(), packages: rules::packages(modules) })
        });
        Self { journals, expected: None, pool: None, has_said_no_restarts: false }
    }

    /// Starts an attempt: with the pool if that is fit for it, and otherwise with new processes.
    pub fn start(&mut self, config: &Config, plan: Plan) -> Attempt {
        let Some(journals) = &self.journals else {
            return Attempt::start(config, plan, Output::default, |_, _| Ok(()));
        };
        let was_expected = self.expected.take().is_some();
        if plan.max_restarts > 0 || config.options.has_free_restarts {
            let next = Plan { attempt: plan.attempt + 1, ..plan };
            self.expected = Some((next, Instant::now() + HEAD_START));
        } else if !std::mem::replace(&mut self.has_said_no_restarts, true) {
            tracing::warn!(
                "there will be no standby: no restarts are allowed (--max-restarts, or \
                 recovery.maxRestarts)"
            );
        }
        if let Some(pool) = self.pool.take_if(|pool| pool.is_fit_for(&plan)) {
            tracing::info!("attempt {} starts from standby", plan.attempt);
            return pool.release(&plan);
        }
        if was_expected {
            tracing::info!("no standby is ready for attempt {}", plan.attempt);
        }
        if let Some(pool) = &mut self.pool {
            pool.dismiss();
        }
        let _ = fs::remove_dir_all(&journals.folder);
        let _ = fs::create_dir_all(&journals.folder);
        Attempt::start(config, plan, Output::default, |rank, reaper| {
            reaper.env(ROLE, journals.role(rank, None));
            Ok(())
        })
    }

    /// Ends the pool, and starts none before the next attempt.
    pub fn dismiss(&mut self) {
        self.expected = None;
        if let Some(pool) = &mut self.pool {
            pool.dismiss();
        }
    }

    /// Whether no process of a pool is left.
    pub fn is_empty(&self) -> bool {
        self.pool.as_ref().is_none_or(|pool| pool.attempt.is_empty())
    }

    pub fn reapers(&self) -> Vec<u32> {
        self.pool.as_ref().map(|pool| pool.attempt.reapers()).unwrap_or_default()
    }

    /// Waits for one thing to happen, and deals with it. Safe to cancel.
    pub async fn advance(&mut self, config: &Config, other_reapers: &[u32]) {
        let news = async {
            match &mut self.pool {
                Some(pool) => pool.advance(other_reapers).await,
                None => std::future::pending().await,
            }
        };
        let news = tokio::select! {
            news = news => news,
            () = sleep_until(self.expected.map(|(_, look_at)| look_at)) => Ok(()),
        };
        self.pool.take_if(|pool| pool.is_dismissed() && pool.attempt.is_empty());
        if let Err(why) = news.and_then(|()| self.prepare(config)) {
            tracing::warn!("the next attempt will start without standby: {why}");
            self.dismiss();
        }
    }

    fn prepare(&mut self, config: &Config) -> Result<(), String> {
        let (Some(journals), Some((plan, look_at))) = (&self.journals, &mut self.expected) else {
            return Ok(());
        };
        let is_at_work = self.pool.as_ref().is_some_and(|pool| !pool.is_dismissed());
        if !is_at_work && Instant::now() < *look_at {
            return Ok(());
        }
        *look_at = Instant::now() + LOOK_EVERY;
        let Some(lengths) = journals.lengths(plan).filter(|all| all.iter().any(|it| *it > 0))
        else {
            return Ok(());
        };
        if self.pool.is_none() && !assets::is_whole(&config.assets) {
            return Err(format!("files are missing from {}", config.assets.display()));
        }
        self.pool.get_or_insert_with(|| StandbyPool::start(config, *plan, journals)).warm(&lengths)
    }
}
