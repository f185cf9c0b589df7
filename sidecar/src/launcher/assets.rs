//! The files that the binary carries for its ranks.

use std::io;
use std::path::{Path, PathBuf};

const PLUGIN: &[u8] = include_bytes!(env!("RANKWARDEN_PLUGIN"));
const SITECUSTOMIZE: &str = include_str!("../../shim/sitecustomize.py");
const PACKAGE: &str = "_rankwarden";
/// The name and text of each module of that package. `build.rs` lists them.
const MODULES: &[(&str, &str)] = &include!(concat!(env!("OUT_DIR"), "/modules.rs"));

/// Whether a frame of this file is the shim's, and so no part of the job's stack.
pub fn is_shim(file: &str) -> bool {
    Path::new(file).parent().is_some_and(|folder| folder.ends_with(PACKAGE))
}

pub fn plugin(assets: &Path) -> PathBuf {
    assets.join("libnccl-profiler-rankwarden.so")
}

pub fn shim(assets: &Path) -> PathBuf {
    assets.join("python")
}

/// Each file's path and contents.
fn files(assets: &Path) -> Vec<(PathBuf, &'static [u8])> {
    let shim = shim(assets);
    let mut files =
        vec![(plugin(assets), PLUGIN), (shim.join("sitecustomize.py"), SITECUSTOMIZE.as_bytes())];
    files.extend(
        MODULES.iter().map(|(name, text)| (shim.join(PACKAGE).join(name), text.as_bytes())),
    );
    files
}

/// A cleaner of temporary files may have removed some.
pub fn is_whole(assets: &Path) -> bool {
    files(assets).iter().all(|(path, _)| path.is_file())
}

pub fn write(assets: &Path) -> io::Result<()> {
    let write_all = || {
        std::fs::create_dir_all(shim(assets).join(PACKAGE))?;
        files(assets).iter().try_for_each(|(path, contents)| std::fs::write(path, contents))
    };
    write_all()
        .map_err(|e| io::Error::new(e.kind(), format!("cannot write to {}: {e}", assets.display())))
}
