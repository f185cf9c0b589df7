//! Node 0 of several: gives the other machines their slots, and their reports to the coordinator.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rankwarden_coordinator::Rejected;
use rankwarden_protocol::{BundleId, Directive, Order, PROTOCOL_VERSION, Report, Slot};
use rankwarden_transport::{Bytes, Caller, Handler, Refusal, is_same_token};

use super::clock::AwakeClock;
use super::coordinator::LocalCoordinator;
use super::lock;
use super::rendezvous::JoinToken;

pub struct Leader {
    coordinator: Arc<Mutex<LocalCoordinator>>,
    password: String,
    size: (u32, u32),
    /// By the id on each follower's token.
    slots: Mutex<BTreeMap<u64, Slot>>,
    told_to_exit: Mutex<BTreeSet<Slot>>,
}

impl Leader {
    pub fn new(
        coordinator: Arc<Mutex<LocalCoordinator>>,
        password: String,
        size: (u32, u32),
    ) -> Self {
        Self {
            coordinator,
            password,
            size,
            slots: Mutex::default(),
            told_to_exit: Mutex::default(),
        }
    }

    /// Once this machine's ranks are gone, goes on coordinating until the followers know the outcome.
    /// They may still be writing a checkpoint. One that is suspended is waited for up to `timeout`.
    pub async fn wait_for_followers(&self, timeout: Duration) {
        let (mut clock, mut final_since) = (AwakeClock::start(), None);
        loop {
            let now = clock.read();
            let (phase, present) = {
                let mut coordinator = lock(&self.coordinator);
                (coordinator.advance(), coordinator.present())
            };
            final_since = final_since.or(phase.is_final().then_some(now));
            let is_late = final_since.is_some_and(|since| now - since > timeout);
            if is_late || present.is_subset(&lock(&self.told_to_exit)) {
                return;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    fn assign_slot(&self, token: &JoinToken) -> Result<Slot, String> {
        let (mut slots, (nodes, ranks)) = (lock(&self.slots), self.size);
        if let Some(slot) = slots.get(&token.id) {
            return Ok(*slot);
        }
        if token.size != self.size {
            return Err(format!(
                "node 0 has --nnodes {nodes} and --nproc-per-node {ranks}, and all nodes must agree"
            ));
        }
        let taken: BTreeSet<_> = slots.values().copied().collect();
        let slot = (1..nodes)
            .find(|slot| !taken.contains(slot) && token.node_rank.is_none_or(|it| it == *slot));
        let slot = slot.ok_or_else(|| match token.node_rank {
            Some(rank) => format!("another machine is node {rank} already"),
            None => format!("the job has its {nodes} nodes already"),
        })?;
        slots.insert(token.id, slot);
        Ok(slot)
    }
}

impl Handler for Leader {
    type Sender = Slot;

    async fn authenticate(&self, caller: Caller<'_>) -> Result<Slot, Refusal> {
        let token = JoinToken::decode(caller.token)
            .filter(|token| is_same_token(&token.password, &self.password));
        self.assign_slot(&token.ok_or(Refusal::Unauthenticated)?).map_err(Refusal::Misfit)
    }

    async fn report(&self, slot: Slot, report: Report) -> Result<Directive, Refusal> {
        if report.version != PROTOCOL_VERSION {
            return Err(Refusal::Misfit(super::version_mismatch(PROTOCOL_VERSION, report.version)));
        }
        let directive = lock(&self.coordinator).handle_report(slot, report).map_err(
            |rejected| match rejected {
                Rejected::Repeated => Refusal::Repeated,
                Rejected::Foreign => Refusal::Foreign,
            },
        )?;
        if matches!(directive.order, Order::Exit { .. }) {
            lock(&self.told_to_exit).insert(slot);
        }
        Ok(directive)
    }

    async fn presence(&self, slot: Slot) -> Refusal {
        /// The server drops it when the connection ends.
        struct Present<'a>(&'a Mutex<LocalCoordinator>, Slot);

        impl Drop for Present<'_> {
            fn drop(&mut self) {
                lock(self.0).disconnect(self.1);
            }
        }

        lock(&self.coordinator).connect(slot);
        let _present = Present(&self.coordinator, slot);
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
