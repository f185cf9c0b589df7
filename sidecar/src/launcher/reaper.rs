//! A reaper: the small process between the launcher and one rank.
//!
//! It is a subreaper, so whatever the rank starts stays below it, even a daemon in a session of
//! its own. It exits only when nothing is left below it but what it was told to spare. If the launcher
//! dies, even of SIGKILL, the reaper sees its socket close and kills everything that it keeps.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rankwarden_protocol::Exit;
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use rustix::stdio::{dup2_stderr, dup2_stdout};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::{Deserialize, Serialize};

use super::descendants::{Descendants, Spared};
use super::signals::{Duplicates, Signals};
use super::{Config, limits, procfs};
use crate::link::Lines;

/// A reaper's command line is `reap FD -- COMMAND...`.
const REAPER_COMMAND: &str = "reap";
/// For how long other ranks may go on saving, and using the store, after rank 0 has been stopped.
const LONGEST_STORE_LIFE: Duration = Duration::from_secs(30 * 60);

/// The first line that a reaper reads.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    /// Folders to remove if the launcher dies.
    temporary: Vec<PathBuf>,
    /// The rank's soft limit on open files, as the launcher has raised its own.
    open_files: Option<u64>,
    /// The CPUs that the rank may use; empty for all.
    cpus: Vec<usize>,
    /// Further signals that a scheduler may send to every process of the job.
    signals: Vec<i32>,
    /// Whether the command stays in the launcher's process group, so that it can use `/dev/tty`.
    shares_terminal: bool,
}

impl Setup {
    pub fn of(config: &Config, local_rank: u32) -> Self {
        let folders = vec![config.shared.0.clone(), config.assets.clone()];
        Self {
            temporary: if config.temporary { folders } else { Vec::new() },
            open_files: limits::raise_open_files(),
            cpus: config.options.cpus.get(local_rank as usize).cloned().unwrap_or_default(),
            signals: config.options.stop_signals.clone(),
            shares_terminal: config.options.only_watches && procfs::is_in_foreground(),
        }
    }
}

/// From the launcher to a reaper.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Instruction {
    /// The launcher has got this signal, and is about to pass it on.
    Expect(i32),
    /// Send this signal to the rank's first process.
    Notify(i32),
    /// Send this signal to the rank's process group and, once that is empty, to those left over.
    Stop(i32),
    Kill,
    /// Leave these out of a stop.
    Spare(Spared),
    /// Kill the rank's process group if the rank still runs, and leave all else running.
    Release,
    /// The answer to `Empty`. The reaper then closes its socket.
    Acknowledge,
}

/// From a reaper to the launcher.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    Started(u32),
    /// The machine lacks what it takes to start any program.
    CannotStart(String),
    Exited(Exit),
    /// These processes run on without a reaper.
    LeftRunning(Vec<u32>),
    /// Nothing is left to wait for. No notice follows.
    Empty,
}

/// Starts a reaper for `command`. `configure` sets what the rank inherits from it. The `setup`
/// is sent before it starts, because the launcher may be killed right after that.
pub fn spawn(
    command: &[OsString],
    setup: &Setup,
    configure: impl FnOnce(&mut Command) -> io::Result<()>,
) -> io::Result<(u32, Lines)> {
    let (mut ours, theirs) = UnixStream::pair()?;
    writeln!(ours, "{}", serde_json::to_string(setup)?)?;
    let (fd, shares_terminal) = (theirs.as_raw_fd(), setup.shares_terminal);
    // This path holds even if the binary has been replaced since it started.
    let mut reaper = Command::new("/proc/self/exe");
    reaper.arg0("rankwarden").args([REAPER_COMMAND, &fd.to_string(), "--"]).args(command);
    configure(&mut reaper)?;
    // SAFETY: the closure makes only system calls, and `theirs` is open until after the spawn.
    unsafe {
        reaper.pre_exec(move || {
            // Out of the launcher's process group, which a shell may kill as a whole.
            if !shares_terminal {
                process::setsid()?;
            }
            Ok(fcntl_setfd(BorrowedFd::borrow_raw(fd), FdFlags::empty())?)
        });
    }
    let link = lines(ours)?;
    Ok((reaper.spawn()?.id(), link))
}

/// Lets the rank of this reaper inherit `fd`, under the same number.
pub fn hand_down(reaper: &mut Command, fd: OwnedFd) {
    // SAFETY: the closure makes only a system call.
    unsafe {
        reaper.pre_exec(move || Ok(fcntl_setfd(&fd, FdFlags::empty())?));
    }
}

/// The reaper's whole life, if this process was started as one. The binary calls it before all else.
pub fn reap_if_asked() -> Option<io::Result<()>> {
    let mut words = std::env::args_os().skip(1);
    words.next().filter(|word| word == REAPER_COMMAND)?;
    let fd = words.next()?.to_str()?.parse().ok().filter(|fd| *fd >= 3)?;
    words.next().filter(|word| word == "--")?;
    let command: Vec<_> = words.collect();
    let run = || {
        let socket = adopt(fd)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(supervise(socket, &command))
    };
    Some(run())
}

/// Call before anything opens a descriptor.
fn adopt(fd: RawFd) -> io::Result<UnixStream> {
    let is_socket = std::fs::metadata(format!("/proc/self/fd/{fd}"));
    if !is_socket.is_ok_and(|file| file.file_type().is_socket()) {
        return Err(io::Error::other("`reap` is internal, and is started only by the launcher"));
    }
    // SAFETY: it is open, and was inherited: this process has opened nothing yet that could own it.
    let socket = unsafe { UnixStream::from_raw_fd(fd) };
    fcntl_setfd(&socket, FdFlags::CLOEXEC)?;
    Ok(socket)
}

async fn supervise(socket: UnixStream, command: &[OsString]) -> io::Result<()> {
    let mut launcher = lines(socket)?;
    let setup: Setup = launcher.receive().await?;
    // Slurm and systemd signal every process of a job. The reaper must outlive its rank.
    let mut signals = Signals::listen(&setup.signals)?;
    process::set_child_subreaper(Some(process::getpid()))?;
    let _ = std::fs::write("/proc/self/comm", "rankwarden-reap");
    let rank = match start_rank(command, &setup) {
        Ok(rank) => rank,
        Err(error) => {
            let notice = if is_shortage(&error) {
                Notice::CannotStart(error.to_string())
            } else {
                let program = command.first().cloned().unwrap_or_default();
                eprintln!("Error: cannot run {}: {error}", program.display());
                Notice::Exited(Exit::Code(127))
            };
            launcher.send(&notice).await?;
            return launcher.send(&Notice::Empty).await;
        }
    };
    // The launcher must see the rank's output end when the rank's own processes are gone.
    if let Ok(null) = std::fs::File::options().write(true).open("/dev/null") {
        let _ = (dup2_stdout(&null), dup2_stderr(&null));
    }
    let _ = launcher.send(&Notice::Started(rank.as_raw_pid() as u32)).await;

    let mut descendants = Descendants::new(rank, setup.shares_terminal);
    let (mut running, mut is_released) = (true, false);
    let (mut stopping, mut killing, mut orphaned) = (None, false, false);
    let mut duplicates = Duplicates::new(setup.shares_terminal);
    loop {
        let mut exit = None;
        let any_left =
            procfs::reap(|pid, how| exit = exit.or((pid == rank && running).then_some(how)));
        if let Some(exit) = exit {
            running = false;
            let _ = launcher.send(&Notice::Exited(exit)).await;
        }
        if !any_left || is_released && !running && !killing {
            break;
        }
        if !running && let Some(left) = descendants.if_all_spared() {
            if descendants.spared != Spared::Store {
                let _ = launcher.send(&Notice::LeftRunning(left)).await;
            }
            break;
        }
        descendants.refresh();
        if killing {
            descendants.kill();
        } else if let Some(signal) = stopping {
            descendants.stop(signal);
        }
        tokio::select! {
            instruction = launcher.receive(), if !orphaned => match instruction {
                Ok(Instruction::Expect(signal)) => duplicates.expect(signal, &mut signals).await,
                Ok(Instruction::Notify(signal) | Instruction::Stop(signal))
                    if duplicates.take(signal) => {}
                Ok(Instruction::Notify(signal)) => {
                    if running && let Some(signal) = Signal::from_named_raw(signal) {
                        let _ = process::kill_process(rank, signal);
                    }
                }
                Ok(Instruction::Stop(signal)) => stopping = Signal::from_named_raw(signal),
                Ok(Instruction::Spare(spared)) => descendants.spared = spared,
                Ok(Instruction::Kill) => killing = true,
                Ok(Instruction::Release) => {
                    is_released = true;
                    if running {
                        descendants.kill_ranks_group();
                    }
                }
                Ok(Instruction::Acknowledge) => {}
                Err(_) => (killing, orphaned, descendants.spared) = (true, true, Spared::Nothing),
            },
            signal = signals.next() => duplicates.note(signal),
            () = tokio::time::sleep(Duration::from_millis(20)), if stopping.is_some() || killing => {}
        }
    }
    // The rank may have ended before the launcher's death was seen, and have made its folder again.
    if orphaned || report_empty(launcher).await.is_err() {
        setup.temporary.iter().for_each(|folder| _ = std::fs::remove_dir_all(folder));
    }
    if descendants.spared == Spared::Store {
        outlive_store(&mut signals).await;
    }
    Ok(())
}

/// Fails if the launcher is dead. Only an answer shows otherwise, because the sockets of a killed
/// process stay open for a moment.
async fn report_empty(mut launcher: Lines) -> io::Result<()> {
    launcher.send(&Notice::Empty).await?;
    while !matches!(launcher.receive().await?, Instruction::Acknowledge) {}
    Ok(())
}

/// The store ends with its last client. One on a machine that has died never closes its connection.
async fn outlive_store(signals: &mut Signals) {
    let until_gone = async {
        while procfs::reap(|_, _| {}) {
            signals.next().await;
        }
    };
    if tokio::time::timeout(LONGEST_STORE_LIFE, until_gone).await.is_err() {
        procfs::kill_children(|_| false);
    }
}

fn is_shortage(error: &io::Error) -> bool {
    let shortages = [Errno::AGAIN, Errno::NOMEM, Errno::MFILE, Errno::NFILE];
    Errno::from_io_error(error).is_some_and(|errno| shortages.contains(&errno))
}

fn start_rank(command: &[OsString], setup: &Setup) -> io::Result<Pid> {
    let (program, arguments) = command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut rank = Command::new(program);
    let (reaper, shares_terminal) = (process::getpid(), setup.shares_terminal);
    if !setup.cpus.is_empty() {
        let mut cpus = CpuSet::new();
        setup.cpus.iter().filter(|cpu| **cpu < CpuSet::MAX_CPU).for_each(|cpu| cpus.set(*cpu));
        sched_setaffinity(None, &cpus)?;
    }
    let limit = process::getrlimit(Resource::Nofile);
    let wanted = setup.open_files.map(|files| files.min(limit.maximum.unwrap_or(files)));
    let limit = Rlimit { current: wanted.or(limit.current), ..limit };
    // SAFETY: the closure makes only system calls.
    unsafe {
        rank.args(arguments).pre_exec(move || {
            if !shares_terminal {
                process::setsid()?;
            }
            process::setrlimit(Resource::Nofile, limit)?;
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() == Some(reaper) {
                Ok(())
            } else {
                Err(io::ErrorKind::BrokenPipe.into())
            }
        });
    }
    Ok(Pid::from_child(&rank.spawn()?))
}

pub fn lines(socket: UnixStream) -> io::Result<Lines> {
    socket.set_nonblocking(true)?;
    Ok(Lines::new(tokio::net::UnixStream::from_std(socket)?))
}
