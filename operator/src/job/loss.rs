//! When a job has lost a pod, whoever owns it. Pure.

use rankwarden_coordinator::{Fate, Loss};
use rankwarden_protocol::Cause;

use crate::pod::{Disruption, TrainerExit};

/// What Kubernetes says of a pod.
pub struct PodHealth<'a> {
    pub name: &'a str,
    pub node: Option<&'a String>,
    pub is_node_down: bool,
    pub is_deleted: bool,
    /// Whether the container with its ranks has ended for good.
    pub has_ended: bool,
    /// See [`disruption`](crate::pod::disruption).
    pub disruption: Option<&'a Disruption>,
    /// The end of that container, if the pod itself is to blame for it.
    pub crash: Option<&'a TrainerExit>,
}

impl PodHealth<'_> {
    pub fn loss(&self) -> Option<Loss> {
        let name = self.name;
        // An eviction that has only been announced may yet be called off.
        let disruption = self.disruption.filter(|_| self.is_deleted || self.has_ended);
        if let Some(node) = self.node.filter(|_| self.is_node_down && !self.has_ended) {
            Some(self.unreachable(format!("node {node} of pod {name} does not answer")))
        } else if let Some(Disruption { evictor, description }) = disruption {
            let place = self.node.map(|node| format!(" from {node}")).unwrap_or_default();
            let loss = self.preempted(format!("pod {name} was evicted{place} {description}"));
            Some(Loss { evicted_by: Some(*evictor), ..loss })
        } else if self.is_deleted {
            Some(self.preempted(format!("pod {name} was deleted")))
        } else {
            let TrainerExit { how, code, out_of_memory } = self.crash?;
            Some(Loss {
                cause: if *out_of_memory { Cause::OutOfMemory } else { Cause::Crashed },
                detail: format!("pod {name} failed: {how}"),
                node: self.node.cloned(),
                fate: Fate::Gone,
                exit_code: *code,
                evicted_by: None,
            })
        }
    }

    /// A loss that is not the job's fault.
    pub fn preempted(&self, detail: String) -> Loss {
        let fate = if self.has_ended { Fate::Gone } else { Fate::Leaving };
        Loss {
            cause: Cause::Preempted,
            detail,
            node: self.node.cloned(),
            fate,
            exit_code: None,
            evicted_by: None,
        }
    }

    /// The same for a pod that may still be training.
    pub fn unreachable(&self, detail: String) -> Loss {
        Loss { fate: Fate::Unreachable { evicted: self.is_deleted }, ..self.preempted(detail) }
    }
}
