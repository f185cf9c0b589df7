//! The command line. Hidden subcommands are how the parts start each other; running pods keep using
//! them, so they only ever gain flags.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Parser, Subcommand};
use rankwarden_sidecar::launcher::INSPECTOR_COMMAND;

use crate::{analyze, check, cluster, demo, kubectl, pod, run, watch};

/// Finds the rank that makes a training job hang or crash, and restarts the job.
#[derive(Debug, Parser)]
#[command(name = "rankwarden", version)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Train a small model with an injected fault, and watch it recover. Needs no GPU or Python.
    Demo(demo::Args),
    /// Run a job on one machine or several, in place of torchrun.
    Run(Box<run::Args>),
    /// Run any command as it is, such as mp.spawn, Lightning, mpirun or a Slurm task, and watch its ranks.
    Watch(Box<watch::Args>),
    /// Find the faulty rank and the cause in the dumps and logs of a job that hung or died.
    Analyze(analyze::Args),
    /// Test the GPUs of this machine.
    Check(check::Args),
    #[command(flatten)]
    Kubectl(kubectl::Command),
    /// One rank of the demo.
    #[command(hide = true)]
    DemoTrainer(demo::trainer::Args),
    /// The Kubernetes operator.
    #[command(hide = true)]
    Operator(cluster::OperatorArgs),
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
    Launch(pod::LaunchArgs),
    /// A pod's agent.
    #[command(hide = true)]
    Agent(pod::AgentArgs),
}

impl From<crate::kubectl::Command> for Args {
    fn from(command: crate::kubectl::Command) -> Self {
        Self { command: Command::Kubectl(command) }
    }
}
