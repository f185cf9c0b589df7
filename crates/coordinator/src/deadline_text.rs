//! Tells a user when a wait will be acted on, and which setting changes that.

use rankwarden_protocol::format_duration;

use crate::config::{Config, RecoveryMethod};
use crate::deadline::{Deadline, Limit, StallLimit};

/// What the stall, busy and start timeouts are called where the user writes them.
fn setting_names(recovery: RecoveryMethod) -> [&'static str; 3] {
    match recovery {
        RecoveryMethod::ByOwner(_) => [
            "the annotation rankwarden.dev/stall-timeout",
            "the annotation rankwarden.dev/busy-timeout",
            "the annotation rankwarden.dev/start-timeout",
        ],
        RecoveryMethod::InPlaceOrReplace => {
            ["watch.stallTimeout", "watch.busyTimeout", "watch.startTimeout"]
        }
        RecoveryMethod::InPlace | RecoveryMethod::InPlaceOrLeaveOut => {
            ["--stall-timeout", "--busy-timeout", "--busy-timeout"]
        }
    }
}

impl Deadline {
    /// One or two sentences, which stay the same for as long as the wait does.
    pub(crate) fn describe(&self, config: &Config) -> String {
        let [stall, busy, start] = setting_names(config.recovery);
        let acts = if config.policy.observe { "records an incident" } else { "acts" };
        let after = |length| format!("after a wait of {}", format_duration(length));
        let setting = if self.stall_limit == StallLimit::Unset { stall } else { busy };
        let sooner = format!("To act sooner, set {setting}.");
        let changes = |setting| format!("To change that, set {setting}.");
        let (when, hint) = match self.limit {
            Limit::Now => return format!("The wait cannot end, so rankwarden {acts} now."),
            Limit::Debugger(rank) => {
                return format!(
                    "Rank {rank} is in a debugger, so no timeout applies until it continues."
                );
            }
            Limit::Busy(length) => (after(length), changes(busy)),
            Limit::Start(length) => (after(length), changes(start)),
            Limit::Phase(length) => (after(length), changes("the timeout of the declared phase")),
            Limit::Own(length) => {
                let length = format_duration(length);
                (format!("when the job's own collective timeout of {length} expires"), sooner)
            }
            Limit::OwnUnknown(length) => (after(length), sooner),
            Limit::Idleness(length) => (after(length) + " in which no late rank works", sooner),
            Limit::Inactivity(length) => {
                (format!("once no rank has done anything for {}", format_duration(length)), sooner)
            }
            Limit::OwnDisabled => (
                "only if a rank fails, because the job has disabled its own timeout".into(),
                sooner,
            ),
            Limit::NoRestartLeft => {
                ("only if a rank fails, because no restart is left".into(), sooner)
            }
        };
        match self.stall_limit {
            StallLimit::Always(length) => {
                format!("rankwarden {acts} {}. {}", after(length), changes(stall))
            }
            StallLimit::IfIdle(length) => format!(
                "If no late rank is working, rankwarden {acts} {} ({stall}), and otherwise {when}. \
                 {hint}",
                after(length)
            ),
            StallLimit::None | StallLimit::Unset => format!("rankwarden {acts} {when}. {hint}"),
        }
    }
}
