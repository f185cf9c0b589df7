//! Faults that comm-lib and the plugin inject on purpose.

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::{Rank, parse_duration};

/// A fault to inject, written as `KIND` or `KIND:FILTER=N,...`, such as `stall:rank=2,op=120`.
///
/// | Kind | What happens |
/// |---|---|
/// | `delay=2s` | A send waits this long |
/// | `stall` | A send never happens |
/// | `skip` | The call returns without doing anything |
/// | `crash` | The process is killed |
/// | `nan` | The first element that the call sends becomes NaN |
///
/// | Filter | Meaning |
/// |---|---|
/// | `rank` | The rank in the whole job |
/// | `op` | The operation's number on its communicator, from 1 |
/// | `peer`, `step` | The receiver, and the step of the operation, from 0; for `delay` and `stall` |
/// | `attempt` | The launcher's attempt, from 1 |
/// | `times` | How often it fires in each process; once by default |
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    kind: FaultKind,
    /// In the order of [`FILTERS`].
    filters: [Option<u64>; FILTERS.len()],
}

const FILTERS: [&str; 6] = ["rank", "op", "peer", "step", "attempt", "times"];

/// What a [`Fault`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// Holds a send up for a time.
    Delay(Duration),
    /// Holds a send up for ever.
    Stall,
    /// Leaves a call out.
    Skip,
    /// Kills the process.
    Crash,
    /// Corrupts a send buffer.
    Nan,
}

impl FaultKind {
    /// Whether it holds a send up.
    pub fn holds(self) -> bool {
        matches!(self, Self::Delay(_) | Self::Stall)
    }
}

impl Fault {
    /// Whether it picks among the sends of one operation, which only a transport can.
    fn picks_sends(&self) -> bool {
        let [_, _, peer, step, ..] = self.filters;
        peer.or(step).is_some()
    }
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, filters) = text.split_once(':').unwrap_or((text, ""));
        let kind = match kind.split_once('=').unwrap_or((kind, "")) {
            (name, time) if name.trim() == "delay" && !time.is_empty() => {
                FaultKind::Delay(parse_duration(time.trim())?)
            }
            _ => match kind.trim() {
                "stall" => FaultKind::Stall,
                "skip" => FaultKind::Skip,
                "crash" => FaultKind::Crash,
                "nan" => FaultKind::Nan,
                _ => return Err("the kinds are delay=DURATION, stall, skip, crash and nan".into()),
            },
        };
        let mut fault = Self { kind, filters: Default::default() };
        for filter in filters.split(',').map(str::trim).filter(|filter| !filter.is_empty()) {
            let (name, value) = filter.split_once('=').unwrap_or((filter, ""));
            let name = name.trim();
            let at = FILTERS.iter().position(|known| *known == name);
            let at = at.ok_or_else(|| format!("the filters are {}", FILTERS.join(", ")))?;
            let least = u64::from(matches!(name, "op" | "attempt" | "times"));
            let value = value.trim().parse().ok().filter(|value| *value >= least);
            let value = value.ok_or_else(|| format!("{name} takes a number from {least}"))?;
            if fault.filters[at].replace(value).is_some() {
                return Err(format!("{name} is given twice"));
            }
        }
        if fault.picks_sends() && !kind.holds() {
            return Err("peer and step go only with delay and stall".into());
        }
        Ok(fault)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            FaultKind::Delay(time) => write!(f, "delay={}", humantime::format_duration(time))?,
            FaultKind::Stall => f.write_str("stall")?,
            FaultKind::Skip => f.write_str("skip")?,
            FaultKind::Crash => f.write_str("crash")?,
            FaultKind::Nan => f.write_str("nan")?,
        }
        let given = FILTERS.iter().zip(self.filters).filter_map(|(name, n)| Some((name, n?)));
        given.enumerate().try_for_each(|(at, (name, value))| {
            write!(f, "{}{name}={value}", if at == 0 { ':' } else { ',' })
        })
    }
}

/// Reads faults that are separated by semicolons.
pub fn parse_faults(text: &str) -> Result<Vec<Fault>, String> {
    text.split(';').filter(|fault| !fault.trim().is_empty()).map(str::parse).collect()
}

/// One process's faults, and how often each has fired.
#[derive(Debug, Default)]
pub struct Injector(Vec<(Fault, AtomicU64)>);

impl Injector {
    /// Keeps those of `faults` that are for this rank and attempt.
    pub fn new(faults: &[Fault], rank: Rank, attempt: u32) -> Self {
        let ours = faults.iter().filter(|fault| {
            let [of_rank, _, _, _, of_attempt, _] = fault.filters;
            matches(of_rank, rank) && matches(of_attempt, attempt)
        });
        Self(ours.map(|fault| (fault.clone(), AtomicU64::new(0))).collect())
    }

    /// Whether nothing can fire.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a fault names a peer or a step.
    pub fn picks_sends(&self) -> bool {
        self.0.iter().any(|(fault, _)| fault.picks_sends())
    }

    /// Fires a fault of a `wanted` kind that applies to the whole of operation `op`.
    pub fn at_call(
        &self,
        op: u64,
        wanted: impl Fn(FaultKind) -> bool,
    ) -> Option<(FaultKind, &Fault)> {
        self.fire(op, |fault| !fault.picks_sends() && wanted(fault.kind))
    }

    /// Fires a fault that names this send of operation `op` by its peer or its step.
    pub fn at_send(&self, op: u64, peer: u32, step: u32) -> Option<(FaultKind, &Fault)> {
        self.fire(op, |fault| {
            let [_, _, of_peer, of_step, ..] = fault.filters;
            fault.picks_sends() && matches(of_peer, peer) && matches(of_step, step)
        })
    }

    /// How many times faults have fired.
    pub fn fired(&self) -> u64 {
        self.0.iter().map(|(_, fired)| fired.load(Relaxed)).sum()
    }

    fn fire(&self, op: u64, applies: impl Fn(&Fault) -> bool) -> Option<(FaultKind, &Fault)> {
        let (fault, _) = self.0.iter().find(|(fault, fired)| {
            let [_, of_op, .., times] = fault.filters;
            let once_more = |fired| (fired < times.unwrap_or(1)).then_some(fired + 1);
            matches(of_op, op)
                && applies(fault)
                && fired.fetch_update(Relaxed, Relaxed, once_more).is_ok()
        })?;
        Some((fault.kind, fault))
    }
}

fn matches(filter: Option<u64>, value: impl Into<u64>) -> bool {
    filter.is_none_or(|wanted| wanted == value.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_is_written_as_it_is_read() {
        let faults = parse_faults(" delay = 1s 500ms : step=0, rank = 2 ; crash;").unwrap();
        let written: Vec<_> = faults.iter().map(Fault::to_string).collect();
        assert_eq!(written, ["delay=1s 500ms:rank=2,step=0", "crash"]);
        assert_eq!(parse_faults(&written.join(";")).unwrap(), faults);
    }

    #[test]
    fn a_fault_that_cannot_fire_as_written_is_refused() {
        for (text, reason) in [
            ("melt", "the kinds are"),
            ("delay", "the kinds are"),
            ("delay=2", "like 500ms"),
            ("stall:node=1", "the filters are"),
            ("stall:op=0", "op takes a number from 1"),
            ("stall:rank=1,rank=2", "twice"),
            ("nan:peer=1", "only with delay and stall"),
        ] {
            assert!(text.parse::<Fault>().unwrap_err().contains(reason), "{text}");
        }
    }

    #[test]
    fn a_fault_fires_where_and_as_often_as_it_says() {
        let faults = parse_faults("stall:rank=1,peer=2,times=2; skip:op=5,attempt=1").unwrap();
        assert!(Injector::new(&faults, 0, 2).is_empty());
        let injector = Injector::new(&faults, 1, 1);
        let sends = [3, 2, 2, 2].map(|peer| injector.at_send(1, peer, 0).is_some());
        assert_eq!(sends, [false, true, true, false]);
        let calls = [4, 5, 5].map(|op| injector.at_call(op, |_| true).map(|(kind, _)| kind));
        assert_eq!(calls, [None, Some(FaultKind::Skip), None]);
        assert_eq!(injector.fired(), 3);
    }
}
