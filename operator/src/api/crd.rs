//! The CustomResourceDefinitions: the types' schema, with the rules that refuse a spec which cannot work.

use kube::CustomResourceExt;
use rankwarden_protocol::MAX_RANKS;
use serde_json::{Value, json};

use super::recovery::{NEEDS_STRAGGLER, STRAGGLER_RULE};
use super::{CAUSES, Incident, NcclJob, NodeQuarantine, WatchedJob};

const ROOT: &str = "/spec/versions/0/schema/openAPIV3Schema";
const DURATION: &str = "^([0-9]{1,5}(ms|s|m|h)){1,4}$";

/// Each CRD's file name, and its YAML.
pub fn crds() -> [(&'static str, String); 4] {
    [
        ("incidents.yaml", yaml(&json!(Incident::crd()))),
        ("nccljobs.yaml", yaml(&job())),
        ("nodequarantines.yaml", yaml(&json!(NodeQuarantine::crd()))),
        ("watchedjobs.yaml", yaml(&json!(WatchedJob::crd()))),
    ]
}

fn yaml(crd: &Value) -> String {
    // Kubernetes reads YAML 1.1, in which a bare `off` is a boolean.
    let yaml = serde_yaml::to_string(crd).expect("JSON is YAML").replace("- off\n", "- 'off'\n");
    format!("# Generated from operator/src/api by `rankwarden crd`. Do not edit.\n{yaml}")
}

fn job() -> Value {
    let mut crd = json!(NcclJob::crd());
    add_rules(&mut crd);
    // The cost of a rule is reckoned from the sizes that the schema allows.
    for list in ["containers", "initContainers", "volumes"] {
        let list = schema(&mut crd, &format!("spec.template.spec.{list}"));
        list["maxItems"] = 256.into();
        list["items"]["properties"]["name"]["maxLength"] = 63.into();
    }
    // With them the CRD would not fit into the annotation that `kubectl apply` keeps.
    drop_descriptions(&mut schema(&mut crd, "spec.template")["properties"]);
    schema(&mut crd, "spec.recovery.rules.*.causes.*")["enum"] = json!(CAUSES);
    crd
}

fn add_rules(crd: &mut Value) {
    let trainer = "self.containers.exists(c, c.name == 'trainer') ? self.containers.filter(c, c.name == 'trainer') : [self.containers[0]]";
    let unreserved = |list: &str| {
        format!("(!has(self.{list}) || self.{list}.all(x, !x.name.startsWith('rankwarden')))")
    };
    let is_duration = |text: &str| format!("{text}.matches('{DURATION}')");
    let duration = format!("{} && duration(self) > duration('0s')", is_duration("self"));
    let bad_duration = "must be a duration above zero, such as 500ms, 90s, 2m or 1h30m";
    let fixed = "cannot be changed; delete the job and apply it again";
    let pod = "spec.template.spec";
    let for_straggler = "(has(self.causes) && 'straggler' in self.causes)";
    let rules: [(&str, &str, &str); _] = [
        (
            "",
            "size(self.metadata.name) <= 48",
            "the name must have at most 48 characters, to leave room in the names of pods",
        ),
        (
            "spec",
            &format!("self.replicas * self.ranksPerPod <= {MAX_RANKS}"),
            &format!("a job can have at most {MAX_RANKS} ranks"),
        ),
        (
            "spec",
            "!has(self.minReplicas) || self.minReplicas <= self.replicas",
            "minReplicas cannot be greater than replicas",
        ),
        ("spec", "!has(self.resize) || has(self.minReplicas)", "resize needs minReplicas"),
        (
            "spec",
            "!has(self.minReplicas) || !has(self.resize) || !has(self.resize.step) || (self.replicas - self.minReplicas) % self.resize.step == 0",
            "replicas must be minReplicas plus a multiple of resize.step",
        ),
        (
            "spec",
            "has(self.minReplicas) == has(oldSelf.minReplicas)",
            "minReplicas can be changed, but not added or removed",
        ),
        ("spec.resize.shrinkAfter", &duration, bad_duration),
        ("spec.resize.growAfter", &duration, bad_duration),
        ("spec.recovery.nodeCheck.timeout", &duration, bad_duration),
        ("spec.recovery.rules.*.slowFor", &duration, bad_duration),
        (
            "spec.recovery.rules.*",
            &format!("{for_straggler} || !has(self.lostPercent) && !has(self.slowFor)"),
            NEEDS_STRAGGLER,
        ),
        (
            "spec.recovery.rules.*",
            &format!(
                "!{for_straggler} || size(self.causes) == 1 && self.action in ['restart', 'quarantine'] && !has(self.exitCodes) && !has(self.free)"
            ),
            STRAGGLER_RULE,
        ),
        ("spec.replicas", "self == oldSelf", fixed),
        ("spec.ranksPerPod", "self == oldSelf", fixed),
        ("spec.template", "self == oldSelf", fixed),
        ("spec.watch.stallTimeout", &duration, bad_duration),
        ("spec.watch.busyTimeout", &duration, bad_duration),
        ("spec.watch.startTimeout", &duration, bad_duration),
        ("spec.recovery.backoff", &duration, bad_duration),
        ("spec.recovery.maxBackoff", &duration, bad_duration),
        ("spec.recovery.stopTimeout", &duration, bad_duration),
        ("spec.recovery.rules.*.holdFor", &duration, bad_duration),
        (
            "spec.recovery.rules.*",
            "!has(self.holdFor) || self.action == 'hold'",
            "holdFor needs the action hold",
        ),
        (
            "spec.recovery.rules.*",
            "!has(self.free) || self.action in ['restart', 'quarantine']",
            "free needs the action restart or quarantine",
        ),
        (
            "spec.watch",
            &format!(
                "!has(self.stallTimeout) || !has(self.busyTimeout) || !{} || !{} || duration(self.stallTimeout) <= duration(self.busyTimeout)",
                is_duration("self.stallTimeout"),
                is_duration("self.busyTimeout")
            ),
            "stallTimeout cannot be longer than busyTimeout",
        ),
        (
            "spec.template",
            "has(self.spec) && size(self.spec.containers) > 0",
            "needs a spec with at least one container",
        ),
        (
            pod,
            &format!(
                "size(self.containers) == 0 || ({trainer}).all(c, has(c.command) && size(c.command) > 0)"
            ),
            "the trainer needs a command: the launcher runs it once for each rank, and cannot see the image's entrypoint",
        ),
        (
            pod,
            &format!(
                "size(self.containers) == 0 || ({trainer}).all(c, !has(c.restartPolicy) || c.restartPolicy == 'Never')"
            ),
            "the trainer cannot have a restartPolicy: rankwarden restarts the ranks itself",
        ),
        (
            pod,
            "self.containers.all(c, has(c.image) && c.image != '')",
            "every container needs an image",
        ),
        (
            pod,
            "!has(self.restartPolicy) || self.restartPolicy == 'Never'",
            "restartPolicy must be Never or left out: rankwarden restarts the ranks itself",
        ),
        (
            pod,
            "!has(self.activeDeadlineSeconds)",
            "activeDeadlineSeconds cannot be set on the pods: one that reached it would only be replaced; set spec.activeDeadlineSeconds",
        ),
        (
            pod,
            &["containers", "initContainers", "volumes"].map(unreserved).join(" && "),
            "names of containers and volumes that start with 'rankwarden' are reserved",
        ),
    ];
    for (path, rule, message) in rules {
        let rules = &mut schema(crd, path)["x-kubernetes-validations"];
        let added = json!({"rule": rule, "message": message});
        *rules = rules.as_array().into_iter().flatten().cloned().chain([added]).collect();
    }
}

/// The schema of the field at a dotted path, in which `*` is a list's items.
fn schema<'a>(crd: &'a mut Value, path: &str) -> &'a mut Value {
    let fields: String =
        path.split_terminator('.').map(|field| format!("/properties/{field}")).collect();
    crd.pointer_mut(&format!("{ROOT}{}", fields.replace("/properties/*", "/items")))
        .unwrap_or_else(|| panic!("the schema has no {path}"))
}

fn drop_descriptions(schema: &mut Value) {
    match schema {
        Value::Object(fields) => {
            fields.retain(|name, value| !(name == "description" && value.is_string()));
            fields.values_mut().for_each(drop_descriptions);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_descriptions),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use rankwarden_protocol::Cause;

    #[test]
    fn the_committed_copies_are_current() {
        for (name, yaml) in super::crds() {
            for folder in ["../crds", "../charts/rankwarden/crds"] {
                let current = std::fs::read_to_string(format!("{folder}/{name}")).unwrap() == yaml;
                assert!(current, "run `cargo run -- crd crds charts/rankwarden/crds`");
            }
        }
    }

    #[test]
    fn each_cause_that_a_rule_can_name_is_one() {
        for name in super::CAUSES {
            assert_eq!(crate::api::word::<Cause>(name).to_string(), name);
        }
    }
}
