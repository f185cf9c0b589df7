"""What evidence says of ranks that are leaving, and what it must not say."""

import json
import os
import subprocess
import sys

import pytest

from support.paths import JOBS, ROOT

SECRETS = {"SITE_TOKEN": "open-sesame", "LICENCE": "4711-0815-é"}


@pytest.fixture(scope="module")
def run(start):
    env = SECRETS | {"RANKWARDEN_SECRETS": "LICENCE"}
    return start(
        "run", "--nproc-per-node", 3, "--shutdown-timeout", 3, JOBS / "leaves.py", env=env
    ).finish(1)


def test_ranks_that_hang_on_their_way_out_are_seen_to_be_leaving(run):
    ranks = json.loads((run.evidence(0).parent / "incident.json").read_text())["ranks"]
    assert [rank.get("leaving") for rank in ranks] == ["exiting", "teardown", None]


def test_a_rank_that_leaves_shows_its_last_collective(start):
    """A rank that seems to leave without one that the others wait in ends the job."""
    program = """
import os, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()
print(open(f"{os.environ['RANKWARDEN_RANK_DIR']}/{os.getpid()}.python").read())"""
    run = start("run", "--nproc-per-node", 1, "--", sys.executable, "-c", program).finish()
    assert json.loads(run.out)["recorders"]["gloo"]["operations"] == 1


def test_secrets_pass_through_the_output_and_stay_out_of_the_evidence(run):
    assert SECRETS["SITE_TOKEN"] in run.out and SECRETS["LICENCE"] in run.err
    said = "ValueError: [redacted] is refused by https://me:[redacted]@host/"
    assert said in run.report["incidents"][0]["summary"]
    for pattern in ["output.log", "*.python", "error.json"]:
        assert said in next(run.evidence(2).glob(pattern)).read_text()
    saved = [file for file in (run.folder / "state").rglob("*") if file.is_file()]
    for file in [*saved, run.folder / "report.json"]:
        assert not any(word in file.read_bytes() for word in [b"sesame", b"4711-", b"hunter2"])


@pytest.mark.parametrize(
    ("program", "is_well"),
    [
        ("pass", True),
        ("sys.exit()", True),
        ("try: sys.exit(0)\nfinally: pass", True),
        ("try: sys.exit(1)\nexcept SystemExit: pass", True),
        ("sys.exit(1)", False),
        ("sys.exit('no')", False),
        ("raise SystemExit(1)", False),
        ("1 / 0", False),
        ("try: sys.exit(0)\nfinally: 1 / 0", False),
        ("try: sys.exit(0)\nfinally: sys.exit(1)", False),
        ("try: sys.exit(0)\nexcept SystemExit: pass\nraise SystemExit(1)", False),
    ],
)
def test_only_a_program_that_ends_without_an_error_has_ended_well(program, is_well):
    watched = (
        "import atexit, sys, _rankwarden.ending as ending\n"
        "ending.install(); ending.follow()\n"
        f"atexit.register(lambda: print(ending.has_ended_well()))\n{program}"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT / "sidecar/shim")}
    ended = subprocess.run([sys.executable, "-B", "-c", watched], env=env, capture_output=True)
    assert ended.stdout.decode() == f"{is_well}\n"
