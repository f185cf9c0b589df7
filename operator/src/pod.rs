//! Builds a job's pod: the user's template, with the launcher round the trainer and the agent beside it.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, EnvVar, Pod, PodSpec, Volume, VolumeMount};
use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};
use rankwarden_protocol::{Slot, env};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::NcclJob;

pub const JOB_LABEL: &str = "rankwarden.dev/job";
pub const SLOT_LABEL: &str = "rankwarden.dev/slot";
pub const GENERATION_ANNOTATION: &str = "rankwarden.dev/generation";
pub const ATTEMPT_ANNOTATION: &str = "rankwarden.dev/made-for-attempt";
pub const TOKEN_AUDIENCE: &str = "rankwarden.dev";
pub const TOKEN_LIFE: Duration = Duration::from_secs(3600);

/// On disk: the binary, the plugin and saved evidence.
const FILES: &str = "/rankwarden/files";
/// In memory: the socket and the health pages.
const SHARED: &str = "/rankwarden/shared";
const TOKEN: &str = "/rankwarden/token";
/// The user in our image.
const NOBODY: i64 = 65_532;

/// What the added containers need to know.
#[derive(Clone, Debug, Default)]
pub struct Sidecars {
    pub image: String,
    pub image_pull_policy: String,
    pub operator_url: String,
    /// The operator's certificate, in PEM.
    pub authority: String,
}

/// The container named "trainer", or else the first.
pub fn trainer_index(containers: &[Container]) -> usize {
    containers.iter().position(|container| container.name == "trainer").unwrap_or(0)
}

pub fn build(job: &NcclJob, sidecars: &Sidecars, slot: Slot, generation: u32, attempt: u32) -> Pod {
    let job_name = job.name_any();
    let mut spec = job.spec.template.spec.clone().unwrap_or_default();
    let template = job.spec.template.metadata.clone().unwrap_or_default();
    let (mut labels, mut annotations) =
        (template.labels.unwrap_or_default(), template.annotations.unwrap_or_default());
    labels.extend([(JOB_LABEL.into(), job_name.clone()), (SLOT_LABEL.into(), slot.to_string())]);
    annotations.insert(GENERATION_ANNOTATION.into(), generation.to_string());
    annotations.insert(ATTEMPT_ANNOTATION.into(), attempt.to_string());

    let (index, user) = (trainer_index(&spec.containers), sidecar_user(&spec));
    if let Some(trainer) = spec.containers.get_mut(index) {
        wrap(trainer, job);
        annotations
            .entry("kubectl.kubernetes.io/default-container".into())
            .or_insert(trainer.name.clone());
    }
    let theirs = spec.init_containers.take().unwrap_or_default();
    spec.init_containers =
        Some([vec![installer(sidecars, user)], theirs, vec![agent(sidecars, user)]].concat());
    spec.volumes.get_or_insert_default().extend(volumes());
    spec.restart_policy = Some("Never".into());
    if spec.host_network == Some(true) {
        // The agent finds the operator by name.
        spec.dns_policy.get_or_insert("ClusterFirstWithHostNet".into());
    }
    let metadata = ObjectMeta {
        name: Some(if generation == 0 {
            format!("{job_name}-{slot}")
        } else {
            format!("{job_name}-{slot}-r{generation}")
        }),
        namespace: job.namespace(),
        labels: Some(labels),
        annotations: Some(annotations),
        owner_references: job.controller_owner_ref(&()).map(|owner| vec![owner]),
        ..ObjectMeta::default()
    };
    Pod { metadata, spec: Some(spec), status: None }
}

/// Kubernetes appends the container's `args` to its command, so they reach the user's program.
fn wrap(trainer: &mut Container, job: &NcclJob) {
    let grace = job.spec.termination_grace().as_secs();
    let launcher = format!(
        "{FILES}/rankwarden launch --shared {SHARED} --assets {FILES}/assets --grace {grace}s --"
    );
    trainer.command.get_or_insert_default().splice(..0, launcher.split(' ').map(String::from));
    trainer.volume_mounts.get_or_insert_default().extend(mounts());
    if let Some(level) = &job.spec.watch.level {
        let variable =
            EnvVar { name: env::WATCH_LEVEL.into(), value: Some(level.clone()), value_from: None };
        trainer.env.get_or_insert_default().push(variable);
    }
}

/// The trainer's user where that is known, so that its umask cannot hide its pages; never root.
fn sidecar_user(spec: &PodSpec) -> i64 {
    let trainer = spec.containers.get(trainer_index(&spec.containers));
    let of_trainer = trainer.and_then(|trainer| trainer.security_context.as_ref()?.run_as_user);
    let of_pod = || spec.security_context.as_ref()?.run_as_user;
    of_trainer.or_else(of_pod).filter(|user| *user != 0).unwrap_or(NOBODY)
}

fn installer(sidecars: &Sidecars, user: i64) -> Container {
    container("rankwarden-install", &["install", &format!("{FILES}/rankwarden")], sidecars, user)
}

fn agent(sidecars: &Sidecars, user: i64) -> Container {
    let (incidents, token) = (format!("{FILES}/incidents"), format!("{TOKEN}/token"));
    let url = &sidecars.operator_url;
    let arguments = [
        "agent",
        "--shared",
        SHARED,
        "--incidents",
        &incidents,
        "--operator",
        url,
        "--token",
        &token,
    ];
    let token: VolumeMount =
        object(json!({"name": "rankwarden-token", "mountPath": TOKEN, "readOnly": true}));
    Container {
        // This makes it a native sidecar.
        restart_policy: Some("Always".into()),
        env: object(json!([
            {"name": "RANKWARDEN_AUTHORITY", "value": sidecars.authority},
            {"name": "RANKWARDEN_NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        ])),
        volume_mounts: Some([mounts(), vec![token]].concat()),
        ..container("rankwarden-agent", &arguments, sidecars, user)
    }
}

fn container(name: &str, arguments: &[&str], sidecars: &Sidecars, user: i64) -> Container {
    // Equal requests and limits keep a Guaranteed pod Guaranteed.
    let resources = json!({"cpu": "200m", "memory": "256Mi"});
    object(json!({
        "name": name,
        "image": sidecars.image,
        "imagePullPolicy": sidecars.image_pull_policy,
        "args": arguments,
        "volumeMounts": mounts(),
        "resources": {"requests": resources, "limits": resources},
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": user,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }))
}

fn mounts() -> Vec<VolumeMount> {
    object(
        json!([{"name": "rankwarden-files", "mountPath": FILES}, {"name": "rankwarden-shared", "mountPath": SHARED}]),
    )
}

fn volumes() -> Vec<Volume> {
    let token = json!({"audience": TOKEN_AUDIENCE, "expirationSeconds": TOKEN_LIFE.as_secs(), "path": "token"});
    object(json!([
        {"name": "rankwarden-files", "emptyDir": {}},
        {"name": "rankwarden-shared", "emptyDir": {"medium": "Memory"}},
        {"name": "rankwarden-token", "projected": {"sources": [{"serviceAccountToken": token}]}},
    ]))
}

fn object<T: DeserializeOwned>(literal: Value) -> T {
    serde_json::from_value(literal).expect("the literal has the shape of its type")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::roster::PodView;

    #[test]
    fn the_trainer_is_wrapped_and_the_rest_is_left_alone() {
        let job: NcclJob = object(json!({
            "apiVersion": "rankwarden.dev/v1alpha1", "kind": "NcclJob",
            "metadata": {"name": "big", "namespace": "team", "uid": "u1"},
            "spec": {"replicas": 2, "template": {"metadata": {"labels": {"team": "a"}}, "spec": {
                "securityContext": {"runAsUser": 1000},
                "initContainers": [{"name": "fetch"}],
                "containers": [
                    {"name": "tensorboard", "command": ["tensorboard"]},
                    {"name": "trainer", "command": ["python", "my train.py"], "args": ["--lr", "1"]},
                ],
            }}},
        }));
        let mut pod = build(&job, &Sidecars::default(), 1, 2, 3);
        let spec = pod.spec.clone().unwrap();
        assert_eq!(spec.containers[0], job.spec.template.spec.unwrap().containers[0]);
        let command = spec.containers[1].command.clone().unwrap();
        assert_eq!(command[command.len() - 4..], ["30s", "--", "python", "my train.py"]);
        let added = spec.init_containers.unwrap();
        assert!(added.iter().map(|c| &c.name).eq([
            "rankwarden-install",
            "fetch",
            "rankwarden-agent"
        ]));
        assert_eq!(added[2].security_context.as_ref().unwrap().run_as_user, Some(1000));
        assert_eq!(pod.labels()["team"], "a");

        pod.metadata.uid = Some("p1".into());
        let view = PodView::of(&pod).unwrap();
        assert_eq!(
            (&*view.name, &*view.owner, view.slot, view.generation, view.attempt),
            ("big-1-r2", "u1", 1, 2, 3)
        );
    }
}
