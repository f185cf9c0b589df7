//! Creates a `WatchedJob` for each group of pods that asks to be watched.

use std::collections::HashMap;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::PostParams;
use kube::{Api, ResourceExt};

use super::Attached;
use crate::api::{Owner, WatchedJob};
use crate::attach::PodGroup;
use crate::job::JobIndex;
use crate::{CallError, call, owners};

const CHECK_EVERY: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(5);

/// Never returns.
pub async fn create_missing_jobs(index: &JobIndex<Attached>, client: &kube::Client) {
    index.jobs_seen.synced().await;
    loop {
        let live = index.pods_without_job().into_iter().filter(|(_, pod)| pod.is_live());
        let mut pause = CHECK_EVERY;
        for (key, pod) in live.collect::<HashMap<_, _>>() {
            match create_job(client, &pod.group).await {
                Ok(true) => {}
                Ok(false) => pause = RETRY,
                Err(error) if error.code == Some(409) => {}
                Err(error) => {
                    tracing::warn!("cannot create the WatchedJob {key}: {error}");
                    pause = RETRY;
                }
            }
        }
        tokio::time::sleep(pause).await;
    }
}

/// It belongs to the pods' owner, and is deleted with that. Returns whether that owner exists.
async fn create_job(client: &kube::Client, group: &PodGroup) -> Result<bool, CallError> {
    let mut job = WatchedJob::new(&group.name, group.spec.clone());
    if let Some(named) = &group.spec.owner {
        let (owner, uid) = match &group.owner_uid {
            Some(uid) if !owners::may_be_represented(named) => (named.clone(), uid.clone()),
            _ => {
                let Some(object) = owners::read(client, &group.namespace, named).await? else {
                    return Ok(false);
                };
                owners::representative(named, &object)
                    .unwrap_or((named.clone(), object.uid().unwrap_or_default()))
            }
        };
        // An owner that names what it creates freely may create several, one after the other.
        if owner.name != named.name {
            job.spec.group.get_or_insert(named.name.clone());
        }
        let Owner { api_version, kind, name } = owner.clone();
        job.metadata.owner_references =
            Some(vec![OwnerReference { api_version, kind, name, uid, ..Default::default() }]);
        job.spec.owner = Some(owner);
    }
    let api = Api::namespaced(client.clone(), &group.namespace);
    call(api.create(&PostParams::default(), &job)).await.map(|_| true)
}
