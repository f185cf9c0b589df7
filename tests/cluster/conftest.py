"""These tests run inside the sandbox, on the cluster that cluster.sh has started there."""

import os
import subprocess

import pytest

from harness import ROOT


@pytest.fixture(scope="session", autouse=True)
def operator():
    assert "IMAGES" in os.environ, "run these tests with `tests/run cluster`"
    subprocess.run(["kubectl", "create", "namespace", "rankwarden"], check=True)
    restricted = "pod-security.kubernetes.io/enforce=restricted"
    subprocess.run(["kubectl", "label", "namespace", "rankwarden", restricted], check=True)
    chart = ROOT / "charts/rankwarden"
    install = ["helm", "install", "rankwarden", chart, "--namespace", "rankwarden", "--wait"]
    subprocess.run(install, check=True)
