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
        self.workloads.get(self.workload_name(job)?).filter(|it| self.is_of_owner(it, job))
    }

    fn is_of_owner(&self, workload: &Workload, job: &WatchedJob) -> bool {
        let of_job = job.metadata.owner_references.iter().flatten().map(|it| &it.uid);
        let of_pods = self.owners.known.values().flat_map(|it| &it.metadata.uid);
        of_job.chain(of_pods).any(|uid| workload.is_owned_by(uid))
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
        let edit = kueue::avoidance(workload, &kueue::bans(record, now), is_stuck, now);
        edit.filter(|_| self.is_of_owner(workload, job))
    }
}
