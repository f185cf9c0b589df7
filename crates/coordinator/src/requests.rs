//! What a user asks of a job once: a restart, or its evidence. Each request has an id, and the record
//! keeps the last that was served, so none is served twice. Evidence is also saved unasked, just before
//! the job's own timeout ends a wait.

use std::time::Duration;

use rankwarden_protocol::{Cause, Incident, Verdict};

use crate::machine::Coordinator;
use crate::record::{CheckTrigger, Dump, Phase, Reason, Record};
use crate::timing::Now;

/// Ranks that stand still get this long to show their stacks, before a dump is taken.
const GATHER: Duration = Duration::from_secs(3);
/// An agent that learns of a dump any later would save the evidence of another moment.
pub const DUMP_WITHIN: Duration = Duration::from_secs(10);

impl Coordinator {
    /// The record that serves a request to restart. Ranks that do not run need none.
    pub(crate) fn restart_on_request(&self, may_stop: bool) -> Option<Record> {
        let id = self.config.requests.restart.as_ref();
        let id = id.filter(|id| self.record.restarted_for.as_ref() != Some(id))?;
        let served = Record { restarted_for: Some(id.clone()), ..self.record.clone() };
        Some(match self.record.phase {
            Phase::Running if may_stop => {
                let mut next = served.enter(Phase::Stopping, Reason::RestartRequested);
                if self.config.requests.check_nodes && !self.config.recovery.is_by_owner() {
                    next.schedule_check(CheckTrigger::Request);
                }
                next
            }
            _ => served,
        })
    }

    pub(crate) fn dump(&mut self, now: Now) -> Option<Record> {
        self.dump_on_request(now).or_else(|| self.dump_before_timeout(now))
    }

    fn dump_before_timeout(&mut self, now: Now) -> Option<Record> {
        if !self.attempt.is_about_to_time_out || !self.is_stalled() {
            return None;
        }
        let last = self.record.dump.clone().unwrap_or_default();
        let number =
            *self.attempt.dump_before_timeout.get_or_insert(last.incident.number.saturating_add(1));
        (number > last.incident.number).then(|| self.with_dump(last.id, now))
    }

    fn dump_on_request(&mut self, now: Now) -> Option<Record> {
        let last = self.record.dump.as_ref();
        let id =
            self.config.requests.dump.as_ref().filter(|id| last.is_none_or(|it| it.id != **id));
        let since = &mut self.attempt.gathering_since;
        *since = id.map(|_| since.unwrap_or(now.monotonic));
        since.filter(|since| now.monotonic.saturating_sub(*since) >= GATHER)?;
        Some(self.with_dump(id?.clone(), now))
    }

    fn with_dump(&self, id: String, now: Now) -> Record {
        let last = self.record.dump.as_ref();
        let standing = self.record.open_incident().map(|incident| &incident.verdict);
        let verdict = standing.or(self.suspicion()).or(self.straggler()).cloned();
        let incident = Incident {
            verdict: verdict.unwrap_or_else(|| Verdict::new(Cause::None, "No fault was found.")),
            number: last.map_or(1, |last| last.incident.number.saturating_add(1)),
            ..Dump::incident(self.record.attempt, now.unix)
        };
        Record { dump: Some(Dump { id, incident }), ..self.record.clone() }
    }
}
