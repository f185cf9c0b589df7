//! Asks a rank's shim for its flight records with their stacks. That holds the GIL for a while, so it is
//! only for an attempt that is lost.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use rankwarden_protocol::{CallSite, Rank};

use super::sources::flight_recorder::MAX_DUMP_BYTES;
use crate::{DUMP_PREFIX, rank_files};

const REQUEST: &str = "dump-request";

/// The name under which PyTorch itself would write the rank's record of NCCL.
pub fn file_name(rank: Rank) -> String {
    format!("{DUMP_PREFIX}{rank}")
}

/// Does nothing a second time.
pub fn send(dir: &Path, rank: Rank) -> io::Result<()> {
    File::create_new(dir.join(REQUEST))?.write_all(file_name(rank).as_bytes())
}

/// Those in the records that the shim has written.
pub fn call_sites(dir: &Path, rank: Rank) -> Vec<CallSite> {
    let names = [file_name(rank), format!("gloo_{}", file_name(rank))];
    let dumps = names.iter().filter_map(|name| rank_files::read(&dir.join(name), MAX_DUMP_BYTES));
    dumps.flat_map(|dump| rankwarden_evidence::call_sites(&dump)).collect()
}
