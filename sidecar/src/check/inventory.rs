//! The GPUs that CUDA shows, and what each should be able to do.

use std::ffi::CStr;

use nvml_wrapper::Nvml;
use rankwarden_comm::cudarc::driver::sys::CUdevice_attribute::*;
use rankwarden_comm::cudarc::driver::{CudaContext, DriverError, result, sys};
use serde::{Deserialize, Serialize};

use super::{Error, nvml};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gpu {
    /// CUDA's number for it.
    pub index: usize,
    pub name: String,
    /// On the PCI bus.
    pub address: String,
    /// In theory, in GB/s.
    pub memory_peak: Option<f64>,
    /// Of its PCIe link in one direction, likewise.
    pub host_peak: Option<f64>,
    /// A MIG instance or a virtual GPU, which gets an unknown share of the card.
    pub partial: bool,
    /// Its memory is the host's.
    pub integrated: bool,
    /// Only one process can use it.
    pub exclusive: bool,
}

/// Makes no context, so a GPU that cannot be opened fails its own steps and not this one.
pub fn list() -> Result<Vec<Gpu>, Error> {
    // SAFETY: loading the driver runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::NoDriver);
    }
    let count = CudaContext::device_count().map_err(Error::NoGpu)?;
    let nvml = Nvml::init().ok();
    (0..count).map(|index| describe(index, nvml.as_ref())).collect()
}

/// `None` where this container is not set up for GPUs, which is no fault of the machine.
pub fn list_if_driver() -> Result<Option<Vec<Gpu>>, Error> {
    use sys::CUresult::{CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY};
    match list() {
        Err(Error::NoDriver | Error::NoGpu(DriverError(CUDA_ERROR_STUB_LIBRARY))) => Ok(None),
        Err(Error::NoGpu(DriverError(CUDA_ERROR_NO_DEVICE))) => Ok(Some(Vec::new())),
        found => found.map(Some),
    }
}

fn describe(index: i32, nvml: Option<&Nvml>) -> Result<Gpu, Error> {
    let device = result::device::get(index)?;
    // SAFETY: the device is the driver's own.
    let attribute = |which| unsafe { result::device::get_attribute(device, which) }.unwrap_or(0);
    let mut address = [0u8; 32];
    // SAFETY: it writes no more than it is told to, which leaves the last zero.
    unsafe { sys::cuDeviceGetPCIBusId(address.as_mut_ptr().cast(), 31, device) }.result()?;
    let address = CStr::from_bytes_until_nul(&address).unwrap_or_default().to_string_lossy();
    let name = result::device::get_name(device)?;
    let card = nvml.and_then(|nvml| nvml.device_by_pci_bus_id(&*address).ok());
    let integrated = attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0;
    let memory_peak = memory_peak(
        attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE),
        attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH),
    );
    let link = card.as_ref().and_then(nvml::link);
    Ok(Gpu {
        index: index as usize,
        address: address.into(),
        memory_peak: memory_peak.filter(|_| !integrated),
        host_peak: link.and_then(|(generation, lanes)| link_peak(generation, lanes)),
        partial: name.contains("MIG") || card.as_ref().is_some_and(nvml::is_virtual),
        integrated,
        exclusive: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) != 0,
        name,
    })
}

/// Memory moves data on both edges of its clock.
fn memory_peak(kilohertz: i32, bits: i32) -> Option<f64> {
    Some(2.0 * f64::from(kilohertz) * f64::from(bits) / 8e6).filter(|peak| *peak > 0.0)
}

fn link_peak(generation: u32, lanes: u32) -> Option<f64> {
    const LANE: [f64; 6] = [0.25, 0.5, 0.985, 1.969, 3.938, 7.563];
    let lane = LANE.get(generation.checked_sub(1)? as usize)?;
    Some(lane * f64::from(lanes)).filter(|_| (1..=32).contains(&lanes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peaks_are_those_of_the_data_sheets_or_unknown() {
        for (case, peak, want) in [
            ("H100", memory_peak(2_619_000, 5120), Some(3352.0)),
            ("T4", memory_peak(5_001_000, 256), Some(320.0)),
            ("no clock", memory_peak(0, 5120), None),
            ("PCIe 5 x16", link_peak(5, 16), Some(63.0)),
            ("PCIe 3 x8", link_peak(3, 8), Some(8.0)),
            ("no generation", link_peak(0, 16), None),
            ("a later generation", link_peak(7, 16), None),
            ("no lanes", link_peak(4, 0), None),
        ] {
            assert_eq!(peak.map(f64::round), want, "{case}");
        }
    }
}
