//! Kubeflow's TrainJob. It runs as a JobSet of the same name, which answers for it.

use super::adapter::{OwnerAdapter, OwnerKind};
use super::job_set::JobSet;
use crate::api::Owner;

pub struct TrainJob;

impl OwnerAdapter for TrainJob {
    fn kind(&self) -> OwnerKind {
        OwnerKind {
            api_version: "trainer.kubeflow.org/v1alpha1",
            kind: "TrainJob",
            short_names: &[],
        }
    }

    fn is_read(&self) -> bool {
        false
    }

    fn represents(&self, controlled: &Owner) -> bool {
        JobSet.matches(controlled)
    }
}
