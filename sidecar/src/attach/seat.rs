//! Makes a seat, in the trainer's container, and sees to it that an inspector runs there.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::fs::{XattrFlags, setxattr};
use serde_json::{Value, json};

use crate::SharedDir;
use crate::launcher::{INSPECTOR_COMMAND, environment};

/// Locked by whoever keeps the seat.
pub const HELD: &str = "held";
/// A folder's default ACL takes the place of the umask. This one, in the kernel's encoding, is that
/// of umask 022: a version, then owner, group and others.
const READABLE: [u8; 28] = *b"\x02\0\0\0\x01\0\x07\0\xff\xff\xff\xff\x04\0\x05\0\xff\xff\xff\xff\x20\0\x05\0\xff\xff\xff\xff";

/// Takes the rank's variables, and returns those to add, with the inspector's process id.
pub fn seat(
    shared: &SharedDir,
    assets: &Path,
    theirs: &BTreeMap<String, String>,
) -> io::Result<Value> {
    // Names sort by age.
    let now = crate::node_clock();
    let name = format!("{:012}.{:09}-{}", now.as_secs(), now.subsec_nanos(), std::process::id());
    let dir = shared.seats().join(name);
    fs::create_dir_all(&dir)?;
    File::create(dir.join(HELD))?;
    // The agent may be another user, and clears old seats away.
    for (path, mode) in [(shared.seats(), 0o777), (dir.clone(), 0o777), (dir.join(HELD), 0o666)] {
        let _ = fs::set_permissions(path, Permissions::from_mode(mode));
    }
    let _ = setxattr(&dir, "system.posix_acl_default", &READABLE, XattrFlags::empty());
    // What another rank has handed down is not the user's choice.
    let is_ours =
        |value: &String| [&shared.0, assets].iter().any(|it| Path::new(value).starts_with(it));
    let inherited = |name: &str| theirs.get(name).filter(|it| !is_ours(it)).map(OsString::from);
    let variables =
        [environment::of_watching(assets, inherited), environment::of_folder(&dir, inherited)];
    let variables = variables.iter().flatten().filter(|(name, _)| *name != environment::ERROR_FILE);
    let variables: BTreeMap<_, _> =
        variables.map(|(name, it)| (name, it.to_string_lossy())).collect();
    Ok(json!({"variables": variables, "inspector": inspector(shared).ok()}))
}

/// Starts the inspector unless it runs, which it shows by a lock that it inherits.
fn inspector(shared: &SharedDir) -> io::Result<u32> {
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
