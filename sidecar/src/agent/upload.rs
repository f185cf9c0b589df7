//! Sends saved evidence on, beside the agent, so that a slow receiver holds nothing up.

use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use rankwarden_protocol::BundleId;
use tokio::sync::mpsc::Receiver;

use super::backoff;
use crate::{detached, files_in};

/// About two minutes' worth.
const TRIES: u32 = 60;

/// A bundle, and the folder with this slot's part of it.
pub type Upload = (BundleId, PathBuf);

/// Sends each folder as a `.tar.gz` of at most `limit` bytes, until the queue is closed and empty.
/// An error that `is_final` is not tried again.
pub async fn send_all<E: Error>(
    mut queue: Receiver<Upload>,
    limit: usize,
    send: impl AsyncFn(BundleId, Vec<u8>) -> Result<(), E>,
    is_final: impl Fn(&E) -> bool,
) {
    while let Some((bundle, dir)) = queue.recv().await {
        let packed = detached(move || pack(&dir, limit)).await.map_err(io::Error::other).flatten();
        let Ok(archive) =
            packed.inspect_err(|error| tracing::warn!("cannot pack evidence: {error}"))
        else {
            continue;
        };
        for tries in 1..=TRIES {
            match send(bundle, archive.clone()).await {
                Ok(()) => tracing::info!("evidence sent to the operator"),
                Err(error) if is_final(&error) || tries == TRIES => {
                    tracing::warn!("cannot send evidence, so it stays in this pod: {error}");
                }
                Err(_) => {
                    tokio::time::sleep(backoff::after(tries)).await;
                    continue;
                }
            }
            break;
        }
    }
}

/// The incident comes first and then the smallest files, so what does not fit is a few large dumps.
fn pack(dir: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let nested = files_in(dir).flat_map(|entry| files_in(&entry).chain([entry]));
    let sized = nested.filter_map(|path| {
        let file = path.symlink_metadata().ok().filter(|file| file.is_file())?;
        Some((!path.ends_with("incident.json"), file.len(), path))
    });
    let mut files: Vec<_> = sized.collect();
    files.sort();
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    archive.follow_symlinks(false);
    // Headers, and data that does not compress, take a little more than the files.
    let mut room = limit as u64 / 16 * 15;
    for (_, size, path) in files {
        match room.checked_sub(size.saturating_add(1024)) {
            Some(left) => room = left,
            None => {
                tracing::warn!("{} is too large to send, and stays in this pod", path.display());
                continue;
            }
        }
        archive.append_path_with_name(&path, path.strip_prefix(dir).map_err(io::Error::other)?)?;
    }
    archive.into_inner()?.finish()
}

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn what_does_not_fit_and_links_are_left_out() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("rank-0")).unwrap();
        for (name, size) in
            [("incident.json", 9000), ("rank-0/dump", 8000), ("rank-0/output.log", 9)]
        {
            fs::write(dir.path().join(name), vec![0; size]).unwrap();
        }
        std::os::unix::fs::symlink("../incident.json", dir.path().join("rank-0/link")).unwrap();
        let packed = super::pack(dir.path(), 16_000).unwrap();
        let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(&packed[..]));
        let names =
            archive.entries().unwrap().map(|it| it.unwrap().path().unwrap().display().to_string());
        assert_eq!(names.collect::<Vec<_>>(), ["incident.json", "rank-0/output.log"]);
    }
}
