//! Folders that only their owner can open, and the key that is kept in one.

pub mod key;

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Our folder in the one that an XDG `variable` names, or else in `in_home`.
pub fn user_dir(variable: &str, in_home: &str) -> Option<PathBuf> {
    let named = std::env::var_os(variable).map(PathBuf::from).filter(|dir| dir.is_absolute());
    Some(named.or_else(|| Some(std::env::home_dir()?.join(in_home)))?.join("rankwarden"))
}

/// Makes the folder, with its parents, or closes it to others if it exists. One that belongs to
/// another user is refused, and so is a link that does.
pub fn make_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    let (entry, folder) = (path.symlink_metadata()?, path.metadata()?);
    let user = rustix::process::geteuid().as_raw();
    if entry.uid() != user || folder.uid() != user {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it belongs to another user"));
    }
    if folder.mode() & 0o077 != 0 {
        fs::set_permissions(path, Permissions::from_mode(0o700))?;
    }
    Ok(())
}
