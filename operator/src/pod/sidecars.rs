//! The containers, volumes and variables that are added to a pod, whoever owns it.

use std::time::Duration;

use k8s_openapi::api::core::v1::{
    Container, EnvFromSource, EnvVar, PodSpec, ResourceRequirements, VolumeMount,
};
use rankwarden_protocol::env;
use serde_json::{Value, json};

use super::object;
use crate::config::Config;

pub const TOKEN_AUDIENCE: &str = "rankwarden.dev";
pub const TOKEN_LIFE: Duration = Duration::from_secs(3600);

/// On disk: the binary, the plugin and saved evidence.
pub const FILES: &str = "/rankwarden/files";
/// In memory: the socket and the health pages.
pub const SHARED: &str = "/rankwarden/shared";
const TOKEN: &str = "/rankwarden/token";
pub const AGENT: &str = "rankwarden-agent";
/// The user in our image.
pub const NOBODY: i64 = 65_532;

/// What is added to every pod.
pub struct Sidecars<'a> {
    pub config: &'a Config,
    /// What the operator's certificate is signed by, in PEM.
    pub authority: String,
}

impl Sidecars<'_> {
    /// Those of our containers in a pod of ours.
    pub fn resources_in(&self, spec: &PodSpec) -> ResourceRequirements {
        let usual = &self.config.settings.sidecars.resources;
        if sizes_containers(spec) { usual.clone() } else { ResourceRequirements::default() }
    }

    /// The installer and the agent. `trainer` is the index of the container with the ranks.
    pub fn containers(
        &self,
        spec: &PodSpec,
        trainer: usize,
        resources: ResourceRequirements,
    ) -> [Container; 2] {
        let (config, trainer) = (self.config, spec.containers.get(trainer));
        let installer: Container = object(json!({
            "name": "rankwarden-install",
            "image": config.image,
            "imagePullPolicy": config.image_pull_policy,
            "args": ["install", format!("{FILES}/rankwarden")],
            "volumeMounts": mounts(),
            "resources": resources,
            "securityContext": restricted(sidecar_user(spec, trainer)),
        }));
        let token = json!({"name": "rankwarden-token", "mountPath": TOKEN, "readOnly": true});
        let agent = Container {
            name: AGENT.into(),
            args: Some(self.agent_arguments(spec)),
            // This makes it a native sidecar.
            restart_policy: Some("Always".into()),
            env: object(json!([
                {"name": "RANKWARDEN_AUTHORITY", "value": self.authority},
                {"name": "RANKWARDEN_NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            ])),
            env_from: trainer.and_then(whole_secrets),
            volume_mounts: Some([mounts(), vec![object(token)]].concat()),
            ..installer.clone()
        };
        [installer, agent]
    }

    /// Adds the volumes and the pull secrets that those containers need.
    pub fn supply(&self, spec: &mut PodSpec) {
        let token = json!({"audience": TOKEN_AUDIENCE, "expirationSeconds": TOKEN_LIFE.as_secs(), "path": "token"});
        spec.volumes.get_or_insert_default().extend(object::<Vec<_>>(json!([
            {"name": "rankwarden-files", "emptyDir": {}},
            {"name": "rankwarden-shared", "emptyDir": {"medium": "Memory"}},
            {"name": "rankwarden-token", "projected": {"sources": [{"serviceAccountToken": token}]}},
        ])));
        for secret in &self.config.settings.sidecars.image_pull_secrets {
            let secrets = spec.image_pull_secrets.get_or_insert_default();
            secrets.extend((!secrets.contains(secret)).then(|| secret.clone()));
        }
    }

    /// A pod that does without the cluster's DNS is also given the address of the operator's Service.
    fn agent_arguments(&self, spec: &PodSpec) -> Vec<String> {
        let has_cluster_dns = match dns_policy(spec) {
            "ClusterFirst" => spec.host_network != Some(true),
            policy => policy == "ClusterFirstWithHostNet",
        };
        let mut line = format!(
            "agent --shared {SHARED} --incidents {FILES}/incidents --operator https://{} --token {TOKEN}/token",
            self.config.host()
        );
        if let Some(address) = self.config.service_address.filter(|_| !has_cluster_dns) {
            line += &format!(" --address={address}");
        }
        line.split(' ').map(String::from).collect()
    }
}

pub fn dns_policy(spec: &PodSpec) -> &str {
    spec.dns_policy.as_deref().unwrap_or("ClusterFirst")
}

/// Adds these, unless it has its own values, and the names of its secrets.
pub fn set_variables<const N: usize>(trainer: &mut Container, ours: [(&str, Option<String>); N]) {
    let variables = trainer.env.get_or_insert_default();
    let is_secret =
        |it: &&EnvVar| it.value_from.as_ref().is_some_and(|from| from.secret_key_ref.is_some());
    let secrets: Vec<_> = variables.iter().filter(is_secret).map(|it| it.name.as_str()).collect();
    let secrets = (!secrets.is_empty()).then(|| secrets.join(","));
    let own_list = variables.iter_mut().find(|it| it.name == env::SECRETS);
    if let Some((list, secrets)) = own_list.and_then(|it| it.value.as_mut()).zip(secrets.as_ref()) {
        *list += &format!(",{secrets}");
    }
    for (name, value) in [(env::SECRETS, secrets)].into_iter().chain(ours) {
        if value.is_some() && variables.iter().all(|theirs| theirs.name != name) {
            variables.push(EnvVar { name: name.into(), value, value_from: None });
        }
    }
}

/// Whether our containers get resources. Without them a BestEffort pod stays one, and a pod that is
/// sized as a whole stays within that.
fn sizes_containers(spec: &PodSpec) -> bool {
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let amounts =
        containers.flat_map(|it| &it.resources).flat_map(|it| it.requests.iter().chain(&it.limits));
    spec.resources.is_none() && amounts.flatten().any(|(name, _)| name == "cpu" || name == "memory")
}

/// The trainer's user where that is known, so that its umask cannot hide its pages; never root.
fn sidecar_user(spec: &PodSpec, trainer: Option<&Container>) -> i64 {
    let of_trainer = trainer.and_then(|trainer| trainer.security_context.as_ref()?.run_as_user);
    let of_pod = || spec.security_context.as_ref()?.run_as_user;
    of_trainer.or_else(of_pod).filter(|user| *user != 0).unwrap_or(NOBODY)
}

/// The names in a Secret that the trainer takes whole are not known here, so the agent gets the same
/// values under names that mark them as secret.
fn whole_secrets(trainer: &Container) -> Option<Vec<EnvFromSource>> {
    let secrets = trainer.env_from.iter().flatten().filter_map(|it| it.secret_ref.as_ref());
    let marked = secrets.enumerate().map(|(index, secret)| {
        let prefix = format!("{}{index}_", env::SECRET_VALUE_PREFIX);
        object(json!({"prefix": prefix, "secretRef": {"name": secret.name, "optional": true}}))
    });
    Some(marked.collect::<Vec<_>>()).filter(|all| !all.is_empty())
}

/// A container's security context that passes Pod Security `restricted`.
pub fn restricted(user: i64) -> Value {
    json!({
        "runAsNonRoot": true,
        "runAsUser": user,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

pub fn mounts() -> Vec<VolumeMount> {
    object(json!([
        {"name": "rankwarden-files", "mountPath": FILES},
        {"name": "rankwarden-shared", "mountPath": SHARED},
    ]))
}
