"""Rank 0's choice of the step to restore, from what every rank has found on its node. Pure."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from . import NoRescue
from .timeline import NEXT

# A summary quotes this many of the ranks' reasons.
MAX_REASONS = 3


class Copy(NamedTuple):
    """One of the offering rank's own shard. It has passed its checks."""

    attempt: int
    step: int
    world_size: int
    checksum: int
    # Whether the rank that made it had begun the next step.
    has_next: bool = True


class Reason(NamedTuple):
    text: str
    # The earlier rank that gave it, unless it holds for the job or for a copy.
    rank: int | None = None

    def __str__(self) -> str:
        return self.text if self.rank is None else f"rank {self.rank}: {self.text}"


class Offer(NamedTuple):
    node: str
    # The step of the script's own checkpoint.
    step: int
    shard: int
    signature: str
    copies: list[Copy]
    # By attempt, step and earlier rank: the points of that record that are here.
    records: dict[tuple[int, int, int], set[str]]
    # The last step that an earlier rank here is known to have finished.
    reached: int | None
    # Why copies are missing here.
    reasons: list[Reason]
    # Why a rank here found the restored state to be wrong. That holds for every node's copy.
    discarded: str | None = None


class Plan(NamedTuple):
    attempt: int
    step: int
    is_resized: bool
    is_repeated: bool
    # By shard: the rank that shares its copy.
    sources: dict[int, int]
    # The shards of which some rank has no copy on its node.
    broadcast: set[int]
    # By earlier rank: the rank that shares its record.
    holders: dict[int, int]


def choose(offers: Sequence[Offer]) -> Plan:
    steps = {offer.step for offer in offers}
    if len(steps) > 1:
        raise NoRescue(f"the ranks have loaded different steps, from {min(steps)} to {max(steps)}")
    if discarded := next(filter(None, (offer.discarded for offer in offers)), None):
        raise NoRescue(discarded)
    found = {(it.attempt, it.step) for offer in offers for it in offer.copies}
    newer = sorted((it for it in found if it[1] > offers[0].step), reverse=True)
    # A copy that was already used may still be there, beside the reason why no newer one is.
    if found and not newer and all((it.reached or 0) <= it.step for it in offers):
        raise NoRescue("the checkpoint is as new as the copy")
    problems = []
    for attempt, step in newer:
        try:
            return _plan(offers, attempt, step)
        except NoRescue as problem:
            problems.append(Reason(str(problem)))
    reasons = _distinct([*problems[:1], *(it for offer in offers for it in offer.reasons)])
    nothing = "no rank has left a copy on these nodes, as when the others had already finished"
    raise NoRescue("; ".join(reasons[:MAX_REASONS]) or nothing)


def _distinct(reasons: list[Reason]) -> list[str]:
    """Of the ranks that give the same reason, only the first is quoted."""
    first: dict[str, str] = {}
    for reason in reasons:
        first.setdefault(reason.text, str(reason))
    return list(first.values())


def _plan(offers: Sequence[Offer], attempt: int, step: int) -> Plan:
    sources: dict[int, int] = {}
    broadcast: set[int] = set()
    copies: set[tuple[int, Copy]] = set()
    for rank, offer in enumerate(offers):
        here = [it for it in offer.copies if (it.attempt, it.step) == (attempt, step)]
        copies.update((offer.shard, it) for it in here)
        if here:
            sources.setdefault(offer.shard, rank)
        else:
            broadcast.add(offer.shard)
    if missing := sorted(broadcast - sources.keys()):
        raise NoRescue(f"shard {missing[0]} of step {step} has no copy")
    if len({(shard, it.checksum) for shard, it in copies}) > len(sources):
        raise NoRescue(f"two replicas differ at step {step}")
    for rank, offer in enumerate(offers):
        if offer.signature != offers[sources[offer.shard]].signature:
            raise NoRescue(f"rank {rank} has another model, optimizer or `extra` than the copy")
    best: dict[int, tuple[int, int]] = {}
    earlier_size = min(it.world_size for _, it in copies)
    known: list[set[str]] = [set() for _ in range(earlier_size)]
    for holder, offer in enumerate(offers):
        for (*key, rank), points in offer.records.items():
            if key == [attempt, step]:
                known[rank] |= points
                if rank < len(offers):
                    best[rank] = max(best.get(rank, (0, 0)), (len(points), holder))
    is_resized = earlier_size != len(offers)
    unknown = [rank for rank in range(len(offers)) if rank not in best]
    if unknown and not is_resized:
        raise NoRescue(f"the random state of rank {unknown[0]} at step {step} was lost")
    holders = {rank: holder for rank, (_, holder) in best.items()}
    has_moved_on = all(NEXT in it for it in known) and all(it.has_next for _, it in copies)
    return Plan(attempt, step, is_resized, not has_moved_on, sources, broadcast, holders)


def backups(nodes: Sequence[str]) -> list[int]:
    """For each rank, the rank that keeps its records: on another node, where there are enough."""
    order = sorted(range(len(nodes)), key=lambda rank: nodes[rank])
    counts: dict[str, int] = {}
    for node in nodes:
        counts[node] = counts.get(node, 0) + 1
    shift = max(counts.values()) if len(counts) > 1 else 1
    receivers = dict(zip(order, order[shift:] + order[:shift]))
    return [receivers[rank] for rank in range(len(nodes))]
