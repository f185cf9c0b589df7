//! A machine other than the leader: reports to it, and knows when to stop waiting for it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rankwarden_private::key;
use rankwarden_protocol::{Directive, Exit, Order, PROTOCOL_VERSION, Report, format_duration};
use rankwarden_transport::{Client, ClientError, SharedSecret};
use tokio::task::JoinHandle;

use super::clock::AwakeClock;
use super::rendezvous::{JoinToken, Rendezvous};
use super::{JobHistory, LOST_AFTER, lock};

/// The last job on that port may take a moment to leave it.
const OTHER_KEY_PATIENCE: Duration = Duration::from_secs(10);

/// Makes clients that show this machine's token.
pub struct Connector {
    /// It has no name, so no cleaner can remove it.
    token: File,
    certificate: Vec<u8>,
    clients: Mutex<BTreeMap<SocketAddr, Arc<Client>>>,
}

impl Connector {
    pub fn new(join: &JoinToken, secret: &SharedSecret) -> std::io::Result<Self> {
        let mut token = tempfile::tempfile()?;
        token.write_all(join.encode().as_bytes())?;
        let certificate = secret.identity.certificate.clone();
        Ok(Self { token, certificate, clients: Mutex::default() })
    }

    pub fn client(&self, address: SocketAddr) -> Result<Arc<Client>, ClientError> {
        let mut clients = lock(&self.clients);
        if let Some(client) = clients.get(&address) {
            return Ok(client.clone());
        }
        let url = format!("https://{}:{}", SharedSecret::HOST, address.port());
        let token = format!("/proc/self/fd/{}", self.token.as_raw_fd()).into();
        let client = Client::new(&url, Some(address.ip()), &self.certificate, token)?;
        Ok(clients.entry(address).or_insert(Arc::new(client)).clone())
    }
}

pub struct Follower<'a> {
    connector: &'a Connector,
    rendezvous: &'a Rendezvous,
    client: Arc<Client>,
    host: SocketAddr,
    clock: AwakeClock,
    /// When node 0 was last known to be there.
    seen_at: Duration,
    /// Ends when node 0 is gone, and goes on while that is only suspended.
    presence: Option<JoinHandle<()>>,
    /// Since when the machine at node 0's address has had another key.
    other_key_since: Option<Duration>,
    /// Whether it has had one at any time since node 0 last answered.
    has_seen_other_key: bool,
    patience: Duration,
    /// The same once a leader has answered. An elastic job may take long to find another.
    later_patience: Duration,
    busy_timeout: Duration,
    has_given_up: bool,
    pub history: JobHistory,
}

impl<'a> Follower<'a> {
    pub fn new(
        connector: &'a Connector,
        host: SocketAddr,
        rendezvous: &'a Rendezvous,
        busy_timeout: Duration,
    ) -> Result<Self, ClientError> {
        Ok(Self {
            connector,
            rendezvous,
            client: connector.client(host)?,
            host,
            clock: AwakeClock::start(),
            seen_at: Duration::ZERO,
            presence: None,
            other_key_since: None,
            has_seen_other_key: false,
            patience: rendezvous.join_timeout,
            later_patience: rendezvous
                .size
                .map_or(LOST_AFTER, |_| rendezvous.join_timeout.max(LOST_AFTER)),
            busy_timeout,
            has_given_up: false,
            history: JobHistory::default(),
        })
    }

    /// Reports to the leader at this address from now on.
    pub fn connect(&mut self, host: SocketAddr) -> Result<(), ClientError> {
        if host != self.host {
            (self.client, self.host) = (self.connector.client(host)?, host);
            self.reset();
        }
        Ok(())
    }

    /// Lets go of the present leader, and begins to wait afresh.
    pub fn reset(&mut self) {
        self.presence.take().inspect(JoinHandle::abort);
        self.seen_at = self.clock.read();
    }

    pub async fn exchange(&mut self, report: Report) -> Result<Directive, ClientError> {
        match self.client.exchange(&report).await {
            Ok(Directive { version, .. }) if version != PROTOCOL_VERSION => {
                Ok(self.give_up(&super::version_mismatch(version, PROTOCOL_VERSION)))
            }
            Ok(directive) => Ok(self.take(directive)),
            Err(error) => self.fail(error, &report),
        }
    }

    /// Returns the error, or the order to exit if it is time to give up.
    pub fn fail(&mut self, error: ClientError, report: &Report) -> Result<Directive, ClientError> {
        // The URL has the certificate's name, which is no host's.
        let error = error.without_url();
        let Some(why) = self.reason_to_give_up(&error, report) else { return Err(error) };
        Ok(self.give_up(&why))
    }

    pub fn give_up(&mut self, why: &str) -> Directive {
        if !std::mem::replace(&mut self.has_given_up, true) {
            tracing::error!("giving up: {}", rankwarden_render::plain(why));
        }
        Directive { order: Order::Exit { success: false }, ..Directive::default() }
    }

    fn reason_to_give_up(&mut self, error: &ClientError, report: &Report) -> Option<String> {
        if let Some(why) = error.misfit() {
            return Some(why.into());
        }
        let (now, host, leader) = (self.clock.read(), self.host, self.leader_name());
        if self.is_connected() {
            self.seen_at = now;
        }
        self.other_key_since = error.is_untrusted().then(|| self.other_key_since.unwrap_or(now));
        let is_late = now - self.seen_at >= self.patience;
        self.has_seen_other_key |= error.is_untrusted();
        let other_key_stays = self.other_key_since.is_some_and(|it| now - it >= OTHER_KEY_PATIENCE);
        if self.is_training(report) {
            None
        } else if other_key_stays || is_late && self.has_seen_other_key {
            Some(format!(
                "node 0 at {host} has another key: it belongs to another user or job, or has \
                 another --rdzv-id. {}",
                key::ADVICE
            ))
        } else {
            let time = format_duration(self.patience);
            is_late.then(|| match error {
                ClientError::Refused(_, why) => format!("after {time}, {why}"),
                _ => format!("{leader} at {host} has not answered for {time}"),
            })
        }
    }

    /// In an elastic job, any machine may have taken over.
    fn leader_name(&self) -> &'static str {
        if self.rendezvous.size.is_some() { "the coordinating node" } else { "node 0" }
    }

    pub fn is_connected(&self) -> bool {
        self.presence.as_ref().is_some_and(|presence| !presence.is_finished())
    }

    fn take(&mut self, mut directive: Directive) -> Directive {
        (self.seen_at, self.patience, self.other_key_since) =
            (self.clock.read(), self.later_patience, None);
        self.has_seen_other_key = false;
        if !self.is_connected() {
            let client = self.client.clone();
            self.presence = Some(tokio::spawn(async move { client.stay_present().await }));
        }
        self.rendezvous.leader_at(self.host).fill_in(&mut directive);
        if let Order::Run(plan) = &directive.order {
            self.history.attempts = plan.attempt;
        }
        if directive.order == (Order::Exit { success: false }) && self.history.attempts == 0 {
            let leader = self.leader_name();
            return self.give_up(&format!(
                "the job has failed before ranks ran here. The output of {leader} says why"
            ));
        }
        if let Some(save) = &directive.save {
            self.history.note(&save.incident);
        }
        directive
    }

    /// Ranks that get on are never stopped for node 0's silence.
    fn is_training(&self, report: &Report) -> bool {
        let exits = || report.ranks.iter().map(|rank| rank.process.exit());
        let stands_still = report
            .ranks
            .iter()
            .all(|rank| !rank.comms.is_empty() && rank.quiet.min(rank.silent) > self.busy_timeout);
        exits().any(|exit| exit.is_none())
            && exits().flatten().all(|exit| exit == Exit::SUCCESS)
            && !stands_still
    }
}
