//! One pod of an attached job, and what its status means for its ranks. Pure.

use std::sync::Arc;
use std::time::Duration;

use rankwarden_coordinator::{Fate, Lifecycle, Loss, PodSummary};
use rankwarden_protocol::{Cause, Exit, Failure, FailureOrigin, Launcher, Process, RankEvidence};

use crate::attach::{Ending, Member};
use crate::nodes::Nodes;

pub struct Place {
    pub pod: Arc<Member>,
    /// Whether the watch no longer shows it. It stays until the attempt is over.
    pub is_gone: bool,
    /// Whether we have terminated it, which the watch may have yet to show.
    pub is_ended: bool,
    /// The attempt in its latest report.
    attempt: Option<u32>,
    /// Its container's last exit from before the ranks of that attempt started.
    earlier_ending: Option<Ending>,
}

impl Place {
    pub fn new(pod: Arc<Member>) -> Self {
        Self { pod, is_gone: false, is_ended: false, attempt: None, earlier_ending: None }
    }

    pub fn note_report(&mut self, launcher: Launcher) {
        if self.attempt.replace(launcher.attempt) != Some(launcher.attempt) {
            self.earlier_ending = self.pod.ending.clone().filter(|_| !launcher.empty);
        }
    }

    pub fn is_over(&self) -> bool {
        self.is_gone || self.pod.success.is_some()
    }

    pub fn is_leaving(&self) -> bool {
        self.is_gone || self.is_ended || self.pod.is_deleted || self.pod.is_ended
    }

    /// Whether a restart with this `cutoff` concerns it. A pod without a node holds nothing up.
    pub fn is_old(&self, cutoff: f64) -> bool {
        self.pod.created <= cutoff && self.pod.node.is_some() && !self.is_over()
    }

    /// `cutoff` is that of a restart under way.
    pub fn summary(&self, nodes: &Nodes, cutoff: Option<f64>) -> PodSummary {
        let is_down = nodes.get(self.pod.node.as_ref()).is_some_and(|node| node.is_down);
        let lifecycle = if self.is_over() {
            Lifecycle::Ended
        } else if is_down && self.pod.is_deleted {
            Lifecycle::Abandoned
        } else if self.is_leaving() {
            Lifecycle::Terminating
        } else {
            Lifecycle::Live
        };
        PodSummary {
            lifecycle,
            has_running_agent: self.pod.is_running && self.pod.has_agent,
            blocks_restart: cutoff.is_some_and(|it| self.is_old(it))
                && !(is_down && self.is_leaving()),
            loss: self.loss(nodes),
            vanished_evidence: self.vanished_evidence().map(Box::new),
        }
    }

    /// How the container has ended since its ranks joined, if it has.
    fn new_ending(&self) -> Option<&Ending> {
        self.pod.ending.as_ref().filter(|it| Some(*it) != self.earlier_ending.as_ref())
    }

    /// No rank meets a lost peer with SIGBUS, SIGSEGV or SIGKILL, unless it then fails a probe.
    fn is_own_fault(&self, ending: &Ending) -> bool {
        ending.out_of_memory
            || [135, 139].contains(&ending.code)
            || ending.code == 137 && !self.pod.is_probed
    }

    fn loss(&self, nodes: &Nodes) -> Option<Loss> {
        let (pod, name) = (&self.pod, &self.pod.name);
        let down = nodes.get(pod.node.as_ref()).filter(|node| node.is_down && !self.is_over());
        let fate = if self.is_over() { Fate::Gone } else { Fate::Leaving };
        let unreachable = Fate::Unreachable { evicted: pod.is_deleted };
        let ending = self.new_ending().filter(|it| self.is_own_fault(it));
        let taken = |detail, fate| (Cause::Preempted, detail, fate);
        let (cause, detail, fate) = match (down, &pod.disruption, ending) {
            (Some(node), ..) => {
                taken(format!("node {} of pod {name} does not answer", node.name), unreachable)
            }
            (_, Some(reason), _) => taken(format!("pod {name} was evicted ({reason})"), fate),
            _ if pod.is_deleted => taken(format!("pod {name} was deleted"), fate),
            (.., Some(it)) if it.out_of_memory => {
                (Cause::OutOfMemory, format!("pod {name} ran out of memory"), Fate::Gone)
            }
            (.., Some(Ending { code, .. })) => (
                Cause::Crashed,
                format!("the container of pod {name} ended with code {code}"),
                Fate::Gone,
            ),
            // It may only have lost its label, and be training on.
            _ if self.is_gone => {
                taken(format!("pod {name} is gone, or no longer watched"), unreachable)
            }
            _ => return None,
        };
        let exit_code = ending.map(|it| it.code).filter(|_| cause != Cause::Preempted);
        Some(Loss { cause, detail, node: pod.node.clone(), fate, exit_code })
    }

    /// What is known of a rank that has vanished with its container, where that is no loss.
    fn vanished_evidence(&self) -> Option<RankEvidence> {
        let code = self.new_ending().filter(|it| !self.is_own_fault(it))?.code;
        (!self.is_leaving() && self.pod.disruption.is_none()).then(|| RankEvidence {
            node: self.pod.node.clone(),
            process: Process::Exited { exit: Exit::Code(code), since: Duration::ZERO },
            failure: (code != 0)
                .then(|| Failure { origin: FailureOrigin::Launcher, ..Failure::default() }),
            ..RankEvidence::default()
        })
    }
}
