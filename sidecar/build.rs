//! Builds the libraries that ranks load and lists the shim's modules, so that the binary can carry them
//! and one installed file is enough.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, io};

const INPUTS: [&str; 6] = [
    "comm-lib/plugin",
    "crates/page",
    "crates/protocol",
    "sidecar/preload",
    "Cargo.lock",
    "Cargo.toml",
];

fn main() {
    for input in INPUTS {
        println!("cargo::rerun-if-changed=../{input}");
    }
    build("PLUGIN", "plugin", "unwind", &["--lib"], "librankwarden_plugin.so");
    build("PRELOAD", "preload", "abort", &["--lib"], "librankwarden_preload.so");
    let alone = ["-Crelocation-model=static", "-Clink-arg=-static", "-Clink-arg=-nostdlib"];
    let program = [&["--bin=keep-preload", "--"], &alone[..]].concat();
    build("KEEP_PRELOAD", "preload", "abort", &program, "keep-preload");
    list_modules().expect("the shim's modules can be listed");
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn list_modules() -> io::Result<()> {
    let shim = PathBuf::from(variable("CARGO_MANIFEST_DIR")).join("shim");
    println!("cargo::rerun-if-changed=shim");
    let (mut modules, mut folders) = (BTreeSet::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(shim.join(&folder))? {
            let entry = entry?;
            let name = folder.join(entry.file_name());
            if entry.file_type()?.is_dir() {
                folders.push(name);
            } else if name.extension() == Some("py".as_ref()) {
                modules.insert(format!("({name:?}, include_str!({:?})),", entry.path()));
            }
        }
    }
    let list = format!("[{}]", String::from_iter(modules));
    fs::write(PathBuf::from(variable("OUT_DIR")).join("modules.rs"), list)
}

/// Builds `file` from the package `name`, and gives its path in `RANKWARDEN_{key}`.
///
/// The profile is always `dist`, so that tests load the same libraries as a published binary.
fn build(key: &str, name: &str, panic: &str, arguments: &[&str], file: &str) {
    let (target, target_dir) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")).join(name));
    let status = Command::new(variable("CARGO"))
        .args(["rustc", "--locked", "--profile=dist", "--target", &target])
        .arg(format!("--package=rankwarden-{name}"))
        .arg("--target-dir")
        .arg(&target_dir)
        .args(arguments)
        // The outer build's flags and wrappers (clippy, coverage) are not for this one.
        .env_remove("RUSTFLAGS")
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env("CARGO_PROFILE_DIST_LTO", "true")
        .env("CARGO_PROFILE_DIST_PANIC", panic)
        .status()
        .expect("cargo runs");
    assert!(status.success(), "rankwarden-{name} did not build");
    let path = target_dir.join(target).join("dist").join(file);
    println!("cargo::rustc-env=RANKWARDEN_{key}={}", path.display());
}
