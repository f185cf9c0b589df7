//! Where dumps go.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use super::Dump;

/// Receives a rank's dumps. It runs on its own thread, which is abandoned after
/// [`Config::dump_timeout`](crate::Config::dump_timeout).
pub trait DumpWriter: fmt::Debug + Send + Sync {
    /// Stores the dump.
    fn write(&self, dump: &Dump) -> io::Result<()>;

    /// Where the dumps of `rank` go, for messages.
    fn destination(&self, _rank: u32) -> String {
        format!("{self:?}")
    }
}

/// Writes each dump as a pickle, to a prefix followed by the rank. A file appears whole or not at
/// all, and replaces the rank's last one.
#[derive(Clone, Debug)]
pub struct FileWriter {
    prefix: PathBuf,
}

impl FileWriter {
    /// The prefix's folder is made when it is needed.
    pub fn new(prefix: impl Into<PathBuf>) -> Self {
        Self { prefix: prefix.into() }
    }

    pub(crate) fn in_folder(dir: &Path) -> Self {
        Self::new(dir.join("comm_lib_trace_rank_"))
    }

    pub(crate) fn in_cache() -> Self {
        let cache = env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
        Self::in_folder(&cache.unwrap_or_else(env::temp_dir).join("rankwarden"))
    }

    fn path(&self, rank: u32) -> PathBuf {
        let mut path = self.prefix.clone().into_os_string();
        path.push(rank.to_string());
        path.into()
    }
}

impl DumpWriter for FileWriter {
    fn write(&self, dump: &Dump) -> io::Result<()> {
        let path = std::path::absolute(self.path(dump.rank()))?;
        let dir = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        fs::create_dir_all(dir)?;
        // `torchfrtrace` takes any name that ends in a digit for a dump.
        let mut file = tempfile::Builder::new()
            .suffix(".partial")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(dir)?;
        file.write_all(&dump.to_pickle())?;
        Ok(file.persist(&path).map(drop)?)
    }

    fn destination(&self, rank: u32) -> String {
        self.path(rank).display().to_string()
    }
}
