//! A machine other than node 0: reports to it, and knows when to stop waiting for it.

use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use rankwarden_private::key;
use rankwarden_protocol::{Directive, Exit, Order, PROTOCOL_VERSION, Report, format_duration};
use rankwarden_transport::{Client, ClientError, SharedSecret};
use tokio::task::JoinHandle;

use super::clock::AwakeClock;
use super::rendezvous::{Endpoint, JoinToken, Rendezvous};
use super::{JobHistory, LOST_AFTER};

/// The last job on that port may take a moment to leave it.
const OTHER_KEY_PATIENCE: Duration = Duration::from_secs(10);

pub struct Follower {
    client: Arc<Client>,
    /// It has no name, so no cleaner can remove it.
    _token: File,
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
    busy_timeout: Duration,
    has_given_up: bool,
    pub history: JobHistory,
}

impl Follower {
    pub fn new(
        rendezvous: &Rendezvous,
        endpoint: &Endpoint,
        ranks: u32,
        busy_timeout: Duration,
    ) -> anyhow::Result<Self> {
        let Endpoint { address, secret, .. } = endpoint;
        let (node_rank, size) = (rendezvous.node_rank, (rendezvous.nodes, ranks));
        let join =
            JoinToken { password: secret.password.clone(), id: fastrand::u64(..), node_rank, size };
        let mut token = tempfile::tempfile()?;
        token.write_all(join.encode().as_bytes())?;
        let url = format!("https://{}:{}", SharedSecret::HOST, address.port());
        let path = format!("/proc/self/fd/{}", token.as_raw_fd()).into();
        Ok(Self {
            client: Arc::new(Client::new(
                &url,
                Some(address.ip()),
                &secret.identity.certificate,
                path,
            )?),
            _token: token,
            host: *address,
            clock: AwakeClock::start(),
            seen_at: Duration::ZERO,
            presence: None,
            other_key_since: None,
            has_seen_other_key: false,
            patience: rendezvous.join_timeout,
            busy_timeout,
            has_given_up: false,
            history: JobHistory::default(),
        })
    }

    pub async fn exchange(&mut self, report: Report) -> Result<Directive, ClientError> {
        let error = match self.client.exchange(&report).await {
            Ok(Directive { version, .. }) if version != PROTOCOL_VERSION => {
                return Ok(self.give_up(&super::version_mismatch(version, PROTOCOL_VERSION)));
            }
            Ok(directive) => return Ok(self.take(directive)),
            // The URL has the certificate's name, which is no host's.
            Err(ClientError::Http(error)) => ClientError::Http(error.without_url()),
            Err(error) => error,
        };
        let Some(why) = self.reason_to_give_up(&error, &report) else { return Err(error) };
        Ok(self.give_up(&why))
    }

    fn give_up(&mut self, why: &str) -> Directive {
        if !std::mem::replace(&mut self.has_given_up, true) {
            tracing::error!("giving up: {why}");
        }
        Directive { order: Order::Exit { success: false }, ..Directive::default() }
    }

    fn reason_to_give_up(&mut self, error: &ClientError, report: &Report) -> Option<String> {
        if let Some(why) = error.misfit() {
            return Some(why.into());
        }
        let (now, host) = (self.clock.read(), self.host);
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
            is_late.then(|| format!("node 0 at {host} has not answered for {time}"))
        }
    }

    fn is_connected(&self) -> bool {
        self.presence.as_ref().is_some_and(|presence| !presence.is_finished())
    }

    fn take(&mut self, mut directive: Directive) -> Directive {
        (self.seen_at, self.patience, self.other_key_since) = (self.clock.read(), LOST_AFTER, None);
        self.has_seen_other_key = false;
        if !self.is_connected() {
            let client = self.client.clone();
            self.presence = Some(tokio::spawn(async move { client.stay_present().await }));
        }
        super::direct_to(&mut directive, self.host.ip());
        if let Order::Run(plan) = &directive.order {
            self.history.attempts = plan.attempt;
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
