//! Watching ranks that the pod's own command starts, as under a JobSet or a StatefulSet.
//!
//! ```text
//! trainer's container                              agent's container
//!   preload ─▶ shim ─▶ `seat` ─▶ seats/ ◀── reads ── stand-in ◀── agent
//!                        └─▶ inspector ◀───── asks ───────┘
//! ```
//!
//! The shim (`shim/_rankwarden/registration.py`) gives each rank a seat. The stand-in answers the agent as
//! a launcher would, from the seats and from what the inspector sees, and outlives the container.

mod hall;
mod seat;
mod stand_in;

use std::io;
use std::path::Path;

use rankwarden_protocol::{Directive, Exit, Order, Report};

pub use self::seat::seat;
pub(crate) use self::stand_in::StandIn;
use crate::launcher::assets;

const PRELOAD: &[u8] = include_bytes!(env!("RANKWARDEN_PRELOAD"));

/// Writes what the trainer's container loads, with its `ld.so.preload`. That file is there even on
/// failure, and then empty, so that the container starts all the same.
pub fn install(assets: &Path) -> io::Result<()> {
    let (list, library) = (assets.join("ld.so.preload"), assets.join("librankwarden-preload.so"));
    std::fs::create_dir_all(assets)?;
    std::fs::write(&list, "")?;
    assets::write(assets)?;
    std::fs::write(&library, PRELOAD)?;
    std::fs::write(list, format!("{}\n", library.display()))
}

/// Tells an agent whose pod is ending whether the operator still needs it: a pod ends moments after
/// its rank, before the verdict is in and the evidence is saved.
#[derive(Debug, Default)]
pub struct ShutdownGate {
    /// The attempt of the latest incident that was handed to the agent to save.
    saved: Option<u32>,
}

impl ShutdownGate {
    /// Whether the agent may go after this exchange.
    pub fn may_go(&mut self, report: &Report, directive: Option<&Directive>) -> bool {
        let attempt = report.launcher.unwrap_or_default().attempt;
        if let Some(save) = directive.and_then(|directive| directive.save.as_ref()) {
            self.saved = Some(save.incident.attempt);
            return false;
        }
        let is_well = report.ranks.iter().all(|rank| rank.process.exit() == Some(Exit::SUCCESS))
            && report.discovered.as_ref().is_none_or(|discovered| discovered.vanished.is_empty());
        let is_over = directive.is_some_and(|it| it.order != Order::Watch { attempt });
        is_well || is_over || self.saved == Some(attempt)
    }
}
