#!/usr/bin/env python3
"""Builds rankwarden's release archive or its pip wheel, and prints the path.

Both hold the one binary, linked against glibc 2.28, and the two names by which kubectl finds a
plugin and its completion. The wheel, which maturin packs as pyproject.toml says, adds the Python
package and an SBOM. In one checkout, the same binary always gives the same bytes.
"""

from __future__ import annotations

import argparse
import gzip
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from portable import (
    ARCHITECTURES,
    GLIBC,
    ROOT,
    TARGET,
    add_binary_flags,
    check_glibc,
    chosen_binary,
    machine_of,
    manifest,
)

MATURIN = "1.16.0"
ALIASES = sorted(path.name for path in (ROOT / "cli/wheel/scripts").iterdir())
# 1980, the earliest time that a wheel can hold. tar warns of a time of zero.
FILE_TIME = 315_532_800


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["archive", "wheel"])
    parser.add_argument("--output", type=Path, default=TARGET / "packages", metavar="FOLDER")
    add_binary_flags(parser)
    args = parser.parse_args()
    binary = chosen_binary(parser, args)
    machine = machine_of(binary)
    check_glibc(binary)
    name, data = (archive if args.kind == "archive" else wheel)(binary, machine)
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / name).write_bytes(data)
    print(args.output / name)


def archive(binary: Path, machine: str) -> tuple[str, bytes]:
    folder = f"rankwarden-{manifest('version')}-linux-{ARCHITECTURES[machine]}"
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:

        def add(name: str, mode: int, data: bytes = b"", link: str = "") -> None:
            entry = tarfile.TarInfo(f"{folder}/{name}")
            entry.type = tarfile.SYMTYPE if link else tarfile.REGTYPE
            entry.mode, entry.size, entry.linkname = mode, len(data), link
            entry.mtime = FILE_TIME
            tar.addfile(entry, io.BytesIO(data))

        add("bin/rankwarden", 0o755, binary.read_bytes())
        for alias in ALIASES:
            add(f"bin/{alias}", 0o777, link="rankwarden")
        add("share/doc/rankwarden/LICENSE", 0o644, (ROOT / "LICENSE").read_bytes())
    return f"{folder}.tar.gz", gzip.compress(buffer.getvalue(), compresslevel=6, mtime=0)


def wheel(binary: Path, machine: str) -> tuple[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | {
            "CARGO": str(ROOT / "hack/prebuilt-cargo"),
            # maturin moves this file away while it works, so it gets a copy.
            "RANKWARDEN_BINARY": shutil.copy(binary, f"{scratch}/rankwarden"),
            "SOURCE_DATE_EPOCH": str(FILE_TIME),
        }
        flags = [
            f"--target={machine}-unknown-linux-gnu",
            f"--compatibility=manylinux_{GLIBC[0]}_{GLIBC[1]}",
            f"--target-dir={scratch}/target",
            f"--out={scratch}",
        ]
        if code := subprocess.call([maturin(), "build", *flags], cwd=ROOT, env=env):
            sys.exit(code)
        (built,) = Path(scratch).glob("*.whl")
        return built.name, built.read_bytes()


def maturin() -> Path:
    """Installs it into the target folder, unless it is there."""
    folder = TARGET / f"maturin-{MATURIN}"
    if not (folder / "bin/maturin").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = ["install", "--quiet", f"maturin=={MATURIN}"]
        subprocess.run([folder / "bin/pip", *install], check=True)
    return folder / "bin/maturin"


if __name__ == "__main__":
    main()
