//! The Kueue Workload of an attached job's owner. Pure.

use rankwarden_coordinator::{Phase, Record};

use super::Attached;
use crate::api::WatchedJob;
use crate::kueue::{self, Edit, Workload};

impl Attached {
    /// The name on its newest pod, or else the one that is stored.
    pub(super) fn workload_name<'a>(&'a self, job: &'a WatchedJob) -> Option<&'a str> {
        let stored = || job.status.as_ref()?.workload.as_deref();
        self.newest_pod().map_or_else(stored, |pod| pod.kueue_workload.as_deref())
    }

    /// A pod can name any Workload, but only that of its own owner concerns it.
    pub(super) fn workload<'a>(&'a self, job: &'a WatchedJob) -> Option<&'a Workload> {
        self.workloads.get(self.workload_name(job)?).filter(|it| is_of_owner(it, job))
    }

    /// Whether anything could come of reading it.
    pub(super) fn follows_workload(&self, job: &WatchedJob, record: &Record) -> bool {
        self.workload_name(job).is_some()
            && matches!(record.phase, Phase::Starting | Phase::Suspended)
    }

    pub(super) fn edit_workload(
        &self,
        workload: &Workload,
        job: &WatchedJob,
        record: &Record,
        now: f64,
    ) -> Option<Edit> {
        let is_stuck = self.pods.iter().any(|pod| pod.is_live() && pod.is_unschedulable);
        let edit = kueue::avoidance(workload, &record.required_avoided(now).collect(), is_stuck);
        edit.filter(|_| is_of_owner(workload, job))
    }
}

fn is_of_owner(workload: &Workload, job: &WatchedJob) -> bool {
    job.metadata.owner_references.iter().flatten().any(|owner| workload.is_owned_by(&owner.uid))
}
