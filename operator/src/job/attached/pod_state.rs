//! One pod of an attached job, and what its status means for its ranks. Pure.

use std::sync::Arc;
use std::time::Duration;

use rankwarden_coordinator::{Lifecycle, Loss, PodSummary};
use rankwarden_protocol::{Exit, Failure, FailureOrigin, Launcher, Process, RankEvidence};

use crate::attach::{AttachedPod, ContainerExit};
use crate::job::loss::PodHealth;
use crate::nodes::Nodes;
use crate::owners::Termination;
use crate::pod;

pub struct PodState {
    pub pod: Arc<AttachedPod>,
    /// Whether the watch no longer shows it. It stays until the attempt is over.
    pub is_gone: bool,
    /// Whether we have terminated it, which the watch may have yet to show.
    pub is_terminated: bool,
    /// The attempt in its latest report.
    attempt: Option<u32>,
    /// Its container's last exit from before the ranks of that attempt started.
    earlier_exit: Option<ContainerExit>,
}

impl PodState {
    pub fn new(pod: Arc<AttachedPod>) -> Self {
        Self { pod, is_gone: false, is_terminated: false, attempt: None, earlier_exit: None }
    }

    pub fn note_report(&mut self, launcher: Launcher) {
        if self.attempt.replace(launcher.attempt) != Some(launcher.attempt) {
            self.earlier_exit = self.pod.last_exit.clone().filter(|_| !launcher.empty);
        }
    }

    pub fn is_over(&self) -> bool {
        self.is_gone || self.pod.success.is_some()
    }

    pub fn is_leaving(&self) -> bool {
        self.is_gone || self.is_terminated || self.pod.is_deleted || self.pod.is_terminated
    }

    /// Whether a restart with this `cutoff` concerns it. A pod without a node holds nothing up.
    pub fn is_old(&self, cutoff: f64) -> bool {
        self.pod.created <= cutoff
            && self.pod.node.is_some()
            && match self.pod.ownership.termination() {
                Termination::Fail | Termination::Delete => !self.is_over(),
                Termination::DeleteEvenIfEnded => !self.is_gone,
                Termination::Keep => false,
            }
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
            loss: self.loss(is_down),
            vanished_evidence: self.vanished_evidence().map(Box::new),
        }
    }

    /// How the container has exited since its ranks joined, if it has.
    fn new_exit(&self) -> Option<&ContainerExit> {
        self.pod.last_exit.as_ref().filter(|it| Some(*it) != self.earlier_exit.as_ref())
    }

    /// No rank meets a lost peer with SIGBUS, SIGSEGV or SIGKILL, unless it then fails a probe.
    fn is_own_fault(&self, last_exit: &ContainerExit) -> bool {
        last_exit.out_of_memory
            || [135, 139].contains(&last_exit.code)
            || last_exit.code == 137 && !self.pod.is_probed
    }

    fn loss(&self, is_node_down: bool) -> Option<Loss> {
        let pod = &self.pod;
        let crash = self.new_exit().filter(|it| self.is_own_fault(it)).map(|it| pod::TrainerExit {
            how: if it.out_of_memory {
                "it ran out of memory".into()
            } else {
                format!("its container ended with code {}", it.code)
            },
            code: Some(it.code),
            out_of_memory: it.out_of_memory,
        });
        let health = PodHealth {
            name: &pod.name,
            node: pod.node.as_ref(),
            is_node_down,
            is_deleted: pod.is_deleted,
            has_ended: self.is_over(),
            disruption: pod.disruption.as_ref(),
            crash: crash.as_ref().filter(|_| pod.disruption.is_none()),
        };
        // It may only have lost its label, and still be training.
        let unwatched =
            || health.unreachable(format!("pod {} is gone, or no longer watched", pod.name));
        health.loss().or_else(|| self.is_gone.then(unwatched))
    }

    /// What is known of a rank that has vanished with its container, where that is no loss.
    fn vanished_evidence(&self) -> Option<RankEvidence> {
        let code = self.new_exit().filter(|it| !self.is_own_fault(it))?.code;
        (!self.is_leaving() && self.pod.disruption.is_none()).then(|| RankEvidence {
            node: self.pod.node.clone(),
            process: Process::Exited { exit: Exit::Code(code), since: Duration::ZERO },
            failure: (code != 0)
                .then(|| Failure { origin: FailureOrigin::Launcher, ..Failure::default() }),
            ..RankEvidence::default()
        })
    }
}
