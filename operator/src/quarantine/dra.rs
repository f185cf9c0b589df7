//! GPUs that are handed out by dynamic resource allocation, and so do not show on their node.

use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ListParams, PostParams};
use kube::{Client, Resource, ResourceExt};
use serde_json::{Value, json};

use super::probe;
use crate::api::NodeQuarantine;
use crate::settings::DraSettings;
use crate::{CallError, call};

fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("resource.k8s.io", "v1", kind))
}

/// How many GPUs the driver publishes for the node. That is 0 in a cluster without this API.
pub async fn count_gpus(client: Client, node: &str, dra: &DraSettings) -> Result<u32, CallError> {
    let api = Api::<DynamicObject>::all_with(client, &resource("ResourceSlice"));
    let fields = format!("spec.nodeName={node},spec.driver={}", dra.driver);
    match call(api.list(&ListParams::default().fields(&fields))).await {
        Ok(slices) => {
            Ok(count(&slices.items.iter().map(|it| &it.data["spec"]).collect::<Vec<_>>()))
        }
        Err(error) if error.may_pass() => Err(error),
        Err(_) => Ok(0),
    }
}

/// While a pool is replaced, it has slices of two generations. Parts of a GPU have another type.
fn count(slices: &[&Value]) -> u32 {
    let generation = |slice: &Value| slice["pool"]["generation"].as_i64();
    let is_current = |slice: &&&Value| {
        let mut of_pool = slices.iter().filter(|it| it["pool"]["name"] == slice["pool"]["name"]);
        of_pool.all(|other| generation(other) <= generation(slice))
    };
    let devices = slices.iter().filter(is_current).filter_map(|it| it["devices"].as_array());
    let is_whole =
        |it: &&Value| it["attributes"]["type"]["string"].as_str().is_none_or(|it| it == "gpu");
    devices.flatten().filter(is_whole).count() as u32
}

/// Makes the probe's claim to all GPUs of its node, unless that exists. It goes with the quarantine.
pub async fn claim_gpus(
    client: Client,
    namespace: &str,
    quarantine: &NodeQuarantine,
    dra: &DraSettings,
) -> Result<(), CallError> {
    let resource = resource("ResourceClaim");
    let all = json!({"deviceClassName": dra.device_class, "allocationMode": "All"});
    let spec = json!({"spec": {"devices": {"requests": [{"name": "gpus", "exactly": all}]}}});
    let mut claim = DynamicObject::new(&probe::name(quarantine), &resource).data(spec);
    claim.owner_references_mut().extend(quarantine.controller_owner_ref(&()));
    let api = Api::namespaced_with(client, namespace, &resource);
    match call(api.create(&PostParams::default(), &claim)).await {
        Err(error) if error.code != Some(409) => Err(error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_gpus_of_a_pools_latest_generation_count() {
        let device = |kind| json!({"attributes": {"type": {"string": kind}}});
        let slice = |pool, generation, devices: Value| json!({"pool": {"name": pool, "generation": generation}, "devices": devices});
        let old = slice("a", 1, json!([device("gpu"), device("gpu"), device("gpu")]));
        let new = slice("a", 2, json!([device("gpu"), device("mig")]));
        assert_eq!(count(&[&old, &new, &slice("b", 1, json!([{}]))]), 2);
    }
}
