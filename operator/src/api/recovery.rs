//! An `NcclJob`'s `recovery` block, which `rankwarden run --policy` reads too.

use std::time::Duration;

use educe::Educe;
use rankwarden_coordinator::{self as coordinator, NodeCheckPolicy, Policy};
use rankwarden_protocol::parse_duration;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{whole_number, word};

const BACKOFF: Duration = Duration::from_secs(5);
const MAX_BACKOFF: Duration = Duration::from_secs(300);
const HOLD: Duration = Duration::from_secs(3600);
const CHECK_TIMEOUT: Duration = Duration::from_secs(300);
const LOST_PERCENT: i32 = 10;
const SLOW_FOR: Duration = Duration::from_secs(600);
const STRAGGLER: &str = "straggler";
const MODES: [&str; 2] = ["enforce", "observe"];
const ACTIONS: [&str; 4] = ["restart", "quarantine", "fail", "hold"];
pub const NEEDS_STRAGGLER: &str = "lostPercent and slowFor need the cause straggler";
pub const STRAGGLER_RULE: &str = "a rule for straggler needs the action restart or quarantine, and takes no other cause, exitCodes or free";
/// Those that an incident can have, and a rule can name.
pub const CAUSES: [&str; 16] = [
    "crashed",
    "preempted",
    "cuda-error",
    "nan",
    "out-of-memory",
    "gpu-fault",
    "mismatch",
    "config",
    "link",
    "absent",
    "frozen",
    "gpu-stuck",
    "deadlock",
    "rendezvous",
    "unknown",
    STRAGGLER,
];

#[skip_serializing_none]
#[derive(Clone, Debug, Educe, Serialize, Deserialize, JsonSchema)]
#[educe(Default)]
#[serde(default, rename_all = "camelCase")]
pub struct Recovery {
    /// enforce, or observe: name faults and say what would be done, but leave the ranks alone.
    #[schemars(extend("enum" = MODES))]
    #[educe(Default = "enforce")]
    pub mode: String,
    /// How many restarts are allowed without ten minutes of progress between them. Free restarts
    /// are not counted.
    #[schemars(range(min = 0))]
    #[educe(Default = 10)]
    #[serde(deserialize_with = "whole_number::one")]
    pub max_restarts: i32,
    /// The same for free restarts: those after a preemption, hardware fault or failed rescue.
    #[schemars(range(min = 0))]
    #[educe(Default = 50)]
    #[serde(deserialize_with = "whole_number::one")]
    pub max_free_restarts: i32,
    /// The wait before the second restart in a row, which then doubles. By default 5s.
    #[schemars(length(max = 32))]
    pub backoff: Option<String>,
    /// The longest such wait. By default 5m.
    #[schemars(length(max = 32))]
    pub max_backoff: Option<String>,
    /// How long after SIGKILL a pod may take to confirm that its ranks are gone. Then it is
    /// replaced. By default 1m.
    #[schemars(length(max = 32))]
    pub stop_timeout: Option<String>,
    /// When the job's nodes are tested in pairs, to find a bad one.
    pub node_check: Option<NodeCheck>,
    /// The first rule that matches a fault overrides what its cause calls for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub rules: Vec<Rule>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", expecting = "the fields of nodeCheck")]
pub struct NodeCheck {
    /// Whether to test the nodes after a second unexplained fault, and spares while they are idle.
    /// By default true.
    pub automatic: Option<bool>,
    /// Whether to test the nodes before the first attempt. By default false.
    pub preflight: Option<bool>,
    /// How long a check may take. One test gets a sixth of this. By default 5m.
    #[schemars(length(max = 32))]
    pub timeout: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", expecting = "the fields of a rule")]
pub struct Rule {
    /// Matches a fault with one of these causes. By default any but straggler, which needs a rule of
    /// its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub causes: Vec<String>,
    /// Matches if a culprit ended with one of these codes; a signal counts as 128 plus its number.
    /// By default any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(range(min = 0, max = 255)))]
    #[serde(deserialize_with = "whole_number::list")]
    pub exit_codes: Vec<i32>,
    /// restart, quarantine, fail, or hold: leave the job as it is, for a debugger.
    #[schemars(extend("enum" = ACTIONS))]
    pub action: String,
    /// Whether the restart counts against maxFreeRestarts, and not maxRestarts. By default the
    /// cause decides.
    pub free: Option<bool>,
    /// How long a hold lasts, before the later rules decide. By default 1h.
    #[schemars(length(max = 32))]
    pub hold_for: Option<String>,
    /// For straggler: how much of the job's time one node must cost, in percent. By default 10.
    #[schemars(range(min = 1, max = 100))]
    #[serde(default, deserialize_with = "whole_number::optional")]
    pub lost_percent: Option<i32>,
    /// For straggler: how long that must last. By default 10m.
    #[schemars(length(max = 32))]
    pub slow_for: Option<String>,
}

impl Recovery {
    /// The coordinator's settings, once the values have been checked.
    pub fn policy(&self) -> Policy {
        let rule = |rule: &Rule| coordinator::Rule {
            causes: rule.causes.iter().map(|cause| word(cause)).collect(),
            exit_codes: rule.exit_codes.clone(),
            action: word(&rule.action),
            free: rule.free,
            hold_for: duration(&rule.hold_for).unwrap_or(HOLD),
            lost_share: f64::from(rule.lost_percent.unwrap_or(LOST_PERCENT)) / 100.,
            slow_for: duration(&rule.slow_for).unwrap_or(SLOW_FOR),
        };
        let check = self.node_check.clone().unwrap_or_default();
        Policy {
            observe: self.mode == "observe",
            max_restarts: self.max_restarts.max(0) as u32,
            max_free_restarts: self.max_free_restarts.max(0) as u32,
            backoff: coordinator::Backoff {
                initial: duration(&self.backoff).unwrap_or(BACKOFF),
                max: duration(&self.max_backoff).unwrap_or(MAX_BACKOFF),
            },
            rules: self.rules.iter().map(rule).collect(),
            node_check: NodeCheckPolicy {
                is_automatic: check.automatic.unwrap_or(true),
                preflight: check.preflight.unwrap_or(false),
                timeout: duration(&check.timeout).unwrap_or(CHECK_TIMEOUT),
            },
            ..Policy::default()
        }
    }

    pub fn stop_timeout(&self) -> Option<Duration> {
        duration(&self.stop_timeout)
    }

    /// What the CRD's rules check, for a block that no API server has seen.
    pub fn check(&self) -> Result<(), String> {
        one_of("mode", &self.mode, &MODES)?;
        for (field, count) in
            [("maxRestarts", self.max_restarts), ("maxFreeRestarts", self.max_free_restarts)]
        {
            if count < 0 {
                return Err(format!("{field} cannot be negative"));
            }
        }
        check_duration("backoff", &self.backoff)?;
        check_duration("maxBackoff", &self.max_backoff)?;
        check_duration("stopTimeout", &self.stop_timeout)?;
        self.node_check
            .iter()
            .try_for_each(|it| check_duration("nodeCheck.timeout", &it.timeout))?;
        let mut rules = (1..).zip(&self.rules);
        rules.try_for_each(|(number, rule)| {
            rule.check().map_err(|why| format!("rule {number}: {why}"))
        })
    }
}

impl Rule {
    fn check(&self) -> Result<(), String> {
        one_of("action", &self.action, &ACTIONS)?;
        self.causes.iter().try_for_each(|cause| one_of("a cause", cause, &CAUSES))?;
        if let Some(code) = self.exit_codes.iter().find(|code| !(0..=255).contains(*code)) {
            return Err(format!("an exit code is from 0 to 255, not {code}"));
        }
        self.check_straggler()?;
        match (self.action.as_str(), &self.hold_for, self.free) {
            ("restart" | "quarantine" | "fail", Some(_), _) => {
                Err("holdFor needs the action hold".into())
            }
            ("fail" | "hold", _, Some(_)) => {
                Err("free needs the action restart or quarantine".into())
            }
            _ => check_duration("holdFor", &self.hold_for),
        }
    }

    fn check_straggler(&self) -> Result<(), String> {
        if !self.causes.iter().any(|cause| cause == STRAGGLER) {
            let has_limits = self.lost_percent.is_some() || self.slow_for.is_some();
            return if has_limits { Err(NEEDS_STRAGGLER.into()) } else { Ok(()) };
        }
        let moves = ["restart", "quarantine"].contains(&self.action.as_str());
        if !moves || self.causes.len() > 1 || !self.exit_codes.is_empty() || self.free.is_some() {
            return Err(STRAGGLER_RULE.into());
        }
        if let Some(percent) = self.lost_percent.filter(|it| !(1..=100).contains(it)) {
            return Err(format!("lostPercent is from 1 to 100, not {percent}"));
        }
        check_duration("slowFor", &self.slow_for)
    }
}

fn one_of(field: &str, value: &str, allowed: &[&str]) -> Result<(), String> {
    let wrong = || format!("{field} must be one of {}, not {value:?}", allowed.join(", "));
    allowed.contains(&value).then_some(()).ok_or_else(wrong)
}

fn check_duration(field: &str, text: &Option<String>) -> Result<(), String> {
    let parsed = text.as_deref().map(parse_duration).transpose();
    parsed.map(drop).map_err(|why| format!("{field}: {why}"))
}

pub fn duration(text: &Option<String>) -> Option<Duration> {
    parse_duration(text.as_deref()?).ok()
}
