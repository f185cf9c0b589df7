//! The standbys of one attempt, and the lines to them.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use rankwarden_protocol::{Plan, Rank};
use rustix::process::Signal;
use serde::Serialize;

use super::{Journals, ROLE, rules};
use crate::launcher::attempt::Attempt;
use crate::launcher::output::Output;
use crate::launcher::{Config, environment, procfs, reaper};
use crate::link::Lines;

#[derive(Serialize)]
enum Order {
    /// Import what is new in the journal. The answer is `null`, or what makes the standby unfit.
    Warm,
    /// Set these variables and run the program.
    Release(BTreeMap<&'static str, String>),
}

pub struct StandbyPool {
    pub attempt: Attempt,
    plan: Plan,
    /// None are left after a dismissal.
    interpreters: Vec<Interpreter>,
    /// They import one at a time, which takes at most one core from the job.
    warming: Option<usize>,
    has_said_ready: bool,
}

struct Interpreter {
    orders: UnixStream,
    answers: Lines,
    /// How much of its journal it has been told to import.
    told: u64,
}

impl StandbyPool {
    pub fn start(config: &Config, plan: Plan, journals: &Journals) -> Self {
        let mut interpreters = Vec::new();
        let hold_back = |rank: Rank, reaper: &mut Command| {
            let (orders, theirs) = UnixStream::pair()?;
            reaper.env(ROLE, journals.role(rank, Some(theirs.as_raw_fd())));
            environment::of_release(&plan).keys().for_each(|name| _ = reaper.env_remove(name));
            reaper::hand_down(reaper, theirs.into());
            interpreters.push(Interpreter {
                answers: reaper::lines(orders.try_clone()?)?,
                orders,
                told: 0,
            });
            Ok(())
        };
        let attempt = Attempt::start(config, plan, Output::held, hold_back);
        Self { attempt, plan, interpreters, warming: None, has_said_ready: false }
    }

    /// Gives the turn to a standby that is behind its journal, of which `lengths` has each one's.
    pub fn warm(&mut self, lengths: &[u64]) -> Result<(), String> {
        self.check()?;
        if self.warming.is_some() || self.is_dismissed() {
            return Ok(());
        }
        self.warming =
            self.interpreters.iter().zip(lengths).position(|(it, length)| it.told < *length);
        if let Some(index) = self.warming {
            self.interpreters[index].told = lengths[index];
            return self.interpreters[index].send(&Order::Warm).map_err(|error| error.to_string());
        }
        if !std::mem::replace(&mut self.has_said_ready, true) {
            let bytes: u64 = self.attempt.pids().flatten().map(procfs::own_memory).sum();
            let (attempt, megabytes) = (self.plan.attempt, bytes / 1_000_000);
            tracing::info!("standby is ready for attempt {attempt}, and takes {megabytes} MB");
        }
        Ok(())
    }

    /// Waits for one thing to happen. An error says why the pool is of no use. Safe to cancel.
    pub async fn advance(&mut self, other_reapers: &[u32]) -> Result<(), String> {
        let answer = async {
            match self.warming {
                Some(index) => self.interpreters[index].answers.receive::<Option<String>>().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = self.attempt.advance(other_reapers) => self.check(),
            answer = answer => {
                self.warming = None;
                answer.unwrap_or_else(|_| Some("a standby has ended".into())).map_or(Ok(()), Err)
            }
        }
    }

    /// One that is behind is fit too: it leaves the rest of the imports to the program.
    pub fn is_fit_for(&self, plan: &Plan) -> bool {
        // Whatever has killed the ranks may have struck here too, and not be known yet.
        let is_well = |(index, pid): (usize, Option<u32>)| match pid.and_then(procfs::state) {
            Some('R' | 'D') => self.warming == Some(index) || self.interpreters[index].told == 0,
            state => state == Some('S'),
        };
        !self.is_dismissed()
            && self.check().is_ok()
            && rules::is_same_place(&self.plan, plan)
            && self.attempt.pids().enumerate().all(is_well)
    }

    pub fn release(mut self, plan: &Plan) -> Attempt {
        let order = Order::Release(environment::of_release(plan));
        self.attempt.outputs().for_each(|output| output.let_go(true));
        // One that does not hear this has died, and will be told of as a rank.
        self.interpreters.iter().for_each(|it| _ = it.send(&order));
        self.attempt.master_port = plan.master.port();
        self.attempt
    }

    pub fn dismiss(&mut self) {
        self.attempt.stop(Signal::KILL, std::time::Duration::ZERO);
        self.attempt.outputs().for_each(|output| output.let_go(false));
        (self.interpreters, self.warming) = Default::default();
    }

    pub fn is_dismissed(&self) -> bool {
        self.attempt.is_stopping()
    }

    fn check(&self) -> Result<(), String> {
        if self.attempt.exits() > 0 && !self.is_dismissed() {
            return Err("a standby has ended".into());
        }
        Ok(())
    }
}

impl Interpreter {
    /// At most two short lines are ever unread, so there is room for them.
    fn send(&self, order: &Order) -> io::Result<()> {
        (&self.orders).write_all(format!("{}\n", serde_json::to_string(order)?).as_bytes())
    }
}
