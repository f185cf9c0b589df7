//! A bundle on the operator's volume, as one archive. The image has no `tar` for `kubectl cp`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;

/// Writes the bundle in `folder` as a `.tar.gz`, with each slot's archive unpacked into a folder.
pub fn export(folder: &Path, out: impl Write) -> io::Result<()> {
    let mut parts =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    parts.sort();
    let mut archive = tar::Builder::new(GzEncoder::new(out, Compression::fast()));
    archive.append_path_with_name(folder.join("incident.json"), "incident.json")?;
    for part in parts {
        let name = part.file_name().and_then(|name| name.to_str()?.strip_suffix(".tar.gz"));
        let Some(slot) = name.map(Path::new) else { continue };
        for entry in tar::Archive::new(GzDecoder::new(File::open(&part)?)).entries()? {
            // A job made this archive. Links are left out, and the builder refuses a path that climbs.
            let entry = entry?;
            if entry.header().entry_type().is_file() {
                let (mut header, path) = (tar::Header::new_gnu(), slot.join(entry.path()?));
                header.set_size(entry.size());
                header.set_mode(0o644);
                header.set_mtime(entry.header().mtime()?);
                archive.append_data(&mut header, path, entry)?;
            }
        }
    }
    archive.into_inner()?.finish()?.flush()
}
