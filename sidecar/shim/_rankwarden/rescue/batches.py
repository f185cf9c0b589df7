"""Checks that a rescued script goes on with the batch at which the failed attempt stopped.

The script finds its place in the data by itself. It may have shuffled in a way that cannot be
repeated, or may skip no batches. So a few values of the model's input are recorded in each step.
"""

from __future__ import annotations

import functools
import sys
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Any, Collection, Iterator, Mapping, NamedTuple

import torch

from . import NoRescue

SAMPLED_TENSORS, SAMPLED_VALUES, SAMPLED_INDICES = 3, 256, 8
# How deep, and how far into each container, the model's arguments are followed.
DEPTH, WIDTH = 6, 16
PLAIN_TYPES = int, float, str
# A prime stride does not keep to one column, which may hold only padding.
STRIDE = 2_654_435_761


class Position(NamedTuple):
    """Where a DataLoader stood when a step began."""

    # The batches that it had given in earlier steps.
    skipped: int
    # The sampler's indices for its last batch. None for an IterableDataset.
    indices: str | None
    # The batches that it has given, if it is in the middle of an epoch of training. Otherwise 0.
    training_batches: int


class Batch(NamedTuple):
    # From `sample`, packed. Empty if the model's arguments hold no tensor or list.
    values: bytes
    # For each DataLoader, as in `Position`. None also stands for any other source.
    indices: Collection[str | None]


def sample(arguments: Any) -> list[Any]:
    """It does not wait for the GPU."""
    found: list[Any] = []
    lists: list[Any] = []
    for tensor in islice(_tensors(arguments, DEPTH, lists), SAMPLED_TENSORS):
        # `take` lacks some types, such as float8.
        with suppress(RuntimeError):
            found.append((tuple(tensor.shape), _take(tensor)))
    return found or [_describe(it) for it in lists[:WIDTH]]


def _describe(values: list[Any]) -> str:
    return repr([repr(it)[:SAMPLED_VALUES] for it in values[:WIDTH] if type(it) in PLAIN_TYPES])


def _take(tensor: Any) -> Any:
    if isinstance(tensor, torch.Tensor):
        return tensor.take(_places(tensor.numel(), tensor.device))
    return tensor.flat[_places(tensor.size, "cpu").tolist()].tobytes()


@functools.lru_cache(maxsize=64)
def _places(size: int, device: Any) -> Any:
    return torch.arange(min(size, SAMPLED_VALUES), device=device) * STRIDE % size


def _tensors(value: Any, depth: int, lists: list[Any]) -> Iterator[Any]:
    """NumPy's arrays count too. Lists of numbers or texts are added to `lists`."""
    if isinstance(value, torch.Tensor):
        is_plain = value.layout is torch.strided and not value.is_nested
        is_plain &= type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        # One with gradients may come from the weights, which a repeated step finds changed.
        if is_plain and value.numel() and not value.requires_grad and not value.is_meta:
            yield value.as_subclass(torch.Tensor)
    elif (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
        if value.size and value.dtype.kind in "biufcSU":
            yield numpy.asarray(value)
    elif depth and not callable(value):
        if isinstance(value, list) and value and type(value[0]) in PLAIN_TYPES:
            lists.append(value)
        if not isinstance(value, (list, tuple)):
            value = (
                value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            ).values()
        for child in islice(value, WIDTH):
            yield from _tensors(child, depth - 1, lists)


def describe_indices(indices: Any) -> str | None:
    """None for indices of a type that has no stable text."""
    if hasattr(indices, "tolist"):
        indices = indices.tolist()
    if not isinstance(indices, (list, tuple)):
        return repr(indices) if isinstance(indices, (int, float, str, slice)) else None
    parts = [describe_indices(it) for it in indices[:SAMPLED_INDICES]]
    return None if None in parts else f"[{','.join(map(str, parts))}]"


def check_positions(before: Collection[Position], now: Collection[Position]) -> None:
    """Raises if a DataLoader is at another place. A single one is checked by `compare`."""
    expected, found = (
        Counter(it.indices or it.training_batches for it in positions if it.training_batches)
        for positions in (before, now)
    )
    is_single_loader = sum(expected.values()) == 1 and found
    if expected - found and not is_single_loader:
        raise NoRescue(
            "a DataLoader was in the middle of an epoch, and is not at that place after the "
            "rescue; skip the batches of every loader before the first forward pass (pass "
            "same_batches=False if any batch will do)"
        )


def compare(before: Batch, now: Batch, is_stateful: bool, has_script_drawn: bool) -> bool:
    """Returns whether they are known to be the same. Raises if `now` may be out of order.

    A stateful data loader knows its place. Draws before a DataLoader may have shuffled its dataset.
    """
    has_new_indices = bool(set(now.indices) - {None, *before.indices})
    has_same_samples = None not in now.indices and not has_new_indices
    if before.values == now.values and (now.values or not has_new_indices):
        return bool(now.values) or has_same_samples
    if is_stateful or has_same_samples and not has_script_drawn:
        return False
    raise NoRescue(
        "the script resumed with another batch than the failed attempt had at that step; it may "
        "skip or fetch the wrong number of batches, or need its shuffle seeded from the epoch "
        "(pass same_batches=False if any batch will do)"
    )
