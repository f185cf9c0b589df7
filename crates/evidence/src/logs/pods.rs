//! What kubectl says of pods: as JSON, as YAML, or in the text of `describe`.

mod describe;
mod documents;
mod object;

use self::object::{ContainerStatus, Detail, Object, State};
use super::clock::Timestamp;
use super::input::lenient::Text;
use super::pattern::{count, regex};

/// The most pods in one file. The largest clusters have 150,000.
const MAX_PODS: usize = 1 << 18;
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
    /// `None` if there is no pod.
    fn new(file: &str, pods: Vec<Pod>) -> Option<Self> {
        (!pods.is_empty()).then(|| Self { file: file.into(), pods })
    }
}

impl Pod {
    /// `None` for another kind of object, and for a pod that is only a specification.
    fn of(object: Object) -> Option<Self> {
        let (metadata, spec, status) = (object.metadata.0?, object.spec.0, object.status.0?);
        if object.kind.get().map_or(status.phase.get().is_none(), |kind| kind != "Pod") {
            return None;
        }
        let time = |text: &Text| Timestamp::opening(text.get()?);
        let words = |reason: &Text, message: &Text| {
            [reason, message].into_iter().filter_map(Text::get).collect::<Vec<_>>().join(": ")
        };
        let condition = |kind: &str, is: &str| {
            status.conditions.iter().find(|it| it.kind.is(kind) && it.status.is(is))
        };
        let code = |end: &Detail| Some(end.exit_code.get()?.parse::<f64>().ok()? as i32);
        let ends = |state: fn(&ContainerStatus) -> Option<&State>| {
            let ends = status.container_statuses.iter().filter_map(state);
            ends.filter_map(|state| state.terminated.get())
                .max_by_key(|end| (end.reason.is("OOMKilled"), code(end) != Some(0)))
        };
        let (current, earlier) = (ends(|it| it.state.get()), ends(|it| it.last_state.get()));
        let (is_earlier, end) = (current.is_none() && earlier.is_some(), current.or(earlier));
        let containers =
            status.container_statuses.iter().chain(status.init_container_statuses.iter());
        let stuck = containers
            .filter_map(|it| it.state.get()?.waiting.get())
            .find(|it| STUCK.iter().any(|reason| it.reason.is(reason)));
        let mut at = end.and_then(|end| time(&end.finished_at));

        let (state, why) = if let Some(disruption) = condition("DisruptionTarget", "True") {
            at = time(&disruption.last_transition_time).or(at);
            (PodStatus::Evicted, words(&disruption.reason, &disruption.message))
        } else if TAKEN_AWAY.iter().any(|reason| status.reason.is(reason)) {
            (PodStatus::Evicted, words(&status.reason, &status.message))
        } else if status.phase.is("Succeeded") {
            (PodStatus::Succeeded, "Succeeded".into())
        } else if end.is_some_and(|end| end.reason.is("OOMKilled")) {
            (PodStatus::OutOfMemory, "OOMKilled".into())
        } else if metadata.deletion_timestamp.get().is_some() {
            at = at.or(time(&metadata.deletion_timestamp));
            (PodStatus::Deleted, "being deleted".into())
        } else if status.reason.is("DeadlineExceeded") {
            (PodStatus::Evicted, words(&status.reason, &status.message))
        } else if let Some(code) = end.and_then(code).filter(|code| *code != 0) {
            (PodStatus::Failed(code), format!("exited with code {code}"))
        } else if status.phase.is("Failed") {
            (PodStatus::Failed(1), words(&status.reason, &status.message))
        } else if status.phase.is("Pending") {
            let unscheduled = condition("PodScheduled", "False");
            let why = unscheduled.map(|it| words(&it.reason, &it.message));
            let why = why.or(stuck.map(|it| words(&it.reason, &it.message)));
            (PodStatus::NeverStarted, why.unwrap_or("Pending".into()))
        } else {
            (PodStatus::Running, String::new())
        };
        let gpus = spec.iter().flat_map(|spec| spec.containers.iter()).find_map(|container| {
            count(regex!(r"(\d+)"), container.resources.get()?.limits.get()?.gpus.get()?)
        });
        Some(Self {
            name: metadata.name.0?,
            node: spec.and_then(|spec| spec.node_name.0),
            gpus: gpus.filter(|gpus| *gpus > 0),
            state,
            why: crate::secrets::truncate(&why, 300),
            started: end.and_then(|end| time(&end.started_at)).or(time(&status.start_time)),
            at,
            is_earlier,
            address: status.pod_ip.0,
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
