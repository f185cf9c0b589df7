//! Builds a job's pod: the user's template, with the launcher round the trainer and the agent beside it.

mod gang;
mod inject;
mod placement;
mod sidecars;
mod view;

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};
use rankwarden_coordinator::Avoided;
use rankwarden_protocol::{Slot, env};
use ring::digest::{SHA256, digest};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::gang::GangScheduler;
pub use self::inject::{has_agent, inject};
pub use self::placement::{avoids_until, replace_avoided_nodes, wants_quarantined_nodes};
use self::sidecars::{FILES, SHARED, dns_policy, mounts, set_variables};
pub use self::sidecars::{NOBODY, Sidecars, TOKEN_AUDIENCE, TOKEN_LIFE, restricted};
pub use self::view::{Disruption, Obstacle, PodView, TrainerExit, condition, disruption, obstacle};
use crate::api::NcclJob;
use crate::kueue::KueueGroup;

pub const JOB_LABEL: &str = "rankwarden.dev/job";
const SLOT_LABEL: &str = "rankwarden.dev/slot";
const SPARE_LABEL: &str = "rankwarden.dev/spare";
const GENERATION_ANNOTATION: &str = "rankwarden.dev/generation";
const ATTEMPT_ANNOTATION: &str = "rankwarden.dev/made-for-attempt";

const SHM: &str = "/dev/shm";
/// What switches each service mesh off, and whether that is a label or an annotation. A proxy
/// between ranks slows them, and its container outlives the job.
const MESHES: [(&str, &str, bool); 4] = [
    ("sidecar.istio.io/inject", "false", true),
    ("kuma.io/sidecar-injection", "disabled", true),
    ("linkerd.io/inject", "disabled", false),
    ("consul.hashicorp.com/connect-inject", "false", false),
];

/// What a new pod is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodRole {
    /// A slot, in this generation.
    Slot(Slot, u32),
    /// The spare with this number.
    Spare(u32),
}

/// What all of one round's new pods have in common.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodOptions {
    pub attempt: u32,
    pub avoided: Vec<Avoided>,
    /// The value of the topology key to prefer.
    pub domain: Option<String>,
    pub group: Option<KueueGroup>,
    /// Whether the job's other pods are in no PodGroup of ours. A new one would wait there for them.
    pub stays_out_of_gang: bool,
}

/// The container named "trainer", or else the first.
pub fn trainer_index(containers: &[Container]) -> usize {
    containers.iter().position(|container| container.name == "trainer").unwrap_or(0)
}

/// How many GPUs the pod holds by this resource. `None` if it has claims, which may hold any number.
pub fn gpus(spec: &PodSpec, resource: &str) -> Option<u32> {
    let limits = spec.containers.iter().filter_map(|it| it.resources.as_ref()?.limits.as_ref());
    let count = limits.filter_map(|limits| limits.get(resource)?.0.parse::<u32>().ok());
    let count = count.fold(0, u32::saturating_add);
    (count > 0 || spec.resource_claims.as_ref().is_none_or(Vec::is_empty)).then_some(count)
}

/// What a job has in common with its resubmissions and with the other runs of a sweep. Their faults
/// count against a node as those of one job.
pub fn program(namespace: Option<&String>, trainer: Option<&Container>) -> String {
    // A command can hold the run's flags too, as in `bash -c "python train.py --lr 0.1"`.
    let of_container = |container: &Container| {
        let command = container.command.iter().flatten();
        let words: Vec<_> = command.flat_map(|it| it.split_whitespace()).collect();
        let script = words.iter().position(|it| it.ends_with(".py") || it.ends_with(".sh"));
        (container.image.clone(), words[..script.map_or(words.len(), |at| at + 1)].join(" "))
    };
    // It is stored, and a command can hold a secret.
    let text = json!([namespace, trainer.map(of_container)]).to_string();
    hex::encode(&digest(&SHA256, text.as_bytes()).as_ref()[..8])
}

pub fn build(job: &NcclJob, sidecars: &Sidecars, role: PodRole, pod_options: &PodOptions) -> Pod {
    let mut spec = job.spec.template.spec.clone().unwrap_or_default();
    let mut metadata = metadata(job, role, pod_options.attempt);
    mesh_opt_outs(&mut metadata);
    let index = trainer_index(&spec.containers);
    sidecars.supply(&mut spec);
    if let Some(trainer) = spec.containers.get_mut(index) {
        wrap(trainer, job);
        let default = "kubectl.kubernetes.io/default-container".into();
        metadata.annotations.get_or_insert_default().entry(default).or_insert(trainer.name.clone());
        let mounts = trainer.volume_mounts.get_or_insert_default();
        let is_shm = |path: &str| [SHM, "/dev"].contains(&path.trim_end_matches('/'));
        let has_shm = mounts.iter().any(|mount| is_shm(&mount.mount_path));
        // A container's own 64 MiB are too few for NCCL and for data loaders.
        if !has_shm && spec.host_ipc != Some(true) {
            mounts.push(object(json!({"name": "rankwarden-shm", "mountPath": SHM})));
            let volume = json!({"name": "rankwarden-shm", "emptyDir": {"medium": "Memory"}});
            spec.volumes.get_or_insert_default().push(object(volume));
        }
    }
    if spec.host_network == Some(true) && dns_policy(&spec) == "ClusterFirst" {
        spec.dns_policy = Some("ClusterFirstWithHostNet".into());
    }
    let [installer, agent] = sidecars.containers(&spec, index, sidecars.resources_in(&spec));
    let theirs = spec.init_containers.take().unwrap_or_default();
    spec.init_containers = Some([vec![installer], theirs, vec![agent]].concat());
    spec.restart_policy = Some("Never".into());
    let mut pod = Pod { metadata, spec: Some(spec), status: None };
    placement::steer(&mut pod, job.spec.topology_key.as_deref(), pod_options);
    if let Some(group) = &pod_options.group {
        group.enrol(&mut pod, job);
    }
    let scheduler = GangScheduler::of(job, &sidecars.config.settings.gang_schedulers);
    if let Some(scheduler) = scheduler.filter(|_| !pod_options.stays_out_of_gang) {
        scheduler.enrol(&mut pod, job);
    }
    pod
}

/// The merge patch that gives a spare a slot, unless the pod has changed since it was seen.
pub fn promotion(spare: &PodView, slot: Slot, generation: u32, attempt: u32) -> Value {
    json!({"metadata": {
        "resourceVersion": spare.version,
        "labels": {SLOT_LABEL: slot.to_string(), SPARE_LABEL: null},
        "annotations": {GENERATION_ANNOTATION: generation.to_string(), ATTEMPT_ANNOTATION: attempt.to_string()},
    }})
}

/// The merge patch that ends the pod with this UID. The kubelet stops the containers of a pod that is
/// past its deadline, and keeps their logs.
pub fn past_deadline(uid: &str) -> Value {
    json!({"metadata": {"uid": uid}, "spec": {"activeDeadlineSeconds": 1}})
}

/// A name follows from the job's state, so a pod that is asked for twice is still created once.
fn metadata(job: &NcclJob, role: PodRole, attempt: u32) -> ObjectMeta {
    let job_name = job.name_any();
    let (name, label, generation) = match role {
        PodRole::Slot(slot, 0) => (format!("{job_name}-{slot}"), (SLOT_LABEL, slot.to_string()), 0),
        PodRole::Slot(slot, n) => {
            (format!("{job_name}-{slot}-r{n}"), (SLOT_LABEL, slot.to_string()), n)
        }
        PodRole::Spare(n) => (format!("{job_name}-s{n}"), (SPARE_LABEL, "true".into()), 0),
    };
    let template = job.spec.template.metadata.clone().unwrap_or_default();
    let mut labels = template.labels.unwrap_or_default();
    let mut annotations = template.annotations.unwrap_or_default();
    labels.retain(|key, _| ![SLOT_LABEL, SPARE_LABEL].contains(&key.as_str()));
    labels.extend([(JOB_LABEL.into(), job_name), (label.0.into(), label.1)]);
    annotations.insert(GENERATION_ANNOTATION.into(), generation.to_string());
    annotations.insert(ATTEMPT_ANNOTATION.into(), attempt.to_string());
    ObjectMeta {
        name: Some(name),
        namespace: job.namespace(),
        labels: Some(labels),
        annotations: Some(annotations),
        owner_references: job.controller_owner_ref(&()).map(|owner| vec![owner]),
        ..ObjectMeta::default()
    }
}

/// Switches service meshes off, unless the user has said otherwise.
pub fn mesh_opt_outs(metadata: &mut ObjectMeta) {
    let (labels, annotations) =
        (metadata.labels.get_or_insert_default(), metadata.annotations.get_or_insert_default());
    for (key, off, is_label) in MESHES {
        if !labels.contains_key(key) && !annotations.contains_key(key) {
            if is_label { &mut *labels } else { &mut *annotations }.insert(key.into(), off.into());
        }
    }
}

/// Kubernetes appends the container's `args` to its command, so they reach the user's program.
fn wrap(trainer: &mut Container, job: &NcclJob) {
    let grace = job.spec.termination_grace().as_secs();
    let launcher = format!(
        "{FILES}/rankwarden launch --shared {SHARED} --assets {FILES}/assets --grace {grace}s --"
    );
    trainer.command.get_or_insert_default().splice(..0, launcher.split(' ').map(String::from));
    trainer.volume_mounts.get_or_insert_default().extend(mounts());
    let with_torch =
        |modules: &[String]| modules.iter().fold("torch".to_owned(), |all, it| all + "," + it);
    let variables = [
        (env::JOB_KEY, job.metadata.uid.clone()),
        (env::WATCH_LEVEL, job.spec.watch.level.clone()),
        (env::COMMAND_IS_LAUNCHER, job.spec.command_is_launcher.map(|it| it.to_string())),
        (env::STANDBY, job.spec.standby.as_ref().map(|it| with_torch(&it.modules))),
    ];
    set_variables(trainer, variables);
}

pub fn object<T: DeserializeOwned>(literal: Value) -> T {
    serde_json::from_value(literal).expect("the literal has the shape of its type")
}

#[cfg(test)]
mod tests;
