//! What a pod's label and annotations ask for. Pure.

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;
use rankwarden_coordinator::{Timeouts, Workload};
use rankwarden_protocol::parse_duration;

use crate::api::WATCH_LABEL;

const PREFIX: &str = "rankwarden.dev/";
/// Ours, and those that Kubeflow gives.
const TRAINERS: [&str; 3] = ["trainer", "pytorch", "node"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct WatchOptions {
    pub enforce: bool,
    /// The index of the container with the ranks.
    pub trainer: usize,
    pub timeouts: Timeouts,
    pub max_restarts: Option<u32>,
    pub workload: Option<Workload>,
    /// Going by the pod's spec.
    pub likely_workload: Workload,
    /// How many of the owner's pods, in the order of their indexes, make one job.
    pub pods_per_group: Option<u32>,
    /// The first annotation that is invalid, and why. Then nothing is enforced.
    pub annotation_error: Option<String>,
}

impl WatchOptions {
    /// `None` if it does not ask to be watched.
    pub fn of(pod: &Pod, gpu_resource: &str) -> Option<Self> {
        let enforce = match pod.labels().get(WATCH_LABEL)?.as_str() {
            "observe" => false,
            "enforce" => true,
            _ => return None,
        };
        let (spec, mut reader) = (pod.spec.as_ref()?, AnnotationReader { pod, error: None });
        let named = |name: &str| spec.containers.iter().position(|it| it.name == name);
        let has_gpus = |it: &Container| {
            let limits = it.resources.as_ref().and_then(|it| it.limits.as_ref());
            limits.and_then(|it| it.get(gpu_resource)).is_some_and(|count| count.0 != "0")
        };
        let trainer = reader
            .read("container", "the name of a container", named)
            .or_else(|| TRAINERS.into_iter().find_map(named))
            .or_else(|| spec.containers.iter().position(has_gpus))
            .unwrap_or(0);
        let workload = reader.read("workload", "training or serving", |word| match word {
            "training" => Some(Workload::Training),
            "serving" => Some(Workload::Serving),
            _ => None,
        });
        let is_probed = spec.containers.get(trainer).is_some_and(|it| it.readiness_probe.is_some());
        let guess = match spec.restart_policy.as_deref() {
            _ if is_probed => Workload::Serving,
            None | Some("Always") => Workload::Endless,
            Some(_) => Workload::Training,
        };
        let [stall, busy, start] = ["stall-timeout", "busy-timeout", "start-timeout"].map(|name| {
            reader.read(name, "a duration such as 90s or 2m", |text| parse_duration(text).ok())
        });
        Some(Self {
            enforce,
            trainer,
            timeouts: Timeouts { stall, busy, start, stop: None },
            max_restarts: reader.read("max-restarts", "a whole number", |text| text.parse().ok()),
            workload,
            likely_workload: guess,
            pods_per_group: reader.read("pods-per-group", "a number from 1", |text| {
                text.parse().ok().filter(|it| *it > 0)
            }),
            annotation_error: reader.error,
        })
    }
}

struct AnnotationReader<'a> {
    pod: &'a Pod,
    error: Option<String>,
}

impl AnnotationReader<'_> {
    fn read<T>(
        &mut self,
        name: &str,
        wanted: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        let text = self.pod.annotations().get(&format!("{PREFIX}{name}"))?;
        let value = parse(text.trim());
        if value.is_none() {
            let error = format!("The annotation {PREFIX}{name} must be {wanted}, not {text:.60?}.");
            self.error.get_or_insert(error);
        }
        value
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::object;

    fn options(annotations: Value, spec: Value) -> WatchOptions {
        let metadata = json!({"labels": {WATCH_LABEL: "enforce"}, "annotations": annotations});
        WatchOptions::of(&object(json!({"metadata": metadata, "spec": spec})), "gpu").unwrap()
    }

    #[test]
    fn the_ranks_are_looked_for_in_the_named_container_or_the_one_with_gpus() {
        let gpus = json!({"name": "b", "resources": {"limits": {"gpu": "8"}}});
        let trainer = |annotations, last: &str| {
            options(annotations, json!({"containers": [{"name": "a"}, gpus, {"name": last}]}))
                .trainer
        };
        let named = json!({"rankwarden.dev/container": "a"});
        assert_eq!(
            [trainer(json!({}), "c"), trainer(json!({}), "node"), trainer(named, "node")],
            [1, 2, 0]
        );
    }

    #[test]
    fn a_pod_that_never_ends_or_is_probed_may_be_a_server() {
        use Workload::{Endless, Serving, Training};
        let (plain, probed) = (json!({"name": "a"}), json!({"name": "a", "readinessProbe": {}}));
        for (word, policy, container, want) in [
            (None, "Never", &plain, Training),
            (None, "Always", &plain, Endless),
            (None, "Never", &probed, Serving),
            (Some("training"), "Always", &probed, Training),
        ] {
            let annotations =
                word.map_or(json!({}), |word| json!({"rankwarden.dev/workload": word}));
            let spec = json!({"restartPolicy": policy, "containers": [container]});
            let options = options(annotations, spec);
            assert_eq!(options.workload.unwrap_or(options.likely_workload), want);
        }
    }

    #[test]
    fn a_bad_annotation_is_named() {
        let annotations =
            json!({"rankwarden.dev/stall-timeout": "20", "rankwarden.dev/max-restarts": " 3 "});
        let options = options(annotations, json!({"containers": []}));
        assert_eq!((options.timeouts.stall, options.max_restarts), (None, Some(3)));
        assert!(
            options
                .annotation_error
                .unwrap()
                .ends_with("stall-timeout must be a duration such as 90s or 2m, not \"20\".")
        );
    }
}
