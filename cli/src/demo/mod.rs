//! `rankwarden demo`: trains once without a fault and once with one, and compares the weights.

pub mod fault;
mod model;
pub mod trainer;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use rankwarden_coordinator::{Policy, Timeouts};
use rankwarden_sidecar::launcher::Outcome;

use self::fault::{Fault, Kind};
use self::trainer::Checkpoint;
use crate::output::print;
use crate::{args, local};

/// Long enough to show that a hang is named first and acted on later.
const STALL_TIMEOUT: Duration = Duration::from_secs(7);

pub async fn run(args: args::Demo) -> anyhow::Result<ExitCode> {
    let args::Demo { fault, ranks, report } = args;
    let rank = fault.rank(ranks)?;
    let dir = local::private_dir(&std::env::temp_dir())?;
    let (clean, faulty) = (dir.path().join("clean"), dir.path().join("faulty"));

    let (reference, _) = train(&clean, ranks, Fault::NONE, true, None).await?;
    if reference != Outcome::Succeeded {
        return Ok(reference.exit_code().into());
    }
    let expected =
        Checkpoint::load(&clean, 0)?.context("the run without a fault left no checkpoint")?;
    let weights = expected.fingerprint();
    print(&format!("Without a fault, {ranks} ranks end with the weights {weights}.\n"))?;
    print(&match fault.kind {
        Kind::None => "Training again, with no fault.\n\n".into(),
        kind => format!("Training again, and this time rank {rank} will {}.\n\n", kind.deed()),
    })?;

    let (outcome, story) = train(&faulty, ranks, fault, false, report).await?;
    if outcome == Outcome::Succeeded {
        for rank in 0..ranks {
            let last = Checkpoint::load(&faulty, rank)?.context("a rank left no checkpoint")?;
            ensure!(
                last == expected,
                "rank {rank} ended with other weights: {}",
                last.fingerprint()
            );
        }
        let attempt = story.attempts;
        print(&format!("\nFinished in attempt {attempt} with the same weights: {weights}.\n"))?;
    }
    Ok(outcome.exit_code().into())
}

async fn train(
    checkpoints: &Path,
    ranks: u32,
    fault: Fault,
    quiet: bool,
    report: Option<PathBuf>,
) -> anyhow::Result<(Outcome, local::Story)> {
    let mut command: Vec<OsString> = vec![std::env::current_exe()?.into(), "demo-trainer".into()];
    command.extend(["--checkpoints".into(), checkpoints.into(), format!("--fault={fault}").into()]);
    command.extend(quiet.then(|| "--quiet".into()));
    let timeouts = Timeouts { stall: Some(STALL_TIMEOUT), ..Timeouts::default() };
    local::run(local::Job {
        command,
        ranks,
        policy: Policy { max_restarts: 3, ..Policy::default() },
        timeouts,
        report,
        ..local::Job::default()
    })
    .await
}
