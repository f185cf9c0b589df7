"""Works out a rank's small state at the start of a step, from what was recorded near it. Pure.

No hook marks the top of the training loop. So the state is recorded at three points of step N:

    forward ─ backward ─ optimizer.step ─ scheduler.step ┊ next batch ─ forward
           FORWARD                    STEPPED            ┊           NEXT
                                                    top of the loop

An item that changes between the top of the loop and the forward pass is an input, such as a data
loader. It is restored from STEPPED, so that the script draws the same batch again. All other items
are restored from NEXT. At the first forward pass, every item is set to NEXT. That undoes code that
has run a second time, such as `scheduler.step` at the top of an epoch.

A rank that has no NEXT may have been about to evaluate or save, perhaps alone. So unless every rank
has it, the step is repeated, from the NEXT of the step before.

A fourth point, PAUSED, has no values. It says that other code has run after STEPPED, such as an
evaluation or a checkpoint. If that code may have moved an input, the state at the top of the loop
is unknown, and the step has no NEXT.

BATCH, beside NEXT, has a sample of the model's input. It may wait for the GPU, so it is a point of
its own, for which the backup of other points does not wait.
"""

from __future__ import annotations

from typing import AbstractSet, Dict, NamedTuple, Tuple

from . import NoRescue

FORWARD, STEPPED, PAUSED, NEXT, BATCH = "forward", "stepped", "paused", "next", "batch"
EXTRA, RANDOM, BUFFERS, PARAM_GROUPS = "extra/", "random/", "buffers", "param_groups"
# Earlier states of the generators: from before the DataLoaders' draws, and the script's own.
SHUFFLES, SET_UP = RANDOM + "shuffles", RANDOM + "set-up"
# Only NEXT has this item: where the DataLoaders stand.
POSITIONS = "positions"

# Pickled items by their names.
Values = Dict[str, bytes]
# One rank's points of one step, each with the number of forward passes that the step had made.
Record = Dict[str, Tuple[int, Values]]


class Resumption(NamedTuple):
    at_protect: Values
    at_forward: Values
    # If the rescued step is to be repeated: the state after its `optimizer.step`.
    repeated: Values | None = None
    was_paused: bool = False
    # The record that it comes from, unless that is of a job of another size.
    record: Record | None = None


def changed(before: Values, after: Values) -> set[str]:
    return {name for name in after if before.get(name) != after[name]}


def changed_after_step(record: Record) -> set[str]:
    """The items that changed between `optimizer.step` and the next forward pass."""
    return changed(record[STEPPED][1], record[NEXT][1]) - {POSITIONS}


def resume(own: Record, source: Record, inputs: AbstractSet[str], is_resized: bool) -> Resumption:
    """`source` is the record of the rank that made the copy."""
    if not is_resized:
        return _resume(own, inputs)
    ours = _resume(own, inputs) if own.keys() >= {STEPPED, NEXT} else Resumption({}, {})
    theirs = _resume(source, inputs)
    _check_shared(ours.at_protect, theirs.at_protect)
    return ours._replace(
        at_protect=_merge(ours.at_protect, theirs.at_protect),
        at_forward=_merge(ours.at_forward, theirs.at_forward),
        record=None,
    )


def _resume(record: Record, inputs: AbstractSet[str]) -> Resumption:
    if STEPPED not in record or NEXT not in record:
        raise NoRescue("its state between two steps was not recorded")
    stepped = record[STEPPED][1]
    following = {name: it for name, it in record[NEXT][1].items() if name != POSITIONS}
    updated = {name: it for name, it in following.items() if name not in inputs or name == SHUFFLES}
    return Resumption({**stepped, **updated}, following, was_paused=PAUSED in record, record=record)


def generators(values: Values) -> Values:
    return {
        k: it for k, it in values.items() if k.startswith(RANDOM) and k not in (SHUFFLES, SET_UP)
    }


def for_set_up(record: Record, before_draws: Values) -> Values:
    """The generator states from which a restarted script draws what the failed one had in hand.

    That is a batch that it fetched ahead, after the last forward pass, or else a shuffle from
    `before_draws`. A generator from which the next batch was drawn has to stay at STEPPED.
    """
    stepped = generators(record[STEPPED][1])
    forward = record[FORWARD][1] if FORWARD in record else stepped
    earlier = {**before_draws, **{name: forward[name] for name in changed(forward, stepped)}}
    in_use = changed_after_step(record)
    return {name: it for name, it in earlier.items() if name not in in_use}


def after_optimizer(own: Record, source: Record, is_resized: bool) -> Values:
    if not is_resized:
        return _follow(own, source)
    try:
        ours = _follow(own, source)
    except NoRescue:
        ours = {}
    _check_shared(ours, source[STEPPED][1])
    return _merge(ours, source[STEPPED][1])


def _follow(own: Record, source: Record) -> Values:
    """A rank that died may lack STEPPED. It has then moved on as the rank `source` has."""
    if STEPPED in own:
        return own[STEPPED][1]
    if FORWARD not in own or own[FORWARD][0] != source[FORWARD][0]:
        raise NoRescue("its random state after that step was not recorded")
    values, before, after = dict(own[FORWARD][1]), source[FORWARD][1], source[STEPPED][1]
    for name in sorted(changed(before, after)):
        if values[name] != before[name]:
            raise NoRescue(f"its {name} after that step was not recorded")
        values[name] = after[name]
    return values


def _check_shared(ours: Values, theirs: Values) -> None:
    for name in sorted(changed(theirs, ours)):
        if name.startswith(EXTRA):
            raise NoRescue(f"{name} differs between ranks, and the world size has changed")


def _merge(ours: Values, theirs: Values) -> Values:
    """At another world size, a rank keeps only its random state. A new one keeps the script's."""
    values = {name: it for name, it in theirs.items() if not name.startswith(RANDOM)}
    return {**values, **{name: it for name, it in ours.items() if name.startswith(RANDOM)}}


def check_not_paused(before: Record) -> None:
    """A checkpoint at the top of a repeated step would be written again, with the later weights."""
    if PAUSED in before:
        raise NoRescue("an evaluation, a checkpoint or a new epoch followed the step before")


def check_next(record: Record, following: Record) -> None:
    """Raises if the learning rate at NEXT is not the one with which the `following` step began."""
    if (
        FORWARD in following
        and following[FORWARD][1][PARAM_GROUPS] != record[NEXT][1][PARAM_GROUPS]
    ):
        raise NoRescue("its learning rate changed between two forward passes of one step")


def check_weights(now: bytes, samples: dict[str, bytes]) -> None:
    """`samples` of the weights are by point. A script may clamp them before NEXT."""
    if now != samples.get(NEXT, samples.get(STEPPED)):
        raise NoRescue("its weights were changed outside optimizer.step")


def check_weights_settled(samples: dict[str, bytes]) -> None:
    """A repeated step would change the weights a second time, or after half a change."""
    if samples.get(NEXT, samples.get(STEPPED)) != samples.get(STEPPED):
        raise NoRescue("the script changes the weights between steps")
