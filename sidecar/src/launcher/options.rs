//! What the launcher is to start, and how.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::logs::Logs;
use super::site_rules::SiteRules;
use crate::SharedDir;

/// What to launch, and where.
#[derive(Clone, Debug)]
pub struct Config {
    /// The program of each rank, or of a launcher that starts them all, and its arguments.
    pub command: Vec<OsString>,
    /// Shared with the agent.
    pub shared: SharedDir,
    /// Where to put the plugin and the Python shim. Its file system must allow execution.
    pub assets: PathBuf,
    /// Time from a forwarded signal to SIGKILL.
    pub grace: Duration,
    /// Whether those two folders are to be removed if the launcher is killed.
    pub temporary: bool,
    /// See [`Options`].
    pub options: Options,
}

/// What the flags of `run` and `watch` say. The default is that of a pod, which has no such flags.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Whether the command runs once and gets none of torchrun's variables, as under `watch`.
    pub only_watches: bool,
    /// Whether the job can be restarted even with a budget of 0.
    pub has_free_restarts: bool,
    /// Log rules and Xid classes that extend or override the built-in ones.
    pub rules: Option<SiteRules>,
    /// The ranks' `ROLE_NAME`; `None` for `default`.
    pub role: Option<String>,
    /// Variables that all ranks get, whatever they would inherit.
    pub variables: Vec<(&'static str, String)>,
    /// Variables for each local rank, which replace the usual ones.
    pub rank_variables: Vec<Vec<(&'static str, String)>>,
    /// The CPUs that each local rank is bound to.
    pub cpus: Vec<Vec<usize>>,
    /// Signals that stop the job, besides TERM, INT, HUP and QUIT.
    pub stop_signals: Vec<i32>,
    /// Where the ranks' output goes.
    pub logs: Logs,
}

impl Options {
    /// The ranks' `ROLE_NAME`.
    pub fn role(&self) -> &str {
        self.role.as_deref().unwrap_or("default")
    }
}
