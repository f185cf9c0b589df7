"""These tests run inside the sandbox, on the cluster that cluster.sh has started there.

They run side by side, but for those that use the fixture `alone`.
"""

import contextlib
import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest

assert "IMAGES" in os.environ, "run these tests with `tests/run cluster`"

import controllers  # noqa: E402

from api import Api  # noqa: E402
from jobs import REAL, Job  # noqa: E402
from operators import install  # noqa: E402
from stage import Stage  # noqa: E402

# The nodes have no GPUs, so the probe is a site's own.
PROBE = {"image": "busybox:test", "command": ["sh", "-c", 'test "$EXPECTED_GPUS" = 1']}
VALUES = {"leaseSeconds": 6, "quarantine": {"wait": "1s", "probe": PROBE}}


@pytest.fixture(scope="session", autouse=True)
def values():
    """Installs the chart with these."""
    with (REAL.folder / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not REAL.get("namespaces", "rankwarden"):
            # The last node is there to die.
            REAL.patch(
                "nodes", "node-4", {"spec": {"taints": [{"key": "doomed", "effect": "NoSchedule"}]}}
            )
            for node in ["node-1", "node-2", "node-3"]:
                REAL.patch(
                    "nodes", f"{node}/status", {"status": {"capacity": {"nvidia.com/gpu": "1"}}}
                )
            install(REAL, VALUES, "--wait")
    return VALUES


@pytest.fixture(scope="session")
def real_controllers(values):
    with (REAL.folder / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        controllers.start_all()


@contextlib.contextmanager
def cluster(how):
    """The gate keeps tests that share the cluster from overtaking one that needs it all."""
    with (
        (REAL.folder / "gate.lock").open("w") as gate,
        (REAL.folder / "turn.lock").open("w") as turn,
    ):
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(turn, how)
        fcntl.flock(gate, fcntl.LOCK_UN)
        yield


@pytest.fixture(scope="module")
def alone():
    with cluster(fcntl.LOCK_EX):
        yield


@pytest.fixture(autouse=True)
def turn(request, tmp_path):
    shares = not {"stage", "alone"} & set(request.fixturenames)
    with cluster(fcntl.LOCK_SH) if shares else contextlib.nullcontext():
        earlier, failures = len(Job.real_namespaces), request.session.testsfailed
        yield
        if request.session.testsfailed > failures:
            for namespace in Job.real_namespaces[earlier:]:
                clear_away(namespace, tmp_path)


def clear_away(namespace, keep_logs_in):
    """The jobs of a test that failed would hold GPUs that later tests need."""
    for logs in REAL.folder.parent.glob(f"node-*/logs/{namespace}_*"):
        shutil.copytree(logs, keep_logs_in / logs.name)
    REAL.delete("namespaces", namespace)


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    """A second control plane, with no nodes and no operator."""
    script, folder = Path(__file__).with_name("control-plane.sh"), tmp_path_factory.mktemp("plane")
    env = {name: value for name, value in os.environ.items() if not name.endswith("_ARGS")}
    subprocess.run([script, "up", folder], check=True, env=env, stdout=subprocess.DEVNULL)
    api = Api(folder)
    install(api, {"replicas": 0})
    yield api
    subprocess.run([script, "down", folder], check=True)


@pytest.fixture
def stage(control_plane, tmp_path):
    stage = Stage(control_plane, tmp_path)
    yield stage
    stage.clear()
