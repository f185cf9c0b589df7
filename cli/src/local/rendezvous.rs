//! How the machines of one job find and trust each other. Node 0 runs the coordinator, and is the
//! leader. The others are its followers.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use rankwarden_coordinator::SizeRange;
use rankwarden_private::key;
use rankwarden_protocol::{Directive, Order};
use rankwarden_sidecar::launcher::PORTS;
use rankwarden_transport::SharedSecret;
use rustix::net::sockopt;
use serde::{Deserialize, Serialize};

/// The kernel gives a silent machine up after five such waits.
const KEEPALIVE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Rendezvous {
    /// The most that can take part, spares included.
    pub nodes: u32,
    /// `None` unless the job is elastic: it has a range of sizes, or spares.
    pub size: Option<SizeRange>,
    /// `None` if the leader is to assign it.
    pub node_rank: Option<u32>,
    /// The leader's name or address.
    pub host: String,
    pub port: u16,
    pub job: String,
    pub join_timeout: Duration,
    /// How long the leader waits to tell a suspended follower that the job is over.
    pub exit_timeout: Duration,
    /// Whether Slurm or mpirun has given this machine its place.
    pub by_scheduler: bool,
}

/// Where the leader listens, and the secret that it takes.
pub struct Endpoint {
    pub address: SocketAddr,
    pub secret: SharedSecret,
    /// `None` for a follower.
    pub listener: Option<TcpListener>,
    /// In an elastic job, where this machine answers the others.
    pub own_listener: Option<TcpListener>,
}

/// Where this machine reaches the leader, which may be itself.
#[derive(Clone, Copy)]
pub struct LeaderAddress {
    pub ip: IpAddr,
    /// Whether other machines can reach it too.
    pub listens_everywhere: bool,
}

impl LeaderAddress {
    /// The leader may know itself by an address that leads nowhere from other machines. So unless it
    /// was given one, its orders leave that address open.
    pub fn fill_in(self, directive: &mut Directive) {
        let master = match &mut directive.order {
            Order::Run(plan) => &mut plan.master,
            // A test listens only where it is told to, and a machine may resolve its own name to loopback.
            Order::Test(_) if self.ip.is_loopback() && self.listens_everywhere => return,
            Order::Test(test) => &mut test.master,
            _ => return,
        };
        if master.ip().is_unspecified() {
            master.set_ip(self.ip);
        }
    }
}

impl Rendezvous {
    pub const MAX_NODES: u32 = 4096;

    /// With torchrun's timeouts.
    pub fn new(
        nodes: u32,
        node_rank: Option<u32>,
        (host, port): (&str, u16),
        job: String,
    ) -> anyhow::Result<Self> {
        ensure!(
            nodes <= Self::MAX_NODES,
            "a job can have at most {} machines or tasks, not {nodes}",
            Self::MAX_NODES
        );
        ensure!(
            port != 0,
            "port 0 cannot be used with several machines; give them all the same fixed port"
        );
        Ok(Self {
            nodes,
            size: None,
            node_rank,
            host: host.trim_matches(['[', ']']).into(),
            port,
            job,
            join_timeout: Duration::from_secs(600),
            exit_timeout: Duration::from_secs(300),
            by_scheduler: false,
        })
    }

    pub async fn prepare(&self) -> anyhow::Result<Endpoint> {
        let secret = SharedSecret::new(&key::find()?, &self.job)?;
        let address = self.look_up().await?;
        let listener = self.listen(address)?;
        let own_listener = self.size.map(|_| self.listen_on_free_port(address)).transpose()?;
        Ok(Endpoint { address, secret, listener, own_listener })
    }

    /// A pod's or a cloud machine's name can appear some time after its peers have started.
    async fn look_up(&self) -> anyhow::Result<SocketAddr> {
        let (began, mut has_warned) = (Instant::now(), false);
        loop {
            let found = tokio::net::lookup_host((self.host.as_str(), self.port)).await;
            let best = |it: &SocketAddr| (it.is_ipv6(), it.ip().is_loopback());
            let error = match found.map(|addresses| addresses.min_by_key(best)) {
                Ok(Some(address)) => return Ok(address),
                Ok(None) => anyhow!("it has no address"),
                Err(error) => error.into(),
            };
            ensure!(began.elapsed() < self.join_timeout, "cannot look up {}: {error}", self.host);
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!("cannot look up {}, and will keep trying: {error}", self.host);
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Takes the endpoint. `None` if it belongs to another machine, or to another `run` on this one.
    pub fn listen(&self, address: SocketAddr) -> anyhow::Result<Option<TcpListener>> {
        let is_ours = UdpSocket::bind((address.ip(), 0)).is_ok();
        match self.node_rank {
            Some(1..) => return Ok(None),
            None if !is_ours => return Ok(None),
            _ => {}
        }
        match bind(&[SocketAddr::new(self.listening_ip(address), address.port())]) {
            // Another node of the job is on this machine, and came first.
            Err(error) if error.kind() == ErrorKind::AddrInUse && self.node_rank.is_none() => {
                Ok(None)
            }
            listener => listener
                .map(Some)
                .with_context(|| format!("cannot listen on port {}", address.port())),
        }
    }

    fn listen_on_free_port(&self, endpoint: SocketAddr) -> anyhow::Result<TcpListener> {
        let ports = (0..100).map(|_| fastrand::u16(PORTS)).filter(|port| *port != endpoint.port());
        let addresses: Vec<_> =
            ports.map(|port| SocketAddr::new(self.listening_ip(endpoint), port)).collect();
        bind(&addresses).context("cannot listen for the other machines")
    }

    pub fn leader_at(&self, address: SocketAddr) -> LeaderAddress {
        LeaderAddress {
            ip: address.ip(),
            listens_everywhere: self.listening_ip(address).is_unspecified(),
        }
    }

    fn listening_ip(&self, address: SocketAddr) -> IpAddr {
        let any: IpAddr = if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        // A machine may resolve its own name to loopback, so only the word counts.
        let is_local =
            self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        if is_local { address.ip() } else { any }
    }
}

/// Splits `HOST[:PORT]`.
pub fn endpoint(text: &str, default_port: u16) -> anyhow::Result<(&str, u16)> {
    // Without brackets, the colons of an IPv6 address do not begin a port.
    match text.rsplit_once(':').filter(|(host, _)| host.ends_with(']') || !host.contains(':')) {
        Some((host, port)) => {
            Ok((host, port.parse().with_context(|| format!("{port} is not a port"))?))
        }
        None => Ok((text, default_port)),
    }
}

/// Listens on the first free address. Connections take the keepalive settings from their listener.
fn bind(addresses: &[SocketAddr]) -> std::io::Result<TcpListener> {
    let listener = TcpListener::bind(addresses)?;
    sockopt::set_socket_keepalive(&listener, true)?;
    sockopt::set_tcp_keepidle(&listener, KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(&listener, KEEPALIVE)?;
    sockopt::set_tcp_keepcnt(&listener, 4)?;
    Ok(listener)
}

/// What a follower says about itself with each request.
#[derive(Debug, Default, PartialEq)]
pub struct JoinToken {
    pub password: String,
    /// Drawn at random.
    pub id: u64,
    pub node_rank: Option<u32>,
    /// The nodes and the ranks on each, as the follower was told them.
    pub size: (u32, u32),
    /// The machine's.
    pub name: String,
    /// Set in an elastic job.
    pub peer: Option<Peer>,
}

/// What any machine that may lead the job must know of the others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    /// Where it answers.
    pub port: u16,
    /// From `--local-addr`.
    pub rank_address: Option<IpAddr>,
    /// The least and the most nodes of an attempt.
    pub sizes: (u32, u32),
}

impl JoinToken {
    pub fn encode(&self) -> String {
        let Self { password, id, node_rank, size: (nodes, ranks), name, peer } = self;
        // A header holds only ASCII.
        let more =
            serde_json::json!([name, peer]).to_string().replace(|it: char| !it.is_ascii(), "_");
        format!("{password}.{id}.{}.{nodes}.{ranks}.{more}", node_rank.unwrap_or(0))
    }

    /// The flags in which all machines must agree.
    pub fn flags(&self) -> String {
        let (nodes, ranks) = self.size;
        let (min, max) = self.peer.as_ref().map_or((nodes, nodes), |peer| peer.sizes);
        let range = if min == max { max.to_string() } else { format!("{min}:{max}") };
        let spares = Some(nodes.saturating_sub(max)).filter(|count| *count > 0);
        let spares = spares.map(|count| format!(", --spare-nodes {count}")).unwrap_or_default();
        format!("--nnodes {range}{spares} and --nproc-per-node {ranks}")
    }

    pub fn decode(token: &str) -> Option<Self> {
        let [password, id, node_rank, nodes, ranks, ref rest @ ..] =
            token.splitn(6, '.').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let more = rest.first().and_then(|more| serde_json::from_str(more).ok());
        let (name, peer) = more.unwrap_or_default();
        Some(Self {
            password: password.into(),
            id: id.parse().ok()?,
            node_rank: Some(node_rank.parse().ok()?).filter(|rank| *rank > 0),
            size: (nodes.parse().ok()?, ranks.parse().ok()?),
            name,
            peer,
        })
    }
}
