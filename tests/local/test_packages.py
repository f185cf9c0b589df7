"""The archive and the wheel, installed outside the checkout.

They are packed from the tests' binary. `tests/run release` builds real ones instead, adds
`cargo install`, and names their folder in RANKWARDEN_RELEASE.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.paths import ROOT

RELEASE = os.environ.get("RANKWARDEN_RELEASE")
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
    (archive,), (wheel,) = packages.glob("*.tar.gz"), packages.glob("*.whl")
    subprocess.check_call(["tar", "-xzf", archive, "--strip-components=1", "-C", prefix])
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", venv])
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    subprocess.check_call([*pip, "install", "--no-index", wheel])
    return {"archive": prefix / "bin", "wheel": venv / "bin", "cargo": packages / "cargo/bin"}


@pytest.mark.parametrize("kind", [*PACKED, "cargo"] if RELEASE else PACKED)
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
