//! What a running attempt looks like from outside, for metrics. No decision follows from it.

use rankwarden_diagnosis::Finding;
use rankwarden_protocol::RankEvidence;

use crate::attempt::View;

#[derive(Debug, Default)]
pub(crate) struct Tally;

impl Tally {
    pub fn follow(&mut self, _finding: &Finding, _ranks: &[&RankEvidence], _view: &View) {}
}
