//! StatefulSet, ReplicaSet and DaemonSet, which recreate a pod whatever has become of it.

use super::adapter::{OwnerAdapter, OwnerKind, PodOwnership, RestartQuery, Termination};

pub const STATEFUL_SET: RecreatesPods = RecreatesPods("StatefulSet", &["sts"]);
pub const REPLICA_SET: RecreatesPods = RecreatesPods("ReplicaSet", &["rs"]);
pub const DAEMON_SET: RecreatesPods = RecreatesPods("DaemonSet", &["ds"]);

/// A kind and its short names.
pub struct RecreatesPods(&'static str, &'static [&'static str]);

impl OwnerAdapter for RecreatesPods {
    fn kind(&self) -> OwnerKind {
        OwnerKind { api_version: "apps/v1", kind: self.0, short_names: self.1 }
    }

    fn is_read(&self) -> bool {
        false
    }

    fn check_restart(&self, _: &RestartQuery) -> Option<Result<(), String>> {
        Some(Ok(()))
    }

    fn termination(&self, _: &PodOwnership) -> Option<Termination> {
        Some(Termination::Delete)
    }
}
