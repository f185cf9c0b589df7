//! One pod of an attached job: what the cluster and its agent have said, and what follows for its
//! ranks. Pure.

use std::sync::Arc;
use std::time::Duration;

use rankwarden_coordinator::{Fate, Loss};
use rankwarden_protocol::{
    Cause, DiscoveredRanks, Exit, Failure, Launcher, Process, Rank, RankEvidence,
};

use crate::attach::{Ending, Member};
use crate::nodes::Nodes;

pub struct Place {
    pub pod: Arc<Member>,
    /// Whether the watch no longer shows it. It stays until the attempt is over.
    pub is_gone: bool,
    /// Whether we have ended it, which the watch may have yet to show.
    pub is_ended: bool,
    pub word: Option<(Launcher, DiscoveredRanks)>,
    /// Of its latest report. The sequence starts again when the node reboots.
    pub boot: u64,
    pub sequence: u64,
    /// Those of its latest attempt.
    pub ranks: Vec<Rank>,
    /// Those of them that it has not seen to exit.
    pub unfinished: Vec<Rank>,
    /// The end that its container had met before them.
    pub ending: Option<Ending>,
}

impl Place {
    pub fn new(pod: Arc<Member>) -> Self {
        let (is_gone, is_ended, word, boot, sequence, ranks, unfinished, ending) =
            Default::default();
        Self { pod, is_gone, is_ended, word, boot, sequence, ranks, unfinished, ending }
    }

    /// No rank meets a lost peer with SIGBUS, SIGSEGV or SIGKILL, unless it then fails a probe.
    fn is_own_fault(&self, ending: &Ending) -> bool {
        ending.out_of_memory
            || [135, 139].contains(&ending.code)
            || ending.code == 137 && !self.pod.is_probed
    }

    pub fn is_over(&self) -> bool {
        self.is_gone || self.pod.success.is_some()
    }

    pub fn is_leaving(&self) -> bool {
        self.is_gone || self.is_ended || self.pod.is_deleted || self.pod.is_ended
    }

    /// How the container has ended since its ranks joined, if it has.
    pub fn new_ending(&self) -> Option<&Ending> {
        self.pod.ending.as_ref().filter(|it| Some(*it) != self.ending.as_ref())
    }

    /// The ranks that are gone without a word.
    pub fn vanished(&self) -> &[Rank] {
        match &self.word {
            Some((launcher, _)) if self.is_over() && !launcher.empty => &self.unfinished,
            Some((_, discovered)) => &discovered.vanished,
            None => &[],
        }
    }

    pub fn loss(&self, nodes: &Nodes) -> Option<(&[Rank], Loss)> {
        let (pod, name) = (&self.pod, &self.pod.name);
        let down = nodes.get(pod.node.as_ref()).filter(|node| node.is_down && !self.is_over());
        let fate = if self.is_over() { Fate::Gone } else { Fate::Leaving };
        let unreachable = Fate::Unreachable { evicted: pod.is_deleted };
        let ending = self.new_ending().filter(|it| self.is_own_fault(it));
        let taken = |detail, fate| (&self.unfinished[..], Cause::Preempted, detail, fate);
        let (ranks, cause, detail, fate) = match (down, &pod.disruption, ending) {
            (Some(node), ..) => {
                taken(format!("node {} of pod {name} does not answer", node.name), unreachable)
            }
            (_, Some(reason), _) => taken(format!("pod {name} was evicted ({reason})"), fate),
            _ if pod.is_deleted => taken(format!("pod {name} was deleted"), fate),
            (.., Some(it)) if it.out_of_memory => (
                self.vanished(),
                Cause::OutOfMemory,
                format!("pod {name} ran out of memory"),
                Fate::Gone,
            ),
            (.., Some(Ending { code, .. })) => (
                self.vanished(),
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
        Some((ranks, Loss { cause, detail, node: pod.node.clone(), fate, exit_code }))
    }

    /// What is known of a rank that has vanished with its container, and that is no loss.
    pub fn last_word(&self, rank: Rank) -> Option<RankEvidence> {
        let code = self.new_ending().filter(|it| !self.is_own_fault(it))?.code;
        (!self.is_leaving() && self.pod.disruption.is_none()).then(|| RankEvidence {
            rank,
            node: self.pod.node.clone(),
            process: Process::Exited { exit: Exit::Code(code), since: Duration::ZERO },
            failure: (code != 0)
                .then(|| Failure { cause: Some(Cause::Unknown), ..Failure::default() }),
            ..RankEvidence::default()
        })
    }
}
