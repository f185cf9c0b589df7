//! The part of a job's state that is stored.

use std::net::SocketAddr;
use std::time::Duration;

use educe::Educe;
use rankwarden_protocol::{Incident, Rank, Rescue, Slot};
use serde::{Deserialize, Serialize};

/// Where a job is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// The barrier: the attempt begins once every slot is there and holds no process.
    #[default]
    Starting,
    /// The ranks run.
    Running,
    /// The ranks are being stopped.
    Stopping,
    /// No ranks run, and the job's nodes are being tested.
    Checking,
    /// The job has given its slots up for now.
    Suspended,
    /// Every rank finished, and they agree on what they did.
    Succeeded,
    /// The job was given up.
    Failed,
}

/// Why the job is in its phase. The names are shown to users, and stay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    /// It has yet to start.
    #[default]
    Created,
    /// An attempt has begun.
    AttemptStarted,
    /// The latest incident is unresolved, and only observed.
    Observing,
    /// The latest incident is unresolved, and a rule holds the job.
    Holding,
    /// It went on after an incident that was observed or held.
    Recovered,
    /// It is restarted for the latest incident.
    Restarting,
    /// A user has asked for a restart.
    RestartRequested,
    /// It is restarted to take in more slots.
    Resizing,
    /// It was asked to give its slots up.
    Suspended,
    /// It was asked to go on.
    Resumed,
    /// Every rank exited with 0.
    Finished,
    /// Every rank did its work, and some hung on their way out.
    HungInShutdown,
    /// It was active for longer than it may be.
    DeadlineExceeded,
    /// A rule says to fail.
    FailedByRule,
    /// A restart would not help.
    NotRecoverable,
    /// The same error came at the same place again, and the job got no further.
    RepeatedError,
    /// Its restarts are spent.
    ReachedMaxRestarts,
    /// Its free restarts are spent.
    ReachedMaxFreeRestarts,
    /// It was only observed, and its ranks have failed.
    RanksFailed,
    /// Its ranks have ended, and it is for their owner to start others.
    RanksEnded,
    /// Its pods can never be created.
    InvalidPod,
}

/// A job's decisions so far.
#[derive(Clone, Debug, Educe, PartialEq, Serialize, Deserialize)]
#[educe(Default)]
pub struct Record {
    /// See [`Phase`].
    pub phase: Phase,
    /// See [`Reason`].
    pub reason: Reason,
    /// The current attempt, from 1.
    #[educe(Default = 1)]
    pub attempt: u32,
    /// Where the attempt's rank 0 listens, once it has begun. Each attempt has a new port.
    pub master: Option<SocketAddr>,
    /// How many ranks the attempt has, if the job is restarted by its owner.
    pub world_size: Option<u32>,
    /// The slots of the latest attempt that began, in the order of their ranks. `None` for all slots.
    pub members: Option<Vec<Slot>>,
    /// When the first attempt began, in Unix seconds.
    pub started_at: Option<f64>,
    /// Since when the job has been neither suspended nor queued, in Unix seconds.
    pub active_since: Option<f64>,
    /// What its past adds to the next decision.
    pub history: RestartHistory,
    /// The latest incident.
    pub incident: Option<Incident>,
    /// The nodes that it blames, until their quarantine is [decided](Record::with_quarantine_decisions).
    pub blamed_nodes: Vec<String>,
    /// That decision, in words.
    pub quarantine_decision: Option<String>,
    /// The slots that need another pod, sorted. One that an attempt leaves out stays here until that ends.
    pub moving: Vec<Slot>,
    /// The nodes that its new pods keep off, oldest first.
    pub avoided: Vec<Avoided>,
    /// The id of the latest request to restart that was served.
    pub restarted_for: Option<String>,
    /// The latest dump.
    pub dump: Option<Dump>,
    /// The latest check of its nodes.
    pub node_check: Option<NodeCheck>,
    /// The latest node that it has left for being slow.
    pub slow_node: Option<SlowNode>,
    /// The ranks that were slow on two nodes, and are not moved again. Sorted.
    pub slow_ranks: Vec<Rank>,
    /// Where its protected script has last resumed.
    pub rescue: Option<Rescue>,
}

/// One check of a job's nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeCheck {
    /// Its place among the job's checks, from 1.
    pub number: u32,
    /// See [`CheckTrigger`].
    pub trigger: CheckTrigger,
    /// See [`CheckOutcome`].
    pub outcome: CheckOutcome,
    /// The result in words; empty while it is pending.
    pub summary: String,
    /// The bad nodes.
    pub nodes: Vec<String>,
}

/// Why nodes are checked. The names are shown to users, and stay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum CheckTrigger {
    /// A user has asked for it with a restart.
    #[default]
    Request,
    /// The job has yet to start.
    Preflight,
    /// It has had a second fault that no node was blamed for.
    RepeatedFault,
    /// Only the spares were tested, while the job ran.
    IdleSpare,
}

/// What a check has found. The names are shown to users, and stay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CheckOutcome {
    /// It has not ended.
    #[default]
    Pending,
    /// Every node passed.
    Passed,
    /// A few nodes failed where others passed.
    BadNode,
    /// Many nodes failed.
    Fabric,
    /// Some tests failed or did not run, and that singles out no node.
    Inconclusive,
}

/// A node that a job has left for being slow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowNode {
    /// Its name.
    pub node: String,
    /// The stragglers on it, sorted.
    pub ranks: Vec<Rank>,
    /// See [`SlowNodeState`].
    pub state: SlowNodeState,
}

/// What the move off a slow node has shown. The names are shown to users, and stay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SlowNodeState {
    /// Nothing yet.
    #[default]
    Replaced,
    /// The ranks are no longer slow.
    Confirmed,
    /// They are slow on their new node too.
    Cleared,
}

/// What a job's past adds to the next decision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RestartHistory {
    /// Whether the current attempt has made sustained progress. That resets the next five fields.
    pub sustained: bool,
    /// Restarts that count against the budget.
    pub restarts: u32,
    /// Restarts that do not.
    pub free_restarts: u32,
    /// Faults that a bad node could explain, since the last check of the nodes.
    pub unexplained_faults: u32,
    /// The error that ended the last attempt, with its place and how far the attempt had come.
    pub last_error: Option<String>,
    /// The node of the last fault.
    pub last_node: Option<String>,
    /// The line of code of the last stall, and how many stalls in a row were there.
    pub repeated_stall: Option<(String, u32)>,
    /// The longest recent pause that the job came back from, if that lengthens a deadline.
    pub longest_pause: Duration,
    /// Whether an attempt has come past its start-up, which shows that the job can work.
    pub has_trained: bool,
}

/// A node that a job's new pods keep off.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Avoided {
    /// Its name.
    pub node: String,
    /// Whether a pod should rather wait than run there.
    pub is_required: bool,
    /// In Unix seconds.
    pub until: f64,
}

/// Evidence that was saved while the job went on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dump {
    /// That of the latest request that was served; empty if there was none.
    pub id: String,
    /// The verdict at that moment, with the dump's number. It is no incident of the job.
    pub incident: Incident,
}

impl Dump {
    /// What the incident of every dump has in common.
    pub fn incident(attempt: u32, unix: f64) -> Incident {
        let decision = "The evidence is saved, and the job keeps running.";
        Incident {
            observed: true,
            ..Incident::immediate(Default::default(), decision, attempt, unix)
        }
    }
}

impl Record {
    /// The same, in another phase.
    pub fn enter(&self, phase: Phase, reason: Reason) -> Self {
        let ends_attempt = self.phase == Phase::Running && phase != Phase::Running;
        let moving = if ends_attempt { Vec::new() } else { self.moving.clone() };
        Self { phase, reason, moving, ..self.clone() }
    }

    /// The barrier of the next attempt. An attempt that never began keeps its number.
    pub(crate) fn next_attempt(&self, reason: Reason) -> Self {
        Self {
            attempt: self.attempt + u32::from(self.master.is_some()),
            master: None,
            history: self.history.carried_over(),
            ..self.enter(Phase::Starting, reason)
        }
    }

    /// Whether the latest attempt began without this slot.
    pub fn leaves_out(&self, slot: Slot) -> bool {
        self.members.as_ref().is_some_and(|members| !members.contains(&slot))
    }

    /// The barrier that follows a stop or a check. After an incident the attempt always has a new number.
    pub(crate) fn after_stop(&self) -> Self {
        let next = self.next_attempt(self.reason);
        let is_spent = self.incident.as_ref().is_some_and(|it| it.attempt == self.attempt);
        if is_spent { Self { attempt: self.attempt + 1, ..next } } else { next }
    }

    /// The nodes that a new pod must keep off at `now`, in Unix seconds.
    pub fn required_avoided(&self, now: f64) -> impl Iterator<Item = &Avoided> {
        self.avoided.iter().filter(move |it| it.is_required && it.until > now)
    }

    /// The incident for which the ranks are left as they are.
    pub fn open_incident(&self) -> Option<&Incident> {
        let is_open = matches!(self.reason, Reason::Observing | Reason::Holding);
        self.incident.as_ref().filter(|_| is_open)
    }
}

impl RestartHistory {
    /// What still counts at the end of the current attempt.
    pub(crate) fn carried_over(&self) -> Self {
        let Self { repeated_stall, longest_pause, has_trained, .. } = self.clone();
        if self.sustained {
            Self { repeated_stall, longest_pause, has_trained, ..Self::default() }
        } else {
            self.clone()
        }
    }
}

impl Phase {
    /// Whether the job is over.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}
