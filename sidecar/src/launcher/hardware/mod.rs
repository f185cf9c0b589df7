//! What the node says about itself during an attempt: the GPUs' Xid and ECC events, GPUs that are
//! lost, and RDMA ports that go down. This is the launcher's work because only its container sees the
//! devices. Where they are not visible there are simply no clues.

mod gpus;
mod history;
mod nvml;
mod owners;
mod ports;

use std::sync::Arc;
use std::time::Instant;

use rankwarden_evidence::logs::{Rules, port_clue};
use rankwarden_protocol::Clue;

use self::gpus::Gpus;
use self::ports::Ports;
use super::trees::Trees;
use crate::link::Request;

const PORTS: &str = "/sys/class/infiniband";

pub struct Hardware {
    attempt: u32,
    gpus: Gpus,
    ports: Ports,
}

impl Hardware {
    /// Without `rules`, the built-in ones give the Xids' classes.
    pub fn watch(rules: Option<Arc<Rules>>) -> Self {
        Self { attempt: 0, gpus: Gpus::watch(rules), ports: Ports::new(PORTS.into()) }
    }

    /// Each is about one rank, and has its present age.
    pub async fn clues(&mut self, attempt: u32, request: &Request, trees: &Trees) -> Vec<Clue> {
        if std::mem::replace(&mut self.attempt, attempt) != attempt {
            self.gpus.begin_attempt();
            self.ports.begin_attempt();
        }
        // Output is asked for after a failure, or on suspicion.
        self.ports.update(request.targets.values().any(|target| target.output)).await;
        let mut clues = self.gpus.clues(trees, request.targets.values().any(|it| it.has_failed));
        let now = Instant::now();
        for rank in trees.ranks.keys() {
            for (port, event) in self.ports.downs() {
                clues.push(Clue {
                    age: Some(event.age(now)),
                    ..port_clue(*rank, port, event.times)
                });
            }
        }
        clues
    }
}
