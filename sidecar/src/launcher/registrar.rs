//! Registers the ranks that an attempt's command starts, and gives each its own output pipes.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use rankwarden_protocol::{Plan, env};
use rustix::fs::fstat;
use tokio::task::JoinSet;

use super::listener::Listener;
use super::logs::Stream;
use super::output::{Output, Streams};
use super::registration::{self, Reply, Request};
use crate::SharedDir;
use crate::link::{CommandRole, Lines};

const SOCKET: &str = "register.sock";

/// What the answers depend on.
pub struct Context {
    /// The attempt's folder.
    pub shared: SharedDir,
    pub plan: Plan,
    pub role: CommandRole,
    /// Variables that are only meant for a launcher in the command.
    pub launcher_variables: Vec<&'static str>,
    /// The pipes that the launcher's own processes write to, by their inodes.
    pub pipes: BTreeMap<u64, Stream>,
    /// Their outputs, by the process ids of their reapers.
    pub reapers: BTreeMap<u32, Output>,
}

#[derive(Default)]
pub struct Registrar {
    outputs: Outputs,
    tasks: JoinSet<()>,
}

/// By the rank's folder.
#[derive(Clone, Default)]
struct Outputs(Arc<Mutex<BTreeMap<PathBuf, Output>>>);

impl Outputs {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<PathBuf, Output>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Registrar {
    /// Call before any process starts, so that none finds the socket missing.
    pub fn listen(shared: &SharedDir) -> io::Result<Listener> {
        Listener::bind(shared.0.join(SOCKET))
    }

    /// Answers until it is dropped.
    pub fn serve(&mut self, mut listener: Listener, context: Context) {
        let (context, outputs) = (Arc::new(context), self.outputs.clone());
        self.tasks.spawn(async move {
            loop {
                tokio::spawn(answer(listener.accept().await, context.clone(), outputs.clone()));
            }
        });
    }

    pub fn output(&self, dir: &Path) -> Option<Output> {
        self.outputs.lock().get(dir).cloned()
    }

    pub fn outputs(&self) -> Vec<Output> {
        self.outputs.lock().values().cloned().collect()
    }

    /// The folders of the ranks that may still be running.
    pub fn folders(&self) -> Vec<PathBuf> {
        let outputs = self.outputs.lock();
        outputs.iter().filter(|(_, output)| output.is_open()).map(|(dir, _)| dir.clone()).collect()
    }
}

async fn answer(mut client: Lines, context: Arc<Context>, outputs: Outputs) -> io::Result<()> {
    let request: Request = client.receive().await?;
    let mut reply = registration::create(&context.shared, None, &request)?;
    if context.role.is_launcher() {
        adjust_for_launcher(&mut reply, &request, &context);
    }
    // A process that the launcher has started has its own pipes already.
    let supervised = context.reapers.get(&request.parent);
    let output = supervised.cloned().unwrap_or_default();
    let streams = supervised.is_none().then(|| output.streams()).transpose()?;
    if let Some(streams) = &streams {
        reply.pipes = paths_of(streams, &context.pipes)?;
    }
    // The agent removes the folders that it no longer needs.
    outputs.lock().retain(|dir, output| output.is_open() || dir.exists());
    outputs.lock().insert(reply.dir.clone(), output);
    client.send(&reply).await?;
    // The client opens the pipes through /proc, and then closes the connection.
    client.receive::<()>().await
}

fn paths_of(
    own: &Streams,
    shared: &BTreeMap<u64, Stream>,
) -> io::Result<BTreeMap<u64, (String, u64)>> {
    let mut paths = BTreeMap::new();
    for (inode, stream) in shared {
        if let Some(pipe) = own.pipe(*stream) {
            let path = format!("/proc/{}/fd/{}", std::process::id(), pipe.as_raw_fd());
            paths.insert(*inode, (path, fstat(pipe)?.st_ino));
        }
    }
    Ok(paths)
}

fn adjust_for_launcher(reply: &mut Reply, request: &Request, context: &Context) {
    static OWN_RESTARTS: Once = Once::new();
    static OTHER_SIZE: Once = Once::new();
    let Context { plan, launcher_variables, .. } = context;
    let number = |name: &str| request.variables.get(name)?.parse::<u32>().ok();
    reply.variables.extend(launcher_variables.iter().map(|name| (*name, None)));
    if let Some(size) =
        number("WORLD_SIZE").filter(|size| plan.slots > 1 && *size != plan.world_size())
    {
        OTHER_SIZE.call_once(|| {
            tracing::warn!(
                "the command starts a job of {size} ranks, and not of the planned {}. Check that \
                 its machines do not each train alone, as they do with --standalone",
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
                 attempt; give rankwarden the budget (--max-restarts, or maxRestarts)"
            );
        });
    }
}
