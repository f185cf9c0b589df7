//! What a sidecar and the coordinator say to each other.
//!
//! Both messages describe a whole state, not a change, so either may be lost or repeated.
//!
//! Running pods keep their binary when the operator is upgraded. So that their jobs can still end,
//! a part of each message is the same in every version. Its items are marked "Stable".

use std::fmt;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::evidence::millis;
use crate::{Incident, PairTest, Rank, RankEvidence, Rescue, RescueOrder, Slot, TestReport};

/// The version of [`Report`] and [`Directive`] that this program speaks.
pub const PROTOCOL_VERSION: Version = Version(2);

/// Grows when a field changes its meaning. A field that changes its type gets a new name too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u32);

impl Default for Version {
    fn default() -> Self {
        PROTOCOL_VERSION
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// One slot's state, from its agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Stable.
    pub version: Version,
    /// The slot's launcher, if the agent can reach it. Stable.
    #[serde(default)]
    pub launcher: Option<Launcher>,
    /// The ranks of the launcher's attempt. Their `rank` and `process` are stable.
    #[serde(default)]
    pub ranks: Vec<RankEvidence>,
    /// Grows with each report of a pod, so that a repeated report is recognised. Stable.
    pub sequence: u64,
    /// Identifies the boot of the node. `sequence` starts again after a reboot. Stable.
    #[serde(default)]
    pub boot: u64,
    /// The latest incident whose evidence the agent has dealt with; number 0 for none.
    #[serde(default)]
    pub saved_bundle: BundleId,
    /// Set if `ranks` were started by the slot's own command, and are not those of a [`Plan`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub discovered: Option<DiscoveredRanks>,
    /// The launcher's latest test.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub test: Option<TestReport>,
    /// Where the launcher's attempt has resumed, if its script is protected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rescue: Option<Rescue>,
}

/// The ranks that a slot's own command has started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DiscoveredRanks {
    /// The world size of the ranks of the [attempt](Launcher::attempt).
    pub world_size: u32,
    /// Those that ended with no known exit status, as when their container is killed.
    pub vanished: Vec<Rank>,
    /// The world size of the ranks that have started since, and belong to no attempt yet.
    pub pending: Option<u32>,
    /// Whether any pending rank still runs.
    pub pending_run: bool,
    /// Whether ranks have failed, but their command still runs and may deal with that itself. No
    /// verdict on ranks is acted on meanwhile.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub command_may_recover: bool,
}

/// A launcher's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Launcher {
    /// The latest attempt that it started; 0 for none.
    pub attempt: u32,
    /// Whether no process of that attempt, or of a test, is left.
    pub empty: bool,
    /// Whether it was told by a signal to end.
    pub terminating: bool,
    /// Whether it delays a stop, because a rank is writing a checkpoint or saving its state.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub awaits_checkpoint: bool,
    /// A free port that none of its recent attempts or tests used. Set while it runs no ranks.
    pub free_port: Option<u16>,
}

/// What a slot should be doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Directive {
    /// Stable.
    pub version: Version,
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
    /// With an order to stop, if another attempt follows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rescue: Option<RescueOrder>,
}

/// Identifies the saved evidence of an incident or a dump. Later bundles of a kind compare greater.
///
/// It is displayed as its folder's name, such as `incident-3`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct BundleId {
    /// What it is of.
    pub kind: BundleKind,
    /// The number of that incident or dump, from 1.
    pub number: u32,
    /// Whether the ranks are stopped for it. An incident that first left them running is saved
    /// again, into the same folder, when it comes to stop them.
    pub stops_ranks: bool,
}

/// Why evidence is saved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BundleKind {
    /// For an incident.
    #[default]
    Incident,
    /// While the job goes on, usually on request.
    Dump,
}

impl BundleId {
    /// The bundle of an incident.
    pub fn of(incident: &Incident) -> Self {
        let stops_ranks = incident.stops_ranks();
        Self { kind: BundleKind::Incident, number: incident.number, stops_ranks }
    }

    /// The bundle of the dump with this number.
    pub fn dump(number: u32) -> Self {
        Self { kind: BundleKind::Dump, number, stops_ranks: false }
    }

    /// The bundle in the folder with this name.
    pub fn from_folder(name: &str) -> Option<Self> {
        let (kind, number) = name.split_once('-')?;
        let mut kinds = [BundleKind::Incident, BundleKind::Dump].into_iter();
        let kind = kinds.find(|it| it.name() == kind)?;
        Some(Self { kind, number: number.parse().ok()?, stops_ranks: false })
    }
}

impl fmt::Display for BundleId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}-{}", self.kind.name(), self.number)
    }
}

impl BundleKind {
    /// As users know it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Incident => "incident",
            Self::Dump => "dump",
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
    /// End the ranks of this attempt or an earlier one. Stable, apart from `how` and `is_last`.
    Stop {
        /// The attempt.
        attempt: u32,
        /// Time from SIGTERM to SIGKILL.
        #[serde(with = "millis")]
        grace: Duration,
        /// How to treat the ranks.
        #[serde(default)]
        how: StopKind,
        /// Whether the job ends with it, so that no restart waits for the ranks to be gone.
        #[serde(default)]
        is_last: bool,
    },
    /// The job is over: end what is left and exit. Stable.
    Exit {
        /// Whether the job finished.
        success: bool,
    },
    /// In a pod that has no launcher of ours: take the pending ranks as the ranks of this attempt.
    Watch {
        /// The attempt.
        attempt: u32,
    },
    /// Run this test, unless ranks run or it or a later one was started before. An order to run
    /// or stop ranks ends it.
    Test(PairTest),
    /// Change nothing. Stable.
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
    /// This slot's place among those of the attempt.
    pub slot: Slot,
    /// How many slots the attempt has.
    pub slots: u32,
    /// The lowest rank of this slot.
    pub first_rank: Rank,
    /// How many ranks this slot has.
    pub local_world_size: u32,
    /// How many ranks the job has.
    pub world_size: u32,
    /// Where rank 0 listens.
    pub master: SocketAddr,
    /// The job's restart budget, which scripts can read from torchrun's variables.
    #[serde(default)]
    pub max_restarts: u32,
}

impl Plan {
    /// This slot's ranks.
    pub fn ranks(&self) -> Range<Rank> {
        self.first_rank..self.first_rank + self.local_world_size
    }

    /// How many ranks the job has.
    pub fn world_size(&self) -> u32 {
        self.world_size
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
        let text = r#"{"version": 2, "order": {"kind": "hold", "for": 9}, "colour": "red"}"#;
        assert_eq!(serde_json::from_str::<Directive>(text).unwrap().order, Order::Wait);
    }

    #[test]
    fn a_bundle_is_named_by_its_kind_and_number_and_is_newer_once_it_stops_the_ranks() {
        let stopping = Incident { number: 3, ..Incident::default() };
        let observed =
            |number| BundleId::of(&Incident { number, observed: true, ..stopping.clone() });
        assert!(
            [BundleId::default(), observed(3), BundleId::of(&stopping), observed(4)]
                .is_sorted_by(|a, b| a < b)
        );
        assert_eq!(BundleId::of(&stopping).to_string(), "incident-3");
        assert_eq!(
            ["incident-3", "dump-2", "dump-x", "attempt-1"].map(BundleId::from_folder),
            [Some(observed(3)), Some(BundleId::dump(2)), None, None]
        );
    }

    #[test]
    fn a_report_tolerates_missing_and_unknown_parts() {
        let text = r#"{"version": 2, "sequence": 1, "gpus": [], "ranks": [
            {"rank": 3, "process": {"state": "exited", "exit": {"signal": 9}, "since": 20}},
            {"rank": 4, "process": {"state": "swapped-out"}}]}"#;
        let report: Report = serde_json::from_str(text).unwrap();
        assert_eq!(report.ranks[0].process.exit(), Some(Exit::Signal(9)));
        assert_eq!(report.ranks[1].process, Process::Unknown);
    }
}
