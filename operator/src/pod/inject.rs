//! Adds the agent to a pod of another owner. Pure.
//!
//! It only ever appends, so that a patch made from the difference keeps the fields that we do not know.

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, ResourceRequirements};
use kube::ResourceExt;
use rankwarden_protocol::env;
use serde_json::json;

use super::sidecars::{AGENT, FILES, SHARED, Sidecars, set_variables};
use super::{PodOptions, object, placement};

const PRELOAD_LIST: &str = "/etc/ld.so.preload";
/// Without it, the cluster autoscaler leaves a node for the sake of a pod with an emptyDir.
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";

pub fn has_agent(spec: &PodSpec) -> bool {
    spec.init_containers.iter().flatten().any(|container| container.name == AGENT)
}

/// `trainer` is the index of the container with the ranks. With `pod_options`, the pod is also kept off
/// bad nodes. The error says why the pod is left as it is.
pub fn inject(
    pod: &mut Pod,
    trainer: usize,
    sidecars: &Sidecars,
    resources: ResourceRequirements,
    pod_options: Option<&PodOptions>,
) -> Result<(), String> {
    let spec = pod.spec.as_mut().ok_or("it has no spec")?;
    objection(spec, trainer).map_or(Ok(()), Err)?;
    let assets = format!("{FILES}/assets");
    let [mut installer, mut agent] = sidecars.containers(spec, trainer, resources);
    installer.args.get_or_insert_default().push(format!("--assets={assets}"));
    let arguments = agent.args.get_or_insert_default();
    arguments.splice(..0, ["attend", "--"].map(String::from));
    arguments.push("--attached".into());
    // Only the trainer's image has its own list of libraries to preload, which ours would hide.
    let keeper = Container {
        name: "rankwarden-keep-preload".into(),
        image: spec.containers[trainer].image.clone(),
        image_pull_policy: spec.containers[trainer].image_pull_policy.clone(),
        command: Some(vec![format!("{assets}/keep-preload")]),
        args: None,
        working_dir: Some(assets.clone()),
        // CUDA's images ask for every GPU of the node.
        env: object(json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}])),
        ..installer.clone()
    };
    spec.init_containers.get_or_insert_default().extend([installer, keeper, agent]);
    sidecars.supply(spec);

    let trainer = &mut spec.containers[trainer];
    // Setuid programs load the library too, so nobody in the container may replace it.
    trainer.volume_mounts.get_or_insert_default().extend(object::<Vec<_>>(json!([
        {"name": "rankwarden-files", "mountPath": FILES, "readOnly": true},
        {"name": "rankwarden-files", "mountPath": PRELOAD_LIST, "subPath": "assets/ld.so.preload", "readOnly": true},
        {"name": "rankwarden-shared", "mountPath": SHARED},
    ])));
    let shim = format!("{assets}/python");
    set_variables(trainer, [(env::SHIM, Some(shim)), (env::SHARED, Some(SHARED.into()))]);
    let ours = "rankwarden-files,rankwarden-shared";
    let volumes = pod.annotations_mut().entry(SAFE_TO_EVICT.into());
    volumes.and_modify(|theirs| *theirs += &format!(",{ours}")).or_insert(ours.into());
    if let Some(options) = pod_options {
        placement::steer(pod, None, options);
    }
    Ok(())
}

/// What would make the pod invalid, or keep it from starting.
fn objection(spec: &PodSpec, trainer: usize) -> Option<String> {
    let Some(Container { volume_mounts, .. }) = spec.containers.get(trainer) else {
        return Some("it has no such container".into());
    };
    let is_windows = spec.os.as_ref().is_some_and(|os| os.name == "windows");
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let volumes = spec.volumes.iter().flatten().map(|volume| &volume.name);
    let reserved =
        containers.map(|it| &it.name).chain(volumes).find(|it| it.starts_with("rankwarden-"));
    let mut paths = volume_mounts.iter().flatten().map(|it| it.mount_path.trim_end_matches('/'));
    let taken =
        paths.find(|path| ["/etc", PRELOAD_LIST, "/rankwarden", FILES, SHARED].contains(path));
    let reserved = reserved.map(|name| format!("the name {name} is reserved"));
    let taken = taken.map(|path| format!("it mounts a volume of its own at {path}"));
    reserved.or(taken).or(is_windows.then(|| "it runs on Windows".into()))
}
