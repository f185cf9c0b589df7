"""Which attributes of a Trainer subclass or a callback prevent a rescue."""

import io
import time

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


class Plain:
    def __init__(self):
        self.args, self.state, self.compute_loss_func = Controller(), Controller(), None


class Trainer(Owner, Plain):
    def __init__(self):
        Owner.__init__(self)
        Plain.__init__(self)


class Logger(Owner):
    def on_log(self, args, state, control, logs=None, **kwargs):
        self.losses.append(logs["loss"])


class Steering(Owner):
    def on_step_end(self, args, state, control, **kwargs):
        kwargs["optimizer"].param_groups[0]["lr"] /= self.count


def train(owner, change, callbacks=()):
    is_trainer = isinstance(owner, Plain)
    state = TrainerState(owner, callbacks) if is_trainer else TrainerState(Plain(), [owner])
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
    with pytest.raises(
        NoRescue, match=f"`{kind.__name__}.{name}` changes .* `{kind.__name__}.state_dict"
    ):
        train(kind(), change)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (Trainer, lambda it, step: setattr(it, "last_loss", 1 / (1 + step))),
        (Trainer, lambda it, _: setattr(it, "flag", it.flag or True)),
        (Steering, lambda it, _: setattr(it, "began", max(it.began, time.time()))),
        (Steering, lambda it, step: step == 4 and setattr(it, "writer", io.StringIO())),
        (Logger, lambda it, step: it.on_log(None, None, None, {"loss": step})),
    ],
    ids=["last value", "flag", "time", "writer", "logger"],
)
def test_what_only_serves_the_logs_does_not(kind, change):
    train(kind(), change)


WEIGHTS = {"first": 1.0}


class ReadsGlobal(Plain):
    def compute_loss(self, losses):
        return sum(WEIGHTS[name] * it for name, it in losses)


class SavesItself(Trainer):
    def state_dict(self):
        return {"count": self.count}


@pytest.mark.parametrize("place", ["args", "state"])
def test_what_is_kept_in_the_trainers_settings_counts(place):
    with pytest.raises(NoRescue, match=f"`Plain.{place}.alpha` changes"):
        train(Plain(), lambda it, step: setattr(getattr(it, place), "alpha", step))


def test_a_variable_that_the_loss_names_counts():
    with pytest.raises(NoRescue, match="`WEIGHTS` changes .* `ReadsGlobal.state_dict"):
        train(ReadsGlobal(), lambda _, step: WEIGHTS.update(first=step))


@pytest.mark.parametrize("holder", ["attribute", "function", "saved trainer"])
def test_a_callback_that_the_trainer_can_read_counts(holder):
    trainer, callback = (SavesItself if holder == "saved trainer" else Plain)(), Logger()
    if holder == "function":
        trainer.compute_loss_func = lambda loss: loss * callback.count
    else:
        trainer.schedules = [callback]
    with pytest.raises(NoRescue, match="`Logger.count` changes"):
        train(trainer, lambda _, step: setattr(callback, "count", step), [callback])


def test_a_trainer_that_saves_itself_may_change():
    train(SavesItself(), lambda it, _: setattr(it, "count", it.count + 1))


def test_a_loss_that_depends_on_logged_losses_is_refused():
    class ReadsLogs(Plain):
        def compute_loss(self, loss):
            return loss / self.state.log_history[-1]["loss"]

    with pytest.raises(NoRescue, match="log_history"):
        TrainerState(ReadsLogs(), [])
