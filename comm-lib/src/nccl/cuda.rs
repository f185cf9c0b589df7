//! The few things that cudarc does not offer as we need them.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUstreamCaptureMode, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};

use crate::Error;

pub fn failed(step: &'static str) -> impl Fn(DriverError) -> Error {
    move |error| {
        let words = error.error_string().map(|words| words.to_string_lossy().into_owned());
        Error::Cuda { step, message: format!("{:?} ({})", error.0, words.unwrap_or_default()) }
    }
}

/// cudarc panics without a driver, so this asks first.
pub fn open(ordinal: usize) -> Result<Arc<CudaContext>, Error> {
    // SAFETY: loading the driver runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Unsupported(
            "there is no NVIDIA driver: libcuda.so.1 cannot be loaded".into(),
        ));
    }
    // The stub that toolkits ship for linking cannot even name its errors.
    let unusable =
        |error: DriverError| format!("the NVIDIA driver found no usable GPU: {:?}", error.0);
    match CudaContext::device_count().map_err(unusable).map_err(Error::Unsupported)? as usize {
        count if ordinal < count => CudaContext::new(ordinal).map_err(failed("opening the GPU")),
        count => {
            Err(Error::Unsupported(format!("there is no GPU {ordinal}: the driver shows {count}")))
        }
    }
}

/// Makes the context current. cudarc's own way would also take the program's deferred errors.
pub fn bind(context: &CudaContext) -> Result<(), Error> {
    // SAFETY: the context lives.
    unsafe { result::ctx::set_current(context.cu_ctx()) }.map_err(failed("binding the context"))
}

#[inline]
pub fn is_capturing(stream: &CudaStream) -> Result<bool, Error> {
    // SAFETY: the stream lives.
    let status = unsafe { result::stream::is_capturing(stream.cu_stream()) };
    let status = status.map_err(failed("asking about graph capture"))?;
    Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// Runs `queries` so that they cannot spoil a graph that any thread is capturing.
pub fn beside_capture<T>(queries: impl FnOnce() -> T) -> T {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: it swaps this thread's mode with `mode`.
    let mut swap = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
    swap();
    let result = queries();
    swap();
    result
}
