"""Which attributes of a Trainer subclass or a callback prevent a rescue."""

import time
from types import SimpleNamespace

import pytest
import torch

from support import protected  # noqa: F401

# isort: split
from _rankwarden.rescue import NoRescue
from _rankwarden.rescue.layout import bytes_of
from _rankwarden.rescue.trainer_state import TrainerState

CPU = torch.device("cpu"), bytes_of


class Controller:
    weight = 1.0


class Owner:
    def __init__(self):
        self.count, self.average, self.began, self.flag = 0, None, time.time() - 99, False
        self.losses, self.shadow, self.controller = [], {"a": torch.zeros(2)}, Controller()


class Trainer(Owner):
    callback_handler = None


class Logger(Owner):
    def on_log(self, args, state, control, logs=None, **kwargs):
        self.losses.append(logs["loss"])


class Steering(Owner):
    def on_step_end(self, args, state, control, **kwargs):
        kwargs["optimizer"].param_groups[0]["lr"] /= self.count


def train(owner, change):
    state = TrainerState([owner])
    try:
        for step in range(6):
            state.at_step(*CPU)
            change(owner, step)
        state.check(*CPU)
    finally:
        state.close()
    assert not [it for it in vars(type(owner)).values() if isinstance(it, property)]


@pytest.mark.parametrize("kind", [Trainer, Steering])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("count", lambda it, _: setattr(it, "count", it.count + 1)),
        ("average", lambda it, _: setattr(it, "average", it.average or 0.25)),
        ("flag", lambda it, step: step == 4 and setattr(it, "flag", True)),
        ("losses", lambda it, step: it.losses.append(step)),
        ("shadow", lambda it, _: it.shadow["a"].add_(1)),
        ("controller.weight", lambda it, step: setattr(it.controller, "weight", step)),
    ],
)
def test_state_that_goes_from_step_to_step_prevents_a_rescue(kind, name, change):
    with pytest.raises(NoRescue, match=f"`{kind.__name__}.{name}` changes .* `{kind.__name__}` "):
        train(kind(), change)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (Trainer, lambda it, step: setattr(it, "last_loss", 1 / (1 + step))),
        (Trainer, lambda it, _: setattr(it, "flag", it.flag or True)),
        (Steering, lambda it, _: setattr(it, "began", max(it.began, time.time()))),
        (Steering, lambda it, step: step == 4 and setattr(it, "writer", SimpleNamespace(n=step))),
        (Logger, lambda it, step: it.on_log(None, None, None, {"loss": step})),
    ],
    ids=["last value", "flag", "time", "writer", "logger"],
)
def test_what_only_serves_the_logs_does_not(kind, change):
    train(kind(), change)
