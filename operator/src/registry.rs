//! One term as leader: the jobs of both kinds, and the watches that feed them.

use std::sync::Arc;

use rankwarden_transport::Refusal;

use crate::context::Context;
use crate::job::attached::{Attached, create_missing_jobs};
use crate::job::owned::Owned;
use crate::job::{Job, JobIndex};
use crate::watch::WatchProgress;

/// Dropping it ends every job's task.
#[derive(Default)]
pub struct Registry {
    pub owned: JobIndex<Owned>,
    attached: JobIndex<Attached>,
}

/// A job of either kind.
pub enum AnyJob {
    Owned(Arc<Job<Owned>>),
    Attached(Arc<Job<Attached>>),
}

impl Registry {
    /// Follows the cluster for ever.
    pub async fn run(&self, context: &Arc<Context>) {
        let attached_pods_seen = WatchProgress::default();
        tokio::join!(
            self.owned.run(&context.pods_seen, context),
            self.attached.run(&attached_pods_seen, context),
            create_missing_jobs(&self.attached, &context.client),
            context.history.run(context),
            context.quarantines.run()
        );
    }

    /// The job of the pod with this UID.
    pub fn job_of(&self, pod: &str) -> Result<AnyJob, Refusal> {
        let is_listed = self.attached.jobs_seen.is_synced();
        if let Some(job) = self.owned.job_of(pod) {
            Ok(AnyJob::Owned(job))
        } else if let Some(job) = self.attached.job_of(pod) {
            Ok(AnyJob::Attached(job))
        } else if is_listed {
            Err(Refusal::Forbidden)
        } else {
            // The pod may belong to a WatchedJob, and must then keep its evidence.
            Err(Refusal::Unavailable("the watched jobs are not known yet".into()))
        }
    }
}
