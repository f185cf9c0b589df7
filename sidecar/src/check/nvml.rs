//! What the driver has recorded about a GPU's memory. None of it needs root.

use nvml_wrapper::enum_wrappers::device::{
    EccCounter, GpuVirtualizationMode, MemoryError, RetirementCause,
};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::*;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

use super::Error;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Reading<T> {
    Known(T),
    /// With the reason, which is no fault of the GPU.
    Unavailable(String),
}

/// Errors since the driver was loaded or the GPU was reset.
#[derive(Debug, Serialize, Deserialize)]
pub struct Ecc {
    pub corrected: u64,
    pub uncorrected: u64,
}

/// How bad memory has been taken out of use: by rows from Ampere on, and by pages before.
#[derive(Debug, Serialize, Deserialize)]
pub enum Repairs {
    Rows { remapped: u64, pending: bool, failed: bool },
    Pages { retired: u64, pending: bool },
}

pub fn ecc(address: &str) -> Result<Reading<Ecc>, Error> {
    ask(address, "the GPU has no ECC, or it is off", |gpu| {
        let count = |kind| gpu.total_ecc_errors(kind, EccCounter::Volatile);
        Ok(Ecc {
            uncorrected: count(MemoryError::Uncorrected)?,
            corrected: count(MemoryError::Corrected)?,
        })
    })
}

pub fn repairs(address: &str) -> Result<Reading<Repairs>, Error> {
    ask(address, "the GPU neither remaps rows nor retires pages", |gpu| match rows(gpu) {
        // A driver that is older than a field calls it invalid.
        Err(NvmlError::NotSupported | NvmlError::InvalidArg) => pages(gpu),
        rows => rows,
    })
}

/// The best PCIe generation and width that card and slot have in common. Confidential computing
/// encrypts what crosses the link, so there they say nothing of its speed.
pub fn link(gpu: &Device) -> Option<(u32, u32)> {
    let link = (gpu.max_pcie_link_gen().ok()?, gpu.max_pcie_link_width().ok()?);
    Some(link).filter(|_| !gpu.is_cc_enabled().unwrap_or(false))
}

pub fn is_virtual(gpu: &Device) -> bool {
    matches!(gpu.virtualization_mode(), Ok(GpuVirtualizationMode::Vgpu))
}

fn rows(gpu: &Device) -> Result<Repairs, NvmlError> {
    let field = |id| {
        let sample = gpu.field_values_for(&[FieldId(id)])?.pop().ok_or(NvmlError::NoData)??;
        sample.value.map(|value| match value {
            SampleValue::U32(value) => value.into(),
            SampleValue::U64(value) => value,
            SampleValue::I64(value) => value as u64,
            SampleValue::F64(value) => value as u64,
        })
    };
    Ok(Repairs::Rows {
        remapped: field(NVML_FI_DEV_REMAPPED_COR)? + field(NVML_FI_DEV_REMAPPED_UNC)?,
        pending: field(NVML_FI_DEV_REMAPPED_PENDING)? != 0,
        failed: field(NVML_FI_DEV_REMAPPED_FAILURE)? != 0,
    })
}

fn pages(gpu: &Device) -> Result<Repairs, NvmlError> {
    let count = |cause| gpu.retired_pages(cause).map(|pages| pages.len() as u64);
    Ok(Repairs::Pages {
        pending: gpu.are_pages_pending_retired()?,
        retired: count(RetirementCause::MultipleSingleBitEccErrors)?
            + count(RetirementCause::DoubleBitEccError)?,
    })
}

fn ask<T>(
    address: &str,
    unsupported: &str,
    question: impl FnOnce(&Device) -> Result<T, NvmlError>,
) -> Result<Reading<T>, Error> {
    let answer = Nvml::init().and_then(|nvml| question(&nvml.device_by_pci_bus_id(address)?));
    sort(answer, unsupported)
}

/// Tells what cannot be asked here from a GPU or a driver that is in trouble.
fn sort<T>(answer: Result<T, NvmlError>, unsupported: &str) -> Result<Reading<T>, Error> {
    use NvmlError::*;
    let reason = match answer {
        Ok(value) => return Ok(Reading::Known(value)),
        Err(NotSupported) => unsupported,
        Err(LibloadingError(_) | LibraryNotFound) => "libnvidia-ml.so.1 cannot be loaded",
        Err(FailedToLoadSymbol(_) | FunctionNotFound) => "the driver is too old to report this",
        Err(NoPermission) => "this process has no permission to read this from NVML",
        Err(error) => return Err(error.into()),
    };
    Ok(Reading::Unavailable(reason.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_cannot_be_asked_is_no_fault_but_a_lost_gpu_is() {
        use NvmlError::*;
        for error in [NotSupported, LibraryNotFound, FunctionNotFound, NoPermission] {
            assert!(matches!(sort::<()>(Err(error), "no"), Ok(Reading::Unavailable(_))));
        }
        for error in [GpuLost, ResetRequired, CorruptedInfoROM, LibRmVersionMismatch, Unknown] {
            assert!(sort::<()>(Err(error), "no").is_err());
        }
    }
}
