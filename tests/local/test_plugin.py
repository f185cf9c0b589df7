"""Recordings of real NCCL jobs, through the plugin, the page, the agent and the coordinator."""

import json
import os
import subprocess

import pytest

from harness import JOBS, ROOT

RECORDINGS = ROOT / "tests/recordings"
NAMES = sorted(path.parent.name for path in RECORDINGS.glob("*/truth.json"))
# For other causes of a stall, the right answer is to name nobody.
NAMED_CAUSES = {"absent", "frozen", "mismatch"}


def replay(start, name, abi=5, **env):
    ranks = len(list((RECORDINGS / name).glob("*.events")))
    flags = ["--nproc-per-node", ranks, "--stall-timeout", "2s"]
    return start("run", *flags, JOBS / "replay.py", RECORDINGS / name, abi, env=env)


@pytest.mark.parametrize("name", NAMES)
def test_a_recording_gets_its_verdict(start, name):
    truth = json.loads((RECORDINGS / name / "truth.json").read_text())
    cause, culprits = truth["cause"], truth["culprit_ranks"]
    run = replay(start, name, STOP_RANK=str(culprits[0]) if cause == "frozen" else "")
    if truth["action"] == "none":
        assert run.finish().incidents == []
    elif cause in NAMED_CAUSES:
        assert run.finish(1).incidents == [(cause, culprits, "fail")]
    else:
        assert run.finish(1).incidents == [("unknown", [], "fail")]


@pytest.mark.parametrize("abi", [4, 6, 7])
def test_every_version_of_the_interface_works(start, abi):
    assert replay(start, "async-absent", abi).finish(1).incidents == [("absent", [3], "fail")]
    run = replay(start, "size-mismatch", abi).finish(1)
    assert "of 1048576 f32" in run.err and "of 4194304 f32" in run.err


def test_without_kernel_events_a_stuck_gpu_blames_nobody(start):
    run = replay(start, "mesh-gpu-stuck", RANKWARDEN_WATCH_LEVEL="light").finish(1)
    assert run.incidents == [("unknown", [], "fail")]


def test_without_a_folder_the_plugin_goes_quiet(start):
    command = ["env", "RANKWARDEN_RANK_DIR=/nonexistent", "python", JOBS / "replay.py"]
    run = start("run", "--nproc-per-node", 4, "--", *command, RECORDINGS / "size-mismatch", 5)
    assert run.finish().incidents == []


def test_the_plugin_is_never_unloaded(start):
    run = start("run", "--", "sh", "-c", 'cp "$NCCL_PROFILER_PLUGIN" plugin.so').finish()
    english = os.environ | {"LC_ALL": "C"}
    flags = subprocess.check_output(["readelf", "-d", run.folder / "plugin.so"], env=english)
    assert b"NODELETE" in flags
