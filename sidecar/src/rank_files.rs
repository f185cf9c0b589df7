//! Reads files that a rank owns. It may have put anything there, so no link is followed, no pipe is
//! waited for, and no file is read without a limit.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, openat};

/// Opens what is no link, without waiting.
pub fn open(dir: impl AsFd, name: &OsStr) -> Option<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    openat(dir, name, flags, Mode::empty()).ok()
}

/// Opens a regular file.
pub fn open_file(path: &Path) -> Option<File> {
    // Opening a pipe would be felt at its other end.
    path.symlink_metadata().ok().filter(|entry| entry.is_file())?;
    open(CWD, path.as_os_str()).map(File::from)
}

/// The first `limit` bytes of a regular file.
pub fn read(path: &Path, limit: u64) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    open_file(path)?.take(limit).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_start_of_a_regular_file_is_read() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name: &str| dir.path().join(name);
        std::fs::write(at("file"), "0123456789").unwrap();
        std::os::unix::fs::symlink("file", at("link")).unwrap();
        rustix::fs::mkfifoat(CWD, at("pipe"), Mode::RWXU).unwrap();
        let read = ["file", "link", "pipe"].map(|name| read(&at(name), 4));
        assert_eq!(read, [Some(b"0123".to_vec()), None, None]);
    }
}
