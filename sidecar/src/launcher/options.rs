//! What torchrun's flags say about how ranks are started.

use super::logs::Logs;

/// The default is that of a pod, which has no such flags.
#[derive(Clone, Debug, Default)]
pub struct Options {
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
