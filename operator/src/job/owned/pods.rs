//! Carries out a plan's changes to pods.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Api, Patch, PatchParams, PostParams};
use serde_json::Value;

use super::plan::Changes;
use crate::api::NcclJob;
use crate::job::PARALLEL_CALLS;
use crate::pod::{self, GangScheduler, Sidecars};
use crate::{CallError, call, only, watch};

pub struct ApplyOutcome {
    /// The version of the latest write.
    pub version: u64,
    /// Why a pod could not be changed.
    pub failure: Option<CallError>,
    /// Why a pod could not be created.
    pub creation_error: Option<CallError>,
}

pub async fn apply(
    changes: Changes,
    attempt: u32,
    job: &NcclJob,
    api: &Api<Pod>,
    sidecars: &Sidecars<'_>,
) -> ApplyOutcome {
    let Changes { create, pod_options, promote, end, annotate, delete } = changes;
    let (version, pod_options) = (&AtomicU64::new(0), &pod_options);
    let note = |pod: &Pod| _ = version.fetch_max(watch::version(pod), Relaxed);
    let promotions = promote.into_iter().map(|(pod, slot, generation)| {
        (pod.name.clone(), Some(pod::promotion(&pod, slot, generation, attempt)), pod.uid)
    });
    let ends = end.into_iter().map(|pod| (pod.name, Some(pod::past_deadline(&pod.uid)), pod.uid));
    let annotations = annotate.into_iter().map(|(pod, patch)| (pod.name, Some(patch), pod.uid));
    let deletions = delete.into_iter().map(|pod| (pod.name, None, pod.uid));
    let edits: Vec<(String, Option<Value>, String)> =
        promotions.chain(ends).chain(annotations).chain(deletions).collect();
    let edits = stream::iter(edits).map(|(name, patch, uid)| async move {
        let written = match patch {
            Some(patch) => call(api.patch(&name, &PatchParams::default(), &Patch::Merge(patch)))
                .await
                .map(Some),
            None => call(api.delete(&name, &only(Some(uid)))).await.map(|answer| answer.left()),
        };
        if let Ok(Some(pod)) = &written {
            note(pod);
        }
        // A pod that has changed or gone since it was seen is planned for again.
        written.err().filter(|it| !matches!(it.code, Some(404 | 409)))
    });
    let failure =
        edits.buffer_unordered(PARALLEL_CALLS).fold(None, async |first, this| first.or(this)).await;
    let scheduler = GangScheduler::of(job, &sidecars.config.settings.gang_schedulers);
    if let Some(scheduler) = scheduler.filter(|_| !create.is_empty())
        && let Err(error) = create_pod_group(scheduler, job, api.clone().into_client()).await
    {
        return ApplyOutcome {
            version: version.load(Relaxed),
            failure,
            creation_error: Some(error),
        };
    }
    // What stops one pod usually stops all, so the first failure ends the round.
    let creations =
        stream::iter(create).map(Ok).try_for_each_concurrent(PARALLEL_CALLS, |role| async move {
            let pod = pod::build(job, sidecars, role, pod_options);
            call(api.create(&PostParams::default(), &pod)).await.map(|pod| note(&pod))
        });
    let creation_error = creations.await.err();
    ApplyOutcome { version: version.load(Relaxed), failure, creation_error }
}

async fn create_pod_group(
    scheduler: GangScheduler,
    job: &NcclJob,
    client: kube::Client,
) -> Result<(), CallError> {
    let resource = scheduler.resource();
    let api = Api::namespaced_with(client, &job.namespace().unwrap_or_default(), &resource);
    match call(api.create(&PostParams::default(), &scheduler.pod_group(job))).await {
        Err(error) if error.code != Some(409) => {
            let why = if error.is_missing() { "its CRD is not installed" } else { &error.message };
            let message =
                format!("their PodGroup ({}) cannot be created: {why}", resource.api_version);
            Err(CallError { message, ..error })
        }
        _ => Ok(()),
    }
}
