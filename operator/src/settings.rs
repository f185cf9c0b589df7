//! What an administrator can set. The chart passes these of its values as JSON, and documents them
//! and their defaults in `values.yaml`.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::{LocalObjectReference, ResourceRequirements};
use rankwarden_protocol::parse_duration;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::api::Release;
use crate::pod::GangScheduler;

const VALUES: &str = include_str!("../../charts/rankwarden/values.yaml");

/// The operator's settings.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub(crate) image_pull_secrets: Vec<LocalObjectReference>,
    pub(crate) lease_seconds: u64,
    pub(crate) max_replicas: u32,
    pub(crate) tls: Tls,
    pub(crate) sidecars: SidecarSettings,
    pub(crate) quarantine: QuarantineSettings,
    pub(crate) evidence: EvidenceSettings,
    pub(crate) incidents: IncidentSettings,
    pub(crate) attach: Attach,
    pub(crate) gang_schedulers: BTreeMap<String, GangScheduler>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct IncidentSettings {
    #[serde(deserialize_with = "duration")]
    pub max_age: Duration,
    pub max_count: usize,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attach {
    pub enabled: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tls {
    pub secret_name: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SidecarSettings {
    pub image_pull_secrets: Vec<LocalObjectReference>,
    pub resources: ResourceRequirements,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct QuarantineSettings {
    pub report_only: bool,
    pub release: Release,
    #[serde(deserialize_with = "cap")]
    pub max_nodes: Cap,
    pub max_per_hour: usize,
    pub jobs_to_blame: usize,
    pub fatal_conditions: Vec<String>,
    pub gpu_resource: String,
    pub dra: DraSettings,
    #[serde(deserialize_with = "duration")]
    pub wait: Duration,
    #[serde(deserialize_with = "duration")]
    pub max_wait: Duration,
    pub probe: ProbeSettings,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DraSettings {
    pub driver: String,
    pub device_class: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cap {
    Nodes(usize),
    Percent(f64),
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ProbeSettings {
    pub image: String,
    pub command: Vec<String>,
    pub tests_network: bool,
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
    pub resources: ResourceRequirements,
    pub runtime_class_name: String,
    pub security_context: serde_json::Map<String, Value>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EvidenceSettings {
    pub url: String,
    #[serde(deserialize_with = "duration")]
    pub max_age: Duration,
    pub max_mebibytes: u64,
}

impl std::str::FromStr for Settings {
    type Err = String;

    /// Reads JSON. What it leaves out has the chart's default.
    fn from_str(json: &str) -> Result<Self, String> {
        let mut values: Value = serde_yaml::from_str(VALUES).expect("the chart's values are YAML");
        merge(&mut values, serde_json::from_str(json).map_err(|error| error.to_string())?);
        // This reader says where a bad value is.
        let text = format!("{values:#}");
        let settings: Self = serde_yaml::from_str(&text).map_err(|error| {
            error.to_string().split(" at line ").next().unwrap_or_default().to_owned()
        })?;
        if settings.lease_seconds < 3 {
            return Err("leaseSeconds must be at least 3".into());
        }
        Ok(settings)
    }
}

impl Cap {
    /// How many of `nodes` may be quarantined.
    pub fn of(self, nodes: usize) -> usize {
        match self {
            Self::Nodes(count) => count,
            Self::Percent(share) => ((nodes as f64 * share / 100.0) as usize).max(1),
        }
    }
}

fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (key, value) in over {
                let old = base.entry(&key).or_insert(Value::Null);
                // Helm has merged these already, and an entry that is gone was taken out on purpose.
                if key == "resources" || key == "gangSchedulers" {
                    *old = value
                } else {
                    merge(old, value)
                }
            }
        }
        (base, over) => *base = over,
    }
}

fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    parse_duration(&String::deserialize(from)?).map_err(D::Error::custom)
}

fn cap<'de, D: Deserializer<'de>>(from: D) -> Result<Cap, D::Error> {
    let text = String::deserialize(from)?;
    let cap = match text.strip_suffix('%') {
        Some(share) => share.parse().ok().filter(|it| (0.0..=100.0).contains(it)).map(Cap::Percent),
        None => text.parse().ok().map(Cap::Nodes),
    };
    cap.ok_or_else(|| D::Error::custom(format!("maxNodes must be like 5% or 12, not {text}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quarantine(json: &str) -> Result<QuarantineSettings, String> {
        format!(r#"{{"quarantine": {json}}}"#).parse().map(|it: Settings| it.quarantine)
    }

    #[test]
    fn the_cap_is_a_share_of_at_least_one_node_or_a_number() {
        let cap = |json, nodes| quarantine(json).unwrap().max_nodes.of(nodes);
        assert_eq!([3, 39, 40, 2000].map(|nodes| cap("{}", nodes)), [1, 1, 2, 100]);
        assert_eq!([r#"{"maxNodes": 7}"#, r#"{"maxNodes": "0"}"#].map(|it| cap(it, 9)), [7, 0]);
    }

    #[test]
    fn a_bad_value_is_named() {
        for (json, words) in [
            (r#"{"maxNodes": "150%"}"#, "maxNodes must be like 5%"),
            (r#"{"wait": "soon"}"#, "write a duration like"),
            (r#"{"release": "never"}"#, "quarantine.release: unknown variant `never`"),
            (r#"{"reportonly": true}"#, "unknown field `reportonly`"),
        ] {
            let error = quarantine(json).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }
}
