//! Keeps an elastic job led, whichever machine it loses.
//!
//! Every machine answers on a port of its own, and the rendezvous endpoint only tells newcomers where
//! the leader is. Followers copy the leader's state before they start an attempt. When the leader is
//! gone, the machine with the lowest slot goes on from the newest copy. A leader keeps calling the
//! endpoint and its silent machines, so of two leaders one soon steps down.

use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use rankwarden_coordinator::Config;
use rankwarden_protocol::{Directive, Order, Report};
use rankwarden_transport::ClientError;
use tokio::time::{Instant, sleep};

use super::coordinator::LocalCoordinator;
use super::exits::Exits;
use super::follower::{Connector, Follower};
use super::lock;
use super::peers::Greeting;
use super::server::{Role, Server};

const DECIDE_EVERY: Duration = Duration::from_millis(100);
const CALL_EVERY: Duration = Duration::from_millis(250);
const CALL_ENDPOINT_EVERY: Duration = Duration::from_secs(1);
/// The state is also copied whenever the order changes.
const COPY_EVERY: Duration = Duration::from_secs(2);

pub struct Failover<'a> {
    pub server: &'a Server,
    pub connector: &'a Connector,
    pub endpoint: SocketAddr,
    /// Takes the endpoint and leads, as a new node 0 does. Returns false if the endpoint is not free
    /// on this machine.
    pub start_as_node_0: &'a dyn Fn() -> bool,
    pub config: Config,
    pub join_timeout: Duration,
    pub exits: Exits,
}

/// The order with which the leader's state was last copied, and when.
pub type Copied = Option<(Order, Instant)>;

/// What a call to one machine has shown.
#[derive(PartialEq)]
enum Answer {
    /// It is in touch with a leader, or is one.
    Led,
    /// Its leader has been succeeded, and does not know that yet.
    Outdated,
    Searching,
    Silent,
    /// Its `run` has ended, or a firewall rejects the call.
    PortClosed,
    /// Its `run` is known to have ended.
    Gone,
}

impl Failover<'_> {
    /// The work of a leader, whenever this machine is one.
    pub async fn lead(&self) -> ! {
        let decide = async {
            loop {
                self.server.as_leader(LocalCoordinator::advance);
                sleep(DECIDE_EVERY).await;
            }
        };
        let call_endpoint = async {
            loop {
                if self.server.as_leader(|it| it.revision.term > 0) == Some(true) {
                    let _ = self.greet(self.endpoint).await;
                }
                sleep(CALL_ENDPOINT_EVERY).await;
            }
        };
        let call_machines = async {
            loop {
                let machines = self.server.as_leader(|it| it.other_machines()).unwrap_or_default();
                let (connected, others): (Vec<_>, Vec<_>) =
                    machines.iter().partition(|it| it.is_connected());
                connected.iter().for_each(|it| self.watch(it.id, it.address));
                join_all(others.iter().map(|it| self.look_for(it.id, it.address))).await;
                sleep(CALL_EVERY).await;
            }
        };
        tokio::select! {
            never = decide => never,
            never = call_endpoint => never,
            never = call_machines => never,
        }
    }

    async fn look_for(&self, id: u64, address: SocketAddr) {
        match self.call(id, address).await {
            Answer::Gone => self.server.as_leader(|it| it.note_gone(id)),
            Answer::Silent | Answer::PortClosed => None,
            Answer::Led | Answer::Outdated | Answer::Searching => {
                self.server.as_leader(|it| it.note_connection(id, 0))
            }
        };
    }

    /// Reports to the leader, and looks for another if that is gone.
    pub async fn follow(
        &self,
        follower: &mut Follower<'_>,
        copied: &mut Copied,
        report: Report,
    ) -> Result<Directive, ClientError> {
        let is_alive = if self.leader().is_none() { self.search().await } else { Ok(true) };
        let Some(leader) = self.leader() else {
            return match is_alive {
                Ok(true) => Ok(Directive::default()),
                Ok(false) => {
                    Ok(follower.give_up("the job ended while this machine was not part of it"))
                }
                Err(error) => follower.fail(error, &report),
            };
        };
        follower.connect(leader)?;
        let directive = follower.exchange(report).await;
        match &directive {
            Ok(Directive { order, .. }) => {
                if copied
                    .as_ref()
                    .is_none_or(|(old, at)| old != order || at.elapsed() >= COPY_EVERY)
                {
                    match self.greet(leader).await {
                        Ok((id, _)) => {
                            self.watch(id, leader);
                            *copied = Some((order.clone(), Instant::now()));
                        }
                        Err(error) if matches!(order, Order::Run(_)) => {
                            return Err(error.without_url());
                        }
                        Err(_) => {}
                    }
                }
            }
            // A leader that is only suspended keeps its connection.
            Err(error)
                if error.is_not_leader() || error.is_unanswered() && !follower.is_connected() =>
            {
                if let Role::Following { leader: known, .. } = &mut *lock(&self.server.role) {
                    known.take_if(|it| *it == leader);
                }
            }
            Err(_) => {}
        }
        directive
    }

    fn leader(&self) -> Option<SocketAddr> {
        match &*lock(&self.server.role) {
            Role::Following { leader, .. } => *leader,
            Role::Leading(_) => None,
        }
    }

    /// Finds a leader, waits for a machine that comes first to become one, or takes over. Returns
    /// false if this machine has no slot, and all that had one are gone.
    async fn search(&self) -> Result<bool, ClientError> {
        let (revision, mut machines) = match &*lock(&self.server.role) {
            Role::Following { state: Some(state), .. } => {
                let machines = state.roster.machines.values().map(|it| (it.id, it.address));
                (state.revision, machines.collect::<Vec<_>>())
            }
            _ => Default::default(),
        };
        machines.sort_by_key(|(id, _)| *id != revision.leader);
        let own = machines.iter().position(|(id, _)| *id == self.server.token.id);
        let (before, after) = machines.split_at(own.unwrap_or(machines.len()));
        let mut are_all_gone = !before.is_empty();
        for &(id, address) in before {
            match self.call(id, address).await {
                Answer::Led | Answer::Searching => return Ok(true),
                answer => are_all_gone &= matches!(answer, Answer::Gone | Answer::PortClosed),
            }
        }
        // The `run` that this one replaces may have held the endpoint a little longer.
        if machines.is_empty() && (self.start_as_node_0)() {
            return Ok(true);
        }
        if own.is_none() {
            return if are_all_gone {
                Ok(false)
            } else {
                self.greet(self.endpoint).await.map(|_| true)
            };
        }
        let answers =
            join_all(after[1..].iter().map(|&(id, address)| self.call(id, address))).await;
        if !answers.contains(&Answer::Led) {
            self.take_over();
        }
        Ok(true)
    }

    fn take_over(&self) {
        let role = &mut *lock(&self.server.role);
        let Role::Following { leader: None, state: Some(state) } = role else { return };
        let Some(own) = state.roster.slot_of(self.server.token.id) else { return };
        let mut state = (**state).clone();
        (state.revision.term, state.revision.leader) =
            (state.revision.term + 1, self.server.token.id);
        tracing::warn!("the machine that coordinated the job is gone, so this one takes over");
        let coordinator = LocalCoordinator::new(self.config.clone(), state, own, self.join_timeout);
        *role = Role::Leading(coordinator.into());
    }

    /// An unspecified address is that of the leader's machine, and that is this one.
    fn locate(&self, address: SocketAddr) -> SocketAddr {
        let ip = Some(address.ip()).filter(|ip| !ip.is_unspecified());
        SocketAddr::new(ip.unwrap_or(self.endpoint.ip()), address.port())
    }

    fn watch(&self, id: u64, address: SocketAddr) {
        if let Ok(client) = self.connector.client(self.locate(address)) {
            self.exits.watch(id, client);
        }
    }

    async fn call(&self, id: u64, address: SocketAddr) -> Answer {
        match self.greet(self.locate(address)).await {
            Ok((other, _)) if other != id => Answer::Gone,
            Ok((_, answer)) => answer,
            Err(error) if error.is_untrusted() => Answer::Gone,
            Err(error) if error.is_port_closed() && self.exits.has_exited(id) => Answer::Gone,
            Err(error) if error.is_port_closed() => Answer::PortClosed,
            Err(_) => Answer::Silent,
        }
    }

    /// Returns the id of the machine that answers, too.
    async fn greet(&self, address: SocketAddr) -> Result<(u64, Answer), ClientError> {
        let request = serde_json::to_vec(&self.server.greeting(None))?;
        let answer = self.connector.client(address)?.greet(request).await?;
        let answer = serde_json::from_slice::<Greeting>(&answer)?.located_at(address.ip());
        let found = match (answer.leader, answer.leader_from(lock(&self.server.role).revision())) {
            (None, _) => Answer::Searching,
            (_, None) => Answer::Outdated,
            _ => Answer::Led,
        };
        let id = answer.id;
        self.server.hear(answer);
        Ok((id, found))
    }
}
