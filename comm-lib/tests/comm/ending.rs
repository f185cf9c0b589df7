//! Failures that end the process, and what a process leaves behind. Each runs in a child.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rankwarden_comm::{Communicator, FileWriter, OnFailure};
use tempfile::tempdir;

use crate::faults::with;
use crate::support::{as_child, child, compile, configs, count, each_rank, stderr_of, wait_for};

/// Stalls until the watchdog ends the process.
fn stall_and_exit(folder: &Path, native_stacks: bool, before: impl FnOnce()) {
    let mut config = configs(1).remove(0);
    with("stall")(&mut config);
    (config.on_failure, config.timeout) = (OnFailure::Exit, Some(Duration::from_millis(300)));
    config.native_stacks = native_stacks;
    config.dump_writer = Arc::new(FileWriter::new(folder.join("dump_")));
    let mut comm = Communicator::connect(&config).unwrap();
    let work = comm.start((), |()| vec![rankwarden_comm::Call::barrier()]).unwrap();
    before();
    panic!("the caller got {:?}", work.wait());
}

#[test]
fn the_process_ends_after_the_dump_with_native_stacks_if_asked() {
    if let Some((case, folder)) = as_child() {
        return stall_and_exit(&folder, case == "stacks", || ());
    }
    for case in ["plain", "stacks"] {
        let folder = tempdir().unwrap();
        let said = stderr_of(&mut child(case, folder.path()), 1);
        assert!(
            said.contains("Error: rank 0, group world: barrier #1 of group world did not"),
            "{said}"
        );
        assert!(
            said.contains("dump_0; ending the process") && folder.path().join("dump_0").exists()
        );
        let is_callers =
            |line: &str| line.starts_with("frame #") && line.contains("stall_and_exit");
        assert_eq!(said.lines().any(is_callers), case == "stacks", "{said}");
    }
}

#[test]
fn stacks_that_crash_or_block_cannot_cost_the_dump() {
    if let Some((_, folder)) = as_child() {
        return stall_and_exit(&folder, true, || ());
    }
    for (flags, signal, code) in [(&[][..], Some(6), None), (&["-DBLOCK"], None, Some(1))] {
        let folder = tempdir().unwrap();
        let sabotage = folder.path().join("sabotage.so");
        compile("sabotage.c", flags, &sabotage);
        let ended = child("", folder.path()).env("LD_PRELOAD", sabotage).output().unwrap();
        assert_eq!((ended.status.signal(), ended.status.code()), (signal, code));
        assert_eq!(ended.stderr.ends_with(b"sabotage: blocking\n"), code.is_some());
        assert!(folder.path().join("dump_0").exists());
    }
}

#[test]
fn a_standard_error_that_nobody_reads_cannot_keep_the_process_alive() {
    if let Some((_, folder)) = as_child() {
        return stall_and_exit(&folder, false, || {
            _ = std::io::stderr().write_all(&[b'x'; 1 << 20])
        });
    }
    let folder = tempdir().unwrap();
    let (_unread, pipe) = std::io::pipe().unwrap();
    let status = child("", folder.path()).stderr(pipe).stdout(std::process::Stdio::null()).status();
    assert_eq!(status.unwrap().code(), Some(1));
    assert!(folder.path().join("dump_0").exists());
}

#[test]
fn an_injected_crash_kills_the_process() {
    if as_child().is_some() {
        let mut config = configs(1).remove(0);
        with("crash:op=2")(&mut config);
        let mut comm = Communicator::connect(&config).unwrap();
        return (1..3).for_each(|op| eprintln!("{op}: {:?}", count(&mut comm)));
    }
    let ended = child("", Path::new(".")).output().unwrap();
    assert_eq!(ended.status.signal(), Some(9));
    assert!(ended.stderr.ends_with(b"1: Ok(1)\nrankwarden-comm: injected the fault crash:op=2\n"));
}

#[test]
fn settings_are_logged_once_and_nothing_outlives_its_communicator() {
    if as_child().is_some() {
        let held = || {
            ["fd", "task"].map(|of| Path::new("/proc/self").join(of).read_dir().unwrap().count())
        };
        let before = held();
        each_rank(2, |config| {
            for _ in 0..20 {
                let mut half =
                    Communicator::connect(&config).unwrap().split(Some(0), 0).unwrap().unwrap();
                half.start((), |()| vec![rankwarden_comm::Call::barrier()])
                    .unwrap()
                    .wait()
                    .unwrap();
            }
        });
        return wait_for(|| held() == before);
    }
    let said = stderr_of(&mut child("", Path::new(".")), 0);
    let mut lines: Vec<_> =
        said.lines().map(|line| line.split(" master=").next().unwrap()).collect();
    lines.sort_unstable();
    assert_eq!(
        lines,
        ["rankwarden-comm: backend=tcp rank=0/2", "rankwarden-comm: backend=tcp rank=1/2"]
    );
}
