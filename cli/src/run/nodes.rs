//! torchrun's flags for several machines.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::builder::FalseyValueParser;
use rankwarden_sidecar::launcher::RUN_ID;

use super::flags::{or_variable, seconds};
use crate::local::Rendezvous;

const MAX_NODES: u32 = 4096;
/// torchrun's.
const STATIC_PORT: u16 = 29_500;
const C10D_PORT: u16 = 29_400;
const JOIN_TIMEOUT: Duration = Duration::from_secs(600);
const EXIT_BARRIER_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Several machines")]
pub struct Nodes {
    /// How many machines the job has.
    #[arg(long, env = "PET_NNODES", value_name = "N", default_value = "1", value_parser = nodes)]
    nnodes: u32,
    /// This machine's place among them. Node 0 coordinates. c10d deals the places out itself.
    #[arg(long, alias = "node_rank", env = "PET_NODE_RANK", value_name = "N", default_value_t = 0)]
    node_rank: u32,
    /// Node 0's name or address.
    #[arg(
        long,
        alias = "master_addr",
        env = "PET_MASTER_ADDR",
        value_name = "HOST",
        default_value = "127.0.0.1"
    )]
    master_addr: String,
    /// The port on which node 0 coordinates [default: 29500].
    #[arg(long, alias = "master_port", env = "PET_MASTER_PORT", value_name = "PORT")]
    master_port: Option<u16>,
    /// Stands for the last two.
    #[arg(
        long,
        alias = "rdzv_endpoint",
        env = "PET_RDZV_ENDPOINT",
        value_name = "HOST[:PORT]",
        default_value = ""
    )]
    #[arg(hide_default_value = true)]
    rdzv_endpoint: String,
    /// static: each machine is given its place. c10d: the endpoint's machine is node 0.
    #[arg(
        long,
        alias = "rdzv_backend",
        env = "PET_RDZV_BACKEND",
        value_name = "KIND",
        default_value = "static"
    )]
    #[arg(value_parser = backend)]
    rdzv_backend: String,
    /// The job's name, which all its machines must give. Ranks get it as TORCHELASTIC_RUN_ID.
    #[arg(long, alias = "rdzv_id", env = "PET_RDZV_ID", value_name = "NAME")]
    rdzv_id: Option<String>,
    /// Of these, join_timeout or timeout is read: the seconds to wait for all machines [default: 600].
    #[arg(long, alias = "rdzv_conf", env = "PET_RDZV_CONF", value_name = "KEY=VALUE,...")]
    rdzv_conf: Option<String>,
    /// Only this machine, whatever the flags above say.
    // The aliases are abbreviations that --standby would make ambiguous.
    #[arg(long, aliases = ["stan", "stand"], env = "PET_STANDALONE", value_parser = FalseyValueParser::new())]
    standalone: bool,
    /// With c10d or one machine: the address at which ranks reach this machine, if it is node 0.
    #[arg(long, alias = "local_addr", env = "PET_LOCAL_ADDR", value_name = "HOST")]
    local_addr: Option<String>,
    /// How long node 0 waits, once the job is over, to tell a machine that is suspended [default: 300].
    #[arg(long, alias = "exit_barrier_timeout", env = "PET_EXIT_BARRIER_TIMEOUT", value_name = "SECONDS", value_parser = seconds)]
    exit_barrier_timeout: Option<Duration>,
}

impl Nodes {
    fn is_alone(&self) -> bool {
        self.standalone || self.nnodes == 1
    }

    /// The ranks' `TORCHELASTIC_RUN_ID`. As under torchrun, a job on one machine gets a new one,
    /// unless it was given a port.
    pub fn run_id(&self) -> String {
        let given = self.rdzv_id.clone().filter(|_| !self.standalone);
        let random = || {
            let id = format!("{:032x}", fastrand::u128(..));
            [&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-")
        };
        let has_address = !self.rdzv_endpoint.is_empty() || self.master_port.is_some();
        let is_unnamed = self.standalone || self.is_alone() && !has_address;
        let default = || if is_unnamed { random() } else { "none".into() };
        given.or_else(|| std::env::var(RUN_ID).ok()).unwrap_or_else(default)
    }

    /// torchrun's static rendezvous has the master's address in its place.
    pub fn local_addr(&self) -> Option<String> {
        self.local_addr.clone().filter(|_| self.is_alone() || self.rdzv_backend == "c10d")
    }

    /// `None` for one machine, which needs no network.
    pub fn rendezvous(&self) -> anyhow::Result<Option<Rendezvous>> {
        if self.is_alone() {
            return Ok(None);
        }
        let is_static = self.rdzv_backend == "static";
        let static_port = self.master_port.unwrap_or(STATIC_PORT);
        let (host, port) = match self.rdzv_endpoint.trim() {
            "" if is_static => (self.master_addr.as_str(), static_port),
            "" => bail!("--rdzv-backend c10d needs --rdzv-endpoint"),
            text => endpoint(text, if is_static { static_port } else { C10D_PORT })?,
        };
        ensure!(port != 0, "several machines need a port that they all know, and not 0");
        let (rank, nodes) = (self.node_rank, self.nnodes);
        ensure!(
            rank < nodes || !is_static,
            "--node-rank is {rank}, but the nodes are 0 to {}",
            nodes - 1
        );
        let mut settings =
            self.rdzv_conf.iter().flat_map(|it| it.split(',')).filter_map(|it| it.split_once('='));
        let seconds = settings.find(|(key, _)| ["join_timeout", "timeout"].contains(&key.trim()));
        let seconds = seconds.map(|(_, seconds)| seconds.trim().parse::<u32>()).transpose();
        let seconds = seconds.context("the timeout in --rdzv-conf must be a number of seconds")?;
        Ok(Some(Rendezvous {
            nodes,
            node_rank: is_static.then_some(rank),
            host: host.trim_matches(['[', ']']).into(),
            port,
            job: self.rdzv_id.clone().unwrap_or_else(|| "none".into()),
            exit_timeout: or_variable(
                self.exit_barrier_timeout,
                "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT",
            )?
            .unwrap_or(EXIT_BARRIER_TIMEOUT),
            join_timeout: seconds.map_or(JOIN_TIMEOUT, |it| Duration::from_secs(it.into())),
        }))
    }
}

fn endpoint(text: &str, default_port: u16) -> anyhow::Result<(&str, u16)> {
    // Without brackets, the colons of an IPv6 address do not begin a port.
    match text.rsplit_once(':').filter(|(host, _)| host.ends_with(']') || !host.contains(':')) {
        Some((host, port)) => {
            Ok((host, port.parse().with_context(|| format!("{port} is not a port"))?))
        }
        None => Ok((text, default_port)),
    }
}

fn backend(text: &str) -> Result<String, String> {
    match text {
        "static" | "c10d" => Ok(text.into()),
        _ => Err("node 0 coordinates the job itself, so write static or c10d".into()),
    }
}

fn nodes(text: &str) -> Result<u32, String> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    match least.parse() {
        _ if least != most => Err("a job keeps its size, so write one number".into()),
        Ok(count @ 1..=MAX_NODES) => Ok(count),
        _ => Err(format!("write a number from 1 to {MAX_NODES}")),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        nodes: super::Nodes,
    }

    fn read(flags: &str) -> String {
        let line = Line::try_parse_from(["run"].into_iter().chain(flags.split(' ')));
        match line.map_err(anyhow::Error::from).and_then(|line| line.nodes.rendezvous()) {
            Ok(Some(it)) => format!(
                "{:?} of {} at {} {} in {:?}",
                it.node_rank, it.nodes, it.host, it.port, it.join_timeout
            ),
            Ok(None) => "alone".into(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn torchruns_ways_to_name_the_machines_are_understood() {
        for (flags, want) in [
            ("--nnodes=1:1 --rdzv-backend=c10d --rdzv-endpoint=localhost:0", "alone"),
            ("--standalone --nnodes=2", "alone"),
            ("--nnodes 2 --node_rank 1 --master_addr a", "Some(1) of 2 at a 29500 in 600s"),
            (
                "--nnodes 2 --rdzv_endpoint a:7 --rdzv_conf x=1,timeout=9",
                "Some(0) of 2 at a 7 in 9s",
            ),
            (
                "--nnodes 3:3 --rdzv-backend c10d --rdzv-endpoint a --node-rank 9",
                "None of 3 at a 29400",
            ),
            ("--nnodes 2 --rdzv-endpoint [fd00::1]:7", "at fd00::1 7"),
            ("--nnodes 2 --rdzv-endpoint [fd00::1]", "at fd00::1 29500"),
            ("--nnodes 2 --rdzv-endpoint fd00::1", "at fd00::1 29500"),
            ("--nnodes 1:4", "a job keeps its size"),
            ("--nnodes 2 --node-rank 2", "the nodes are 0 to 1"),
            ("--nnodes 2 --rdzv-backend c10d", "needs --rdzv-endpoint"),
            ("--nnodes 2 --rdzv-endpoint a:http", "http is not a port"),
        ] {
            assert!(read(flags).contains(want), "{flags}: {}", read(flags));
        }
    }
}
