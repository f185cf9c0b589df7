//! One job: its coordinator and its pods, which watches and reports feed and a task acts on.

mod driver;

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex};
use std::time::{Instant, SystemTime};

use rankwarden_coordinator::{Coordinator, Now, Phase, Record};
use rankwarden_protocol::{Directive, Report, Slot, rank_ranges};
use tokio::sync::Notify;

use crate::api::{NcclJob, NcclJobStatus};
use crate::registry::lock;
use crate::roster::{Changes, PodView, Roster};
use crate::status;

pub struct Job {
    state: Mutex<State>,
    news: Notify,
}

struct State {
    /// As last read or written.
    resource: NcclJob,
    coordinator: Coordinator,
    roster: Roster,
    /// The UID of the pod that last spoke for each slot.
    speakers: BTreeMap<Slot, String>,
}

impl Job {
    pub fn new(resource: NcclJob) -> Self {
        let record = resource.status.as_ref().map(status::to_record).unwrap_or_default();
        let coordinator = Coordinator::new(resource.spec.config(), record, now());
        let state =
            State { resource, coordinator, roster: Roster::default(), speakers: BTreeMap::new() };
        Self { state: Mutex::new(state), news: Notify::new() }
    }

    /// Takes an edited spec. The watch may lag behind our own writes, so nothing else is taken from it.
    pub fn update(&self, resource: NcclJob) {
        let mut state = lock(&self.state);
        if resource.metadata.generation > state.resource.metadata.generation {
            state.coordinator.configure(resource.spec.config());
            (state.resource.spec, state.resource.metadata.generation) =
                (resource.spec, resource.metadata.generation);
        }
    }

    pub fn set_pod(&self, pod: PodView) {
        let mut state = lock(&self.state);
        // An owner reference does not reach across namespaces.
        if state.resource.metadata.namespace.as_ref() == Some(&pod.namespace) {
            state.roster.insert(pod);
            self.news.notify_one();
        }
    }

    pub fn remove_pod(&self, uid: &str) {
        lock(&self.state).roster.remove(uid);
        self.news.notify_one();
    }

    /// Takes a report, if the pod with this UID holds a slot.
    pub fn report(&self, uid: &str, report: Report) -> Option<Directive> {
        let mut state = lock(&self.state);
        let slot = state.roster.get(uid)?.slot;
        let ip = state.roster.holder(slot).filter(|holder| holder.uid == uid)?.ip;
        // The kubelet can take a moment to publish the address of a pod that already runs.
        let Some(ip) = ip else { return Some(Directive::default()) };
        if state.speakers.insert(slot, uid.into()).is_none_or(|before| before != uid) {
            state.coordinator.forget(slot);
        }
        state.coordinator.hear(slot, ip, report, now());
        self.news.notify_one();
        Some(state.coordinator.directive(slot))
    }
}

impl State {
    fn slots(&self) -> u32 {
        self.resource.spec.config().slots
    }

    /// Shows the coordinator the pods, and returns the record that it proposes.
    fn decide(&mut self) -> Record {
        let Self { coordinator, roster, speakers, .. } = self;
        let replaced = speakers
            .extract_if(.., |slot, uid| roster.holder(*slot).is_some_and(|pod| pod.uid != *uid));
        replaced.for_each(|(slot, _)| coordinator.forget(slot));
        self.coordinator.set_lost(self.roster.losses(self.slots(), self.coordinator.record()));
        self.coordinator.decide(now()).unwrap_or_else(|| self.coordinator.record().clone())
    }

    fn changes(&self) -> Changes {
        self.roster.changes(
            self.slots(),
            self.coordinator.record(),
            &self.coordinator.overdue_slots(now()),
        )
    }

    fn stored(&self) -> NcclJobStatus {
        self.resource.status.clone().unwrap_or_default()
    }

    /// The status for `record`. `trouble` is why pods cannot be made.
    fn status(&self, record: &Record, trouble: Option<&str>) -> NcclJobStatus {
        let suspicion = self.coordinator.suspicion().or(self.coordinator.straggler());
        let suspicion = suspicion.filter(|_| record.phase == Phase::Running);
        let incident = record
            .incident
            .as_ref()
            .map(|incident| format!("{} {}", incident.verdict.summary, incident.decision));
        let message = match (record.phase, trouble) {
            (Phase::Starting | Phase::Failed, Some(trouble)) => {
                format!("Cannot create pods: {trouble}")
            }
            (Phase::Starting, None) => self.awaited(),
            (Phase::Running, _) => {
                suspicion.map_or("The ranks are running.".into(), |verdict| verdict.summary.clone())
            }
            (Phase::Stopping | Phase::Failed, _) => incident.unwrap_or_default(),
            (Phase::Succeeded, _) => "Every rank finished.".into(),
        };
        status::of_record(record, &self.stored(), suspicion, &message)
    }

    fn awaited(&self) -> String {
        let slots = self.coordinator.awaited_slots(now());
        let mut pods = slots.iter().filter_map(|slot| self.roster.holder(*slot));
        let reason = pods.find_map(|pod| {
            Some(format!(" {}: {}", pod.name, pod.pending.as_ref().filter(|why| !why.is_empty())?))
        });
        match &slots[..] {
            [] => "Starting the ranks.".into(),
            slots => format!(
                "Waiting for the pods of slots {}.{}",
                rank_ranges(slots),
                reason.unwrap_or_default()
            ),
        }
    }
}

fn now() -> Now {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    Now {
        monotonic: START.elapsed(),
        unix: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
    }
}
