"""Works out a rank's small state at the start of a step, from what was recorded near it. Pure.

No hook marks the top of the training loop. So the state is recorded at three points of step N:

    forward ─ backward ─ optimizer.step ─ scheduler.step ┊ next batch ─ forward
           FORWARD                    STEPPED            ┊           NEXT
                                                    top of the loop

An item that changes between the top of the loop and the forward pass is an input, such as a data
loader. It is restored from STEPPED, so that the script draws the same batch again. All other items
are restored from NEXT. A rank that died may lack a point. It is filled in from the rank that made
the copy, where that is certain.

A fourth point, PAUSED, has no values. It says that other code has run after STEPPED, such as an
evaluation or a checkpoint. If that code is unfinished, or may have moved an input, the state at the
top of the loop is unknown. The step then has no NEXT, and is repeated.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import AbstractSet, Callable, Dict, NamedTuple, Sequence, Tuple

from . import NoRescue

FORWARD, STEPPED, PAUSED, NEXT = "forward", "stepped", "paused", "next"
EXTRA, RANDOM, BUFFERS, PARAM_GROUPS = "extra/", "random/", "buffers", "param_groups"

# Pickled items by their names.
Values = Dict[str, bytes]
# One rank's points of one step, each with the number of forward passes that the step had made.
Record = Dict[str, Tuple[int, Values]]


class Repeat(Enum):
    """Whether the rescued step runs again."""

    NO = auto()
    IF_POSSIBLE = auto()
    REQUIRED = auto()


class Resumption(NamedTuple):
    at_protect: Values
    at_forward: Values
    # If the rescued step is to be repeated: the state after its `optimizer.step`.
    repeated: Values | None = None
    was_paused: bool = False


Resume = Callable[[Record, Record, AbstractSet[str]], Resumption]


def changed(before: Values, after: Values) -> set[str]:
    return {name for name in after if before.get(name) != after[name]}


def changed_after_step(record: Record) -> set[str]:
    """The items that changed between `optimizer.step` and the next forward pass."""
    return changed(record[STEPPED][1], record[NEXT][1])


def resume(own: Record, source: Record, inputs: AbstractSet[str]) -> Resumption:
    """The NEXT of `source` may lack inputs."""
    if NEXT not in source:
        raise NoRescue("it stopped between two steps")
    if STEPPED in own:
        stepped = own[STEPPED][1]
    elif FORWARD in own and own[FORWARD][0] == source[FORWARD][0]:
        stepped = _follow(own[FORWARD][1], source[FORWARD][1], source[STEPPED][1], frozenset())
    else:
        raise NoRescue("its random state after that step was not recorded")
    if NEXT in own:
        following = own[NEXT][1]
    else:
        following = _follow(stepped, source[STEPPED][1], source[NEXT][1], inputs)
    return _split(stepped, following, inputs)._replace(was_paused=PAUSED in own)


def resume_resized(own: Record, source: Record, inputs: AbstractSet[str]) -> Resumption:
    """At another world size, a rank takes all from `source` but its random state."""
    shared = resume(source, source, inputs)
    try:
        earlier = resume(own, source, inputs)
    except NoRescue:  # a new rank keeps the random state that the script has given it
        earlier = Resumption({}, {})
    for name in changed(shared.at_protect, earlier.at_protect):
        if name.startswith(EXTRA):
            raise NoRescue(f"{name} differs between ranks, and the world size has changed")

    def merge(theirs: Values, ours: Values) -> Values:
        values = {name: it for name, it in theirs.items() if not name.startswith(RANDOM)}
        return {**values, **{name: it for name, it in ours.items() if name.startswith(RANDOM)}}

    at_protect = merge(shared.at_protect, earlier.at_protect)
    at_forward = merge(shared.at_forward, earlier.at_forward)
    return earlier._replace(at_protect=at_protect, at_forward=at_forward)


def repeat(
    resume: Resume, own: Sequence[Record], source: Sequence[Record], inputs: AbstractSet[str]
) -> Resumption:
    """Resumes one step earlier. `own` and `source` are the records of both steps."""
    # A checkpoint at the top of the loop would be written again, with the later weights.
    if PAUSED in own[0] or PAUSED in source[0]:
        raise NoRescue("an evaluation or a checkpoint also followed the step before")
    until_stepped = {point: it for point, it in own[1].items() if point != NEXT}
    stepped = resume(until_stepped, {**source[1], NEXT: source[1][STEPPED]}, inputs).at_protect
    return resume(own[0], source[0], inputs)._replace(repeated=stepped)


def choose_repeat(points: Sequence[AbstractSet[str]], first_ranks: AbstractSet[int]) -> Repeat:
    """By each rank's points: whether a fault may have cut short what the script does after a step.

    If no rank has begun the next step, this one may be the last, with its checkpoint still due.
    The first rank of a node may save or evaluate alone, of which the others' points show nothing.
    """
    behind = {rank for rank, it in enumerate(points) if NEXT not in it}
    if len(behind) == len(points) or behind and any(PAUSED in it for it in points):
        return Repeat.REQUIRED
    return Repeat.IF_POSSIBLE if behind & first_ranks else Repeat.NO


def estimate_next(before: Record, stepped: Values, now: Values, inputs: AbstractSet[str]) -> Values:
    """NEXT for a rank that stopped between two steps. `before` is its record of the step before.

    Each item must have been updated as it was after that step, or else an update may still be due.
    """
    if STEPPED not in before or NEXT not in before:
        raise NoRescue("the step before was not recorded")
    regular = changed_after_step(before)
    values = without_inputs(stepped, inputs & regular)
    for name in now.keys() - inputs:
        has_changed = now[name] != stepped[name]
        if not has_changed and (name in regular or name.startswith(EXTRA)):
            raise NoRescue(f"{name} may have been due to change")
        values[name] = now[name]
    return values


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


def check_weights_settled(before: dict[str, bytes]) -> None:
    """For a rank without NEXT, by the samples of the step `before`."""
    if NEXT not in before or before[NEXT] != before[STEPPED]:
        raise NoRescue("its weights may have been due to change")


def without_inputs(values: Values, inputs: AbstractSet[str]) -> Values:
    return {name: it for name, it in values.items() if name not in inputs}


def _follow(own: Values, before: Values, after: Values, optional: AbstractSet[str]) -> Values:
    """Moves `own` on as the same code has moved another rank from `before` to `after`."""
    values = {}
    for name in after:
        if before[name] == after[name]:
            values[name] = own[name]
        elif own[name] == before[name]:
            values[name] = after[name]
        elif name not in optional:
            raise NoRescue(f"its {name} after that step was not recorded")
    return values


def _split(stepped: Values, following: Values, inputs: AbstractSet[str]) -> Resumption:
    at_protect = {**stepped, **without_inputs(following, inputs)}
    # Setting up the loop may draw random numbers, which the first run had drawn long before.
    is_late = [name for name in following if name in inputs or name.startswith(RANDOM)]
    return Resumption(at_protect, {name: following[name] for name in is_late})
