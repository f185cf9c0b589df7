"""The binary that the image, the archive and the wheel hold: one file that runs on old systems."""

from __future__ import annotations

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
GLIBC = (2, 28)
# From Rust's and Python's names to those of images.
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
ELF_MACHINES = {62: "x86_64", 183: "aarch64"}


def manifest(key: str, folder: str = ".") -> str:
    """The first text with this key in a Cargo.toml."""
    text = (ROOT / folder / "Cargo.toml").read_text()
    return str(re.findall(rf'^{key} = "(.+)"', text, re.MULTILINE)[0])


def build(machine: str = platform.machine(), for_tests: bool = False) -> Path:
    what = ["--workspace", "--all-targets"] if for_tests else ["--release", "-p", "rankwarden"]
    env = {**os.environ, "CARGO_TARGET_DIR": str(TARGET), "RANKWARDEN_MACHINE": machine}
    if code := subprocess.call([ROOT / "hack/portable-cargo", "build", *what], env=env):
        sys.exit(code)
    profile = "debug" if for_tests else "release"
    return TARGET / f"{machine}-unknown-linux-gnu" / profile / "rankwarden"


def check(binary: Path) -> str:
    """Exits unless the binary keeps to the glibc floor. Returns the machine that it is for."""
    data = binary.read_bytes()
    machine = ELF_MACHINES.get(int.from_bytes(data[18:20], "little"))
    if not data.startswith(b"\x7fELF") or not machine:
        sys.exit(f"{binary} is no Linux program for {' or '.join(ARCHITECTURES)}")
    # The libraries that it loads into ranks lie inside it, so this finds their symbol versions too.
    needed = max(map(int, re.findall(rb"\0GLIBC_2\.(\d+)", data)), default=0)
    if (2, needed) > GLIBC:
        sys.exit(
            f"{binary} needs glibc 2.{needed}, which older systems lack; "
            "build it with hack/portable-cargo"
        )
    return machine
