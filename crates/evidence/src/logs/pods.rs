//! What `kubectl get pods -o json` says.

use serde_json::Value;

use super::clock::Timestamp;
use super::pattern::{count, regex};

/// Reasons for a waiting container that do not go away by themselves.
const STUCK: [&str; 5] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CreateContainerError",
];
const TAKEN_AWAY: [&str; 6] =
    ["Evicted", "Preempting", "NodeLost", "Shutdown", "NodeShutdown", "Terminated"];

#[derive(Debug)]
pub struct PodList {
    pub file: String,
    pub pods: Vec<Pod>,
}

#[derive(Debug)]
pub struct Pod {
    pub name: String,
    pub node: Option<String>,
    pub address: Option<String>,
    /// How many GPUs it asks for.
    pub gpus: Option<u32>,
    pub state: PodStatus,
    /// Kubernetes' reason and message for that state.
    pub why: String,
    pub started: Option<Timestamp>,
    /// When it came into that state.
    pub at: Option<Timestamp>,
    /// Whether the state is that of a container that has been started again since.
    pub is_earlier: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodStatus {
    Running,
    NeverStarted,
    Succeeded,
    Failed(i32),
    OutOfMemory,
    Evicted,
    Deleted,
}

impl PodList {
    /// `None` if the document holds no pod.
    pub fn parse(file: &str, document: &Value) -> Option<Self> {
        let items =
            document["items"].as_array().map_or(std::slice::from_ref(document), Vec::as_slice);
        let pods: Vec<_> = items.iter().filter_map(Pod::parse).collect();
        (!pods.is_empty()).then(|| Self { file: file.into(), pods })
    }
}

impl Pod {
    fn parse(pod: &Value) -> Option<Self> {
        let (status, spec) = (&pod["status"], &pod["spec"]);
        if pod["kind"].as_str().map_or(!status["phase"].is_string(), |kind| kind != "Pod") {
            return None;
        }
        let time = |value: &Value| Timestamp::opening(value.as_str()?);
        let words = |value: &Value| {
            let parts = ["reason", "message"].map(|key| value[key].as_str());
            parts.into_iter().flatten().collect::<Vec<_>>().join(": ")
        };
        let condition = |kind: &str, is: &str| {
            list(&status["conditions"]).find(|it| it["type"] == kind && it["status"] == is)
        };
        let ends = |key: &'static str| {
            let ends = list(&status["containerStatuses"]).map(move |it| &it[key]["terminated"]);
            ends.filter(|end| end.is_object())
                .max_by_key(|end| (end["reason"] == "OOMKilled", end["exitCode"] != 0))
        };
        let is_earlier = ends("state").is_none() && ends("lastState").is_some();
        let end = ends("state").or(ends("lastState")).unwrap_or(&Value::Null);
        let waits =
            list(&status["containerStatuses"]).chain(list(&status["initContainerStatuses"]));
        let stuck = waits
            .map(|it| &it["state"]["waiting"])
            .find(|it| STUCK.iter().any(|reason| it["reason"] == *reason));
        let code =
            end["exitCode"].to_string().trim_matches('"').parse::<f64>().ok().map(|it| it as i32);
        let mut at = time(&end["finishedAt"]);

        let (state, why) = if let Some(disruption) = condition("DisruptionTarget", "True") {
            at = time(&disruption["lastTransitionTime"]).or(at);
            (PodStatus::Evicted, words(disruption))
        } else if TAKEN_AWAY.iter().any(|reason| status["reason"] == *reason) {
            (PodStatus::Evicted, words(status))
        } else if status["phase"] == "Succeeded" {
            (PodStatus::Succeeded, "Succeeded".into())
        } else if end["reason"] == "OOMKilled" {
            (PodStatus::OutOfMemory, "OOMKilled".into())
        } else if let Some(deadline) = time(&pod["metadata"]["deletionTimestamp"]) {
            at = at.or(Some(deadline));
            (PodStatus::Deleted, "being deleted".into())
        } else if let Some(code) = code.filter(|code| *code != 0) {
            (PodStatus::Failed(code), format!("exited with code {code}"))
        } else if status["phase"] == "Pending" {
            let why = condition("PodScheduled", "False").or(stuck);
            (PodStatus::NeverStarted, why.map_or("Pending".into(), words))
        } else {
            (PodStatus::Running, String::new())
        };
        let gpus = list(&spec["containers"]).find_map(|container| {
            count(regex!(r"(\d+)"), &container["resources"]["limits"]["nvidia.com/gpu"].to_string())
        });
        Some(Self {
            name: pod["metadata"]["name"].as_str()?.into(),
            node: spec["nodeName"].as_str().map(Into::into),
            address: status["podIP"].as_str().map(Into::into),
            gpus: gpus.filter(|gpus| *gpus > 0),
            state,
            why: crate::secrets::truncate(&why, 300),
            started: time(&end["startedAt"]).or(time(&status["startTime"])),
            at,
            is_earlier,
        })
    }

    /// Its job's name, and its place among that job's pods: a master comes before the workers.
    pub fn place(&self) -> (&str, bool, u32) {
        let numbered = regex!(r"^(.*?)(-master|-worker)?-(\d{1,6})(?:-[a-z\d]{5})?$");
        numbered.captures(&self.name).map_or((&self.name, true, 0), |found| {
            let is_worker = found.get(2).is_none_or(|role| role.as_str() != "-master");
            (&self.name[..found[1].len()], is_worker, found[3].parse().unwrap_or(0))
        })
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
