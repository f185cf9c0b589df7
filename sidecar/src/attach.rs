//! Watching ranks that the pod's own command starts, as under a JobSet or a StatefulSet.
//!
//! ```text
//! trainer's container                                  agent's container
//!   preload ─▶ shim ─▶ `register` ─▶ ranks/ ◀── reads ── agent
//!                          └─▶ inspector ◀───── asks ──────┘
//! ```
//!
//! Without a launcher, the shim runs `rankwarden register` for each rank. That also starts the
//! inspector, which looks at the ranks for the agent.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rankwarden_protocol::{Directive, Exit, Order, Report};

use crate::SharedDir;
use crate::launcher::{INSPECTOR_COMMAND, assets, registrar};

const PRELOAD: &[u8] = include_bytes!(env!("RANKWARDEN_PRELOAD"));
const KEEP_PRELOAD: &[u8] = include_bytes!(env!("RANKWARDEN_KEEP_PRELOAD"));

/// Writes what the trainer's container loads, with its `ld.so.preload`. That file is there even on
/// failure, and then empty, so that the container starts all the same.
pub fn install(assets: &Path) -> io::Result<()> {
    let (list, library) = (assets.join("ld.so.preload"), assets.join("librankwarden-preload.so"));
    std::fs::create_dir_all(assets)?;
    std::fs::write(&list, "")?;
    std::fs::write(assets.join("keep-preload"), KEEP_PRELOAD)?;
    std::fs::set_permissions(assets.join("keep-preload"), PermissionsExt::from_mode(0o755))?;
    assets::write(assets)?;
    std::fs::write(&library, PRELOAD)?;
    std::fs::write(list, format!("{}\n", library.display()))
}

/// Answers the shim's `request` to register a rank, in the trainer's container.
pub fn register(shared: &SharedDir, assets: &Path, request: impl io::Read) -> io::Result<String> {
    let request = serde_json::from_reader(request)?;
    let mut reply = registrar::register(shared, Some(assets), &request)?;
    reply.inspector = start_inspector(shared).ok();
    Ok(serde_json::to_string(&reply)?)
}

/// Starts the inspector unless it runs, which it shows by a lock that it inherits. Returns its id.
fn start_inspector(shared: &SharedDir) -> io::Result<u32> {
    let open =
        |name| File::options().read(true).append(true).create(true).open(shared.0.join(name));
    let (mut record, life) = (open("inspector.pid")?, open("inspector.lock")?);
    record.lock()?;
    if life.try_lock().is_err() {
        return io::read_to_string(&record)?.parse().map_err(io::Error::other);
    }
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(INSPECTOR_COMMAND).arg(&shared.0).current_dir("/").process_group(0);
    let pid = command.stdin(life).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?.id();
    record.set_len(0)?;
    write!(record, "{pid}")?;
    Ok(pid)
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
