//! `run`'s flags. Those that torchrun has are written as there, and have its `PET_*` variables.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::builder::FalseyValueParser;
use clap::value_parser;
use rankwarden_protocol::{MAX_RANKS_PER_SLOT, parse_duration};

use crate::local::Rendezvous;

const MAX_NODES: u32 = 4096;
/// torchrun's.
const STATIC_PORT: u16 = 29_500;
const C10D_PORT: u16 = 29_400;
const JOIN_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Debug, clap::Args)]
#[command(
    override_usage = "rankwarden run [OPTIONS] (<SCRIPT.py> [ARGS]... | -m <MODULE> [ARGS]... | -- <COMMAND>...)"
)]
pub struct Args {
    /// How many ranks to start on this machine: a number, gpu, cpu, or auto for gpu if there is one.
    #[arg(
        long,
        alias = "nproc_per_node",
        env = "PET_NPROC_PER_NODE",
        value_name = "N",
        default_value = "1"
    )]
    #[arg(value_parser = ranks)]
    pub nproc_per_node: Ranks,
    /// How many restarts to allow without ten minutes of progress between them.
    #[arg(
        long,
        alias = "max_restarts",
        env = "PET_MAX_RESTARTS",
        value_name = "N",
        default_value_t = 0
    )]
    pub max_restarts: u32,
    /// How long ranks may wait for one that does nothing [default: 2m, but 10m for an absent rank in the first hour].
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub stall_timeout: Option<Duration>,
    /// How long ranks may wait for one that is working, say on a checkpoint [default: 30m].
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub busy_timeout: Option<Duration>,
    /// Name faults and say what would be done, but leave the ranks alone.
    #[arg(long)]
    pub observe: bool,
    /// Keep the next attempt's interpreters ready, with PyTorch imported. This costs memory.
    #[arg(long)]
    pub standby: bool,
    /// Further packages or modules for them to import. Implies --standby.
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = module)]
    pub standby_modules: Vec<String>,
    /// Write the outcome and the incidents to this file, as JSON.
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// The program is a Python module.
    #[arg(short, long, env = "PET_MODULE", value_parser = FalseyValueParser::new())]
    pub module: bool,
    /// The program is any command, as after --.
    #[arg(long, alias = "no_python", env = "PET_NO_PYTHON", value_parser = FalseyValueParser::new())]
    pub no_python: bool,
    /// torchrun's, taken only to be refused with a reason.
    #[arg(long, hide = true, alias = "run_path")]
    pub run_path: bool,
    /// A Python script and its arguments or, after --, any command.
    #[arg(required = true, trailing_var_arg = true)]
    pub program: Vec<OsString>,
    #[command(flatten)]
    pub nodes: Nodes,
    #[command(flatten)]
    pub idle: Idle,
}

#[derive(Clone, Copy, Debug)]
pub enum Ranks {
    Count(u32),
    Gpus,
    Cpus,
    Auto,
}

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
    /// The port on which node 0 coordinates.
    #[arg(long, alias = "master_port", env = "PET_MASTER_PORT", value_name = "PORT", default_value_t = STATIC_PORT)]
    #[arg(value_parser = value_parser!(u16))]
    master_port: u16,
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
    #[arg(value_parser = ["static", "c10d"])]
    rdzv_backend: String,
    /// The job's name, which all its machines must give.
    #[arg(
        long,
        alias = "rdzv_id",
        env = "PET_RDZV_ID",
        value_name = "NAME",
        default_value = "none"
    )]
    rdzv_id: String,
    /// Of these, join_timeout or timeout is read: the seconds to wait for all machines [default: 600].
    #[arg(long, alias = "rdzv_conf", env = "PET_RDZV_CONF", value_name = "KEY=VALUE,...")]
    rdzv_conf: Option<String>,
    /// Only this machine, whatever the flags above say.
    #[arg(long, env = "PET_STANDALONE", value_parser = FalseyValueParser::new())]
    standalone: bool,
}

/// Flags of torchrun's that are taken, so that its scripts run, and have no effect.
#[derive(Debug, clap::Args)]
pub struct Idle {
    #[arg(long, hide = true, short)]
    tee: Option<OsString>,
    #[arg(long, hide = true, short)]
    redirects: Option<OsString>,
    #[arg(long, hide = true, alias = "log_dir")]
    log_dir: Option<OsString>,
    #[arg(long, hide = true, alias = "local_ranks_filter")]
    local_ranks_filter: Option<OsString>,
    #[arg(long, hide = true)]
    role: Option<OsString>,
    #[arg(long, hide = true, alias = "local_addr")]
    local_addr: Option<OsString>,
    #[arg(long, hide = true, alias = "monitor_interval")]
    monitor_interval: Option<OsString>,
    #[arg(long, hide = true, alias = "start_method")]
    start_method: Option<OsString>,
}

impl Idle {
    pub fn given(&self) -> Vec<&'static str> {
        let flags = [
            ("--tee", &self.tee),
            ("--redirects", &self.redirects),
            ("--log-dir", &self.log_dir),
            ("--local-ranks-filter", &self.local_ranks_filter),
            ("--role", &self.role),
            ("--local-addr", &self.local_addr),
            ("--monitor-interval", &self.monitor_interval),
            ("--start-method", &self.start_method),
        ];
        flags.into_iter().filter(|(_, value)| value.is_some()).map(|(name, _)| name).collect()
    }
}

impl Nodes {
    /// `None` for one machine, which needs no network.
    pub fn rendezvous(&self) -> anyhow::Result<Option<Rendezvous>> {
        if self.standalone || self.nnodes == 1 {
            return Ok(None);
        }
        let is_static = self.rdzv_backend == "static";
        let (host, port) = match self.rdzv_endpoint.trim() {
            "" if is_static => (self.master_addr.as_str(), self.master_port),
            "" => bail!("--rdzv-backend c10d needs --rdzv-endpoint"),
            text => endpoint(text, if is_static { self.master_port } else { C10D_PORT })?,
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
            job: self.rdzv_id.clone(),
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

fn ranks(text: &str) -> Result<Ranks, String> {
    match (text, text.parse()) {
        ("gpu", _) => Ok(Ranks::Gpus),
        ("cpu", _) => Ok(Ranks::Cpus),
        ("auto", _) => Ok(Ranks::Auto),
        (_, Ok(count @ 1..=MAX_RANKS_PER_SLOT)) => Ok(Ranks::Count(count)),
        (_, Ok(count)) => Err(format!("{count} is not in 1..={MAX_RANKS_PER_SLOT}")),
        (_, Err(_)) => Err("write a number, gpu, cpu or auto".into()),
    }
}

fn module(text: &str) -> Result<String, String> {
    let is_name = |it: &str| !it.is_empty() && it.chars().all(|c| c.is_alphanumeric() || c == '_');
    let name = text.split('.').all(is_name).then(|| text.into());
    name.ok_or("write it as after `import`, such as transformers or megatron.core".into())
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
