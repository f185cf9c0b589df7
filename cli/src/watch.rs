//! `rankwarden watch`: runs any command as it is, and watches the ranks that it starts.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::bail;

use crate::local::{self, Rendezvous, Supervision, endpoint};
use crate::program::checked;
use crate::scheduler::Task;

// torchrun's variables are meant for a torchrun in the command.
#[derive(Debug, clap::Args)]
#[command(
    override_usage = "rankwarden watch [OPTIONS] -- <COMMAND>...",
    mut_arg("max_restarts", |flag| flag.env(None)),
    mut_arg("shutdown_timeout", |flag| flag.env(None))
)]
pub struct Args {
    #[command(flatten)]
    supervision: Supervision,
    /// Under srun or mpirun: the address of task 0, which coordinates the job [default: its host, and a port derived from the job ID].
    #[arg(long, value_name = "HOST[:PORT]")]
    rdzv_endpoint: Option<String>,
    /// Under srun or mpirun: each task is a job of its own.
    #[arg(long)]
    standalone: bool,
    /// The command and its arguments.
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut job = args.supervision.job()?;
    job.options.only_watches = true;
    // A task of `watch` is no node, and has no known share of the GPUs.
    if std::mem::take(&mut job.policy.node_check).preflight {
        tracing::warn!("the preflight check is skipped: it needs `rankwarden run`");
    }
    (job.command, job.ranks) = (checked(args.command)?, 1);
    let variable = |name: &str| std::env::var(name).ok();
    let task = Task::of_slurm(&variable).or(Task::of_open_mpi(&variable));
    if let Some(task) = task.filter(|_| !args.standalone) {
        job.rendezvous = Some(rendezvous(&task, args.rdzv_endpoint.as_deref())?);
    }
    local::run_to_exit_code(job).await
}

fn rendezvous(task: &Task, given: Option<&str>) -> anyhow::Result<Rendezvous> {
    let address = match (given, &task.first_host) {
        (Some(text), _) => endpoint(text, task.port())?,
        (None, Some(host)) => (host.as_str(), task.port()),
        (None, None) => bail!(
            "the job spans several machines, and the host of rank 0 is not known. Name it with \
             --rdzv-endpoint HOST, or export MASTER_ADDR to the ranks"
        ),
    };
    let rendezvous = Rendezvous::new(task.count, Some(task.index), address, task.job.clone())?;
    Ok(Rendezvous { by_scheduler: true, ..rendezvous })
}
