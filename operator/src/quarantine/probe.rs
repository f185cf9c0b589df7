//! The pod that tests a quarantined node. It asks for all the node's GPUs, so it waits until the
//! jobs that are still there have left, and never runs beside one.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::{Resource, ResourceExt};
use rankwarden_protocol::format_duration;
use serde_json::json;

use crate::Config;
use crate::api::{NodeQuarantine, seconds};
use crate::nodes::NodeView;
use crate::pod::{NOBODY, mesh_opt_outs, object, obstacle, restricted};
use crate::quoting::quote;

pub const LABEL: &str = "rankwarden.dev/probe";
const BOOT_ANNOTATION: &str = "rankwarden.dev/boot";
const BINARY: &str = "/rankwarden/rankwarden";

#[derive(Clone, Debug, PartialEq)]
pub struct ProbeView {
    pub name: String,
    /// The boot of the node that it was made for.
    pub boot: String,
    pub created: i64,
    pub outcome: ProbeOutcome,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ProbeOutcome {
    /// With what keeps it from running, if anything does.
    Waiting(String),
    Passed,
    Failed(String),
    /// It ended without having tested anything.
    Inconclusive,
}

pub fn name(quarantine: &NodeQuarantine) -> String {
    format!("probe-{}", quarantine.uid().unwrap_or_default())
}

/// Whether the probe gets the node's GPUs through a ResourceClaim with its own name.
pub fn is_by_claim(node: &NodeView) -> bool {
    node.gpus == 0 && node.record.as_ref().is_some_and(|record| record.by_claim)
}

impl ProbeView {
    /// `None` once it is being deleted.
    pub fn of(pod: &Pod) -> Option<Self> {
        let (spec, status) = (pod.spec.as_ref()?, pod.status.clone().unwrap_or_default());
        let mut containers = status.container_statuses.iter().flatten();
        let exit = containers.find_map(|it| it.state.as_ref()?.terminated.as_ref());
        let was_evicted = crate::pod::condition(&status, "DisruptionTarget", "True").is_some();
        // The kubelet gives a container that it never started an exit all the same.
        let exit = exit.filter(|exit| exit.reason.as_deref() != Some("ContainerStatusUnknown"));
        let outcome = match (status.phase.as_deref(), exit) {
            (_, Some(_)) if status.reason.as_deref() == Some("DeadlineExceeded") => {
                ProbeOutcome::Failed("it did not finish in time.".into())
            }
            _ if was_evicted => ProbeOutcome::Inconclusive,
            (Some("Succeeded"), _) => ProbeOutcome::Passed,
            (Some("Failed"), Some(exit)) => {
                let output = quote(exit.message.as_deref().unwrap_or_default());
                let last_line = output.trim().lines().next_back();
                let words = rankwarden_protocol::truncate(last_line.unwrap_or("no output"), 1000);
                let words = words.trim_end_matches('.');
                ProbeOutcome::Failed(format!("{words} (exit code {}).", exit.exit_code))
            }
            (Some("Failed"), None) => ProbeOutcome::Inconclusive,
            _ => ProbeOutcome::Waiting(obstacle(spec, &status).message),
        };
        pod.metadata.deletion_timestamp.is_none().then(|| Self {
            name: pod.name_any(),
            boot: pod.annotations().get(BOOT_ANNOTATION).cloned().unwrap_or_default(),
            created: pod.metadata.creation_timestamp.as_ref().map_or(0.0, seconds) as i64,
            outcome,
        })
    }
}

pub fn build(quarantine: &NodeQuarantine, node: &NodeView, gpus: u32, config: &Config) -> Pod {
    let settings = &config.settings.quarantine;
    let probe = &settings.probe;
    // The check gives up a little sooner than the kubelet, so that it can say what hung.
    let timeout = format_duration(probe.timeout.mul_f64(0.9)).replace(' ', "");
    let check =
        [BINARY.into(), "check".into(), format!("--gpus={}", gpus), format!("--timeout={timeout}")];
    let mut resources = probe.resources.clone();
    let claim =
        is_by_claim(node).then(|| json!([{"name": "gpus", "resourceClaimName": name(quarantine)}]));
    if claim.is_some() {
        resources.claims = Some(object(json!([{"name": "gpus"}])));
    } else if gpus > 0 {
        let limits = resources.limits.get_or_insert_default();
        limits.insert(settings.gpu_resource.clone(), Quantity(gpus.to_string()));
    }
    let mounts = json!([
        {"name": "binary", "mountPath": "/rankwarden"},
        {"name": "tmp", "mountPath": "/tmp"},
        {"name": "shm", "mountPath": "/dev/shm"},
    ]);
    let on_node = json!({"key": "metadata.name", "operator": "In", "values": [node.name]});
    let mut pod: Pod = object(json!({
        "metadata": {
            "name": name(quarantine),
            "labels": {LABEL: "true"},
            "annotations": {BOOT_ANNOTATION: node.boot},
            "ownerReferences": [quarantine.controller_owner_ref(&())],
        },
        "spec": {
            "restartPolicy": "Never",
            "activeDeadlineSeconds": probe.timeout.as_secs().max(1),
            "automountServiceAccountToken": false,
            "imagePullSecrets": config.settings.image_pull_secrets,
            "runtimeClassName": Some(&probe.runtime_class_name).filter(|name| !name.is_empty()),
            "resourceClaims": claim,
            "tolerations": [{"operator": "Exists"}],
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {
                "nodeSelectorTerms": [{"matchFields": [on_node]}],
            }}},
            "volumes": [
                {"name": "binary", "emptyDir": {}},
                {"name": "tmp", "emptyDir": {}},
                {"name": "shm", "emptyDir": {"medium": "Memory"}},
            ],
            "initContainers": [{
                "name": "install",
                "image": config.image,
                "imagePullPolicy": config.image_pull_policy,
                "args": ["install", BINARY],
                "resources": probe.resources,
                "volumeMounts": mounts,
                "securityContext": restricted(NOBODY),
            }],
            "containers": [{
                "name": "probe",
                "image": if probe.image.is_empty() { &config.image } else { &probe.image },
                "imagePullPolicy": config.image_pull_policy,
                "command": if probe.command.is_empty() { &check[..] } else { &probe.command },
                "env": [
                    {"name": "NODE_NAME", "value": node.name},
                    {"name": "EXPECTED_GPUS", "value": gpus.to_string()},
                    {"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "compute,utility"},
                ],
                "resources": resources,
                "volumeMounts": mounts,
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "securityContext": if probe.security_context.is_empty() { restricted(NOBODY) } else { json!(probe.security_context) },
            }],
        },
    }));
    mesh_opt_outs(&mut pod.metadata);
    pod
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probes_last_line_is_quoted_without_its_secrets() {
        let exit = json!({"exitCode": 7, "message": "testing\ncannot reach https://me:x@host\n"});
        let container = json!({"name": "probe", "state": {"terminated": exit}});
        let status = json!({"phase": "Failed", "containerStatuses": [container]});
        let pod = object(json!({"spec": {"containers": []}, "status": status}));
        let said = "cannot reach https://me:[redacted]@host (exit code 7).";
        assert_eq!(ProbeView::of(&pod).unwrap().outcome, ProbeOutcome::Failed(said.into()));
    }
}
