//! Which pod holds which ranks of an attached job, and what has become of them. Pure.
//!
//! A pod says which ranks it has, and the first to claim one in an attempt holds it.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use rankwarden_coordinator::{Census, Coordinator, Now, Phase, Placement};
use rankwarden_protocol::{Directive, MAX_RANKS_PER_SLOT, Order, Rank, Report};
use rankwarden_transport::Refusal;

use super::place::Place;
use crate::attach::Member;
use crate::job::{place, refusal};
use crate::nodes::Nodes;

/// A new leader has heard every agent by then.
const HEAR_ALL: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Roll {
    /// By UID.
    places: HashMap<String, Place>,
    /// The attempt that `holders`, `overlaps` and `is_open` are of.
    attempt: u32,
    holders: BTreeMap<Rank, String>,
    /// Whether its ranks may be those of two jobs of one size.
    overlaps: bool,
    /// Whether it is only a small job beside the one that matters.
    is_beside_larger: bool,
    /// Whether pending ranks may join it.
    is_open: bool,
    first_look: Option<Duration>,
}

impl Roll {
    pub fn set(&mut self, pod: Arc<Member>) {
        let place = self.places.entry(pod.uid.clone()).or_insert_with(|| Place::new(pod.clone()));
        (place.pod, place.is_gone) = (pod, false);
    }

    pub fn remove(&mut self, uid: &str) {
        self.places.get_mut(uid).into_iter().for_each(|place| place.is_gone = true);
    }

    pub fn note_ended(&mut self, uid: &str) {
        self.places.get_mut(uid).into_iter().for_each(|place| place.is_ended = true);
    }

    pub fn pods(&self) -> impl Iterator<Item = &Member> {
        self.places.values().filter(|place| !place.is_gone).map(|place| &*place.pod)
    }

    /// The live pods, or once there are none, those that were. In a lasting order, so that what is
    /// said of the first does not change.
    pub fn current(&self) -> impl Iterator<Item = &Member> {
        let has_live = self.pods().any(Member::is_live);
        let mut current: Vec<_> = self.pods().filter(|pod| pod.is_live() == has_live).collect();
        current.sort_unstable_by_key(|pod| &pod.name);
        current.into_iter()
    }

    /// Whether a pod that took part in the attempt has been deleted.
    pub fn has_deleted_members(&self) -> bool {
        self.places.values().any(|it| it.pod.is_deleted && self.has_joined(it))
    }

    /// Whether a pod that took part in the attempt has succeeded.
    pub fn has_finished_pods(&self) -> bool {
        self.places.values().any(|it| it.pod.success == Some(true) && self.has_joined(it))
    }

    pub fn overlaps(&self) -> bool {
        self.overlaps || self.is_beside_larger
    }

    pub fn ranks_of(&self, uid: &str) -> &[Rank] {
        self.places.get(uid).map_or(&[], |place| &place.ranks)
    }

    pub fn is_member(&self, uid: &str) -> bool {
        self.places.get(uid).is_some_and(|place| self.has_joined(place))
    }

    pub fn node_of(&self, rank: Rank) -> Option<&String> {
        self.places.get(self.holders.get(&rank)?)?.pod.node.as_ref()
    }

    /// The pods that a restart has yet to end. One without a node holds nothing up.
    pub fn to_end(&self, cutoff: f64) -> Vec<Arc<Member>> {
        let old =
            self.places.values().filter(|it| it.pod.created <= cutoff && it.pod.node.is_some());
        old.filter(|it| !it.is_over() && !it.is_leaving()).map(|it| it.pod.clone()).collect()
    }

    fn has_joined(&self, place: &Place) -> bool {
        place.word.as_ref().is_some_and(|(launcher, _)| launcher.attempt == self.attempt)
    }

    fn follow(&mut self, coordinator: &mut Coordinator) {
        let attempt = coordinator.record().world_size.map_or(0, |_| coordinator.record().attempt);
        if std::mem::replace(&mut self.attempt, attempt) != attempt {
            std::mem::take(&mut self.holders).into_keys().for_each(|rank| coordinator.forget(rank));
            (self.overlaps, self.is_open) = (false, false);
        }
    }

    /// Takes a report from the pod with this UID, as one from each of its ranks.
    pub fn hear(
        &mut self,
        uid: &str,
        mut report: Report,
        coordinator: &mut Coordinator,
        now: Now,
    ) -> Result<Directive, Refusal> {
        self.follow(coordinator);
        let pods = self.places.len() as u64;
        let own = self.places.get_mut(uid).ok_or(Refusal::Forbidden)?;
        place(&mut report, own.pod.node.as_ref())?;
        let (launcher, mut discovered) =
            report.launcher.zip(report.discovered.take()).ok_or(Refusal::Foreign)?;
        let mut ranks: Vec<_> =
            report.ranks.iter().map(|it| it.rank).chain(discovered.vanished.clone()).collect();
        ranks.sort_unstable();
        if ranks.len() > MAX_RANKS_PER_SLOT as usize
            || ranks.last().is_some_and(|it| *it >= discovered.world_size)
        {
            return Err(Refusal::Foreign);
        }
        if report.boot == own.boot && report.sequence <= own.sequence {
            return Err(Refusal::Repeated);
        }
        // No pod gets to claim a job of a million ranks.
        discovered
            .pending
            .take_if(|size| *size == 0 || u64::from(*size) > pods * u64::from(MAX_RANKS_PER_SLOT));
        if own.word.as_ref().is_none_or(|(old, _)| old.attempt != launcher.attempt) {
            own.ending = own.pod.ending.clone().filter(|_| !launcher.empty);
        }
        let has_exited = |rank: &Rank| {
            report.ranks.iter().any(|it| it.rank == *rank && it.process.exit().is_some())
        };
        own.unfinished = ranks.iter().copied().filter(|rank| !has_exited(rank)).collect();
        own.boot = report.boot;
        (own.ranks, own.sequence, own.word) =
            (ranks, report.sequence, Some((launcher, discovered.clone())));

        let size = coordinator.record().world_size;
        let mut directive = Directive::default();
        if launcher.attempt != self.attempt || self.attempt == 0 {
            // Ranks that the attempt has no room for are of another job, or of the next attempt.
            let fits = discovered.pending == size && size > Some(self.holders.len() as u32);
            if self.is_open && fits && !own.is_leaving() {
                directive.order = Order::Watch { attempt: self.attempt };
            }
            return Ok(directive);
        }
        let is_taken = |rank| self.holders.get(rank).is_some_and(|holder| holder != uid);
        if Some(discovered.world_size) != size || own.ranks.iter().any(is_taken) {
            self.overlaps = true;
            return Ok(directive);
        }
        for rank in &own.ranks {
            self.holders.insert(*rank, uid.into());
            let evidence = report.ranks.extract_if(.., |it| it.rank == *rank).next();
            let ranks = evidence.or_else(|| own.last_word(*rank)).into_iter().collect();
            let part = Report {
                ranks,
                launcher: Some(launcher),
                saved_bundle: report.saved_bundle,
                ..Report::default()
            };
            coordinator.hear(*rank, Ipv4Addr::UNSPECIFIED.into(), part, now).map_err(refusal)?;
            directive = merge(directive, coordinator.directive(*rank));
        }
        Ok(directive)
    }

    /// Tells the coordinator how the pods stand. `cutoff` is that of a restart under way, and
    /// `of_owner` has what the owner says.
    pub fn brief(
        &mut self,
        coordinator: &mut Coordinator,
        nodes: &Nodes,
        cutoff: Option<f64>,
        of_owner: Census,
        now: Now,
    ) {
        self.follow(coordinator);
        let (attempt, phase) = (self.attempt, coordinator.record().phase);
        let runs = matches!(phase, Phase::Running | Phase::Stopping);
        self.places.retain(|_, it| {
            !it.is_gone || runs && it.word.as_ref().is_some_and(|it| it.0.attempt == attempt)
        });
        let is_early = now.monotonic < *self.first_look.get_or_insert(now.monotonic) + HEAR_ALL;
        let is_down =
            |place: &Place| nodes.get(place.pod.node.as_ref()).is_some_and(|node| node.is_down);
        let (mut losses, mut has_twins, mut may_join) = (BTreeMap::new(), false, false);
        self.is_beside_larger = false;
        let mut census = Census { is_empty: true, ..of_owner };
        for place in self.places.values() {
            let is_old =
                cutoff.is_some_and(|at| place.pod.created <= at) && place.pod.node.is_some();
            census.has_old_pods |=
                is_old && !place.is_over() && !(is_down(place) && place.is_leaving());
            let Some((launcher, discovered)) = &place.word else {
                let may_hold_ranks = place.pod.is_running && place.pod.has_agent;
                census.is_partial |= may_hold_ranks && is_early;
                census.is_empty &= !may_hold_ranks || is_down(place) && place.pod.is_deleted;
                continue;
            };
            let is_there = !place.is_over() && !place.is_leaving();
            census.has_successors |= is_there && discovered.pending_run;
            // Such ranks have outlived their restart, or a WatchedJob that was deleted.
            let kept = (launcher.attempt >= attempt && !launcher.empty)
                .then_some((launcher.attempt, discovered.world_size));
            let new = discovered
                .pending
                .map(|size| (attempt.max(launcher.attempt).saturating_add(1), size));
            census.offer = census.offer.max(kept.or(new).filter(|_| is_there));
            if !self.has_joined(place) {
                let size = coordinator.record().world_size;
                let has_room = discovered.pending == size && size > Some(self.holders.len() as u32);
                let strangers =
                    discovered.pending.filter(|_| is_there && discovered.pending_run && !has_room);
                has_twins |= strangers == size;
                self.is_beside_larger |= strangers > size;
                may_join |= is_there && has_room;
                continue;
            }
            census.is_empty &=
                launcher.empty || place.is_over() || is_down(place) && place.pod.is_deleted;
            let is_held = |rank: &&Rank| self.holders.get(rank) == Some(&place.pod.uid);
            if let Some((ranks, loss)) = place.loss(nodes) {
                losses.extend(ranks.iter().filter(is_held).map(|rank| (*rank, loss.clone())));
            }
            // Its agent will not tell us of them.
            for rank in place
                .vanished()
                .iter()
                .filter(is_held)
                .filter(|_| place.is_over() && phase == Phase::Running)
            {
                let ranks: Vec<_> = place.last_word(*rank).into_iter().collect();
                let part = Report { ranks, launcher: Some(*launcher), ..Report::default() };
                let _ = coordinator.hear(*rank, Ipv4Addr::UNSPECIFIED.into(), part, now);
            }
        }
        // Once ranks have ended, any new ones may be their successors.
        let mut words =
            self.places.values().filter(|it| self.has_joined(it)).flat_map(|it| &it.word);
        let is_intact =
            words.all(|(launcher, discovered)| !launcher.empty && discovered.pending.is_none());
        let is_well = losses.is_empty()
            && coordinator.record().standing().is_none()
            && coordinator.is_stalled();
        self.is_open = phase == Phase::Running && is_intact && is_well && !census.is_partial;
        self.overlaps |= self.is_open && has_twins && !self.holders.is_empty();
        census.is_empty &= !(self.is_open && may_join);
        census.is_unjudged |= self.overlaps || self.is_beside_larger;
        coordinator.set_census(census);
        coordinator.set_scene(losses, Placement::Placed);
    }
}

/// One pod's directive, from those of its ranks.
fn merge(so_far: Directive, mut next: Directive) -> Directive {
    next.wants.stacks.extend(so_far.wants.stacks);
    for (next, so_far) in [(&mut next.save, so_far.save), (&mut next.dump, so_far.dump)] {
        *next = so_far.filter(|save| save.upload).or(next.take());
    }
    next
}
