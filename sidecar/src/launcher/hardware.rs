//! What the node says about itself during an attempt: the GPUs' Xid and ECC events, and RDMA ports
//! that go down. This is the launcher's work because only its container sees the devices. Where
//! they are not visible there are simply no clues.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use rankwarden_evidence::logs::{port_clue, xid_clue};
use rankwarden_protocol::{Clue, Rank};
use tokio::time::timeout;

use super::procfs::Table;
use super::trees::Trees;
use crate::link::{Sight, Status};
use crate::{detached, files_in};

const PORTS: &str = "/sys/class/infiniband";
/// A port's counters come from its firmware, which may be what is broken.
const DEADLINE: Duration = Duration::from_millis(300);
/// A broken GPU repeats itself.
const MAX_EVENTS: usize = 64;
/// The Xid of an uncorrectable ECC error.
const DOUBLE_BIT: u32 = 48;

pub struct Hardware {
    events: Receiver<GpuEvent>,
    attempt: u32,
    gpu_clues: Vec<(Rank, Clue)>,
    /// How often each port had gone down when the attempt began.
    downs: BTreeMap<String, u32>,
}

struct GpuEvent {
    xid: u32,
    address: String,
    /// Its number, and how many GPUs there are.
    index: (u32, u32),
    /// The processes on it, in the host's namespace.
    users: Vec<u32>,
}

impl Hardware {
    pub fn watch() -> Self {
        let (news, events) = sync_channel(MAX_EVENTS);
        drop(detached(move || listen(&news)));
        Self { events, attempt: 0, gpu_clues: Vec::new(), downs: BTreeMap::new() }
    }

    /// Gives each rank its clues. Ports are read only where output is too: after a failure, or on
    /// suspicion.
    pub async fn add_to(&mut self, status: &mut Status, trees: &Trees) {
        let read = async || timeout(DEADLINE, detached(|| downs(PORTS.as_ref()))).await.ok()?.ok();
        if std::mem::replace(&mut self.attempt, status.launcher.attempt) != self.attempt {
            self.events.try_iter().for_each(drop);
            (self.gpu_clues, self.downs) = (Vec::new(), read().await.unwrap_or_default());
        }
        for event in self.events.try_iter() {
            let table = Table::read();
            let below = trees.ranks.iter().map(|(rank, tree)| (*rank, tree.own(&table)));
            let clues = owners(&event, &below.collect::<Vec<_>>()).into_iter();
            self.gpu_clues
                .extend(clues.map(|rank| (rank, xid_clue(rank, event.xid, &event.address))));
            self.gpu_clues.truncate(MAX_EVENTS);
        }
        let is_wanted =
            !self.downs.is_empty() && status.ranks.iter().any(|rank| rank.output.is_some());
        let now = if is_wanted { read().await } else { None };
        for status in status.ranks.iter_mut().filter(|status| status.sight != Sight::Pooled) {
            let own = self.gpu_clues.iter().filter(|(rank, _)| *rank == status.rank);
            status.clues.extend(own.map(|(_, clue)| clue.clone()));
            let flaps = now.iter().flat_map(|now| since(&self.downs, now));
            status.clues.extend(flaps.map(|(port, times)| port_clue(status.rank, port, times)));
        }
    }
}

fn listen(news: &SyncSender<GpuEvent>) -> Result<(), NvmlError> {
    let nvml = Nvml::init()?;
    let (count, mut set) = (nvml.device_count()?, nvml.create_event_set()?);
    for gpu in (0..count).filter_map(|index| nvml.device_by_index(index).ok()) {
        let wanted = EventTypes::CRITICAL_XID_ERROR | EventTypes::DOUBLE_BIT_ECC_ERROR;
        if let Ok(supported) = gpu.supported_event_types() {
            set = gpu.register_events(supported & wanted, set).map_err(|failed| failed.error)?;
        }
    }
    loop {
        let event = match set.wait(60_000) {
            Err(NvmlError::Timeout) => continue,
            event => event?,
        };
        let xid = match event.event_data {
            _ if event.event_type.contains(EventTypes::DOUBLE_BIT_ECC_ERROR) => DOUBLE_BIT,
            Some(XidError::Value(xid)) => xid as u32,
            _ => continue,
        };
        let gpu = event.device;
        let users = gpu.running_compute_processes().unwrap_or_default();
        let _ = news.try_send(GpuEvent {
            xid,
            address: gpu.pci_info().map(|pci| pci.bus_id).unwrap_or_default(),
            index: (gpu.index().unwrap_or(u32::MAX), count),
            users: users.iter().map(|process| process.pid).collect(),
        });
    }
}

/// The ranks that use the event's GPU. In a container the driver's process ids mean nothing; there,
/// with one GPU for each rank, they are taken to go in order.
fn owners(event: &GpuEvent, trees: &[(Rank, Vec<u32>)]) -> Vec<Rank> {
    let users = trees.iter().filter(|(_, pids)| pids.iter().any(|pid| event.users.contains(pid)));
    let users: Vec<_> = users.map(|(rank, _)| *rank).collect();
    let (index, count) = event.index;
    let in_order = trees.get(index as usize).filter(|_| trees.len() == count as usize);
    if users.is_empty() { in_order.map(|(rank, _)| *rank).into_iter().collect() } else { users }
}

/// How often each port, such as `mlx5_0/1`, has gone down.
fn downs(root: &Path) -> BTreeMap<String, u32> {
    let ports = files_in(root).flat_map(|device| files_in(&device.join("ports")));
    let count = |port: std::path::PathBuf| {
        let times = std::fs::read_to_string(port.join("counters/link_downed")).ok()?;
        let name = port.strip_prefix(root).ok()?.to_string_lossy().replace("/ports/", "/");
        Some((name, times.trim().parse().ok()?))
    };
    ports.filter_map(count).collect()
}

fn since<'a>(
    before: &BTreeMap<String, u32>,
    now: &'a BTreeMap<String, u32>,
) -> Vec<(&'a str, u32)> {
    let more = |(port, times): (&'a String, &u32)| {
        Some((port.as_str(), times.checked_sub(*before.get(port)?)?))
    };
    now.iter().filter_map(more).filter(|(_, times)| *times > 0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_happened_during_the_attempt_counts_against_a_port() {
        let root = tempfile::tempdir().unwrap();
        let set = |device: &str, times: &str| {
            let counters = root.path().join(device).join("ports/1/counters");
            std::fs::create_dir_all(&counters).unwrap();
            std::fs::write(counters.join("link_downed"), times).unwrap();
            downs(root.path())
        };
        set("mlx5_0", "7\n");
        let before = set("mlx5_1", "1\n");
        assert_eq!(since(&before, &set("mlx5_1", "4\n")), [("mlx5_1/1", 3)]);
        assert_eq!(since(&before, &set("mlx5_1", "0\n")), [], "the counter was reset");
    }

    #[test]
    fn an_event_goes_to_the_gpus_users_or_else_by_order() {
        let trees = [(8, vec![100, 101]), (9, vec![200])];
        let of = |index, users: &[u32]| {
            owners(
                &GpuEvent { xid: 79, address: String::new(), index, users: users.into() },
                &trees,
            )
        };
        assert_eq!(of((1, 2), &[101]), [8]);
        assert_eq!(of((1, 2), &[31_337]), [9]);
        assert!(of((1, 8), &[31_337]).is_empty(), "it may be another job's");
    }
}
