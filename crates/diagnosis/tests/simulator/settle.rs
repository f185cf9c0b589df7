//! Whether the evidence can settle a job's only fault. This looks at the truth and at what was
//! reported, never at a verdict.

use rankwarden_protocol::{Op, Position, RankEvidence};

use crate::fault::{Fault, Field, Kind};
use crate::position::View;
use crate::program::Place;
use crate::report::comm_id;
use crate::scene::{Scene, Source};

pub fn can_settle(scene: &Scene, evidence: &[RankEvidence], fault: &Fault) -> bool {
    let (facts, rank) = (Facts { scene, evidence }, fault.rank());
    let (job, source) = (&scene.job, scene.source);
    let op = job.meeting(fault.place).op;
    match fault.kind {
        // An exit speaks for itself.
        Kind::Crashed { .. } => facts.is_current(rank),
        // Only a sidecar sees that a process is stopped.
        Kind::Frozen { .. } => {
            source != Source::Dumps && facts.is_current(rank) && facts.has_waiter(rank)
        }
        // A rank whose host is held up by an operation with an unseen end looks absent too. Only
        // its stack, or a dump, which records every end, tells the two apart.
        Kind::Absent => {
            let is_plain = source == Source::Dumps
                || source == Source::Full && !facts.has_open_exchange(rank)
                || scene.reporters[rank].readable_stack;
            is_plain && facts.has_waiter(rank) && facts.waits_for_nobody(rank)
        }
        // It takes starts, which only collectives have. Sends and receives have no order either, so
        // an open one may be what holds the GPU. A rooted collective may be held up by any of its ranks.
        Kind::GpuStuck => {
            (source == Source::Full || source == Source::Dumps && scene.timing)
                && !scene.shows_by_peer(op)
                && (!op.has_root()
                    || job.meeting(fault.place).parts.iter().all(|it| facts.is_clear(it.rank)))
                && !facts.has_open_exchange(rank)
                && facts.has_waiter(rank)
                && facts.waits_for_nobody(rank)
        }
        // It takes transfers, and every rank of the operation, to rule out a stuck or frozen one.
        Kind::Link { to, .. } => {
            let seen = |(place, _): &(Place, usize)| {
                job.meeting(*place).parts.iter().all(|part| facts.is_clear(part.rank))
            };
            source == Source::Full
                && job.node(rank) != job.node(to)
                && scene.run.jammed.iter().any(seen)
        }
        // It takes unfinished collectives, and every rank of both groups.
        Kind::Deadlock => {
            let both =
                [0, 1].map(|next| job.meeting(Place { rank, index: fault.place.index + next }));
            source != Source::Light
                && both.iter().all(|meeting| {
                    let is_placed = |part: &Place| {
                        facts.is_clear(part.rank)
                            && facts.position(part.rank, meeting.group).is_some()
                    };
                    !scene.shows_by_peer(meeting.op) && meeting.parts.iter().all(is_placed)
                })
        }
        Kind::Mismatch { field, hangs } => facts.is_outvoted(fault.place, field, hangs),
        // It takes the times of a collective that ranks with the same work leave together, from
        // all of them. Time in a receive is not measured, so a rank that has any may be late for its
        // sender's sake.
        Kind::Straggler { .. } => {
            let meeting = job.meeting(fault.place);
            source == Source::Full
                && !scene.shows_by_peer(op)
                && !op.has_root()
                && job.programs[rank]
                    .iter()
                    .all(|call| !scene.shows_by_peer(job.meetings[call.meeting].op))
                && meeting.parts.iter().all(|part| facts.is_current(part.rank))
        }
    }
}

struct Facts<'a> {
    scene: &'a Scene,
    evidence: &'a [RankEvidence],
}

impl Facts<'_> {
    /// It has reported, and not late.
    fn is_current(&self, rank: usize) -> bool {
        self.scene.reporters[rank].at == Some(self.scene.now)
    }

    /// And no lost completion makes it seem to be elsewhere.
    fn is_clear(&self, rank: usize) -> bool {
        self.is_current(rank) && self.scene.reporters[rank].lost_end.is_none()
    }

    fn position(&self, rank: usize, group: usize) -> Option<&Position> {
        let (id, evidence) =
            (comm_id(group), self.evidence.iter().find(|it| it.rank == rank as u32)?);
        evidence.comms.iter().find(|comm| comm.id == id)?.position.as_ref()
    }

    /// Some rank is seen to be held up in an operation with it.
    fn has_waiter(&self, culprit: usize) -> bool {
        let Scene { job, run, source, .. } = self.scene;
        let others = (0..job.world()).filter(|rank| *rank != culprit && self.is_clear(*rank));
        others.filter_map(|rank| run.blocked(rank)).any(|waiter| {
            let meeting = job.meeting(waiter);
            let Some(part) = meeting.part_of(culprit) else { return false };
            let (theirs, by_peer) =
                (run.times(meeting.parts[part]), self.scene.shows_by_peer(meeting.op));
            let is_recorded = |rank| {
                self.position(rank, meeting.group).is_some_and(|it| !by_peer || it.peers.is_some())
            };
            // Where ends go unseen, only a difference in what was issued shows a wait.
            let shows = !theirs.was_issued() || !by_peer && *source != Source::Light;
            let needs_it = !meeting.eager || part < job.call(waiter).part;
            shows
                && needs_it
                && theirs.finished > self.scene.now
                && is_recorded(waiter.rank)
                && is_recorded(culprit)
        })
    }

    /// A send or receive of the rank's, or a send to it, is issued and unfinished.
    fn has_open_exchange(&self, rank: usize) -> bool {
        let Scene { job, run, now, .. } = self.scene;
        let meetings = job.programs[rank].iter().map(|call| &job.meetings[call.meeting]);
        let parts = meetings.filter(|it| self.scene.shows_by_peer(it.op)).flat_map(|it| &it.parts);
        parts
            .filter(|part| part.rank == rank || job.call(**part).signature.op != Op::Recv)
            .any(|part| run.times(*part).was_issued() && run.times(*part).finished > *now)
    }

    /// The rank is seen not to be a victim itself. Where its own evidence cannot show the end of an
    /// operation (a receive, or anything on a light page), that takes the others' evidence.
    fn waits_for_nobody(&self, rank: usize) -> bool {
        let Scene { job, source, .. } = self.scene;
        let mut meetings = job.programs[rank].iter().map(|call| &job.meetings[call.meeting]);
        self.is_clear(rank)
            && meetings.all(|meeting| {
                let by_peer = self.scene.shows_by_peer(meeting.op);
                let vouches = |part: &Place| {
                    self.is_current(part.rank)
                        && self
                            .position(part.rank, meeting.group)
                            .is_some_and(|it| it.peers.is_some())
                };
                !by_peer && *source != Source::Light || meeting.parts.iter().all(vouches)
            })
    }

    /// More than half of the group are each seen to differ from the call.
    fn is_outvoted(&self, odd: Place, field: Field, hangs: bool) -> bool {
        let Scene { job, run, source, now, .. } = self.scene;
        let meeting = job.meeting(odd);
        let Some(seq) = View::new(self.scene, odd.rank, meeting.group, *now).seq(odd.index) else {
            return false;
        };
        let position = |rank| self.position(rank, meeting.group).filter(|_| self.is_current(rank));
        let remembers = |rank| {
            let history = position(rank).and_then(|position| position.history.as_ref());
            history.is_some_and(|history| history.iter().any(|past| past.seq == seq))
        };
        let is_seen_in_it =
            |place: Place| self.is_clear(place.rank) && run.blocked(place.rank) == Some(place);
        let marks = |rank, op: Op| -> Vec<u64> {
            let lanes = position(rank).into_iter().flat_map(|position| &position.lanes);
            let digests = lanes.filter(|lane| lane.op == Some(op)).flat_map(|lane| &lane.digests);
            digests.map(|digest| digest.upto).filter(|upto| *upto > seq).collect()
        };
        let own_marks = marks(odd.rank, meeting.op);
        let differs = |other: &&Place| match source {
            Source::Dumps => remembers(odd.rank) && remembers(other.rank),
            Source::Full if hangs && is_seen_in_it(odd) && is_seen_in_it(**other) => true,
            // Another operation goes into another lane, where no digest lines up with it.
            _ => {
                field != Field::Operation
                    && marks(other.rank, meeting.op).iter().any(|upto| own_marks.contains(upto))
            }
        };
        let witnesses = meeting.parts.iter().filter(|part| **part != odd).filter(differs).count();
        2 * witnesses > meeting.parts.len()
    }
}
