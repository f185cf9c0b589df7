"""`run` as several machines, all on loopback."""

import json
import os
import signal
import subprocess
import time

import pytest

from support.system import free_port
from support.waiting import wait_for

SECRET = "0123456789abcdef"
PLACE = 'echo "$RANK/$WORLD_SIZE on $GROUP_RANK in $TORCHELASTIC_RESTART_COUNT"'


@pytest.fixture
def node(start):
    return machine(start)


def machine(start):
    """Returns what starts a machine of a new job."""
    endpoint = f"127.0.0.1:{free_port()}"

    def node(script, *flags, secret=SECRET, **env):
        env |= {"RANKWARDEN_SECRET": secret}
        flags = ["--nnodes=2", "--rdzv_endpoint", endpoint, *flags]
        return start("run", *flags, "--no-python", "sh", "-c", script, env=env)

    return node


def test_c10d_deals_out_the_places_and_every_node_ends_with_the_culprits_code(node):
    script = f"{PLACE}; [ $RANK = 3 ] || sleep 999; exit 42"
    flags = ["--rdzv-backend=c10d", "--max_restarts=1"]
    nodes = [node(script, *flags, secret="", PET_NPROC_PER_NODE="2") for _ in range(2)]
    for run in nodes:
        assert run.finish(42).incidents == [("crashed", [3], "restart"), ("crashed", [3], "fail")]
    host, guest = sorted(nodes, key=lambda run: "on 1" in run.out)
    assert "3/4 on 1 in 1" in guest.out and "on 1" not in host.out


def test_each_nodes_log_shows_that_the_job_has_recovered(node):
    script = '[ "$RANK $RANKWARDEN_ATTEMPT" != "1 1" ] || exit 42; [ $RANKWARDEN_ATTEMPT = 2 ] || '
    script += "sleep 999; for n in 1 2 3; do echo step $n >&2; done; echo training finished >&2"
    for run in [node(script, "--max-restarts=1", f"--node-rank={n}") for n in (0, 1)]:
        assert run.finish().err.count("starting attempt 2") == 1
        command = [os.environ["RANKWARDEN_BINARY"], "analyze", "--json", run.folder / "err"]
        assert json.loads(subprocess.run(command, capture_output=True).stdout)["cause"] == "none"


def test_strangers_are_kept_out_and_a_signal_to_one_node_lets_all_save(node):
    script = "trap 'echo saved; exit 0' TERM; echo ready; while :; do sleep 0.05; done"
    host = node(script, "--max-restarts=3")
    stranger = node(script, "--node-rank=1", "--rdzv-conf=timeout=2", secret="x" * 16)
    misfit = node(script, "--node-rank=1", "--nproc-per-node=2")
    assert "has another key" in stranger.finish(1).err
    assert "node 0 has --nnodes 2 and --nproc-per-node 1" in misfit.finish(1).err
    assert host.out == ""

    guest = node(script, PET_NODE_RANK="1")
    wait_for(lambda: host.out == guest.out == "ready\n")
    assert "another machine is node 1" in node(script, "--node-rank=1").finish(1).err
    guest.process.send_signal(signal.SIGTERM)
    assert guest.finish(143).out == host.finish(1).out == "ready\nsaved\n"
    assert host.incidents == [("preempted", [1], "fail")]


def test_a_node_that_never_comes_is_named(node):
    hook = '--on-incident=grep -o \'"cause":"[a-z]*\''
    host = node("true", "--rdzv-conf=join_timeout=1", hook).finish(1)
    assert "node 1 did not join" in host.err and '"cause":"rendezvous' in host.err
    assert host.incidents == [("rendezvous", [], "fail")]
    assert "at least 16 characters" in node("true", secret="short").finish(1).err


def test_a_module_runs_as_under_python(start):
    run = start("run", "--standalone", "--nnodes=2", "-m", "calendar", "2000", "1").finish()
    assert "January 2000" in run.out


def test_without_a_secret_only_this_users_same_job_can_join(node, tmp_path):
    def member(*flags, home="shared", job="7"):
        env = {"XDG_CONFIG_HOME": str(tmp_path / home), "SLURM_JOB_ID": job}
        return node("echo joined", *flags, secret="", **env)

    host, brief = member(), ["--node-rank=1", "--rdzv-conf=timeout=3"]
    for stranger in [member(*brief, home="another user's"), member(*brief, job="8")]:
        assert "give them all the same RANKWARDEN_SECRET" in stranger.finish(1).err
    assert member("--node-rank=1").finish().out == host.finish().out == "joined\n"
    key = tmp_path / "shared/rankwarden/key"
    assert key.stat().st_mode & 0o777 == 0o600
    key.chmod(0o644)
    assert "other users can open it" in member().finish(1).err
    assert "RANKWARDEN_SECRET" in member(home="/proc/nowhere").finish(1).err


WAITS = "echo ready; until [ -e go ]; do sleep 0.05; done"


def pair(node):
    nodes = [node(WAITS, f"--node-rank={number}", "--max-restarts=3") for number in (0, 1)]
    wait_for(lambda: all(run.out == "ready\n" for run in nodes))
    return nodes


def test_a_dead_machine_is_given_up_and_a_suspended_one_is_not(start):
    """Four jobs run side by side, as a machine counts as lost only after half a minute."""
    jobs = [pair(machine(start)) for _ in range(4)]
    # A machine opens its lasting connection after its first report.
    time.sleep(2)
    for gone, nodes in zip((0, 1), jobs[:2], strict=True):
        os.kill(nodes[gone].process.pid, signal.SIGSTOP)
    for gone, nodes in zip((0, 1), jobs[2:], strict=True):
        nodes[gone].process.kill()
    for run in [run for nodes in jobs for run in nodes]:
        (run.folder / "go").touch()

    assert "node 0 at 127.0.0.1" in jobs[2][1].finish(1).err.split("giving up")[1]
    assert jobs[3][0].finish(1).incidents == [("preempted", [1], "fail")]
    assert (
        "node 1 has died" in jobs[3][0].err
        and "a lost machine cannot be replaced" in jobs[3][0].err
    )
    for gone, nodes in zip((0, 1), jobs[:2], strict=True):
        os.kill(nodes[gone].process.pid, signal.SIGCONT)
    for run in jobs[0] + jobs[1]:
        assert run.finish().incidents == []
