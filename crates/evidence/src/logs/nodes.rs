//! Which ranks run in which pod and on which node.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use rankwarden_protocol::{MAX_RANKS, MAX_RANKS_PER_SLOT, Rank};

use super::attempts::Attempt;
use super::pattern::{longest_named_in, regex, short_host};
use super::pods::Pod;
use super::rank_map::{RankMap, StreamId, only};

#[derive(Default)]
pub struct PodMap<'a> {
    /// The job's own pods in their order, each with its file and its ranks.
    pub pods: Vec<(&'a str, &'a Pod, BTreeSet<Rank>)>,
    pub nodes: BTreeMap<Rank, String>,
    by_name: HashMap<&'a str, usize>,
}

impl<'a> PodMap<'a> {
    pub fn of(attempt: &'a Attempt, rank_map: &RankMap) -> Self {
        let mut map = Self::default();
        let listed: BTreeMap<_, _> =
            attempt.pods.iter().map(|it| ((it.1.place(), &it.1.name), *it)).collect();
        map.index(listed.into_values().map(|(file, pod)| (file, pod, BTreeSet::new())).collect());
        let mut hosts: HashMap<&str, Vec<Rank>> = HashMap::new();
        for (rank, host) in rank_map.hosts() {
            hosts.entry(host).or_default().push(rank);
            map.nodes.insert(rank, host.clone());
        }
        let on_host = |host: &str| hosts.get(host).into_iter().flatten();
        let mut is_seen = HashSet::new();
        for (id, stream) in &rank_map.streams {
            if let Some(at) = map.pod_of(*id, attempt) {
                let (_, pod, ranks) = &mut map.pods[at];
                ranks.extend(rank_map.launched(stream).unwrap_or_default());
                ranks.extend(&stream.ranks);
                is_seen.insert(pod.place().0);
            }
        }
        for (_, pod, ranks) in &mut map.pods {
            ranks.extend(on_host(&pod.name));
            is_seen.extend(Some(pod.place().0).filter(|_| !ranks.is_empty()));
        }
        // A list of a whole namespace has other jobs in it.
        let mut pods = std::mem::take(&mut map.pods);
        pods.retain(|(_, pod, _)| is_seen.is_empty() || is_seen.contains(pod.place().0));
        if is_seen.is_empty() {
            // On the host's network a pod has its node's name.
            for (_, pod, ranks) in &mut pods {
                ranks.extend(pod.node.iter().flat_map(|node| on_host(&short_host(node))));
            }
        }
        map.index(pods);
        map.number_the_rest(rank_map);

        for (_, pod, ranks) in &map.pods {
            let Some(node) = &pod.node else { continue };
            map.nodes.extend(ranks.iter().map(|rank| (*rank, node.clone())));
        }
        map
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
        let find = |name| self.by_name.get_key_value(name);
        let by_file = || words.filter_map(find).max_by_key(|(name, _)| name.len());
        segment.origin.as_deref().and_then(find).or_else(by_file).map(|(_, at)| *at)
    }

    /// Assumes that pods hold ranks in the order of their names, if all known ranks agree.
    fn number_the_rest(&mut self, rank_map: &RankMap) {
        let Some((_, first, _)) = self.pods.first() else { return };
        let count = self.pods.len() as u32;
        let by_world = Some(rank_map.world_size / count)
            .filter(|size| *size > 0 && size * count == rank_map.world_size);
        let size = rank_map.per_host.or(by_world).or(first.gpus);
        let Some(size) = size.filter(|it| *it <= MAX_RANKS_PER_SLOT) else { return };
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
        let is_peer = |pod: &Pod| pod.name == peer || pod.address.as_deref() == Some(peer);
        match self.pods.iter().find(|(_, pod, _)| is_peer(pod)) {
            Some((.., ranks)) => ranks.iter().copied().collect(),
            None => rank_map.on_host(rank_map.addresses.get(peer).map_or(peer, String::as_str)),
        }
    }

    /// The ranks of the launcher that writes to a stream.
    pub fn of_launcher(&self, id: StreamId, attempt: &Attempt, rank_map: &RankMap) -> Vec<Rank> {
        if let Some(at) = self.pod_of(id, attempt) {
            return self.pods[at].2.iter().copied().collect();
        }
        let (file, stream) = (&attempt.segments[id.0].file, &rank_map.streams[&id]);
        let named = || longest_named_in(file, rank_map.hosts().map(|(_, host)| host));
        match only(&stream.hosts).or_else(|| named().filter(|_| stream.hosts.is_empty())) {
            Some(host) => rank_map.on_host(host),
            None if stream.hosts.is_empty() => stream.ranks.iter().copied().collect(),
            None => Vec::new(),
        }
    }
}
