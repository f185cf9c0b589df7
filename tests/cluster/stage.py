"""A real control plane and operator, for which the test plays the nodes, kubelets and sidecars."""

import itertools
import json
import ssl
from concurrent.futures import ThreadPoolExecutor

from jobs import Job, demo, pod_spec, trainer
from operators import NAMESPACE, Operator, trust
from support.waiting import wait_for

GPU = "nvidia.com/gpu"
KILLED = {"process": {"state": "exited", "exit": {"signal": 9}, "since": 0}}
FINISHED = {"process": {"state": "exited", "exit": {"code": 0}, "since": 0}}


def exited(code, **failure):
    return {
        "process": {"state": "exited", "exit": {"code": code}, "since": 0},
        "failure": failure or None,
    }


ECC = exited(1, message="CUDA error: uncorrectable ECC error encountered", cause="gpu-fault")


class Sidecar:
    """The launcher and agent of a pod with one rank."""

    def __init__(self, stage, pod):
        self.stage, self.connection = stage, None
        self.token, self.tls = stage.api.agent_token(pod), trust(pod)
        self.attempt, self.rank, self.order, self.sequence = 0, None, {}, itertools.count(1)
        self.version, self.node, self.test = 2, pod["spec"]["nodeName"], None

    def end(self, how):
        self.rank |= how

    def report(self):
        is_empty = not self.rank or self.rank["process"]["state"] == "exited"
        launcher = {"attempt": self.attempt, "empty": is_empty, "free_port": 20_000 + self.attempt}
        ranks = [self.rank] if self.rank else []
        saved = {"saved": 0} if self.version == 1 else {"saved_bundle": {"number": 99}}
        report = {"version": self.version, "launcher": launcher, "ranks": ranks, **saved}
        return report | {"sequence": next(self.sequence), "test": self.test}

    def send(self, body, token=None, path="/v1/report"):
        """The status and the body of the answer."""
        connection, self.connection = self.connection or self.stage.operator.connect(self.tls), None
        is_report = isinstance(body, dict)
        headers = {"Authorization": f"Bearer {token or self.token}"}
        connection.request(
            "POST" if is_report else "PUT", path, json.dumps(body) if is_report else body, headers
        )
        response = connection.getresponse()
        self.connection = connection if response.status == 200 else None
        return response.status, response.read()

    def step(self):
        try:
            status, answer = self.send(self.report())
        except (ConnectionError, ssl.SSLError):
            return
        self.order = order = json.loads(answer)["order"] if status == 200 else self.order
        if order.get("kind") == "run" and order["attempt"] > self.attempt:
            self.attempt, self.rank = (
                order["attempt"],
                {"rank": order["slot"], "process": {"state": "running"}},
            )
        elif order.get("kind") == "test":
            is_bad = self.node in self.stage.bad_nodes
            result = {"gpu-failed": "GPU 0 computed 9 wrong values"} if is_bad else {"measured": {}}
            self.test = {"id": order["id"], "result": result}
        elif order.get("kind") == "stop" and order["attempt"] > self.attempt:
            self.attempt, self.rank = order["attempt"], None
        elif (
            order.get("kind") == "stop" and self.rank and self.rank["process"]["state"] == "running"
        ):
            self.end(exited(143))


class Attendant(Sidecar):
    """The agent of another owner's pod, whose one rank the test starts with `sit`."""

    def __init__(self, stage, pod):
        super().__init__(stage, pod)
        self.newcomer, self.world_size = None, 0

    def sit(self, rank, world_size):
        self.newcomer, self.world_size = rank, world_size

    def report(self):
        has_one = self.newcomer is not None
        newcomers = {"pending": self.world_size, "pending_run": True} if has_one else {}
        key = "seating" if self.version == 1 else "discovered"
        return super().report() | {key: {"world_size": self.world_size, **newcomers}}

    def step(self):
        super().step()
        if self.newcomer is not None and self.order.get("attempt", self.attempt) != self.attempt:
            self.rank = {"rank": self.newcomer, "process": {"state": "running"}}
            self.attempt, self.newcomer = self.order["attempt"], None


class Stage:
    def __init__(self, api, folder):
        self.api, self.folder, self.operator, self.sidecars = api, folder, None, {}
        self.addresses = (f"10.9.{n // 250}.{n % 250 + 1}" for n in itertools.count())
        # The status that a pod gets once it has a node, if it is not to run.
        self.instead = None
        # Those that fail a node check.
        self.bad_nodes = set()

    def start(self, nodes, env=(), racks="a", server=None, **settings):
        """Makes the nodes n0, n1 and so on, each with one GPU, and starts an operator."""
        for number in range(nodes):
            labels = {"rack": racks[number % len(racks)], "kubernetes.io/hostname": f"n{number}"}
            size = {GPU: "1", "pods": "9", "cpu": "8", "memory": "8Gi"}
            status = {"capacity": size, "conditions": [{"type": "Ready", "status": "True"}]}
            self.api.create(
                "nodes", {"metadata": {"name": f"n{number}", "labels": labels}, "status": status}
            )
            self.api.patch("nodes", f"n{number}", {"spec": {"taints": None}})
        self.operator = Operator(self.api, self.folder, settings, server, env).start()

    def job(self, name="job", labels=None, image="trainer:1", gpus="1", scheduler=None, **spec):
        resource = demo(name, **spec)
        resource["metadata"]["labels"] = labels
        pod_spec(resource)["schedulerName"] = scheduler
        trainer(resource).update(image=image, resources={"limits": {GPU: gpus}})
        return Job.of(resource, api=self.api, wait=self.until)

    def sidecar(self, job, slot):
        """That of the slot's pod, once its rank runs."""

        def running():
            sidecar = self.sidecars.get(job.uids().get(job.holder(slot)[0]))
            return (
                sidecar and sidecar.attempt == job.status()["attempt"] and sidecar.rank and sidecar
            )

        return self.until(running)

    def fail(self, job, slot, how):
        """Ends the slot's rank, and returns its node."""
        self.sidecar(job, slot).end(how)
        return job.holder(slot)[1]

    def end_pod(self, name, namespace, code, **exit):
        """Ends a pod's first container, and with it the pod."""
        container = self.api.get("pods", name, namespace)["spec"]["containers"][0]["name"]
        state = {"name": container, "state": {"terminated": {"exitCode": code, **exit}}}
        status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [state]}
        self.api.patch("pods", f"{name}/status", {"status": status}, namespace)

    def probe(self):
        """The name of the one probe that has a node."""
        pods = lambda: self.api.list("pods", NAMESPACE).values()
        (pod,) = self.until(lambda: [it for it in pods() if it["status"]["phase"] == "Running"])
        return pod["metadata"]["name"]

    def step(self):
        sidecars = []
        for pod in self.api.call("GET", "pods")["items"]:
            metadata, phase = pod["metadata"], pod["status"]["phase"]
            name, namespace, uid = metadata["name"], metadata["namespace"], metadata["uid"]
            if "deletionTimestamp" in metadata:
                self.api.delete("pods", name, namespace, "gracePeriodSeconds=0")
            elif phase == "Pending" and "nodeName" in pod["spec"]:
                status = self.instead or {"phase": "Running", "podIP": next(self.addresses)}
                self.api.patch("pods", f"{name}/status", {"status": status}, namespace)
            elif phase == "Running" and namespace != NAMESPACE:
                kind = Attendant if "rankwarden.dev/watch" in metadata["labels"] else Sidecar
                if kind is Attendant and pod["spec"].get("activeDeadlineSeconds") == 1:
                    self.end_pod(name, namespace, 143)
                elif "initContainers" in pod["spec"]:
                    self.sidecars[uid] = self.sidecars.get(uid) or kind(self, pod)
                    sidecars.append(self.sidecars[uid])
        # Together, as the operator holds back its answer to one that waits for an order.
        with ThreadPoolExecutor(len(sidecars) or 1) as pool:
            list(pool.map(lambda sidecar: sidecar.step(), sidecars))

    def until(self, condition, what="the condition"):
        assert self.operator.process.poll() is None, self.operator.log
        return wait_for(lambda: self.step() or condition(), what)

    def clear(self):
        self.operator.kill()
        print(self.operator.log)
        assert "forbidden: User" not in self.operator.log
        kinds = "nccljobs jobs statefulsets nodequarantines pods watchedjobs nodes incidents"
        for kind in kinds.split():
            for item in self.api.call("GET", kind)["items"]:
                metadata = item["metadata"]
                self.api.delete(
                    kind, metadata["name"], metadata.get("namespace"), "gracePeriodSeconds=0"
                )
        self.api.call("DELETE", "events", namespace="default")
