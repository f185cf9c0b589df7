//! What the chart's hooks do, because Helm cannot: upgrade the CRDs, and release the nodes after an
//! uninstall. Either can be run again after a failure, also by hand.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Api, DeleteParams, ListParams, Patch, PatchParams};
use kube::runtime::wait::{Condition, conditions};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use crate::api::NodeQuarantine;
use crate::nodes::{QUARANTINE_ANNOTATION, QUARANTINED};
use crate::{CallError, call};

type UpkeepError = Box<dyn std::error::Error + Send + Sync>;

/// The label of the operator's Deployment or StatefulSet and its pods, in every release.
const OPERATOR: &str = "app.kubernetes.io/name=rankwarden";
const PATIENCE: Duration = Duration::from_secs(60);
const LOOK_EVERY: Duration = Duration::from_millis(250);
const NODES_A_PAGE: u32 = 250;
/// How often a node is read again because someone else wrote to it first.
const MAX_CONFLICTS: usize = 10;

/// The arguments of the hidden subcommand `upkeep`.
pub async fn run(arguments: &[String]) -> Result<(), UpkeepError> {
    rankwarden_transport::use_ring();
    let client = async || {
        let client = Client::try_default().await;
        client.map_err(|error| format!("cannot reach the Kubernetes API: {error}"))
    };
    match arguments {
        [task] if task == "upgrade-crds" => upgrade_crds(client().await?).await,
        [task] if task == "release-nodes" => release_nodes(client().await?).await,
        _ => Err("usage: rankwarden upkeep (upgrade-crds | release-nodes)".into()),
    }
}

async fn upgrade_crds(client: Client) -> Result<(), UpkeepError> {
    let api = Api::<CustomResourceDefinition>::all(client);
    // Helm 4 applies the chart's CRDs at every install, and would conflict with any other manager.
    let params = PatchParams::apply("helm").force();
    for (_, yaml) in crate::crds() {
        let crd: Value = serde_yaml::from_str(&yaml)?;
        let name = crd["metadata"]["name"].as_str().unwrap_or_default();
        let applied = call(api.patch(name, &params, &Patch::Apply(&crd))).await;
        applied.map_err(|error| format!("cannot apply the CRD {name}: {error}"))?;
        until(&format!("the CRD {name} to be served"), async || {
            Ok(conditions::is_crd_established().matches_object(Some(&call(api.get(name)).await?)))
        })
        .await?;
        tracing::info!("the CRD {name} is up to date");
    }
    Ok(())
}

async fn release_nodes(client: Client) -> Result<(), UpkeepError> {
    let ours = ListParams::default().labels(OPERATOR);
    // It may be another release's. And `helm template | kubectl apply` runs every hook at once.
    let deployments = call(Api::<Deployment>::all(client.clone()).list(&ours)).await?;
    let sets = call(Api::<StatefulSet>::all(client.clone()).list(&ours)).await?;
    let mut all =
        deployments.into_iter().map(|it| it.metadata).chain(sets.into_iter().map(|it| it.metadata));
    if let Some(it) = all.find(|it| it.deletion_timestamp.is_none()) {
        let (namespace, name) = (it.namespace.unwrap_or_default(), it.name.unwrap_or_default());
        tracing::warn!(
            "no node is released, because the operator {namespace}/{name} is still installed"
        );
        return Ok(());
    }
    let pods = Api::<Pod>::all(client.clone());
    until("the operator's pods to end", async || {
        Ok(!call(pods.list(&ours)).await?.iter().any(may_run))
    })
    .await?;
    // Whichever fails, the other is done: a taint that stays costs more than an object.
    let deleted = delete_quarantines(Api::all(client.clone())).await;
    clean_nodes(Api::all(client)).await.and(deleted)
}

/// A pod on a dead node is never removed, so one that has outlasted its grace does not count.
fn may_run(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let grace_ends = pod.metadata.deletion_timestamp.as_ref();
    !matches!(phase, Some("Succeeded" | "Failed"))
        && grace_ends.is_none_or(|at| at.0 > Timestamp::now())
}

/// Each takes its probe with it, which it owns.
async fn delete_quarantines(api: Api<NodeQuarantine>) -> Result<(), UpkeepError> {
    let delete = async {
        for it in call(api.list(&ListParams::default())).await? {
            let node = it.name_any();
            unless_gone(call(api.delete(&node, &DeleteParams::background())).await)?;
            tracing::info!(node, "deleted its quarantine: {}", it.spec.reason);
        }
        Ok(())
    };
    Ok(unless_gone(delete.await).map_err(|error| format!("cannot delete quarantines: {error}"))?)
}

async fn clean_nodes(api: Api<Node>) -> Result<(), UpkeepError> {
    let (mut params, mut left) = (ListParams::default().limit(NODES_A_PAGE), Vec::new());
    loop {
        let page = call(api.list(&params)).await?;
        for node in page.items {
            let name = node.name_any();
            if let Err(error) = unless_gone(clean(&api, node).await) {
                tracing::warn!(node = name, "cannot release it: {error}");
                left.push(name);
            }
        }
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => params = params.continue_token(&token),
            None if left.is_empty() => return Ok(()),
            None => return Err(format!("cannot release {}", left.join(", ")).into()),
        }
    }
}

async fn clean(api: &Api<Node>, mut node: Node) -> Result<(), CallError> {
    let (name, mut conflicts) = (node.name_any(), 0);
    while let Some(patch) = without_ours(&node) {
        match call(api.patch(&name, &PatchParams::default(), &Patch::Merge(patch))).await {
            Ok(_) => {
                tracing::info!(node = name, "removed our taint, label and annotation");
                break;
            }
            Err(error) if error.code == Some(409) && conflicts < MAX_CONFLICTS => conflicts += 1,
            Err(error) => return Err(error),
        }
        node = call(api.get(&name)).await?;
    }
    Ok(())
}

/// The list of taints can only be written whole. The version keeps anyone else's from being lost.
fn without_ours(node: &Node) -> Option<Value> {
    let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    let (ours, theirs): (Vec<_>, Vec<_>) = taints.partition(|taint| taint.key == QUARANTINED);
    let is_marked = node.labels().contains_key(QUARANTINED)
        || node.annotations().contains_key(QUARANTINE_ANNOTATION);
    (is_marked || !ours.is_empty()).then(|| {
        json!({
            "metadata": {
                "resourceVersion": node.resource_version(),
                "labels": {QUARANTINED: null},
                "annotations": {QUARANTINE_ANNOTATION: null},
            },
            "spec": {"taints": theirs},
        })
    })
}

fn unless_gone<T>(result: Result<T, CallError>) -> Result<(), CallError> {
    match result {
        Err(error) if !error.is_missing() => Err(error),
        _ => Ok(()),
    }
}

async fn until(
    what: &str,
    holds: impl AsyncFn() -> Result<bool, CallError>,
) -> Result<(), UpkeepError> {
    let wait = async {
        if !holds().await? {
            tracing::info!("waiting for {what}");
            while !holds().await? {
                tokio::time::sleep(LOOK_EVERY).await;
            }
        }
        Ok(())
    };
    tokio::time::timeout(PATIENCE, wait).await.map_err(|_| format!("gave up waiting for {what}"))?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_waited_for_until_it_has_ended_or_its_grace_has() {
        let (past, future) = (Some("2000-01-01T00:00:00Z"), Some("9000-01-01T00:00:00Z"));
        for (phase, grace_ends, expected) in [
            ("Running", None, true),
            ("Running", future, true),
            ("Running", past, false),
            ("Failed", None, false),
        ] {
            let pod =
                json!({"metadata": {"deletionTimestamp": grace_ends}, "status": {"phase": phase}});
            assert_eq!(may_run(&crate::pod::object(pod)), expected, "{phase} {grace_ends:?}");
        }
    }
}
