#!/usr/bin/env python3
"""Builds rankwarden's release archive or its pip wheel, and prints the path.

Both hold the one binary, linked against glibc 2.28, and the two names by which kubectl finds a
plugin and its completion. The same binary always gives the same bytes.
"""

from __future__ import annotations

import argparse
import base64
import gzip
import hashlib
import io
import platform
import stat
import tarfile
import zipfile
from pathlib import Path

from portable import ARCHITECTURES, GLIBC, ROOT, TARGET, build, check, manifest

VERSION = manifest("version")
ALIASES = ["kubectl-rankwarden", "kubectl_complete-rankwarden"]
# A wheel cannot hold links. pipx links to these scripts from elsewhere, hence readlink.
ALIAS = """#!/usr/bin/env bash
exec -a {name} "$(dirname "$(readlink -f "$0")")/rankwarden" "$@"
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["archive", "wheel"])
    parser.add_argument("--output", type=Path, default=TARGET / "dist", metavar="FOLDER")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--binary", type=Path, help="pack this binary, and build none")
    source.add_argument(
        "--arch", choices=ARCHITECTURES.values(), help="cross-compile; rustup must have the target"
    )
    args = parser.parse_args()
    if args.binary and not args.binary.is_file():
        parser.error(f"there is no binary {args.binary}")
    machines = {arch: machine for machine, arch in ARCHITECTURES.items()}
    binary = args.binary or build(machines.get(args.arch, platform.machine()))
    pack = archive if args.kind == "archive" else wheel
    name, data = pack(binary.read_bytes(), check(binary))
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / name).write_bytes(data)
    print(args.output / name)


def archive(binary: bytes, machine: str) -> tuple[str, bytes]:
    folder = f"rankwarden-{VERSION}-linux-{ARCHITECTURES[machine]}"
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:

        def add(name: str, mode: int, data: bytes = b"", link: str = "") -> None:
            entry = tarfile.TarInfo(f"{folder}/{name}")
            entry.type = tarfile.SYMTYPE if link else tarfile.REGTYPE
            entry.mode, entry.size, entry.linkname = mode, len(data), link
            # tar warns of a time of zero. This is 1980, as in the wheel.
            entry.mtime = 315_532_800
            tar.addfile(entry, io.BytesIO(data))

        add("bin/rankwarden", 0o755, binary)
        for alias in ALIASES:
            add(f"bin/{alias}", 0o777, link="rankwarden")
        add("share/doc/rankwarden/LICENSE", 0o644, (ROOT / "LICENSE").read_bytes())
    return f"{folder}.tar.gz", gzip.compress(buffer.getvalue(), compresslevel=6, mtime=0)


def wheel(binary: bytes, machine: str) -> tuple[str, bytes]:
    stem, tag = f"rankwarden-{VERSION}", f"py3-none-manylinux_{GLIBC[0]}_{GLIBC[1]}_{machine}"
    scripts, info = f"{stem}.data/scripts", f"{stem}.dist-info"
    files = {
        f"{scripts}/rankwarden": binary,
        **{f"{scripts}/{name}": ALIAS.format(name=name).encode() for name in ALIASES},
        f"{info}/licenses/LICENSE": (ROOT / "LICENSE").read_bytes(),
        f"{info}/METADATA": (
            f"Metadata-Version: 2.4\nName: rankwarden\nVersion: {VERSION}\n"
            f"Summary: {manifest('description', 'cli')}\n"
            f"License-Expression: {manifest('license')}\nLicense-File: LICENSE\n"
            f"Description-Content-Type: text/markdown\n\n".encode()
            + (ROOT / "README.md").read_bytes()
        ),
        f"{info}/WHEEL": (
            f"Wheel-Version: 1.0\nGenerator: hack/package.py\nRoot-Is-Purelib: false\nTag: {tag}\n"
        ).encode(),
    }
    rows = [f"{name},sha256={digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, data in files.items():
            entry, mode = zipfile.ZipInfo(name), 0o755 if name.startswith(scripts) else 0o644
            entry.external_attr = (stat.S_IFREG | mode) << 16
            zipped.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return f"{stem}-{tag}.whl", buffer.getvalue()


def digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


if __name__ == "__main__":
    main()
