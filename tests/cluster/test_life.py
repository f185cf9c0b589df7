"""A job's life as a batch job, on real nodes."""

import os
import re
import signal

from jobs import (
    FOREVER,
    REAL,
    Job,
    causes,
    condition,
    container_process,
    demo,
    example,
    kill_rank,
    parent,
    pod_spec,
    processes,
    rank_process,
    trainer,
    with_python,
)
from support.paths import JOBS
from support.system import read
from support.waiting import wait_for


def test_every_rank_joins_the_last_checkpoint_and_a_finished_job_keeps_only_its_logs():
    resource = with_python(demo("farewell"))
    trainer(resource)["command"] = ["python", str(JOBS / "farewell.py")]
    # Its first process takes SIGTERM, but it never ends by itself.
    helper = ["sh", "-c", "trap exit TERM; while sleep 1; do :; done"]
    pod_spec(resource)["containers"].append(
        {"name": "board", "image": "busybox:test", "command": helper}
    )
    pod_spec(resource).update(hostNetwork=True, terminationGracePeriodSeconds=8)
    job = Job.of(resource, "privileged")
    job.until("Running", 1)
    for slot in range(2):
        job.until_logged(f"farewell-{slot}", "attempt 1 runs")
    assert int(re.findall(r"(\d+) MiB", job.log("farewell-0"))[0]) > 64
    assert job.pods()["farewell-0"]["status"]["qosClass"] == "BestEffort"

    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "farewell-1"}}
    REAL.call("POST", "pods", "farewell-1/eviction", job.namespace, eviction)
    status = job.until("Running", 2)
    assert (causes(status), status["restarts"]) == ([("preempted", None)], 0)
    assert "pod farewell-1 was evicted" in status["incidents"][0]["summary"]
    assert "attempt 1 saved the shards of 2 ranks" in job.log("farewell-0")

    for slot in range(2):
        job.until_logged(job.holder(slot)[0], "attempt 2 runs")
    job.edit(suspend=True)
    assert condition(job.until("Suspended", 2), "Suspended")["status"] == "True"
    wait_for(lambda: not job.pods())
    job.edit(suspend=False)
    assert len(job.until("Succeeded", 3)["incidents"]) == 1
    job.kubectl("wait", "--for=condition=Complete", "nccljob/farewell")
    wait_for(
        lambda: {pod["status"]["phase"] for pod in job.pods().values()} <= {"Failed", "Succeeded"}
    )
    assert "attempt 3 runs" in job.log(job.holder(0)[0])
    job.edit(ttlSecondsAfterFinished=1)
    wait_for(lambda: not job.get() and not job.pods())


def test_torchrun_in_a_shell_command_trains_once():
    resource = with_python(demo("shell", replicas=1, ranksPerPod=2))
    torchrun = "torchrun --standalone --nproc-per-node=2 --no-python /bin/sh -c 'echo $RANK'"
    trainer(resource)["command"] = ["/bin/sh", "-c", f"cd /tmp && {torchrun}"]
    job = Job.of(resource, "privileged")
    job.until("Succeeded", 1)
    assert sorted(re.findall(r"^\d$", job.log("shell-0"), re.M)) == ["0", "1"]


def test_a_rank_that_cannot_be_killed_and_a_dead_launcher_each_lose_their_pod():
    job = Job.of(demo("stuck", *FOREVER, recovery={"stopTimeout": "2s", "backoff": "1ms"}))
    job.until("Running", 1)
    job.trains_on()
    # Nothing ends a rank whose reaper is stopped, as nothing ends one that is stuck in a driver.
    reaper = parent(rank_process("stuck-1", 1))
    os.kill(reaper, signal.SIGSTOP)
    kill_rank("stuck-0", 0)
    status = job.until("Running", 2)
    assert "slot 1, which did not confirm" in status["incidents"][0]["decision"]
    assert [job.holder(slot)[0] for slot in range(2)] == ["stuck-0", "stuck-1-r1"]
    job.trains_on()
    os.kill(reaper, signal.SIGCONT)

    os.kill(container_process("stuck-1-r1", "launch"), signal.SIGKILL)
    assert causes(job.until("Running", 3))[0] == ("crashed", "1")
    job.trains_on()
    wait_for(lambda: list(job.pods("rankwarden.dev/slot=1")) == ["stuck-1-r2"])
    job.delete()


def test_torchrun_runs_once_in_each_pod_and_its_ranks_are_watched():
    resource, script = example("pytorch.yaml")
    resource["metadata"] = {"name": "torchrun"}
    resource["spec"].update(replicas=2, recovery={"maxRestarts": 0})
    trainer(with_python(resource))["command"] = [
        "torchrun",
        "/scripts/train.py",
        "--checkpoints=/checkpoints",
        "--steps=99999",
    ]
    del pod_spec(resource)["topologySpreadConstraints"]
    job = Job("torchrun", "privileged").apply(resource, script)
    job.until("Running", 1)
    job.until_logged("torchrun-0", "step 20")
    (pid,) = (
        pid
        for pid, env in processes("torchrun-1").items()
        if env.get("RANK") == "1"
        and "train.py" in read(pid, "cmdline")
        and "torchrun" not in read(pid, "cmdline")
    )
    os.kill(pid, signal.SIGKILL)
    assert causes(job.until("Failed")) == [("crashed", "1")]
    job.delete()
