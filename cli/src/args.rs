//! The command line. Hidden subcommands are how the parts start each other; running pods keep using
//! them, so they only ever gain flags.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand, value_parser};
use rankwarden_protocol::{MAX_RANKS_PER_SLOT, parse_duration};
use rankwarden_sidecar::launcher::INSPECTOR_COMMAND;

use crate::demo::fault::Fault;

const MAX_LOCAL_RANKS: i64 = MAX_RANKS_PER_SLOT as i64;

/// Names the rank that hangs or kills a training job, and restarts the job.
#[derive(Debug, Parser)]
#[command(name = "rankwarden", version)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Train a small model with a planted fault, and watch it recover. Needs no GPU or Python.
    Demo(Demo),
    /// Run a job on one machine or several, in place of torchrun.
    Run(Box<crate::run::Args>),
    /// Run any command as it is, such as mp.spawn, Lightning, mpirun or a Slurm task, and watch its ranks.
    Watch(Box<crate::watch::Args>),
    /// Name the rank and the cause from the dumps and logs of a job that hung or died.
    Analyze(Analyze),
    /// Test the GPUs of this machine.
    Check(crate::check::Args),
    #[command(flatten)]
    Kubectl(crate::kubectl::Command),
    /// One rank of the demo.
    #[command(hide = true)]
    DemoTrainer(Trainer),
    /// The Kubernetes operator.
    #[command(hide = true)]
    Operator(Operator),
    /// Write the CustomResourceDefinitions into each folder, or print them.
    #[command(hide = true)]
    Crd { folders: Vec<PathBuf> },
    /// What the chart's hooks do.
    #[command(hide = true)]
    Upkeep {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Print a bundle on the operator's volume, as a .tar.gz.
    #[command(hide = true)]
    Bundle { folder: PathBuf },
    /// Copy this binary into a pod's volume.
    #[command(hide = true)]
    Install {
        path: PathBuf,
        /// Also write here what a pod without a launcher loads. Then no failure holds the pod up.
        #[arg(long)]
        assets: Option<PathBuf>,
    },
    /// Run this subcommand again whenever it ends, until told to end.
    #[command(hide = true)]
    Attend {
        #[arg(last = true, required = true)]
        arguments: Vec<OsString>,
    },
    /// Register the rank that standard input describes, in a pod without a launcher.
    #[command(hide = true)]
    Register {
        #[arg(long)]
        shared: PathBuf,
        #[arg(long)]
        assets: PathBuf,
    },
    /// Look at ranks for the agent, in a pod without a launcher.
    #[command(hide = true, name = INSPECTOR_COMMAND)]
    Inspector { shared: PathBuf },
    /// A pod's launcher.
    #[command(hide = true)]
    Launch(Launch),
    /// A pod's agent.
    #[command(hide = true)]
    Agent(Agent),
}

#[derive(Debug, clap::Args)]
pub struct Demo {
    /// The fault to plant (crashed, absent, frozen, mismatch, nan, gpu-fault or none), and in which rank.
    #[arg(long, value_name = "KIND[:RANK]", default_value = "absent")]
    pub fault: Fault,
    /// How many processes to train on.
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(2..=MAX_LOCAL_RANKS))]
    pub ranks: u32,
    /// Write the outcome and the incidents to this file, as JSON.
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub struct Analyze {
    /// Flight recorder dumps, logs, kernel logs, pod lists or incidents: files, folders, archives,
    /// or - for standard input.
    #[arg(value_name = "PATH", required = true)]
    pub paths: Vec<PathBuf>,
    /// Print the verdict as JSON.
    #[arg(long)]
    pub json: bool,
    /// Also write a self-contained page.
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Also write a trace that Perfetto opens.
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Log rules and Xid classes that extend or override the built-in ones.
    #[arg(long, value_name = "FILE", env = "RANKWARDEN_RULES")]
    pub rules: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub struct Trainer {
    /// Where this rank keeps its checkpoint.
    #[arg(long, value_name = "DIR")]
    pub checkpoints: PathBuf,
    #[arg(long, default_value_t = 200)]
    pub steps: u64,
    /// A pause after each step.
    #[arg(long, value_parser = parse_duration)]
    pub step_time: Option<Duration>,
    /// A fault for the first attempt.
    #[arg(long, default_value = "none")]
    pub fault: Fault,
    #[arg(long)]
    pub quiet: bool,
}

#[derive(Debug, clap::Args)]
pub struct Operator {
    #[arg(long)]
    pub namespace: String,
    #[arg(long)]
    pub name: String,
    #[arg(long)]
    pub port: u16,
    #[arg(long)]
    pub metrics_port: Option<u16>,
    #[arg(long)]
    pub image: String,
    #[arg(long)]
    pub image_pull_policy: String,
    #[arg(long, env = "RANKWARDEN_POD")]
    pub pod: String,
    #[arg(long, default_value = "/evidence")]
    pub volume: PathBuf,
    #[arg(long, env = "RANKWARDEN_SETTINGS", default_value = "{}")]
    pub settings: String,
}

#[derive(Debug, clap::Args)]
pub struct Launch {
    #[arg(long)]
    pub shared: PathBuf,
    #[arg(long)]
    pub assets: PathBuf,
    #[arg(long, value_parser = parse_duration)]
    pub grace: Duration,
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}

#[derive(Debug, clap::Args)]
pub struct Agent {
    #[arg(long)]
    pub shared: PathBuf,
    #[arg(long)]
    pub incidents: PathBuf,
    #[arg(long)]
    pub operator: String,
    #[arg(long)]
    pub address: Option<IpAddr>,
    #[arg(long)]
    pub token: PathBuf,
    #[arg(long, env = "RANKWARDEN_AUTHORITY", allow_hyphen_values = true)]
    pub authority: String,
    #[arg(long, env = "RANKWARDEN_NODE")]
    pub node: Option<String>,
    /// The pod has no launcher of ours.
    #[arg(long)]
    pub attached: bool,
}

impl From<crate::kubectl::Command> for Args {
    fn from(command: crate::kubectl::Command) -> Self {
        Self { command: Command::Kubectl(command) }
    }
}
