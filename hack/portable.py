"""The binary that the image, the archive and the wheel hold: one file that runs on old systems."""

from __future__ import annotations

import argparse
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


def manifest(key: str) -> str:
    """The first text with this key in the workspace's Cargo.toml."""
    text = (ROOT / "Cargo.toml").read_text()
    return str(re.findall(rf'^{key} = "(.+)"', text, re.MULTILINE)[0])


def add_binary_flags(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--binary", type=Path, help="pack this binary, and build none")
    source.add_argument(
        "--arch", choices=ARCHITECTURES.values(), help="cross-compile; rustup must have the target"
    )


def chosen_binary(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Path:
    if not args.binary:
        machines = {arch: machine for machine, arch in ARCHITECTURES.items()}
        return build(machines.get(args.arch, platform.machine()))
    if not args.binary.is_file():
        parser.error(f"there is no binary {args.binary}")
    return Path(args.binary)


def build(machine: str) -> Path:
    command = [str(ROOT / "hack/portable-cargo"), "build", "--profile=dist", "--package=rankwarden"]
    env = {**os.environ, "CARGO_TARGET_DIR": str(TARGET), "RANKWARDEN_MACHINE": machine}
    if code := subprocess.call(command, env=env):
        sys.exit(code)
    binary = TARGET / f"{machine}-unknown-linux-gnu/dist/rankwarden"
    check_glibc(binary)
    return binary


def machine_of(binary: Path) -> str:
    with binary.open("rb") as file:
        header = file.read(20)
    machine = ELF_MACHINES.get(int.from_bytes(header[18:], "little"))
    if not header.startswith(b"\x7fELF") or not machine:
        sys.exit(f"{binary} is no Linux program for {' or '.join(ARCHITECTURES)}")
    return machine


def check_glibc(binary: Path) -> None:
    """Exits if the binary needs a newer glibc than the oldest that we support."""
    # The libraries that it loads into ranks lie inside it, so this finds their symbol versions too.
    needed = max(map(int, re.findall(rb"\0GLIBC_2\.(\d+)", binary.read_bytes())), default=0)
    if (2, needed) > GLIBC:
        sys.exit(
            f"{binary} needs glibc 2.{needed}, which older systems lack; "
            "build it with hack/portable-cargo"
        )
