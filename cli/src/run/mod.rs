//! `rankwarden run`: stands in for torchrun.

mod flags;
mod logs;
mod nodes;
mod numa;
mod options;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use rankwarden_protocol::{Cause, MAX_RANKS_PER_SLOT};
use rankwarden_sidecar::check;
use rankwarden_sidecar::launcher::{self, Options};

pub use self::flags::Args;
use self::flags::{CheckNodes, Ranks};
use crate::local::{self, Job};
use crate::program::{checked, find};
use crate::scheduler::Task;

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.unsupported.check()?;
    let mut job = args.supervision.job()?;
    if let Some(when) = args.check_nodes {
        job.policy.node_check.is_automatic = when != CheckNodes::Off;
        job.policy.node_check.preflight = when == CheckNodes::Preflight;
    }
    // The parser drops the `--`, so look for it just before the program's words.
    let is_command =
        std::env::args_os().rev().nth(args.program.len()).is_some_and(|word| word == "--");
    ensure!(
        !(args.module && args.no_python),
        "-m cannot be used with --no-python, because a module needs Python"
    );
    // torchrun takes `--` before a script too.
    let first = Path::new(&args.program[0]);
    let is_script = first.extension() == Some("py".as_ref()) && find(first).is_none();
    let command = match args.no_python || is_command && !args.module && !is_script {
        true => checked(args.program.clone())?,
        false => with_python(args.program.clone(), args.module)?,
    };
    let wants_standby = args.standby || !args.standby_modules.is_empty();
    if wants_standby && job.policy.observe {
        tracing::warn!("there will be no standby: --observe restarts nothing");
    }
    let task = Task::of_slurm(&|name| std::env::var(name).ok());
    let (ranks, rendezvous) = (count(args.nproc_per_node)?, args.nodes.rendezvous(task.as_ref())?);
    if let Some(task) = task.as_ref().filter(|_| rendezvous.is_none()) {
        tracing::warn!(
            "Slurm has started {} tasks, and each will train alone. For one job, leave out \
             --standalone, --nnodes and a local endpoint",
            task.count
        );
    }
    let moves_stragglers = job.policy.rules.iter().any(|it| it.causes.contains(&Cause::Straggler));
    if moves_stragglers && rendezvous.as_ref().is_none_or(|it| it.size.is_none()) {
        tracing::warn!("the rule for straggler has no effect without --spare-nodes");
    }
    let run_id = args.nodes.run_id(rendezvous.as_ref());
    let options = options::of(&args, run_id, ranks, launcher::is_launcher(&command))?;
    let job = Job {
        options: Options { rules: job.options.rules.clone(), ..options },
        command,
        ranks,
        standby: (wants_standby && !job.policy.observe).then_some(args.standby_modules),
        grace: local::or_variable(job.grace, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")?,
        local_addr: args.nodes.local_addr(rendezvous.is_none()),
        rendezvous,
        ..job
    };
    local::run_to_exit_code(job).await
}

fn count(ranks: Ranks) -> anyhow::Result<u32> {
    let cpus = || std::thread::available_parallelism().map_or(1, usize::from);
    let count = match ranks {
        Ranks::Count(count) => return Ok(count),
        Ranks::Gpus => {
            check::list_gpus().context("--nproc-per-node is gpu, and none can be found")?.len()
        }
        Ranks::Cpus => cpus(),
        Ranks::Auto => check::list_gpus().map_or_else(|_| cpus(), |gpus| gpus.len()),
    };
    ensure!(
        (1..=MAX_RANKS_PER_SLOT as usize).contains(&count),
        "a machine can run 1 to {MAX_RANKS_PER_SLOT} ranks, not {count}; set --nproc-per-node to \
         a number in that range"
    );
    Ok(count as u32)
}

/// torchrun takes its interpreter from `PYTHON_EXEC` too.
fn with_python(script: Vec<OsString>, is_module: bool) -> anyhow::Result<Vec<OsString>> {
    let path = Path::new(&script[0]);
    if !is_module && !path.exists() {
        bail!(
            "there is no script {}; to run another kind of command, put -- before it",
            path.display()
        );
    }
    let python = std::env::var_os("PYTHON_EXEC").or_else(|| {
        ["python", "python3"].into_iter().find_map(|name| find(Path::new(name))).map(OsString::from)
    });
    let python = python
        .context("there is no python or python3 on PATH; set PYTHON_EXEC to the interpreter")?;
    checked(
        [python, "-u".into()]
            .into_iter()
            .chain(is_module.then(|| "-m".into()))
            .chain(script)
            .collect(),
    )
}
