//! An `NcclJob` in Kueue: the group that its pods join, and what becomes of its Workload. Pure.
//!
//! The job keeps one Workload, which holds its place in the queue, its time limit and its deactivation.

use kube::{Resource, ResourceExt};
use rankwarden_coordinator::Phase;

use super::assignments::{JobSnapshot, PROBATION};
use crate::kueue::{self, Edit, KueueGroup, Workload};
use crate::pod::PodView;
use crate::quoting::quote;

impl<'a> JobSnapshot<'a> {
    /// The name that is stored.
    pub fn workload_name(&self) -> Option<&'a str> {
        self.job.status.as_ref()?.workload.as_deref()
    }

    fn workload(&self) -> Option<&'a Workload> {
        self.workloads.get(self.workload_name()?)
    }

    fn is_workload_gone(&self) -> bool {
        self.workload_name().is_some_and(|name| self.workloads.is_read(name))
            && self.workload().is_none()
    }

    fn members(&self) -> impl Iterator<Item = (&'a PodView, &'a KueueGroup)> {
        let groups = self.assignments.all().filter_map(|pod| Some((pod, pod.group.as_ref()?)));
        groups.filter(|(_, group)| Some(group.name.as_str()) == self.workload_name())
    }

    /// A group that has been admitted stays, even if the job no longer names a queue.
    pub fn is_queued(&self) -> bool {
        kueue::is_queued(self.job) || self.members().any(|(pod, _)| !pod.is_deleted())
    }

    /// One of its members, if none of them goes and they leave no room for another.
    fn blocker(&self) -> Option<&'a PodView> {
        let (pod, group) = self.members().next()?;
        (self.members().filter(|(pod, _)| self.is_stuck(pod)).count() >= group.size).then_some(pod)
    }

    /// The name to store. A pod that is stuck stays in its group, so a new Workload gets a new name.
    pub fn next_workload_name(&self) -> Option<String> {
        let is_wanted = self.record.phase != Phase::Suspended && self.is_queued();
        let new = |uid: &str| format!("{}-{uid:.5}-{}", self.job.name_any(), self.record.attempt);
        match self.workload_name() {
            Some(name) if !self.is_workload_gone() => Some(name.into()),
            _ if !is_wanted => None,
            Some(name) => Some(self.blocker().map_or(name.into(), |pod| new(&pod.uid))),
            None => {
                let standing = self.assignments.live().find_map(|pod| pod.group.as_ref());
                let first = || new(&self.job.uid().unwrap_or_default());
                Some(standing.map_or_else(first, |group| group.name.clone()))
            }
        }
    }

    /// The group for new pods, and how many it has room for: Kueue deletes any beyond its size.
    pub fn group(&self) -> Option<(KueueGroup, usize)> {
        let name = self.workload_name().filter(|name| self.workloads.is_read(name))?;
        let standing = self.members().find(|(pod, _)| !pod.is_deleted() && !pod.is_over);
        let group = standing.map(|(_, group)| group.clone()).unwrap_or_else(|| {
            let new = KueueGroup::new(name, self.job);
            KueueGroup { size: self.workload().and_then(Workload::size).unwrap_or(new.size), ..new }
        });
        let has_left = |pod: &PodView| pod.is_over || pod.is_deleted() && pod.node.is_none();
        let taken = self.members().filter(|(pod, _)| !has_left(pod)).count();
        let is_closed = self.workload().is_some_and(Workload::is_finished);
        let room = if is_closed { 0 } else { group.size.saturating_sub(taken) };
        Some((group, room))
    }

    /// Whether the job waits in the queue with pods that no longer have its queue, priority or time limit.
    pub fn has_outdated_request(&self) -> bool {
        let mut waiting = self.members().filter(|(pod, _)| !pod.is_deleted());
        self.assignments.live().all(PodView::is_gated)
            && waiting.any(|(_, group)| group.is_outdated(self.job))
    }

    /// The pods that do not go, and must give up their places in the group. Kueue deletes a Workload
    /// whose last member does that.
    pub fn stuck_members(&self) -> impl Iterator<Item = &'a PodView> {
        let has_others = self.members().any(|(pod, _)| !pod.is_deleted());
        self.members().map(|(pod, _)| pod).filter(move |pod| has_others && self.is_stuck(pod))
    }

    /// The pod of a job that is over which is to tell Kueue so, if none has.
    pub fn pod_to_finish_group(&self) -> Option<&'a PodView> {
        let kept = || self.members().filter(|(pod, _)| !pod.is_deleted());
        kept().next().filter(|_| kept().all(|(_, group)| !group.is_last)).map(|(pod, _)| pod)
    }

    /// Whether Kueue keeps the job from running. Until its Workload is read, a suspension stands.
    pub fn is_held_by_kueue(&self) -> bool {
        match self.workload_name() {
            Some(name) if !self.workloads.is_read(name) => self.record.phase == Phase::Suspended,
            _ => self.workload().is_some_and(Workload::is_deactivated_without_quota),
        }
    }

    /// Why, in Kueue's words.
    pub fn deactivation(&self) -> Option<String> {
        let workload = self.workload().filter(|it| it.is_deactivated())?;
        let why = workload.eviction().map(|why| format!(" ({why})")).unwrap_or_default();
        let name = self.workload_name()?;
        let remedy = match workload.is_out_of_time() {
            true => "To run the job again with a full time limit, delete the Workload",
            false => "To resume the job, set the Workload's spec.active to true",
        };
        Some(format!("The job's Workload {name} is deactivated{why}. {remedy}."))
    }

    /// Why Kueue has not admitted this pod.
    pub fn why_queued(&self, pod: &PodView) -> Option<String> {
        let is_overdue = self.is_workload_gone() && self.now - pod.created > PROBATION;
        let missing = "Kueue has not created a Workload; see the pod's Events";
        let why = self.workload().and_then(Workload::refusal).or(is_overdue.then_some(missing));
        why.filter(|_| pod.is_gated()).map(quote)
    }

    /// Whether anything could come of reading the Workload.
    pub fn follows_workload(&self) -> bool {
        let is_adopted = |it: &Workload| it.is_owned_by(&self.job.uid().unwrap_or_default());
        self.workload_name().is_some()
            && match self.record.phase {
                Phase::Running => !self.workload().is_some_and(is_adopted) || !self.is_queued(),
                Phase::Starting | Phase::Stopping | Phase::Checking | Phase::Suspended => true,
                Phase::Succeeded | Phase::Failed => {
                    !self.is_workload_gone() && !self.workload().is_some_and(Workload::is_finished)
                }
            }
    }

    pub fn edit_workload(&self, workload: &Workload) -> Option<Edit> {
        let (phase, has_pods) = (self.record.phase, self.assignments.live().next().is_some());
        let bans = kueue::bans(self.record, self.now);
        let is_unwanted = match phase {
            // Kueue deletes the pods of a deleted Workload, and with them their logs.
            Phase::Succeeded | Phase::Failed => !has_pods && !workload.is_finished(),
            _ if workload.is_deactivated() => false,
            Phase::Suspended => self.job.spec.suspend,
            Phase::Starting | Phase::Running if !self.is_queued() => true,
            Phase::Starting => workload.is_finished() || self.blocker().is_some(),
            Phase::Running | Phase::Stopping | Phase::Checking => false,
        };
        if is_unwanted {
            // Until then its pods use the quota.
            let is_in_use = self.members().any(|(pod, _)| !pod.is_over && !self.is_stuck(pod));
            return (!is_in_use || workload.is_finished()).then_some(Edit::Delete);
        }
        let needs_node = |pod: &PodView| {
            pod.is_unschedulable() && (pod.slot.is_some() || !self.vacancies().is_empty())
        };
        let is_stuck = phase == Phase::Starting && self.assignments.live().any(needs_node);
        kueue::adoption(workload, self.job.owner_ref(&())?, &bans)
            .or_else(|| kueue::avoidance(workload, &bans, is_stuck, self.now))
    }
}
