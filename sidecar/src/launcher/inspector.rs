//! The inspector: looks at the ranks for the agent, in a container that has no launcher.
//!
//! Only a process of the trainer's container can measure its ranks, read their stacks and get their
//! GPUs' events. It signals nobody, holds none of the job's files, and ends with the container.

use std::io;

use rankwarden_protocol::Launcher;
use tokio::sync::mpsc;

use super::server::{self, Call};
use super::site_rules::SiteRules;
use super::trees::{Tree, Trees};
use crate::SharedDir;
use crate::link::{Location, Status};

/// The hidden subcommand that calls [`run_inspector`], with the shared folder as its argument.
pub const INSPECTOR_COMMAND: &str = "inspect";

/// Answers the agent for ever.
pub async fn run_inspector(shared: SharedDir) -> io::Result<()> {
    let (calls_in, mut calls) = mpsc::channel(1);
    let _server = server::start(&shared, SiteRules::of_pod(), calls_in)?;
    while let Some(Call { request, answer }) = calls.recv().await {
        let mut trees = Trees { master_port: request.master_port.unwrap_or(0), ..Trees::default() };
        for (rank, target) in request.targets {
            if let Location::Registered { parent, .. } = target.location {
                let tree =
                    Tree { roots: vec![parent], location: target.location, ..Tree::default() };
                trees.ranks.insert(rank, tree);
            }
        }
        let launcher = Launcher { attempt: request.attempt, ..Launcher::default() };
        let _ = answer.send((Status { launcher, ..Status::default() }, trees));
    }
    Ok(())
}
