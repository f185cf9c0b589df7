//! This machine as others see it. While it leads, it gives them slots and takes their reports.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use rankwarden_protocol::{BundleId, Directive, Order, PROTOCOL_VERSION, Report, Slot};
use rankwarden_transport::{Bytes, Caller, Handler, Refusal, is_same_token};
use tokio::sync::watch;

use super::clock::AwakeClock;
use super::coordinator::LocalCoordinator;
use super::lock;
use super::peers::{Greeting, Revision, SharedState};
use super::rendezvous::JoinToken;

pub struct Server {
    /// This machine's own.
    pub token: JoinToken,
    pub role: Mutex<Role>,
    told_to_exit: Mutex<BTreeSet<Slot>>,
    /// The newest revision that another machine has said it holds.
    copied: watch::Sender<Revision>,
}

/// Only in an elastic job does it change.
pub enum Role {
    Leading(Box<LocalCoordinator>),
    Following {
        /// `None` while it looks for one.
        leader: Option<SocketAddr>,
        /// The latest that it has copied.
        state: Option<Box<SharedState>>,
    },
}

impl Role {
    pub fn revision(&self) -> Revision {
        match self {
            Self::Leading(coordinator) => coordinator.revision,
            Self::Following { state, .. } => {
                state.as_ref().map(|it| it.revision).unwrap_or_default()
            }
        }
    }
}

impl Server {
    pub fn new(token: JoinToken, role: Role) -> Self {
        let (told_to_exit, copied) = Default::default();
        Self { token, role: Mutex::new(role), told_to_exit, copied }
    }

    /// `None` unless this machine leads.
    pub fn as_leader<T>(&self, act: impl FnOnce(&mut LocalCoordinator) -> T) -> Option<T> {
        match &mut *lock(&self.role) {
            Role::Leading(coordinator) => Some(act(coordinator)),
            Role::Following { .. } => None,
        }
    }

    /// Once this machine's ranks are gone, goes on coordinating until the followers know the outcome.
    /// They may still be writing a checkpoint. One that is suspended is waited for up to `timeout`.
    pub async fn wait_for_followers(&self, timeout: Duration) {
        let (mut clock, mut final_since) = (AwakeClock::start(), None);
        while let Some((phase, present)) = self.as_leader(|it| (it.advance(), it.present())) {
            let now = clock.read();
            final_since = final_since.or(phase.is_final().then_some(now));
            let is_late = final_since.is_some_and(|since| now - since > timeout);
            let has_successor = self.token.peer.is_some() && !phase.is_final();
            if is_late || has_successor || present.is_subset(&lock(&self.told_to_exit)) {
                return;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Returns once another machine holds the state as it is now, so that a successor will find it.
    pub async fn wait_until_copied(&self) {
        let revision = lock(&self.role).revision();
        let _ = self.copied.subscribe().wait_for(|copied| *copied >= revision).await;
    }

    /// It holds the state if that is newer than the revision of the one who has asked.
    pub fn greeting(&self, asked_by: Option<Revision>) -> Greeting {
        let role = lock(&self.role);
        let revision = role.revision();
        let is_wanted = asked_by.is_some_and(|theirs| theirs < revision);
        let (leader, state) = match &*role {
            Role::Leading(coordinator) => {
                let port = self.token.peer.as_ref().map_or(0, |peer| peer.port);
                (Some((Ipv4Addr::UNSPECIFIED, port).into()), is_wanted.then(|| coordinator.state()))
            }
            Role::Following { leader, state } => {
                (*leader, state.as_deref().filter(|_| is_wanted).cloned())
            }
        };
        Greeting { id: self.token.id, leader, revision, state }
    }

    /// Takes the newer state or the better leader that another machine knows of.
    pub fn hear(&self, greeting: Greeting) {
        let role = &mut *lock(&self.role);
        let own = role.revision();
        let better =
            greeting.leader_from(own).filter(|_| greeting.revision.leader != self.token.id);
        match role {
            Role::Leading(_) if better.is_none() => {}
            Role::Leading(_) => {
                tracing::info!("another machine coordinates the job, so this one joins it");
                *role = Role::Following { leader: better, state: greeting.state.map(Box::new) };
            }
            Role::Following { leader, state } => {
                // Others may take longer to notice that a leader is gone.
                let is_itself = greeting.id == greeting.revision.leader;
                if better.is_some()
                    && (greeting.revision.leader != own.leader || is_itself && leader.is_none())
                {
                    *leader = better;
                }
                if let Some(newer) = greeting.state.filter(|it| it.revision > own) {
                    *state = Some(newer.into());
                }
            }
        }
    }

    fn admit(&self, (token, ip): &(JoinToken, IpAddr)) -> Result<Slot, Refusal> {
        self.as_leader(|it| it.admit(token, *ip)).unwrap_or(Err(Refusal::NotLeader))
    }
}

impl Handler for Server {
    /// With the address that it calls from.
    type Sender = (JoinToken, IpAddr);

    async fn authenticate(&self, caller: Caller<'_>) -> Result<Self::Sender, Refusal> {
        let token = JoinToken::decode(caller.token)
            .filter(|token| is_same_token(&token.password, &self.token.password))
            .ok_or(Refusal::Unauthenticated)?;
        let flags = self.token.flags();
        if token.flags() != flags {
            return Err(Refusal::Misfit(format!(
                "node 0 has {flags}, and all nodes must use the same values"
            )));
        }
        Ok((token, caller.address.to_canonical()))
    }

    async fn report(&self, sender: Self::Sender, report: Report) -> Result<Directive, Refusal> {
        if report.version != PROTOCOL_VERSION {
            return Err(Refusal::Misfit(super::version_mismatch(PROTOCOL_VERSION, report.version)));
        }
        let slot = self.admit(&sender)?;
        let directive =
            self.as_leader(|it| it.handle_report(slot, report)).ok_or(Refusal::NotLeader)??;
        if matches!(directive.order, Order::Exit { .. }) {
            lock(&self.told_to_exit).insert(slot);
        }
        Ok(directive)
    }

    async fn presence(&self, sender: Self::Sender) -> Refusal {
        /// The server drops it when the connection ends.
        struct Present<'a>(&'a Server, u64);

        impl Drop for Present<'_> {
            fn drop(&mut self) {
                self.0.as_leader(|it| it.note_connection(self.1, -1));
            }
        }

        if let Err(refusal) = self.admit(&sender) {
            return refusal;
        }
        self.as_leader(|it| it.note_connection(sender.0.id, 1));
        let _present = Present(self, sender.0.id);
        std::future::pending().await
    }

    async fn greet(&self, (_, ip): Self::Sender, message: Bytes) -> Result<Vec<u8>, Refusal> {
        let malformed = |error: serde_json::Error| Refusal::Malformed(error.to_string());
        let greeting: Greeting = serde_json::from_slice(&message).map_err(malformed)?;
        let theirs = greeting.revision;
        self.copied.send_modify(|copied| *copied = theirs.max(*copied));
        self.hear(greeting.located_at(ip));
        serde_json::to_vec(&self.greeting(Some(theirs))).map_err(malformed)
    }

    /// Each machine keeps its own.
    async fn evidence(
        &self,
        _: Self::Sender,
        _: BundleId,
        _: impl Future<Output = Result<Bytes, Refusal>> + Send,
    ) -> Result<(), Refusal> {
        Err(Refusal::Unwanted)
    }
}
