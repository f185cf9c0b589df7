"""Recordings of real NCCL jobs, through the plugin, the page, the agent and the coordinator."""

import json
import os
import re
import subprocess

import pytest

from support.libraries import counting_plugin
from support.paths import JOBS, RECORDINGS
from support.waiting import wait_for

NAMES = sorted(path.parent.name for path in RECORDINGS.glob("*/truth.json"))


def replay(start, name, abi=5, **env):
    ranks = len(list((RECORDINGS / name).glob("*.events"))) // int(env.get("GPUS_PER_PROCESS", 1))
    flags = ["--nproc-per-node", ranks, "--stall-timeout", "2s"]
    return start("run", *flags, JOBS / "replay.py", RECORDINGS / name, abi, env=env)


@pytest.mark.parametrize("name", NAMES)
def test_a_recording_gets_its_verdict(start, name):
    truth = json.loads((RECORDINGS / name / "truth.json").read_text())
    cause, culprits = truth["cause"], truth["culprit_ranks"]
    run = replay(start, name, STOP_RANK=str(culprits[0]) if cause == "frozen" else "")
    if truth["action"] == "none":
        assert run.finish().incidents == []
        return
    ((found, named, _),) = run.finish(1).incidents
    assert found == cause
    assert (
        set(truth.get("must_name", culprits)) <= set(named) <= set(truth.get("may_name", culprits))
    )
    assert (run.analyze()["cause"], run.analyze()["culprit_ranks"]) == (found, named)


@pytest.mark.parametrize("abi", [4, 6, 7])
def test_every_version_of_the_interface_works(start, abi):
    assert replay(start, "async-absent", abi).finish(1).incidents == [("absent", [3], "fail")]
    run = replay(start, "size-mismatch", abi).finish(1)
    assert "of 1048576 f32" in run.err and "of 4194304 f32" in run.err


def test_without_kernel_events_a_stuck_gpu_blames_nobody(start):
    run = replay(start, "mesh-gpu-stuck", RANKWARDEN_WATCH_LEVEL="light").finish(1)
    assert run.incidents == [("unknown", [], "fail")]


@pytest.mark.parametrize("cause", ["absent", "gpu-stuck"])
def test_a_leaf_of_a_tree_whose_end_comes_early_is_not_blamed(start, tmp_path, cause):
    """Ranks 0 to 2 form a tree, and rank 2 is late. The leaf, rank 1, also works with rank 3."""

    def coll(comm, seq, *kernel):
        yield f"0 t0 coll comm={comm} AllReduce seq={seq} count=1 ncclInt8 root=0 nch=1 algo=TREE\n"
        yield from (f"0 t0 kernel{edge} comm={comm} seq={seq}\n" for edge in kernel)

    def group(comm, size, rank):
        yield f"0 t0 init comm={comm} name=- nodes=1 n={size} rank={rank}\n"
        yield from coll(comm, 0, "+", "-")

    stuck = cause == "gpu-stuck"
    ranks = [
        [*group("a", 3, 0), *coll("a", 1, "+")],
        [*group("a", 3, 1), *group("b", 2, 0), *coll("a", 1, "+", "-"), *stuck * [*coll("b", 1)]],
        [*group("a", 3, 2), *stuck * [*coll("a", 1)]],
        [*group("b", 2, 1), *coll("b", 1, "+")],
    ]
    for rank, lines in enumerate(ranks):
        (tmp_path / f"rank{rank}.events").write_text("".join(lines))
    assert replay(start, tmp_path).finish(1).incidents == [(cause, [2], "fail")]


def test_a_straggler_is_named_and_left_alone(start):
    run = replay(start, "straggler", REAL_TIME="1")
    wait_for(lambda: "straggler:" in run.err, "the straggler to be named")
    run.process.terminate()
    assert [verdict["culprit_ranks"] for verdict in run.finish(143).report["stragglers"]] == [[2]]


def test_a_stalled_link_shows_in_the_traces(start):
    run = replay(start, "link-stall").finish(1)
    traces = {rank: run.traces(rank)[0] for rank in range(4)}
    stuck = {
        (rank, transfer["peer"])
        for rank, trace in traces.items()
        for transfer in trace["transfers"]
        if transfer["waits_for"] == "network"
    }
    assert stuck == {(1, 2)}
    events = (RECORDINGS / "link-stall/rank1.events").read_text()
    (current,) = traces[1]["current"]
    assert current["number"] == events.count(" coll ") == traces[1]["past"][-1]["number"] + 1
    assert {transfer["operation"] for transfer in traces[1]["transfers"]} == {current["number"]}
    before, after = traces[1]["peers"]
    assert (before["peer"], before["received_bytes"]) == (0, 1000 * events.count("state=11"))
    assert (after["peer"], after["sent_bytes"]) == (2, 1000 * events.count("state=9"))
    assert after["unfinished_sends"] > 0 == after["unfinished_receives"]


def test_the_plugin_injects_a_fault_before_a_send(start):
    fault = "delay=1ms:rank=3,op=2,peer=0,step=4"
    run = replay(start, "link-stall", RANKWARDEN_FAULT=f"{fault};stall:peer=7").finish(1)
    assert re.findall("injected the fault (.*)", run.err) == [fault]


@pytest.mark.parametrize(
    ("name", "code", "incidents"),
    [("healthy-quick", 0, []), ("async-absent", 1, [("unknown", [], "fail")])],
)
def test_a_process_with_two_gpus_records_both_and_is_not_blamed_for_one(
    start, name, code, incidents
):
    run = replay(start, name, GPUS_PER_PROCESS="2").finish(code)
    assert run.incidents == incidents
    if incidents:
        assert {trace["rank"] for trace in run.traces(1)} >= {2, 3}


def test_without_a_folder_the_plugin_goes_quiet(start):
    command = ["env", "RANKWARDEN_RANK_DIR=/nonexistent", "python", JOBS / "replay.py"]
    run = start("run", "--nproc-per-node", 4, "--", *command, RECORDINGS / "size-mismatch", 5)
    assert run.finish().incidents == []


def test_the_plugin_is_never_unloaded(start):
    run = start("run", "--", "sh", "-c", 'cp "$NCCL_PROFILER_PLUGIN" plugin.so').finish()
    english = os.environ | {"LC_ALL": "C"}
    flags = subprocess.check_output(["readelf", "-d", run.folder / "plugin.so"], env=english)
    assert b"NODELETE" in flags


COLL, KERNEL = 2, 64


@pytest.mark.parametrize(
    ("nccl", "theirs", "mask"),
    [(4, 4, COLL), (5, 4, KERNEL), (5, 5, COLL), (6, 5, COLL | KERNEL), (7, 5, KERNEL)],
)
def test_the_users_own_plugin_runs_beside_ours(start, tmp_path, nccl, theirs, mask):
    counting_plugin(tmp_path, theirs)
    env = {"NCCL_PROFILER_PLUGIN": "counting", "LD_LIBRARY_PATH": str(tmp_path)}
    run = replay(start, "healthy-quick", nccl, COUNTING_MASK=str(mask), **env).finish()
    events = (RECORDINGS / "healthy-quick/rank0.events").read_text()
    colls, kernels = events.count(" coll "), events.count(" kernel+ ") if mask & KERNEL else 0
    counts = f"counted {colls} collectives, {kernels} kernels, {kernels} stops, 0 unfinished\n"
    assert run.out == counts * 4


@pytest.mark.parametrize("place", ["nccl.conf", "network plugin"])
def test_a_plugin_that_no_variable_names_runs_too(start, tmp_path, place):
    theirs = counting_plugin(tmp_path, 5)
    (tmp_path / "nccl.conf").write_text(f"# ours\nNCCL_PROFILER_PLUGIN={theirs}\r\n")
    env = {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")}
    if place == "network plugin":
        # NCCL has loaded that before it starts a profiler.
        env = {"NCCL_NET_PLUGIN": f"missing,{theirs}", "LD_PRELOAD": theirs}
    run = replay(start, "healthy-quick", 5, COUNTING_MASK=str(COLL), **env).finish()
    colls = (RECORDINGS / "healthy-quick/rank0.events").read_text().count(" coll ")
    assert run.out.count(f"counted {colls} collectives") == 4


@pytest.mark.parametrize(
    ("version", "env", "message"),
    [
        (5, {}, ""),
        (5, {"COUNTING_FAILS": "1"}, ""),
        (3, {"RANKWARDEN_WATCH_LEVEL": "full"}, "it has no interface of version 4 to 5"),
        (5, {"NCCL_PROFILER_PLUGIN": "/nonexistent.so"}, "it cannot be loaded"),
    ],
)
def test_we_watch_whatever_becomes_of_the_users_plugin(start, tmp_path, version, env, message):
    theirs = {"NCCL_PROFILER_PLUGIN": counting_plugin(tmp_path, version), "COUNTING_MASK": "66"}
    run = replay(start, "mesh-cascade", **theirs | env).finish(1)
    assert run.incidents == [("absent", [3], "fail")]
    assert message in run.err and ("does not run" in run.err) == bool(message)


def test_ours_stays_out_for_a_plugin_that_it_cannot_run(start, tmp_path):
    theirs = counting_plugin(tmp_path, 3)
    show = ["--", "printenv", "NCCL_PROFILER_PLUGIN"]
    run = start("run", *show, env={"NCCL_PROFILER_PLUGIN": theirs}).finish()
    assert run.out == f"{theirs}\n" and "profiler plugin is not loaded" in run.err


def test_thousands_of_communicators_come_and_go(start, tmp_path):
    def life(comm, rank):
        count = 2 if (comm, rank) == (5000, 1) else 1
        yield f"0 t0 init comm={comm:x} name=- nodes=1 n=3 rank={rank}\n"
        yield f"0 t0 coll comm={comm:x} AllReduce seq=0 count={count} ncclInt8 root=0 nch=0\n"
        yield f"0 t0 finalize comm={comm:x}\n"

    for rank in range(3):
        lines = (line for comm in range(1, 5001) for line in life(comm, rank))
        (tmp_path / f"rank{rank}.events").write_text("".join(lines))
    theirs = {"NCCL_PROFILER_PLUGIN": counting_plugin(tmp_path, 5), "COUNTING_MASK": "2"}
    run = replay(start, tmp_path, **theirs).finish(1)
    assert run.incidents == [("mismatch", [1], "fail")]
    (page,) = run.folder.glob("state/rankwarden/*/attempt-1/rank-0/*.page")
    assert page.stat().st_size < 3 << 20


def test_when_no_file_can_grow_the_plugin_goes_quiet(start):
    replay = f"python {JOBS}/replay.py {RECORDINGS}/size-mismatch 5"
    run = start("run", "--nproc-per-node", 4, "--", "sh", "-c", f"ulimit -f 1; exec {replay}")
    assert run.finish().incidents == []
