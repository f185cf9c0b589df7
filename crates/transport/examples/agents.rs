//! Plays the agents of one large job to an operator, for `benchmarks/scale.py`.
//!
//! `agents URL FOLDER SLOTS` reads `ca.crt` and each slot's `SLOT.token` from the folder. Each slot has
//! the real client and a connection of its own, and speaks when a real agent would. A line on standard
//! input plants a fault in the running attempt. Each line of output is an event of a whole attempt, with
//! the Unix time at which the last slot came to it.

#[allow(dead_code, reason = "only some of the faults are played")]
#[path = "../../diagnosis/examples/verdicts/mesh.rs"]
mod mesh;

use std::collections::HashMap;
use std::error::Error;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rankwarden_protocol::{
    BundleId, Directive, Exit, Launcher, Order, PROTOCOL_VERSION, Process, Rank, RankEvidence,
    Report, Slot,
};
use rankwarden_transport::Client;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use crate::mesh::{Fault, Mesh, NODE};

/// These three are the agent's.
const INTERVAL: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(200);
const EAGER: Duration = Duration::from_secs(5);
const STEP: Duration = Duration::from_millis(250);
const FIRST_STEP: u64 = 43_210;

/// A fault, with the attempt that it has struck and when.
type Planted = Option<(Fault, u32, Instant)>;

struct Job {
    slots: u32,
    began: Instant,
    /// How many slots have come to each event of each attempt.
    counts: Mutex<HashMap<(&'static str, u32), u32>>,
}

struct Agent {
    job: Arc<Job>,
    slot: Slot,
    client: Client,
    planted: watch::Receiver<Planted>,
    directive: Directive,
    launcher: Launcher,
    sequence: u64,
    saved: BundleId,
    /// The latest attempt whose fault it has reported.
    told: u32,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [url, folder, slots] = &arguments[..] else { Err("usage: agents URL FOLDER SLOTS")? };
    let (folder, slots) = (Path::new(folder), slots.parse()?);
    let authority = std::fs::read(folder.join("ca.crt"))?;
    let job = Arc::new(Job { slots, began: Instant::now(), counts: Mutex::default() });
    let (plant, planted) = watch::channel(None);
    for slot in 0..slots {
        let token = folder.join(format!("{slot}.token"));
        let agent = Agent {
            job: job.clone(),
            slot,
            client: Client::new(url, Some(Ipv4Addr::LOCALHOST.into()), &authority, token)?,
            planted: planted.clone(),
            directive: Directive::default(),
            launcher: Launcher { empty: true, free_port: Some(20_000), ..Launcher::default() },
            sequence: 0,
            saved: BundleId::default(),
            told: 0,
        };
        tokio::spawn(agent.run());
    }
    Ok(tokio::task::spawn_blocking(move || listen(&job, &plant)).await??)
}

/// Reads lines such as `crashed 1`, a fault and its attempt, until there are no more.
fn listen(job: &Job, plant: &watch::Sender<Planted>) -> Result<(), String> {
    for line in std::io::stdin().lines().map_while(Result::ok) {
        let (fault, attempt) = match line.split_once(' ') {
            Some(("crashed", attempt)) => (Fault::Crashed, attempt),
            Some(("absent", attempt)) => (Fault::Absent, attempt),
            Some(("mismatch", attempt)) => (Fault::Mismatch, attempt),
            _ => return Err(format!("no such fault: {line}")),
        };
        let attempt = attempt.parse().map_err(|_| format!("no such attempt: {line}"))?;
        plant.send_replace(Some((fault, attempt, Instant::now())));
        println!("culprit {attempt} {}", job.culprit(attempt));
    }
    Ok(())
}

impl Job {
    /// After two faults on one node the job would move to another, which nobody here plays.
    fn culprit(&self, attempt: u32) -> Rank {
        Mesh::pick(self.slots * NODE, attempt)
    }

    fn mesh(&self, attempt: u32, fault: Option<(Fault, Instant)>) -> Mesh {
        let (fault, at) = fault.unwrap_or((Fault::None, Instant::now()));
        let step = FIRST_STEP + (at - self.began).div_duration_f64(STEP) as u64;
        Mesh {
            size: self.slots * NODE,
            step,
            fault,
            culprit: self.culprit(attempt),
            since: at.elapsed(),
        }
    }

    fn reach(&self, event: &'static str, attempt: u32) {
        let mut counts = self.counts.lock().expect("no agent panics");
        let count = counts.entry((event, attempt)).or_default();
        *count += 1;
        if *count == self.slots {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            println!("{event} {attempt} {}", now.as_secs_f64());
        }
    }
}

impl Agent {
    async fn run(mut self) {
        let phase = INTERVAL * self.slot / self.job.slots;
        sleep(phase).await;
        let mut ordered_at = Instant::now();
        loop {
            let (due_at, report) = (Instant::now() + INTERVAL, self.report());
            let directive = match self.client.exchange(&report).await {
                Ok(directive) => directive,
                Err(error) => {
                    eprintln!("slot {}: {error}", self.slot);
                    sleep(INTERVAL + phase).await;
                    continue;
                }
            };
            drop(report);
            if self.fault().is_some() && self.told < self.launcher.attempt {
                self.told = self.launcher.attempt;
                self.job.reach("reported", self.told);
            }
            if directive.order != self.directive.order {
                ordered_at = Instant::now();
            }
            if self.obey(directive) {
                continue;
            }
            let is_urgent = match self.directive.order {
                Order::Run(_) => !self.directive.wants.histories.is_empty(),
                _ => ordered_at.elapsed() < EAGER,
            };
            // An exit is reported at once.
            let is_culprits = self.job.culprit(self.launcher.attempt) / NODE == self.slot;
            tokio::select! {
                () = sleep_until(if is_urgent { Instant::now() + TICK } else { due_at }) => {}
                Ok(()) = self.planted.changed(), if is_culprits => {}
            }
        }
    }

    /// Returns whether that is news. Ranks start and stop in no time, and no files are sent.
    fn obey(&mut self, directive: Directive) -> bool {
        let before = (self.launcher, self.saved);
        self.saved =
            directive.save.as_ref().map_or(self.saved, |save| BundleId::of(&save.incident));
        match directive.order {
            Order::Run(plan) if plan.attempt > self.launcher.attempt => {
                (self.launcher.attempt, self.launcher.empty) = (plan.attempt, false);
                self.job.reach("started", plan.attempt);
            }
            Order::Stop { attempt, .. } if attempt >= self.launcher.attempt => {
                (self.launcher.attempt, self.launcher.empty) = (attempt, true);
            }
            _ => {}
        }
        self.directive = directive;
        before != (self.launcher, self.saved)
    }

    fn fault(&self) -> Option<(Fault, Instant)> {
        let (fault, attempt, at) = (*self.planted.borrow())?;
        (attempt == self.launcher.attempt).then_some((fault, at))
    }

    fn report(&mut self) -> Report {
        let mesh = self.job.mesh(self.launcher.attempt, self.fault());
        let rank = |rank| {
            let evidence = mesh.rank(rank, &self.directive.wants);
            let stopped = Process::Exited { exit: Exit::Signal(15), since: Duration::ZERO };
            if self.launcher.empty {
                RankEvidence { process: stopped, ..evidence }
            } else {
                evidence
            }
        };
        let own = self.slot * NODE..(self.slot + 1) * NODE;
        let ranks = own.filter(|_| self.launcher.attempt > 0).map(rank).collect();
        self.sequence += 1;
        Report {
            test: None,
            rescue: None,
            version: PROTOCOL_VERSION,
            launcher: Some(self.launcher),
            ranks,
            sequence: self.sequence,
            saved_bundle: self.saved,
            discovered: None,
            boot: 0,
        }
    }
}
