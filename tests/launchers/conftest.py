"""These tests run inside the sandbox, beside the Slurm that support/slurm.sh has started there."""

import contextlib
import os
import signal

import pytest

from support.run import Run
from support.slurm import scancel

assert "RANKWARDEN_TEST_SLURM" in os.environ, "run these tests with `tests/run launchers`"


@pytest.fixture
def start(tmp_path_factory):
    """Starts `rankwarden`, each time in a new folder, and ends what a failed test leaves."""
    runs = []

    def start(*args, **options):
        runs.append(Run(tmp_path_factory.mktemp("run"), *args, **options))
        return runs[-1]

    yield start
    for run in runs:
        scancel(run)
        run.close()
        for pid in run.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
