"""The manual's commands and objects that need a cluster, each in a namespace of its own."""

import json
import re
import runpy
import time

import pytest

from jobs import FOREVER, REAL, Job, demo, example, kubectl, with_python
from operators import CHART
from support.manual import DOCS, PIECES, Parsed, Reader, pieces, shows
from support.paths import ROOT
from support.waiting import wait_for


def reader_of(job, folder):
    """Their context has the job's namespace."""
    reader = Reader(folder, KUBECONFIG=str(folder / "kubeconfig"))
    reader.write("kubeconfig", kubectl("config", "view", "--flatten"))
    reader.type(f"kubectl config set-context --current --namespace={job.namespace}")
    (reader.bin / "kubectl-rankwarden").symlink_to("rankwarden")
    return reader


def test_the_quick_start_names_the_rank_that_hangs(tmp_path):
    reader = reader_of(Job("hang", "privileged"), tmp_path)
    resource, script = example("hang.yaml")
    reader.write("examples/hang.yaml", json.dumps(with_python(resource)) + json.dumps(script))
    said = {}
    for piece in pieces("quick start"):
        if " why " in piece.text:
            # On a busy machine the stack can come a report after the name.
            wait_for(lambda it=piece: shows(it.shown, reader.type(it.text)), piece.shown)
        said[piece.text] = reader.type(piece.text, piece.shown)
    for text in [said["rankwarden analyze hang.tar.gz"], (tmp_path / "hang.html").read_text()]:
        assert "Rank 1 never joined" in text


def test_the_other_pages_commands_work_on_a_running_job(tmp_path):
    resource = demo("pretrain", *FOREVER, "--fault=none")
    resource["spec"]["template"]["metadata"] = {"labels": {"job-name": "pretrain"}}
    job = Job.of(resource)
    reader = reader_of(job, tmp_path)
    job.until("Running", 1)
    job.trains_on(1)
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    spec = {"job": {"kind": "NcclJob", "name": "earlier", "uid": "earlier"}, "node": "gpu-07"}
    spec |= {"number": 1, "attempt": 1, "cause": "absent", "action": "restart"}
    spec |= {"summary": "", "decision": "", "detectedAt": now, "actedAt": now}
    kind = {"apiVersion": "rankwarden.dev/v1alpha1", "kind": "Incident"}
    incident = kind | {"metadata": {"name": "earlier"}, "spec": spec}
    job.kubectl("create", "-f", "-", input=json.dumps(incident))
    for piece in pieces("cluster"):
        # Rows tell of other jobs than this one.
        reader.type(piece.text, piece.shown.partition("\n")[0])
    job.delete()


def test_the_api_server_takes_every_object(tmp_path):
    job = Job("unused", "privileged")
    reader = reader_of(job, tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for piece in pieces("dry run"):
        said = reader.type(piece.text.replace("kubectl apply", "kubectl apply --dry-run=server"))
        assert "(server dry run)" in said

    def admit(text):
        flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "-o=json"]
        return json.loads(job.kubectl("create", *flags, "-f", "-", input=text))

    def read(text):
        return json.loads(kubectl("label", "--local", "-o=json", "-f", "-", "a=b", input=text))

    def fragment(piece):
        return read(f"apiVersion: v1\nkind: Fragment\nfragment: {{}}\n{piece.text}")

    def is_watched(template):
        metadata = template["metadata"] | {"name": "it"}
        pod = admit(
            json.dumps(template | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
        )
        return pod["spec"]["initContainers"][-1]["name"] == "rankwarden-agent"

    for piece in pieces("object"):
        admit(piece.text)
    for piece in pieces("job spec"):
        field = piece.text.split(":")[0]
        admit(json.dumps(demo("it", **{field: fragment(piece)[field]})))
    for piece in pieces("pod"):
        spec = {"containers": [{"name": "it", "image": "trainer:1"}]}
        assert is_watched({"metadata": fragment(piece)["metadata"], "spec": spec})
    # JobSet is not installed, so this takes the Jobs and pods that it would make.
    for piece in pieces("job set"):
        for part in read(piece.text)["spec"]["replicatedJobs"]:
            head = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": part["name"]}}
            assert is_watched(admit(json.dumps(part["template"] | head))["spec"]["template"])


def test_the_chart_takes_every_value(tmp_path):
    reader = Reader(tmp_path)
    (tmp_path / "charts").symlink_to(CHART.parent)
    render = lambda flags: reader.type(f"helm template rankwarden charts/rankwarden {flags}")
    plain = render("--namespace rankwarden")
    for piece in pieces("helm template"):
        reader.type(f"{piece.text} --help")
        command = re.sub(r"install|upgrade", "template", piece.text, count=1)
        rendered = reader.type(command.replace("--reuse-values", ""))
        assert (rendered != plain) == ("--set" in command), piece
    for piece in pieces("values"):
        reader.write("values.yaml", piece.text)
        assert render("--namespace rankwarden --values values.yaml") != plain


def test_kubectl_and_helm_know_the_flags_of_what_is_not_run(tmp_path):
    reader = Reader(tmp_path)
    for piece in PIECES:
        if isinstance(piece.way, Parsed) and piece.text.startswith(("kubectl ", "helm ")):
            reader.type(re.split(" -- |\n| #", piece.text)[0] + " --help")


def test_the_queries_are_valid_and_ask_for_metrics_that_exist(tmp_path):
    listed = (DOCS / "reference/metrics.md").read_text()
    queries = [query for piece in pieces("promql") for query in piece.text.split("\n\n")]
    for name in re.findall(r"rankwarden_\w+", "".join(queries)):
        assert f"| `{name}` |" in listed
    rules = [{"record": f"query_{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "it", "rules": rules}]}))
    REAL.run("promtool", "check", "rules", tmp_path / "rules.yaml")


@pytest.mark.parametrize("path", sorted(ROOT.glob("crds/*.yaml")), ids=lambda path: path.stem)
def test_the_reference_reads_a_crd_as_kubectl_does(path):
    ours = runpy.run_path(ROOT / "hack/reference.py")["read_yaml"](path.read_text())
    theirs = json.loads(kubectl("label", "--local", "-o=json", "-f", path, "a=b"))
    assert ours["spec"] == theirs["spec"]
