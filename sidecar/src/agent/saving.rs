//! Gathers a slot's evidence of an incident or for a dump, saves it, and queues it for the operator.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwarden_protocol::{BundleId, Cause, Process, Rank, RankEvidence, Save, ThreadStack};
use rankwarden_render::plain;

use super::bundle::{Bundle, RankFiles};
use super::dumps;
use super::observer::{Agent, Depth};
use super::rank::RankWatch;

impl Agent {
    /// Before an order is handed on, saves what stopping would destroy.
    pub(super) async fn save_evidence(&mut self, save: &Save) {
        let incident = &save.incident;
        let is_new = BundleId::of(incident) > self.saved;
        self.saved = self.saved.max(BundleId::of(incident));
        if !is_new || !self.has_ranks_of(incident.attempt) {
            return;
        }
        self.first_incident.take_if(|(attempt, _)| *attempt != incident.attempt);
        self.first_incident.get_or_insert((incident.attempt, incident.number));
        tracing::warn!("{}", rankwarden_render::incident(incident));
        // After a death the job is falling apart, and a restart should not wait.
        use Cause::{Absent, Deadlock, Frozen, GpuStuck, Link, Unknown};
        // Ranks that may yet go on are asked nothing.
        let is_stall = incident.stops_ranks()
            && matches!(
                incident.verdict.cause,
                Absent | Frozen | GpuStuck | Link | Deadlock | Unknown
            );
        if is_stall {
            self.stopping.hung.clone_from(&incident.verdict.culprit_ranks);
        }
        let threads = if is_stall { self.print_threads().await } else { BTreeMap::new() };
        self.poll(Duration::ZERO, if is_stall { Depth::FinalDump } else { Depth::Output }).await;
        let mut evidence = self.evidence(|_| true, true);
        for rank in &mut evidence {
            rank.threads = threads.get(&rank.rank).cloned().unwrap_or_default();
        }
        let may_run = |process| matches!(process, Process::Running | Process::Unknown);
        let running = evidence.iter().filter(|rank| is_stall && may_run(rank.process));
        let ask = |it: &RankEvidence| {
            let watch = &self.ranks[&it.rank];
            let uses_nccl = watch.sources_in_use().any(|it| !it.capabilities().is_on_host);
            dumps::ask(watch.dir(), it.rank, uses_nccl && watch.can_dump())
        };
        let files: Vec<_> = running.filter_map(ask).collect();
        let is_safe = dumps::may_ask_ras(evidence.iter().flat_map(|rank| &rank.comms));
        // One report covers the whole job.
        let ras = self.status.ras.filter(|_| is_safe && self.ranks.contains_key(&0));
        let ras = async { dumps::ras(ras?).await };
        let ((), ras) = tokio::join!(dumps::wait_for(&files), ras);
        self.file(save, BundleId::of(incident), evidence, ras).await;
    }

    /// Shows what the ranks that are about to be ended in their shutdown were doing, and returns it.
    async fn print_threads(&mut self) -> BTreeMap<Rank, Vec<ThreadStack>> {
        if !self.ranks.values().any(RankWatch::is_leaving) {
            return BTreeMap::new();
        }
        self.poll(Duration::ZERO, Depth::Threads).await;
        let mut all = BTreeMap::new();
        for (rank, found) in self.status.observations.iter().filter(|(_, it)| it.stack.is_some()) {
            let threads = self.scanning.secrets.redacted(&found.threads);
            tracing::warn!("{}", describe_threads(*rank, &threads));
            all.insert(*rank, threads);
        }
        all
    }

    /// Saves what can be had without the ranks feeling it.
    pub(super) async fn dump(&mut self, save: &Save) {
        let number = save.incident.number;
        let is_new = std::mem::replace(&mut self.dumped, number) != number;
        if !is_new || !self.has_ranks_of(save.incident.attempt) {
            return;
        }
        self.poll(Duration::ZERO, Depth::Stacks).await;
        let mut evidence = self.evidence(|_| true, true);
        // The stack of a rank that moves is no evidence for a verdict, but a person may want it.
        for rank in evidence.iter_mut().filter(|rank| rank.stack.is_none()) {
            if let Some(found) = self.status.observations.get(&rank.rank) {
                rank.stack = self.scanning.secrets.redacted(&found.stack);
            }
        }
        self.file(save, BundleId::dump(number), evidence, None).await;
    }

    fn has_ranks_of(&self, attempt: u32) -> bool {
        attempt == self.status.launcher.attempt && !self.ranks.is_empty()
    }

    async fn file(
        &mut self,
        Save { incident, upload }: &Save,
        id: BundleId,
        evidence: Vec<RankEvidence>,
        ras: Option<String>,
    ) {
        let files = |(rank, watch): (&Rank, &RankWatch)| {
            let output = self.status.observations.get(rank).and_then(|it| watch.output(it));
            let (dir, output) = (watch.dir().to_owned(), output.unwrap_or_default().to_owned());
            RankFiles { rank: *rank, dir, output }
        };
        let (ranks, secrets) =
            (self.ranks.iter().map(files).collect(), self.scanning.secrets.clone());
        let follows_another = self.first_incident.is_some_and(|(_, first)| first != id.number);
        let bundle = Bundle {
            id,
            incident: incident.clone(),
            follows_another,
            evidence,
            ras,
            ranks,
            secrets,
        };
        match bundle.save(&self.config.incidents).await {
            Ok(dir) => {
                tracing::info!("evidence saved in {}", dir.display());
                if let Some(queue) = self.config.uploads.as_ref().filter(|_| *upload) {
                    let _ = queue.try_send((id, dir));
                }
            }
            Err(error) => tracing::warn!(
                "cannot save evidence in {}: {error}",
                self.config.incidents.display()
            ),
        }
    }
}

fn describe_threads(rank: Rank, threads: &[ThreadStack]) -> String {
    let mut text = format!("threads of rank {rank}, innermost call first:");
    for thread in threads.iter().filter(|thread| !thread.frames.is_empty()) {
        text += &format!("\n    {}:", plain(&thread.name));
        text.extend(thread.frames.iter().map(|it| format!("\n      {}", plain(&it.to_string()))));
    }
    if threads.iter().all(|thread| thread.frames.is_empty()) {
        text += " no Python stack could be read";
    }
    text
}
