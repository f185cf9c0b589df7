//! Makes the folder and the record of a rank that asks to register. `shim/_rankwarden/registry.py`
//! is the other end.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{XattrFlags, setxattr};
use serde::{Deserialize, Serialize};

use super::environment;
use crate::{RECORD_EXTENSION, SharedDir};

/// A folder's default ACL takes the place of the umask. This one, in the kernel's encoding, is that
/// of umask 022: a version, then owner, group and others.
const READABLE: [u8; 28] = *b"\x02\0\0\0\x01\0\x07\0\xff\xff\xff\xff\x04\0\x05\0\xff\xff\xff\xff\x20\0\x05\0\xff\xff\xff\xff";

#[derive(Deserialize)]
pub struct Request {
    /// The rank's environment.
    pub variables: BTreeMap<String, String>,
    /// 0 if the rank has yet to be started.
    pub pid: u32,
    pub parent: u32,
    pub by_torchrun: bool,
}

#[derive(Default, Serialize)]
pub struct Reply {
    #[serde(skip)]
    pub dir: PathBuf,
    pub record: PathBuf,
    /// Those to set, or with `None` to remove.
    pub variables: BTreeMap<&'static str, Option<String>>,
    /// By the inode of a pipe that the whole command writes to: the path and inode of the rank's own.
    pub pipes: BTreeMap<u64, (String, u64)>,
    /// The process that will read the rank's stack, if that is none of its ancestors.
    pub inspector: Option<u32>,
}

/// With `assets`, the rank also gets the variables that switch the watching on.
pub fn create(shared: &SharedDir, assets: Option<&Path>, request: &Request) -> io::Result<Reply> {
    let dir = shared.registrations().join(format!(
        "{:020}-{}",
        crate::node_clock().as_nanos(),
        request.pid
    ));
    let record = dir.with_added_extension(RECORD_EXTENSION);
    fs::create_dir_all(&dir)?;
    File::create(&record)?;
    // In a pod the agent may be another user, and removes old registrations.
    for (path, mode) in [(&shared.registrations(), 0o777), (&dir, 0o777), (&record, 0o666)] {
        let _ = fs::set_permissions(path, Permissions::from_mode(mode));
    }
    let _ = setxattr(&dir, "system.posix_acl_default", &READABLE, XattrFlags::empty());
    // What another rank has handed down is not the user's choice.
    let is_ours = |value: &Path| {
        value.starts_with(&shared.0) || assets.is_some_and(|it| value.starts_with(it))
    };
    let inherited = |name: &str| {
        request.variables.get(name).filter(|it| !is_ours(it.as_ref())).map(OsString::from)
    };
    let mut variables = environment::of_folder(&dir, inherited);
    if let Some(assets) = assets {
        variables.extend(environment::of_watching(assets, inherited));
    }
    let variables =
        variables.into_iter().map(|(name, it)| (name, Some(it.to_string_lossy().into())));
    Ok(Reply { variables: variables.collect(), dir, record, ..Reply::default() })
}
