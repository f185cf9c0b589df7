//! The containers, volumes and variables that are added to a pod, whoever owns it.

use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::{
    Container, EnvFromSource, EnvVar, LocalObjectReference, PodSpec, ResourceRequirements, Volume,
    VolumeMount,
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

/// What the added containers need to know.
#[derive(Clone, Debug, Default)]
pub struct Sidecars {
    pub image: String,
    pub image_pull_policy: String,
    pub image_pull_secrets: Vec<LocalObjectReference>,
    pub resources: ResourceRequirements,
    pub operator_url: String,
    /// Its Service's address, for pods that do without the cluster's DNS.
    pub operator_address: Option<IpAddr>,
    /// What the operator's certificate is signed by, in PEM.
    pub authority: String,
}

impl Sidecars {
    pub fn new(config: &Config, authority: &str) -> Self {
        Self {
            image: config.image.clone(),
            image_pull_policy: config.image_pull_policy.clone(),
            image_pull_secrets: config.settings.sidecars.image_pull_secrets.clone(),
            resources: config.settings.sidecars.resources.clone(),
            operator_url: format!("https://{}", config.host()),
            operator_address: config.service_address,
            authority: authority.into(),
        }
    }

    pub fn fitted_to(&self, spec: &PodSpec) -> Self {
        let has_cluster_dns = match dns_policy(spec) {
            "ClusterFirst" => spec.host_network != Some(true),
            policy => policy == "ClusterFirstWithHostNet",
        };
        Self {
            resources: if sizes_containers(spec) {
                self.resources.clone()
            } else {
                Default::default()
            },
            operator_address: self.operator_address.filter(|_| !has_cluster_dns),
            ..self.clone()
        }
    }

    pub fn add_pull_secrets(&self, spec: &mut PodSpec) {
        for secret in &self.image_pull_secrets {
            let secrets = spec.image_pull_secrets.get_or_insert_default();
            secrets.extend((!secrets.contains(secret)).then(|| secret.clone()));
        }
    }
}

pub fn dns_policy(spec: &PodSpec) -> &str {
    spec.dns_policy.as_deref().unwrap_or("ClusterFirst")
}

/// Adds these and the names of its secrets, unless it has its own values.
pub fn set_variables<const N: usize>(trainer: &mut Container, ours: [(&str, Option<String>); N]) {
    let variables = trainer.env.get_or_insert_default();
    let is_secret =
        |it: &&EnvVar| it.value_from.as_ref().is_some_and(|from| from.secret_key_ref.is_some());
    let secrets: Vec<_> = variables.iter().filter(is_secret).map(|it| it.name.as_str()).collect();
    let secrets = (env::SECRETS, (!secrets.is_empty()).then(|| secrets.join(",")));
    for (name, value) in [secrets].into_iter().chain(ours) {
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
pub fn sidecar_user(spec: &PodSpec, trainer: usize) -> i64 {
    let trainer = spec.containers.get(trainer);
    let of_trainer = trainer.and_then(|trainer| trainer.security_context.as_ref()?.run_as_user);
    let of_pod = || spec.security_context.as_ref()?.run_as_user;
    of_trainer.or_else(of_pod).filter(|user| *user != 0).unwrap_or(NOBODY)
}

pub fn installer(sidecars: &Sidecars, user: i64) -> Container {
    container("rankwarden-install", &["install", &format!("{FILES}/rankwarden")], sidecars, user)
}

pub fn agent(sidecars: &Sidecars, user: i64, trainer: Option<&Container>) -> Container {
    let (incidents, token) = (format!("{FILES}/incidents"), format!("{TOKEN}/token"));
    let url = &sidecars.operator_url;
    let mut arguments = vec![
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
    let address = sidecars.operator_address.map(|address| format!("--address={address}"));
    arguments.extend(address.as_deref());
    let token: VolumeMount =
        object(json!({"name": "rankwarden-token", "mountPath": TOKEN, "readOnly": true}));
    Container {
        // This makes it a native sidecar.
        restart_policy: Some("Always".into()),
        env: object(json!([
            {"name": "RANKWARDEN_AUTHORITY", "value": sidecars.authority},
            {"name": "RANKWARDEN_NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        ])),
        env_from: trainer.and_then(whole_secrets),
        volume_mounts: Some([mounts(), vec![token]].concat()),
        ..container(AGENT, &arguments, sidecars, user)
    }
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

fn container(name: &str, arguments: &[&str], sidecars: &Sidecars, user: i64) -> Container {
    object(json!({
        "name": name,
        "image": sidecars.image,
        "imagePullPolicy": sidecars.image_pull_policy,
        "args": arguments,
        "volumeMounts": mounts(),
        "resources": sidecars.resources,
        "securityContext": restricted(user),
    }))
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

pub fn volumes() -> Vec<Volume> {
    let token = json!({"audience": TOKEN_AUDIENCE, "expirationSeconds": TOKEN_LIFE.as_secs(), "path": "token"});
    object(json!([
        {"name": "rankwarden-files", "emptyDir": {}},
        {"name": "rankwarden-shared", "emptyDir": {"medium": "Memory"}},
        {"name": "rankwarden-token", "projected": {"sources": [{"serviceAccountToken": token}]}},
    ]))
}
