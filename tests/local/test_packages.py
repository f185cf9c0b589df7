"""The archive and the wheel, installed outside the checkout.

They are packed from the tests' binary, unless RANKWARDEN_PACKAGES names a folder of real ones.
`tests/run release` also names the result of `cargo install` in RANKWARDEN_CARGO_ROOT.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from support.paths import ROOT

RELEASE = os.environ.get("RANKWARDEN_PACKAGES")
CARGO_ROOT = os.environ.get("RANKWARDEN_CARGO_ROOT", "")
PACKAGE = ROOT / "hack/package.py"
PACKED = ["archive", "wheel"]
pytestmark = pytest.mark.xdist_group("packages")

# Rank 1 fails once. The plugin that the binary carries must load.
JOB = """
import ctypes, os, sys
ctypes.CDLL(os.environ["NCCL_PROFILER_PLUGIN"]).ncclProfiler_v4
sys.exit(os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
"""


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    if RELEASE:
        return Path(RELEASE)
    folder = tmp_path_factory.mktemp("packages")
    subprocess.check_call(["strip", "-o", folder / "binary", os.environ["RANKWARDEN_BINARY"]])
    for kind in PACKED:
        subprocess.check_call([PACKAGE, kind, "--binary", folder / "binary", "--output", folder])
    return folder


@pytest.fixture(scope="module")
def installed(packages, tmp_path_factory):
    """The folder of programs that each way of installing fills."""
    prefix, venv = tmp_path_factory.mktemp("a prefix"), tmp_path_factory.mktemp("a venv")
    (archive,) = packages.glob(f"*-{'amd64' if platform.machine() == 'x86_64' else 'arm64'}.tar.gz")
    (wheel,) = packages.glob(f"*_{platform.machine()}.whl")
    subprocess.check_call(["tar", "-xzf", archive, "--strip-components=1", "-C", prefix])
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", venv])
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    subprocess.check_call([*pip, "install", "--no-index", wheel])
    return {"archive": prefix / "bin", "wheel": venv / "bin", "cargo": Path(CARGO_ROOT, "bin")}


@pytest.mark.parametrize("kind", [*PACKED, "cargo"] if CARGO_ROOT else PACKED)
def test_an_installed_package_runs_the_demo_and_a_job(kind, installed, start, monkeypatch):
    monkeypatch.setenv("RANKWARDEN_BINARY", str(installed[kind] / "rankwarden"))
    demo = start("demo", "--fault", "crashed:1", "--ranks", 2).finish()
    assert "with the same weights" in demo.out
    flags = ["--nproc-per-node", 2, "--max-restarts", 1]
    job = start("run", *flags, "--", sys.executable, "-c", JOB).finish()
    assert demo.incidents == job.incidents == [("crashed", [1], "restart")]


@pytest.mark.parametrize("name", ["kubectl-rankwarden", "kubectl_complete-rankwarden"])
@pytest.mark.parametrize("kind", PACKED)
def test_kubectls_names_reach_the_binary_also_through_a_link(kind, name, installed, tmp_path):
    def answer(called, program):
        done = subprocess.run([called, "--help"], executable=program, capture_output=True)
        return done.returncode, done.stdout

    binary = installed[kind] / "rankwarden"
    (tmp_path / name).symlink_to(installed[kind] / name)
    assert answer(name, tmp_path / name) == answer(name, binary) != answer("rankwarden", binary)


def test_the_wheel_has_the_archives_binary_and_the_typed_package(installed, tmp_path):
    assert len({(installed[kind] / "rankwarden").read_bytes() for kind in PACKED}) == 1
    python = installed["wheel"] / "python"
    script = "import rankwarden; print(rankwarden.protect(None, None, step=7).step)"
    assert subprocess.check_output([python, "-I", "-B", "-c", script], cwd=tmp_path) == b"7\n"
    # A `sitecustomize` there would change every Python of the environment.
    (site,) = installed["wheel"].parent.glob("lib/*/site-packages")
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["rankwarden"]
    source = ROOT / "sidecar/shim/rankwarden"
    names = {path.name for path in source.glob("*.py")} | {"py.typed"}
    assert {path.name for path in site.glob("rankwarden/*.*")} == names


def test_a_binary_that_would_not_run_everywhere_is_refused(installed, tmp_path):
    sound = (installed["archive"] / "rankwarden").read_bytes()
    for data, words in [
        (sound + b"\0GLIBC_2.29\0", "needs glibc 2.29"),
        (b"#!/bin/sh\n", "is no Linux program"),
    ]:
        (tmp_path / "binary").write_bytes(data)
        command = [PACKAGE, "wheel", "--binary", tmp_path / "binary", "--output", tmp_path]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 1 and words in done.stderr
    assert not list(tmp_path.glob("*.whl"))
