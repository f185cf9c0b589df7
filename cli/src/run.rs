//! `rankwarden run`: stands in for torchrun on one machine.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use rankwarden_coordinator::Timeouts;
use rankwarden_protocol::env;
use rustix::fs::{Access, access};

use crate::{args, local};

pub async fn run(args: args::Run) -> anyhow::Result<ExitCode> {
    let timeouts =
        Timeouts { stall: args.stall_timeout, busy: args.busy_timeout, ..Timeouts::default() };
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
    let command = if is_command { checked(args.program)? } else { with_python(args.program)? };
    let job = local::Job {
        command,
        ranks: args.nproc_per_node,
        max_restarts: args.max_restarts,
        observe: args.observe,
        timeouts,
        report: args.report,
    };
    Ok(local::run(job).await?.outcome.exit_code().into())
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
fn with_python(script: Vec<OsString>) -> anyhow::Result<Vec<OsString>> {
    let path = Path::new(&script[0]);
    if !path.exists() {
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
    checked([python, "-u".into()].into_iter().chain(script).collect())
}

/// Finds a program as a shell would.
fn find(program: &Path) -> Option<PathBuf> {
    let runs = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if program.components().count() > 1 {
        return Some(program.into()).filter(runs);
    }
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(program)).find(runs)
}
