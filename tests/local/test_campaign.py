"""The short campaigns, and proof that their checks can fail."""

import fcntl
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from campaign import checks, healthy
from campaign.faults import Campaign
from campaign.healthy import Episode
from campaign.plans import Fault, Job, plan

SEEDS = ["1.1", "1.2", "1.3"]


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    return Campaign(tmp_path_factory.mktemp("campaign"))


def test_jobs_survive_seeded_faults(campaign):
    # The launcher dies while it starts the ranks. Then one is stopped before it has a communicator.
    early = [[Fault("launcher-kill", 0, "start")], [Fault("stop", 2, "rendezvous", 4)]]
    jobs = [Job("early", 5, False, early), *(plan(seed, pytorch_share=0) for seed in SEEDS)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(campaign.play, jobs))
    assert [found for _, found in results] == [[]] * len(jobs)
    for job, (strikes, _) in zip(jobs, results, strict=True):
        assert len(strikes) >= len(job.rounds) - 1


@pytest.mark.xdist_group("heavy")
def test_an_awkward_job_is_left_alone_until_it_really_hangs(tmp_path):
    # All of this is start-up, so no pause lengthens the deadline of the next.
    episodes = [
        Episode("checkpoint", [2], 6, "clock_back", after_steps=0),
        Episode("evaluation", [0], 6, "paused_agent", after_steps=0),
        Episode("sleep", [1], 999, after_steps=0),
    ]
    run, _ = healthy.play(tmp_path / "job", episodes, seed=1, stall=2)
    assert run.finish(1).incidents == [("absent", [1], "fail")]


@pytest.mark.parametrize(
    ("cause", "named", "struck", "complaint"),
    [
        ("crashed", [0], True, "ranks [0] are wrongly named"),
        ("crashed", [0, 1], True, "ranks [0] are wrongly named"),
        ("absent", [1], True, "ranks [1] are wrongly named"),
        ("unknown", [], True, "nobody is named"),
        ("unknown", [], False, "no fault had struck"),
    ],
)
def test_a_bad_verdict_is_noticed(cause, named, struck, complaint):
    incident = {"attempt": 1, "cause": cause, "culprit_ranks": named, "summary": ""}
    strikes = [checks.Strike(Fault("kill", 1, "step"), 1, False)] * struck
    report = {"attempts": 2, "incidents": [incident]}
    (found,) = checks.judge(Job("", 3, False, []), report, strikes)
    assert found.startswith(complaint)


def test_spoilt_weights_and_all_that_is_left_are_noticed(campaign):
    folder = campaign.root / "untidy"
    for name in ("orders", "checkpoints", "tmp/rankwarden-left"):
        (folder / name).mkdir(parents=True)
    (folder / "checkpoints/rank-0.json").write_text(f'{{"step": 150, "weights": {[0] * 128}}}')
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        open(folder / "orders/1-0.lock", "w+") as lock,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"TEST_RUN": str(folder)}) as process,
    ):
        fcntl.lockf(lock, fcntl.LOCK_SH)
        inode, port = os.fstat(server.fileno()).st_ino, server.getsockname()[1]
        (folder / "ledger").write_text(f"1 1 0 socket {inode}\n1 1 0 folder /dev/shm\n")
        _, found = campaign.play(Job("untidy", 2, False, [[Fault("kill", 1, "step")]]))
    assert set(found) == {
        f"process {process.pid} is left",
        f"port {port} is left",
        "/dev/shm is left",
        f"{folder}/tmp/rankwarden-left is left",
        "an attempt began while a process of the last one lived",
        "the weights are not those of a run with no fault",
    }


def test_a_stopped_rank_explains_a_rendezvous_that_times_out(start):
    # Rank 0 comes once rank 1 has been stopped, and gives up on it long before the stall timeout.
    script = """
    if [ $RANK = 1 ]; then echo $$ >pid; kill -STOP $$; fi
    until [ -s pid ] && grep -q ') T' /proc/$(cat pid)/stat; do sleep 0.1; done
    exec "$0" demo-trainer --checkpoints=.
    """
    command = ["sh", "-c", script, os.environ["RANKWARDEN_BINARY"]]
    env = {"RANKWARDEN_RENDEZVOUS_TIMEOUT": "1s"}
    run = start("run", "--nproc-per-node", 2, "--", *command, env=env)
    assert run.finish(1).incidents == [("frozen", [1], "fail")]
