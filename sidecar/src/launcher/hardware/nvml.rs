//! The thread that listens to NVML. Any call may hang on a broken GPU, so none is made under the lock.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::event::EventData;
use nvml_wrapper::{Device, EventSet, Nvml};

use super::history::History;
use crate::lock;

/// A GPU that is lost cannot say who used it, so each is asked this often while it can.
const POLL_EVERY: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(50);
/// The Xid of an uncorrectable ECC error.
const DOUBLE_BIT: u32 = 48;

/// What NVML has said.
#[derive(Clone, Default)]
pub struct Readings {
    /// In NVML's order.
    pub gpus: Vec<Gpu>,
    /// By a GPU's place in that list, and the Xid.
    pub xids: History<(usize, u32)>,
    /// Grows with every change.
    pub version: u64,
}

#[derive(Clone, Default, PartialEq)]
pub struct Gpu {
    /// Its PCI address, or its number if it never gave one.
    pub name: String,
    /// The processes that were last seen on it, mostly by their ids on the host.
    pub users: Vec<u32>,
    pub lost_at: Option<Instant>,
}

struct Listener<'a> {
    nvml: &'a Nvml,
    shared: &'a Mutex<Readings>,
    /// `None` for a GPU that is lost, or that we may not ask.
    devices: Vec<Option<Device<'a>>>,
}

/// Returns only if there is no GPU to listen to. One that is already lost gets the time `started`.
pub fn listen(shared: &Mutex<Readings>, started: Instant) -> Result<(), NvmlError> {
    let nvml = Nvml::init()?;
    let mut listener = Listener::new(&nvml, shared, started)?;
    listener.poll_all(started);
    while listener.devices.iter().any(Option::is_some) {
        // A set that holds a lost GPU fails every wait at once, so each round has a new one.
        if listener.wait_for_loss().is_err() && !listener.poll_all(Instant::now()) {
            std::thread::sleep(POLL_EVERY);
        }
    }
    Ok(())
}

impl<'a> Listener<'a> {
    fn new(
        nvml: &'a Nvml,
        shared: &'a Mutex<Readings>,
        started: Instant,
    ) -> Result<Self, NvmlError> {
        let (mut devices, mut gpus) = (Vec::new(), Vec::new());
        for index in 0..nvml.device_count()? {
            let device = nvml.device_by_index(index);
            let pci = device.as_ref().ok().and_then(|device| device.pci_info().ok());
            gpus.push(Gpu {
                name: pci.map_or_else(|| format!("#{index}"), |pci| pci.bus_id),
                users: Vec::new(),
                lost_at: matches!(device, Err(NvmlError::GpuLost)).then_some(started),
            });
            devices.push(device.ok());
        }
        let mut readings = lock(shared);
        (readings.gpus, readings.version) = (gpus, readings.version + 1);
        Ok(Self { nvml, shared, devices })
    }

    /// Takes events until a GPU is found to be lost, or NVML fails.
    fn wait_for_loss(&mut self) -> Result<(), NvmlError> {
        let set = self.subscribe()?;
        let mut polled_at = Instant::now();
        loop {
            let left = POLL_EVERY.saturating_sub(polled_at.elapsed());
            match set.wait(left.as_millis() as u32 + 1) {
                Ok(event) => {
                    if self.record(&event).is_some_and(|index| self.poll(index, Instant::now())) {
                        return Ok(());
                    }
                }
                // A wait may end early.
                Err(NvmlError::Timeout) => std::thread::sleep(PAUSE),
                Err(error) => return Err(error),
            }
            if polled_at.elapsed() >= POLL_EVERY {
                polled_at = Instant::now();
                if self.poll_all(polled_at) {
                    return Ok(());
                }
            }
        }
    }

    /// A set with every GPU that can be registered. One that cannot takes its set with it.
    fn subscribe(&self) -> Result<EventSet<'a>, NvmlError> {
        let wanted = EventTypes::CRITICAL_XID_ERROR | EventTypes::DOUBLE_BIT_ECC_ERROR;
        let supported = |gpu: &Device| gpu.supported_event_types().ok().map(|all| all & wanted);
        let mut gpus: Vec<_> =
            self.devices.iter().flatten().filter_map(|gpu| Some((gpu, supported(gpu)?))).collect();
        loop {
            let set = self.nvml.create_event_set()?;
            let registered = gpus.iter().enumerate().try_fold(set, |set, (at, (gpu, events))| {
                gpu.register_events(*events, set).map_err(|_| at)
            });
            match registered {
                Ok(set) => return Ok(set),
                Err(at) => _ = gpus.remove(at),
            }
        }
    }

    /// Records an Xid, and returns which GPU raised it.
    fn record(&self, event: &EventData) -> Option<usize> {
        let xid = match event.event_data {
            _ if event.event_type.contains(EventTypes::DOUBLE_BIT_ECC_ERROR) => DOUBLE_BIT,
            Some(XidError::Value(xid)) => xid as u32,
            _ => return None,
        };
        let is_it =
            |gpu: &Option<Device>| gpu.as_ref().is_some_and(|it| is_same(it, &event.device));
        let index = self.devices.iter().position(is_it)?;
        let mut readings = lock(self.shared);
        readings.xids.record((index, xid), Instant::now(), 1);
        readings.version += 1;
        Some(index)
    }

    /// Returns whether any GPU is newly lost.
    fn poll_all(&mut self, now: Instant) -> bool {
        (0..self.devices.len()).filter(|index| self.poll(*index, now)).count() > 0
    }

    /// Notes who uses a GPU, and returns whether it is newly lost. No other error proves that: a
    /// container can lose its right to a GPU that is well.
    fn poll(&mut self, index: usize, now: Instant) -> bool {
        let Some(Some(device)) = self.devices.get(index) else { return false };
        let processes = device.running_compute_processes();
        let is_lost = matches!(processes, Err(NvmlError::GpuLost))
            || (processes.is_err() && matches!(device.memory_info(), Err(NvmlError::GpuLost)));
        let mut readings = lock(self.shared);
        let mut gpu = readings.gpus[index].clone();
        if is_lost {
            (self.devices[index], gpu.lost_at) = (None, Some(now));
        } else if let Ok(processes) = processes {
            gpu.users = processes.iter().map(|process| process.pid).collect();
        }
        if gpu != readings.gpus[index] {
            (readings.gpus[index], readings.version) = (gpu, readings.version + 1);
        }
        is_lost
    }
}

/// Asks the driver nothing, as a GPU that has just failed may not even give its number.
#[allow(unsafe_code)]
fn is_same(one: &Device, other: &Device) -> bool {
    // SAFETY: the handles are only compared.
    unsafe { one.handle() == other.handle() }
}
