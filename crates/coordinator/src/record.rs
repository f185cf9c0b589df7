//! The part of a job's state that is stored.

use std::net::SocketAddr;

use rankwarden_protocol::Incident;

/// Where a job is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// The barrier: the attempt begins once every slot is there and holds no process.
    #[default]
    Starting,
    /// The ranks run.
    Running,
    /// The last incident is being carried out.
    Stopping,
    /// Every rank exited with 0, and they agree on what they did.
    Succeeded,
    /// The job was given up.
    Failed,
}

/// A job's decisions so far.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// See [`Phase`].
    pub phase: Phase,
    /// The current attempt, from 1.
    pub attempt: u32,
    /// Where the attempt's rank 0 listens. Each attempt has a new port.
    pub master: Option<SocketAddr>,
    /// Restarts that count against the budget.
    pub restarts_used: u32,
    /// When the first attempt began, in Unix seconds.
    pub started_at: Option<f64>,
    /// The line of code of the last stall, and how many stalls in a row were there.
    pub repeated_stall: Option<(String, u32)>,
    /// The latest incident.
    pub incident: Option<Incident>,
}

impl Default for Record {
    fn default() -> Self {
        Self {
            phase: Phase::Starting,
            attempt: 1,
            master: None,
            restarts_used: 0,
            started_at: None,
            repeated_stall: None,
            incident: None,
        }
    }
}

impl Phase {
    /// Whether the job is over.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}
