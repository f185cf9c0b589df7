//! Injects the faults that name a peer or a step, by holding up NCCL's proxy thread before a send.
//! A plugin cannot hold up one send alone, so the communicator's other transfers wait too.

use std::io::Write;
use std::time::Duration;

use rankwarden_protocol::{FaultKind, Injector, env, parse_faults};

pub struct Mock(Injector);

impl Mock {
    /// `None` unless such a fault is asked of this rank.
    pub fn from_env() -> Option<Self> {
        let faults = parse_faults(&std::env::var(env::FAULT).ok()?)
            .inspect_err(|why| say(&format!("{} is not valid: {why}", env::FAULT)))
            .ok()?;
        let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
        let attempt = number(env::RESTART_COUNT).unwrap_or(0).saturating_add(1);
        let injector = Injector::new(&faults, number("RANK")?, attempt);
        injector.picks_sends().then_some(Self(injector))
    }

    #[cold]
    pub fn before_send(&self, op: u64, peer: u32, step: u32) {
        if let Some((kind, fault)) = self.0.at_send(op, peer, step) {
            say(&format!("injected the fault {fault}"));
            std::thread::sleep(if let FaultKind::Delay(time) = kind {
                time
            } else {
                Duration::MAX
            });
        }
    }
}

fn say(text: &str) {
    let _ = std::io::stderr().write_all(format!("rankwarden: {text}\n").as_bytes());
}
