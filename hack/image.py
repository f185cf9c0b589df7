#!/usr/bin/env python3
"""Builds rankwarden's container image, without Docker.

The image holds the release binary, and the parts of this machine's C library that it and NVIDIA's
driver need. The binary is also copied into users' trainer images, so it is linked against an old
glibc, with portable-cargo. The archive has the format of `docker save`, which `ctr images import`
and skopeo read too.
"""

from __future__ import annotations

import argparse
import hashlib
import io
import json
import os
import platform
import re
import subprocess
import tarfile
from pathlib import Path

from portable import ARCHITECTURES, ROOT, TARGET, build, check, manifest

USER = 65532
AUTHORITIES = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"]
# `check` loads NVIDIA's libraries, which the container runtime mounts without what they link to.
DRIVER_NEEDS = ["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"]
# Where they are mounted: on GKE, and by NVIDIA's runtime. The image has no ld.so.cache.
DRIVER_FOLDERS = [
    "/usr/local/nvidia/lib64",
    "/usr/lib64",
    f"/usr/lib/{platform.machine()}-linux-gnu",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tag = f"rankwarden:{manifest('version')}"
    parser.add_argument("--tag", default=tag, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=TARGET / "rankwarden-image.tar")
    parser.add_argument("--binary", type=Path, help="pack this binary, and build none")
    parser.add_argument("--for-tests", action="store_true", help="pack the tests' own build")
    args = parser.parse_args()
    if not re.fullmatch(r"[a-z0-9][\w.:/-]*:\w[\w.-]*", args.tag):
        parser.error("--tag must look like NAME:TAG or REGISTRY/NAME:TAG")
    if args.binary and not args.binary.is_file():
        parser.error(f"there is no binary {args.binary}")
    binary = args.binary or build(for_tests=args.for_tests)
    if not args.binary:
        check(binary)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_bytes(image(args.tag, layer(binary)))
    print(f"{args.output} holds {args.tag}, made from {binary}")


def layer(binary: Path) -> bytes:
    listing = subprocess.run(["ldd", binary], check=True, capture_output=True, text=True).stdout
    libraries = [Path(path) for path in re.findall(r"(/\S+) \(0x", listing)]
    # Before glibc 2.34 these are loaded on the first look-up of a name.
    resolvers = ["libnss_dns.so.2", "libnss_files.so.2", "libresolv.so.2"]
    later = resolvers + DRIVER_NEEDS
    libraries += [library.with_name(name) for library in libraries for name in later]
    notices = [Path(f"/usr/share/doc/{name}/copyright") for name in ["libc6", "ca-certificates"]]
    files = {str(path)[1:]: path.read_bytes() for path in libraries + notices if path.exists()}
    # An object store is reached over HTTPS.
    for bundle in filter(os.path.isfile, AUTHORITIES):
        files.setdefault(AUTHORITIES[0][1:], Path(bundle).read_bytes())
    files["usr/local/bin/rankwarden"] = binary.read_bytes()
    files["usr/share/doc/rankwarden/LICENSE"] = (ROOT / "LICENSE").read_bytes()
    files["etc/passwd"] = f"rankwarden:x:{USER}:{USER}::/tmp:/sbin/nologin\n".encode()
    files["tmp/.keep"] = b""
    return archive(files)


def image(tag: str, root: bytes) -> bytes:
    """The archive that `docker save` would write."""
    settings = {
        "architecture": ARCHITECTURES[platform.machine()],
        "os": "linux",
        "config": {
            "Entrypoint": ["/usr/local/bin/rankwarden"],
            "Env": [
                "PATH=/usr/local/bin",
                f"LD_LIBRARY_PATH={':'.join(DRIVER_FOLDERS)}",
                "NVIDIA_DRIVER_CAPABILITIES=compute,utility",
            ],
            "User": f"{USER}:{USER}",
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(root).hexdigest()}"]},
    }
    config = json.dumps(settings).encode()
    config_name = f"{hashlib.sha256(config).hexdigest()}.json"
    index = json.dumps([{"Config": config_name, "RepoTags": [tag], "Layers": ["layer.tar"]}])
    return archive({"manifest.json": index.encode(), config_name: config, "layer.tar": root})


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
