"""The examples on three real nodes, with faults."""

import os
import re
import subprocess
import sys
from pathlib import Path

from jobs import Job, causes, demo, example, kill_rank, trainer, with_python
from support.paths import ROOT
from support.waiting import wait_for


def local_weights(tmp_path, ranks, *program):
    """The weights that a program ends with on this machine, with no fault."""
    folder = Path(os.environ["RANKWARDEN_BINARY"]).parent
    env = {"PATH": str(folder), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = ["rankwarden", "run", f"--nproc-per-node={ranks}", "--", *program]
    return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).split()[-1]


def kill_a_rank_then_delete_a_pod(job, rank, progress):
    """`progress` is text that pod 0 logs in each attempt, well before the job's end."""
    first, second, third = (f"{job.name}-{slot}" for slot in range(3))
    job.until("Running", 1)
    job.until_logged(first, progress)
    assert job.columns() == ["Running", "1"]
    assert len({pod["spec"]["nodeName"] for pod in job.pods().values()}) == 3
    before = job.uids()

    kill_rank(second, rank)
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
    resource, script = example("pytorch.yaml")
    job = Job("pytorch", "privileged").apply(with_python(resource), script)
    ending = kill_a_rank_then_delete_a_pod(job, 1, "step 20")
    program = [sys.executable, ROOT / "examples/train.py", "--step-seconds=0"]
    assert ending == ("2", local_weights(tmp_path, 3, *program))
    job.delete()


def test_a_hang_is_named_in_status_and_acted_on_when_the_timeout_is_shortened():
    job = Job.of(
        demo("hang", "--fault=absent:5", replicas=3, ranksPerPod=2, watch={"stallTimeout": "20m"})
    )
    status = job.until("Running", 1, "Rank 5 never joined")
    assert (status["suspicion"]["culpritRanks"], status.get("incidents")) == ("5", None)
    job.kubectl("wait", "--for=condition=Stalled", "nccljob/hang")
    job.edit(watch={"stallTimeout": "5s"})
    assert causes(job.until("Succeeded", 2)) == [("absent", "5")]
    assert "evidence saved" in job.kubectl("logs", "hang-2", "-c", "rankwarden-agent")
    job.delete()


def test_a_mismatch_fails_the_job_and_its_pods_end():
    job = Job.of(demo("mismatch", "--fault=mismatch:0", replicas=3))
    status = job.until("Failed", 1, "rank 0 called all-reduce of 64 f32")
    assert causes(status) == [("mismatch", "0")]
    wait_for(lambda: {pod["status"]["phase"] for pod in job.pods().values()} == {"Failed"})
    job.delete()


def test_a_pod_that_the_api_server_refuses_fails_the_job():
    resource = demo("refused")
    trainer(resource)["volumeMounts"] = [{"name": "nowhere", "mountPath": "/x"}]
    job = Job.of(resource)
    assert job.until("Failed", 1, '"nowhere"')["reason"] == "InvalidPod"
    job.delete()
