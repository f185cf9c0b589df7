//! A bundle in a folder, as one archive. The image has no `tar` for `kubectl cp`.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use rankwarden_transport::MAX_EVIDENCE_BYTES;

use super::wire::INDEX;

/// An agent's archive holds half of this at most.
const MAX_UNPACKED: u64 = 2 * MAX_EVIDENCE_BYTES as u64;

/// Writes the bundle in `folder` as a `.tar.gz`, with each slot's archive unpacked into a folder.
/// One that cannot be unpacked goes in as it is.
pub fn export(folder: &Path, out: impl Write) -> io::Result<()> {
    let mut parts =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    parts.sort();
    let mut archive = tar::Builder::new(GzEncoder::new(out, Compression::fast()));
    append_file(&folder.join(INDEX), INDEX, &mut archive)?;
    for part in parts {
        let name = part.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let Some(slot) = name.strip_suffix(".tar.gz").map(Path::new) else { continue };
        // What has been written cannot be taken back, so it is tried out first.
        match unpack(&part, slot, &mut tar::Builder::new(io::sink())) {
            Ok(()) => unpack(&part, slot, &mut archive)?,
            Err(_) => append_file(&part, name, &mut archive)?,
        }
    }
    archive.into_inner()?.finish()?.flush()
}

/// A job made this archive. Links are left out, and the builder refuses a path that climbs.
fn unpack(part: &Path, slot: &Path, archive: &mut tar::Builder<impl Write>) -> io::Result<()> {
    for entry in
        tar::Archive::new(GzDecoder::new(File::open(part)?).take(MAX_UNPACKED)).entries()?
    {
        let entry = entry?;
        if entry.header().entry_type().is_file() {
            let mut header = private_header(entry.size(), entry.header().mtime()?);
            archive.append_data(&mut header, slot.join(entry.path()?), entry)?;
        }
    }
    Ok(())
}

fn append_file(path: &Path, name: &str, archive: &mut tar::Builder<impl Write>) -> io::Result<()> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let mut header = private_header(metadata.len(), metadata.mtime().max(0) as u64);
    archive.append_data(&mut header, name, file)
}

/// Only whoever unpacks the file can read it.
fn private_header(size: u64, modified: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o600);
    header.set_mtime(modified);
    header
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packed(name: &str) -> Vec<u8> {
        let (mut header, text) = (tar::Header::new_gnu(), "a line\n".repeat(9999));
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_size(text.len() as u64);
        header.set_cksum();
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        archive.append(&header, text.as_bytes()).unwrap();
        archive.into_inner().unwrap().finish().unwrap()
    }

    #[test]
    fn a_bad_archive_stays_packed_and_spoils_no_other() {
        let (folder, good) = (tempfile::tempdir().unwrap(), packed("rank-0/output.log"));
        for (name, bytes) in [
            (INDEX, b"{}".as_slice()),
            ("slot-0.tar.gz", &packed("../outside")),
            ("slot-1.tar.gz", &good[..good.len() / 2]),
            ("slot-2.tar.gz", &good),
        ] {
            fs::write(folder.path().join(name), bytes).unwrap();
        }
        let mut out = Vec::new();
        export(folder.path(), &mut out).unwrap();
        let mut archive = tar::Archive::new(GzDecoder::new(&out[..]));
        let entries = archive.entries().unwrap().map(Result::unwrap);
        let private = entries.filter(|it| it.header().mode().unwrap() == 0o600);
        let names = private.map(|it| it.path().unwrap().display().to_string());
        assert_eq!(
            names.collect::<Vec<_>>(),
            [INDEX, "slot-0.tar.gz", "slot-1.tar.gz", "slot-2/rank-0/output.log"]
        );
    }
}
