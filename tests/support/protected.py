"""A protected job whose attempts all run in the test's own process."""

import json
import sys
from itertools import count

import pytest
import torch

from support.paths import ROOT

sys.path.append(str(ROOT / "sidecar/shim"))
from _rankwarden.rescue import session


def small_model():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Call it to begin the next attempt of a job that runs in this process."""
    monkeypatch.setenv("RANKWARDEN_RESCUE_DIR", str(tmp_path))
    monkeypatch.setattr(session, "_install_once", lambda: None)
    numbers = count(1)

    def begin():
        number = next(numbers)
        if number > 1:
            request = '{"is_planned": false, "distrusted_ranks": [], "refusal": null}'
            (tmp_path / f"attempt-{number - 1}/request.json").write_text(request)
        if session._current:
            session._current.end(has_failed=True)
        monkeypatch.setenv("RANKWARDEN_ATTEMPT", str(number))
        return small_model()

    yield begin
    session.close_current()


def train(model, optimizer, steps, between=lambda _: None, fails=None):
    for step in steps:
        first = model(torch.ones(2))
        (first + model(-torch.ones(2))).sum().backward()
        if step == fails:
            raise KeyError
        optimizer.step()
        between(step)


def outcome(folder, number):
    return json.loads((folder / f"attempt-{number}/outcome.json").read_text())
