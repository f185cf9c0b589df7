"""What NCCL does on clusters and in other versions, scripted from its source and played into the
plugin."""

import json

import pytest

from support.paths import JOBS, RECORDINGS


def init(rank, size):
    return f"init comm=a name=- nodes=2 n={size} rank={rank}"


def coll(seq, more="", op="AllReduce", root=0, channels=1):
    return f"coll comm=a {op} seq={seq} count=4 ncclInt8 root={root} nch={channels} {more}"


def kernel(seq, edges="+-"):
    return [f"kernel{edge} comm=a seq={seq}" for edge in edges]


def play(start, folder, ranks, nccl="2.28.9", interface=5, **env):
    (folder / "truth.json").write_text(json.dumps({"nccl": nccl, "interface": interface}))
    for rank, events in enumerate(ranks):
        lines = [init(rank, len(ranks)), *events]
        (folder / f"rank{rank}.events").write_text("".join(f"0 t0 {line}\n" for line in lines))
    flags = ["--nproc-per-node", len(ranks), "--stall-timeout", "2s", "--busy-timeout", "6s"]
    return start("run", *flags, JOBS / "replay.py", folder, interface, env=env).finish(1)


def nobody_waits(run):
    (incident,) = run.report["incidents"]
    return "none waits for another" in incident["summary"]


@pytest.mark.parametrize(
    ("nccl", "interface", "level"),
    [("2.27.5", 4, "light"), ("2.30.7", 6, "full"), ("2.31.2", 7, "light"), ("2.32.3", 7, "full")],
)
def test_the_level_follows_the_version(start, tmp_path, nccl, interface, level):
    run = play(start, tmp_path, [[coll(0), *kernel(0)]] * 2, nccl, interface)
    assert f"watching NCCL with the profiler plugin at level {level}" in run.err


@pytest.mark.parametrize(
    ("nccl", "interface", "level"), [("2.30.7", 6, "full"), ("2.32.3", 7, "light")]
)
def test_a_broadcast_that_nccl_fuses_is_recorded_from_its_call(
    start, tmp_path, nccl, interface, level
):
    ranks = [[coll(0, "fused=1", "Broadcast", root)] for root in (0, 0, 1)]
    run = play(start, tmp_path, ranks, nccl, interface, NCCL_ALLGATHERV_ENABLE="1")
    assert run.incidents == [("mismatch", [2], "fail")] and f"at level {level}" in run.err


def test_a_stalled_link_is_named_without_kernel_events(start):
    flags = ["--nproc-per-node", 4, "--stall-timeout", "2s"]
    job = [JOBS / "replay.py", RECORDINGS / "link-stall", 5]
    run = start("run", *flags, *job, env={"RANKWARDEN_WATCH_LEVEL": "light"}).finish(1)
    assert run.incidents == [("link", [1, 2], "fail")]


@pytest.mark.parametrize("algorithm", ["COLLNET_DIRECT", "NVLS"])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_collective_that_claims_no_channels_has_an_end(start, tmp_path, algorithm, is_late):
    def unclaimed(seq, edges="++--"):
        return [coll(seq, f"algo={algorithm} kernels=2", channels=0), *kernel(seq, edges)]

    done = [coll(0, "algo=TREE"), *kernel(0), *unclaimed(1)]
    waits = [*done, *unclaimed(2, "++")] if is_late else done
    run = play(start, tmp_path, [waits, waits, done])
    assert run.incidents == [("absent", [2], "fail")] if is_late else nobody_waits(run)


def test_replays_that_only_some_ranks_report_are_not_counted_at_level_light(start, tmp_path):
    def graph(peer, op):
        return [coll(1, "captured=1"), f"p2p comm=a {op} count=1 peer={peer} nch=1 captured=1"]

    ranks = [[coll(0), *graph(1, "Recv") * 3, coll(1)], [coll(0), *graph(0, "Send"), coll(1)]]
    ranks[0] += graph(1, "Recv")
    assert nobody_waits(play(start, tmp_path, ranks, RANKWARDEN_WATCH_LEVEL="light"))


def test_a_stalled_send_that_another_rank_relays_is_named(start, tmp_path):
    running = [coll(0), *kernel(0, "+")]
    relays = ["proxy+ comm=a seq=0 peer=2 send=1 steps=2 for=0"]
    relays += [f"step comm=a seq=0 peer=2 send=1 step=0 state={state}" for state in (8, 20, 9)]
    receives = ["proxy+ comm=a seq=0 peer=0 send=0 steps=2"]
    receives += ["step comm=a seq=0 peer=0 send=0 step=0 state=10"]
    run = play(start, tmp_path, [running, running + relays, running + receives])
    assert run.incidents == [("link", [0, 2], "fail")] and "through rank 1" in run.err
