//! Runs groups of calls on one stream, and watches them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DriverError, result};
use rankwarden_page::PageReader;
use rankwarden_protocol::{Op, Trace, env};

use super::enqueue::{DeviceOp, Target};
use super::events::{Events, Launch};
use super::handle::Handle;
use super::nan::NanCheck;
use super::{Nccl, cuda};
use crate::call::Calls;
use crate::element::width;
use crate::group::Group;
use crate::nan::{NAN_BYTES, Pattern};
use crate::setup::GroupSetup;
use crate::watch::{Tracker, Watched};
use crate::{Call, Error};

pub struct NcclEngine {
    pub stream: Arc<CudaStream>,
    pub handle: Arc<Handle>,
    group: Arc<Group>,
    events: Events,
    nan_check: Option<&'static NanCheck>,
    /// What a barrier reduces, and its address.
    byte: (CudaSlice<u8>, CUdeviceptr),
    /// The plugin's page, if it records this communicator.
    plugin: Option<PageReader>,
}

impl NcclEngine {
    pub fn new(stream: Arc<CudaStream>, handle: Handle, setup: &GroupSetup) -> Result<Self, Error> {
        let (config, group) = (&setup.runtime.config, setup.group.clone());
        let failed = cuda::failed("preparing the communicator");
        let nan_check = config.nan_check.then(|| NanCheck::get(&stream)).transpose();
        let byte = stream.alloc_zeros(1).map_err(&failed)?;
        let byte_at = byte.device_ptr(&stream).0;
        let files = config.page_dir.iter().flat_map(std::fs::read_dir).flatten().flatten();
        let plugin = files
            .filter(|file| file.path().extension() == Some(rankwarden_page::EXTENSION.as_ref()))
            .filter_map(|file| PageReader::open(&file.path()).ok())
            .find(|page| page.tagged_trace(group.id, group.rank).is_some());
        let plugin_injects = plugin.is_some() && std::env::var_os(env::FAULT).is_some();
        if setup.runtime.injector.picks_sends() && !plugin_injects {
            return Err(Error::Unsupported(format!(
                "on NCCL, only the plugin can inject a fault with a peer or a step: set it in {}, \
                 under `rankwarden run` and at the watch level `full`",
                env::FAULT
            )));
        }
        Ok(Self {
            nan_check: nan_check.map_err(&failed)?,
            stream,
            handle: Arc::new(handle),
            group,
            events: Events::default(),
            byte: (byte, byte_at),
            plugin,
        })
    }

    /// Enqueues one group. Calls that a graph captures have no numbers, and no events.
    #[inline]
    pub fn launch(&self, tracker: &Tracker, calls: &mut [Call<'_, Nccl>]) -> Result<(), Error> {
        let (stream, config) = (&*self.stream, &tracker.runtime.config);
        let failed = cuda::failed("enqueueing");
        let (first, last) = (calls[0].number, calls[calls.len() - 1].number);
        if first > 0 && !tracker.runtime.injector.is_empty() {
            (first..=last).try_for_each(|number| tracker.hold(number))?;
        }
        // When the guards are dropped, cudarc notes that the stream uses the buffers up to there.
        let (mut placed, mut guards) = (Calls::new(), Calls::new());
        let mut copies = Vec::new();
        for Call { op, input, output, number, corrupt } in calls {
            let input = input.as_ref().map(|buffer| buffer.device_ptr(stream));
            let output = output.as_mut().map(|buffer| buffer.device_ptr_mut(stream));
            let (from, to) = (input.as_ref().map(|it| it.0), output.as_ref().map(|it| it.0));
            guards.push((input, output));
            let any = from.or(to).unwrap_or(self.byte.1);
            let mut call = DeviceOp { op: *op, input: any, output: to.unwrap_or(any) };
            if *corrupt {
                copies.extend(self.corrupt(&mut call).map_err(&failed)?);
            }
            if config.nan_check && op.sends(self.group.rank) {
                self.check(&call, *number).map_err(&failed)?;
            }
            placed.push(call);
        }
        let record = || self.events.record(stream, config.timing).map_err(&failed);
        let start = (first > 0 && config.timing).then(record).transpose()?;
        self.handle.call(|comm| {
            let (library, rank, size) = (self.handle.library, self.group.rank, self.group.size());
            let target = Target { library, comm, stream: stream.cu_stream(), rank, size };
            // SAFETY: the communicator has admitted and checked the calls, and cudarc frees buffers
            // in the order of the stream.
            unsafe { target.enqueue(&placed) }
        })?;
        if first > 0 {
            self.events.add(Launch { first, last, start, end: record()? });
        }
        Ok(())
    }

    fn check(&self, call: &DeviceOp, number: u64) -> Result<(), DriverError> {
        let Some((check, pattern)) = self.nan_check.zip(Pattern::of(call.op.data_type)) else {
            return Ok(());
        };
        // SAFETY: the input has that many elements, and is about to be used on the same stream.
        unsafe { check.launch(&self.stream, number, pattern, call.input, call.op.input) }
    }

    /// Injects a NaN. An input that is not ours to change is copied first.
    #[cold]
    fn corrupt(&self, call: &mut DeviceOp) -> Result<Option<CudaSlice<u8>>, DriverError> {
        let (width, stream) = (width(call.op.data_type), self.stream.cu_stream());
        let in_place = matches!(call.op.kind, Op::AllReduce | Op::Reduce | Op::Broadcast);
        let bytes = call.op.input * width;
        let copy = (!in_place).then(|| self.stream.alloc_zeros(bytes)).transpose()?;
        // SAFETY: both hold `bytes` bytes, and that is at least one element.
        unsafe {
            if let Some(copy) = &copy {
                let original = std::mem::replace(&mut call.input, copy.device_ptr(&self.stream).0);
                result::memcpy_dtod_async(call.input, original, bytes, stream)?;
            }
            result::memset_d8_async(call.input, NAN_BYTES[0], width, stream)?;
        }
        Ok(copy)
    }
}

impl Watched for NcclEngine {
    fn needs_polling(&self) -> bool {
        true
    }

    fn poll(&self, tracker: &Tracker) -> Result<(), Error> {
        let check = || match self.nan_check.and_then(NanCheck::found) {
            Some((number, index)) => Err(tracker.nan(number, index)),
            None => Ok(()),
        };
        check()?;
        // What has finished counts, even if a peer has left since.
        let polled = self.handle.poll();
        cuda::beside_capture(|| self.events.poll(tracker, cuda::failed("running"), check))?;
        polled
    }

    fn interrupt(&self) {
        self.handle.interrupted.store(true, Relaxed);
    }

    fn release(&self) {
        self.nan_check.inspect(|check| check.release());
    }

    fn holds_a_call(&self) -> bool {
        self.handle.holds_a_call()
    }

    fn abort(&self) {
        let _ = cuda::bind(self.stream.context());
        self.handle.abort();
    }

    fn close(&self) {
        let _ = cuda::bind(self.stream.context());
        self.handle.destroy();
        self.nan_check.inspect(|check| check.give_back());
    }

    fn plugin_trace(&self) -> Option<Trace> {
        self.plugin.as_ref()?.tagged_trace(self.group.id, self.group.rank)
    }
}
