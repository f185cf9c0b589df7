//! The folders of a run. They hold the job's output, so only their owner can open them.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rankwarden_private::{make_private_dir, user_dir};
use rustix::fs::{Access, access};
use tempfile::TempDir;

pub fn private_dir(parent: &Path) -> anyhow::Result<TempDir> {
    let made = tempfile::Builder::new()
        .prefix("rankwarden-")
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir_in(parent);
    made.with_context(|| format!("cannot make a folder in {}", parent.display()))
}

/// A folder for this run's incidents, made when there is one. Machines often share a home, so its name
/// has that of the `node`.
pub fn for_incidents(node: Option<&String>) -> PathBuf {
    let name = format!(
        "{}-{}{}",
        jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ"),
        node.map(|node| format!("{}-", node.replace('/', "_"))).unwrap_or_default(),
        std::process::id()
    );
    let user = rustix::process::geteuid().as_raw();
    let spare = std::env::temp_dir().join(format!("rankwarden.{user}"));
    let is_usable = |root: &PathBuf| match make_private_dir(root) {
        Ok(()) => access(root, Access::WRITE_OK).is_ok(),
        Err(error) => {
            if root.exists() {
                tracing::warn!("evidence will not be saved in {}: {error}", root.display());
            }
            false
        }
    };
    let root =
        user_dir("XDG_STATE_HOME", ".local/state").into_iter().chain([spare]).find(is_usable);
    // Nobody can have taken this name beforehand.
    let unique =
        || std::env::temp_dir().join(format!("rankwarden.{user}.{:016x}", fastrand::u64(..)));
    root.unwrap_or_else(unique).join(name)
}
