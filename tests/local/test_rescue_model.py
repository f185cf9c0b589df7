"""What a script does to its model and optimizer outside a step, and its copies of the model."""

import copy
import io
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from support import protected
from support.protected import outcome, train

# isort: split
import rankwarden
from _rankwarden.rescue import module_hooks, session

attempt = protected.attempt
STEPS, EPOCHS = 4, 3


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(2, 4), torch.nn.Linear(4, 1)
        self.temperature, self.mean = 1.0, 0.0

    def forward(self, batch):
        hidden = self.first(batch)
        self.mean = hidden.mean().item()
        return self.last((hidden / self.temperature).tanh())


def run_epochs(attempt, at_epoch=None, at_step=None, fails=None):
    """Returns the step at which it began, and its weights."""
    attempt()
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    done = rankwarden.protect(model, optimizer, extra={"scheduler": scheduler}, step=0).step
    for epoch in range(done // STEPS, EPOCHS):
        if at_epoch and epoch:
            at_epoch(model, scheduler)
        for step in range(max(done, STEPS * epoch), STEPS * (epoch + 1)):
            if at_step:
                at_step(model, step)
            optimizer.zero_grad()
            model(torch.rand(3, 2)).square().mean().backward()
            if step == fails:
                return done, None
            optimizer.step()
    session.close_current()
    return done, [it.tolist() for it in model.parameters()]


def lower_rate(_, scheduler):
    scheduler.optimizer.param_groups[0]["lr"] *= 0.1


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("fails", [4, 6])
@pytest.mark.parametrize(
    "changes",
    [
        {"at_epoch": lambda _, scheduler: scheduler.step()},
        {"at_epoch": lower_rate},
        {"at_epoch": lambda model, _: model.first.requires_grad_(False)},
        {"at_step": lambda model, step: setattr(model, "temperature", 0.9**step)},
        {"at_step": lambda model, _: model.last.weight.data.clamp_(-0.3, 0.3)},
    ],
    ids=["scheduler", "rate", "freeze", "temperature", "clamp"],
)
def test_code_that_runs_again_after_a_rescue_has_its_effect_once(attempt, changes, fails):
    _, expected = run_epochs(attempt, **changes)
    run_epochs(attempt, **changes, fails=fails)
    assert run_epochs(attempt, **changes) == (fails, expected)


def cool(model, _):
    model.temperature *= 0.9


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"at_step": cool}, "`temperature` was 0.478"),
        (
            {"at_step": lambda model, step: step == 5 and model.first.requires_grad_(False)},
            "`first.weight.requires_grad` was False, and is True",
        ),
        (
            {"at_step": lambda model, step: step == 5 and model.first.eval()},
            "`first.training` was False, and is True",
        ),
        ({"at_epoch": lambda model, _: model.last.bias.data.mul_(0.5)}, "changed the weights"),
        ({"at_epoch": lambda _, it: it.optimizer.state.clear()}, "the optimizer's state"),
    ],
    ids=["temperature", "freeze", "mode", "weights", "optimizer"],
)
def test_a_change_that_is_lost_or_made_twice_ends_the_attempt(attempt, tmp_path, changes, words):
    _, expected = run_epochs(attempt, **changes)
    run_epochs(attempt, **changes, fails=6)
    with pytest.raises(RuntimeError, match=words):
        run_epochs(attempt, **changes)
    assert run_epochs(attempt, **changes) == (0, expected)
    assert words in outcome(tmp_path, 4)["reason"]


def test_a_setting_in_extra_is_restored_also_if_the_step_runs_again(attempt):
    def run():
        attempt()
        model = Model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        kept = SimpleNamespace(
            state_dict=lambda: {"temperature": model.temperature},
            load_state_dict=vars(model).update,
            step=lambda _: setattr(model, "temperature", model.temperature / 2),
        )
        done = rankwarden.protect(model, optimizer, extra={"kept": kept}, step=0).step
        train(model, optimizer, range(done, 4), kept.step)
        return done, model.temperature

    assert (run(), run()) == ((0, 1 / 16), (3, 1 / 16))


@pytest.mark.parametrize(("made_at", "is_updated"), [(0, True), (3, True), (3, False)])
def test_an_average_that_is_made_later_is_noticed(
    attempt, tmp_path, monkeypatch, made_at, is_updated
):
    monkeypatch.setattr(session, "CHECK_SECONDS", -1)
    model, optimizer = attempt()
    rankwarden.protect(model, optimizer, step=0)
    for step in range(6):
        if step == made_at:
            average = torch.optim.swa_utils.AveragedModel(model)
        train(model, optimizer, [step])
        if step >= made_at and is_updated:
            average.update_parameters(model)
    assert rankwarden.protect(*attempt(), step=0).is_rescued != is_updated
    assert not is_updated or "`average` changes" in outcome(tmp_path, 2)["reason"]


def test_a_pickled_model_loads_without_rankwarden_and_keeps_the_scripts_hooks(attempt):
    model, optimizer = attempt()
    rankwarden.protect(model, optimizer, step=0)
    model.register_forward_pre_hook(print)
    saved = io.BytesIO()
    torch.save([model, copy.deepcopy(model)], saved)
    load = """if True:
        import io, sys, torch
        for model in torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False):
            assert list(model._forward_pre_hooks.values()) == [print]
            assert not model._forward_pre_hooks_with_kwargs and model.state_dict()
    """
    subprocess.run([sys.executable, "-I", "-c", load], input=saved.getvalue(), check=True)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_protected_model_can_be_scripted_and_stays_protected(attempt, monkeypatch):
    recursive = torch.jit._recursive
    monkeypatch.setattr(recursive, "create_script_module", recursive.create_script_module)
    module_hooks.intercept_scripting(lambda: session._current.hooks)
    model, optimizer = attempt()
    rankwarden.protect(model, optimizer, step=0)
    assert torch.equal(torch.jit.script(model)(torch.ones(2)), model(torch.ones(2)))
    with pytest.raises(KeyError):
        train(model, optimizer, range(4), fails=3)
    assert rankwarden.protect(*attempt(), step=0) == (3, True)
