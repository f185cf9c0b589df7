//! The resources of the containers that are added to another owner's pod. Pure.
//!
//! Its owner has sized quotas and queues for the pod as it was, so ours ask for the least that the
//! namespace allows. As a rule that is nothing.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{
    LimitRange, LimitRangeItem, Pod, PodSpec, ResourceQuota, ResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;

use crate::kueue::WORKLOAD_ANNOTATION;

type Amounts = BTreeMap<String, Quantity>;

/// What makes a pod Guaranteed, and what a quota demands of every container.
const COMPUTE: [&str; 2] = ["cpu", "memory"];

/// What a namespace demands of pods.
#[derive(Debug, Default)]
pub struct NamespaceLimits {
    pub ranges: Vec<LimitRange>,
    pub quotas: Vec<ResourceQuota>,
}

impl NamespaceLimits {
    /// `usual` are the resources that an agent works well with, and the job has so many `pods`.
    /// The error says why it can have none.
    pub fn resources(
        &self,
        pod: &Pod,
        usual: &ResourceRequirements,
        pods: u32,
    ) -> Result<ResourceRequirements, String> {
        let spec = pod.spec.as_ref().ok_or("it has no spec")?;
        let (least, guaranteed) = (self.least(spec, usual), self.guaranteed(usual));
        let choices = match is_guaranteed(spec) {
            // Only a Guaranteed pod can have CPUs to itself.
            true if has_whole_cpus(spec) => vec![guaranteed],
            true if !pod.annotations().contains_key(WORKLOAD_ANNOTATION) => vec![guaranteed, least],
            _ => vec![least],
        };
        let mut refusal = String::new();
        for ours in choices {
            let Some(quota) = self.quotas.iter().find(|it| !leaves_room(it, spec, &ours, pods))
            else {
                return Ok(ours);
            };
            let amounts =
                ours.requests.iter().flatten().map(|(name, it)| format!("{name} {}", it.0));
            refusal = format!(
                "the ResourceQuota {} is too small to give each of the job's pods an agent, \
                 which needs {}",
                quota.name_any(),
                amounts.collect::<Vec<_>>().join(" and ")
            );
        }
        Err(refusal)
    }

    fn of_containers(&self) -> impl Iterator<Item = &LimitRangeItem> {
        let items = self.ranges.iter().flat_map(|it| it.spec.iter().flat_map(|it| &it.limits));
        items.filter(|it| it.type_ == "Container")
    }

    fn bounds(&self, name: &str, field: fn(&LimitRangeItem) -> &Option<Amounts>) -> Vec<f64> {
        self.of_containers().filter_map(|it| amount(field(it), name)).collect()
    }

    fn clamp(&self, name: &str, value: f64) -> f64 {
        let below_max = self.bounds(name, |it| &it.max).into_iter().fold(value, f64::min);
        self.bounds(name, |it| &it.min).into_iter().fold(below_max, f64::max)
    }

    /// An explicit zero satisfies a quota, and keeps a LimitRange's defaults away. A limit of zero is none.
    fn least(&self, spec: &PodSpec, usual: &ResourceRequirements) -> ResourceRequirements {
        let defaults = self.of_containers().flat_map(|it| [&it.default, &it.default_request]);
        let mut names: BTreeSet<_> =
            defaults.flatten().flat_map(|it| it.keys()).map(String::as_str).collect();
        names
            .extend(COMPUTE.iter().filter(|_| !self.quotas.is_empty() && spec.resources.is_none()));
        resources(names.into_iter().map(|name| {
            let ratio =
                self.bounds(name, |it| &it.max_limit_request_ratio).into_iter().reduce(f64::min);
            let min = self.clamp(name, 0.0);
            if min == 0.0 && ratio.is_none() {
                return (name, 0.0, 0.0);
            }
            let most = self.bounds(name, |it| &it.default).into_iter().fold(min, f64::max);
            let limit = self.clamp(name, amount(&usual.limits, name).unwrap_or(most));
            (name, ratio.map_or(min, |ratio| min.max(limit / ratio)), limit)
        }))
    }

    fn guaranteed(&self, usual: &ResourceRequirements) -> ResourceRequirements {
        let mut all = self.least(&PodSpec::default(), usual);
        for name in COMPUTE {
            let wanted = amount(&usual.limits, name).or(amount(&usual.requests, name));
            let value = quantity(name, self.clamp(name, wanted.unwrap_or(0.0)));
            for amounts in [&mut all.requests, &mut all.limits] {
                amounts.get_or_insert_default().insert(name.into(), value.clone());
            }
        }
        all
    }
}

/// From each resource's name, request and limit.
fn resources<'a>(all: impl Iterator<Item = (&'a str, f64, f64)>) -> ResourceRequirements {
    let mut made = ResourceRequirements::default();
    for (name, request, limit) in all {
        made.requests.get_or_insert_default().insert(name.into(), quantity(name, request));
        made.limits.get_or_insert_default().insert(name.into(), quantity(name, limit));
    }
    made
}

/// Whether the quota still holds a job of this many `pods`, or as many as it does without our
/// containers. The job's later pods could not be saved by leaving the agent out. What is in use does not
/// count, so that all of them get the same answer.
fn leaves_room(
    quota: &ResourceQuota,
    spec: &PodSpec,
    ours: &ResourceRequirements,
    pods: u32,
) -> bool {
    let hard = quota.spec.as_ref().and_then(|it| it.hard.clone());
    let room = |extra: Option<&ResourceRequirements>| {
        let of_key = |key: &String| {
            let is_limit = key.starts_with("limits.");
            let name = key.trim_start_matches("limits.").trim_start_matches("requests.");
            let of = |it: &ResourceRequirements| {
                amount(if is_limit { &it.limits } else { &it.requests }, name)
            };
            let sidecars =
                spec.init_containers.iter().flatten().filter(|it| it.restart_policy.is_some());
            let theirs = spec.containers.iter().chain(sidecars).flat_map(|it| &it.resources);
            let need = if name == "pods" { 1.0 } else { theirs.chain(extra).filter_map(of).sum() };
            let free = amount(&hard, key)?;
            (need > 0.0).then(|| (free / need + 1e-9).floor())
        };
        hard.iter().flat_map(|it| it.keys()).filter_map(of_key).fold(f64::INFINITY, f64::min)
    };
    room(Some(ours)) >= room(None).min(pods.into())
}

/// A pod that is sized as a whole keeps its class whatever is added.
fn is_guaranteed(spec: &PodSpec) -> bool {
    let mut containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let is_fixed = |it: &ResourceRequirements, name| {
        let limit = amount(&it.limits, name).filter(|limit| *limit > 0.0);
        limit.is_some() && limit == amount(&it.requests, name).or(limit)
    };
    spec.resources.is_none()
        && containers.all(|it| {
            it.resources.as_ref().is_some_and(|it| COMPUTE.iter().all(|name| is_fixed(it, name)))
        })
}

fn has_whole_cpus(spec: &PodSpec) -> bool {
    let cpus =
        spec.containers.iter().filter_map(|it| amount(&it.resources.as_ref()?.limits, "cpu"));
    cpus.into_iter().any(|count| count.fract() == 0.0)
}

fn amount(amounts: &Option<Amounts>, name: &str) -> Option<f64> {
    let text = &amounts.as_ref()?.get(name)?.0;
    let number = text.trim_end_matches(char::is_alphabetic);
    let scale = match &text[number.len()..] {
        "" => 1.0,
        "m" => return Some(number.parse::<f64>().ok()? / 1e3),
        "u" => 1e-6,
        "n" => 1e-9,
        suffix => {
            let base: f64 = if suffix.ends_with('i') { 1024.0 } else { 1000.0 };
            base.powi("KMGTPE".find(suffix[..1].to_uppercase().as_str())? as i32 + 1)
        }
    };
    Some(number.parse::<f64>().ok()? * scale)
}

/// Rounded up.
fn quantity(name: &str, value: f64) -> Quantity {
    const MEBIBYTE: f64 = 1024.0 * 1024.0;
    Quantity(match name {
        _ if value == 0.0 => "0".into(),
        "cpu" => format!("{}m", (value * 1e3 - 1e-6).ceil()),
        _ if value % MEBIBYTE == 0.0 => format!("{}Mi", value / MEBIBYTE),
        _ => value.ceil().to_string(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::object;

    /// Our requests and limits, for a trainer with `theirs` and a namespace with these.
    fn sized(theirs: &Value, range: Value, hard: Value) -> Result<String, String> {
        let mut limits = NamespaceLimits::default();
        let item = Some(range).filter(Value::is_object).map(|mut it| {
            it["type"] = "Container".into();
            object(json!({"spec": {"limits": [it]}}))
        });
        limits.ranges.extend(item);
        limits.quotas.extend(hard.is_object().then(|| object(json!({"spec": {"hard": hard}}))));
        let pod = object(json!({"spec": {"containers": [{"name": "a", "resources": theirs}]}}));
        let usual = json!({"cpu": "200m", "memory": "256Mi"});
        let ours =
            limits.resources(&pod, &object(json!({"requests": usual, "limits": usual})), 2)?;
        let all =
            [ours.requests, ours.limits].into_iter().flatten().flat_map(BTreeMap::into_values);
        Ok(all.map(|it| it.0).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn we_ask_for_the_least_that_the_namespace_allows_and_keep_a_pod_guaranteed() {
        let both = |cpu: &str| json!({"cpu": cpu, "memory": "1Gi"});
        let burstable = json!({"requests": both("2")});
        let [whole, part] =
            ["2", "1500m"].map(|it| json!({"requests": both(it), "limits": both(it)}));
        let (none, usual) = (Value::Null, "200m 256Mi 200m 256Mi");
        let exact = |cpu: &str| json!({"requests.cpu": cpu, "limits.memory": "2Gi"});
        let with_min = json!({"min": {"cpu": "50m"}, "default": {"cpu": "4"}});
        let with_ratio = json!({"maxLimitRequestRatio": {"cpu": "4"}, "default": {"cpu": "4"}});
        for (case, theirs, range, hard, want) in [
            ("no rules", &burstable, &none, none.clone(), Some("")),
            ("an exact quota", &burstable, &none, exact("4"), Some("0 0 0 0")),
            ("defaults", &burstable, &json!({"default": both("4")}), none.clone(), Some("0 0 0 0")),
            ("a minimum", &burstable, &with_min, none.clone(), Some("50m 200m")),
            ("a ratio", &burstable, &with_ratio, none.clone(), Some("50m 200m")),
            ("a minimum and an exact quota", &burstable, &with_min, exact("4"), None),
            ("Guaranteed", &whole, &none, none.clone(), Some(usual)),
            (
                "a high minimum",
                &whole,
                &json!({"min": both("1")}),
                none.clone(),
                Some("1000m 1024Mi 1000m 1024Mi"),
            ),
            ("room in the quota", &whole, &none, json!({"cpu": "1k"}), Some(usual)),
            ("room for the first of two", &whole, &none, exact("4"), None),
            ("the same without whole CPUs", &part, &none, exact("3"), Some("0 0 0 0")),
        ] {
            assert_eq!(sized(theirs, range.clone(), hard).ok().as_deref(), want, "{case}");
        }
    }
}
