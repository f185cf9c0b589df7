//! Checks that the user's command can be run, before anything is started.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use rustix::fs::{Access, access};

pub fn checked(command: Vec<OsString>) -> anyhow::Result<Vec<OsString>> {
    let program = Path::new(&command[0]);
    ensure!(
        find(program).is_some(),
        "cannot run {}: it is not an executable file, here or on PATH",
        program.display()
    );
    Ok(command)
}

/// Finds a program as a shell would.
pub fn find(program: &Path) -> Option<PathBuf> {
    let runs = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if program.components().count() > 1 {
        return Some(program.into()).filter(runs);
    }
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(program)).find(runs)
}
