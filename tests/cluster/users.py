"""Someone with a kubeconfig of their own and few rights, who has the plugin on their PATH."""

import json
import os
import subprocess

from support.waiting import PATIENCE, wait_for

JOBS = ["nccljobs", "watchedjobs"]
READ = ["get", "list", "watch"]


def rule(resources, *verbs, group="rankwarden.dev"):
    return {"apiGroups": [group], "resources": resources, "verbs": verbs}


class User:
    """A service account. Its rules hold in its context's `namespace`, or else `everywhere`."""

    def __init__(self, api, folder, name, namespace, *rules, everywhere=False):
        self.folder = folder / name
        (self.folder / "bin").mkdir(parents=True)
        for link in ["rankwarden", "kubectl-rankwarden", "kubectl_complete-rankwarden"]:
            (self.folder / "bin" / link).symlink_to(os.environ["RANKWARDEN_BINARY"])
        self.name = f"system:serviceaccount:{namespace}:{name}"
        api.create("serviceaccounts", {"metadata": {"name": name}}, namespace)
        self.token, self.kubeconfig = api.token_for(name, namespace), self.folder / "kubeconfig"
        contexts = {"own": namespace, "arn:other": "kube-system"}
        self.kubeconfig.write_text(api.kubeconfig_for(self.token, contexts))
        self.env = {
            "PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}",
            "HOME": str(self.folder),
            # kubectl passes over a file of the list that is not there.
            "KUBECONFIG": f"{self.folder / 'missing'}:{self.kubeconfig}",
        }

        kind, group = "ClusterRole" if everywhere else "Role", "rbac.authorization.k8s.io"
        metadata = {"name": f"{namespace}-{name}", "namespace": namespace}
        common = {"apiVersion": f"{group}/v1", "metadata": metadata}
        binding = {
            "kind": f"{kind}Binding",
            "roleRef": {"apiGroup": group, "kind": kind, "name": metadata["name"]},
            "subjects": [{"kind": "User", "name": self.name}],
        }
        objects = [common | {"kind": kind, "rules": rules}, common | binding]
        api.kubectl("create", "-f", "-", input="".join(map(json.dumps, objects)))
        (resource, *_), (verb, *_) = rules[0]["resources"], rules[0]["verbs"]
        wait_for(lambda: not self.run("kubectl", "auth", "can-i", verb, resource).returncode)

    def start(self, *command, **options):
        return subprocess.Popen(list(map(str, command)), env=self.env, cwd=self.folder, **options)

    def run(self, *command):
        return subprocess.run(
            list(map(str, command)),
            env=self.env,
            cwd=self.folder,
            text=True,
            capture_output=True,
            timeout=PATIENCE,
        )

    def __call__(self, *args, code=0):
        """Runs `kubectl rankwarden`."""
        done = self.run("kubectl", "rankwarden", *args)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def json(self, *args):
        return json.loads(self(*args).stdout)

    def table(self, *args):
        """The rows of `status`, as words."""
        return [line.split() for line in self("status", "--no-headers", *args).stdout.splitlines()]

    def refused(self, *args):
        return self(*args, code=1).stderr
