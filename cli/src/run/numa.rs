//! `--numa-binding`: the CPUs near each rank's GPU, from sysfs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rankwarden_protocol::parse_rank_ranges;

type Cpus = BTreeSet<usize>;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Binding {
    /// All CPUs of the GPU's NUMA node.
    Node,
    /// All CPUs of that node's socket.
    Socket,
    /// An even share of that node's cores.
    Exclusive,
    /// One group of that node's cores that share their last cache.
    CoreComplex,
}

pub struct Machine {
    /// Where sysfs is mounted.
    pub sysfs: PathBuf,
    /// The CPUs that this process may use.
    pub allowed: Cpus,
    /// The GPUs' PCI addresses, in CUDA's order.
    pub gpus: Vec<String>,
}

impl Machine {
    /// The CPUs of the rank that has GPU number `gpu`.
    pub fn cpus(&self, binding: Binding, gpu: usize) -> anyhow::Result<Vec<usize>> {
        let nodes: Vec<_> =
            self.gpus.iter().map(|it| self.node_of(it)).collect::<Result<_, _>>()?;
        let node =
            *nodes.get(gpu).with_context(|| format!("there is no GPU for local rank {gpu}"))?;
        let listed = self.list(format!("devices/system/node/node{node}/cpulist"))?;
        let near = &listed & &self.allowed;
        // This GPU's place among those of its node, and their number.
        let count = |nodes: &[u32]| nodes.iter().filter(|it| **it == node).count();
        let (place, sharers) = (count(&nodes[..gpu]), count(&nodes));
        let cpus = match binding {
            Binding::Node => near,
            Binding::Socket => self.same_socket(&near)?,
            Binding::Exclusive => {
                let cores =
                    group(&near, |cpu| self.list(of_cpu(cpu, "topology/thread_siblings_list")))?;
                ensure!(
                    cores.len() >= sharers,
                    "NUMA node {node} has {} cores for {sharers} GPUs",
                    cores.len()
                );
                let start = |place: usize| {
                    place * (cores.len() / sharers) + place.min(cores.len() % sharers)
                };
                cores[start(place)..start(place + 1)].iter().flatten().copied().collect()
            }
            Binding::CoreComplex => {
                let mut caches = group(&near, |cpu| self.last_cache(cpu))?;
                caches.sort_by_key(|cpus| std::cmp::Reverse(cpus.len()));
                caches.get(place % caches.len().max(1)).cloned().unwrap_or_default()
            }
        };
        ensure!(!cpus.is_empty(), "this process may use no CPU of NUMA node {node}");
        Ok(cpus.into_iter().collect())
    }

    /// A machine with one node gives -1.
    fn node_of(&self, gpu: &str) -> anyhow::Result<u32> {
        Ok(self
            .read(format!("bus/pci/devices/{}/numa_node", gpu.to_lowercase()))?
            .parse()
            .unwrap_or(0))
    }

    fn same_socket(&self, near: &Cpus) -> anyhow::Result<Cpus> {
        let socket = |cpu: usize| self.read(of_cpu(cpu, "topology/physical_package_id"));
        let own = near.first().map(|cpu| socket(*cpu)).transpose()?;
        Ok(self
            .allowed
            .iter()
            .copied()
            .filter(|cpu| own.is_some() && socket(*cpu).ok() == own)
            .collect())
    }

    /// The CPUs that share this one's data cache of the highest level.
    fn last_cache(&self, cpu: usize) -> anyhow::Result<Cpus> {
        let file = |index: u32, name: &str| of_cpu(cpu, &format!("cache/index{index}/{name}"));
        let levels = (0..).map_while(|index| Some((self.read(file(index, "level")).ok()?, index)));
        let holds_data = |index| self.read(file(index, "type")).is_ok_and(|it| it != "Instruction");
        let (_, last) = levels.filter(|(_, index)| holds_data(*index)).max().unwrap_or_default();
        self.list(file(last, "shared_cpu_list"))
    }

    /// Lists of CPUs are written as ranks are.
    fn list(&self, path: impl AsRef<Path>) -> anyhow::Result<Cpus> {
        Ok(parse_rank_ranges(&self.read(path)?).into_iter().map(|cpu| cpu as usize).collect())
    }

    fn read(&self, path: impl AsRef<Path>) -> anyhow::Result<String> {
        let path = self.sysfs.join(path);
        let text = std::fs::read_to_string(&path);
        Ok(text.with_context(|| format!("cannot read {}", path.display()))?.trim().into())
    }
}

fn of_cpu(cpu: usize, file: &str) -> String {
    format!("devices/system/cpu/cpu{cpu}/{file}")
}

/// Splits `cpus` into those that share something, in the order of their lowest numbers.
fn group(
    cpus: &Cpus,
    sharers: impl Fn(usize) -> anyhow::Result<Cpus>,
) -> anyhow::Result<Vec<Cpus>> {
    let mut groups: BTreeMap<_, Cpus> = BTreeMap::new();
    for cpu in cpus {
        groups.entry(sharers(*cpu)?.first().copied()).or_default().insert(*cpu);
    }
    Ok(groups.into_values().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One socket with two nodes of three cores. CPU `n + 6` is the second thread of core `n`, and the
    /// first core of each node has a cache to itself. GPUs 0 and 2 are on node 1.
    fn machine(root: &Path) -> Machine {
        let write = |path: String, text: String| {
            std::fs::create_dir_all(root.join(&path).parent().unwrap()).unwrap();
            std::fs::write(root.join(path), text + "\n").unwrap();
        };
        for (node, list) in ["0-2,6-8", "3-5,9-11"].into_iter().enumerate() {
            write(format!("devices/system/node/node{node}/cpulist"), list.into());
        }
        for cpu in 0..12 {
            let siblings = format!("{},{}", cpu % 6, cpu % 6 + 6);
            let shared = ["0,6", "1-2,7-8", "1-2,7-8", "3,9", "4-5,10-11", "4-5,10-11"][cpu % 6];
            write(of_cpu(cpu, "topology/physical_package_id"), "0".into());
            write(of_cpu(cpu, "topology/thread_siblings_list"), siblings.clone());
            for (index, (level, list)) in [("1", &*siblings), ("3", shared)].into_iter().enumerate()
            {
                for (name, text) in
                    [("level", level), ("type", "Unified"), ("shared_cpu_list", list)]
                {
                    write(of_cpu(cpu, &format!("cache/index{index}/{name}")), text.into());
                }
            }
        }
        let gpus = [("0000:1A:00.0", "1"), ("0000:1B:00.0", "-1"), ("0000:1C:00.0", "1")];
        for (address, node) in gpus {
            write(format!("bus/pci/devices/{}/numa_node", address.to_lowercase()), node.into());
        }
        Machine {
            sysfs: root.into(),
            allowed: (1..12).collect(),
            gpus: gpus.map(|it| it.0.into()).into(),
        }
    }

    #[test]
    fn each_mode_takes_allowed_cpus_near_the_gpu() {
        let root = tempfile::tempdir().unwrap();
        let machine = machine(root.path());
        for (binding, gpu, want) in [
            (Binding::Node, 0, &[3, 4, 5, 9, 10, 11][..]),
            (Binding::Node, 1, &[1, 2, 6, 7, 8]),
            (Binding::Socket, 1, &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]),
            (Binding::Exclusive, 0, &[3, 4, 9, 10]),
            (Binding::Exclusive, 2, &[5, 11]),
            (Binding::CoreComplex, 0, &[4, 5, 10, 11]),
            (Binding::CoreComplex, 2, &[3, 9]),
        ] {
            assert_eq!(machine.cpus(binding, gpu).unwrap(), want, "{binding:?} {gpu}");
        }
        assert!(
            machine
                .cpus(Binding::Node, 3)
                .unwrap_err()
                .to_string()
                .contains("no GPU for local rank 3")
        );
    }
}
