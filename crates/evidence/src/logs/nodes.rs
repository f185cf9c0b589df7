//! Which ranks run in which pod and on which node, and what became of the pods.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use rankwarden_protocol::{
    Case, Cause, Clue, Exit, Fact, MAX_RANKS, MAX_RANKS_PER_SLOT, Process, Rank,
};

use super::attempts::Attempt;
use super::case::Context;
use super::clock::MINUTE;
use super::pattern::{regex, short_host};
use super::pods::{Pod, State};
use super::roster::{Roster, Stream, StreamId, only};

#[derive(Default)]
pub struct Places<'a> {
    /// The job's own pods in their order, each with its file and its ranks.
    pub pods: Vec<(&'a str, &'a Pod, BTreeSet<Rank>)>,
    pub nodes: BTreeMap<Rank, String>,
    by_name: HashMap<&'a str, usize>,
}

impl<'a> Places<'a> {
    pub fn of(attempt: &'a Attempt, roster: &Roster) -> Self {
        let mut places = Self::default();
        let listed: BTreeMap<_, _> =
            attempt.pods.iter().map(|it| ((it.1.place(), &it.1.name), *it)).collect();
        places
            .index(listed.into_values().map(|(file, pod)| (file, pod, BTreeSet::new())).collect());
        let mut hosts: HashMap<&str, Vec<Rank>> = HashMap::new();
        for (rank, seat) in &roster.seats {
            if let Some(host) = &seat.host {
                hosts.entry(host).or_default().push(*rank);
            }
        }
        let mut is_seen = HashSet::new();
        for (id, stream) in &roster.streams {
            if let Some(at) = places.pod_of(*id, attempt) {
                let launched = only(&stream.bases).zip(roster.per_host).into_iter();
                places.pods[at].2.extend(
                    launched
                        .flat_map(|(base, size)| *base..base + size)
                        .chain(stream.ranks.clone()),
                );
                is_seen.insert(places.pods[at].1.place().0);
            }
        }
        for (_, pod, ranks) in &mut places.pods {
            ranks.extend(hosts.get(pod.name.as_str()).into_iter().flatten());
            is_seen.extend(Some(pod.place().0).filter(|_| !ranks.is_empty()));
        }
        // A list of a whole namespace has other jobs in it.
        let mut pods = std::mem::take(&mut places.pods);
        pods.retain(|(_, pod, _)| is_seen.is_empty() || is_seen.contains(pod.place().0));
        if is_seen.is_empty() {
            // On the host's network a pod has its node's name.
            for (_, pod, ranks) in &mut pods {
                ranks.extend(
                    pod.node
                        .as_deref()
                        .and_then(|node| hosts.get(short_host(node).as_str()))
                        .into_iter()
                        .flatten(),
                );
            }
        }
        places.index(pods);
        places.number_the_rest(roster);

        places.nodes = roster
            .seats
            .iter()
            .filter_map(|(rank, seat)| Some((*rank, seat.host.clone()?)))
            .collect();
        for (_, pod, ranks) in &places.pods {
            let Some(node) = &pod.node else { continue };
            places.nodes.extend(ranks.iter().map(|rank| (*rank, node.clone())));
        }
        places
    }

    fn index(&mut self, pods: Vec<(&'a str, &'a Pod, BTreeSet<Rank>)>) {
        self.by_name =
            pods.iter().enumerate().map(|(at, (_, pod, _))| (pod.name.as_str(), at)).collect();
        self.pods = pods;
    }

    /// The pod that a collector names, or that the file is named after.
    fn pod_of(&self, id: StreamId, attempt: &Attempt) -> Option<usize> {
        let segment = &attempt.segments[id.0];
        let words = regex!(r"[a-z\d-]+").find_iter(&segment.file).flat_map(|word| {
            let word = word.as_str();
            let cuts =
                word.match_indices('-').flat_map(move |(at, _)| [&word[..at], &word[at + 1..]]);
            cuts.chain([word])
        });
        let known = segment
            .origin
            .as_deref()
            .into_iter()
            .chain(words)
            .filter(|it| self.by_name.contains_key(it));
        known
            .max_by_key(|name| (Some(*name) == segment.origin.as_deref(), name.len()))
            .map(|name| self.by_name[name])
    }

    /// Pods hold ranks in the order of their names, if all that are known bear that out.
    fn number_the_rest(&mut self, roster: &Roster) {
        let Some((_, first, _)) = self.pods.first() else { return };
        let count = self.pods.len() as u32;
        let by_world = Some(roster.world_size / count)
            .filter(|size| *size > 0 && size * count == roster.world_size);
        let Some(size) =
            roster.per_host.or(by_world).or(first.gpus).filter(|it| *it <= MAX_RANKS_PER_SLOT)
        else {
            return;
        };
        let (job, has_master) = (first.place().0, !first.place().1);
        let expected = |pod: &Pod| {
            let (_, is_worker, number) = pod.place();
            let base = (number + u32::from(has_master && is_worker)) * size;
            base..base + size
        };
        let fits = |(_, pod, ranks): &(_, &Pod, BTreeSet<Rank>)| {
            pod.place().0 == job
                && expected(pod).end <= MAX_RANKS
                && ranks.iter().all(|rank| expected(pod).contains(rank))
        };
        if self.pods.iter().all(fits) {
            self.pods.iter_mut().for_each(|(_, pod, ranks)| ranks.extend(expected(pod)));
        }
    }

    pub fn node_of_host(&self, host: &str) -> String {
        let pod = self.by_name.get(host).and_then(|at| self.pods[*at].1.node.as_deref());
        pod.unwrap_or(host).to_owned()
    }

    /// The ranks at a host's name or address.
    pub fn ranks_at(&self, peer: &str, roster: &Roster) -> Vec<Rank> {
        match self
            .pods
            .iter()
            .find(|(_, pod, _)| pod.name == peer || pod.address.as_deref() == Some(peer))
        {
            Some((.., ranks)) => ranks.iter().copied().collect(),
            None => roster.on_host(roster.addresses.get(peer).map_or(peer, String::as_str)),
        }
    }

    /// The ranks of the launcher that writes to a stream.
    pub fn of_launcher(
        &self,
        id: StreamId,
        stream: &Stream,
        attempt: &Attempt,
        roster: &Roster,
    ) -> Vec<Rank> {
        if let Some(at) = self.pod_of(id, attempt) {
            return self.pods[at].2.iter().copied().collect();
        }
        let file = &attempt.segments[id.0].file;
        let hosts = || roster.seats.values().filter_map(|seat| seat.host.as_ref());
        let named = || {
            hosts()
                .filter(|host| super::pattern::is_named_in(file, host))
                .max_by_key(|host| host.len())
        };
        match only(&stream.hosts).or_else(|| named().filter(|_| stream.hosts.is_empty())) {
            Some(host) => roster.on_host(host),
            None if stream.hosts.is_empty() => stream.ranks.iter().copied().collect(),
            None => Vec::new(),
        }
    }
}

/// Adds what the pods' states say. The OOM killer is left to `hardware`.
pub fn add_pods(context: &Context, case: &mut Case) {
    let pods: Vec<_> = pods_of_attempt(context).collect();
    if !pods.is_empty() && pods.iter().all(|(_, pod, _)| pod.state == State::Succeeded) {
        let text = "every pod succeeded".into();
        case.clues.push(Clue {
            source: pods[0].0.into(),
            text,
            fact: Fact::Succeeded,
            ..Clue::default()
        });
    }
    let has_ended: HashSet<_> = case
        .ranks
        .iter()
        .filter(|it| it.failure.is_some() || it.process.exit().is_some())
        .map(|it| it.rank)
        .collect();
    for (file, pod, ranks) in pods {
        let fact = match pod.state {
            State::Evicted => Fact::Evicted,
            State::Deleted | State::Failed(143) => Fact::Terminated,
            State::NeverStarted => Fact::NeverStarted,
            State::Failed(_) if ranks.iter().any(|rank| has_ended.contains(rank)) => continue,
            State::Failed(code) => match (only(ranks), Exit::Code(code).signal()) {
                (Some(rank), Some(signal @ (4 | 7..=9 | 11))) => {
                    if let Ok(at) = case.ranks.binary_search_by_key(rank, |it| it.rank) {
                        case.ranks[at].process =
                            Process::Exited { exit: Exit::Signal(signal), since: Duration::ZERO };
                    }
                    Fact::Failed
                }
                _ => Fact::Error { cause: Cause::Unknown },
            },
            State::Running | State::Succeeded | State::OutOfMemory => continue,
        };
        case.clues.push(pod_clue(context, file, pod, ranks.iter().copied().collect(), fact));
    }
}

/// A list shows one moment: the end of the last attempt, and perhaps that of a container before.
pub fn pods_of_attempt<'a>(
    context: &'a Context,
) -> impl Iterator<Item = &'a (&'a str, &'a Pod, BTreeSet<Rank>)> {
    let end = context.attempt.segments.iter().filter_map(|it| context.time(it.last)).max();
    context.places.pods.iter().filter(move |(_, pod, _)| match (context.time(pod.at), end) {
        (Some(at), Some(end)) if pod.is_earlier || !context.attempt.is_last => {
            (0..end + 5 * MINUTE).contains(&at)
        }
        _ => context.attempt.is_last,
    })
}

pub fn pod_clue(context: &Context, file: &str, pod: &Pod, ranks: Vec<Rank>, fact: Fact) -> Clue {
    Clue {
        source: file.into(),
        text: format!("pod {}: {}", pod.name, pod.why),
        fact,
        ranks,
        node: pod.node.clone(),
        at: context.time(pod.at),
        ..Clue::default()
    }
}
