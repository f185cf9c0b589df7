//! How the machines of one job find and trust each other. Node 0 runs the coordinator, and is the
//! host. The others are its guests.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use rankwarden_transport::SharedSecret;

const SECRET: &str = "RANKWARDEN_SECRET";
/// Whoever can reach the port can test guesses at it without asking us.
const SHORTEST_SECRET: usize = 16;

#[derive(Debug)]
pub struct Rendezvous {
    pub nodes: u32,
    /// `None` if the host is to deal it out.
    pub node_rank: Option<u32>,
    /// The host's name or address.
    pub host: String,
    pub port: u16,
    pub job: String,
    pub join_timeout: Duration,
}

/// What this machine has found out before it starts anything.
pub struct Meeting {
    pub address: SocketAddr,
    pub secret: SharedSecret,
    /// `None` for a guest.
    pub listener: Option<TcpListener>,
}

impl Rendezvous {
    pub async fn meet(&self) -> anyhow::Result<Meeting> {
        let secret = std::env::var_os(SECRET).unwrap_or_default();
        ensure!(
            secret.is_empty() || secret.len() >= SHORTEST_SECRET,
            "{SECRET} needs at least {SHORTEST_SECRET} characters, as from `openssl rand -hex 16`"
        );
        let address = self.look_up().await?;
        let listener = self.listen(address, !secret.is_empty())?;
        if listener.is_some() && secret.is_empty() {
            tracing::warn!(
                "listening only on {address}, where anyone can join; set {SECRET} on every node to change both"
            );
        }
        Ok(Meeting { address, secret: SharedSecret::new(secret.as_bytes(), &self.job)?, listener })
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

    fn listen(&self, address: SocketAddr, has_secret: bool) -> anyhow::Result<Option<TcpListener>> {
        let is_ours = UdpSocket::bind((address.ip(), 0)).is_ok();
        match self.node_rank {
            Some(0) if !is_ours && !has_secret => {
                bail!(
                    "this is node 0, but {} is not its address; to listen on all that it has, set {SECRET}",
                    address.ip()
                )
            }
            Some(1..) => return Ok(None),
            None if !is_ours => return Ok(None),
            _ => {}
        }
        let any: IpAddr = if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        match TcpListener::bind((if has_secret { any } else { address.ip() }, address.port())) {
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

/// What a guest says of itself, in the token of each request.
#[derive(Debug, PartialEq)]
pub struct Card {
    pub password: String,
    /// Drawn at random.
    pub id: u64,
    pub node_rank: Option<u32>,
    /// The nodes and the ranks on each, as the guest was told them.
    pub shape: (u32, u32),
}

impl Card {
    pub fn token(&self) -> String {
        let Self { password, id, node_rank, shape: (nodes, ranks) } = self;
        format!("{password}.{id}.{}.{nodes}.{ranks}", node_rank.unwrap_or(0))
    }

    pub fn read(token: &str) -> Option<Self> {
        let [password, id, node_rank, nodes, ranks, ..] = token.split('.').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self {
            password: password.into(),
            id: id.parse().ok()?,
            node_rank: Some(node_rank.parse().ok()?).filter(|rank| *rank > 0),
            shape: (nodes.parse().ok()?, ranks.parse().ok()?),
        })
    }
}
