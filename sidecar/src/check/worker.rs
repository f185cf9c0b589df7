//! Worker processes, from both ends. A worker's standard input is a socket, which brings it one task
//! and takes its answer. Its standard output is no use for that: NCCL logs there.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rankwarden_comm::Nccl;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::inventory::Gpu;
use super::report::Failure;
use super::{Error, bandwidth, collective, compute, inventory, memory, nvml};

/// The hidden flag of `check` that makes it a worker.
pub const WORKER_FLAG: &str = "worker";
const POLL: Duration = Duration::from_millis(5);
/// How long killed workers get to go. One that is stuck in the driver never does.
const DYING: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub enum Task {
    Inventory,
    /// The same, but without a driver the answer is `None`.
    InventoryIfDriver,
    Memory(Gpu),
    Compute(usize),
    Bandwidth(usize, bandwidth::Path),
    Nccl(collective::Member),
    TimeNccl(collective::Member),
    LoadNccl(Option<PathBuf>),
    /// These two name the GPU by its PCI address.
    Ecc(String),
    Repairs(String),
}

/// Is a worker: takes one reading, and answers.
pub fn work() -> io::Result<()> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // A worker must not keep a GPU busy after the check has been killed. The write fails if that has
    // happened already.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    writeln!(socket)?;
    let mut line = String::new();
    BufReader::new(&socket).read_line(&mut line)?;
    let task = serde_json::from_str(&line)?;
    let answer = match task {
        Task::Inventory => encode(inventory::list()),
        Task::InventoryIfDriver => encode(inventory::list_if_driver()),
        Task::Compute(gpu) => encode(compute::run(gpu)),
        Task::TimeNccl(member) => encode(collective::time_nccl(&member)),
        Task::LoadNccl(library) => encode(Ok(Nccl::version(library.as_deref()).ok())),
        Task::Memory(gpu) => encode(memory::scan(&gpu)),
        Task::Bandwidth(gpu, path) => encode(bandwidth::measure(gpu, path)),
        Task::Nccl(member) => encode(collective::reduce(&member)),
        Task::Ecc(address) => encode(nvml::ecc(&address)),
        Task::Repairs(address) => encode(nvml::repairs(&address)),
    };
    socket.write_all(&answer?)
}

fn encode(reading: Result<impl Serialize, Error>) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&reading.map_err(|error| error.to_string()))
}

/// Runs tasks under one deadline.
pub struct Workers {
    began: Instant,
    timeout: Duration,
    timed_out: Cell<bool>,
}

impl Workers {
    pub fn until(timeout: Duration) -> Self {
        Self { began: Instant::now(), timeout, timed_out: Cell::new(false) }
    }

    /// Whether a task has failed for want of time. The clock alone does not decide this, or a check
    /// could pass with steps left out.
    pub fn timed_out(&self) -> bool {
        self.timed_out.get()
    }

    pub fn one<T: DeserializeOwned>(&self, task: Task) -> Result<T, Failure> {
        self.each([task].into_iter()).remove(0)
    }

    /// Runs tasks side by side.
    pub fn each<T: DeserializeOwned>(
        &self,
        tasks: impl Iterator<Item = Task>,
    ) -> Vec<Result<T, Failure>> {
        let answers = self.watch(tasks, |_| false).into_iter();
        answers.map(|answer| answer.unwrap_or(Err(Failure::Timeout(self.timeout)))).collect()
    }

    /// Runs tasks that wait for each other, so the first to fail ends them all.
    pub fn together<T: DeserializeOwned>(
        &self,
        tasks: impl Iterator<Item = Task>,
    ) -> Result<Vec<T>, Failure> {
        let answers = self.watch(tasks, Result::is_err);
        let wanted = answers.len();
        let readings = answers.into_iter().flatten().collect::<Result<Vec<_>, _>>()?;
        if readings.len() == wanted { Ok(readings) } else { Err(Failure::Timeout(self.timeout)) }
    }

    /// Workers that are cut short leave `None`.
    fn watch<T: DeserializeOwned>(
        &self,
        tasks: impl Iterator<Item = Task>,
        ends_all: impl Fn(&Result<T, Failure>) -> bool,
    ) -> Vec<Option<Result<T, Failure>>> {
        let mut workers: Vec<_> = tasks.map(|task| Worker::start(&task)).collect();
        let mut answers: Vec<_> = workers.iter().map(|_| None).collect();
        loop {
            for (worker, answer) in workers.iter_mut().zip(&mut answers) {
                *answer = answer.take().or_else(|| match worker {
                    Ok(worker) => worker.answer(),
                    Err(error) => {
                        Some(Err(Failure::NotRun(format!("cannot start a process: {error}"))))
                    }
                });
            }
            if answers.iter().all(Option::is_some) || answers.iter().flatten().any(&ends_all) {
                break;
            }
            if self.began.elapsed() >= self.timeout {
                self.timed_out.set(true);
                break;
            }
            std::thread::sleep(POLL);
        }
        end(workers.into_iter().flatten().map(|worker| worker.child).collect());
        answers
    }
}

struct Worker {
    child: Child,
    socket: UnixStream,
}

impl Worker {
    fn start(task: &Task) -> io::Result<Self> {
        let (mut socket, theirs) = UnixStream::pair()?;
        writeln!(socket, "{}", serde_json::to_string(task)?)?;
        socket.set_nonblocking(true)?;
        // This path holds even if the binary has been replaced since it started.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("rankwarden").args(["check", &format!("--{WORKER_FLAG}")]);
        command.stdin(OwnedFd::from(theirs)).stdout(io::stderr());
        // The driver would keep compiled kernels in the home folder.
        command.env("CUDA_CACHE_DISABLE", "1");
        if let Task::Nccl(member) | Task::TimeNccl(member) = task {
            command.envs(member.environment());
        }
        Ok(Self { child: command.spawn()?, socket })
    }

    /// Only once it has exited, because until then it holds the GPU's memory.
    fn answer<T: DeserializeOwned>(&mut self) -> Option<Result<T, Failure>> {
        let status = self.child.try_wait().transpose()?;
        let was_killed = status.as_ref().is_ok_and(|it| it.signal() == Some(Signal::KILL.as_raw()));
        let failure = if was_killed { Failure::NotRun } else { Failure::Error };
        let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        let mut bytes = Vec::new();
        let _ = self.socket.read_to_end(&mut bytes);
        let answer = serde_json::from_slice(&bytes);
        let died = |_| Err(format!("the process that tested it died ({status})"));
        Some(answer.unwrap_or_else(died).map_err(failure))
    }
}

/// Waits a little, so that nothing they print comes after the verdict.
fn end(mut children: Vec<Child>) {
    children.iter_mut().for_each(|child| _ = child.kill());
    let began = Instant::now();
    while children.iter_mut().any(|child| matches!(child.try_wait(), Ok(None)))
        && began.elapsed() < DYING
    {
        std::thread::sleep(POLL);
    }
}
