//! This machine's part in a job: alone, as its leader, as a follower, or as either in turn.

use std::convert::Infallible;
use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rankwarden_protocol::{Directive, Order, Report};
use rankwarden_sidecar::launcher::{self, Outcome};
use rankwarden_sidecar::{SharedDir, agent};
use rankwarden_transport::SharedSecret;

use super::coordinator::LocalCoordinator;
use super::failover::Failover;
use super::follower::{Connector, Follower};
use super::on_incident::OnIncident;
use super::peers::SharedState;
use super::rendezvous::{Endpoint, JoinToken, LeaderAddress, Peer, Rendezvous};
use super::server::{Role, Server};
use super::{GRACE, Job, JobHistory, LOST_AFTER, host_name, lock, private_dir, roster};
use crate::signals::terminated;

/// Without node 0, ranks that stand still are given up after this long, or after the busy timeout.
const STILL_WITHOUT_LEADER: Duration = Duration::from_secs(30 * 60);
const REPORT_EVERY: Duration = Duration::from_secs(1);

pub struct Machine<'a> {
    pub job: &'a Job,
    /// Its name, if the job has several.
    pub node: Option<String>,
    pub incidents: PathBuf,
    pub job_key: String,
}

impl Machine<'_> {
    pub async fn run_alone(&self) -> anyhow::Result<(Outcome, JobHistory)> {
        let address = self.job.local_addr().await?.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let token = JoinToken { name: host_name(), ..JoinToken::default() };
        let role = self.first_leader(&token, Some(address), Duration::MAX);
        let own = LeaderAddress { ip: address, listens_everywhere: false };
        self.lead(&Server::new(token, role), own, Duration::ZERO).await
    }

    pub async fn run_with_others(
        &self,
        rendezvous: &Rendezvous,
        endpoint: Endpoint,
    ) -> anyhow::Result<(Outcome, JobHistory)> {
        let Endpoint { address, secret, listener, own_listener } = endpoint;
        let has_server = listener.is_some() || own_listener.is_some();
        let rank_address = if has_server { self.job.local_addr().await? } else { None };
        let port = own_listener.as_ref().map(|it| it.local_addr()).transpose()?.map(|it| it.port());
        let token = JoinToken {
            password: secret.password.clone(),
            id: fastrand::u64(1..),
            node_rank: rendezvous.node_rank,
            size: (rendezvous.nodes, self.job.ranks),
            name: host_name(),
            peer: rendezvous.size.zip(port).map(|(range, port)| Peer {
                port,
                rank_address,
                sizes: (range.min, range.max),
            }),
        };
        let connector = Connector::new(&token, &secret)?;
        let patience = self.job.timeouts.busy.unwrap_or(STILL_WITHOUT_LEADER);
        let mut follower = Follower::new(&connector, address, rendezvous, patience)?;
        let role = match listener {
            Some(_) => self.first_leader(&token, rank_address, rendezvous.join_timeout),
            None => Role::Following { leader: None, state: None },
        };
        let server = Arc::new(Server::new(token, role));
        for listener in listener.into_iter().chain(own_listener) {
            serve(listener, &secret, server.clone());
        }
        let own = rendezvous.leader_at(address);
        if rendezvous.size.is_some() {
            let start_as_node_0 = || {
                let Ok(Some(listener)) = rendezvous.listen(address) else { return false };
                *lock(&server.role) =
                    self.first_leader(&server.token, rank_address, rendezvous.join_timeout);
                serve(listener, &secret, server.clone());
                true
            };
            let failover = Failover {
                server: &server,
                connector: &connector,
                endpoint: address,
                start_as_node_0: &start_as_node_0,
                config: self.job.config(),
                join_timeout: rendezvous.join_timeout,
                exits: Default::default(),
            };
            self.lead_or_follow(&failover, follower, own, rendezvous.exit_timeout).await
        } else if has_server {
            self.lead(&server, own, rendezvous.exit_timeout).await
        } else {
            let exchange = async |report| follower.exchange(report).await;
            Ok((self.launch(REPORT_EVERY, exchange).await?, follower.history))
        }
    }

    fn first_leader(
        &self,
        token: &JoinToken,
        rank_address: Option<IpAddr>,
        join_timeout: Duration,
    ) -> Role {
        let mut own = roster::Machine::new(token, Ipv4Addr::LOCALHOST.into());
        own.rank_address = rank_address;
        let state = SharedState::new(own);
        Role::Leading(LocalCoordinator::new(self.job.config(), state, 0, join_timeout).into())
    }

    /// Decisions are made at the pace of this machine's own reports.
    async fn lead(
        &self,
        server: &Server,
        address: LeaderAddress,
        exit_timeout: Duration,
    ) -> anyhow::Result<(Outcome, JobHistory)> {
        let mut hook = OnIncident::new(self.job.on_incident.clone(), self.incidents.clone());
        let exchange = async |report| {
            let directive = server.as_leader(|it| own_exchange(it, report, &mut hook, address));
            Ok::<_, Infallible>(directive.unwrap_or_default())
        };
        let outcome = self.launch(Duration::ZERO, exchange).await?;
        Ok((outcome, finish_as_leader(server, hook, exit_timeout).await?.unwrap_or_default()))
    }

    async fn lead_or_follow(
        &self,
        failover: &Failover<'_>,
        mut follower: Follower<'_>,
        address: LeaderAddress,
        exit_timeout: Duration,
    ) -> anyhow::Result<(Outcome, JobHistory)> {
        let mut hook = OnIncident::new(self.job.on_incident.clone(), self.incidents.clone());
        let (server, mut copied) = (failover.server, None);
        let exchange = async |report| {
            if let Role::Leading(coordinator) = &mut *lock(&server.role) {
                follower.reset();
                return Ok(own_exchange(coordinator, report, &mut hook, address));
            }
            let directive = failover.follow(&mut follower, &mut copied, report).await;
            if let Role::Following { state: Some(state), .. } = &*lock(&server.role) {
                state.history.incidents.iter().for_each(|it| follower.history.note(it));
                follower.history.rescues.clone_from(&state.history.rescues);
                hook.skip(state.history.incidents.last());
            }
            directive
        };
        let outcome = tokio::select! {
            outcome = self.launch(REPORT_EVERY, exchange) => outcome?,
            never = failover.lead() => never,
        };
        Ok((
            outcome,
            finish_as_leader(server, hook, exit_timeout).await?.unwrap_or(follower.history),
        ))
    }

    /// Runs this machine's launcher and agent, until the launcher ends.
    async fn launch<E: Error>(
        &self,
        interval: Duration,
        exchange: impl AsyncFnMut(Report) -> Result<Directive, E>,
    ) -> anyhow::Result<Outcome> {
        // Containers often mount /dev/shm without the right to execute, which the plugin needs.
        let assets = private_dir(&std::env::temp_dir())?;
        let shared_dir =
            private_dir(Path::new("/dev/shm")).or_else(|_| private_dir(&std::env::temp_dir()))?;
        let shared = SharedDir(shared_dir.path().into());
        let agent = agent::Config {
            shared: shared.clone(),
            node: self.node.clone(),
            incidents: self.incidents.clone(),
            interval,
            uploads: None,
            is_attached: false,
        };
        let mut options = self.job.options.clone();
        options.has_free_restarts = self.job.config().size.is_some();
        options.variables.push((rankwarden_protocol::env::JOB_KEY, self.job_key.clone()));
        let launcher = launcher::Config {
            command: self.job.command.clone(),
            shared,
            assets: assets.path().into(),
            grace: self.job.grace.unwrap_or(GRACE),
            temporary: true,
            options,
        };
        tokio::select! {
            outcome = launcher::run(launcher, self.job.standby.clone()) => {
                outcome.context("the launcher cannot start the ranks")
            }
            never = agent::run(agent, exchange) => never,
        }
    }
}

fn serve(listener: TcpListener, secret: &SharedSecret, server: Arc<Server>) {
    let identity = tokio::sync::watch::channel(secret.identity.clone()).1;
    tokio::spawn(rankwarden_transport::serve(listener, identity, server, Default::default()));
}

/// The leader's answer to its own report.
fn own_exchange(
    coordinator: &mut LocalCoordinator,
    report: Report,
    hook: &mut OnIncident,
    address: LeaderAddress,
) -> Directive {
    hook.run_for(&coordinator.history.incidents, coordinator.last_saved(report.saved_bundle));
    let mut directive = coordinator.exchange(report).unwrap_or_else(|why| {
        if !std::mem::replace(&mut coordinator.has_left, true) {
            tracing::error!("giving up: {}", rankwarden_render::plain(&why));
        }
        Directive { order: Order::Exit { success: false }, ..Directive::default() }
    });
    let ip = coordinator.own_ip().unwrap_or(address.ip);
    LeaderAddress { ip, ..address }.fill_in(&mut directive);
    directive
}

/// A leader's last work once its own ranks are gone. Returns its history, if this machine is one.
async fn finish_as_leader(
    server: &Server,
    hook: OnIncident,
    exit_timeout: Duration,
) -> anyhow::Result<Option<JobHistory>> {
    let finish = async {
        if server.as_leader(|it| it.has_left) == Some(true) {
            let _ = tokio::time::timeout(LOST_AFTER, server.wait_until_copied()).await;
        }
        server.wait_for_followers(exit_timeout).await;
        let incidents = server.as_leader(|it| it.history.incidents.clone());
        hook.finish(&incidents.unwrap_or_default()).await;
    };
    tokio::select! {
        () = finish => {}
        () = terminated()? => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(server.as_leader(|it| it.history.clone()))
}
