"""`rankwarden run` on GPUs that fail, as a stand-in for NVML reports them."""

import time

import pytest

from support.libraries import compile_library
from support.waiting import PATIENCE, wait_for

# Rank 0 has GPU 1 and rank 1 has GPU 0. GPU 2 is another job's.
JOB = """
    echo $$ > users-$((1 - RANK)); echo 1 > users-2
    until [ $TORCHELASTIC_RESTART_COUNT != 0 ]; do sleep 0.05; done
"""
# Long enough for the agent to have asked the launcher several times.
NOTICED = 1.5


@pytest.fixture
def run(start, tmp_path):
    compile_library(tmp_path / "libnvidia-ml.so.1", "nvml.c")
    flags = ["--nproc-per-node=2", "--max-restarts=1"]
    run = start("run", *flags, "--", "sh", "-c", JOB, env={"LD_LIBRARY_PATH": str(tmp_path)})
    wait_for(lambda: len(list(run.folder.glob("seen-*"))) == 3, "the GPUs' users to be asked for")
    return run


def raise_xids(run, gpu, xids):
    (run.folder / "new").write_text(" ".join(map(str, xids)))
    path = (run.folder / "new").rename(run.folder / f"xids-{gpu}")
    wait_for(lambda: not path.exists(), "the Xids to be taken")


def only_incident(run):
    wait_for(lambda: "attempt 1 ended" in run.err, "the incident")
    run.process.wait(PATIENCE)
    (incident,) = run.report["incidents"]
    return run.incidents[0], incident


def test_a_lost_gpu_is_the_fault_of_the_rank_that_used_it(run):
    (run.folder / "lost-0").touch()
    summary, incident = only_incident(run)
    assert summary == ("gpu-fault", [1], "restart")
    assert incident["gpu"] == "00000000:00:00.0" and "GPU 00000000:00:00.0 is lost" in run.err


def test_another_jobs_lost_gpu_is_no_fault_and_ends_no_listening(run):
    (run.folder / "lost-2").touch()
    time.sleep(NOTICED)
    assert "gpu-fault" not in run.err and (run.folder / "waits").stat().st_size < 20
    raise_xids(run, 1, [79])
    assert only_incident(run)[0] == ("gpu-fault", [0], "restart")


def test_xid_109_stops_nothing_and_a_flood_of_xids_hides_no_fatal_one(run):
    raise_xids(run, 1, [109] + [13] * 200)
    time.sleep(NOTICED)
    assert "gpu-fault" not in run.err
    raise_xids(run, 0, [79])
    assert only_incident(run)[0] == ("gpu-fault", [1], "restart")
