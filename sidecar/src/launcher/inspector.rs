//! The inspector: the launcher's eyes without its hands, in a container that has no launcher.
//!
//! Only a process of the trainer's container can measure its ranks, read their stacks and hear their
//! GPUs. It signals nobody, holds none of the job's files, and ends with the container.

use std::io;

use rankwarden_protocol::Launcher;
use tokio::sync::mpsc;

use super::output::Output;
use super::server::{self, Call};
use super::trees::{Tree, Trees};
use crate::SharedDir;
use crate::link::{RankStatus, Seated, Status};

/// The hidden subcommand that runs [`run_inspector`], with the shared folder as its argument.
pub const INSPECTOR_COMMAND: &str = "inspect";

/// Answers the agent for ever.
pub async fn run_inspector(shared: SharedDir) -> io::Result<()> {
    let (calls_in, mut calls) = mpsc::channel(1);
    let _server = server::start(&shared, calls_in)?;
    while let Some(Call { request, answer }) = calls.recv().await {
        let Seated { attempt, master_port, ranks } = request.seated;
        // Where output is asked for, ports are read too.
        let output = request.all_output.then(String::new);
        let statuses = ranks.iter().map(|&(rank, ..)| RankStatus {
            rank,
            output: output.clone(),
            ..RankStatus::default()
        });
        let launcher = Launcher { attempt, ..Launcher::default() };
        let status = Status { launcher, ranks: statuses.collect(), ..Status::default() };
        let tree = |(rank, pid, reaper)| {
            (
                rank,
                Tree { reaper, output: Output::default(), inner: Some((pid, Output::default())) },
            )
        };
        let trees = Trees { ranks: ranks.into_iter().map(tree).collect(), master_port };
        let _ = answer.send((status, trees));
    }
    Ok(())
}
