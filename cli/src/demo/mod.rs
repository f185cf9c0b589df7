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
use rankwarden_protocol::MAX_RANKS_PER_SLOT;
use rankwarden_sidecar::launcher::Outcome;

use self::fault::{Fault, Kind};
use self::trainer::Checkpoint;
use crate::local;
use crate::output::print;

/// Long enough to show that a hang is named first and acted on later.
const STALL_TIMEOUT: Duration = Duration::from_secs(7);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The fault to inject (crashed, absent, frozen, mismatch, nan, gpu-fault or none), and in which rank.
    #[arg(long, value_name = "KIND[:RANK]", default_value = "absent")]
    pub fault: Fault,
    /// How many processes to train on.
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u32).range(2..=i64::from(MAX_RANKS_PER_SLOT)))]
    pub ranks: u32,
    /// Write the outcome and the incidents to this file, as JSON.
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args { fault, ranks, report } = args;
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

    let (outcome, history) = train(&faulty, ranks, fault, false, report).await?;
    if outcome == Outcome::Succeeded {
        for rank in 0..ranks {
            let last = Checkpoint::load(&faulty, rank)?.context("a rank left no checkpoint")?;
            ensure!(
                last == expected,
                "rank {rank} ended with other weights: {}",
                last.fingerprint()
            );
        }
        let attempt = history.attempts;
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
) -> anyhow::Result<(Outcome, local::JobHistory)> {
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
