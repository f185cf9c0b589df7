//! Builds the NCCL plugin, so that the binary can carry it and one installed file is enough.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    for input in ["comm-lib/plugin", "crates/page", "crates/protocol", "Cargo.lock", "Cargo.toml"] {
        println!("cargo::rerun-if-changed=../{input}");
    }
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let (target, target_dir) =
        (variable("TARGET"), PathBuf::from(variable("OUT_DIR")).join("plugin"));
    let status = Command::new(variable("CARGO"))
        .args([
            "build",
            "--locked",
            "--release",
            "--package",
            "rankwarden-plugin",
            "--target",
            &target,
        ])
        .arg("--target-dir")
        .arg(&target_dir)
        // The outer build's flags and wrappers (clippy, coverage) are not for this one.
        .env_remove("RUSTFLAGS")
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env("CARGO_PROFILE_RELEASE_LTO", "true")
        .status()
        .expect("cargo runs");
    assert!(status.success(), "the NCCL plugin did not build");
    let library = target_dir.join(target).join("release/librankwarden_plugin.so");
    println!("cargo::rustc-env=RANKWARDEN_PLUGIN={}", library.display());
}
