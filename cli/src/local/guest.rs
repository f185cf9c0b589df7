//! A machine other than node 0: reports to it, and knows when to stop waiting for it.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use rankwarden_protocol::{Directive, Exit, Order, Report, format_duration};
use rankwarden_transport::{Client, ClientError, SharedSecret};

use super::Story;
use super::rendezvous::{Card, Meeting, Rendezvous};

/// How long node 0 may be silent while this machine has nothing left to lose.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Guest {
    client: Client,
    host: SocketAddr,
    heard_at: Instant,
    patience: Duration,
    busy_timeout: Duration,
    has_given_up: bool,
    pub story: Story,
}

impl Guest {
    /// `folder` is private, and takes the token.
    pub fn new(
        rendezvous: &Rendezvous,
        meeting: &Meeting,
        ranks: u32,
        busy_timeout: Duration,
        folder: &Path,
    ) -> anyhow::Result<Self> {
        let Meeting { address, secret, .. } = meeting;
        let (node_rank, shape) = (rendezvous.node_rank, (rendezvous.nodes, ranks));
        let card =
            Card { password: secret.password.clone(), id: fastrand::u64(..), node_rank, shape };
        std::fs::write(folder.join("token"), card.token())?;
        let url = format!("https://{}:{}", SharedSecret::HOST, address.port());
        Ok(Self {
            client: Client::new(
                &url,
                Some(address.ip()),
                &secret.identity.certificate,
                folder.join("token"),
            )?,
            host: *address,
            heard_at: Instant::now(),
            patience: rendezvous.join_timeout,
            busy_timeout,
            has_given_up: false,
            story: Story::default(),
        })
    }

    pub async fn exchange(&mut self, report: Report) -> Result<Directive, ClientError> {
        let why = match self.client.exchange(&report).await {
            Ok(directive) => return Ok(self.take(directive)),
            Err(error) => match error.misfit() {
                Some(why) => why.to_owned(),
                None if self.heard_at.elapsed() < self.patience || self.is_training(&report) => {
                    return Err(error);
                }
                None => format!(
                    "node 0 at {} has not answered for {}; if it runs, its secret or --rdzv-id may differ",
                    self.host,
                    format_duration(self.patience)
                ),
            },
        };
        if !std::mem::replace(&mut self.has_given_up, true) {
            tracing::error!("giving up: {why}");
        }
        Ok(Directive { order: Order::Exit { success: false }, ..Directive::default() })
    }

    fn take(&mut self, mut directive: Directive) -> Directive {
        (self.heard_at, self.patience) = (Instant::now(), PATIENCE);
        if let Order::Run(plan) = &mut directive.order {
            // Rank 0 is on node 0, which may know itself by an address that leads nowhere from here.
            plan.master.set_ip(self.host.ip());
            self.story.attempts = plan.attempt;
        }
        directive.save.iter().for_each(|save| self.story.note(&save.incident));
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
