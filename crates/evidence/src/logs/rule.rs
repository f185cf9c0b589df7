//! Log rules, which give a line its meaning, and the tables in which they are looked up.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, OnceLock};

use aho_corasick::AhoCorasick;
use rankwarden_protocol::{Cause, Fact, Symptom, XidClass};
use regex::Regex;
use serde::Deserialize;

use super::pattern::compile;
use super::report::{CAPTURES, MAX_LINES};

/// A shorter fragment would be found in most lines.
const MIN_FRAGMENT: usize = 4;
/// Bounds the size of the search automaton.
const MAX_FRAGMENT_BYTES: usize = 64 << 10;

/// What is wrong with a site's rules, as a whole message.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RulesError(pub(super) String);

impl RulesError {
    pub(super) fn new(problem: impl ToString) -> Self {
        Self(problem.to_string())
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rule {
    pub name: String,
    pub means: Meaning,
    any: Vec<String>,
    #[serde(default)]
    with: Vec<String>,
    #[serde(default)]
    unless: Vec<String>,
    /// Whether no process lives on after such a line.
    #[serde(default)]
    pub fatal: bool,
    /// Whether a kernel prints it and then traps, which its process sees as a CUDA error.
    #[serde(default)]
    pub traps: bool,
    pub advice: Option<String>,
    /// Regular expressions whose named groups give ranks, hosts and exit codes. Only a report has them.
    #[serde(default)]
    pub captures: Vec<String>,
    /// On how many of the following lines they are tried too.
    #[serde(default)]
    pub lines: u32,
    /// Whether the captured ranks are numbered within a process group.
    #[serde(default, rename = "in-group")]
    pub in_group: bool,
    /// Most reports never occur in a job, so their expressions are compiled on first use.
    #[serde(skip)]
    expressions: OnceLock<Vec<Regex>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Meaning {
    Crashed,
    CudaError,
    Nan,
    OutOfMemory,
    HostMemory,
    GpuFault,
    GpuStuck,
    Driver,
    Nvlink,
    Port,
    Link,
    Config,
    Rendezvous,
    Mismatch,
    Timeout,
    Hang,
    LostPeer,
    Evicted,
    TimeLimit,
    Terminated,
    Interrupted,
    Wrapper,
    Harmless,
    Exited,
    Late,
    Started,
    RunEnded,
    Finished,
    Closing,
    Shutdown,
}

/// What a line that means [`Meaning::Driver`] says.
pub fn driver_fact(text: &str) -> Fact {
    Fact::Driver { is_broken: text.contains("mismatch") }
}

impl Meaning {
    /// Whether it is for the list of reports.
    pub fn is_of_report(self) -> bool {
        use Meaning::{Closing, Exited, Finished, Late, RunEnded, Shutdown, Started};
        matches!(self, Exited | Late | Started | RunEnded | Finished | Closing | Shutdown)
    }

    /// What it says of a process that ends with it, beyond that it crashed.
    pub fn cause(self) -> Option<Cause> {
        Some(match self {
            Self::CudaError => Cause::CudaError,
            Self::Nan => Cause::Nan,
            Self::OutOfMemory => Cause::OutOfMemory,
            Self::GpuFault | Self::Driver => Cause::GpuFault,
            Self::GpuStuck => Cause::GpuStuck,
            Self::Nvlink | Self::Port | Self::Link => Cause::Link,
            Self::Config => Cause::Config,
            Self::Rendezvous => Cause::Rendezvous,
            _ => return None,
        })
    }

    /// A dead peer also causes a path error or a store timeout, so these are symptoms too.
    pub fn symptom(self) -> Option<Symptom> {
        match self {
            Self::Timeout | Self::Hang | Self::Rendezvous => Some(Symptom::Timeout),
            Self::LostPeer | Self::Link | Self::Port => Some(Symptom::LostPeer),
            Self::Mismatch => Some(Symptom::Disagreement),
            _ => None,
        }
    }
}

/// Rules in their order.
#[derive(Debug)]
pub(crate) struct RuleTable {
    rules: Vec<Arc<Rule>>,
    search: AhoCorasick,
    /// The rule of each of the search's patterns.
    owners: Vec<usize>,
}

impl RuleTable {
    /// A site's rule takes the place of the one with its name, or else comes before all.
    pub fn new(mut builtin: Vec<Rule>, site: Vec<Rule>) -> Result<Self, RulesError> {
        let mut names = HashSet::new();
        let mut rules = Vec::new();
        for rule in site {
            if !names.insert(rule.name.clone()) {
                return Err(rule.error("two rules have this name"));
            }
            match builtin.iter_mut().find(|old| old.name == rule.name) {
                Some(old) => *old = rule,
                None => rules.push(rule),
            }
        }
        rules.append(&mut builtin);
        for rule in &mut rules {
            if rule.any.is_empty() || rule.any.iter().any(|it| it.trim().len() < MIN_FRAGMENT) {
                return Err(rule.error("`any` needs fragments of 4 characters or more"));
            }
            if rule.any.iter().any(|it| it.contains(['\n', '\r'])) {
                return Err(rule.error("a fragment cannot span lines"));
            }
            rule.with.iter_mut().chain(&mut rule.unless).for_each(|it| it.make_ascii_lowercase());
        }
        let fragments = || rules.iter().flat_map(|rule| &rule.any);
        if fragments().map(String::len).sum::<usize>() > MAX_FRAGMENT_BYTES {
            let limit = MAX_FRAGMENT_BYTES >> 10;
            return Err(RulesError(format!("the `any` texts are longer than {limit} KiB in all")));
        }
        let search = AhoCorasick::builder().ascii_case_insensitive(true).build(fragments());
        let search = search.map_err(RulesError::new)?;
        let owners = rules.iter().enumerate().flat_map(|(at, rule)| vec![at; rule.any.len()]);
        let owners = owners.collect();
        Ok(Self { search, owners, rules: rules.into_iter().map(Arc::new).collect() })
    }

    /// The texts of which a line must contain one to fit any rule.
    pub fn triggers(&self) -> impl Iterator<Item = &str> {
        self.rules.iter().flat_map(|rule| &rule.any).map(String::as_str)
    }

    /// The first rule that fits `text`.
    pub fn find(&self, text: &str) -> Option<&Arc<Rule>> {
        self.find_all(text).next()
    }

    /// Every rule that fits `text`, in order.
    pub fn find_all(&self, text: &str) -> impl Iterator<Item = &Arc<Rule>> + use<'_> {
        let found = self.search.find_overlapping_iter(text);
        let mut candidates: Vec<_> = found.map(|it| self.owners[it.pattern()]).collect();
        candidates.sort_unstable();
        candidates.dedup();
        let lower = if candidates.is_empty() { String::new() } else { text.to_ascii_lowercase() };
        candidates.into_iter().map(|at| &self.rules[at]).filter(move |rule| {
            let has = |fragment: &String| lower.contains(fragment);
            rule.with.iter().all(has) && !rule.unless.iter().any(has)
        })
    }
}

impl Rule {
    pub fn error(&self, problem: impl std::fmt::Display) -> RulesError {
        RulesError(format!("rule `{}`: {problem}", self.name))
    }

    /// Its `captures`, which `check_captures` has accepted.
    pub fn expressions(&self) -> &[Regex] {
        self.expressions.get_or_init(|| self.captures.iter().flat_map(|it| compile(it)).collect())
    }

    pub fn check_captures(&self) -> Result<(), RulesError> {
        if self.lines > MAX_LINES {
            return Err(self.error(format!("`lines` is more than the limit of {MAX_LINES}")));
        }
        for pattern in &self.captures {
            let expression = compile(pattern).map_err(|error| self.error(error))?;
            if let Some(name) =
                expression.capture_names().flatten().find(|it| !CAPTURES.contains(it))
            {
                let known = CAPTURES.join(", ");
                return Err(
                    self.error(format!("unknown capture `{name}`, expected one of {known}"))
                );
            }
        }
        Ok(())
    }
}

const XID_CLASSES: [(&str, XidClass); 6] = [
    ("node-fault", XidClass::NodeFault),
    ("nvlink", XidClass::Nvlink),
    ("application", XidClass::Application),
    ("restart", XidClass::Restart),
    ("follows", XidClass::Follows),
    ("harmless", XidClass::Harmless),
];

/// The class of each Xid.
#[derive(Debug, Default)]
pub(crate) struct XidTable(BTreeMap<u32, XidClass>);

impl XidTable {
    /// Adds Xids by the names of their classes, or moves them there.
    pub fn add(&mut self, classes: BTreeMap<String, Vec<u32>>) -> Result<(), RulesError> {
        let mut listed = HashSet::new();
        for (name, codes) in classes {
            let Some((_, class)) = XID_CLASSES.into_iter().find(|(known, _)| *known == name) else {
                let known = XID_CLASSES.map(|(known, _)| known).join(", ");
                return Err(RulesError(format!(
                    "xids: unknown class `{name}`, expected one of {known}"
                )));
            };
            for code in codes {
                if !listed.insert(code) {
                    return Err(RulesError(format!("xids: {code} is listed twice")));
                }
                self.0.insert(code, class);
            }
        }
        Ok(())
    }

    /// An Xid that the table does not list is harmless.
    pub fn class(&self, xid: u32) -> XidClass {
        self.0.get(&xid).copied().unwrap_or_default()
    }
}
