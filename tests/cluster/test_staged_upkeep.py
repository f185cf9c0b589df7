"""The uninstall's hook against an operator that is still at work."""

import json
import os
import subprocess

import pytest

from api import TAINT
from operators import NAMESPACE, install, marked, quarantine
from support.waiting import PATIENCE, wait_for

pytestmark = pytest.mark.xdist_group("stage")


def test_nodes_are_released_only_once_no_operator_can_taint_them_again(stage, tmp_path):
    api, log = stage.api, tmp_path / "upkeep.log"

    def release_nodes():
        command = [os.environ["RANKWARDEN_BINARY"], "upkeep", "release-nodes"]
        with log.open("w") as errors:
            return subprocess.Popen(command, env={"KUBECONFIG": api.kubeconfig}, stderr=errors)

    stage.start(4)
    for node in ["n0", "n1"]:
        quarantine(api, node)
    # That leaves only the annotation.
    api.delete("nodequarantines", "n1")
    wait_for(lambda: not api.taints("n1"))

    # As when the hook is applied together with the rest of the chart.
    assert release_nodes().wait(PATIENCE) == 0
    assert "rankwarden/rankwarden is still installed" in log.read_text()
    assert api.taints("n0") == [TAINT] and marked(api) == ["n0", "n1"]

    # This pod stands for the operator, which has outlived its Deployment.
    pod = json.loads(api.kubectl("get", "deployment/rankwarden", "-n", NAMESPACE, "-o=json"))
    pod = pod["spec"]["template"]
    api.kubectl("delete", "deployment/rankwarden", "--namespace", NAMESPACE)
    try:
        api.create("pods", pod | {"metadata": pod["metadata"] | {"name": "last"}}, NAMESPACE)
        upkeep = release_nodes()
        wait_for(lambda: "waiting for the operator's pods" in log.read_text(), "it to wait")
        quarantine(api, "n2")
        stage.operator.kill()
        api.delete("pods", "last", NAMESPACE, "gracePeriodSeconds=0")
        assert upkeep.wait(PATIENCE) == 0, log.read_text()
    finally:
        install(api, {"replicas": 0})
    assert (marked(api), api.list("nodequarantines")) == ([], {})
    assert "A loud fan." in log.read_text() and "n3" not in log.read_text()
