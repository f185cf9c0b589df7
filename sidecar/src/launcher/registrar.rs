//! Answers a rank that asks to register: makes its folder and its record and, under a launcher, gives
//! it its own output pipes. `shim/_rankwarden/registry.py` is the other end.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Once};

use rankwarden_protocol::env;
use rustix::fs::{XattrFlags, fstat, setxattr};
use serde::{Deserialize, Serialize};

use super::environment;
use super::launch::Launch;
use super::logs::{Route, Stream};
use super::output::{Output, Streams};
use crate::link::{Lines, Listener};
use crate::{RECORD_EXTENSION, SharedDir, lock, node_clock};

/// A folder's default ACL takes the place of the umask. This one, in the kernel's encoding, is that
/// of umask 022: a version, then owner, group and others.
const READABLE: [u8; 28] = *b"\x02\0\0\0\x01\0\x07\0\xff\xff\xff\xff\x04\0\x05\0\xff\xff\xff\xff\x20\0\x05\0\xff\xff\xff\xff";

#[derive(Deserialize)]
pub struct Request {
    /// The rank's environment.
    variables: BTreeMap<String, String>,
    /// 0 if the rank has yet to be started.
    pid: u32,
    parent: u32,
    by_torchrun: bool,
}

#[derive(Default, Serialize)]
pub struct Reply {
    #[serde(skip)]
    dir: PathBuf,
    record: PathBuf,
    /// Those to set, or with `None` to remove.
    variables: BTreeMap<&'static str, Option<String>>,
    /// By the inode of a pipe that the whole command writes to: the path and inode of the rank's own.
    pipes: BTreeMap<u64, (String, u64)>,
    /// The process that will read the rank's stack, if that is none of its ancestors.
    pub inspector: Option<u32>,
}

/// With `assets`, the rank also gets the variables that switch the watching on.
pub fn register(shared: &SharedDir, assets: Option<&Path>, request: &Request) -> io::Result<Reply> {
    let name = format!("{:020}-{}", node_clock().as_nanos(), request.pid);
    let dir = shared.registrations().join(name);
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

/// The output of each registered rank, by its folder.
pub type Outputs = Arc<Mutex<BTreeMap<PathBuf, Output>>>;

/// Registers the ranks that one attempt's command starts.
pub struct Registrar {
    pub launch: Launch,
    /// The pipes that the launcher's own processes write to, by their inodes.
    pub pipes: BTreeMap<u64, Stream>,
    /// Their outputs, by the process ids of their reapers.
    pub reapers: BTreeMap<u32, Output>,
    pub outputs: Outputs,
}

impl Registrar {
    pub async fn serve(self, mut listener: Listener) {
        let registrar = Arc::new(self);
        loop {
            tokio::spawn(registrar.clone().answer(listener.accept().await));
        }
    }

    async fn answer(self: Arc<Self>, mut client: Lines) -> io::Result<()> {
        let request: Request = client.receive().await?;
        let mut reply = register(&self.launch.shared, None, &request)?;
        if self.launch.role.is_launcher() {
            adjust_for_launcher(&mut reply, &request, &self.launch);
        }
        // A process that the launcher has started has its own pipes already.
        let supervised = self.reapers.get(&request.parent);
        let output = supervised.cloned().unwrap_or_default();
        let streams = match supervised {
            Some(_) => Streams::new(),
            None => output.streams([Stream::Out, Stream::Err].map(Route::unchanged))?,
        };
        for (inode, stream) in &self.pipes {
            if let Some(pipe) = streams.get(stream) {
                let path = format!("/proc/{}/fd/{}", std::process::id(), pipe.as_raw_fd());
                reply.pipes.insert(*inode, (path, fstat(pipe)?.st_ino));
            }
        }
        // The agent removes the folders that it no longer needs.
        lock(&self.outputs).retain(|dir, output| output.is_open() || dir.exists());
        lock(&self.outputs).insert(reply.dir.clone(), output);
        client.send(&reply).await?;
        // The client opens the pipes through /proc, and then closes the connection.
        client.receive::<()>().await
    }
}

fn adjust_for_launcher(reply: &mut Reply, request: &Request, launch: &Launch) {
    static OWN_RESTARTS: Once = Once::new();
    static OTHER_SIZE: Once = Once::new();
    let Launch { plan, of_launcher, .. } = launch;
    let number = |name: &str| request.variables.get(name)?.parse::<u32>().ok();
    reply.variables.extend(of_launcher.iter().map(|(name, _)| (*name, None)));
    if let Some(size) =
        number("WORLD_SIZE").filter(|size| plan.slots > 1 && *size != plan.world_size())
    {
        OTHER_SIZE.call_once(|| {
            tracing::warn!(
                "the command starts a job of {size} ranks, but {} were expected. Check that its \
                 machines do not each train alone, as they do with --standalone",
                plan.world_size()
            );
        });
    }
    if !request.by_torchrun {
        return;
    }
    // torchrun's own count begins again in each attempt.
    let restarts = number(env::RESTART_COUNT).unwrap_or(0) + plan.attempt.saturating_sub(1);
    reply.variables.insert(env::RESTART_COUNT, Some(restarts.to_string()));
    if number("TORCHELASTIC_MAX_RESTARTS").is_some_and(|max| max > 0) {
        OWN_RESTARTS.call_once(|| {
            tracing::warn!(
                "the command's own restarts will not be used, because a rank's failure ends the \
                 attempt; set rankwarden's restart limit instead (--max-restarts, or \
                 recovery.maxRestarts)"
            );
        });
    }
}
