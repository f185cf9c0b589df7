"""An NcclJob in a namespace of its own, driven with kubectl."""

import itertools
import json
import os
import subprocess

from harness import ROOT, environments, wait_for

_numbers = itertools.count()


def kubectl(*args, input=None):
    done = subprocess.run(["kubectl", *map(str, args)], input=input, text=True, capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def example(name):
    """The objects of an example, the job first."""
    text = kubectl("create", "--dry-run=client", "-o=json", "-f", ROOT / "examples" / name)
    objects = json.loads("[" + text.replace("\n}\n{", "},{") + "]")
    for item in objects:
        del item["metadata"]["namespace"]
    return objects


def trainer(job):
    return job["spec"]["template"]["spec"]["containers"][0]


class Job:
    def __init__(self, name, level="restricted"):
        self.name, self.namespace = name, f"test-{next(_numbers)}"
        kubectl("create", "namespace", self.namespace)
        kubectl("label", "namespace", self.namespace, f"pod-security.kubernetes.io/enforce={level}")

    def kubectl(self, *args, **options):
        return kubectl("--namespace", self.namespace, *args, **options)

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", input="".join(map(json.dumps, objects)))
        return self

    def get(self):
        return json.loads(self.kubectl("get", "nccljob", self.name, "-o=json"))

    def until(self, phase, attempt=None, message=""):
        def reached():
            status = self.get().get("status", {})
            here = status.get("phase") == phase and attempt in (None, status["attempt"])
            assert here or status.get("phase") not in ("Succeeded", "Failed"), status
            return here and message in status["message"] and status

        try:
            return wait_for(reached, f"{phase} {attempt} {message}")
        except AssertionError:
            print(self.kubectl("describe", "nccljobs,pods"))
            print(self.kubectl("logs", "-l", "rankwarden.dev/job", "--all-containers", "--tail=30"))
            print(kubectl("logs", "-n", "rankwarden", "deployment/rankwarden", "--tail=30"))
            raise

    def columns(self):
        """What `kubectl get nccljob` shows, without the name and the age."""
        header, row = self.kubectl("get", "nccljob").splitlines()
        assert header.split() == ["NAME", "PHASE", "ATTEMPT", "LAST", "CAUSE", "CULPRIT", "AGE"]
        return row.split()[1:-1]

    def pods(self):
        items = json.loads(self.kubectl("get", "pods", "-o=json"))["items"]
        return {pod["metadata"]["name"]: pod for pod in items}

    def uids(self):
        return {name: pod["metadata"]["uid"] for name, pod in self.pods().items()}

    def log(self, pod):
        return self.kubectl("logs", pod)

    def until_logged(self, pod, text):
        # The ranks can run before the kubelet has told the API server so.
        self.kubectl("wait", "--for=condition=Ready", f"pod/{pod}", "--timeout=3m")
        wait_for(lambda: text in self.log(pod), f"{pod} to log {text}")

    def signal_rank(self, pod, rank, number):
        """The sandbox sees the processes of all its containers. A rank is its keeper's child."""
        wanted = {"HOSTNAME": pod, "RANK": str(rank)}.items()
        pids = {pid for pid, env in environments().items() if wanted <= env.items()}
        (pid,) = (pid for pid in pids if parent(pid) in pids)
        os.kill(pid, number)

    def signal_container(self, pod, subcommand, number):
        """Signals the first process of the container that runs this subcommand of rankwarden."""
        pids = [pid for pid, env in environments().items() if env.get("HOSTNAME") == pod]
        (pid,) = (pid for pid in pids if read(pid, "cmdline").split("\0")[1] == subcommand)
        os.kill(pid, number)

    def delete(self):
        self.kubectl("delete", "nccljob", self.name)
        wait_for(lambda: not self.pods(), "the pods to go")


def read(pid, name):
    with open(f"/proc/{pid}/{name}") as file:
        return file.read()


def parent(pid):
    return int(read(pid, "stat").rsplit(")", 1)[1].split()[1])
