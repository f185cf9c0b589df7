//! The health page: a file in shared memory in which a rank records its collectives.
//!
//! Recording takes no lock, allocation or system call. The page outlives a killed process and can
//! be read while the process is stopped, so a reader never waits for the writer: what it cannot
//! read whole, it leaves out.

mod copy;
mod layout;
#[allow(unsafe_code)]
mod mapping;
mod network;
mod position;
mod reader;
mod times;
mod trace;
mod view;
mod writer;

pub use reader::{PageReader, Progress, ReadError};
pub use writer::{CommInfo, Page, Token, Trouble, now};

/// The file extension of pages.
pub const EXTENSION: &str = "page";
