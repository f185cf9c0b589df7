//! The commands that talk to a cluster, also as `kubectl rankwarden`.

use std::process::ExitCode;

use clap::Parser;

#[derive(Debug, clap::Subcommand)]
pub enum Command {}

/// Reads the command line, under whichever name the binary was called.
pub fn parse() -> crate::args::Args {
    crate::args::Args::parse()
}

pub async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {}
}
