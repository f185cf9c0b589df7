"""`run` as several machines, all on loopback."""

import signal

import pytest

from harness import free_port, wait_for

SECRET = "0123456789abcdef"
PLACE = 'echo "$RANK/$WORLD_SIZE on $GROUP_RANK in $TORCHELASTIC_RESTART_COUNT"'


@pytest.fixture
def node(start):
    endpoint = f"127.0.0.1:{free_port()}"

    def node(script, *flags, secret=SECRET, **env):
        env |= {"RANKWARDEN_SECRET": secret}
        flags = ["--nnodes=2", "--rdzv_endpoint", endpoint, *flags]
        return start("run", *flags, "--no-python", "sh", "-c", script, env=env)

    return node


def test_c10d_deals_out_the_places_and_every_node_ends_with_the_culprits_code(node):
    script = f"{PLACE}; [ $RANK = 3 ] || sleep 999; exit 42"
    flags = ["--rdzv-backend=c10d", "--max_restarts=1", "--tee=3"]
    nodes = [node(script, *flags, secret="", PET_NPROC_PER_NODE="2") for _ in range(2)]
    for run in nodes:
        assert run.finish(42).incidents == [("crashed", [3], "restart"), ("crashed", [3], "fail")]
        assert "no effect here: --tee" in run.err
    (host,) = (run for run in nodes if "listening only on 127.0.0.1" in run.err)
    (guest,) = (run for run in nodes if run is not host)
    assert "3/4 on 1 in 1" in guest.out and "on 1" not in host.out


def test_strangers_are_kept_out_and_a_signal_to_one_node_lets_all_save(node):
    script = "trap 'echo saved; exit 0' TERM; echo ready; while :; do sleep 0.05; done"
    host = node(script, "--max-restarts=3")
    stranger = node(script, "--node-rank=1", "--rdzv-conf=timeout=2", secret="x" * 16)
    misfit = node(script, "--node-rank=1", "--nproc-per-node=2")
    assert "its secret or --rdzv-id may differ" in stranger.finish(1).err
    assert "node 0 has --nnodes 2 and --nproc-per-node 1" in misfit.finish(1).err
    assert host.out == ""

    guest = node(script, PET_NODE_RANK="1")
    wait_for(lambda: host.out == guest.out == "ready\n")
    assert "another machine is node 1" in node(script, "--node-rank=1").finish(1).err
    guest.process.send_signal(signal.SIGTERM)
    assert guest.finish(143).out == host.finish(1).out == "ready\nsaved\n"
    assert host.incidents == [("preempted", [1], "fail")]


def test_a_node_that_never_comes_is_named(node):
    assert "nodes 1 have not come" in node("true", "--rdzv-conf=join_timeout=1").finish(1).err
    assert "at least 16 characters" in node("true", secret="short").finish(1).err


def test_a_module_runs_as_under_python(start):
    run = start("run", "--standalone", "--nnodes=2", "-m", "calendar", "2000", "1").finish()
    assert "January 2000" in run.out
