//! One job: its coordinator and its pods, which watches and reports feed and a task acts on.

mod account;
mod driver;
mod pace;
mod plan;
mod pods;
mod roster;
mod status;

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use rankwarden_coordinator::{Coordinator, MAX_UPLOADS, Phase, Record, Rejected};
use rankwarden_protocol::{Directive, PROTOCOL_VERSION, Report, Slot};
use rankwarden_transport::{Bytes, Refusal};
use tokio::sync::Notify;

use self::account::News;
use self::roster::{Roster, Scene};
use crate::api::{NcclJob, NcclJobStatus};
use crate::evidence::{Folder, Sink};
use crate::nodes::Nodes;
use crate::pod::{PodView, trainer_index};
use crate::{lock, now, watch};

pub struct Job {
    state: Mutex<State>,
    news: Notify,
    /// The marks of recent incidents, each with a slot that has sent its files. Locked during an
    /// upload, so that no job takes more than one at a time.
    uploaded: tokio::sync::Mutex<BTreeSet<(u32, Slot)>>,
}

struct State {
    /// As last read or written.
    resource: NcclJob,
    /// The latest version of it that the watch has shown.
    seen: u64,
    coordinator: Coordinator,
    roster: Roster,
    /// The UID of the pod that last spoke for each slot.
    speakers: BTreeMap<Slot, String>,
}

impl Job {
    pub fn new(resource: NcclJob) -> Self {
        let record = resource.status.as_ref().map(status::to_record).unwrap_or_default();
        let coordinator = Coordinator::new(resource.spec.config(), record, now());
        let state = State {
            resource,
            seen: 0,
            coordinator,
            roster: Roster::default(),
            speakers: BTreeMap::new(),
        };
        Self { state: Mutex::new(state), news: Notify::new(), uploaded: Default::default() }
    }

    /// Notes that the job has changed. The watch may lag behind our own writes, so if the change is
    /// not one of those, the task reads the job itself.
    pub fn update(&self, resource: &NcclJob) {
        lock(&self.state).seen = watch::version(resource);
        self.news.notify_one();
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

    /// Takes a report from the pod with this UID.
    pub fn report(&self, uid: &str, mut report: Report) -> Result<Directive, Refusal> {
        let State { coordinator, roster, speakers, .. } = &mut *lock(&self.state);
        let pod = roster.get(uid).ok_or(Refusal::Forbidden)?;
        // A spare waits. So does a pod whose address the kubelet has yet to publish.
        let (Some(slot), Some(ip)) = (pod.slot, pod.ip) else {
            return Ok(Directive { version: PROTOCOL_VERSION, ..Directive::default() });
        };
        roster.holder(slot).filter(|holder| holder.uid == uid).ok_or(Refusal::Forbidden)?;
        for rank in &mut report.ranks {
            if std::mem::replace(&mut rank.node, pod.node.clone())
                .is_some_and(|it| Some(it) != pod.node)
            {
                return Err(Refusal::Foreign);
            }
        }
        if speakers.insert(slot, uid.into()).is_none_or(|before| before != uid) {
            coordinator.forget(slot);
        }
        coordinator.hear(slot, ip, report, now()).map_err(|rejected| match rejected {
            Rejected::Repeated => Refusal::Repeated,
            Rejected::Foreign => Refusal::Foreign,
        })?;
        self.news.notify_one();
        Ok(coordinator.directive(slot))
    }

    /// Takes the files of a recent incident from the pod with this UID, which may be on its way out.
    pub async fn upload(
        &self,
        uid: &str,
        mark: u32,
        archive: impl Future<Output = Result<Bytes, Refusal>>,
        sink: &Sink,
    ) -> Result<(), Refusal> {
        let mut uploaded = self.uploaded.lock().await;
        let (slot, folder) = {
            let State { resource, roster, .. } = &*lock(&self.state);
            let incidents = resource.status.iter().flat_map(|status| &status.incidents);
            let is_recent = |mark: u32| incidents.clone().any(|it| it.number() == mark / 2);
            uploaded.retain(|(mark, _)| is_recent(*mark));
            let has_room =
                uploaded.iter().filter(|(other, _)| *other == mark).count() < MAX_UPLOADS;
            let slot =
                roster.get(uid).and_then(|pod| pod.slot).filter(|_| is_recent(mark) && has_room);
            (slot.ok_or(Refusal::Unwanted)?, Folder::of(resource, mark / 2))
        };
        if uploaded.contains(&(mark, slot)) {
            return Err(Refusal::Repeated);
        }
        sink.put_slot(&folder, slot, archive).await?;
        uploaded.insert((mark, slot));
        Ok(())
    }
}

impl State {
    fn scene<'a>(&'a self, record: &'a Record, nodes: &'a Nodes) -> Scene<'a> {
        Scene { job: &self.resource, record, roster: &self.roster, nodes, now: now().unix }
    }

    /// Shows the coordinator the pods and their nodes, and returns the record that it proposes.
    fn decide(&mut self, nodes: &Nodes, jobs_to_blame: usize) -> Option<Record> {
        let scene = self.scene(self.coordinator.record(), nodes);
        let (losses, placement) = (scene.losses(), scene.placement());
        let Self { resource, coordinator, roster, speakers, .. } = self;
        if losses.len() == resource.spec.slots() as usize && losses.len() > 1 {
            // With every slot to fill, the order starts afresh.
            roster.last_nodes.clear();
        }
        let replaced = speakers
            .extract_if(.., |slot, uid| roster.holder(*slot).is_some_and(|pod| pod.uid != *uid));
        replaced.for_each(|(slot, _)| coordinator.forget(slot));
        coordinator.set_scene(losses, placement);
        // Sites are looked up only for a fault.
        let (program, now) = (LazyCell::new(|| program(resource)), now());
        let jobs_to_blame = LazyCell::new(|| if roster.is_spread() { jobs_to_blame } else { 0 });
        let site = |slot| {
            Some(nodes.site(
                roster.holder(slot)?.node.as_ref()?,
                &program,
                *jobs_to_blame,
                now.unix,
            ))
        };
        coordinator.decide(&site, now)
    }

    fn stored(&self) -> NcclJobStatus {
        self.resource.status.clone().unwrap_or_default()
    }

    /// The status for `record`. `trouble` is why pods cannot be made.
    fn status(
        &self,
        record: &Record,
        nodes: &Nodes,
        sink: &Sink,
        trouble: Option<&str>,
    ) -> NcclJobStatus {
        let coordinator = &self.coordinator;
        let was_starting = coordinator.record().phase == Phase::Starting
            && coordinator.record().attempt == record.attempt;
        let awaited = if was_starting { coordinator.awaited_slots(now()) } else { Vec::new() };
        let news = News {
            suspicion: coordinator
                .suspicion()
                .filter(|_| coordinator.is_stalled())
                .or(coordinator.straggler()),
            awaited: &awaited,
            trouble,
        };
        let bundle = |number| sink.locate(&Folder::of(&self.resource, number));
        account::complete(
            status::of_record(record, &self.stored(), bundle),
            &self.scene(record, nodes),
            &news,
        )
    }
}

/// What a job has in common with its resubmissions and with the other runs of a sweep. Their faults
/// count against a node as those of one job.
fn program(job: &NcclJob) -> String {
    let containers = job.spec.template.spec.as_ref().map_or(&[][..], |pod| &pod.containers);
    let trainer = containers.get(trainer_index(containers));
    format!("{:?}", (&job.metadata.namespace, trainer.map(|it| (&it.image, &it.command))))
}
