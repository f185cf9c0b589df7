//! `rankwarden run`: stands in for torchrun.

mod flags;
mod logs;
mod nodes;
mod numa;
mod options;
mod policy;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use rankwarden_coordinator::Timeouts;
use rankwarden_operator::api::Recovery;
use rankwarden_protocol::{MAX_RANKS_PER_SLOT, env};
use rankwarden_sidecar::check;
use rankwarden_sidecar::launcher::{self, Outcome};
use rustix::fs::{Access, access};

pub use self::flags::Args;
use self::flags::Ranks;
use crate::local;

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.unsupported.check()?;
    let recovery = args.policy.as_deref().map(policy::read).transpose()?;
    let mut policy = recovery.as_ref().map(Recovery::policy).unwrap_or_default();
    policy.max_restarts = args.max_restarts.unwrap_or(policy.max_restarts);
    policy.observe |= args.observe;
    let stop = recovery.as_ref().and_then(Recovery::stop_timeout);
    let timeouts =
        Timeouts { stall: args.stall_timeout, busy: args.busy_timeout, start: None, stop };
    if let (Some(stall), Some(busy)) = (timeouts.stall, timeouts.busy) {
        ensure!(stall <= busy, "--stall-timeout cannot be longer than --busy-timeout");
    }
    if let Some(level) = std::env::var_os(env::WATCH_LEVEL) {
        ensure!(
            ["off", "light", "full"].map(OsStr::new).contains(&&*level),
            "{} must be off, light or full",
            env::WATCH_LEVEL
        );
    }
    // The parser drops the `--`, so look for it just before the program's words.
    let is_command =
        std::env::args_os().rev().nth(args.program.len()).is_some_and(|word| word == "--");
    ensure!(
        !(args.module && args.no_python),
        "a module needs Python, so -m cannot go with --no-python"
    );
    // torchrun takes `--` before a script too.
    let first = Path::new(&args.program[0]);
    let is_script = first.extension() == Some("py".as_ref()) && find(first).is_none();
    let command = match args.no_python || is_command && !args.module && !is_script {
        true => checked(args.program.clone())?,
        false => with_python(args.program.clone(), args.module)?,
    };
    let wants_standby = args.standby || !args.standby_modules.is_empty();
    if wants_standby && policy.observe {
        tracing::warn!("there will be no standby: --observe restarts nothing");
    }
    let (ranks, rendezvous) = (count(args.nproc_per_node)?, args.nodes.rendezvous()?);
    let job = local::Job {
        options: options::of(&args, ranks, launcher::is_launcher(&command))?,
        command,
        ranks,
        standby: (wants_standby && !policy.observe).then_some(args.standby_modules),
        policy,
        timeouts,
        grace: flags::or_variable(args.shutdown_timeout, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")?,
        rendezvous,
        local_addr: args.nodes.local_addr(),
        on_incident: args.on_incident,
        report: args.report,
    };
    let (outcome, story) = local::run(job).await?;
    if outcome == Outcome::Succeeded && launcher::has_lost_output() {
        bail!("the job has finished, but some of its output could not be written");
    }
    let last = story
        .incidents
        .last()
        .filter(|it| outcome == Outcome::Failed && it.attempt == story.attempts);
    let code = last.and_then(|incident| u8::try_from(incident.exit_code?).ok());
    Ok(code.unwrap_or(outcome.exit_code()).into())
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
        "a machine can run 1 to {MAX_RANKS_PER_SLOT} ranks, and not {count}"
    );
    Ok(count as u32)
}

fn checked(command: Vec<OsString>) -> anyhow::Result<Vec<OsString>> {
    let program = Path::new(&command[0]);
    ensure!(
        find(program).is_some(),
        "cannot run {}: it is not an executable file, here or on PATH",
        program.display()
    );
    Ok(command)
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

/// Finds a program as a shell would.
fn find(program: &Path) -> Option<PathBuf> {
    let runs = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if program.components().count() > 1 {
        return Some(program.into()).filter(runs);
    }
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(program)).find(runs)
}
