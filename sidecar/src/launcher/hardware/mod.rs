//! What the node says about itself during an attempt: the GPUs' Xid and ECC events, GPUs that are
//! lost, and RDMA ports that go down. This is the launcher's work because only its container sees the
//! devices. Where they are not visible there are simply no clues.

mod gpus;
mod history;
mod nvml;
mod owners;
mod ports;

use std::time::Instant;

use rankwarden_evidence::logs::port_clue;
use rankwarden_protocol::{Clue, Exit};

use self::gpus::Gpus;
use self::ports::Ports;
use super::trees::Trees;
use crate::link::{Sight, Status};

const PORTS: &str = "/sys/class/infiniband";

pub struct Hardware {
    attempt: u32,
    gpus: Gpus,
    ports: Ports,
}

impl Hardware {
    pub fn watch() -> Self {
        Self { attempt: 0, gpus: Gpus::watch(), ports: Ports::new(PORTS.into()) }
    }

    /// Gives each rank its clues, with their present ages.
    pub async fn add_to(&mut self, status: &mut Status, trees: &Trees) {
        if std::mem::replace(&mut self.attempt, status.launcher.attempt) != self.attempt {
            self.gpus.begin_attempt();
            self.ports.begin_attempt();
        }
        // Output is asked for after a failure, or on suspicion.
        self.ports.update(status.ranks.iter().any(|rank| rank.output.is_some())).await;
        let mut exits = status.ranks.iter().filter_map(|rank| rank.exit);
        let of_gpus = self.gpus.clues(trees, exits.any(|(exit, _)| exit != Exit::SUCCESS));
        let now = Instant::now();
        for status in status.ranks.iter_mut().filter(|status| status.sight != Sight::Pooled) {
            status.clues.extend(of_gpus.iter().filter(|it| it.ranks == [status.rank]).cloned());
            for (port, event) in self.ports.downs() {
                let clue = port_clue(status.rank, port, event.times);
                status.clues.push(Clue { age: Some(event.age(now)), ..clue });
            }
        }
    }
}
