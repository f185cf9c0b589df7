//! Whether the user's own NCCL profiler plugin can run behind ours.
//!
//! Ours speaks version 4 of NCCL's interface and later ones. A plugin with an earlier version may
//! need that: it has no other, or the job's NCCL is older than 2.27.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rankwarden_protocol::nccl_plugins::{file_names, profiler_in_conf_files};
use regex::bytes::Regex;

/// Where the loader looks last.
const SYSTEM_FOLDERS: [&str; 4] = ["/lib64", "/usr/lib64", "/lib", "/usr/lib"];

/// The plugin that NCCL would load, if it has a version of the interface that ours cannot run.
/// The file is read and not loaded, so none of its code runs here.
pub fn with_old_interface(inherited: impl Fn(&str) -> Option<OsString>) -> Option<PathBuf> {
    let variable = |name: &str| inherited(name).filter(|value| !value.is_empty());
    let named = variable(super::environment::PLUGIN).or_else(|| profiler_in_conf_files(variable));
    let networks = variable("NCCL_NET_PLUGIN").unwrap_or_default();
    // NCCL looks into its network plugin next.
    let networks = networks.as_bytes().split(|byte| *byte == b',').flat_map(|name| {
        file_names("net", Some(OsStr::from_bytes(name).into()).filter(|_| !name.is_empty()))
    });
    let folders = variable("LD_LIBRARY_PATH").unwrap_or_default();
    let cache = std::fs::read("/etc/ld.so.cache").unwrap_or_default();
    let mut names = file_names("profiler", named).into_iter().chain(networks);
    let path = names.find_map(|name| find(Path::new(&name), &folders, &cache))?;
    let old = Regex::new(r"\x00ncclProfiler_v[123]\x00").expect("the pattern is valid");
    old.is_match(&std::fs::read(&path).ok()?).then_some(path)
}

/// The file that `dlopen` would find. The loader's cache ends with the paths of its libraries.
fn find(name: &Path, folders: &OsStr, cache: &[u8]) -> Option<PathBuf> {
    if name.components().count() > 1 {
        return name.is_file().then(|| name.into());
    }
    let on_path = std::env::split_paths(folders).filter(|_| !folders.is_empty());
    let cached = cache.split(|byte| *byte == 0).map(|path| Path::new(OsStr::from_bytes(path)));
    let cached = cached.filter(|path| path.is_absolute() && path.ends_with(name));
    let system = SYSTEM_FOLDERS.iter().map(|folder| Path::new(folder).join(name));
    let mut paths = on_path.map(|it| it.join(name)).chain(cached.map(PathBuf::from)).chain(system);
    paths.find(|path| path.is_file())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_plugin_is_found_wherever_nccl_looks() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name).display().to_string();
        for (name, text) in [
            ("libnccl-profiler-old.so", "\0ncclProfiler_v3\0"),
            ("libnccl-profiler-new.so", "\0ncclProfiler_v4\0ncclProfiler_v10\0"),
            ("libnccl-net-both.so", "\0ncclProfiler_v4\0ncclProfiler_v2\0"),
            ("nccl.conf", "NCCL_PROFILER_PLUGIN=old\n"),
        ] {
            std::fs::write(path(name), text).unwrap();
        }
        for (name, value, is_old) in [
            ("NCCL_PROFILER_PLUGIN", "old".into(), true),
            ("NCCL_PROFILER_PLUGIN", path("libnccl-profiler-old.so"), true),
            ("NCCL_PROFILER_PLUGIN", "new".into(), false),
            ("NCCL_PROFILER_PLUGIN", "missing".into(), false),
            ("NCCL_CONF_FILE", path("nccl.conf"), true),
            ("NCCL_NET_PLUGIN", "missing,both".into(), true),
        ] {
            let found = with_old_interface(|asked| match asked {
                "LD_LIBRARY_PATH" => Some(folder.path().into()),
                _ => (asked == name).then(|| value.clone().into()),
            });
            assert_eq!(found.is_some(), is_old, "{name}={value}");
        }
    }
}
