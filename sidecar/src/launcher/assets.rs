//! The files that the binary carries for its ranks.

use std::io;
use std::path::{Path, PathBuf};

const PLUGIN: &[u8] = include_bytes!(env!("RANKWARDEN_PLUGIN"));
const SHIM: &[(&str, &str)] = &[
    ("sitecustomize.py", include_str!("../../shim/sitecustomize.py")),
    ("_rankwarden_shim.py", include_str!("../../shim/_rankwarden_shim.py")),
    ("_rankwarden_inner.py", include_str!("../../shim/_rankwarden_inner.py")),
    ("_rankwarden_ending.py", include_str!("../../shim/_rankwarden_ending.py")),
    ("_rankwarden_attach.py", include_str!("../../shim/_rankwarden_attach.py")),
    ("_rankwarden_standby.py", include_str!("../../shim/_rankwarden_standby.py")),
    ("_rankwarden_store.py", include_str!("../../shim/_rankwarden_store.py")),
    ("_rankwarden_timeouts.py", include_str!("../../shim/_rankwarden_timeouts.py")),
    ("_rankwarden_marks.py", include_str!("../../shim/_rankwarden_marks.py")),
    ("_rankwarden_probe.py", include_str!("../../shim/_rankwarden_probe.py")),
    ("_rankwarden_gpu.py", include_str!("../../shim/_rankwarden_gpu.py")),
    ("_rankwarden_recorder.py", include_str!("../../shim/_rankwarden_recorder.py")),
    ("_rankwarden_exchanges.py", include_str!("../../shim/_rankwarden_exchanges.py")),
    ("_rankwarden_errors.py", include_str!("../../shim/_rankwarden_errors.py")),
    ("_rankwarden_guard.py", include_str!("../../shim/_rankwarden_guard.py")),
];

/// Whether a frame of this file is the shim's, and so no part of the job's stack.
pub fn is_shim(file: &str) -> bool {
    SHIM[1..].iter().any(|(name, _)| file.ends_with(name))
}

pub fn plugin(assets: &Path) -> PathBuf {
    assets.join("libnccl-profiler-rankwarden.so")
}

pub fn shim(assets: &Path) -> PathBuf {
    assets.join("python")
}

/// A cleaner of temporary files may have been at it.
pub fn is_whole(assets: &Path) -> bool {
    plugin(assets).is_file() && SHIM.iter().all(|(name, _)| shim(assets).join(name).is_file())
}

pub fn write(assets: &Path) -> io::Result<()> {
    let write_all = || {
        std::fs::create_dir_all(shim(assets))?;
        std::fs::write(plugin(assets), PLUGIN)?;
        SHIM.iter().try_for_each(|(name, text)| std::fs::write(shim(assets).join(name), text))
    };
    write_all()
        .map_err(|e| io::Error::new(e.kind(), format!("cannot write to {}: {e}", assets.display())))
}
