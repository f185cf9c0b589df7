//! PyTorch's flight recorder: a ring of a rank's latest operations.
//!
//! ```text
//! file ─parse─▶ Dump ─ring─▶ Summary ─identify, select─▶ one for each rank ─join─▶ Case
//!                 └─live─▶ Position
//! ```
//!
//! A [`Summary`] is small, and is made from one file alone. What a ring leaves open (whose it is,
//! who is in a group, whether an entry really finished) is settled when the job's rings are joined.

mod call_sites;
mod entry;
mod group;
mod grouping;
mod identify;
mod join;
mod live;
mod members;
mod parse;
mod ring;
mod select;
mod summary;

use rankwarden_protocol::{Frame, Rank};

pub use self::call_sites::call_sites;
use self::entry::{Backend, Entry};
pub use self::join::{Joined, LogFacts, join};
use self::members::Members;
pub use self::summary::Summary;
use crate::pickle::{self, Document};

/// The largest dump that is read.
pub const MAX_DUMP_BYTES: usize = pickle::MAX_BYTES;

/// One rank's ring.
#[derive(Debug, Default)]
pub struct Dump {
    /// Only comm-lib says whose dump it is.
    rank: Option<Rank>,
    backend: Option<Backend>,
    groups: Vec<Group>,
    statuses: Vec<PgStatus>,
    /// Oldest first.
    entries: Vec<Entry>,
    /// Where the last entry was issued.
    last_call: Vec<Frame>,
    /// One more than the greatest rank that it mentions.
    world_size: u32,
    /// The record at which the groups of interest begin.
    first_record: u64,
}

/// A process group, as one of its ranks describes it.
#[derive(Clone, Debug, Default)]
struct Group {
    /// The same on all of its ranks. Before PyTorch 2.4 groups have none.
    name: Option<String>,
    description: String,
    members: Option<Members>,
    /// Its number within this process.
    pg_id: Option<u64>,
}

/// The numbers of the latest operations of the group with this `pg_id`.
#[derive(Clone, Copy, Debug)]
struct PgStatus {
    pg_id: u64,
    enqueued: Option<u64>,
    completed: Option<u64>,
}

/// Why a dump could not be read.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct DumpError(Reason);

#[derive(Debug, thiserror::Error)]
enum Reason {
    #[error(transparent)]
    Format(pickle::Error),
    #[error("it is not a flight recorder dump")]
    Foreign,
    #[error("its entry {0} has no group, sequence number or name")]
    Entry(usize),
}

impl DumpError {
    /// Whether the file is sound, but holds something else.
    pub fn is_foreign(&self) -> bool {
        matches!(self.0, Reason::Foreign)
    }

    /// Whether the file is a pickle of a program's objects, such as a checkpoint.
    pub fn holds_objects(&self) -> bool {
        matches!(self.0, Reason::Format(pickle::Error::Opcode(_)))
    }
}

/// Reads dumps one after another, in the same memory.
#[derive(Default)]
pub struct DumpReader(Document);

impl DumpReader {
    /// Whether a file that begins so is a pickle.
    pub fn is_pickle(head: &[u8]) -> bool {
        pickle::is_pickle(head)
    }

    /// Reads a pickle or JSON.
    pub fn read(&mut self, bytes: &[u8]) -> Result<Dump, DumpError> {
        let read = if pickle::is_pickle(bytes) { pickle::read } else { pickle::read_json };
        read(bytes, &mut self.0).map_err(Reason::Format).and_then(parse::dump).map_err(DumpError)
    }
}

impl Group {
    /// Whether it is the group of all ranks.
    fn is_world(&self) -> bool {
        match &self.name {
            Some(name) => name == "0" || self.description == "default_pg",
            None => self.pg_id == Some(0),
        }
    }
}
