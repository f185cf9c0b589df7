"""comm-lib's examples on TCP: under `rankwarden run`, under torchrun, and read by torchfrtrace."""

import os
import pickle
import subprocess
from pathlib import Path

import pytest

from support.training import INJECTED, train_with
from support.waiting import PATIENCE

EXAMPLES = Path(os.environ["RANKWARDEN_EXAMPLES"])
TRAIN = [EXAMPLES / "train", "tcp"]


def run(folder, *command, code=0, **env):
    env = os.environ | {"RANKWARDEN_DUMP_PREFIX": "dumps/rank_"} | env
    env["XDG_CONFIG_HOME"] = str(Path(folder) / "config")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "timeout": PATIENCE}
    ended = subprocess.run(command, cwd=folder, env=env, text=True, **options)
    assert ended.returncode == code, ended.stdout
    return ended.stdout


def torchrun(folder, *command, **options):
    launcher = ["torchrun", "--nproc-per-node=4", "--no-python", "--rdzv-backend=c10d"]
    here = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run(folder, *launcher, *here, *command, **options)


@pytest.fixture(scope="module")
def healthy(start):
    run, last_line = train_with(start, TRAIN, "")
    assert run.incidents == [] and last_line.startswith("step 100")
    assert float(last_line.split()[3]) < 1e-3
    return last_line


@pytest.mark.parametrize("fault", INJECTED)
def test_the_example_survives_each_injected_fault(start, healthy, fault):
    run, last_line = train_with(start, TRAIN, fault)
    assert (run.incidents, last_line) == (INJECTED[fault], healthy)


def test_a_rank_without_the_jobs_key_cannot_join(start):
    script = '[ $RANK = 0 ] || export RANKWARDEN_JOB_KEY=other; exec "$@"'
    run = start("run", "--nproc-per-node", 2, "--", "sh", "-c", script, "-", *TRAIN).finish(1)
    assert "rendezvous failed" in run.err and not run.out


def test_under_another_launcher_only_a_rank_with_the_users_key_file_can_join(tmp_path):
    script = '[ $RANK != 3 ] || export XDG_CONFIG_HOME=$PWD/other-user; exec "$@"'
    assert "another key" in torchrun(tmp_path, "sh", "-c", script, "-", *TRAIN, code=1)


def test_a_timeout_of_the_programs_own_leaves_its_dumps_in_the_evidence(start, healthy):
    run, last_line = train_with(start, TRAIN, "stall:rank=2,op=50", RANKWARDEN_TIMEOUT="1s")
    assert (run.incidents, last_line) == ([("unknown", [], "restart")], healthy)
    for rank in range(4):
        dump = pickle.loads((run.evidence(rank) / f"comm_lib_trace_rank_{rank}").read_bytes())
        assert dump["entries"][-1]["collective_seq_id"] == 50
        assert dump["entries"][-1]["frames"][0]["filename"].endswith("examples/train.rs")


def test_torchfrtrace_reads_every_operation_of_a_job_under_torchrun(tmp_path):
    out = torchrun(tmp_path, EXAMPLES / "tour", TORCH_NCCL_ENABLE_TIMING="1")
    assert out.count("ranks [1, 3] add up to 4") == 2
    report = run(tmp_path, "torchfrtrace", "dumps", "--output", "db")
    assert "mismatch" not in report.lower() and "Not all" not in report, report
    _, db = pickle.loads((tmp_path / "db").read_bytes())
    assert all(collective.pass_check for collective in db.collectives)
    names = {call.collective_type.split(":")[1].split()[0] for call in db.ncclcalls}
    collectives = "all_reduce reduce broadcast all_gather reduce_scatter all_to_all gather scatter"
    assert names >= {*collectives.split(), "all_reduce_barrier"} and names & {"send", "recv"}
    assert sorted(group.size for group in db.groups) == [2, 2, 4]


def test_torchfrtrace_finds_the_ranks_that_never_joined(tmp_path):
    # The broadcast goes down the ring and stops at rank 2. Ranks 0 and 1 go on to the all-reduce.
    env = {"RANKWARDEN_FAULT": "stall:rank=2,op=1,step=2", "RANKWARDEN_TIMEOUT": "2s"}
    assert "ending the process" in torchrun(tmp_path, *TRAIN, code=1, **env)
    run(tmp_path, "torchfrtrace", "dumps", "--output", "db")
    _, db = pickle.loads((tmp_path / "db").read_bytes())
    assert db.collectives[-1].collective_name == "gloo:all_reduce"
    assert db.collectives[-1].missing_ranks == {2, 3}
