//! When the program's own timeout would end a stall.

use std::time::Duration;

use rankwarden_protocol::GroupTimeout;

use super::RankState;
use crate::OwnTimeout;
use crate::job::Job;

/// The timeout that expires first, in a stall that has lasted for `waited`.
pub(super) fn of_waiters(states: &[RankState], waited: Duration) -> Option<OwnTimeout> {
    let of = |state: &RankState| {
        let setting = state.role.timeout?;
        let expires_at = waited.saturating_add(setting.length).saturating_sub(state.evidence.quiet);
        Some(OwnTimeout { setting, expires_at })
    };
    states.iter().filter_map(of).min_by_key(|timeout| timeout.expires_at)
}

/// The longest timeout of the job, for a wait whose group is not known.
pub fn longest(job: &Job) -> Option<OwnTimeout> {
    let millis = job.ranks.iter().filter_map(|rank| rank.longest_timeout).max()?;
    let length = Duration::from_millis(millis);
    Some(OwnTimeout { setting: GroupTimeout { length, is_catchable: false }, expires_at: length })
}
