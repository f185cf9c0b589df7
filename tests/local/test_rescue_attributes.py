"""A model's plain attributes and hooks are right after a rescue, or the checkpoint is used."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from support import protected

# isort: split
import rankwarden
from _rankwarden.rescue import descriptions, session

attempt = protected.attempt
STEPS = 8


@dataclass
class Config:
    scale: float = 1.0
    saved_at: int = 0


class Model(torch.nn.Module):
    """`habit` is the middle of its forward pass."""

    def __init__(self, habit):
        super().__init__()
        self.first, self.last = torch.nn.Linear(2, 4), torch.nn.Linear(4, 1)
        self.activation = torch.nn.Tanh()
        self.register_buffer("center", torch.zeros(4))
        self.register_buffer("unsaved", torch.ones(4), persistent=False)
        self.habit, self.count, self.level, self.flag, self.kept = habit, 0, 1.0, False, None
        self.history, self.config, self.options = [], Config(), SimpleNamespace(shift=0.0)
        self.bank, self.shares = torch.zeros(1 << 22), [[[[0.0]]] for _ in range(100)]
        self.options.layers = [SimpleNamespace(shift=0.0, options=self.options)]

    def forward(self, batch):
        hidden = self.habit(self, self.first(batch) * self.config.scale - self.center)
        return self.last(self.activation(hidden * self.unsaved) / (1 + self.count))


def run(attempt, habit=None, at_step=None, fails=None, compiles=False):
    """Returns the step at which it began, and its weights."""
    attempt()
    torch.manual_seed(0)
    model = Model(habit or (lambda _, hidden: hidden))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    torch.compiler.reset()
    called = torch.compile(model, backend="eager") if compiles else model
    done = rankwarden.protect(called, optimizer, step=0).step
    for step in range(done, STEPS):
        if at_step:
            at_step(model, step, done)
        optimizer.zero_grad()
        called(torch.rand(3, 2)).square().mean().backward()
        if step == fails:
            return done, None
        optimizer.step()
    session.close_current()
    assert not [it for it in vars(Model).values() if isinstance(it, property)]
    assert (Config.scale, Config.saved_at) == (1.0, 0)
    return done, [it.tolist() for it in model.parameters()]


def statistic(model, hidden):
    model.level = hidden.mean().item()
    return hidden + model.level


def auxiliary_loss(model, hidden):
    model.auxiliary = hidden.square().mean()
    return hidden + model.auxiliary


def cache(model, hidden):
    if model.kept is None:
        model.kept, model.length = torch.arange(4.0), 4
    return hidden + model.kept[: model.length]


def warns_once(model, hidden):
    model.flag = model.flag or True
    return hidden


def installs_hook(model, hidden):
    if not model.flag:
        model.flag = bool(model.last.register_forward_hook(lambda _, __, output: output * 2))
    return hidden


def clip_from_step_3(model, step, done):
    if step == max(3, done):
        model.last.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


@pytest.mark.parametrize(
    "job",
    [
        *({"habit": it} for it in (statistic, auxiliary_loss, cache, warns_once, installs_hook)),
        {"habit": auxiliary_loss, "compiles": True},
        {"habit": cache, "compiles": True},
        {"at_step": lambda model, step, _: setattr(model, "count", step)},
        {"at_step": lambda model, step, _: setattr(model, "kept", torch.full((2,), step))},
        {"at_step": clip_from_step_3},
        {"at_step": lambda model, step, _: step == 3 and setattr(model.config, "saved_at", 3)},
    ],
    ids=lambda job: "-".join(getattr(it, "__name__", key) for key, it in job.items()),
)
def test_what_the_resumed_job_makes_again_is_no_reason_to_fall_back(attempt, job):
    _, expected = run(attempt, **job)
    run(attempt, **job, fails=5)
    assert run(attempt, **job) == (5, expected)


def counter(model, hidden):
    model.count += 1
    return hidden


def average(model, hidden):
    model.level = 0.9 * model.level + 0.1 * hidden.std().item()
    return hidden / model.level


def toggle(model, hidden):
    model.flag = not model.flag
    return -hidden if model.flag else hidden


def last_output(model, hidden):
    before, model.kept = model.kept, hidden.detach()[:, ::2]
    return hidden if before is None else hidden + before.sum()


def history(model, hidden):
    model.history.append(hidden.mean().item())
    return hidden + sum(model.history)


def in_helper(model, hidden):
    model.options.shift += 0.1
    return hidden + model.options.shift


def in_inner_helper(model, hidden):
    model.options.layers[0].shift += 0.1
    return hidden + model.options.layers[0].shift


def deep_in_list(model, hidden):
    model.shares[-1][0][0][0] += 0.1
    return hidden + model.shares[-1][0][0][0]


def memory_bank(model, hidden):
    model.bank.data[-1] += 1
    return hidden / model.bank[-1].item()


def unsaved_buffer(model, hidden):
    model.unsaved.data.mul_(0.9)
    return hidden


def buffer_from_data(model, hidden):
    if not model.flag:
        model.flag, model.center = True, hidden.detach().mean(0)
    return hidden


def weights_from_data(model, hidden):
    if not model.flag:
        model.flag = True
        model.last.weight.data.div_(hidden.std().item())
    return hidden


def random_projection(model, hidden):
    if not model.flag:
        model.flag, model.kept = True, torch.rand(4)
    return hidden * model.kept


def lazy_recurrence(model, hidden):
    if not model.flag:
        model.flag, model.kept = True, torch.zeros(4)
    model.kept = model.kept + hidden.detach().mean(0)
    return hidden + model.kept


def at_3(change):
    return lambda model, step, _: step == 3 and change(model)


def reset_at_start(model, step, done):
    """As at the top of an epoch, which a resumed script runs in the middle of one."""
    model.kept = torch.zeros(3, 2) if step == done else model.kept


@pytest.mark.parametrize("fails", [4, 5])
@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"habit": counter}, "`count` was"),
        ({"habit": counter, "compiles": True}, "`count` was"),
        ({"habit": average}, "`level` was"),
        ({"habit": toggle}, "`flag`"),
        ({"habit": last_output}, "`kept` was a tensor"),
        ({"habit": last_output, "compiles": True}, "`kept` was a tensor"),
        ({"habit": last_output, "at_step": reset_at_start}, "`kept` was a tensor"),
        ({"habit": history}, "`history` was a list of length"),
        ({"habit": in_helper}, "`options.shift` was"),
        ({"habit": in_inner_helper}, "`options.layers.0.shift` was"),
        ({"habit": deep_in_list}, "`shares` was a list of length 100"),
        ({"habit": memory_bank}, "`bank` was a tensor"),
        ({"at_step": at_3(lambda model: setattr(model.config, "scale", 2.0))}, "`config.scale`"),
        ({"habit": unsaved_buffer}, "`unsaved` was a tensor"),
        ({"habit": buffer_from_data}, "`flag` was True"),
        ({"habit": weights_from_data}, "`flag` was True"),
        ({"habit": random_projection}, "`kept` was a tensor"),
        ({"habit": lazy_recurrence}, "`kept` was a tensor"),
        ({"habit": statistic, "at_step": lambda model, *_: model.level}, "`level` was"),
        ({"at_step": lambda model, *_: setattr(model, "count", model.count + 1)}, "`count` was"),
        (
            {"at_step": at_3(lambda model: setattr(model, "activation", torch.nn.ReLU()))},
            "`activation.__class__` was a ReLU, and is a Tanh",
        ),
        (
            {"at_step": at_3(lambda model: model.last.weight.register_hook(torch.sign))},
            r"hooks of `last.weight` were \[sign\], and are \[\]",
        ),
        (
            {"at_step": at_3(lambda model: model.register_forward_hook(lambda *it: it[2] * 2))},
            "hooks of the model were",
        ),
    ],
)
def test_state_that_is_lost_ends_the_attempt(attempt, job, words, fails):
    _, expected = run(attempt, **job)
    run(attempt, **job, fails=fails)
    with pytest.raises(RuntimeError, match=words):
        run(attempt, **job)
    assert run(attempt, **job) == (0, expected)


@pytest.mark.parametrize("limit", ["MAX_VALUES", "MAX_BYTES"])
def test_attributes_that_are_too_large_to_check_are_refused(attempt, monkeypatch, capfd, limit):
    monkeypatch.setattr(descriptions, limit, 200)
    run(attempt, fails=5)
    assert "too much to check" in capfd.readouterr().err
    assert run(attempt)[0] == 0


class Loss(torch.nn.Module):
    def forward(self, output, is_running):
        self.calls = getattr(self, "calls", 0) + 1 if is_running else 1
        return output.sum() / self.calls


@pytest.mark.parametrize("is_running", [False, True])
def test_a_loss_module_that_keeps_changing_prevents_a_rescue(attempt, tmp_path, is_running):
    (model, optimizer), loss = attempt(), Loss()
    rankwarden.protect(model, optimizer, step=0)
    for _ in range(4):
        loss(model(torch.ones(2)), is_running).backward()
        optimizer.step()
    assert rankwarden.protect(*attempt(), step=0).is_rescued != is_running
    assert not is_running or "`loss.calls` changes" in protected.outcome(tmp_path, 2)["reason"]
