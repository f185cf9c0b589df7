//! The `rankwarden` binary: arguments and wiring.

mod analyze;
mod args;
mod check;
mod cluster;
mod demo;
mod kubectl;
mod local;
mod logging;
mod output;
mod pod;
mod program;
mod run;
mod scheduler;
mod signals;
mod watch;

use std::io::Write;
use std::process::ExitCode;

use crate::args::{Args, Command};

fn main() -> ExitCode {
    // There is a reaper for each rank, and building the parser would cost each one memory.
    let result = match rankwarden_sidecar::launcher::reap_if_asked() {
        Some(kept) => kept.map(|()| ExitCode::SUCCESS).map_err(Into::into),
        None => dispatch(kubectl::parse::<Args>().command),
    };
    result.unwrap_or_else(|error| {
        let message = rankwarden_evidence::Secrets::own().redact(&format!("{error:#}"));
        // One write, so that the lines of several ranks do not mix.
        let line = format!("Error: {}\n", rankwarden_render::plain(&message));
        let _ = std::io::stderr().write_all(line.as_bytes());
        ExitCode::FAILURE
    })
}

fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    logging::start(&command);
    let mut runtime = match command {
        Command::Operator(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = runtime.enable_all().build()?;
    let done = |()| ExitCode::SUCCESS;
    let result = runtime.block_on(async {
        match command {
            Command::Demo(args) => demo::run(args).await,
            Command::Run(args) => run::run(*args).await,
            Command::Watch(args) => watch::run(*args).await,
            Command::Analyze(args) => Ok(analyze::run(&args)),
            Command::Check(args) => check::run(&args),
            Command::Kubectl(command) => kubectl::run::<Args>(command).await,
            Command::Upkeep { arguments } => cluster::upkeep(&arguments).await.map(done),
            Command::DemoTrainer(args) => demo::trainer::run(&args).map(done),
            Command::Operator(args) => cluster::operator(args).await.map(done),
            Command::Install { path, assets } => pod::install(&path, assets.as_deref()).map(done),
            Command::Launch(args) => pod::launch(args).await,
            Command::Agent(args) => pod::agent(args).await.map(done),
            Command::Attend { arguments } => pod::attend(&arguments).await.map(done),
            Command::Register { shared, assets } => pod::register(shared, &assets).map(done),
            Command::Inspector { shared } => pod::run_inspector(shared).await.map(done),
            Command::Crd { folders } => cluster::crds(&folders).map(done),
            Command::Bundle { folder } => cluster::bundle(&folder).map(done),
        }
    });
    // A look-up or a read that hangs must not hold the exit up.
    runtime.shutdown_background();
    result
}
