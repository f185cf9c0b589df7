//! torchrun's flags for several machines.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::builder::FalseyValueParser;
use rankwarden_coordinator::SizeRange;
use rankwarden_sidecar::launcher::RUN_ID;

use crate::local::{Rendezvous, SETTLE, endpoint, or_variable, seconds};
use crate::scheduler::Task;

const MAX_NODES: u32 = Rendezvous::MAX_NODES;
/// torchrun's.
const STATIC_PORT: u16 = 29_500;
const C10D_PORT: u16 = 29_400;
const LAST_CALL: Duration = Duration::from_secs(30);

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Several machines")]
pub struct Nodes {
    /// How many machines the job has. With a range, the job continues without lost machines and adds new ones [default: the number of Slurm's tasks under srun, or else 1].
    #[arg(long, env = "PET_NNODES", value_name = "N|MIN:MAX", value_parser = nodes)]
    nnodes: Option<(u32, u32)>,
    /// How many more machines stand by, to replace one that is lost or bad. Start `run` on them as on the others.
    #[arg(long, alias = "spare_nodes", value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u32).range(..MAX_NODES as i64))]
    spare_nodes: u32,
    /// This machine's node rank. Node 0 coordinates the job. c10d assigns node ranks itself.
    #[arg(long, alias = "node_rank", env = "PET_NODE_RANK", value_name = "N")]
    node_rank: Option<u32>,
    /// Node 0's name or address [default: Slurm's first node under srun, or else 127.0.0.1].
    #[arg(long, alias = "master_addr", env = "PET_MASTER_ADDR", value_name = "HOST")]
    master_addr: Option<String>,
    /// The port on which node 0 coordinates [default: 29500].
    #[arg(long, alias = "master_port", env = "PET_MASTER_PORT", value_name = "PORT")]
    master_port: Option<u16>,
    /// Sets both --master-addr and --master-port.
    #[arg(
        long,
        alias = "rdzv_endpoint",
        env = "PET_RDZV_ENDPOINT",
        value_name = "HOST[:PORT]",
        default_value = ""
    )]
    #[arg(hide_default_value = true)]
    rdzv_endpoint: String,
    /// static: each machine is given its --node-rank. c10d: the endpoint's machine is node 0.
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
    /// Rendezvous settings, in seconds: join_timeout (or timeout) to wait for the minimum number of machines (600), and last_call_timeout to wait for more (30). Other keys are ignored.
    #[arg(long, alias = "rdzv_conf", env = "PET_RDZV_CONF", value_name = "KEY=VALUE,...")]
    rdzv_conf: Option<String>,
    /// Run on this machine only, and ignore the flags above.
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
    /// The ranks' `TORCHELASTIC_RUN_ID`. As under torchrun, a job on one machine gets a new one,
    /// unless it was given a port.
    pub fn run_id(&self, rendezvous: Option<&Rendezvous>) -> String {
        let given = self.rdzv_id.clone().filter(|_| !self.standalone);
        let random = || {
            let id = format!("{:032x}", fastrand::u128(..));
            [&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-")
        };
        let has_address = !self.rdzv_endpoint.is_empty() || self.master_port.is_some();
        let is_unnamed = self.standalone || rendezvous.is_none() && !has_address;
        let default = || if is_unnamed { random() } else { "none".into() };
        given.or_else(|| std::env::var(RUN_ID).ok()).unwrap_or_else(default)
    }

    /// torchrun's static rendezvous has the master's address in its place.
    pub fn local_addr(&self, is_alone: bool) -> Option<String> {
        self.local_addr.clone().filter(|_| is_alone || self.rdzv_backend == "c10d")
    }

    /// `None` for one machine, which needs no network. What the flags leave out comes from Slurm's `task`.
    pub fn rendezvous(&self, task: Option<&Task>) -> anyhow::Result<Option<Rendezvous>> {
        let address = Some(self.rdzv_endpoint.trim()).filter(|it| !it.is_empty());
        let mut given = address.into_iter().chain(self.master_addr.as_deref());
        let is_local = given.any(|it| it.starts_with("localhost") || it.starts_with("127."));
        let of_slurm = task.filter(|_| !is_local).map(|task| task.count);
        let active = of_slurm.unwrap_or(1).saturating_sub(self.spare_nodes).max(1);
        let (min, max) = self.nnodes.unwrap_or((active, active));
        let nodes = max + self.spare_nodes;
        if self.standalone || nodes == 1 {
            return Ok(None);
        }
        let task = task.filter(|task| (min..=nodes).contains(&task.count));
        let is_static = self.rdzv_backend == "static";
        let static_port = self.master_port.unwrap_or(STATIC_PORT);
        let of_task = task.and_then(|it| {
            Some((it.first_host.as_deref()?, self.master_port.unwrap_or(it.port())))
        });
        let address = match (address, &self.master_addr, of_task) {
            (Some(text), ..) => endpoint(text, if is_static { static_port } else { C10D_PORT })?,
            (None, Some(host), _) if is_static => (host.as_str(), static_port),
            (None, _, Some(address)) => address,
            _ if is_static => ("127.0.0.1", static_port),
            _ => bail!("--rdzv-backend c10d needs --rdzv-endpoint"),
        };
        let rank = self.node_rank.or(task.map(|task| task.index)).unwrap_or(0);
        ensure!(
            rank < nodes || !is_static,
            "--node-rank is {rank}, but the nodes are 0 to {}",
            nodes - 1
        );
        let shrink_after = self.setting(&["last_call_timeout"])?.unwrap_or(LAST_CALL);
        let size = SizeRange { min, max, step: 1, shrink_after, grow_after: SETTLE };
        let job = self.rdzv_id.clone().unwrap_or_else(|| "none".into());
        // The machines of an elastic job can all be given the same command.
        let has_place = is_static && (min == nodes || self.node_rank.is_some() || task.is_some());
        let usual = Rendezvous::new(nodes, has_place.then_some(rank), address, job)?;
        let exit_timeout =
            or_variable(self.exit_barrier_timeout, "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT")?;
        let by_scheduler = task.is_some() && is_static && self.node_rank.is_none();
        Ok(Some(Rendezvous {
            exit_timeout: exit_timeout.unwrap_or(usual.exit_timeout),
            join_timeout: self.setting(&["join_timeout", "timeout"])?.unwrap_or(usual.join_timeout),
            size: (min < nodes).then_some(size),
            by_scheduler,
            ..usual
        }))
    }

    /// The first timeout in `--rdzv-conf` with one of these names.
    fn setting(&self, names: &[&str]) -> anyhow::Result<Option<Duration>> {
        let mut settings =
            self.rdzv_conf.iter().flat_map(|it| it.split(',')).filter_map(|it| it.split_once('='));
        let Some((key, seconds)) = settings.find(|(key, _)| names.contains(&key.trim())) else {
            return Ok(None);
        };
        let wrong = || format!("{} in --rdzv-conf must be a number of seconds", key.trim());
        Ok(Some(Duration::from_secs(seconds.trim().parse::<u32>().with_context(wrong)?.into())))
    }
}

fn backend(text: &str) -> Result<String, String> {
    match text {
        "static" | "c10d" => Ok(text.into()),
        _ => Err("node 0 coordinates the job itself, so write static or c10d".into()),
    }
}

fn nodes(text: &str) -> Result<(u32, u32), String> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    match (least.parse(), most.parse()) {
        (Ok(min @ 1..=MAX_NODES), Ok(max @ 1..=MAX_NODES)) if min <= max => Ok((min, max)),
        _ => Err(format!("write a number from 1 to {MAX_NODES}, or a range such as 2:4")),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::Task;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        nodes: super::Nodes,
    }

    fn read(flags: &str) -> String {
        read_in(None, flags)
    }

    fn read_in(task: Option<&Task>, flags: &str) -> String {
        let line = Line::try_parse_from(["run"].into_iter().chain(flags.split(' ')));
        match line.map_err(anyhow::Error::from).and_then(|line| line.nodes.rendezvous(task)) {
            Ok(Some(it)) => format!(
                "{:?} of {} at {} {} in {:?}, {:?}",
                it.node_rank,
                it.nodes,
                it.host,
                it.port,
                it.join_timeout,
                it.size.map(|it| (it.min, it.max, it.shrink_after))
            ),
            Ok(None) => "alone".into(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn under_srun_what_the_flags_leave_out_comes_from_slurm() {
        let task = Task { index: 2, count: 4, first_host: Some("n1".into()), job: "7.0".into() };
        let usual = format!("Some(2) of 4 at n1 {}", task.port());
        for (flags, want) in [
            ("--rdzv-id=a", &*usual),
            ("--nnodes=4", &usual),
            ("--master-port=7", "Some(2) of 4 at n1 7"),
            ("--master-addr=a --node-rank=1", "Some(1) of 4 at a 29500"),
            ("--rdzv-backend=c10d --rdzv-endpoint=a", "None of 4 at a 29400"),
            ("--nnodes=2 --master-addr=a", "Some(0) of 2 at a 29500"),
            ("--spare-nodes=1", "Some((3, 3, 30s))"),
            ("--nnodes=2:8", "Some(2) of 8 at n1"),
            ("--nnodes=1", "alone"),
            ("--standalone", "alone"),
            ("--rdzv-backend=c10d --rdzv-endpoint=localhost:0", "alone"),
        ] {
            let got = read_in(Some(&task), flags);
            assert!(got.contains(want), "{flags}: {got}");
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
            ("--nnodes 1:4", "None of 4 at 127.0.0.1 29500 in 600s, Some((1, 4, 30s))"),
            (
                "--nnodes 2 --spare-nodes 1 --rdzv-conf last_call_timeout=3",
                "of 3 at 127.0.0.1 29500 in 600s, Some((2, 2, 3s))",
            ),
            ("--nnodes 4:2", "or a range such as 2:4"),
            ("--nnodes 2 --node-rank 2", "the nodes are 0 to 1"),
            ("--nnodes 2 --rdzv-backend c10d", "needs --rdzv-endpoint"),
            ("--nnodes 2 --rdzv-endpoint a:http", "http is not a port"),
        ] {
            assert!(read(flags).contains(want), "{flags}: {}", read(flags));
        }
    }
}
