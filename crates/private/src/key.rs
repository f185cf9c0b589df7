//! The secret by which the machines of one job trust each other.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use crate::{make_private_dir, user_dir};

/// The variable that takes the place of the key file.
pub const SECRET: &str = "RANKWARDEN_SECRET";
/// What to do where machines do not share a key file.
pub const ADVICE: &str = "If the machines share no home directory, give them all the same \
    RANKWARDEN_SECRET, as from `openssl rand -hex 16`";
/// Whoever can reach the port can test guesses at it without asking us.
const SHORTEST: usize = 16;
/// Slurm, PBS, LSF, Flux and Grid Engine.
const JOB_IDS: [&str; 5] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID", "JOB_ID"];

/// `RANKWARDEN_SECRET`, or else the user's key file with the scheduler's job id. The file keeps other
/// users out, and the id this user's other jobs.
pub fn find() -> anyhow::Result<Vec<u8>> {
    if let Some(secret) = std::env::var_os(SECRET).filter(|secret| !secret.is_empty()) {
        ensure!(
            secret.len() >= SHORTEST,
            "{SECRET} needs at least {SHORTEST} characters, as from `openssl rand -hex 16`"
        );
        return Ok(secret.into_vec());
    }
    let folder = user_dir("XDG_CONFIG_HOME", ".config");
    let path: PathBuf = folder
        .with_context(|| format!("there is no home directory for a key file. {ADVICE}"))?
        .join("key");
    let mut key = read_or_create(&path).map_err(|error| {
        anyhow::anyhow!("cannot use the key file {}: {error}. {ADVICE}", path.display())
    })?;
    let is_grid_engine = std::env::var_os("SGE_ROOT").is_some();
    let mut names = JOB_IDS.iter().filter(|name| **name != "JOB_ID" || is_grid_engine);
    key.extend(names.find_map(std::env::var_os).unwrap_or_default().into_vec());
    Ok(key)
}

fn read_or_create(path: &Path) -> anyhow::Result<Vec<u8>> {
    if !path.exists() {
        create(path)?;
    }
    let file = File::open(path)?;
    let stat = file.metadata()?;
    ensure!(stat.uid() == rustix::process::geteuid().as_raw(), "it belongs to another user");
    ensure!(
        stat.mode() & 0o077 == 0,
        "other users can open it, so delete it or run `chmod 600` on it"
    );
    let mut key = Vec::new();
    file.take(4096).read_to_end(&mut key)?;
    ensure!(key.trim_ascii().len() >= SHORTEST, "it has fewer than {SHORTEST} characters");
    Ok(key.trim_ascii().into())
}

/// A new key, in hexadecimal.
pub fn random() -> io::Result<String> {
    let mut bytes = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// Several machines may try at once. The file appears whole, and the first one's stays.
fn create(path: &Path) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    make_private_dir(folder)?;
    let mut new = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(new, "{}", random()?)?;
    new.as_file().sync_all()?;
    match new.persist_noclobber(path) {
        Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => Err(failed.error),
        _ => Ok(()),
    }
}
