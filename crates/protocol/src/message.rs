//! What a sidecar and the coordinator say to each other.
//!
//! Both messages describe a whole state, not a change, so either may be lost or repeated.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::evidence::millis;
use crate::{Incident, Rank, RankEvidence, Slot};

/// The version of [`Report`] and [`Directive`]. It grows when a field changes its meaning.
pub const PROTOCOL_VERSION: u32 = 1;

/// One slot's state, from its agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// See [`PROTOCOL_VERSION`].
    pub version: u32,
    /// The slot's launcher, if the agent can reach it.
    #[serde(default)]
    pub launcher: Option<Launcher>,
    /// The ranks of the launcher's attempt.
    #[serde(default)]
    pub ranks: Vec<RankEvidence>,
    /// Grows with each report of a pod, so that a repeated one is known. 0 if the agent keeps none.
    #[serde(default)]
    pub sequence: u64,
    /// Tells one boot of the node from the next, after which `sequence` starts again.
    #[serde(default)]
    pub boot: u64,
    /// The [mark](Incident::mark) of the latest incident that the agent has dealt with. An agent
    /// that leaves it out knows no [`Save`], and learns of incidents from [`Order::Stop`].
    #[serde(default)]
    pub saved: Option<u32>,
    /// In a pod that has no launcher of ours: the ranks that were found in it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seating: Option<Seating>,
}

/// The ranks that a pod's own command has started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Seating {
    /// The size of the job that the ranks of the [attempt](Launcher::attempt) belong to.
    pub world_size: u32,
    /// Those of them that have ended without a word, as when their container is killed.
    pub vanished: Vec<Rank>,
    /// The size of the job of the ranks that have started since, and belong to no attempt yet.
    pub newcomers: Option<u32>,
    /// Whether any of those still runs.
    pub newcomers_run: bool,
}

/// A launcher's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Launcher {
    /// The latest attempt that it started; 0 for none.
    pub attempt: u32,
    /// Whether no process of that attempt is left.
    pub empty: bool,
    /// Whether it was told by a signal to end.
    pub terminating: bool,
    /// Whether it delays a stop, because a rank is writing a checkpoint.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub awaits_checkpoint: bool,
    /// A free port that none of its recent attempts used.
    pub free_port: Option<u16>,
}

/// What a slot should be doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Directive {
    /// See [`PROTOCOL_VERSION`].
    pub version: u32,
    /// The order for the launcher.
    pub order: Order,
    /// Costly evidence to put in the next reports.
    #[serde(default)]
    pub wants: Wants,
    /// Evidence to save before the order is handed on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub save: Option<Box<Save>>,
    /// Evidence that a user has asked for. Its incident has the dump's number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dump: Option<Box<Save>>,
}

/// What a slot's saved files are of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Filing {
    /// The incident with this [mark](Incident::mark).
    Incident(u32),
    /// The dump with this number.
    Dump(u32),
}

impl Filing {
    const DUMP: u32 = 1 << 31;

    /// As it travels.
    pub fn code(self) -> u32 {
        match self {
            Self::Incident(mark) => mark,
            Self::Dump(number) => number | Self::DUMP,
        }
    }

    /// The reverse of [`Filing::code`].
    pub fn of(code: u32) -> Self {
        if code < Self::DUMP { Self::Incident(code) } else { Self::Dump(code - Self::DUMP) }
    }

    /// Its kind and its number, as users know them.
    pub fn name(self) -> (&'static str, u32) {
        match self {
            Self::Incident(mark) => ("incident", mark / 2),
            Self::Dump(number) => ("dump", number),
        }
    }
}

/// A request to save a slot's evidence.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Save {
    /// Of what.
    pub incident: Incident,
    /// Whether to send it to the operator too.
    pub upload: bool,
}

/// An order for a launcher.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Order {
    /// Start this attempt, unless it or a later one was started before.
    Run(Plan),
    /// End the ranks of this attempt or an earlier one.
    Stop {
        /// The attempt.
        attempt: u32,
        /// Time from SIGTERM to SIGKILL.
        #[serde(with = "millis")]
        grace: Duration,
        /// How to treat the ranks.
        #[serde(default)]
        how: StopKind,
        /// Why, for an agent that knows no [`Save`].
        #[serde(default)]
        incident: Option<Box<Incident>>,
    },
    /// The job is over: end what is left and exit.
    Exit {
        /// Whether the job finished.
        success: bool,
    },
    /// In a pod that has no launcher of ours: take the newcomers as the ranks of this attempt.
    Watch {
        /// The attempt.
        attempt: u32,
    },
    /// Change nothing.
    #[default]
    #[serde(other)]
    Wait,
}

/// Why ranks are stopped, as far as that changes how.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StopKind {
    /// No collective can finish any more. A checkpoint that is being written may finish before
    /// SIGTERM, and a rank that is blocked gets no grace period.
    Fault,
    /// The work is done. Ranks are killed, and what they have left running stays.
    Finished,
    /// All ranks get SIGTERM together and the whole grace period, so that they can save together.
    #[default]
    #[serde(other)]
    Planned,
}

/// One slot's part in one attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// The attempt, from 1.
    pub attempt: u32,
    /// This slot.
    pub slot: Slot,
    /// How many slots the job has.
    pub slots: u32,
    /// How many ranks each has.
    pub ranks_per_slot: u32,
    /// Where rank 0 listens.
    pub master: SocketAddr,
    /// The job's restart budget, which scripts can read from torchrun's variables.
    #[serde(default)]
    pub max_restarts: u32,
}

impl Plan {
    /// This slot's ranks.
    pub fn ranks(&self) -> Range<Rank> {
        self.slot * self.ranks_per_slot..(self.slot + 1) * self.ranks_per_slot
    }

    /// How many ranks the job has.
    pub fn world_size(&self) -> u32 {
        self.slots * self.ranks_per_slot
    }
}

/// Evidence that is gathered only on request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Wants {
    /// The stacks of these ranks.
    pub stacks: Vec<Rank>,
    /// The recent collectives of the communicators with these ids.
    pub histories: Vec<String>,
    /// How long every rank's latest collectives took.
    pub times: bool,
    /// What every rank's latest output says.
    pub output: bool,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Exit, Process};

    #[test]
    fn a_directive_from_a_later_release_changes_nothing() {
        let text = r#"{"version": 1, "order": {"kind": "hold", "for": 9}, "colour": "red"}"#;
        assert_eq!(serde_json::from_str::<Directive>(text).unwrap().order, Order::Wait);
    }

    #[test]
    fn a_report_tolerates_missing_and_unknown_parts() {
        let text = r#"{"version": 1, "gpus": [], "ranks": [
            {"rank": 3, "process": {"state": "exited", "exit": {"signal": 9}, "since": 20}},
            {"rank": 4, "process": {"state": "swapped-out"}}]}"#;
        let report: Report = serde_json::from_str(text).unwrap();
        assert_eq!(report.ranks[0].process.exit(), Some(Exit::Signal(9)));
        assert_eq!(report.ranks[1].process, Process::Unknown);
    }
}
