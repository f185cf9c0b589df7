//! What is asked of ranks only once their attempt is lost: their flight records, and NCCL's RAS report.
//! Both questions have crashed healthy jobs, and a record with stacks holds the GIL for a while.

use std::fs::File;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rankwarden_protocol::{CallSite, CommState, Rank};
use rustix::fs::{Mode, OFlags};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::sources::flight_recorder::MAX_DUMP_BYTES;
use crate::{DUMP_PIPE, DUMP_PREFIX, rank_files};

/// PyTorch polls its pipe once a second, and its first dump takes as long again.
const DEADLINE: Duration = Duration::from_secs(3);
const MAX_REPORT_BYTES: u64 = 32 << 20;
const REQUEST: &str = "dump-request";

/// The name under which PyTorch itself would write the rank's record of NCCL.
fn file_name(rank: Rank) -> String {
    format!("{DUMP_PREFIX}{rank}")
}

/// Asks the shim for the records with their stacks. Does nothing a second time.
pub fn ask_shim(dir: &Path, rank: Rank) -> io::Result<()> {
    File::create_new(dir.join(REQUEST))?.write_all(file_name(rank).as_bytes())
}

/// Those in the records that the shim has written.
pub fn call_sites(dir: &Path, rank: Rank) -> Vec<CallSite> {
    let names = [file_name(rank), format!("gloo_{}", file_name(rank))];
    let dumps = names.iter().filter_map(|name| rank_files::read(&dir.join(name), MAX_DUMP_BYTES));
    dumps.flat_map(|dump| rankwarden_evidence::call_sites(&dump)).collect()
}

/// Asks a stalled rank for its record of NCCL, and returns the file to expect. PyTorch's first NCCL
/// backend and comm-lib listen on a pipe. Its second has none, so there the shim is asked.
pub fn ask(dir: &Path, rank: Rank, shim_can_dump: bool) -> Option<PathBuf> {
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    match rustix::fs::open(dir.join(format!("{DUMP_PIPE}{rank}.pipe")), flags, Mode::empty()) {
        Ok(pipe) => File::from(pipe).write_all(b"1").ok()?,
        Err(_) if shim_can_dump => ask_shim(dir, rank).ok()?,
        Err(_) => return None,
    }
    Some(dir.join(file_name(rank)))
}

/// Waits until the files stop growing.
pub async fn wait_for(files: &[PathBuf]) {
    let lengths = || {
        files.iter().map(|file| Path::metadata(file).map_or(0, |it| it.len())).collect::<Vec<_>>()
    };
    let written = async {
        let mut before = Vec::new();
        while std::mem::replace(&mut before, lengths()) != before || before.contains(&0) {
            sleep(Duration::from_millis(50)).await;
        }
    };
    let _ = timeout(DEADLINE, written).await;
}

/// RAS must not be asked while a communicator is being built, which only a collective in flight on a
/// health page rules out.
pub fn may_ask_ras<'a>(comms: impl IntoIterator<Item = &'a CommState>) -> bool {
    let on_pages = comms.into_iter().filter(|comm| comm.source.capabilities().is_on_page);
    on_pages.filter_map(|comm| comm.position.as_ref()).any(|position| position.oldest().is_some())
}

/// The report in JSON. Only NCCL 2.28.7 and later agree to that format, and only they are safe to ask.
pub async fn ras(address: SocketAddr) -> Option<String> {
    let ask = async {
        let mut server =
            BufReader::new(TcpStream::connect(address).await.ok()?).take(MAX_REPORT_BYTES);
        for (command, wanted) in [
            ("CLIENT PROTOCOL 2", "SERVER PROTOCOL"),
            ("SET FORMAT json", "OK"),
            ("TIMEOUT 2", "OK"),
        ] {
            server.get_mut().write_all(format!("{command}\n").as_bytes()).await.ok()?;
            let mut answer = String::new();
            server.read_line(&mut answer).await.ok().filter(|_| answer.starts_with(wanted))?;
        }
        server.get_mut().write_all(b"STATUS\n").await.ok()?;
        let mut report = String::new();
        server.read_to_string(&mut report).await.ok().map(|_| report)
    };
    timeout(DEADLINE, ask).await.ok()?
}

#[cfg(test)]
mod tests {
    use rankwarden_protocol::{Collective, Position, Source, Unfinished};
    use tokio::net::TcpListener;

    use super::*;

    #[test]
    fn ras_is_asked_only_with_a_collective_in_flight_on_a_health_page() {
        let in_flight = Unfinished::Oldest(Collective { seq: 0, signature: Default::default() });
        for (source, unfinished, may_ask) in [
            (Source::PluginFull, in_flight, true),
            (Source::PluginLight, in_flight, true),
            (Source::CommLib, in_flight, true),
            (Source::PluginFull, Unfinished::Nothing, false),
            (Source::NcclRecorder, in_flight, false),
            (Source::GlooRecorder, in_flight, false),
        ] {
            let position = Some(Position { unfinished, ..Position::default() });
            let comm = CommState { source, position, ..CommState::default() };
            assert_eq!(may_ask_ras([&comm]), may_ask, "{source}");
        }
    }

    #[tokio::test]
    async fn an_nccl_that_is_too_old_is_never_asked_for_its_status() {
        for (format, report) in [("OK", Some("{}\n")), ("ERROR: Unknown command", None)] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let serve = async {
                let mut client = BufReader::new(listener.accept().await.unwrap().0);
                for answer in ["SERVER PROTOCOL 2", format, "OK", "{}"] {
                    let mut line = String::new();
                    if client.read_line(&mut line).await.unwrap() == 0 {
                        return false;
                    }
                    client.write_all(format!("{answer}\n").as_bytes()).await.unwrap();
                }
                true
            };
            let (was_asked, got) = tokio::join!(serve, ras(listener.local_addr().unwrap()));
            assert_eq!((was_asked, got.as_deref()), (report.is_some(), report));
        }
    }
}
