//! Lines of the kernel, as dmesg, journalctl and syslog write them.

use std::collections::VecDeque;

use rankwarden_protocol::{Fact, XidClass};

use super::clock::Timestamp;
use super::line::Line;
use super::pattern::{capture, regex, short_host};
use super::rule::{Meaning, RuleTable, XidTable, driver_fact};
use crate::secrets::truncate;

/// The start of the NVIDIA driver's lines. The kernel's other lines are found by the rules.
pub const TRIGGER: &str = "NVRM: ";
/// The latest events of a file that are kept.
const MAX_EVENTS: usize = 1 << 14;
/// The driver loads within this many seconds and lines.
const LOADING: f64 = 30.0;
const LOADING_LINES: u64 = 50;

#[derive(Debug, Default)]
pub struct KernelLog {
    pub file: String,
    pub events: VecDeque<KernelEvent>,
}

#[derive(Debug)]
pub struct KernelEvent {
    pub line: u64,
    pub text: String,
    pub at: Option<Timestamp>,
    /// Seconds since the node started, where that is the only time given.
    pub uptime: Option<f64>,
    pub node: Option<String>,
    /// The PCI address, without its function.
    pub bus: Option<String>,
    pub pid: Option<u32>,
    pub fact: Fact,
    pub advice: Option<String>,
}

/// Whether a line is the kernel's.
pub fn has_prefix(text: &str) -> bool {
    regex!(
        r"^(?:(?:<\d>|kern *: *\w+ *: )?\[ *(?:\+?\d+\.\d{6}|\w{3} \w{3} +\d+ [\d:]{8} \d{4}|\w{3} ?\d+ \d\d:\d\d)\] |[\d-]{10}T[\d:]{8},\d{6}[+-]|(?:\w{3} +\d+ [\d:.]+ |[\d-]{10}T\S+ )?[\w.-]+ kernel: )"
    )
    .is_match(text)
}

impl KernelLog {
    pub fn new(file: &str) -> Self {
        Self { file: file.into(), events: VecDeque::new() }
    }

    /// Takes a line, and says whether it was one of the kernel's events.
    pub fn take(&mut self, line: &Line, rules: &RuleTable, xids: &XidTable) -> bool {
        let text = line.text;
        let uptime = || capture(regex!(r"^(?:<\d>)?\[ *(\d+\.\d+)\]"), text)?.parse().ok();
        if text.contains("NVRM: loading NVIDIA") {
            // Without dates, a reload of the driver is the only sign that earlier faults are over. The
            // line comes last, after the faults that the driver found while it loaded.
            let is_of_this_load = |event: &KernelEvent| {
                let is_soon =
                    event.uptime.zip(uptime()).is_none_or(|(at, now): (_, f64)| now - at < LOADING);
                is_soon
                    && event.fact == (Fact::Gpu { xid: None, class: XidClass::NodeFault })
                    && line.number - event.line <= LOADING_LINES
                    && !event.text.contains("GPU has fallen")
            };
            self.events.retain(|event| event.at.is_some() || is_of_this_load(event));
            return true;
        }
        let xid =
            capture(regex!(r"NVRM: Xid \([^)]*\): (\d+)"), text).and_then(|it| it.parse().ok());
        let rule = rules.find(text);
        let gpu = |class| Fact::Gpu { xid: None, class };
        let fact = match (xid, rule.map(|rule| rule.means)) {
            (_, Some(Meaning::Harmless)) => return true,
            // NVLink's newer Xids say themselves whether they are fatal.
            (Some(_), _) if text.contains(" Nonfatal ") => return true,
            (Some(code), _) => Fact::Gpu { xid, class: xids.class(code) },
            (_, Some(Meaning::GpuFault)) => gpu(XidClass::NodeFault),
            (_, Some(Meaning::Nvlink)) => gpu(XidClass::Nvlink),
            (_, Some(Meaning::Driver)) => driver_fact(text),
            (_, Some(Meaning::HostMemory)) => Fact::HostMemory,
            (_, Some(Meaning::Port)) => Fact::PortDown { times: 1 },
            _ => return false,
        };
        if matches!(fact, Fact::Gpu { class: XidClass::Follows, .. }) {
            return true;
        }
        // Only the NVIDIA driver's lines give a GPU's address; an NVSwitch's is left out.
        let bus = capture(regex!(r"NVRM: .*?(?i)\b([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})"), text);
        let node = capture(regex!(r"([A-Za-z][\w.-]*) kernel: "), text).or(line.origin);
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(KernelEvent {
            line: line.number,
            text: truncate(text.trim(), 400),
            at: line.at.or_else(|| Timestamp::opening(text)),
            uptime: uptime(),
            node: node.map(short_host),
            bus: bus.map(str::to_ascii_lowercase),
            pid: capture(regex!(r"(?:pid=|Killed process )(\d+)"), text)
                .and_then(|it| it.parse().ok()),
            fact,
            advice: rule.and_then(|rule| rule.advice.clone()),
        });
        true
    }
}
