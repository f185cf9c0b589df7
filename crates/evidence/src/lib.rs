//! Turns what programs leave behind into evidence. It states facts and blames nobody.

mod flight_recorder;
mod last_error;

pub use flight_recorder::{Dump, DumpError};
pub use last_error::{failure, last_error};
