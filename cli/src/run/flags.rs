//! `run`'s flags. Those that torchrun has are written as there, and have its `PET_*` variables. As
//! there, a flag may be abbreviated, and the last of several counts.

use std::ffi::OsString;

use anyhow::{bail, ensure};
use clap::builder::FalseyValueParser;
use rankwarden_protocol::MAX_RANKS_PER_SLOT;
use rustix::process::Signal;

use super::logs::LogFlags;
use super::nodes::Nodes;
use super::numa::Binding;
use crate::local::Supervision;

#[derive(Debug, clap::Args)]
#[command(
    infer_long_args = true,
    args_override_self = true,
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
    #[command(flatten)]
    pub supervision: Supervision,
    /// Keep the next attempt's interpreters ready, with PyTorch imported. This costs memory.
    #[arg(long)]
    pub standby: bool,
    /// More packages or modules for the standby interpreters to import. Implies --standby.
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = module)]
    pub standby_modules: Vec<String>,
    /// When to test the machines in pairs, to find a bad one [default: auto, or the policy's].
    #[arg(long, value_name = "WHEN")]
    pub check_nodes: Option<CheckNodes>,
    /// The program is a Python module.
    #[arg(short, long, env = "PET_MODULE", value_parser = FalseyValueParser::new())]
    pub module: bool,
    /// The program is any command, as after --.
    #[arg(long, alias = "no_python", env = "PET_NO_PYTHON", value_parser = FalseyValueParser::new())]
    pub no_python: bool,
    /// The ranks' ROLE_NAME, which is also in the prefix of --tee.
    #[arg(long, env = "PET_ROLE", value_name = "NAME")]
    pub role: Option<String>,
    /// Bind each rank to CPUs near its GPU.
    #[arg(long, alias = "numa_binding", value_name = "MODE")]
    pub numa_binding: Option<Binding>,
    /// Show each rank only its own GPU, and give each the LOCAL_RANK 0.
    #[arg(long, alias = "virtual_local_rank", env = "PET_VIRTUAL_LOCAL_RANK", value_parser = FalseyValueParser::new())]
    pub virtual_local_rank: bool,
    /// Signals that are forwarded to the ranks and end the job. The four default signals always do.
    #[arg(
        long,
        alias = "signals_to_handle",
        env = "PET_SIGNALS_TO_HANDLE",
        value_name = "NAME,..."
    )]
    #[arg(default_value = "SIGTERM,SIGINT,SIGHUP,SIGQUIT", value_delimiter = ',', action = clap::ArgAction::Set, value_parser = signal)]
    pub signals_to_handle: Vec<(&'static str, i32)>,
    /// A Python script and its arguments or, after --, any command.
    #[arg(required_unless_present = "print_completion", trailing_var_arg = true)]
    pub program: Vec<OsString>,
    #[command(flatten)]
    pub unsupported: Unsupported,
    #[command(flatten)]
    pub logs: LogFlags,
    #[command(flatten)]
    pub nodes: Nodes,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum CheckNodes {
    /// After a second unexplained fault, and spares while they are idle.
    Auto,
    /// Also before the first attempt.
    Preflight,
    /// Never.
    Off,
}

#[derive(Clone, Copy, Debug)]
pub enum Ranks {
    Count(u32),
    Gpus,
    Cpus,
    Auto,
}

/// Flags of torchrun's that change nothing here, or that are taken only to be refused with a reason.
#[derive(Debug, clap::Args)]
pub struct Unsupported {
    // `ru` is an abbreviation that --rules would make ambiguous.
    #[arg(long, hide = true, aliases = ["run_path", "ru"], env = "PET_RUN_PATH", value_parser = FalseyValueParser::new())]
    run_path: bool,
    #[arg(long, hide = true, alias = "logs_specs")]
    logs_specs: Option<String>,
    #[arg(long, hide = true, alias = "event_log_handler", env = "PET_EVENT_LOG_HANDLER")]
    event_log_handler: Option<String>,
    #[arg(long, hide = true, alias = "print_completion")]
    print_completion: Option<String>,
    /// An exit is seen at once.
    #[arg(long, hide = true, alias = "monitor_interval")]
    monitor_interval: Option<f64>,
    /// torchrun uses it only with --run-path.
    #[arg(long, hide = true, alias = "start_method", value_parser = ["spawn", "fork", "forkserver"])]
    start_method: Option<String>,
}

impl Unsupported {
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(
            !self.run_path,
            "--run-path is not supported: leave it out, and the script runs as usual"
        );
        if self.print_completion.is_some() {
            bail!("--print-completion is not supported: use `rankwarden completion SHELL`");
        }
        for (flag, value, default) in [
            ("--logs-specs", &self.logs_specs, "default"),
            ("--event-log-handler", &self.event_log_handler, "null"),
        ] {
            ensure!(
                value.as_deref().is_none_or(|name| name == default),
                "{flag} is not supported, as it names a Python plugin of torchrun's; to keep it, \
                 run torchrun as the command: rankwarden run -- torchrun ..."
            );
        }
        Ok(())
    }
}

fn ranks(text: &str) -> Result<Ranks, String> {
    match (text, text.parse()) {
        ("gpu", _) => Ok(Ranks::Gpus),
        ("cpu", _) => Ok(Ranks::Cpus),
        ("auto", _) => Ok(Ranks::Auto),
        ("xpu", _) => Err("only NVIDIA GPUs can be counted; write the number of ranks".into()),
        (_, Ok(count @ 1..=MAX_RANKS_PER_SLOT)) => Ok(Ranks::Count(count)),
        (_, Ok(count)) => Err(format!("{count} is not in 1..={MAX_RANKS_PER_SLOT}")),
        (_, Err(_)) => Err("write a number, gpu, cpu or auto".into()),
    }
}

fn module(text: &str) -> Result<String, String> {
    let is_name = |it: &str| !it.is_empty() && it.chars().all(|c| c.is_alphanumeric() || c == '_');
    let name = text.split('.').all(is_name).then(|| text.into());
    name.ok_or("write a Python module name, such as transformers or megatron.core".into())
}

fn signal(text: &str) -> Result<(&'static str, i32), String> {
    const SIGNALS: [(&str, Signal); 14] = [
        ("SIGTERM", Signal::TERM),
        ("SIGINT", Signal::INT),
        ("SIGHUP", Signal::HUP),
        ("SIGQUIT", Signal::QUIT),
        ("SIGUSR1", Signal::USR1),
        ("SIGUSR2", Signal::USR2),
        ("SIGABRT", Signal::ABORT),
        ("SIGALRM", Signal::ALARM),
        ("SIGCONT", Signal::CONT),
        ("SIGPWR", Signal::POWER),
        ("SIGTSTP", Signal::TSTP),
        ("SIGURG", Signal::URG),
        ("SIGWINCH", Signal::WINCH),
        ("SIGXCPU", Signal::XCPU),
    ];
    let found = SIGNALS.iter().find(|(name, _)| *name == text.trim());
    let names = || format!("write one of {}", SIGNALS.map(|(name, _)| name).join(", "));
    found.map(|(name, signal)| (*name, signal.as_raw())).ok_or_else(names)
}
