//! A pseudo-terminal for a rank's standard error, so that progress bars and colours work while we
//! still read it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{
    OptionalActions, OutputModes, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize,
};

/// The end that we read, and the end that the rank writes to.
pub fn open() -> io::Result<(OwnedFd, OwnedFd)> {
    let ours = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    grantpt(&ours)?;
    unlockpt(&ours)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let theirs = rustix::fs::open(&*ptsname(&ours, Vec::new())?, flags, Mode::empty())?;
    // Our own terminal will turn each line feed into two bytes.
    let mut settings = tcgetattr(&theirs)?;
    settings.output_modes.remove(OutputModes::OPOST);
    tcsetattr(&theirs, OptionalActions::Now, &settings)?;
    copy_size(&ours);
    Ok((ours, theirs))
}

/// Gives it the size that our own terminal has now.
pub fn copy_size(terminal: impl AsFd) {
    let _ = tcgetwinsize(io::stderr()).and_then(|size| tcsetwinsize(terminal, size));
}
