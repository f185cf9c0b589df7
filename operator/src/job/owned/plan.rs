//! Which pods to create, promote, terminate and delete. Pure.
//!
//! A slot changes hands only at the barrier or while it is left out, so an attempt keeps its members. With a
//! topology key every pod begins as a spare, and gets its slot once the nodes of all are known.

#[cfg(test)]
mod tests;

use rankwarden_coordinator::{Phase, Placement};
use rankwarden_protocol::{Cause, Slot};

use serde_json::Value;

use super::assignments::{JobSnapshot, PROBATION};
use crate::api::seconds;
use crate::kueue;
use crate::pod::{PodOptions, PodRole, PodView};

/// How many seconds a finished job waits for its agents' last uploads, whatever its TTL.
const LAST_UPLOADS: f64 = 30.0;

/// What to do to a job's pods.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    pub create: Vec<PodRole>,
    pub pod_options: PodOptions,
    /// Spares, each with its slot and generation.
    pub promote: Vec<(PodView, Slot, u32)>,
    /// Pods whose containers are to be stopped. They stay, for their logs.
    pub end: Vec<PodView>,
    /// Merge patches for Kueue's sake.
    pub annotate: Vec<(PodView, Value)>,
    pub delete: Vec<PodView>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.create.is_empty()
            && self.promote.is_empty()
            && self.end.is_empty()
            && self.annotate.is_empty()
            && self.delete.is_empty()
    }
}

impl<'a> JobSnapshot<'a> {
    pub fn changes(&self) -> Changes {
        match self.record.phase {
            Phase::Succeeded | Phase::Failed => self.clean_up(),
            Phase::Suspended => self.delete_all(),
            Phase::Starting if self.has_outdated_request() => self.delete_all(),
            Phase::Starting | Phase::Running | Phase::Stopping | Phase::Checking => {
                self.fill_slots()
            }
        }
    }

    /// The slots that need another pod now.
    pub fn vacancies(&self) -> Vec<Slot> {
        if self.record.phase != Phase::Starting && self.record.members.is_none() {
            return Vec::new();
        }
        let losses = self.losses().into_iter().filter(|(slot, _)| self.is_open(*slot));
        losses.filter(|(_, loss)| loss.cause == Cause::Preempted).map(|(slot, _)| slot).collect()
    }

    /// The spares that could take a slot now.
    pub fn usable_spares(&self) -> impl Iterator<Item = &'a PodView> {
        let spares = self.assignments.spares();
        spares.filter(|pod| pod.node.is_some() && !pod.is_deleted() && !self.is_unusable(pod))
    }

    /// Whether the job is to be deleted. After that its agents' uploads are refused, so a job with
    /// evidence first waits for its pods to end.
    pub fn has_expired(&self) -> bool {
        let finished = self.job.status.as_ref().and_then(|status| status.completion_time.as_ref());
        let Some((finished, ttl)) = finished.zip(self.job.spec.ttl_seconds_after_finished) else {
            return false;
        };
        let age = self.now - seconds(finished);
        let has_evidence = self.record.incident.is_some() || self.record.dump.is_some();
        let may_upload = |pod: &PodView| pod.slot.is_some() && pod.node.is_some() && !pod.is_over;
        let awaits_uploads =
            has_evidence && age < LAST_UPLOADS && self.assignments.all().any(may_upload);
        age >= ttl as f64 && !awaits_uploads
    }

    fn delete_all(&self) -> Changes {
        Changes { delete: self.assignments.live().cloned().collect(), ..Changes::default() }
    }

    /// The pods of a finished job stay for their logs, but must let go of their GPUs. Their other
    /// containers get the pod's grace period to finish. If the job has succeeded and sets none, they may be
    /// uploading its result, and run to their end as in a Job.
    fn clean_up(&self) -> Changes {
        let finished = self.job.status.as_ref().and_then(|status| status.completion_time.as_ref());
        let grace = self.job.spec.termination_grace().as_secs_f64();
        let is_due = finished.is_some_and(|at| self.now - seconds(at) > grace);
        // A short attempt can be over before the kubelet has said that its pods run.
        let has_logs = |pod: &PodView| {
            pod.slot.is_some() && (pod.pending.is_none() || self.record.master.is_some())
        };
        let (kept, delete): (Vec<_>, Vec<_>) = self.assignments.live().cloned().partition(has_logs);
        let template = self.job.spec.template.spec.as_ref();
        let has_no_limit = self.record.phase == Phase::Succeeded
            && template.is_none_or(|it| it.termination_grace_period_seconds.is_none());
        let may_run_on = |pod: &PodView| has_no_limit && pod.ended.is_some();
        let is_to_end = |pod: &PodView| !pod.is_over && !pod.has_deadline && !may_run_on(pod);
        let end = kept.into_iter().filter(|pod| is_due && is_to_end(pod)).collect();
        let last = self.pod_to_finish_group().filter(|pod| !delete.contains(pod));
        let last = last.map(|pod| (pod.clone(), kueue::last_pod_patch()));
        let stuck = self.stuck_members().map(|pod| (pod.clone(), kueue::without_role()));
        let annotate = last.into_iter().chain(stuck).collect();
        Changes { delete, end, annotate, ..Changes::default() }
    }

    fn is_unwanted(&self, pod: &PodView, vacancies: &[Slot]) -> bool {
        // It waits for a node that it no longer needs to avoid.
        if pod.node.is_none() && pod.avoids_until.is_some_and(|until| until < self.now) {
            return true;
        }
        let Some(slot) = pod.slot else {
            // A spare that has run holds GPUs which the node's probe needs, and is no sign of a loop.
            let has_run = pod.attempt < self.record.attempt && pod.ended.is_none();
            return self.is_unusable(pod) && (has_run || self.now - pod.created >= PROBATION);
        };
        let is_superseded =
            self.assignments.holder(slot).is_some_and(|holder| holder.uid != pod.uid);
        is_superseded || vacancies.binary_search(&slot).is_ok()
    }

    fn fill_slots(&self) -> Changes {
        let (pods, vacancies) = (self.assignments, self.vacancies());
        let promote = self.promotions(&vacancies);
        let unwanted = pods.live().filter(|pod| self.is_unwanted(pod, &vacancies));
        let mut delete: Vec<_> = unwanted.cloned().collect();
        if !promote.is_empty() {
            return Changes { promote, delete, ..Changes::default() };
        }
        let mut pool: Vec<_> =
            pods.spares().filter(|pod| !pod.is_deleted() && !delete.contains(pod)).collect();
        let is_queued = self.is_queued();
        let (group, room) = self.group().filter(|_| is_queued).unzip();
        // Kueue admits only a full group, whose size cannot change.
        let size = group.as_ref().map_or(self.job.spec.size(), |group| group.size);
        let spares = size.saturating_sub(self.job.spec.slots() as usize);
        pool.sort_by_key(|pod| (pod.node.is_none(), pod.pending.is_some(), pod.spare_number()));
        delete.extend(pool.iter().skip(spares + vacancies.len()).map(|pod| (*pod).clone()));

        let is_pooled = self.job.spec.topology_key.is_some();
        // A spare must not take the place that a slot needs. A queue admits all at once.
        let are_placed = vacancies.is_empty() && self.placement() == Placement::Placed;
        let wanted = if are_placed || is_queued { spares } else { 0 }
            + if is_pooled { vacancies.len() } else { 0 };
        let first = pods.all().filter_map(PodView::spare_number).max().map_or(0, |last| last + 1);
        let slots = if is_pooled { &[][..] } else { &vacancies };
        let slots = slots.iter().map(|slot| PodRole::Slot(*slot, self.generation(*slot)));
        let new_spares = (first..).take(wanted.saturating_sub(pool.len())).map(PodRole::Spare);
        let room = if is_queued { room.unwrap_or(0) } else { usize::MAX };
        let stuck = self.stuck_members().filter(|_| !vacancies.is_empty());
        let annotate = stuck.map(|pod| (pod.clone(), kueue::without_role())).collect();
        // While ranks are stopped the cluster may be taking the whole job away.
        let room =
            if matches!(self.record.phase, Phase::Stopping | Phase::Checking) { 0 } else { room };
        let pod_options = PodOptions {
            attempt: self.record.attempt,
            avoided: self.record.avoided.iter().filter(|it| it.until > self.now).cloned().collect(),
            domain: vacancies.first().and_then(|slot| self.wanted_domain(*slot)).map(Into::into),
            group,
            stays_out_of_gang: pods.live().any(|pod| !pod.is_in_gang && !delete.contains(pod)),
        };
        let create = slots.chain(new_spares).take(room).collect();
        Changes { create, pod_options, annotate, delete, ..Changes::default() }
    }

    fn is_unusable(&self, spare: &PodView) -> bool {
        spare.ended.is_some() || self.is_on_bad_node(spare) || self.is_on_avoided_node(spare)
    }

    fn promotions(&self, vacancies: &[Slot]) -> Vec<(PodView, Slot, u32)> {
        let mut spares: Vec<_> = self.usable_spares().collect();
        // The order needs the nodes of all, unless the job may start without some and has waited enough.
        let has_waited = self.job.spec.size_range().is_some_and(|range| {
            vacancies.len() < range.max as usize
                || spares
                    .iter()
                    .any(|pod| self.now - pod.created >= range.shrink_after.as_secs_f64())
        });
        let awaits_all = self.job.spec.topology_key.is_some() && !has_waited;
        if spares.is_empty() || awaits_all && spares.len() < vacancies.len() {
            return Vec::new();
        }
        let waits = |slot: &Slot| {
            self.assignments.holder(*slot).is_some_and(|pod| pod.node.is_none() && !pod.is_gated())
        };
        let mut open: Vec<_> = (0..self.job.spec.slots())
            .filter(|slot| {
                vacancies.binary_search(slot).is_ok() || waits(slot) && self.is_open(*slot)
            })
            .collect();
        let is_disliked = |pod: &PodView| {
            self.record.avoided.iter().any(|it| pod.node.as_ref() == Some(&it.node))
        };
        spares.sort_by_key(|pod| (is_disliked(pod), pod.pending.is_some(), pod.spare_number()));
        let mut pairs = Vec::new();
        open.retain(|slot| {
            let near = |domain| {
                spares.iter().position(|pod| self.domain(pod.node.as_ref()) == Some(domain))
            };
            let at = self.wanted_domain(*slot).and_then(near);
            pairs.extend(at.map(|at| (spares.remove(at), *slot)));
            at.is_none()
        });
        spares.truncate(open.len());
        spares.sort_by_key(|pod| (self.domain(pod.node.as_ref()), &pod.node));
        pairs.extend(spares.into_iter().zip(open));
        pairs.into_iter().map(|(pod, slot)| (pod.clone(), slot, self.generation(slot))).collect()
    }

    fn generation(&self, slot: Slot) -> u32 {
        let next = self.assignments.holder(slot).map_or(0, |pod| pod.generation + 1);
        next.max(self.record.attempt - 1)
    }

    fn domain(&self, node: Option<&String>) -> Option<&'a str> {
        Some(self.nodes.get(node)?.labels.get(self.job.spec.topology_key.as_ref()?)?)
    }

    fn wanted_domain(&self, slot: Slot) -> Option<&'a str> {
        self.domain(self.assignments.last_nodes.get(&slot))
    }
}
