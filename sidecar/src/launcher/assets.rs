//! The files that the binary carries for its ranks.

use std::io;
use std::path::{Path, PathBuf};

const PLUGIN: &[u8] = include_bytes!(env!("RANKWARDEN_PLUGIN"));
const PACKAGE: &str = "_rankwarden";
/// The path and text of each file in `shim`. `build.rs` lists them.
const MODULES: &[(&str, &str)] = &include!(concat!(env!("OUT_DIR"), "/modules.rs"));

/// Whether a frame of this file is the shim's, and so no part of the job's stack.
pub fn is_shim(file: &str) -> bool {
    Path::new(file).ancestors().skip(1).take(2).any(|folder| folder.ends_with(PACKAGE))
}

pub fn plugin(assets: &Path) -> PathBuf {
    assets.join("libnccl-profiler-rankwarden.so")
}

pub fn shim(assets: &Path) -> PathBuf {
    assets.join("python")
}

/// Each file's path and contents.
fn files(assets: &Path) -> Vec<(PathBuf, &'static [u8])> {
    let modules = MODULES.iter().map(|(path, text)| (shim(assets).join(path), text.as_bytes()));
    modules.chain([(plugin(assets), PLUGIN)]).collect()
}

/// A cleaner of temporary files may have removed some.
pub fn is_whole(assets: &Path) -> bool {
    files(assets).iter().all(|(path, _)| path.is_file())
}

pub fn write(assets: &Path) -> io::Result<()> {
    let write_one = |(path, contents): &(PathBuf, &[u8])| {
        std::fs::create_dir_all(path.parent().unwrap_or(assets))?;
        std::fs::write(path, contents)
    };
    files(assets)
        .iter()
        .try_for_each(write_one)
        .map_err(|e| io::Error::new(e.kind(), format!("cannot write to {}: {e}", assets.display())))
}
