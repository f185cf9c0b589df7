//! The launcher's limit on open files. It needs several for each rank.

use std::sync::LazyLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// A rank's socket, pipes and log files, its standby's, and the files that the agent reads.
const FILES_PER_RANK: u64 = 16;
const FILES_BESIDES: u64 = 32;

static INHERITED: LazyLock<Option<u64>> = LazyLock::new(|| {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    limit.current
});

/// Raises the soft limit to the hard one, and returns what it was. Ranks get that.
pub fn raise_open_files() -> Option<u64> {
    *INHERITED
}

/// Says what is wrong if this process cannot open enough files for so many ranks and connections.
pub fn check_open_files(ranks: u32, connections: u32) -> Result<(), String> {
    raise_open_files();
    let needed = FILES_BESIDES + FILES_PER_RANK * u64::from(ranks) + u64::from(connections);
    match getrlimit(Resource::Nofile).current {
        Some(limit) if limit < needed => Err(format!(
            "rankwarden needs about {needed} open files for {ranks} ranks, and the limit is {limit}; \
             raise it with `ulimit -n`"
        )),
        _ => Ok(()),
    }
}
