"""hack/release, from the build to a registry and a package index on loopback.

A small C program stands in for the binary. For the other architecture only its header is changed,
because nothing runs it. GitHub's `gh` is a script that notes its arguments.
"""

import hashlib
import io
import json
import os
import platform
import re
import shutil
import socket
import subprocess
import tarfile
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
VERSION = re.findall(r'^version = "(.+)"', (ROOT / "Cargo.toml").read_text(), re.M)[0]
ELF_MACHINES = {"amd64": 62, "arm64": 183}
NATIVE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
SOURCE_URL = "https://git.example.com/team/rankwarden"


def output(*command: str | Path) -> bytes:
    return subprocess.check_output(command)


def release(*args: str | Path, root: Path = ROOT, **env: str) -> str:
    """Returns the error of a step that fails, and otherwise nothing."""
    command = [root / "hack/release", *args]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    return f"exit {done.returncode}: {done.stderr}" if done.returncode else ""


def stand_in(folder: Path) -> bytes:
    """It is linked against a stub of libc, so its symbols have no version, and suit any machine."""
    (folder / "stub.c").write_text("void write(void) {} void _exit(void) {}")
    (folder / "main.c").write_text(
        '#include <unistd.h>\nvoid _start(void) { _exit(write(1, "it runs\\n", 8) < 0); }'
    )
    cc = ["cc", "-w", "-nostdlib"]
    subprocess.check_call([*cc, "-shared", "stub.c", "-o", "libc.so.6"], cwd=folder)
    subprocess.check_call([*cc, "main.c", "libc.so.6", "-o", "program"], cwd=folder)
    return (folder / "program").read_bytes()


@pytest.fixture(scope="module")
def registry() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    with subprocess.Popen(["crane", "registry", "serve", f"--address={host}:{port}"]) as server:
        try:
            while server.poll() is None:
                with socket.socket() as client:
                    if client.connect_ex((host, port)) == 0:
                        break
                time.sleep(0.05)
            yield f"{host}:{port}/team"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def packages(tmp_path_factory: pytest.TempPathFactory, registry: str) -> Iterator[Path]:
    home, folder = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("the packages")
    program = stand_in(home)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANKWARDEN_PACKAGES", str(folder))
        patch.setenv("REGISTRY", registry)
        patch.setenv("DOCKER_CONFIG", str(home))
        patch.setenv("HELM_REGISTRY_CONFIG", str(home / "helm.json"))
        for architecture, number in ELF_MACHINES.items():
            assert "lacks rankwarden-" in release("assemble")
            (home / architecture).write_bytes(program[:18] + bytes([number]) + program[19:])
            assert release("build", "--binary", home / architecture) == ""
        assert release("assemble", SOURCE_URL=SOURCE_URL) == ""
        assert release("login", REGISTRY_USER="user", REGISTRY_PASSWORD="password") == ""
        yield folder


def built(packages: Path, architecture: str, ending: str) -> Path:
    return packages / f"rankwarden-{VERSION}-linux-{architecture}.{ending}"


def files_in(archive: bytes) -> dict[str, bytes]:
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {it.name: file.read() for it in tar if (file := tar.extractfile(it))}


def test_the_published_image_is_the_one_that_was_built(packages: Path, registry: str) -> None:
    assert release("publish-image") == ""
    for architecture, number in ELF_MACHINES.items():
        image = f"--platform=linux/{architecture}", f"{registry}/rankwarden:{VERSION}"
        layer = files_in(built(packages, architecture, "image.tar").read_bytes())["layer.tar"]
        config = json.loads(output("crane", "config", *image))
        assert config["rootfs"]["diff_ids"] == [f"sha256:{hashlib.sha256(layer).hexdigest()}"]
        assert config["config"]["User"] == "65532:65532"
        files = files_in(output("crane", "export", *image, "-"))
        assert {data[18] for data in files.values() if data.startswith(b"\x7fELF")} == {number}
        assert files["etc/ssl/certs/ca-certificates.crt"].count(b"BEGIN CERTIFICATE") > 100


def test_the_binary_runs_with_the_images_own_libraries(packages: Path, tmp_path: Path) -> None:
    layer = files_in(built(packages, NATIVE, "image.tar").read_bytes())["layer.tar"]
    subprocess.run(["tar", "-x", "-C", tmp_path], input=layer, check=True)
    (loader,), (libraries,) = tmp_path.glob("lib*/ld-linux*"), tmp_path.glob("lib/*-linux-gnu")
    binary = tmp_path / "usr/local/bin/rankwarden"
    assert b"/%b\0" % bytes(loader.relative_to(tmp_path)) in binary.read_bytes()
    assert bytes(libraries) in output(loader, "--library-path", libraries, "--list", binary)
    assert output(loader, "--library-path", libraries, binary) == b"it runs\n"


def test_the_published_chart_names_the_published_image(packages: Path, registry: str) -> None:
    assert release("publish-chart") == ""
    chart = f"oci://{registry}/charts/rankwarden", f"--version={VERSION}", "--plain-http"
    rendered = output("helm", "template", "--kube-version=1.34.0", "rankwarden", *chart).decode()
    images = set(re.findall(r'^ +image: "?([^"\s]+)', rendered, re.M))
    assert images == {f"{registry}/rankwarden:{VERSION}"}
    assert f"home: {SOURCE_URL}\n" in output("helm", "show", "chart", *chart).decode()


@pytest.mark.parametrize(("ending", "name"), [("cdx.json", "kube"), ("image.cdx.json", "libc6")])
def test_the_sboms_list_what_is_inside(packages: Path, ending: str, name: str) -> None:
    for architecture in ELF_MACHINES:
        sbom = json.loads(built(packages, architecture, ending).read_text())
        assert name in [it["name"] for it in sbom["components"]]


def test_both_wheels_are_uploaded(packages: Path) -> None:
    uploads: list[bytes] = []

    class Index(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            uploads.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Index) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{index.server_port}/"
        error = release(
            "publish-wheels", TWINE_REPOSITORY_URL=url, TWINE_USERNAME="u", TWINE_PASSWORD="p"
        )
        index.shutdown()
    assert error == "" and len(uploads) == 2
    assert all(wheel.read_bytes() in b"".join(uploads) for wheel in packages.glob("*.whl"))


def test_every_file_is_attached_and_has_a_checksum(packages: Path, tmp_path: Path) -> None:
    (tmp_path / "gh").write_text('#!/bin/sh\ncat >/dev/null\nprintf "%s\\n" "$@" >"$0.args"\n')
    (tmp_path / "gh").chmod(0o755)
    assert release("publish-files", PATH=f"{tmp_path}:{os.environ['PATH']}") == ""
    args = (tmp_path / "gh.args").read_text().splitlines()
    assert args[:3] == ["release", "create", f"v{VERSION}"]
    assert {Path(it) for it in args if it.startswith("/")} == set(packages.iterdir())
    summed = (packages / "SHA256SUMS").read_text().split()[1::2]
    assert {*summed, "SHA256SUMS"} == {path.name for path in packages.iterdir()}


def test_a_changed_file_is_not_published(packages: Path, tmp_path: Path) -> None:
    copy = shutil.copytree(packages, tmp_path / "copy")
    built(copy, "arm64", "image.tar").write_bytes(b"")
    assert "is not as" in release("publish-image", RANKWARDEN_PACKAGES=str(copy))


@pytest.mark.parametrize(
    ("tag", "chart", "heading", "error"),
    [
        ("v1.2.3", "1.2.3", "1.2.3 (2027-01-01)", ""),
        ("v1.2.4", "1.2.3", "1.2.3", "Cargo.toml has version 1.2.3"),
        ("v1.2.3", "1.2.2", "1.2.3", "appVersion is not 1.2.3"),
        ("v1.2.3", "1.2.3", "Unreleased", "no section '## 1.2.3'"),
    ],
)
def test_a_tag_must_match_every_version(
    tmp_path: Path, tag: str, chart: str, heading: str, error: str
) -> None:
    for folder in ["hack", "tests", "charts/rankwarden"]:
        (tmp_path / folder).mkdir(parents=True)
    for script in ["hack/release", "tests/install.sh"]:
        shutil.copy(ROOT / script, tmp_path / script)
    (tmp_path / "Cargo.toml").write_text('version = "1.2.3"\n')
    (tmp_path / "charts/rankwarden/Chart.yaml").write_text(f"version: 1.2.3\nappVersion: {chart}\n")
    (tmp_path / "CHANGELOG.md").write_text(f"## {heading}\n\nNews.\n")
    said = release("check-tag", tag, root=tmp_path)
    assert error in said and bool(said) == bool(error)
