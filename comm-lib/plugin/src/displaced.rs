//! Finds the profiler plugin that NCCL would have loaded in place of ours.

use std::env::var_os;
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;

use libc::RTLD_NOLOAD;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use rankwarden_protocol::env;
use rankwarden_protocol::nccl_plugins::{file_names, profiler_in_conf_files};

pub struct Displaced {
    pub library: Library,
    /// `None` for a network plugin, which need not have a profiler.
    pub name: Option<OsString>,
}

pub fn open() -> Option<Displaced> {
    let named = var_os(env::NEXT_PLUGIN).filter(|name| !name.is_empty());
    let named = named.or_else(|| profiler_in_conf_files(|name| var_os(name)));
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
    let advice =
        format!("set {}=off to let NCCL load it instead of rankwarden's plugin", env::WATCH_LEVEL);
    let line = format!(
        "rankwarden: the NCCL profiler plugin {name:?} does not run, because {why}; {advice}\n"
    );
    let _ = std::io::stderr().write_all(line.as_bytes());
}

fn open_by_name(kind: &str, name: Option<OsString>, flags: i32) -> Option<Library> {
    // SAFETY: NCCL would have loaded this library into this process itself.
    let open = |name| unsafe { Library::open(Some(name), RTLD_NOW | RTLD_LOCAL | flags) }.ok();
    file_names(kind, name).into_iter().find_map(open)
}
