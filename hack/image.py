#!/usr/bin/env python3
"""Builds rankwarden's container image, without Docker. Tests and releases use this same image.

It holds the binary, the parts of the C library that the binary and NVIDIA's driver need, and the
certificate authorities. apt downloads those from this machine's package sources, once for each
target folder; that needs no root. The archive has the format of `docker save`, which
`ctr images import`, crane and skopeo read too. The same inputs always give the same bytes.
"""

from __future__ import annotations

import argparse
import hashlib
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from portable import (
    ARCHITECTURES,
    ROOT,
    TARGET,
    add_binary_flags,
    chosen_binary,
    machine_of,
    manifest,
)

PACKAGES = ["libc6", "libgcc-s1", "ca-certificates"]
# These give only the system's name and the texts of licences.
NOTICE_PACKAGES = ["base-files"]
NOTICES = [
    "usr/share/doc/libc6/copyright",
    "usr/share/doc/ca-certificates/copyright",
    *(f"usr/share/common-licenses/{name}" for name in ["GPL-2", "GPL-3", "LGPL-2.1", "MPL-2.0"]),
]
LOADERS = {"x86_64": "lib64/ld-linux-x86-64.so.2", "aarch64": "lib/ld-linux-aarch64.so.1"}
LIBRARIES = [
    "libc.so.6",
    # A binary from plain cargo needs this.
    "libgcc_s.so.1",
    # `check` loads NVIDIA's libraries, which the runtime mounts without what they link to.
    *["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1"],
    # Before glibc 2.34 these are loaded on the first look-up of a name.
    *["libnss_dns.so.2", "libnss_files.so.2", "libresolv.so.2"],
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tag = f"rankwarden:{manifest('version')}"
    parser.add_argument("--tag", default=tag, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=TARGET / "rankwarden-image.tar")
    add_binary_flags(parser)
    args = parser.parse_args()
    if not re.fullmatch(r"[a-z0-9][\w.:/-]*:\w[\w.-]*", args.tag):
        parser.error("--tag must look like NAME:TAG or REGISTRY/NAME:TAG")
    if not shutil.which("apt-get"):
        sys.exit("this needs apt-get; on other systems, run it with `docker buildx build .`")
    binary = chosen_binary(parser, args)
    machine, config = machine_of(binary), settings()
    user = config["User"]
    files = system_files(machine) | {
        "usr/local/bin/rankwarden": binary.read_bytes(),
        "usr/share/doc/rankwarden/LICENSE": (ROOT / "LICENSE").read_bytes(),
        "etc/passwd": f"rankwarden:x:{user}::/tmp:/sbin/nologin\n".encode(),
        "tmp/.keep": b"",
    }
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_bytes(image(args.tag, ARCHITECTURES[machine], config, archive(files)))
    print(f"{args.output} holds {args.tag}, made from {binary}")


def settings() -> dict[str, Any]:
    """The image's settings are written once, in the Dockerfile's last stage."""
    stage = (ROOT / "Dockerfile").read_text().split("\nFROM scratch\n")[1]
    config: dict[str, Any] = {"Env": []}
    for instruction, value in re.findall(r"^(\w+) (.+)", stage, re.MULTILINE):
        if instruction == "ENV":
            config["Env"].append(value)
        elif instruction == "USER":
            config["User"] = value
        elif instruction == "ENTRYPOINT":
            config["Entrypoint"] = json.loads(value)
        elif (instruction, value) != ("COPY", "--from=build /root-folder /"):
            sys.exit(f"hack/image.py cannot follow this Dockerfile line: {instruction} {value}")
    return config


def system_files(machine: str) -> dict[str, bytes]:
    files = {}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for package in downloaded(ARCHITECTURES[machine]):
            subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
            # Where scanners look for the packages of an image that has no package manager.
            if (name := package.name.split("_")[0]) in PACKAGES:
                fields = subprocess.check_output(["dpkg-deb", "--field", package])
                files[f"var/lib/dpkg/status.d/{name}"] = fields
        folder, loader = f"lib/{machine}-linux-gnu", LOADERS[machine]
        for path in [loader, *(f"{folder}/{name}" for name in LIBRARIES)]:
            (found,) = root.glob(f"**/{folder}/{Path(path).name}")
            files[path] = found.read_bytes()
        files |= {path: (root / path).read_bytes() for path in NOTICES}
        files["etc/os-release"] = (root / "usr/lib/os-release").read_bytes()
        # An object store is reached over HTTPS.
        authorities = sorted(root.glob("usr/share/ca-certificates/mozilla/*.crt"))
        files["etc/ssl/certs/ca-certificates.crt"] = b"\n".join(map(Path.read_bytes, authorities))
    return files


def downloaded(architecture: str) -> list[Path]:
    """apt gets package lists of its own, so any user can fetch for any architecture."""
    folder = TARGET / "image-base" / architecture
    names = PACKAGES + NOTICE_PACKAGES
    if not all(any(folder.glob(f"{name}_*.deb")) for name in names):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (Path(scratch) / "lists/partial").mkdir(parents=True)
            options = {
                "Dir::State::Lists": f"{scratch}/lists",
                "Dir::State::status": "/dev/null",
                "Dir::Cache": scratch,
                "APT::Architecture": architecture,
                "APT::Architectures": architecture,
                "APT::Sandbox::User": "root",
                "Acquire::Languages": "none",
            }
            apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in options.items())]
            # A source that we do not need may fail. If ours does, so does the download.
            subprocess.call([*apt, "update"])
            if subprocess.call([*apt, "download", *names], cwd=scratch):
                sys.exit(f"apt cannot download {', '.join(names)} for {architecture}")
            for old in folder.glob("*.deb"):
                old.unlink()
            for package in Path(scratch).glob("*.deb"):
                package.rename(folder / package.name)
    return sorted(folder.glob("*.deb"))


def image(tag: str, architecture: str, config: dict[str, Any], layer: bytes) -> bytes:
    """The archive that `docker save` would write."""
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    about = {"architecture": architecture, "os": "linux", "config": config, "rootfs": layers}
    data = json.dumps(about).encode()
    name = f"{hashlib.sha256(data).hexdigest()}.json"
    index = json.dumps([{"Config": name, "RepoTags": [tag], "Layers": ["layer.tar"]}])
    return archive({"manifest.json": index.encode(), name: data, "layer.tar": layer})


def archive(files: dict[str, bytes]) -> bytes:
    """A tar file without times or owners, so that the same files give the same digest."""
    folders = {str(parent) for name in files for parent in Path(name).parents} - {"."}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name in sorted(folders | files.keys()):
            entry, data = tarfile.TarInfo(name), files.get(name, b"")
            entry.type = tarfile.DIRTYPE if name in folders else tarfile.REGTYPE
            entry.mode, entry.size = 0o1777 if name == "tmp" else 0o755, len(data)
            tar.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


if __name__ == "__main__":
    main()
