//! Node 0 of several: gives the other machines their slots, and their reports to the coordinator.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rankwarden_coordinator::Rejected;
use rankwarden_protocol::{BundleId, Directive, Order, PROTOCOL_VERSION, Report, Slot};
use rankwarden_transport::{Bytes, Caller, Handler, Refusal, is_same_token};

use super::clock::AwakeClock;
use super::lock;
use super::rendezvous::Card;
use super::shell::Shell;

pub struct Host {
    shell: Arc<Mutex<Shell>>,
    password: String,
    shape: (u32, u32),
    /// By the id on each guest's card.
    slots: Mutex<BTreeMap<u64, Slot>>,
    dismissed: Mutex<BTreeSet<Slot>>,
}

impl Host {
    pub fn new(shell: Arc<Mutex<Shell>>, password: String, shape: (u32, u32)) -> Self {
        Self { shell, password, shape, slots: Mutex::default(), dismissed: Mutex::default() }
    }

    /// Once this machine's ranks are gone, goes on coordinating until the guests know the outcome.
    /// They may still be writing a checkpoint. One that is suspended is waited for up to `timeout`.
    pub async fn see_off(&self, timeout: Duration) {
        let (mut clock, mut final_since) = (AwakeClock::start(), None);
        loop {
            let now = clock.read();
            let (phase, present) = {
                let mut shell = lock(&self.shell);
                (shell.advance(), shell.present())
            };
            final_since = final_since.or(phase.is_final().then_some(now));
            let is_late = final_since.is_some_and(|since| now - since > timeout);
            if is_late || present.is_subset(&lock(&self.dismissed)) {
                return;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    fn seat(&self, card: &Card) -> Result<Slot, String> {
        let (mut slots, (nodes, ranks)) = (lock(&self.slots), self.shape);
        if let Some(slot) = slots.get(&card.id) {
            return Ok(*slot);
        }
        if card.shape != self.shape {
            return Err(format!(
                "node 0 has --nnodes {nodes} and --nproc-per-node {ranks}, and all nodes must agree"
            ));
        }
        let taken: BTreeSet<_> = slots.values().copied().collect();
        let slot = (1..nodes)
            .find(|slot| !taken.contains(slot) && card.node_rank.is_none_or(|it| it == *slot));
        let slot = slot.ok_or_else(|| match card.node_rank {
            Some(rank) => format!("another machine is node {rank} already"),
            None => format!("the job has its {nodes} nodes already"),
        })?;
        slots.insert(card.id, slot);
        Ok(slot)
    }
}

impl Handler for Host {
    type Sender = Slot;

    async fn authenticate(&self, caller: Caller<'_>) -> Result<Slot, Refusal> {
        let card =
            Card::read(caller.token).filter(|card| is_same_token(&card.password, &self.password));
        self.seat(&card.ok_or(Refusal::Unauthenticated)?).map_err(Refusal::Misfit)
    }

    async fn report(&self, slot: Slot, report: Report) -> Result<Directive, Refusal> {
        if report.version != PROTOCOL_VERSION {
            return Err(Refusal::Misfit(super::version_mismatch(PROTOCOL_VERSION, report.version)));
        }
        let directive =
            lock(&self.shell).hear(slot, report).map_err(|rejected| match rejected {
                Rejected::Repeated => Refusal::Repeated,
                Rejected::Foreign => Refusal::Foreign,
            })?;
        if matches!(directive.order, Order::Exit { .. }) {
            lock(&self.dismissed).insert(slot);
        }
        Ok(directive)
    }

    async fn presence(&self, slot: Slot) -> Refusal {
        /// The server drops it when the connection ends.
        struct Present<'a>(&'a Mutex<Shell>, Slot);

        impl Drop for Present<'_> {
            fn drop(&mut self) {
                lock(self.0).disconnect(self.1);
            }
        }

        lock(&self.shell).connect(slot);
        let _present = Present(&self.shell, slot);
        std::future::pending().await
    }

    /// Each machine keeps its own.
    async fn evidence(
        &self,
        _: Slot,
        _: BundleId,
        _: impl Future<Output = Result<Bytes, Refusal>> + Send,
    ) -> Result<(), Refusal> {
        Err(Refusal::Unwanted)
    }
}
