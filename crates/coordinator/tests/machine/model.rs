//! A seeded model of a whole job: launchers as the sidecar has them, a network that loses, repeats
//! and reorders messages, and leaders that die at any moment or go on beside their successors.
//! In the job that can change its size, new pods may take long to come.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use fastrand::Rng;
use rankwarden_coordinator::SizeRange;
use rankwarden_protocol::Directive;

use super::*;

const SEEDS: u64 = 300;
const SLOTS: u32 = 3;
/// In seconds, each of which is one round of the model.
const STORM: u64 = 150;
const CALM: u64 = 400;

#[derive(Clone, Copy, Default, PartialEq)]
enum Health {
    #[default]
    Fine,
    Hung,
    Unkillable,
    Exited(Exit),
}

#[derive(Default)]
struct Pod {
    slot: u32,
    made_for: u32,
    /// Its launcher's latest attempt, and the port that it offers.
    attempt: u32,
    port: u16,
    /// The master that its rank talks to.
    rank: Option<(SocketAddr, Health)>,
    /// That rank's number, and its world size.
    place: (u32, u32),
    /// When it begins to report.
    ready_at: u64,
    is_deleted: bool,
    sequence: u64,
}

struct Leader {
    coordinator: Coordinator,
    /// The version of the stored record that it has read or written.
    version: u64,
    speakers: BTreeMap<u32, usize>,
}

enum Message {
    Report(usize, Report),
    Directive(usize, Directive),
}

struct World {
    random: Rng,
    size: Option<SizeRange>,
    seconds: u64,
    stored: (u64, Record),
    leaders: Vec<Leader>,
    /// All that there have ever been. A slot's holder is its last.
    pods: Vec<Pod>,
    network: Vec<(u64, Message)>,
    /// Collectives done, and when the last was.
    progress: (u64, u64),
    /// The latest attempt whose ranks have all found each other.
    formed: u32,
    /// The attempts that a fault has struck.
    struck: BTreeSet<u32>,
    /// The attempt that has met at each address, and its world size.
    masters: BTreeMap<SocketAddr, (u32, u32)>,
    /// The number of each attempt's incident.
    incidents: BTreeMap<u32, u32>,
}

fn address(pod: usize) -> IpAddr {
    [10, 0, (pod >> 8) as u8, pod as u8].into()
}

impl Pod {
    fn is_empty(&self) -> bool {
        self.rank.is_none_or(|(_, health)| matches!(health, Health::Exited(_)))
    }

    fn obey(&mut self, order: &Order) {
        match *order {
            Order::Run(plan) if plan.attempt > self.attempt && self.is_empty() => {
                (self.attempt, self.port) = (plan.attempt, self.port + 1);
                self.rank = Some((plan.master, Health::Fine));
                self.place = (plan.first_rank, plan.world_size);
            }
            Order::Stop { attempt, .. } if attempt >= self.attempt => {
                if let Some((_, health @ (Health::Fine | Health::Hung))) = &mut self.rank {
                    *health = Health::Exited(Exit::Signal(15));
                }
                if attempt > self.attempt && self.is_empty() {
                    (self.attempt, self.port, self.rank) = (attempt, self.port + 1, None);
                }
            }
            _ => {}
        }
    }
}

impl World {
    fn now(&self) -> Now {
        Now { monotonic: s(self.seconds), unix: self.seconds as f64 }
    }

    fn chance(&mut self, percent: u32) -> bool {
        self.seconds < STORM && self.random.u32(0..100) < percent
    }

    fn holders(&self) -> [usize; SLOTS as usize] {
        std::array::from_fn(|slot| {
            self.pods.iter().rposition(|pod| pod.slot == slot as u32).unwrap()
        })
    }

    /// The holders of the slots that the stored attempt has.
    fn members(&self) -> Vec<usize> {
        let (holders, slots) = (self.holders(), self.stored.1.members.as_ref());
        slots.map_or(holders.into(), |slots| slots.iter().map(|it| holders[*it as usize]).collect())
    }

    fn send(&mut self, message: impl Fn() -> Message) {
        let copies = if self.chance(25) { 0 } else { 1 + u32::from(self.chance(20)) };
        for _ in 0..copies {
            let delay = if self.chance(30) { self.random.u64(1..12) } else { 0 };
            self.network.push((self.seconds + delay, message()));
        }
    }

    fn round(&mut self) {
        self.seconds += 1;
        self.change_leaders();
        self.strike();
        self.train();
        self.deliver();
        (0..self.leaders.len()).for_each(|at| self.decide(at));
        self.deliver();
    }

    fn change_leaders(&mut self) {
        if self.chance(5) {
            self.leaders.pop();
        }
        if self.chance(5) || self.leaders.is_empty() && !self.chance(80) {
            let policy = Policy { max_restarts: 999, max_free_restarts: 999, ..Policy::default() };
            let timeouts =
                Timeouts { stall: Some(s(10)), busy: Some(s(200)), stop: Some(s(15)), start: None };
            let config = Config {
                slots: SLOTS,
                size: self.size,
                policy,
                timeouts,
                preemption_grace: s(2),
                ..config()
            };
            let coordinator = Coordinator::new(config, self.stored.1.clone(), self.now());
            self.leaders.push(Leader {
                coordinator,
                version: self.stored.0,
                speakers: BTreeMap::new(),
            });
        }
        if self.leaders.len() > 1 && !self.chance(90) {
            self.leaders.remove(0);
        }
    }

    fn strike(&mut self) {
        let (holder, kind) =
            (self.holders()[self.random.usize(0..SLOTS as usize)], self.random.u32(0..4));
        let (is_struck, attempt) = (self.chance(6), self.stored.1.attempt);
        let is_left_out =
            self.stored.1.phase == Phase::Running && !self.members().contains(&holder);
        let pod = &mut self.pods[holder];
        match (&mut pod.rank, kind) {
            _ if !is_struck => return,
            (_, 0) => (pod.is_deleted, pod.rank) = (true, None),
            (Some((_, health @ Health::Fine)), _) if kind == 3 || pod.attempt <= self.formed => {
                *health = [Health::Hung, Health::Unkillable, Health::Exited(Exit::Signal(9))]
                    [kind as usize - 1];
            }
            _ => return,
        }
        if !is_left_out {
            self.struck.insert(if kind == 0 { attempt } else { pod.attempt });
        }
    }

    /// The ranks make a step if all are there, and each pod reports.
    fn train(&mut self) {
        let (holders, members) = (self.holders(), self.members());
        let ranks: Vec<_> = members.iter().map(|member| self.pods[*member].rank).collect();
        let moves =
            ranks.iter().all(|rank| *rank == ranks[0] && matches!(rank, Some((_, Health::Fine))));
        if moves || self.stored.1.phase != Phase::Running {
            self.progress = (self.progress.0 + u64::from(moves), self.seconds);
        }
        self.formed = if moves { self.pods[members[0]].attempt } else { self.formed };
        let (done, quiet) = (self.progress.0 + 100, self.seconds - self.progress.1);
        for holder in holders {
            let pod = &mut self.pods[holder];
            if moves && self.seconds > STORM + 20 && members.len() == holders.len() {
                pod.rank = pod.rank.map(|(master, _)| (master, Health::Exited(Exit::SUCCESS)));
            }
            let evidence = pod.rank.map(|(_, health)| match health {
                Health::Exited(exit) => exited(pod.place.0, exit),
                _ => {
                    let waits = !moves && health == Health::Fine;
                    let mut rank = rank(pod.place.0, done + u64::from(waits), waits, quiet);
                    rank.comms[0].size = pod.place.1;
                    rank.comms.retain(|_| pod.attempt <= self.formed);
                    rank
                }
            });
            pod.sequence += 1;
            let launcher = Launcher {
                attempt: pod.attempt,
                empty: pod.is_empty(),
                terminating: false,
                free_port: pod.is_empty().then_some(pod.port),
                awaits_checkpoint: false,
            };
            let ranks = evidence.into_iter().collect();
            let report = Report {
                launcher: Some(launcher),
                ranks,
                sequence: pod.sequence,
                saved_bundle: ALL_SAVED,
                ..Report::default()
            };
            if !pod.is_deleted && pod.ready_at <= self.seconds {
                self.send(|| Message::Report(holder, report.clone()));
            }
        }
    }

    fn deliver(&mut self) {
        let (now, holders) = (self.now(), self.holders());
        let mut due: Vec<_> = self.network.extract_if(.., |(at, _)| *at <= self.seconds).collect();
        self.random.shuffle(&mut due);
        for (_, message) in due {
            match message {
                Message::Report(pod, report)
                    if holders.contains(&pod) && !self.leaders.is_empty() =>
                {
                    let (slot, at) =
                        (self.pods[pod].slot, self.random.usize(0..self.leaders.len()));
                    let Leader { coordinator, speakers, .. } = &mut self.leaders[at];
                    if speakers.insert(slot, pod) != Some(pod) {
                        coordinator.forget(slot);
                    }
                    if coordinator.handle_report(slot, Some(address(pod)), report, now).is_ok() {
                        let directive = coordinator.directive(slot);
                        self.send(|| Message::Directive(pod, directive.clone()));
                    }
                }
                Message::Directive(pod, directive) if !self.pods[pod].is_deleted => {
                    self.pods[pod].obey(&directive.order);
                    self.check();
                }
                _ => {}
            }
        }
    }

    /// One step of the operator's task for the job.
    fn decide(&mut self, at: usize) {
        let (now, holders, is_unanswered) = (self.now(), self.holders(), self.chance(15));
        let watch_lags = self.chance(80);
        let is_late = self.size.is_some() && self.chance(60);
        let ready_at = self.seconds + if is_late { self.random.u64(..40) } else { 0 };
        let Leader { coordinator, version, speakers } = &mut self.leaders[at];
        let record = coordinator.record().clone();
        let is_starting = record.phase == Phase::Starting;
        let must_move = |pod: &Pod| {
            (is_starting || record.phase == Phase::Running)
                && record.moving.contains(&pod.slot)
                && pod.made_for < record.attempt
        };
        let lost = holders
            .iter()
            .map(|it| &self.pods[*it])
            .filter(|pod| pod.is_deleted || must_move(pod))
            .map(|pod| {
                let fate = if pod.is_deleted { Fate::Gone } else { Fate::Leaving };
                (
                    pod.slot,
                    Loss {
                        evicted_by: None,
                        cause: Cause::Preempted,
                        detail: String::new(),
                        node: None,
                        fate,
                        exit_code: None,
                    },
                )
            });
        let lost: BTreeMap<_, _> = lost.collect();
        let is_left_out = |slot: &u32| {
            record.phase == Phase::Running
                && record.members.as_ref().is_some_and(|it| !it.contains(slot))
        };
        let vacant: Vec<_> =
            lost.keys().copied().filter(|it| is_starting || is_left_out(it)).collect();
        speakers
            .extract_if(.., |_, pod| !holders.contains(pod))
            .for_each(|(slot, _)| coordinator.forget(slot));
        coordinator.set_slot_status(lost.clone(), Placement::Placed);
        match coordinator.decide(&|_| None, now) {
            Some(next) if *version == self.stored.0 => {
                self.stored = (*version + 1, next);
                if is_unanswered {
                    return;
                }
            }
            None if *version == self.stored.0 && (is_starting || !vacant.is_empty()) => {
                // The pod that a slot leaves is not ended: its rank may be the one that cannot be.
                let new = |slot| Pod {
                    slot,
                    made_for: record.attempt,
                    port: 20_000,
                    ready_at,
                    ..Pod::default()
                };
                self.pods.extend(vacant.into_iter().map(new));
            }
            None if watch_lags && vacant.is_empty() => return,
            _ => {}
        }
        *version = self.stored.0;
        coordinator.commit(self.stored.1.clone(), now);
    }

    fn check(&mut self) {
        let mut places = BTreeSet::new();
        for pod in &self.pods {
            if let Some((master, _)) = pod.rank {
                let own = (pod.attempt, pod.place.1);
                assert_eq!(
                    *self.masters.entry(master).or_insert(own),
                    own,
                    "two attempts meet at {master}"
                );
                assert!(places.insert((pod.attempt, pod.place.0)), "a rank runs twice");
            }
        }
        let running =
            self.holders().map(|it| &self.pods[it]).into_iter().filter(|pod| !pod.is_empty());
        // A pod that is about to be replaced counts no more than one that has been.
        let is_leaving = |pod: &Pod| {
            self.size.is_some()
                && self.stored.1.moving.contains(&pod.slot)
                && pod.made_for < self.stored.1.attempt
        };
        let attempts: BTreeSet<_> =
            running.filter(|pod| !is_leaving(pod)).map(|pod| pod.attempt).collect();
        assert!(attempts.len() <= 1, "the job's pods run the attempts {attempts:?} at once");
        if let Some(incident) = &self.stored.1.incident {
            assert!(self.struck.contains(&incident.attempt), "no fault explains {incident:?}");
            let first = *self.incidents.entry(incident.attempt).or_insert(incident.number);
            assert_eq!(first, incident.number, "an attempt has one incident");
            assert!(self.size.is_some() || incident.number == incident.attempt);
        }
    }
}

#[test]
fn no_two_attempts_join_no_healthy_one_is_stopped_and_every_job_finishes_once_messages_flow() {
    assert_eq!(storms(None), 0);
}

#[test]
fn that_holds_for_a_job_that_shrinks_and_grows_and_it_ends_at_its_full_size() {
    let size = SizeRange { min: 2, max: SLOTS, step: 1, shrink_after: s(4), grow_after: s(3) };
    let smaller = storms(Some(size));
    assert!(smaller > SEEDS, "only {smaller} attempts were smaller");
}

/// Returns how many attempts ran on fewer than all slots.
fn storms(size: Option<SizeRange>) -> u64 {
    let (mut attempts, mut smaller) = (0, 0);
    for seed in 0..SEEDS {
        let mut world = World {
            size,
            incidents: BTreeMap::new(),
            random: Rng::with_seed(seed),
            seconds: 0,
            stored: (0, Record::default()),
            leaders: Vec::new(),
            pods: (0..SLOTS)
                .map(|slot| Pod { slot, made_for: 1, port: 20_000, ..Pod::default() })
                .collect(),
            network: Vec::new(),
            progress: (0, 0),
            formed: 0,
            struck: BTreeSet::new(),
            masters: BTreeMap::new(),
        };
        println!("seed {seed}");
        while !world.stored.1.phase.is_final() && world.seconds < STORM + CALM {
            world.round();
        }
        assert_eq!(world.stored.1.phase, Phase::Succeeded, "{:?}", world.stored.1);
        attempts += u64::from(world.stored.1.attempt);
        smaller += world.masters.values().filter(|(_, size)| *size < SLOTS).count() as u64;
    }
    assert!(attempts > 3 * SEEDS, "the storm is too mild: {attempts} attempts");
    smaller
}
