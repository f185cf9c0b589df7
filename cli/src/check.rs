//! `rankwarden check`: tests the GPUs of this machine.

use std::process::ExitCode;

#[derive(Debug, clap::Args)]
pub struct Args {}

pub fn run(_: &Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("no test is built in")
}
