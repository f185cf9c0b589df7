//! Turns what programs leave behind into evidence. It states facts and blames nobody.

mod bundle;
mod flight_recorder;
mod last_error;
pub mod logs;
mod pickle;
mod secrets;

pub use bundle::{Bundle, BundleError};
pub use flight_recorder::{
    Context, Dump, DumpError, DumpReader, Joined, MAX_DUMP_BYTES, Summary, call_sites, join,
};
pub use last_error::{failure, last_error};
pub use secrets::{Secrets, Texts};
