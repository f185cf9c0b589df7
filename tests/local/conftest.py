"""Tests run three at a time. Those in the group `heavy` need most of two cores, and run in turn."""

import pytest

from support.run import Run


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """Starts `rankwarden`, each time in a new folder."""
    runs = []

    def start(*args, **options):
        runs.append(Run(tmp_path_factory.mktemp("run"), *args, **options))
        return runs[-1]

    yield start
    for run in runs:
        run.close()
