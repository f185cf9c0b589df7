//! How the machines of one job find and trust each other. Node 0 runs the coordinator, and is the
//! leader. The others are its followers.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use rankwarden_private::key;
use rankwarden_transport::SharedSecret;
use rustix::net::sockopt;

/// The kernel gives a silent machine up after five such waits.
const KEEPALIVE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Rendezvous {
    pub nodes: u32,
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
            "a job can have {} machines or tasks, and not {nodes}",
            Self::MAX_NODES
        );
        ensure!(port != 0, "several machines need a port that they all know, and not 0");
        Ok(Self {
            nodes,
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
        if let Some(listener) = &listener {
            probe_silent_peers(listener)?;
        }
        Ok(Endpoint { address, secret, listener })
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

    fn listen(&self, address: SocketAddr) -> anyhow::Result<Option<TcpListener>> {
        let is_ours = UdpSocket::bind((address.ip(), 0)).is_ok();
        match self.node_rank {
            Some(1..) => return Ok(None),
            None if !is_ours => return Ok(None),
            _ => {}
        }
        let any: IpAddr = if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        // A machine may resolve its own name to loopback, so only the word counts.
        let is_local =
            self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        match TcpListener::bind((if is_local { address.ip() } else { any }, address.port())) {
            // Another node of the job is on this machine, and came first.
            Err(error) if error.kind() == ErrorKind::AddrInUse && self.node_rank.is_none() => {
                Ok(None)
            }
            listener => listener
                .map(Some)
                .with_context(|| format!("cannot listen on port {}", address.port())),
        }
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

/// Connections take these settings from their listener.
fn probe_silent_peers(listener: &TcpListener) -> rustix::io::Result<()> {
    sockopt::set_socket_keepalive(listener, true)?;
    sockopt::set_tcp_keepidle(listener, KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(listener, KEEPALIVE)?;
    sockopt::set_tcp_keepcnt(listener, 4)
}

/// What a follower says about itself with each request.
#[derive(Debug, PartialEq)]
pub struct JoinToken {
    pub password: String,
    /// Drawn at random.
    pub id: u64,
    pub node_rank: Option<u32>,
    /// The nodes and the ranks on each, as the follower was told them.
    pub size: (u32, u32),
}

impl JoinToken {
    pub fn encode(&self) -> String {
        let Self { password, id, node_rank, size: (nodes, ranks) } = self;
        format!("{password}.{id}.{}.{nodes}.{ranks}", node_rank.unwrap_or(0))
    }

    pub fn decode(token: &str) -> Option<Self> {
        let [password, id, node_rank, nodes, ranks, ..] = token.split('.').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self {
            password: password.into(),
            id: id.parse().ok()?,
            node_rank: Some(node_rank.parse().ok()?).filter(|rank| *rank > 0),
            size: (nodes.parse().ok()?, ranks.parse().ok()?),
        })
    }
}
