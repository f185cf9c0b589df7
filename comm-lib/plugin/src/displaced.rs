//! Finds the profiler plugin that NCCL would have loaded in place of ours.

use std::env::var_os;
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use libc::RTLD_NOLOAD;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use rankwarden_protocol::env;

pub struct Displaced {
    pub library: Library,
    /// `None` for a network plugin, which need not have a profiler.
    pub name: Option<OsString>,
}

pub fn open() -> Option<Displaced> {
    let named = var_os(env::NEXT_PLUGIN).filter(|name| !name.is_empty()).or_else(in_conf_files);
    if named.as_ref().is_some_and(|name| name.eq_ignore_ascii_case("none")) {
        return None;
    }
    if let Some(library) = open_by_name("profiler", named.clone(), 0) {
        let name = named.unwrap_or_else(|| "libnccl-profiler.so".into());
        return Some(Displaced { library, name: Some(name) });
    }
    if let Some(name) = named {
        warn(&name, "it cannot be loaded");
    }
    // NCCL looks into its network plugin next.
    let networks = var_os("NCCL_NET_PLUGIN").unwrap_or_default().into_vec();
    let mut names = networks
        .split(|byte| *byte == b',')
        .map(|name| Some(OsString::from_vec(name.to_vec())).filter(|name| !name.is_empty()));
    let library = names.find_map(|name| open_by_name("net", name, RTLD_NOLOAD))?;
    Some(Displaced { library, name: None })
}

/// Tells the user that their plugin does not run.
pub fn warn(name: &OsString, why: &str) {
    let advice = format!("set {}=off to leave it to NCCL", env::WATCH_LEVEL);
    let line = format!(
        "rankwarden: the NCCL profiler plugin {name:?} does not run, because {why}; {advice}\n"
    );
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// NCCL takes a name as a file, or else as the suffix of its default name.
fn open_by_name(kind: &str, name: Option<OsString>, flags: i32) -> Option<Library> {
    let candidates = match name {
        Some(name) => {
            let parts = [format!("libnccl-{kind}-").into(), name.clone(), ".so".into()];
            vec![name, OsString::from_iter(parts)]
        }
        None => vec![format!("libnccl-{kind}.so").into()],
    };
    // SAFETY: NCCL would have loaded this library into this process itself.
    let open = |name| unsafe { Library::open(Some(name), RTLD_NOW | RTLD_LOCAL | flags) }.ok();
    candidates.into_iter().find_map(open)
}

/// NCCL takes a setting from the first of its files that has it, unless the variable is set, as ours is.
fn in_conf_files() -> Option<OsString> {
    let given = var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let users = given.or_else(|| Some(Path::new(&var_os("HOME")?).join(".nccl.conf")));
    let find = |path: PathBuf| {
        let text = std::fs::read(path).ok()?;
        let mut lines = text.split(|byte| *byte == b'\n');
        let name = lines.find_map(|line| line.strip_prefix(b"NCCL_PROFILER_PLUGIN="))?;
        Some(OsString::from_vec(name.trim_ascii_end().to_vec()))
    };
    users.into_iter().chain(["/etc/nccl.conf".into()]).find_map(find).filter(|it| !it.is_empty())
}
