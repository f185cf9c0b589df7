"""The examples on three real nodes, with faults."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from harness import ROOT, wait_for
from jobs import Job, example, kubectl, trainer


def local_weights(tmp_path, ranks, *program):
    """The weights that a program ends with on this machine, with no fault."""
    stage = tmp_path / "image"
    stage.mkdir()
    subprocess.run(["tar", "-xf", os.environ["IMAGES"], "-C", stage], check=True)
    (layer,) = json.loads((stage / "manifest.json").read_text())[0]["Layers"]
    subprocess.run(["tar", "-xf", layer, "usr/local/bin"], cwd=stage, check=True)
    env = {"PATH": f"{stage}/usr/local/bin", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = ["rankwarden", "run", f"--nproc-per-node={ranks}", "--", *program]
    return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).split()[-1]


def causes(status):
    return [(incident["cause"], incident.get("culpritRanks")) for incident in status["incidents"]]


def kill_a_rank_then_delete_a_pod(job, rank, progress):
    """`progress` is text that pod 0 logs in each attempt, well before the job's end."""
    first, second, third = (f"{job.name}-{slot}" for slot in range(3))
    job.until("Running", 1)
    job.until_logged(first, progress)
    assert job.columns() == ["Running", "1"]
    assert len({pod["spec"]["nodeName"] for pod in job.pods().values()}) == 3
    before = job.uids()

    job.signal_rank(second, rank, signal.SIGKILL)
    status = job.until("Running", 2)
    assert job.columns() == ["Running", "2", "crashed", str(rank)]
    assert status["incidents"][0]["node"] == job.pods()[second]["spec"]["nodeName"]
    assert job.uids() == before
    logged = job.log(first).count(" loss ")
    wait_for(lambda: job.log(first).count(" loss ") > logged, "the second attempt to train")

    job.kubectl("delete", "pod", third, "--wait=false")
    status = job.until("Succeeded")
    lost = status["incidents"][0]["culpritRanks"]
    assert job.columns() == ["Succeeded", "3", "preempted", lost]
    assert (len(status["incidents"]), status["restarts"]) == (2, 1)
    wait_for(lambda: {pod["status"]["phase"] for pod in job.pods().values()} == {"Succeeded"})
    after = job.uids()
    assert sorted(after) == [first, second, f"{third}-r2"]
    assert (after[first], after[second]) == (before[first], before[second])
    for pod in job.pods().values():
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
    scheduled = job.kubectl("get", "events", "--field-selector=reason=Scheduled", "--no-headers")
    assert len(scheduled.splitlines()) == 4
    assert "was killed by SIGKILL" in job.kubectl("events", "--for", f"nccljob/{job.name}")
    return lost, re.findall(r"weights (\w+)", job.log(first))[-1]


def test_the_demo_survives_a_killed_rank_and_a_deleted_pod(tmp_path):
    job = Job("demo")
    job.kubectl("apply", "-f", ROOT / "examples/demo.yaml")
    program = ["rankwarden", "demo-trainer", "--checkpoints=saved", "--steps=600"]
    ending = kill_a_rank_then_delete_a_pod(job, 3, "step  50")
    assert ending == ("4-5", local_weights(tmp_path, 6, *program))
    job.delete()


def test_pytorch_survives_a_killed_rank_and_a_deleted_pod(tmp_path):
    # No registry is in reach, so the example's image is stood in for by this machine's PyTorch.
    resource, script = example("pytorch.yaml")
    folders = [sys.prefix, "/usr", "/lib", "/lib64"]
    trainer(resource)["image"] = "busybox:test"
    trainer(resource)["env"] = [
        {"name": "PATH", "value": f"{sys.prefix}/bin"},
        {"name": "USER", "value": "root"},
        {"name": "OMP_NUM_THREADS", "value": "1"},
    ]
    for number, path in enumerate(filter(os.path.exists, folders)):
        name = {"name": f"host-{number}"}
        trainer(resource)["volumeMounts"].append(name | {"mountPath": path, "readOnly": True})
        resource["spec"]["template"]["spec"]["volumes"].append(name | {"hostPath": {"path": path}})
    job = Job("pytorch", "privileged").apply(resource, script)
    ending = kill_a_rank_then_delete_a_pod(job, 1, "step 20")
    program = [sys.executable, ROOT / "examples/train.py", "--step-seconds=0"]
    assert ending == ("2", local_weights(tmp_path, 3, *program))
    job.delete()


def demo(name, *flags, **spec):
    (resource,) = example("demo.yaml")
    resource["metadata"] = {"name": name}
    resource["spec"].update(spec)
    trainer(resource)["command"] = ["rankwarden", "demo-trainer", "--checkpoints=/checkpoints"]
    trainer(resource)["args"] = list(flags)
    return Job(name).apply(resource)


def test_a_hang_is_named_in_status_and_acted_on_when_the_timeout_is_shortened():
    job = demo("hang", "--fault=absent:5", watch={"stallTimeout": "20m"})
    status = job.until("Running", 1, "Rank 5 never joined")
    assert (status["suspicion"]["culpritRanks"], status.get("incidents")) == ("5", None)
    patch = {"spec": {"watch": {"stallTimeout": "5s"}}}
    job.kubectl("patch", "nccljob", "hang", "--type=merge", "-p", json.dumps(patch))
    assert causes(job.until("Succeeded", 2)) == [("absent", "5")]
    assert "evidence saved" in job.kubectl("logs", "hang-2", "-c", "rankwarden-agent")
    job.delete()


def test_a_mismatch_fails_the_job_and_its_pods_end():
    job = demo("mismatch", "--fault=mismatch:0")
    status = job.until("Failed", 1, "rank 0 called all-reduce of 64 f32")
    assert causes(status) == [("mismatch", "0")]
    wait_for(lambda: {pod["status"]["phase"] for pod in job.pods().values()} == {"Failed"})
    job.delete()


def test_training_outlasts_its_agent_and_the_operator_and_a_dead_launcher_is_replaced():
    job = demo("outage", "--steps=1000000", "--step-time=20ms", ranksPerPod=1)
    job.until("Running", 1)
    job.until_logged("outage-0", " loss ")
    version = job.get()["metadata"]["resourceVersion"]

    def trains_on():
        logged = job.log("outage-0").count(" loss ")
        wait_for(lambda: job.log("outage-0").count(" loss ") > logged + 5, "more steps")

    job.signal_container("outage-1", "agent", signal.SIGKILL)
    kubectl("delete", "pods", "--namespace=rankwarden", "--all")
    kubectl("rollout", "status", "--namespace=rankwarden", "deployment/rankwarden")
    trains_on()
    assert job.get()["metadata"]["resourceVersion"] == version

    job.signal_container("outage-2", "launch", signal.SIGKILL)
    assert causes(job.until("Running", 2)) == [("crashed", "2")]
    trains_on()
    wait_for(lambda: sorted(job.pods()) == ["outage-0", "outage-1", "outage-2-r1"])
    job.delete()


@pytest.mark.parametrize(
    ("change", "phase", "message"),
    [
        ({"volumeMounts": [{"name": "nowhere", "mountPath": "/x"}]}, "Failed", '"nowhere"'),
        ({"resources": {"limits": {"nvidia.com/gpu": 8}}}, "Starting", "Insufficient nvidia"),
    ],
)
def test_status_says_why_pods_do_not_start(change, phase, message):
    (resource,) = example("demo.yaml")
    trainer(resource).update(change)
    job = Job("demo").apply(resource)
    job.until(phase, 1, message)
    job.delete()
