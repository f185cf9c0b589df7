//! The phases of a job, and the moves between them.

use std::collections::BTreeMap;
use std::mem::take;
use std::net::IpAddr;
use std::time::Duration;

use rankwarden_protocol::{
    DiscoveredRanks, PROTOCOL_VERSION, Rank, RankEvidence, Report, Slot, Verdict, Version,
};

use crate::attempt::AttemptMonitor;
use crate::cluster::{ClusterState, Loss, OwnerSummary, Placement, PodSummary};
use crate::config::Config;
use crate::membership::Membership;
use crate::nodes::NodeInfo;
use crate::pauses::Pauses;
use crate::record::{Phase, Reason, Record};
use crate::search::{Conclusion, Runner};
use crate::slots::{Rejected, SlotReport, Slots};
use crate::spares::{FIRST_SPARE, SpareTests};
use crate::stats::AttemptStats;
use crate::timing::{Now, REPORT_TTL};
use crate::view::View;
use crate::{attached, choose_members};

/// One job's coordinator.
#[derive(Debug)]
pub struct Coordinator {
    pub(crate) config: Config,
    pub(crate) record: Record,
    pub(crate) slots: Slots,
    pub(crate) spares: Slots,
    pub(crate) cluster: ClusterState,
    /// As of the last decision. Reports only note that it may have changed.
    pub(crate) membership: Membership,
    pub(crate) attempt: AttemptMonitor,
    pub(crate) pauses: Pauses,
    /// The tests of the nodes, or of the spares, that are under way.
    pub(crate) search: Option<Runner>,
    /// What they have found, until that is stored.
    pub(crate) conclusion: Option<Conclusion>,
    pub(crate) spare_tests: SpareTests,
    /// Since when the barrier has had enough slots for the smallest size.
    pub(crate) enough_since: Option<Duration>,
    pub(crate) created_at: Duration,
    pub(crate) phase_since: Duration,
    /// Since when, in this phase, every slot has had a node.
    pub(crate) placed_since: Duration,
    /// When a slot last delayed its stop for a checkpoint.
    pub(crate) checkpoint_awaited_at: Duration,
    pub(crate) decided_at: Now,
}

impl Coordinator {
    /// Takes up a job where `record` left it.
    pub fn new(config: Config, record: Record, now: Now) -> Self {
        let mut coordinator = Self {
            config,
            pauses: Pauses::knowing(record.history.longest_pause, now.monotonic),
            record,
            slots: Slots::default(),
            spares: Slots::default(),
            search: None,
            conclusion: None,
            spare_tests: SpareTests::default(),
            enough_since: None,
            cluster: ClusterState::default(),
            membership: Membership::default(),
            attempt: AttemptMonitor::default(),
            created_at: now.monotonic,
            phase_since: now.monotonic,
            placed_since: now.monotonic,
            checkpoint_awaited_at: now.monotonic,
            decided_at: now,
        };
        coordinator.rebuild_membership(now);
        coordinator
    }

    /// Applies an edit.
    pub fn configure(&mut self, config: Config) {
        let shape = |it: &Config| (it.slots, it.ranks_per_slot, it.recovery.is_by_owner());
        let old = std::mem::replace(&mut self.config, config);
        if shape(&old) != shape(&self.config) {
            // Those reports were checked against another plan.
            self.slots = Slots::default();
            self.rebuild_membership(self.decided_at);
        }
    }

    /// Takes a slot's report. `address` is where its launcher can be reached, if it has one. A report
    /// that is rejected changes nothing. A pod without a slot reports under a number from [`FIRST_SPARE`].
    pub fn handle_report(
        &mut self,
        slot: Slot,
        address: Option<IpAddr>,
        mut report: Report,
        now: Now,
    ) -> Result<(), Rejected> {
        let is_by_owner = self.config.recovery.is_by_owner();
        if slot >= FIRST_SPARE && !is_by_owner {
            return self.spares.insert(slot, Some(0..0), address, report, now.monotonic);
        }
        if slot >= self.config.slots && !is_by_owner {
            return Err(Rejected::Foreign);
        }
        let mut planned = self.view(now).planned_ranks(slot);
        // Where the size can change, only the ranks of the running attempt have known numbers.
        let is_current = report.launcher.is_some_and(|it| it.attempt == self.record.attempt)
            && self.record.master.is_some();
        if self.config.size.is_some() && !(is_current && planned.is_some()) {
            (planned, report.ranks, report.discovered) = (Some(0..0), Vec::new(), None);
        }
        if planned.is_none() && report.version != PROTOCOL_VERSION {
            // The world size is not in the stable part, and its ranks' exits must still count.
            let least = report.ranks.iter().map(|it| it.rank.saturating_add(1));
            let world_size = least.chain(self.record.world_size).max().unwrap_or(0);
            report.discovered = Some(DiscoveredRanks { world_size, ..Default::default() });
        }
        self.slots.insert(slot, planned, address, report, now.monotonic)
    }

    /// Whether a report since the last call may call for a decision at once. Stalls and mismatches
    /// do not count, as only a diagnosis finds them.
    pub fn take_changes(&mut self) -> bool {
        take(&mut self.slots.has_changes) | take(&mut self.spares.has_changes)
    }

    /// Forgets what a slot has said, because another pod now holds it.
    pub fn forget(&mut self, slot: Slot) {
        self.slots.remove(slot);
        self.spares.remove(slot);
        self.spare_tests.tested_at.remove(&slot);
    }

    /// Says which slots are lost at present, and whether the others have nodes.
    pub fn set_slot_status(&mut self, lost: BTreeMap<Slot, Loss>, placement: Placement) {
        (self.cluster.all_lost, self.cluster.placement) = (lost, placement);
        self.select_losses();
    }

    /// The loss of a slot that is left out is no fault of the attempt.
    fn select_losses(&mut self) {
        let (view, mut lost) = (self.view(self.decided_at), self.cluster.all_lost.clone());
        lost.retain(|slot, _| !view.is_left_out(*slot));
        self.cluster.lost = lost;
    }

    /// For a job that is restarted by its owner: sets the state of its pods and that owner. The reports
    /// of other slots are forgotten.
    pub fn set_pods(&mut self, pods: BTreeMap<Slot, PodSummary>, owner: OwnerSummary, now: Now) {
        let removed: Vec<_> =
            self.slots.iter().map(|(slot, _)| slot).filter(|it| !pods.contains_key(it)).collect();
        for slot in removed {
            self.slots.remove(slot);
        }
        for (slot, pod) in &pods {
            if let Some(report) = self.slots.get_mut(*slot) {
                attached::note_vanished(report, pod);
            }
        }
        self.update_membership(now);
        let view = self.view(now);
        let losses = pods.iter().filter_map(|(slot, pod)| Some((*slot, pod.loss.clone()?)));
        let lost = losses.filter(|(slot, loss)| !view.lost_ranks(*slot, loss).is_empty()).collect();
        self.cluster = ClusterState { lost, pods, owner, ..ClusterState::default() };
    }

    /// The next record, if it is time for one. Nothing follows from it until it is committed.
    pub fn decide(
        &mut self,
        node_of: &dyn Fn(Slot) -> Option<NodeInfo>,
        now: Now,
    ) -> Option<Record> {
        let before = std::mem::replace(&mut self.decided_at, now).monotonic;
        self.slots.age_exits(before, now.monotonic);
        let gap = now.monotonic.saturating_sub(before);
        // No slot is late for the time in which we were held up ourselves.
        let blind = gap.saturating_sub(REPORT_TTL);
        self.phase_since = (self.phase_since + blind).min(now.monotonic);
        self.placed_since = (self.placed_since + blind).min(now.monotonic);
        if self.cluster.placement != Placement::Placed {
            self.placed_since = now.monotonic;
        }
        let awaits = |it: &SlotReport| it.launcher.awaits_checkpoint && it.is_fresh(now.monotonic);
        if self.slots.iter().any(|(_, it)| awaits(it)) {
            self.checkpoint_awaited_at = now.monotonic;
        }
        self.update_membership(now);
        let mut next = match self.record.phase {
            Phase::Running => self.run(node_of, now),
            Phase::Stopping => self.finish_stopping(node_of, now),
            Phase::Checking => self.interrupt(now).or_else(|| self.check_nodes(node_of, now)),
            Phase::Suspended if self.config.suspend && self.cluster.owner.success.is_none() => None,
            Phase::Suspended if self.config.suspend => self.pass_barrier(node_of, now),
            Phase::Suspended => Some(self.record.next_attempt(Reason::Resumed)),
            // An owner may start ranks again, even after its job seemed to be over.
            Phase::Succeeded | Phase::Failed if !self.config.recovery.is_by_owner() => None,
            _ => self.interrupt(now).or_else(|| self.pass_barrier(node_of, now)),
        }?;
        next.history.has_trained |= self.attempt.has_trained;
        if next.phase.is_final() || next.phase == Phase::Suspended {
            next.cancel_check();
        }
        Some(next)
    }

    /// Adopts a record that the caller has stored. Directives follow from it from now on.
    pub fn commit(&mut self, record: Record, now: Now) {
        if (record.phase, record.attempt) != (self.record.phase, self.record.attempt) {
            (self.phase_since, self.placed_since) = (now.monotonic, now.monotonic);
            self.attempt = AttemptMonitor::default();
            self.pauses.discard();
            (self.search, self.conclusion, self.enough_since) = (None, None, None);
        }
        let old = std::mem::replace(&mut self.record, record);
        if old.node_check != self.record.node_check {
            self.conclusion = None;
        }
        if self.record.members.is_some() {
            self.select_losses();
        }
        let shape = |it: &Record| (it.attempt, it.world_size, it.members.clone());
        if shape(&old) != shape(&self.record) {
            self.rebuild_membership(now);
        }
    }

    /// What the user asked for.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The committed record.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// The fault that is named but not yet acted on. If the job goes on, it was no incident.
    pub fn suspicion(&self) -> Option<&Verdict> {
        self.attempt.suspicion.named.as_ref().map(|(verdict, _)| verdict)
    }

    /// When that fault will be acted on if it is a wait, and which setting changes that.
    pub fn deadline_text(&self) -> Option<String> {
        let deadline = self.attempt.deadline.filter(|_| self.suspicion().is_some())?;
        Some(deadline.describe(&self.config))
    }

    /// Whether that fault is a wait, and not a death that is about to be acted on.
    pub fn is_stalled(&self) -> bool {
        self.attempt.suspicion.fatal_since.is_none()
    }

    /// The ranks that are late again and again at present. Only a rule acts on that.
    pub fn straggler(&self) -> Option<&Verdict> {
        self.attempt.stragglers.named()
    }

    /// Those of the attempt, while it runs.
    pub fn stats(&self) -> Option<&AttemptStats> {
        (self.record.phase == Phase::Running).then_some(&self.attempt.collector.stats)
    }

    /// What the attempt's ranks have last shown, by rank.
    pub fn evidence(&self, now: Now) -> Vec<&RankEvidence> {
        self.view(now).evidence()
    }

    /// How many ranks the attempt has: those that its slots have discovered, or else those planned.
    pub fn world_size(&self) -> u32 {
        self.membership.world_size()
    }

    /// The slot's ranks in the attempt, sorted.
    pub fn ranks_of(&self, slot: Slot) -> &[Rank] {
        self.membership.ranks_of(slot)
    }

    /// Whether the slot has reported for the current attempt.
    pub fn has_joined(&self, slot: Slot) -> bool {
        self.view(self.decided_at).has_joined(slot)
    }

    /// The slots whose agents speak another protocol version, with that version. Their ranks can run
    /// on and be stopped, but not be diagnosed or started.
    pub fn incompatible_slots(&self) -> impl Iterator<Item = (Slot, Version)> {
        let incompatible = self.slots.iter().filter(|(_, report)| report.is_incompatible());
        incompatible.map(|(slot, report)| (slot, report.version))
    }

    /// Whether the slot needs another pod, because its agent cannot start the current attempt.
    pub fn needs_new_agent(&self, slot: Slot) -> bool {
        let report = self.slots.get(slot);
        report.is_some_and(|it| it.is_incompatible() && it.launcher.attempt < self.record.attempt)
    }

    pub(crate) fn view(&self, now: Now) -> View<'_> {
        let Self { config, record, slots, spares, cluster, membership, .. } = self;
        let age = now.monotonic.saturating_sub(self.phase_since);
        View { config, record, slots, spares, cluster, membership, age, now }
    }

    /// Once launchers have been told to stop, the membership stays that of the incident.
    fn update_membership(&mut self, now: Now) {
        let is_by_owner = self.config.recovery.is_by_owner();
        let has_outsiders = !is_by_owner && !self.membership.outsiders.is_empty();
        let may_change = self.record.phase == Phase::Running || is_by_owner;
        if may_change
            && (take(&mut self.slots.has_new_claims)
                || has_outsiders && self.slots.iter().any(|(_, it)| it.has_failed_rank()))
        {
            self.rebuild_membership(now);
        }
    }

    fn rebuild_membership(&mut self, now: Now) {
        let view = self.view(now);
        let chosen = choose_members::choose(&view);
        let view = View { membership: &chosen, ..view };
        let membership =
            choose_members::failed_outsider(&view, self.attempt.has_last_wait()).unwrap_or(chosen);
        if !membership.has_same_members(&self.membership) {
            self.attempt.forget_stall();
            self.pauses.discard();
        }
        self.membership = membership;
    }

    /// Ends, suspends or restarts the job, where the user has asked for that.
    pub(crate) fn interrupt(&self, now: Now) -> Option<Record> {
        if self.config.recovery.is_by_owner() {
            let policy = &self.config.policy;
            return self.restart_on_request(!policy.observe && policy.can_restart());
        }
        self.suspend_or_time_out(now).or_else(|| self.restart_on_request(true))
    }

    fn suspend_or_time_out(&self, now: Now) -> Option<Record> {
        let active_for = self.record.active_since.map(|since| now.since(since));
        let is_late =
            active_for.zip(self.config.active_deadline).is_some_and(|(it, max)| it >= max);
        let (phase, reason) = match (is_late, self.config.suspend) {
            (true, _) => (Phase::Failed, Reason::DeadlineExceeded),
            (_, true) => (Phase::Suspended, Reason::Suspended),
            _ => {
                let is_active = self.record.phase == Phase::Running
                    || self.cluster.placement != Placement::Queued;
                let active_since = is_active.then_some(now.unix);
                return (is_active != active_for.is_some())
                    .then(|| Record { active_since, ..self.record.clone() });
            }
        };
        let phase = if self.record.phase == Phase::Running { Phase::Stopping } else { phase };
        Some(Record { active_since: None, ..self.record.enter(phase, reason) })
    }
}
