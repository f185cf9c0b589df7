//! The NCCL profiler plugin: writes the health page from inside any NCCL program.
//!
//! NCCL calls it on the threads that launch and drive collectives, so a callback never blocks,
//! allocates, fails or unwinds. Without a page it goes quiet and the job goes on.

#[allow(unsafe_code)]
mod abi;
mod recorder;
