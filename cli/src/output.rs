//! Where a command's answer goes: the terminal, a pipe or a file.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::Context;
use rankwarden_evidence::Secrets;
use rankwarden_render::plain;

const OWNER_ONLY: u32 = 0o600;

pub fn wants_colour() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none()
}

/// Returns whether anyone still reads. A reader such as `head` may leave early, which is no error.
pub fn print(text: &str) -> io::Result<bool> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true),
    }
}

/// As [`File::create`], but only its owner can read the file, even one that was there before. A
/// terminal or a pipe is left as it is.
pub fn create_private(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.write(true).mode(OWNER_ONLY);
    let file = options.clone().create(true).truncate(true).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.mode() & 0o077 == 0 {
        return Ok(file);
    }
    match file.set_permissions(Permissions::from_mode(OWNER_ONLY)) {
        Ok(()) => Ok(file),
        Err(error) if path.is_symlink() => Err(error),
        // It is someone else's, or on a file system without modes, where a new one does as well.
        Err(_) => fs::remove_file(path).and_then(|()| options.create_new(true).open(path)),
    }
}

/// Fills a file that only its owner can read.
pub fn write(
    path: &Path,
    fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> anyhow::Result<()> {
    let written = create_private(path).map(BufWriter::new).and_then(|mut file| {
        fill(&mut file)?;
        file.flush()
    });
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// One line on standard error, without secrets.
pub fn say(text: &str) {
    let _ = writeln!(io::stderr(), "{}", plain(&Secrets::own().redact(text)));
}
