//! How NCCL names its plugins.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// The files that NCCL tries. It takes a name as a file, or else as the suffix of its default name.
pub fn file_names(kind: &str, name: Option<OsString>) -> Vec<OsString> {
    match name {
        Some(name) => {
            let parts = [format!("libnccl-{kind}-").into(), name.clone(), ".so".into()];
            vec![name, OsString::from_iter(parts)]
        }
        None => vec![format!("libnccl-{kind}.so").into()],
    }
}

/// Unless the variable is set, NCCL takes a setting from the first of its files that has it.
pub fn profiler_in_conf_files(variable: impl Fn(&str) -> Option<OsString>) -> Option<OsString> {
    let given = variable("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let users = given.or_else(|| Some(Path::new(&variable("HOME")?).join(".nccl.conf")));
    let find = |path: PathBuf| {
        let text = std::fs::read(path).ok()?;
        let mut lines = text.split(|byte| *byte == b'\n');
        let name = lines.find_map(|line| line.strip_prefix(b"NCCL_PROFILER_PLUGIN="))?;
        Some(OsString::from_vec(name.trim_ascii_end().to_vec()))
    };
    users.into_iter().chain(["/etc/nccl.conf".into()]).find_map(find).filter(|it| !it.is_empty())
}
