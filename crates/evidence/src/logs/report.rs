//! Applies the `reports` of the rules file: what launchers and frameworks say about a job and its ranks.

use std::sync::Arc;

use rankwarden_protocol::{Exit, MAX_RANKS, MAX_RANKS_PER_SLOT, Rank};

use super::clock::Timestamp;
use super::event::{Event, EventKind, MAX_TEXT, Mark};
use super::line::{Line, Writer};
use super::pattern::{regex, short_host, signal};
use super::rule::{Meaning, Rule};
use super::wording::is_programs_own;
use crate::secrets::truncate;

/// The names that a rule's `captures` can have.
pub const CAPTURES: [&str; 12] = [
    "rank", "ranks", "local", "member", "host", "pid", "code", "signal", "world", "nodes",
    "per_node", "node",
];
/// A report continues within this many lines of the file, other tasks' lines included.
pub const MAX_LINES: u32 = 100;
const MAX_OPEN: usize = 64;
const MAX_NAMED: usize = 1 << 12;

/// The reports that later lines may add to.
#[derive(Default)]
pub struct Reports(Vec<Report>);

struct Report {
    rule: Arc<Rule>,
    line: u64,
    at: Option<Timestamp>,
    mark: Mark,
    text: String,
    lines_left: u32,
    has_matched: bool,
    /// The process that it is about, in the task that wrote it.
    who: Writer,
    /// The global rank of its writer.
    writer: Option<Rank>,
    ranks: Vec<Rank>,
    exit: Option<Exit>,
    world: Option<u32>,
    nodes: Option<u32>,
    per_node: Option<u32>,
    node: Option<u32>,
}

impl Reports {
    /// Adds `line` to the open reports.
    pub fn extend(&mut self, line: &Line) {
        for report in &mut self.0 {
            if line.number.saturating_sub(report.line) > u64::from(MAX_LINES) {
                report.lines_left = 0;
            }
            let is_same_task = report.who.label.is_none() || report.who.label == line.who.label;
            if report.lines_left > 0 && is_same_task {
                report.lines_left -= 1;
                if report.capture(line.raw) {
                    let text = format!("{} {}", report.text, line.text.trim());
                    report.text = truncate(&text, MAX_TEXT);
                }
            }
        }
    }

    /// Begins a report for each of the `rules` that fit `line`.
    pub fn begin(&mut self, line: &Line, rules: &[&Arc<Rule>], mark: Mark) {
        for &rule in rules.iter().filter(|it| it.means != Meaning::Closing || is_programs_own(line))
        {
            let is_crowded = self.0.len() >= MAX_OPEN;
            for old in &mut self.0 {
                if is_crowded || (Arc::ptr_eq(&old.rule, rule) && old.who.label == line.who.label) {
                    old.lines_left = 0;
                }
            }
            let mut report = Report {
                rule: rule.clone(),
                line: line.number,
                at: line.at,
                mark,
                text: truncate(line.text.trim(), MAX_TEXT),
                lines_left: rule.lines,
                has_matched: rule.captures.is_empty(),
                who: line.task(),
                writer: line.who.rank,
                ranks: Vec::new(),
                exit: None,
                world: None,
                nodes: None,
                per_node: None,
                node: None,
            };
            report.capture(line.raw);
            self.0.push(report);
        }
    }

    /// Whether the next line may continue a report.
    pub fn is_open(&self) -> bool {
        !self.0.is_empty()
    }

    /// How many more lines the open reports need.
    pub fn lookahead(&self) -> u32 {
        self.0.iter().map(|report| report.lines_left).max().unwrap_or(0)
    }

    /// The events of the reports that are complete.
    pub fn take_complete(&mut self) -> Vec<Event> {
        self.0.extract_if(.., |report| report.lines_left == 0).flat_map(Report::events).collect()
    }

    /// The events of all reports, when no more lines will follow.
    pub fn take_all(&mut self) -> Vec<Event> {
        self.0.drain(..).flat_map(Report::events).collect()
    }
}

impl Report {
    /// Returns whether any of the rule's expressions matched.
    fn capture(&mut self, text: &str) -> bool {
        let (rule, mut has_matched) = (self.rule.clone(), false);
        for found in rule.expressions().iter().filter_map(|it| it.captures(text)) {
            has_matched = true;
            for name in CAPTURES {
                found.name(name).into_iter().for_each(|value| self.set(name, value.as_str()));
            }
        }
        self.has_matched |= has_matched;
        has_matched
    }

    fn set(&mut self, name: &str, value: &str) {
        let below = |limit: u32| value.parse().ok().filter(|number| *number < limit);
        match name {
            "rank" => self.who.rank = self.who.rank.or(below(MAX_RANKS)),
            "ranks" => {
                let ranks =
                    regex!(r"\d+").find_iter(value).filter_map(|it| it.as_str().parse().ok());
                self.ranks.extend(ranks.filter(|rank: &Rank| *rank < MAX_RANKS));
                self.ranks.truncate(MAX_NAMED);
            }
            "local" => self.who.local = self.who.local.or(below(MAX_RANKS_PER_SLOT)),
            "member" => self.who.member = self.who.member.or(below(MAX_RANKS)),
            "host" => _ = self.who.host.get_or_insert_with(|| short_host(value)),
            "pid" => self.who.pid = self.who.pid.or(value.parse().ok()),
            "code" => self.exit = self.exit.or(value.parse().ok().map(exit_of_code)),
            "signal" => {
                self.exit = self.exit.or(value.parse().ok().map(Exit::Signal)).or(signal(value))
            }
            "nodes" => self.nodes = below(MAX_RANKS),
            "per_node" => self.per_node = below(MAX_RANKS_PER_SLOT + 1).filter(|count| *count > 0),
            "node" => self.node = below(MAX_RANKS),
            _ => self.world = below(MAX_RANKS + 1).filter(|world| *world > 0),
        }
    }

    fn events(mut self) -> Vec<Event> {
        let event = |who, kind| {
            let (line, at, mark, text) = (self.line, self.at, self.mark, self.text.clone());
            Event { line, text, at, who, kind, mark, advice: self.rule.advice.clone() }
        };
        let who = self.who.clone();
        let exit = self.exit.unwrap_or(Exit::Unknown);
        self.ranks.extend(who.rank);
        let kind = match self.rule.means {
            _ if !self.has_matched => return Vec::new(),
            Meaning::Exited if exit == Exit::SUCCESS => return Vec::new(),
            Meaning::Exited if !self.ranks.is_empty() => {
                let of = |rank: &Rank| Writer { rank: Some(*rank), ..who.clone() };
                return self
                    .ranks
                    .iter()
                    .map(|it| event(of(it), EventKind::Reported(exit)))
                    .collect();
            }
            Meaning::Exited => EventKind::Reported(exit),
            Meaning::Late if self.ranks.is_empty() => return Vec::new(),
            Meaning::Late => {
                let kind =
                    EventKind::Late { ranks: self.ranks.clone(), in_group: self.rule.in_group };
                return vec![event(Writer { rank: self.writer, ..who }, kind)];
            }
            Meaning::Started if let Some(per_node) = self.per_node => {
                EventKind::Launch { nodes: self.nodes, per_node, node: self.node }
            }
            Meaning::Started => {
                self.world.map_or(EventKind::Restart, |world| EventKind::WorldSize { world })
            }
            Meaning::RunEnded => EventKind::FinalReport,
            Meaning::Shutdown => EventKind::Shutdown,
            _ => EventKind::Finished,
        };
        vec![event(who, kind)]
    }
}

/// Python gives a signal as a negative code.
pub fn exit_of_code(code: i32) -> Exit {
    if code < 0 { Exit::Signal(code.saturating_neg()) } else { Exit::Code(code) }
}
