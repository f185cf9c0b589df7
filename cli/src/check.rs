//! `rankwarden check`: tests the GPUs of this machine.

use std::io::{Write, stdout};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::value_parser;
use rankwarden_protocol::parse_duration;
use rankwarden_sidecar::check::{self, Options, PAIR_FLAG, WORKER_FLAG};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Fail if there are fewer GPUs than this.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    gpus: u32,
    /// Fail if NCCL cannot be loaded, instead of skipping that step.
    #[arg(long)]
    require_nccl: bool,
    /// The minimum bandwidth of copies within a GPU, reads and writes together [default: based on the card and the other GPUs].
    #[arg(long, value_name = "GB/S", value_parser = parse_rate)]
    min_memory_bandwidth: Option<f64>,
    /// The minimum bandwidth of copies from the host to a GPU [default: based on the link and the other GPUs].
    #[arg(long, value_name = "GB/S", value_parser = parse_rate)]
    min_host_bandwidth: Option<f64>,
    /// How long all steps together may take.
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_duration)]
    timeout: Duration,
    /// Print the steps and the verdict as JSON.
    #[arg(long)]
    json: bool,
    #[arg(long = WORKER_FLAG, hide = true)]
    worker: bool,
    #[arg(long = PAIR_FLAG, hide = true)]
    pair: bool,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let Args { gpus, require_nccl, min_memory_bandwidth, min_host_bandwidth, timeout, .. } = *args;
    if args.worker || args.pair {
        // Without a subscriber comm-lib would print its settings, which the user did not choose.
        tracing::subscriber::set_global_default(tracing_subscriber::registry())?;
        let work = if args.pair { check::test_pair } else { check::work };
        work().context("this worker is internal, and only rankwarden can start it")?;
        return Ok(ExitCode::SUCCESS);
    }
    let options = Options { gpus, require_nccl, min_memory_bandwidth, min_host_bandwidth, timeout };
    // The exit code tells the result even if nobody reads the output.
    let report = check::run(&options, |step| {
        if !args.json {
            let _ = writeln!(stdout(), "{step}");
        }
    });
    let last = if args.json { &serde_json::to_string_pretty(&report)? } else { &report.verdict };
    let _ = writeln!(stdout(), "{last}");
    Ok(if report.passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate: &f64| rate.is_finite() && *rate >= 0.0);
    rate.ok_or("write a number of GB/s, like 20 or 1.5")
}
