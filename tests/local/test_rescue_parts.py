"""The decisions of a rescue, and what `protect` refuses."""

import contextlib
import random
import sys
from pathlib import Path

import numpy
import pytest
import torch

from support import protected
from support.paths import ROOT
from support.protected import outcome, train
from support.waiting import wait_for

sys.path.append(str(ROOT / "sidecar/shim"))
import rankwarden
from _rankwarden import training_thread
from _rankwarden.rescue import (
    NoRescue,
    memory,
    planning,
    start,
    timeline,
    transfer,
)
from _rankwarden.rescue.backup import Backup
from _rankwarden.rescue.layout import Layout, as_bytes
from _rankwarden.rescue.planning import Copy, Offer, Reason
from _rankwarden.rescue.small_state import SmallState
from _rankwarden.rescue.timeline import BATCH, FORWARD, NEXT, PAUSED, STEPPED

attempt = protected.attempt
RNG, LOADER, SCHEDULER = "random/torch", "extra/loader", "extra/scheduler"


def values(rng, loader, scheduler):
    return 2, {RNG: rng, LOADER: loader, SCHEDULER: scheduler}


SOURCE = {FORWARD: values("a", 5, 4), STEPPED: values("a", 5, 4), NEXT: values("a", 6, 5)}


def test_an_input_is_restored_from_the_top_of_the_loop_and_again_at_the_forward_pass():
    resumption = timeline.resume(SOURCE, {}, {LOADER}, is_resized=False)
    assert resumption[:2] == (values("a", 5, 5)[1], values("a", 6, 5)[1])


def test_a_dead_rank_keeps_its_own_state_and_gets_the_updates_that_it_missed():
    source = {FORWARD: values("a", 5, 4), STEPPED: values("a", 5, 5)}
    stepped = timeline.after_optimizer({FORWARD: values("b", 105, 4)}, source, is_resized=False)
    assert stepped == values("b", 105, 5)[1]


@pytest.mark.parametrize(
    ("own", "words"), [((1, values("b", 104, 4)[1]), "random state"), (values("b", 105, 4), LOADER)]
)
def test_a_state_that_would_be_a_guess_is_refused(own, words):
    source = {FORWARD: values("a", 5, 4), STEPPED: values("a", 6, 4)}
    with pytest.raises(NoRescue, match=words):
        timeline.after_optimizer({FORWARD: own}, source, is_resized=False)


@pytest.mark.parametrize(
    "restored",
    [
        lambda own: timeline.resume(own, SOURCE, {LOADER}, is_resized=True).at_protect,
        lambda own: timeline.after_optimizer(own, SOURCE, is_resized=True),
    ],
)
def test_at_another_size_only_state_that_all_ranks_share_is_restored(restored):
    record = lambda loader: {STEPPED: values("b", loader, 4), NEXT: values("b", loader + 1, 5)}
    assert restored({}).keys() == {LOADER, SCHEDULER}
    assert restored(record(5)) == restored(SOURCE) | {RNG: "b"}
    with pytest.raises(NoRescue, match="differs between ranks"):
        restored(record(105))


def offer(*copies, shard=0, known=(0, 1), step=0, signature=""):
    records = {(1, at, rank): {STEPPED, NEXT} for at in (8, 9) for rank in known}
    return Offer("a", step, shard, signature, [Copy(1, *it) for it in copies], records, 9, [])


def test_the_newest_step_with_all_its_shards_is_chosen_and_sent_to_who_lacks_it():
    plan = planning.choose([offer((8, 2, 0), (9, 2, 0)), offer((8, 2, 1), shard=1)])
    assert (plan.step, plan.broadcast) == (8, set())
    plan = planning.choose([offer(known=[]), offer((9, 2, 0))])
    assert (plan.step, plan.sources, plan.broadcast, plan.holders) == (9, {0: 1}, {0}, {0: 1, 1: 1})


@pytest.mark.parametrize(
    ("offers", "words"),
    [
        ([offer((9, 2, 1)), offer((9, 2, 2))], "two replicas differ"),
        ([offer((9, 2, 1), known=[0]), offer(known=[])], "random state of rank 1"),
        ([offer((9, 2, 1)), offer(signature="other")], "another model"),
        ([offer((9, 2, 1), step=9), offer(step=9)], "as new as the copy"),
        ([offer((2, 2, 1), step=4)._replace(reasons=[Reason("too slow")])], "too slow"),
        ([offer((9, 2, 1), step=4), offer(step=2)], "different steps"),
        ([offer((9, 2, 1)), offer()._replace(discarded="another batch")], "another batch"),
    ],
)
def test_a_plan_in_doubt_is_refused(offers, words):
    with pytest.raises(NoRescue, match=words):
        planning.choose(offers)


def test_records_are_backed_up_on_another_node():
    nodes = list("aabbcc")
    receivers = planning.backups(nodes)
    assert sorted(receivers) == list(range(6))
    assert all(nodes[rank] != nodes[it] for rank, it in enumerate(receivers))
    assert planning.backups(list("aaa")) == [1, 2, 0]


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/pod/trainer", ["pod/memory.max", "pod/memory.current", "pod/memory.stat"]),
        (
            "4:memory:/docker/not-mounted",
            ["memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"],
        ),
    ],
)
def test_a_copy_leaves_a_tenth_of_the_containers_limit_free(cgroup, files, tmp_path):
    texts = [10_000, 7000, "inactive_file 500\ntotal_inactive_file 500"]
    tree = {f"sys/fs/cgroup/{name}": text for name, text in zip(files, texts, strict=True)}
    tree["sys/fs/cgroup/pod/trainer/memory.max"] = "max"
    tree |= {"proc/self/cgroup": cgroup, "proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 90 kB"}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.room(Path("/dev/shm"), tmp_path) == 2500


def test_tensors_of_any_type_and_order_come_back_from_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "BATCH_BYTES", 256)
    torch.manual_seed(0)
    image = torch.randn(2, 3, 5, 7).to(memory_format=torch.channels_last)
    tensors = [
        torch.ones(3).bool(),
        image,
        torch.empty(0),
        torch.randn(301).bfloat16(),
        image[0, 0, 0, 0],
    ]
    mover, copies = transfer.Transfer(image.device, 1 << 20), list(map(torch.zeros_like, tensors))

    def fill(_, batch, data):
        for index, begin, length, at in batch:
            as_bytes(copies[index])[begin : begin + length] = data[at : at + length]

    sources = list(map(as_bytes, tensors))
    assert len(mover.write(sources, tmp_path, lambda: None)) > 4
    mover.scan(tmp_path, list(map(len, sources)), mover.threads, fill)
    mover.close()
    assert all(map(torch.equal, tensors, copies))


def test_set_ups_that_would_be_restored_in_part_are_refused():
    def refusal(parameters=None, kind=torch.optim.SGD, scheduler=False, **extra):
        model = torch.nn.Linear(2, 2)
        optimizer = kind(list(model.parameters())[:parameters], lr=1)
        if scheduler:
            torch.optim.lr_scheduler.StepLR(optimizer, 1)
        with pytest.raises(NoRescue) as error:
            SmallState(Layout(model, optimizer), extra).capture()
        return str(error.value)

    assert "that the optimizer does not have" in refusal(parameters=1)
    assert "LBFGS is not supported" in refusal(kind=torch.optim.LBFGS)
    assert "scheduler that is not in `extra`" in refusal(scheduler=True)
    assert "lacks state_dict" in refusal(epoch=3)
    assert "extra/ema, the buffers" in refusal(ema=torch.nn.Linear(600, 600))


def test_without_the_launcher_nothing_changes(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "_rankwarden")
    assert rankwarden.protect(None, None, step=7) == (7, False)
    assert capsys.readouterr() == ("", "")


def test_phases_nest_and_end_with_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKWARDEN_RANK_DIR", str(tmp_path))
    told = []
    with pytest.raises(KeyError), rankwarden.phase("evaluation", "20m"):
        with rankwarden.phase("upload", 1.5):
            told.append((tmp_path / "phase").read_text())
        told.append((tmp_path / "phase").read_text())
        raise KeyError
    rankwarden.step(7)
    assert told == ["upload 1500ms", "evaluation 20m"]
    assert [(tmp_path / name).read_text() for name in ("phase", "step")] == ["", "7"]


def test_each_draw_from_a_global_generator_is_recorded():
    model = torch.nn.Linear(2, 2)
    state = SmallState(Layout(model, torch.optim.SGD(model.parameters(), lr=1)), {})
    # NumPy makes normal variates in pairs, and the second moves no generator.
    draws = [random.random, lambda: torch.rand(1).item(), *[numpy.random.randn] * 3]
    for draw in draws:
        before, drawn = state.capture().wait(), draw()
        assert state.capture().wait() != before
        state.load(before)
        assert (state.capture().wait(), draw()) == (before, drawn)


def test_weights_that_changed_after_their_last_sample_are_not_saved():
    timeline.check_weights(b"now", {STEPPED: b"raw", NEXT: b"now"})
    with pytest.raises(NoRescue, match="changed outside"):
        timeline.check_weights(b"now", {STEPPED: b"now", NEXT: b"other"})


@pytest.mark.parametrize(
    ("points", "has_next", "is_repeated"),
    [
        ([{NEXT}, {NEXT}], True, False),
        ([{PAUSED, NEXT}, {NEXT}], True, False),
        ([{NEXT}, {NEXT}], False, True),
        ([{NEXT}, {STEPPED}], True, True),
        ([{PAUSED}, {NEXT}], True, True),
    ],
)
def test_a_step_is_repeated_if_what_follows_it_may_be_unfinished(points, has_next, is_repeated):
    records = {(1, 9, rank): it for rank, it in enumerate(points)}
    offers = [offer((9, 2, 0, has_next))._replace(records=records)] * 2
    assert planning.choose(offers).is_repeated == is_repeated


def test_the_sample_of_a_batch_is_backed_up_with_its_step(attempt):
    model, optimizer = attempt()
    tracker = start.protect(model, optimizer, {}, 0, "").session.tracker
    with contextlib.closing(Backup(is_one_node=True)) as other:
        (sender := Backup(is_one_node=True)).connect(other.address)
        tracker.backup = sender
        train(model, optimizer, range(2))
        wait_for(lambda: other.poll() or NEXT in other.records.get(0, {}).get(1, {}))
        assert other.records[0][1][BATCH] == tracker.steps[1].record()[BATCH]


def test_a_reason_that_many_ranks_give_is_quoted_once():
    offers = [offer()._replace(reasons=[Reason("it had not finished a step", n)]) for n in (0, 1)]
    with pytest.raises(NoRescue, match="^rank 0: it had not finished a step$"):
        planning.choose(offers)


@pytest.mark.parametrize("pause", ["autograd", "eval", "inner", "checkpoint", "rollout"])
def test_each_kind_of_pause_is_told_from_the_next_step(attempt, pause):
    def between(step):
        if pause == "rollout":
            with torch.no_grad():
                model(torch.ones(2))
        elif step == 3 and pause == "checkpoint":
            model[0].state_dict()
        elif step == 3:
            model[0].train(pause == "autograd")
            (model[0] if pause == "inner" else model)(torch.ones(2))

    model, optimizer = attempt()
    tracker = rankwarden._start(model, optimizer, {}, 0, "").session.tracker
    between(-1)
    train(model, optimizer, range(4), between)
    tracker.poll()
    found = [set(tracker.steps[n].record()) - {FORWARD, STEPPED, BATCH} for n in (3, 4)]
    assert found == [{NEXT}, set() if pause == "rollout" else {PAUSED}]


def test_an_evaluation_of_the_module_inside_a_wrapper_is_noticed_at_once(attempt):
    inner, optimizer = attempt()
    model = torch.compile(inner, backend="eager", fullgraph=True)
    tracker = start.protect(model, optimizer, {}, 0, "").session.tracker
    train(model, optimizer, range(3), lambda step: step == 2 and inner(torch.ones(2)))
    assert [PAUSED in tracker.steps[n].points for n in (2, 3)] == [False, True]


@pytest.mark.parametrize(
    ("draws", "points"),
    [([-1, 0, 1, 2], {NEXT}), ([2], {PAUSED, NEXT}), ([-1, 2], {PAUSED})],
    ids=["usual", "unusual", "unusual-of-an-input"],
)
def test_unusual_draws_between_steps_count_as_a_pause(attempt, draws, points):
    model, optimizer = attempt()
    tracker = start.protect(model, optimizer, {}, 0, "").session.tracker
    draw = lambda step: step in draws and random.random()
    draw(-1)
    train(model, optimizer, range(4), draw)
    assert set(tracker.steps[3].points) - {FORWARD, STEPPED, BATCH} == points


@pytest.mark.parametrize(("fails", "step"), [(None, 3), (3, 3), (2, 2)])
def test_a_checkpoint_right_after_a_rescue_is_prevented(attempt, tmp_path, fails, step):
    model, optimizer = attempt()
    start.protect(model, optimizer, {}, 0, "")
    with contextlib.suppress(KeyError):
        train(model, optimizer, range(4), fails=fails)
    model, optimizer = attempt()
    assert start.protect(model, optimizer, {}, 0, "")[:2] == (step, True)
    with pytest.raises(RuntimeError, match="between a rescue and its first step"):
        model.state_dict()
    assert not start.protect(*attempt(), {}, 0, "").is_rescued
    assert "calls state_dict" in outcome(tmp_path, 3)["reason"]


class Total:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.parametrize(("first", "step"), [(0, 2), (0.5, 0)])
def test_a_step_is_not_repeated_if_its_loss_may_be_stored(attempt, tmp_path, first, step):
    model, optimizer = attempt()
    total = Total(first)
    start.protect(model, optimizer, {"total": total}, 0, "")
    train(model, optimizer, range(3), lambda _: setattr(total, "value", total.value + 1))
    assert start.protect(*attempt(), {"total": Total(first)}, 0, "").step == step
    assert step or "extra['total'] may depend on the loss" in outcome(tmp_path, 2)["reason"]


@pytest.mark.parametrize(
    ("at", "words"), [(0, None), (1, "followed the step before"), (None, "changes the weights")]
)
def test_a_step_is_not_repeated_after_a_checkpoint_or_a_clamp(attempt, tmp_path, at, words):
    def between(step):
        if step == at:
            model.state_dict()
        elif at is None and step < 2:
            model[0].weight.data.mul_(0.5)

    model, optimizer = attempt()
    start.protect(model, optimizer, {}, 0, "")
    train(model, optimizer, range(3), between)
    assert start.protect(*attempt(), {}, 0, "").step == (0 if words else 2)
    assert not words or words in outcome(tmp_path, 2)["reason"]


@pytest.mark.parametrize("changes_at", [0, 2])
@pytest.mark.parametrize("name", ["average", "total", None])
def test_state_that_changes_and_is_not_in_extra_is_noticed(attempt, tmp_path, name, changes_at):
    def run():
        model, optimizer = attempt()
        average, total, inner = torch.nn.Linear(2, 2), Total(0), model[0]
        alive.extend([average, total])
        checkpoint = Total([inner, optimizer, 0])
        first = torch.optim.lr_scheduler.LinearLR(optimizer)
        chain = torch.optim.lr_scheduler.ChainedScheduler([first])
        step = rankwarden.protect(model, optimizer, extra={"chain": chain}, step=0).step

        def between(step):
            chain.step()
            checkpoint.value[2] += 1
            if step == changes_at:
                average.weight.data.add_(name == "average")
                total.value += name == "total"

        train(model, optimizer, range(step, 4), between)
        return step

    alive = []
    assert (run(), run()) == (0, 0 if name else 3)
    assert not name or f"`{name}` changes during training" in outcome(tmp_path, 2)["reason"]


def test_a_copy_that_does_not_fit_is_not_made(attempt, tmp_path, monkeypatch):
    model, optimizer = attempt()
    start.protect(model, optimizer, {}, 0, "")
    train(model, optimizer, range(3))
    monkeypatch.setattr(memory, "RESERVE", 1)
    assert start.protect(*attempt(), {}, 0, "")[:2] == (0, False)
    assert "0 MiB can be spared" in outcome(tmp_path, 2)["reason"]


@pytest.mark.parametrize(("others_copy", "step"), [(0, 2), (1000, 0)])
def test_a_copy_must_fit_beside_all_ranks_and_not_only_the_survivors(
    attempt, tmp_path, monkeypatch, others_copy, step
):
    monkeypatch.setattr(memory, "start_up_peak", lambda: 0)
    model, optimizer = attempt()
    with monkeypatch.context() as while_training:
        while_training.setattr(memory, "room", lambda _: 1000)
        current = start.protect(model, optimizer, {}, 0, "").session
        train(model, optimizer, range(3))
        wait_for(lambda: current.room.samples)
    (other := tmp_path / "attempt-1/copy-3-1-1").mkdir()
    (other / "data-0").write_bytes(bytes(others_copy))
    assert start.protect(*attempt(), {}, 0, "").step == step
    assert step or "can be spared" in outcome(tmp_path, 2)["reason"]


def test_a_loaded_checkpoint_without_its_step_is_refused(attempt, capsys):
    model, _ = attempt()
    optimizer = torch.optim.Adagrad(model.parameters())
    assert start.protect(model, optimizer, {}, None, "").session
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert start.protect(model, optimizer, {}, 1, "").session
    assert not start.protect(model, optimizer, {}, None, "").session
    assert "pass their number as `step`" in capsys.readouterr().err


def test_the_sessions_thread_is_not_taken_for_the_training_thread():
    assert training_thread._may_train(__file__) and not training_thread._may_train(start.__file__)
