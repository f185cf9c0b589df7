"""After a rescue, a script goes on with the batches that it would have had, or not at all."""

import contextlib
import random
from itertools import islice
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch.utils import data

from support import protected
from support.protected import outcome, small_model, train

# isort: split
import rankwarden
from _rankwarden.rescue import batches, loaders, session

attempt = protected.attempt


class Buckets(data.Sampler):
    """Like the sampler of Trainer's `group_by_length`, it shuffles as soon as it is asked."""

    def __iter__(self):
        return iter(random.sample(range(24), 24))

    def __len__(self):
        return 24


class Batches:
    def __iter__(self):
        yield from torch.randperm(24).view(12, 2).tolist()

    def __len__(self):
        return 12


class EagerBatches(Batches):
    def __iter__(self):
        return iter(list(Batches()))


WORKERS = {"num_workers": 1, "persistent_workers": True}
LOADERS = {
    "shuffle": lambda it: data.DataLoader(it, 2, shuffle=True),
    "unbatched": lambda it: data.DataLoader(it[:12], None, shuffle=True),
    "generator": lambda it: data.DataLoader(it, 2, True, generator=torch.Generator()),
    "weighted": lambda it: data.DataLoader(it, 2, sampler=data.WeightedRandomSampler(it + 1, 24)),
    "custom": lambda it: data.DataLoader(it, 2, sampler=Buckets()),
    "workers": lambda it: data.DataLoader(it, 2, True, **WORKERS),
    "batches": lambda it: data.DataLoader(it, batch_sampler=Batches()),
    "eager-batches": lambda it: data.DataLoader(it, batch_sampler=EagerBatches(), **WORKERS),
}


@pytest.fixture(autouse=True)
def followed_loaders(monkeypatch):
    monkeypatch.setattr(data.DataLoader, "__iter__", data.DataLoader.__iter__)
    loaders.intercept(session._loaders)
    yield
    for kind in loaders.ITERATORS:
        del kind._next_index, kind.__next__, kind._base_seed


def seed_all():
    torch.manual_seed(0)
    random.seed(0)
    numpy.random.seed(0)


@pytest.mark.parametrize(("fails", "resumes"), [(5, 5), (12, 11), (17, 17), (23, 23)])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_shuffled_epoch_goes_on_in_the_same_order(attempt, kind, fails, resumes):
    """Two loaders run side by side, and a third one evaluates in the middle of an epoch."""

    def run(fails=None, is_protected=True):
        model, optimizer = attempt() if is_protected else small_model()
        seed_all()
        first, second, evaluation = (LOADERS[kind](torch.arange(24.0)) for _ in range(3))
        done = rankwarden.protect(model, optimizer, step=0).step if is_protected else 0
        seen = {}
        for epoch in range(done // 12, 3):
            for step, pair in enumerate(zip(first, second, strict=True), 12 * epoch):
                if step >= done:
                    seen[step] = [it.tolist() for it in pair]
                    try:
                        train(model, optimizer, [step], fails=fails)
                    except KeyError:
                        return seen
                    if step == 14:
                        list(evaluation)
        return seen

    expected, before, after = run(is_protected=False), run(fails), run()
    assert min(after) == resumes and before == {step: expected[step] for step in before}
    assert after == {step: expected[step] for step in after}


def test_loaders_that_start_over_in_each_step_draw_the_same_batches(attempt):
    def run(fails=None):
        model, optimizer = attempt()
        seed_all()
        loader, seen = LOADERS["shuffle"](torch.arange(24.0)), []
        with contextlib.suppress(KeyError):
            for step in range(rankwarden.protect(model, optimizer, step=0).step, 6):
                seen.append((step, [next(iter(loader)).tolist() for _ in range(2)]))
                train(model, optimizer, [step], fails=fails)
        return seen

    assert run(fails=5)[5:] == run()


class Endless:
    def __iter__(self):
        return iter(lambda: random.randrange(999), None)


@pytest.mark.parametrize(
    ("sampler", "same_batches"),
    [(Endless(), False), (data.RandomSampler(range(999), True, 10**10), True)],
)
def test_an_endless_sampler_does_not_start_over(attempt, sampler, same_batches):
    def first_batch():
        model, optimizer = attempt()
        seed_all()
        done = rankwarden.protect(model, optimizer, step=0, same_batches=same_batches).step
        batches, seen = iter(data.DataLoader(range(999), 4, sampler=sampler)), []
        for _ in range(3):
            seen.append(next(batches).tolist())
            model(torch.tensor(seen[-1]).view(2, 2) / 999).sum().backward()
            optimizer.step()
        return done, seen[0]

    (_, first), (done, second) = first_batch(), first_batch()
    assert done == 2 and first != second


def test_an_iterator_that_has_already_shuffled_is_refused(attempt, capsys):
    batches = iter(LOADERS["shuffle"](torch.arange(24.0)))
    rankwarden.protect(*attempt(), step=0)
    assert "will not be rescued" not in capsys.readouterr().err
    next(batches)
    rankwarden.protect(*attempt(), step=0)
    assert "`batches` has already shuffled" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (torch.Generator, lambda it: torch.rand(1, generator=it).item()),
        (lambda: random.Random(0), lambda it: it.gauss(0, 1)),
        (lambda: numpy.random.RandomState(0), lambda it: it.randn()),
        (lambda: numpy.random.default_rng(0), lambda it: it.random()),
    ],
    ids=["torch", "python", "random-state", "numpy"],
)
def test_the_scripts_own_generators_are_restored(attempt, make, draw):
    def run(fails=None):
        model, optimizer = attempt()
        before, holder, seen = make(), SimpleNamespace(value={"after": make()}), []
        # Only the first attempt has this one.
        _spare = fails and make()
        with contextlib.suppress(KeyError):
            for step in range(rankwarden.protect(model, optimizer, step=0).step, 6):
                seen.append((step, draw(before)))
                train(model, optimizer, [step], lambda _: draw(holder.value["after"]), fails)
        return seen, draw(holder.value["after"])

    plain = make()
    draws = [draw(plain) for _ in range(7)]
    run(fails=3)
    assert run() == (list(enumerate(draws))[3:6], draws[6])


def test_a_generator_that_is_made_after_protect_must_not_outlive_a_step(attempt, capsys):
    model, optimizer = attempt()
    rankwarden.protect(model, optimizer, step=0)
    late = random.Random(0)
    for step in range(3):
        fresh = random.Random(step)
        fresh.random()
        train(model, optimizer, [step])
    assert capsys.readouterr().err == ""
    rankwarden.protect(model, optimizer, step=3)
    later = random.Random(0)
    train(model, optimizer, range(3), lambda _: late.random() + later.random())
    assert "generator `later` must exist before protect" in capsys.readouterr().err


ROWS, STEPS, EPOCHS = torch.arange(48.0).view(24, 2) / 48, 6, 3


class Augmented(data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + torch.rand(2) + random.random() + numpy.random.rand()


class Stream(data.IterableDataset):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return (ROWS[index] for index in self.order())


def shuffled():
    yield from torch.randperm(24).tolist()


def buffered():
    """It draws for each sample, as the shuffle buffer of a streaming dataset does."""
    left = list(range(24))
    while left:
        yield left.pop(random.randrange(min(8, len(left))))


class Unsized:
    def __iter__(self):
        return shuffled()


class Reshuffled(data.Dataset):
    def __init__(self):
        self.order = list(range(24))

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return ROWS[self.order[index]]

    def start_epoch(self, _):
        random.shuffle(self.order)
        return data.DataLoader(self, 4)


def reseeded(epoch):
    torch.manual_seed(epoch)
    return ROWS[torch.randperm(24)].split(4)


def same(loader):
    return lambda _: loader


def load(dataset, **options):
    return same(data.DataLoader(dataset, 4, **options))


# Each gives a function from an epoch's number to its batches.
SOURCES = {
    "shuffle": lambda: load(ROWS, shuffle=True),
    "augmented": lambda: load(Augmented(), shuffle=True),
    "augmented-by-workers": lambda: load(Augmented(), shuffle=True, num_workers=1),
    "persistent": lambda: load(ROWS, shuffle=True, **WORKERS),
    "persistent-in-order": lambda: load(ROWS, **WORKERS),
    "stream": lambda: load(Stream(shuffled)),
    "stream-in-workers": lambda: load(Stream(buffered), num_workers=1),
    "shuffle-buffer": lambda: load(Stream(buffered)),
    "unsized": lambda: load(ROWS, sampler=Unsized()),
    "oversampled": lambda: load(ROWS, sampler=data.RandomSampler(range(20), num_samples=24)),
    "permutation": lambda: lambda _: ROWS[numpy.random.permutation(24)].split(4),
    "randperm": lambda: lambda _: ROWS[torch.randperm(24)].split(4),
    "reseeded": lambda: reseeded,
    "persistent-augmented": lambda: load(Augmented(), shuffle=True, **WORKERS),
    "persistent-stream": lambda: load(Stream(shuffled), **WORKERS),
    "reshuffled": lambda: Reshuffled().start_epoch,
}


def run_epochs(attempt, source, fails=None, has_noise=False, skips=True):
    """Returns the step at which it began, and its weights. Dropout draws on the CPU."""
    attempt()
    seed_all()
    model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer, batches_of = torch.optim.SGD(model.parameters(), lr=0.01), SOURCES[source]()
    done = rankwarden.protect(model, optimizer, step=0).step
    for epoch in range(done // STEPS, EPOCHS):
        first = max(done - STEPS * epoch, 0)
        rest = islice(batches_of(epoch), first if skips else 0, STEPS)
        for step, batch in enumerate(rest, STEPS * epoch + first):
            optimizer.zero_grad()
            model(batch + torch.rand(4, 2) if has_noise else batch).square().mean().backward()
            if step == fails:
                return done, None
            optimizer.step()
    return done, model[0].weight.tolist()


def without_faults(attempt, source, **options):
    weights = run_epochs(attempt, source, **options)[1]
    session.close_current()
    return weights


@pytest.mark.parametrize("has_noise", [False, True], ids=["plain", "noise"])
@pytest.mark.parametrize("faults", [[3, 12, 15], [6, 8]], ids=str)
@pytest.mark.parametrize("source", list(SOURCES)[:11])
def test_the_interrupted_epoch_goes_on_bit_for_bit(attempt, capsys, source, faults, has_noise):
    expected = without_faults(attempt, source, has_noise=has_noise)
    runs = [run_epochs(attempt, source, it, has_noise) for it in [*faults, None]]
    # The last step of an epoch may run again.
    for fault, (done, _) in zip(faults, runs[1:], strict=True):
        assert fault - (fault % STEPS == 0) <= done <= fault
    is_reported = "not bit for bit" in capsys.readouterr().err
    assert (runs[-1][1], is_reported) == (expected, source.startswith("persistent"))


@pytest.mark.parametrize("source", ["randperm", "reseeded"])
def test_a_shuffle_in_the_loop_is_repeated(attempt, source):
    expected = without_faults(attempt, source)
    runs = [run_epochs(attempt, source, it) for it in (3, 8, 10, None)]
    assert runs[-1] == (10, expected)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("randperm", {"has_noise": True}),
        ("persistent-stream", {}),
        ("reshuffled", {}),
        ("shuffle", {"skips": False}),
        ("stream", {"skips": False}),
    ],
)
def test_another_batch_ends_the_attempt_and_the_checkpoint_is_used(
    attempt, tmp_path, source, options
):
    expected = without_faults(attempt, source, **options)
    run_epochs(attempt, source, 8, **options)
    with pytest.raises(RuntimeError, match="resumed with another batch"):
        run_epochs(attempt, source, **options)
    # Another rank may still be reading it.
    assert list(tmp_path.glob("attempt-2/copy-8-*"))
    assert run_epochs(attempt, source, 0, **options)[0] == 0
    assert not list(tmp_path.glob("*/copy-*"))
    assert "same_batches=False" in outcome(tmp_path, 4)["reason"]
    assert outcome(tmp_path, 4)["steps_lost"] == 8
    assert run_epochs(attempt, source, **options) == (0, expected)


def test_the_same_samples_with_other_augmentations_are_accepted_and_reported(attempt, capsys):
    run_epochs(attempt, "persistent-augmented", 8)
    assert run_epochs(attempt, "persistent-augmented")[0] == 8
    assert capsys.readouterr().err.count("not bit for bit") == 1


class Noise(Augmented):
    def __getitem__(self, _):
        return torch.rand(2)


class Skipping:
    """Like accelerate's SkipBatchSampler, it skips batches without loading them."""

    def __init__(self, batch_sampler, count):
        self.batch_sampler, self.count = batch_sampler, count

    def __iter__(self):
        return islice(self.batch_sampler, self.count, None)


@pytest.mark.parametrize("is_persistent", [False, True])
def test_new_workers_do_not_draw_the_same_numbers_for_later_samples(attempt, is_persistent):
    seen, resumed = [], []
    for fails in (7, 9, None):
        seed_all()
        model, optimizer = attempt()
        options = {"num_workers": 1, "persistent_workers": is_persistent}
        loader = data.DataLoader(Noise(), 4, **options)
        resumed.append(done := rankwarden.protect(model, optimizer, step=0).step)
        for epoch in range(done // STEPS, 2):
            first = max(done - STEPS * epoch, 0)
            sampler = Skipping(loader.batch_sampler, first)
            rest = data.DataLoader(Noise(), batch_sampler=sampler, **options) if first else loader
            for step, batch in enumerate(rest, STEPS * epoch + first):
                model(batch).sum().backward()
                if step == fails:
                    break
                seen.append(batch.sum().item())
                optimizer.step()
    assert (resumed, len(set(seen))) == ([0, 7, 9], 2 * STEPS)


def test_a_batch_that_was_fetched_ahead_is_drawn_again(attempt):
    def run(fails=None):
        seed_all()
        model, optimizer = attempt()
        done = rankwarden.protect(model, optimizer, step=0).step
        batch = torch.rand(2)
        for step in range(done, 6):
            optimizer.zero_grad()
            loss, batch = model(batch).sum(), torch.rand(2)
            loss.backward()
            if step == fails:
                return None
            optimizer.step()
        session.close_current()
        return done, model[0].weight.tolist()

    _, expected = run()
    assert (run(fails=4), run()) == (None, (4, expected))


def test_a_sample_sees_every_column_and_tensors_inside_objects():
    def sampled(rows):
        arguments = (SimpleNamespace(inputs={"tokens": rows.t().contiguous().t()}),), {}
        return [(shape, it.tolist()) for shape, it in batches.sample(arguments)]

    rows = torch.zeros(256, 16)
    for column in range(16):
        assert sampled(rows.index_fill(1, torch.tensor(column), 1)) != sampled(rows)
    assert batches.sample(rows.numpy()) != batches.sample(rows.numpy() + 1)
    odd = torch.eye(2).to_sparse(), torch.empty(0), torch.ones(2).to(torch.float8_e4m3fn), "text"
    assert batches.sample(odd) == []


def test_lists_are_sampled_if_the_model_gets_no_tensor():
    assert batches.sample(([[1, 2], [3, 4]],)) != batches.sample(([[1, 2], [3, 5]],))
    assert batches.sample({"texts": ["a", "b"]}) != batches.sample({"texts": ["a", "c"]})
    assert len(batches.sample((["a"], ["b"], ["c"], torch.ones(1)))) == 1


def run_two_loaders(attempt, source, resumes, fails=None):
    """A third loader is left in the middle of an epoch by an evaluation, and is never skipped."""
    seed_all()
    model, optimizer = attempt()
    first, second, third = SOURCES["shuffle"](), SOURCES[source](), SOURCES["shuffle"]()
    done = rankwarden.protect(model, optimizer, step=0).step
    main = islice(first(0), done, None)
    if resumes == "lazily":
        other = (it for _ in range(1) for it in islice(second(0), done, None))
    else:
        other = iter(second(0))
        list(islice(other, done if resumes == "before the loop" else 0))
    for step in range(done, STEPS):
        optimizer.zero_grad()
        (model(next(main)).sum() + model(next(other)).square().sum()).backward()
        if step == fails:
            return done, None
        optimizer.step()
        if step == 0:
            with torch.no_grad():
                model(next(_evaluation := iter(third(0))))
    session.close_current()
    return done, model[0].weight.tolist()


@pytest.mark.parametrize("source", ["shuffle", "stream"])
@pytest.mark.parametrize("resumes", ["before the loop", "lazily", "never"])
def test_a_second_loader_must_be_at_its_place_too(attempt, source, resumes):
    _, expected = run_two_loaders(attempt, source, resumes)
    run_two_loaders(attempt, source, resumes, fails=3)
    if resumes == "before the loop":
        assert run_two_loaders(attempt, source, resumes) == (3, expected)
    else:
        with pytest.raises(RuntimeError, match="another batch|not at that place"):
            run_two_loaders(attempt, source, resumes)
