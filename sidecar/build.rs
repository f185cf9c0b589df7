//! Builds the libraries that ranks load, so that the binary can carry them and one installed file is
//! enough.

use std::env;
use std::path::PathBuf;
use std::process::Command;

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
    build("plugin", "unwind");
    build("preload", "abort");
}

fn build(name: &str, panic: &str) {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let (target, target_dir) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")).join(name));
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--release", "--target", &target])
        .arg(format!("--package=rankwarden-{name}"))
        .arg("--target-dir")
        .arg(&target_dir)
        // The outer build's flags and wrappers (clippy, coverage) are not for this one.
        .env_remove("RUSTFLAGS")
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env("CARGO_PROFILE_RELEASE_LTO", "true")
        .env("CARGO_PROFILE_RELEASE_PANIC", panic)
        .status()
        .expect("cargo runs");
    assert!(status.success(), "rankwarden-{name} did not build");
    let library = target_dir.join(target).join(format!("release/librankwarden_{name}.so"));
    println!("cargo::rustc-env=RANKWARDEN_{}={}", name.to_uppercase(), library.display());
}
