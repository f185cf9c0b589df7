"""The chart, and an operator outside any pod, which a test can kill and start again at once."""

import http.client
import json
import os
import socket
import ssl
import subprocess

from api import TAINT, node_quarantine
from support.paths import ROOT
from support.system import free_port
from support.waiting import wait_for

NAMESPACE = "rankwarden"
HOST = f"rankwarden.{NAMESPACE}.svc"
CHART = ROOT / "charts/rankwarden"
# The chart as it was released, in commit a820da4.
RELEASED = ROOT / "tests/cluster/released-chart.tgz"


def install(api, values, *flags, chart=CHART):
    """Installs or upgrades the chart, in a namespace that enforces Pod Security `restricted`."""
    if not api.get("namespaces", NAMESPACE):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        api.create("namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})
    release = ["rankwarden", chart, "--namespace", NAMESPACE]
    # The stage has no replicas because it has no kubelet, which a hook would wait for too.
    release += ["--no-hooks"] if values.get("replicas") == 0 else []
    api.run(
        "helm", "upgrade", "--install", *release, "--values=-", *flags, input=json.dumps(values)
    )


class Operator:
    """It has the chart's service account, and so no more rights than in a pod."""

    def __init__(self, api, folder, settings, server=None, env=()):
        self.folder, self.process = folder, None
        self.volume = folder / "evidence"
        self.volume.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        token = api.token_for("rankwarden", NAMESPACE)
        (folder / "kubeconfig").write_text(api.kubeconfig_for(token, {"it": "default"}, server))
        self.env = {
            "KUBECONFIG": str(folder / "kubeconfig"),
            "RANKWARDEN_POD": "outside",
            "RANKWARDEN_SETTINGS": json.dumps(settings),
            **dict(env),
        }

    def start(self):
        flags = {
            "namespace": NAMESPACE,
            "name": "rankwarden",
            "port": self.port,
            "image": "rankwarden:0.1.0",
            "image-pull-policy": "IfNotPresent",
            "volume": self.volume,
        }
        command = [os.environ["RANKWARDEN_BINARY"], "operator"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        with (self.folder / "operator.log").open("ab") as log:
            self.process = subprocess.Popen(command, env=self.env, stderr=log)
        return self

    def connect(self, tls):
        """A connection as an agent's, which trusts `tls`."""
        plain = socket.create_connection(("127.0.0.1", self.port))
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = http.client.HTTPConnection(HOST)
        connection.auto_open, connection.sock = 0, tls.wrap_socket(plain, server_hostname=HOST)
        return connection

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return (self.folder / "operator.log").read_text()


def authority(pod):
    """The certificate that the pod's agent is told to trust."""
    return pod["spec"]["initContainers"][-1]["env"][0]["value"]


def trust(pod):
    return ssl.create_default_context(cadata=authority(pod))


def quarantine(api, node, release="manual"):
    api.create("nodequarantines", node_quarantine(node, release=release))
    wait_for(lambda: TAINT in api.taints(node), "the taint")


def marked(api):
    """The nodes that bear anything of ours."""
    bears = lambda it: [it["spec"], it["metadata"]["labels"], it["metadata"].get("annotations")]
    return [name for name, it in api.list("nodes").items() if "rankwarden" in str(bears(it))]


def analyze(bundle):
    command = [os.environ["RANKWARDEN_BINARY"], "analyze", "--json", bundle]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)
