//! The NCCL profiler plugin: writes the health page from inside any NCCL program.
//!
//! NCCL calls it on the threads that launch and drive collectives, so an event's callback never
//! blocks, allocates, fails or unwinds. Without a page it goes quiet and the job goes on.

mod abi;
#[allow(unsafe_code)]
mod chain;
#[allow(unsafe_code)]
mod displaced;
#[allow(unsafe_code)]
mod entry;
mod handle;
mod level;
mod mock;
mod pairs;
mod recorder;
#[allow(unsafe_code)]
mod registration;
#[allow(unsafe_code)]
mod release;
