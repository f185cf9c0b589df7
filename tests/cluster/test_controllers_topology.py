"""Bad nodes under Kueue's topology-aware scheduling. `tests/run controllers` runs these."""

import pytest
from controlled_jobs import job_set, submit, trainers, uid, until_training
from controllers import queue

from jobs import REAL, Job, causes
from operators import install
from support.waiting import wait_for

pytestmark = [
    pytest.mark.controllers,
    pytest.mark.xdist_group("alone"),
    pytest.mark.usefixtures("real_controllers"),
]
GPU = {"limits": {"nvidia.com/gpu": "1"}}


@pytest.fixture(params=[0, 1], ids=["reported", "quarantined"])
def cap(request, alone, values):
    """How many nodes may be quarantined."""
    capped = values["quarantine"] | {"maxNodes": request.param, "release": "manual"}
    install(REAL, values | {"quarantine": capped}, "--wait")
    yield request.param
    REAL.kubectl("delete", "nccljobs,jobsets", "--all", "--all-namespaces")
    holds_gpu = lambda pod: "nvidia" in str(pod["spec"]["containers"][0]["resources"])
    wait_for(lambda: not any(map(holds_gpu, REAL.list("pods").values())), "the pods to go")
    REAL.kubectl("delete", "nodequarantines", "--all")
    wait_for(lambda: not any(REAL.taints(f"node-{n}") for n in (1, 2, 3)), "the release")


def nodes(pods):
    return {it["spec"]["nodeName"] for it in pods.values()}


def test_a_job_leaves_a_bad_node(cap):
    by_topology = lambda namespace: queue(namespace, 8, by_topology=True)
    job = Job("pinned")
    flags = ["--fault=gpu-fault:1", "--steps=200", "--step-time=30ms"]
    submit(job, *flags, labels=by_topology(job.namespace), resources=GPU).until("Running", 1)
    first, (_, bad) = uid(job), job.holder(1)
    status = job.until("Succeeded", 2)
    assert (causes(status), status["restarts"], uid(job)) == ([("gpu-fault", "1")], 0, first)
    assert bad not in nodes(job.pods()) and bool(REAL.taints(bad)) == bool(cap)


def test_a_job_set_leaves_a_bad_node(cap, tmp_path):
    by_topology = lambda namespace: queue(namespace, 8, by_topology=True)
    job = job_set("placed", tmp_path, "enforce", by_topology, GPU, failurePolicy={"maxRestarts": 1})
    (tmp_path / "1").write_text("ecc")
    bad = job.until_incident(1)["node"]
    until_training(job, 2)
    assert bad not in nodes(trainers(job)) and bool(REAL.taints(bad)) == bool(cap)
