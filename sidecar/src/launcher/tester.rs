//! Runs the slot's part in pair tests, each in a process of its own.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rankwarden_protocol::{PairTest, TestId, TestReport, TestResult, env};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;

use super::{Config, command};
use crate::check::{PAIR_FLAG, PairTask, TrainerSettings};
use crate::link::Secrets;

#[derive(Default)]
pub struct Tester {
    pub latest: Option<TestReport>,
    trainer: TrainerSettings,
    /// The latest test's socket. Shutting it down ends that test.
    socket: Option<UnixStream>,
    /// Each ends when the last process of its test has.
    running: JoinSet<(TestId, TestResult)>,
}

impl Tester {
    /// Keeps what the ranks of `attempt` have noted, as their folder does not last.
    pub fn note_settings(&mut self, config: &Config, attempt: u32) {
        let folder = config.shared.attempt(attempt);
        self.trainer.update(&[folder.registrations(), folder.0]);
    }

    pub fn is_new(&self, test: &PairTest) -> bool {
        self.latest.as_ref().is_none_or(|latest| latest.id.serial < test.id.serial)
    }

    /// An earlier test is told to end, but not waited for: it may be stuck in the driver.
    pub fn start(&mut self, config: &Config, test: PairTest) {
        self.stop();
        let failure = self.spawn(config, test).err();
        let result =
            failure.map(|why| TestResult::Skipped(format!("the test cannot start: {why}")));
        self.latest = Some(TestReport { id: test.id, result });
    }

    pub fn stop(&mut self) {
        if let Some(socket) = self.socket.take() {
            let _ = socket.shutdown(std::net::Shutdown::Write);
        }
    }

    /// Whether no process of a test is left.
    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    /// Waits for a test to end. Safe to cancel.
    pub async fn advance(&mut self) {
        let Some(ended) = self.running.join_next().await else {
            return std::future::pending().await;
        };
        if let (Ok((id, result)), Some(latest)) = (ended, &mut self.latest)
            && latest.id == id
        {
            latest.result = Some(result);
        }
    }

    fn spawn(&mut self, config: &Config, test: PairTest) -> io::Result<()> {
        let mut of_run = config.options.variables.iter().filter(|(name, _)| *name == env::JOB_KEY);
        let job_key =
            of_run.next().map(|(_, key)| key.clone()).or(std::env::var(env::JOB_KEY).ok());
        let key = format!("{} {}", job_key.unwrap_or_default(), test.id.serial);
        self.trainer.python = python_of(&config.command);
        let (mut ours, theirs) = UnixStream::pair()?;
        let stream = || theirs.try_clone().map(OwnedFd::from);
        let mut process = Command::new("/proc/self/exe");
        process.arg0("rankwarden").args(["check", &format!("--{PAIR_FLAG}")]).process_group(0);
        self.trainer
            .apply_to(process.stdin(stream()?).stdout(stream()?).stderr(stream()?), test.gpus);
        // The launcher reaps all its children.
        drop(process.spawn()?);
        let task = PairTask { test, key, trainer: self.trainer.clone() };
        writeln!(ours, "{}", serde_json::to_string(&task)?)?;
        ours.set_nonblocking(true)?;
        let output = tokio::net::UnixStream::from_std(ours.try_clone()?)?;
        self.running.spawn(async move { (test.id, read_result(output).await) });
        self.socket = Some(ours);
        Ok(())
    }
}

/// A launcher such as `/venv/bin/torchrun` has its interpreter beside it.
fn python_of(command: &[OsString]) -> OsString {
    let program = command.first().cloned().unwrap_or_default();
    let beside = Path::new(&program).with_file_name("python3");
    match command::is_python(&program) {
        true => program,
        false if beside.is_absolute() && beside.exists() => beside.into(),
        false => "python3".into(),
    }
}

/// NCCL and its plugins may print anything before it.
async fn read_result(output: tokio::net::UnixStream) -> TestResult {
    let (mut lines, mut result) = (BufReader::new(output).split(b'\n'), None);
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = Secrets::own().redact_json(&String::from_utf8_lossy(&line));
        result = serde_json::from_str(&line).ok().or(result);
    }
    result.unwrap_or_else(|| TestResult::Skipped("the test ended without a result".into()))
}
