//! Tells an attached server that waits for requests from a job that hangs.

use rankwarden_diagnosis::{Finding, Urgency};
use rankwarden_protocol::{Cause, Op, RankEvidence, Wait};

use crate::hints;

/// What a job does, as far as its pods show that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Workload {
    /// It trains, so no rank has anything to wait for but the others.
    #[default]
    Training,
    /// It never ends, and so may be a server.
    Endless,
    /// It waits for requests.
    Serving,
}

impl Workload {
    /// Whether a finding may be no more than the job's way of doing nothing.
    pub(crate) fn is_idling(self, finding: &Finding, ranks: &[&RankEvidence]) -> bool {
        let cause = finding.verdict.cause;
        let Urgency::Stalled(stall) = &finding.urgency else {
            return self == Self::Serving && cause == Cause::Straggler;
        };
        // A server's ranks wait for the one that takes requests to hand some out.
        let awaits_work = |wait: &Wait| matches!(wait.op, Op::Recv | Op::Broadcast | Op::Scatter);
        let is_a_wait = matches!(cause, Cause::Absent | Cause::Unknown);
        match self {
            // Output is not seen here, so a job in which nobody waits may well be printing.
            _ if !stall.waiting => true,
            Self::Training => false,
            Self::Endless => {
                let names_none = finding.waits.is_empty();
                is_a_wait
                    && hints::step(ranks).is_none()
                    && (names_none || finding.waits.iter().any(awaits_work))
            }
            Self::Serving => is_a_wait,
        }
    }
}
