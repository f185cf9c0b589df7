//! Which ranks run in which pod and on which node.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use rankwarden_protocol::{MAX_RANKS, MAX_RANKS_PER_SLOT, Rank};

use super::attempts::Attempt;
use super::pattern::{regex, short_host};
use super::pods::Pod;
use super::rank_map::{RankMap, Stream, StreamId, only};

#[derive(Default)]
pub struct PodMap<'a> {
    /// The job's own pods in their order, each with its file and its ranks.
    pub pods: Vec<(&'a str, &'a Pod, BTreeSet<Rank>)>,
    pub nodes: BTreeMap<Rank, String>,
    by_name: HashMap<&'a str, usize>,
}

impl<'a> PodMap<'a> {
    pub fn of(attempt: &'a Attempt, rank_map: &RankMap) -> Self {
        let mut pod_map = Self::default();
        let listed: BTreeMap<_, _> =
            attempt.pods.iter().map(|it| ((it.1.place(), &it.1.name), *it)).collect();
        pod_map
            .index(listed.into_values().map(|(file, pod)| (file, pod, BTreeSet::new())).collect());
        let mut hosts: HashMap<&str, Vec<Rank>> = HashMap::new();
        for (rank, location) in &rank_map.locations {
            if let Some(host) = &location.host {
                hosts.entry(host).or_default().push(*rank);
            }
        }
        let mut is_seen = HashSet::new();
        for (id, stream) in &rank_map.streams {
            if let Some(at) = pod_map.pod_of(*id, attempt) {
                let launched = only(&stream.bases).zip(rank_map.per_host).into_iter();
                pod_map.pods[at].2.extend(
                    launched
                        .flat_map(|(base, size)| *base..base + size)
                        .chain(stream.ranks.clone()),
                );
                is_seen.insert(pod_map.pods[at].1.place().0);
            }
        }
        for (_, pod, ranks) in &mut pod_map.pods {
            ranks.extend(hosts.get(pod.name.as_str()).into_iter().flatten());
            is_seen.extend(Some(pod.place().0).filter(|_| !ranks.is_empty()));
        }
        // A list of a whole namespace has other jobs in it.
        let mut pods = std::mem::take(&mut pod_map.pods);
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
        pod_map.index(pods);
        pod_map.number_the_rest(rank_map);

        pod_map.nodes = rank_map
            .locations
            .iter()
            .filter_map(|(rank, location)| Some((*rank, location.host.clone()?)))
            .collect();
        for (_, pod, ranks) in &pod_map.pods {
            let Some(node) = &pod.node else { continue };
            pod_map.nodes.extend(ranks.iter().map(|rank| (*rank, node.clone())));
        }
        pod_map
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
    fn number_the_rest(&mut self, rank_map: &RankMap) {
        let Some((_, first, _)) = self.pods.first() else { return };
        let count = self.pods.len() as u32;
        let by_world = Some(rank_map.world_size / count)
            .filter(|size| *size > 0 && size * count == rank_map.world_size);
        let Some(size) =
            rank_map.per_host.or(by_world).or(first.gpus).filter(|it| *it <= MAX_RANKS_PER_SLOT)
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
    pub fn ranks_at(&self, peer: &str, rank_map: &RankMap) -> Vec<Rank> {
        match self
            .pods
            .iter()
            .find(|(_, pod, _)| pod.name == peer || pod.address.as_deref() == Some(peer))
        {
            Some((.., ranks)) => ranks.iter().copied().collect(),
            None => rank_map.on_host(rank_map.addresses.get(peer).map_or(peer, String::as_str)),
        }
    }

    /// The ranks of the launcher that writes to a stream.
    pub fn of_launcher(
        &self,
        id: StreamId,
        stream: &Stream,
        attempt: &Attempt,
        rank_map: &RankMap,
    ) -> Vec<Rank> {
        if let Some(at) = self.pod_of(id, attempt) {
            return self.pods[at].2.iter().copied().collect();
        }
        let file = &attempt.segments[id.0].file;
        let hosts = || rank_map.locations.values().filter_map(|location| location.host.as_ref());
        let named = || {
            hosts()
                .filter(|host| super::pattern::is_named_in(file, host))
                .max_by_key(|host| host.len())
        };
        match only(&stream.hosts).or_else(|| named().filter(|_| stream.hosts.is_empty())) {
            Some(host) => rank_map.on_host(host),
            None if stream.hosts.is_empty() => stream.ranks.iter().copied().collect(),
            None => Vec::new(),
        }
    }
}
