"""Jobs of Kubernetes' own kinds, with one label, running PyTorch through their own torchrun."""

import json
import os
import signal

from jobs import (
    REAL,
    Watched,
    causes,
    condition,
    example,
    pod_spec,
    processes,
    trainer,
    with_python,
)
from support.paths import JOBS
from support.system import read
from support.training import place_of
from support.waiting import wait_for

LABEL = "rankwarden.dev/watch"
OURS = ["rankwarden-install", "rankwarden-keep-preload", "rankwarden-agent"]


def with_folder(resource, name, folder):
    """Makes the volume `name` outlast its pods."""
    (volume,) = (it for it in pod_spec(resource)["volumes"] if it["name"] == name)
    volume.update(emptyDir=None, hostPath={"path": str(folder)})
    pod_spec(resource)["terminationGracePeriodSeconds"] = 5
    resource["spec"]["template"]["metadata"]["annotations"] = {"rankwarden.dev/stall-timeout": "6s"}
    return resource


def rank_in(host):
    """The process of the one rank of the pod with this host name."""
    is_rank = lambda pid, env: "LOCAL_RANK" in env and "python" in read(pid, "comm")
    (pid,) = (pid for pid, env in processes(host).items() if is_rank(pid, env))
    return pid


def until_training(job, attempt, text):
    job.until("Running", attempt)
    running = lambda: [
        name for name, it in job.pods().items() if it["status"]["phase"] == "Running"
    ]
    wait_for(lambda: any(text in job.log(name) for name in running()), text)


def test_an_indexed_job_is_diagnosed_and_then_restarted_by_its_controller(tmp_path):
    resource, service, script = example("indexed-job.yaml")
    trainer(resource)["args"] += ["--steps=300", "--step-seconds=0.02"]
    job = Watched("train-job", "train", "privileged")
    job.apply(service, script, with_folder(with_python(resource), "checkpoints", tmp_path))
    until_training(job, 1, "step 20 ")
    assert "libanl" in read(rank_in("train-1"), "maps"), "the image's own preloaded library"
    os.kill(rank_in("train-1"), signal.SIGSTOP)
    pods = job.pods()
    incident = job.until_incident(1)
    assert (causes(job.status()), incident["observed"]) == ([("frozen", "1")], True)
    assert "Rank 1 is stopped" in job.until_event("Incident")
    assert "Rank 1 is stopped" in job.kubectl("describe", "job", "train")
    assert job.uids() == {name: pod["metadata"]["uid"] for name, pod in pods.items()}
    for pod in pods.values():
        assert pod["spec"]["containers"][0]["command"] == trainer(resource)["command"]

    job.relabel("enforce")
    status = job.until("Succeeded", 2)
    assert (causes(status), status["restarts"], status["ranks"]) == ([("frozen", "1")], 1, 2)
    job.kubectl("wait", "--for=condition=Complete", "job/train")
    assert job.api.get("jobs", "train", job.namespace)["status"]["failed"] == 2
    (first,) = (it for it in job.pods() if it not in pods and it.startswith("train-0"))
    assert "step 20 " not in job.log(first) and "weights" in job.log(first)
    job.kubectl("delete", "job", "train")
    wait_for(lambda: not job.get(), "the WatchedJob to go with its owner")


def test_a_stateful_set_is_diagnosed_and_then_restarted_by_its_controller(tmp_path):
    batch, service, _ = example("indexed-job.yaml")
    template = with_folder(with_python(batch), "checkpoints", tmp_path)["spec"]["template"]
    template["metadata"]["labels"] = {"app": "set", LABEL: "enforce"}
    template["spec"].update(restartPolicy="Always", subdomain=None)
    template["spec"]["volumes"][0].update(configMap=None, emptyDir={})
    torchrun = "torchrun --nnodes=2 --node-rank=${HOSTNAME#set-} --master-addr=set-0.set"
    script = f"exec {torchrun} {JOBS}/obeys.py gloo /checkpoints"
    trainer(batch).update(command=["/bin/sh", "-c", script], args=[])
    # Only its Secret shows that this variable is secret.
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "site"}}
    secret["stringData"] = {"SITE_CODE": "not-for-anyones-eyes"}
    trainer(batch)["envFrom"] = [{"secretRef": {"name": "site"}}]
    selector = {"matchLabels": {"app": "set"}}
    spec = {"replicas": 2, "serviceName": "set", "selector": selector, "template": template}
    service["metadata"]["name"], service["spec"]["selector"] = "set", {"app": "set"}
    job = Watched("set-statefulset", "set", "privileged")
    job.apply(
        secret,
        service,
        {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "set"}, "spec": spec},
    )
    until_training(job, 1, "PYTHONPATH is None")

    job.relabel("observe")
    job.until_condition("Enforcing", "Observing")
    pods = job.uids()
    (tmp_path / "1").write_text("raise")
    crash = job.until_incident(1)
    assert (causes(job.status()), crash["observed"]) == ([("crashed", "1")], True)
    assert "ValueError: a bad batch, says [redacted]" in crash["summary"]
    # The kubelet starts the containers again, and their ranks are the next attempt.
    job.until("Running", 2)
    assert job.uids() == pods

    job.relabel("enforce")
    (tmp_path / "0").write_text("sleep")
    hang = job.until_incident(2)
    assert (hang["cause"], hang["culpritRanks"], hang.get("observed")) == ("absent", "0", None)
    assert place_of("sleep", "obeys.py") in hang["summary"]
    until_training(job, 3, "PYTHONPATH is None")
    assert not set(job.uids().values()) & set(pods.values())
    status = job.status()
    assert (len(status["incidents"]), condition(status, "Watching")["status"]) == (2, "True")
    for pod in job.pods().values():
        assert [it["restartCount"] for it in pod["status"]["initContainerStatuses"]] == [0, 0, 0]
    job.kubectl("delete", "statefulset", "set", "--wait=false")


def test_the_webhook_changes_only_what_it_can_and_refuses_nothing():
    job = Watched("unused", "unused")
    context = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    container = {"name": "it", "image": "busybox:test", "securityContext": context}

    def admit(mode, **more):
        spec = {"initContainers": [container | {"name": "own"}], "containers": [container | more]}
        spec["volumes"] = [{"name": "own", "emptyDir": {}}]
        metadata = {"name": "it", "labels": {LABEL: mode}}
        pod = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        flags = f"--namespace={job.namespace} --dry-run=server -o=json -f -"
        said = REAL.run("sh", "-c", f"kubectl create {flags} 2>&1", input=pod)
        warning, brace, made = said.partition("{")
        return [it["name"] for it in json.loads(brace + made)["spec"]["initContainers"]], warning

    assert admit("enforce") == (["own", *OURS], "")
    assert admit("off") == (["own"], "")
    names, warning = admit("true")
    assert names == ["own"] and "must be observe, enforce or off" in warning
    names, warning = admit("observe", volumeMounts=[{"name": "own", "mountPath": "/etc"}])
    assert names == ["own"] and "a volume of its own at /etc" in warning
