//! What the registry tells the agent. Times are seconds of the node's monotonic clock.

use std::path::PathBuf;
use std::time::Duration;

use rankwarden_protocol::{DiscoveredRanks, Exit, FailureOrigin, Rank};

use crate::link::Location;

/// The ranks of this slot.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub ranks: Vec<RankProcess>,
    /// `None` if they are the ranks of the plan.
    pub discovered: Option<DiscoveredRanks>,
    /// Whether the command that started them runs, and gets to deal with their failures first.
    pub command_handles_failures: bool,
    /// The port of their rendezvous, if they have told it.
    pub master_port: Option<u16>,
}

/// What is known of one rank's process.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RankProcess {
    pub rank: Rank,
    /// Its folder.
    pub dir: PathBuf,
    pub location: Location,
    /// In the trainer's namespace.
    pub pid: Option<u32>,
    /// Whether no process is known to be this rank. Its folder may then hold any rank's files.
    pub is_placeholder: bool,
    /// Whether the command has nothing more to do after this process.
    pub is_last_step: bool,
    /// Whether its output is known apart from the other ranks'.
    pub has_own_output: bool,
    /// How it ended by itself, and how long ago.
    pub exit: Option<(Exit, Duration)>,
    /// Whose exit that is.
    pub exit_origin: FailureOrigin,
    /// When its parent began to end it. What it has done since is no evidence.
    pub terminated_at: Option<f64>,
    /// For a registered rank: the time up to which `terminated_at` is known.
    pub known_until: Option<f64>,
    /// The end of the file that its launcher sent its standard error to, once it has failed.
    pub logged_output: Option<String>,
    /// Why our launcher could not start it. That is not the rank's fault.
    pub start_error: Option<String>,
}

impl RankProcess {
    pub fn has_failed(&self) -> bool {
        self.exit.is_some_and(|(exit, _)| exit != Exit::SUCCESS)
    }

    /// Makes it stand for the whole command, which has ended as in `exit`, or runs on.
    pub(super) fn stand_for_command(&mut self, exit: Option<(Exit, Duration)>) {
        *self = Self {
            rank: self.rank,
            dir: std::mem::take(&mut self.dir),
            is_placeholder: self.is_placeholder,
            exit,
            exit_origin: FailureOrigin::Launcher,
            ..Self::default()
        };
    }
}
