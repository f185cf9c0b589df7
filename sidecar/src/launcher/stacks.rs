//! Reads the Python stacks of a running rank, and of its data loader's workers.

use std::path::Path;

use py_spy::config::LockingStrategy;
use rankwarden_protocol::{Frame, ThreadStack, truncate};

use super::assets;
use crate::link::Secrets;

const MAX_FRAMES: usize = 64;
const MAX_THREADS: usize = 32;
const MAX_SOURCE_BYTES: u64 = 4 << 20;
/// Of so many children, so many busy workers are read.
const MAX_CHILDREN: usize = 32;
const MAX_WORKERS: usize = 2;

pub fn waits_for_data_loader(frames: &[Frame]) -> bool {
    let is_wait =
        |it: &Frame| it.function.ends_with("_try_get_data") && it.file.ends_with("dataloader.py");
    frames.iter().any(is_wait)
}

/// The workers of PyTorch's data loader among `processes` that are fetching a batch.
pub fn busy_workers(processes: &[u32]) -> Vec<ThreadStack> {
    let worker = |pid: &u32| {
        // A forked worker also lists the threads that its parent had.
        let frames =
            threads(*pid, &[])?.into_iter().map(|it| it.frames).find_map(in_worker_loop)?;
        let is_idle = frames.last()?.file.ends_with("multiprocessing/queues.py");
        (!is_idle).then(|| ThreadStack { name: format!("data loader worker {pid}"), frames })
    };
    processes.iter().take(MAX_CHILDREN).filter_map(worker).take(MAX_WORKERS).collect()
}

/// The frames above the worker's loop. Those below are the parent's, from when it forked.
fn in_worker_loop(mut frames: Vec<Frame>) -> Option<Vec<Frame>> {
    frames.truncate(frames.iter().position(|frame| frame.function == "_worker_loop")?);
    Some(frames)
}

/// Its Python threads. The first is the one among `trainers`, as under Ray, or else the main one. They
/// are read from the process's memory, so the GIL does not matter.
pub fn threads(pid: u32, trainers: &[u32]) -> Option<Vec<ThreadStack>> {
    let config = py_spy::Config {
        blocking: LockingStrategy::NonBlocking,
        full_filenames: true,
        ..Default::default()
    };
    let mut spy = py_spy::PythonSpy::new(pid as py_spy::Pid, &config).ok()?;
    // A running interpreter can change under the reader.
    let mut threads = (0..5).find_map(|_| spy.get_stack_traces().ok())?;
    // The interpreter lists its newest thread first.
    threads.reverse();
    threads.sort_by_key(|thread| {
        let has_id = |id: &u32| thread.os_thread_id == Some((*id).into());
        (!trainers.iter().any(has_id), !has_id(&pid))
    });
    threads.retain(|thread| thread.thread_name.as_deref() != Some("rankwarden"));
    let frame = |frame: &py_spy::Frame| Frame {
        file: truncate(&frame.filename, 512),
        line: frame.line.max(0) as u32,
        function: truncate(&frame.name, 128),
        code: None,
    };
    let stack = |thread: &py_spy::StackTrace| {
        let own = thread.frames.iter().filter(|frame| !assets::is_shim(&frame.filename));
        let name = thread.thread_name.clone().unwrap_or_else(|| thread.thread_id.to_string());
        ThreadStack {
            name: truncate(&name, 128),
            frames: own.take(MAX_FRAMES).map(frame).collect(),
        }
    };
    let mut threads: Vec<_> = threads.iter().take(MAX_THREADS).map(stack).collect();
    if let Some(innermost) = threads.first_mut().and_then(|main| main.frames.first_mut()) {
        innermost.code = source_line(pid, innermost);
    }
    Some(threads)
}

fn source_line(pid: u32, frame: &Frame) -> Option<String> {
    let path = Path::new(&format!("/proc/{pid}/cwd")).join(&frame.file);
    path.metadata().ok().filter(|file| file.is_file() && file.len() <= MAX_SOURCE_BYTES)?;
    let source = std::fs::read(path).ok()?;
    let line = source.split(|byte| *byte == b'\n').nth((frame.line as usize).checked_sub(1)?)?;
    Some(Secrets::own().truncate(String::from_utf8_lossy(line).trim(), 200))
}
