//! The flight recorder, and its dumps in PyTorch's format.

mod dump;
mod pickle;
mod recorder;
mod writer;

pub use dump::{Dump, GroupStatus};
pub use recorder::{Record, Recorder};
pub use writer::{DumpWriter, FileWriter};
