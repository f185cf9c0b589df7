"""The chart, and an operator outside any pod, which a test can kill and start again at once."""

import json
import os
import subprocess

from harness import ROOT, free_port

NAMESPACE = "rankwarden"


def install(api, values, *flags):
    """Installs or upgrades the chart, in a namespace that enforces Pod Security `restricted`."""
    if not api.get("namespaces", NAMESPACE):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        api.create("namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})
    release = ["rankwarden", ROOT / "charts/rankwarden", "--namespace", NAMESPACE]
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
        token = api.call("POST", "serviceaccounts", "rankwarden/token", NAMESPACE, {"spec": {}})
        cluster = {
            "server": f"https://127.0.0.1:{server or api.port}",
            "certificate-authority": str(api.folder / "ca.crt"),
        }
        kubeconfig = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": token["status"]["token"]}}],
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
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

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return (self.folder / "operator.log").read_text()


def analyze(bundle):
    command = [os.environ["RANKWARDEN_BINARY"], "analyze", "--json", bundle]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)
