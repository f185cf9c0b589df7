"""Finds and checks the copies on this node, and loads the step that all ranks have agreed on."""

from __future__ import annotations

import math
import pickle
import socket
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from . import NoRescue, timeline
from .exchange import Exchange
from .folder import AttemptFolder, Manifest, load, locked
from .layout import Layout, as_bytes, memory_of
from .optimizer_state import OptimizerState
from .planning import Copy, Offer, Plan, Reason
from .settings_check import Saved
from .timeline import NEXT, Record, Resumption
from .transfer import Batch, Transfer


class Assignment(NamedTuple):
    """One rank's part of a plan."""

    attempt: int
    step: int
    is_resized: bool
    is_repeated: bool
    source: int
    is_broadcast: bool
    has_record: bool
    # The earlier ranks whose records it shares.
    shares: list[int]


def assign(plan: Plan, offers: list[Offer]) -> list[Assignment]:
    shares: dict[int, list[int]] = {}
    for rank, holder in plan.holders.items():
        shares.setdefault(holder, []).append(rank)
    return [
        Assignment(
            plan.attempt,
            plan.step,
            plan.is_resized,
            plan.is_repeated,
            source=plan.sources[offer.shard],
            is_broadcast=offer.shard in plan.broadcast,
            has_record=rank in plan.holders,
            shares=shares.get(rank, []),
        )
        for rank, offer in enumerate(offers)
    ]


class Restore:
    def __init__(self, layout: Layout, transfer: Transfer, signature: str) -> None:
        self._layout, self._transfer, self._signature = layout, transfer, signature
        self._copies: dict[tuple[int, int], tuple[Path, Manifest]] = {}
        self._records: dict[tuple[int, int, int], Record] = {}
        # By attempt, step and rank.
        self.settings: dict[tuple[int, int | None, int], Saved | None] = {}

    def offer(self, current: AttemptFolder, step: int) -> Offer:
        reasons, copies, reached = [], [], []
        discarded = None
        for folder in current.earlier():
            discarded = discarded or folder.discarded_for()
            if (request := folder.request()) is None:
                continue
            for rank, notes in folder.notes():
                reached += [] if notes.reached is None else [notes.reached]
                self._add_records(folder.attempt, notes.records)
                self.settings[folder.attempt, notes.reached, rank] = notes.settings
                if notes.problem and not request.refusal:
                    reasons.append(Reason(notes.problem, rank))
            if request.refusal:
                reasons.insert(0, Reason(request.refusal))
                break
            for path in [] if discarded else folder.copies(shard=self._layout.shard):
                try:
                    manifest = self._inspect(path, request.distrusted_ranks, step, current.attempt)
                except NoRescue as problem:
                    reasons.insert(0, Reason(str(problem)))
                    continue
                self._copies[folder.attempt, manifest.step] = path, manifest
                checksum = zlib.crc32(pickle.dumps(manifest.checksums))
                size, has_next = manifest.world_size, NEXT in manifest.record
                copies.append(Copy(folder.attempt, manifest.step, size, checksum, has_next))
        if not copies and all(folder.was_restored() for folder in current.earlier()):
            reasons = [Reason("the rescued state has been used twice without a finished step")]
        records = {key: set(record) for key, record in self._records.items() if record}
        shard, last = self._layout.shard, max(reached, default=None)
        node = f"{socket.gethostname()} {current.root}"
        return Offer(node, step, shard, self._signature, copies, records, last, reasons, discarded)

    def _add_records(self, attempt: int, records: dict[int, dict[int, Record]]) -> None:
        for rank, steps in records.items():
            for step, record in steps.items():
                known = self._records.setdefault((attempt, step, rank), {})
                for point, entry in record.items():
                    # Of two forward passes, the later one counts.
                    if point not in known or known[point][0] < entry[0]:
                        known[point] = entry

    def _inspect(
        self, path: Path, distrusted: tuple[int, ...], step: int, attempt: int
    ) -> Manifest:
        manifest: Manifest = load(path / "manifest")
        if manifest.rank in distrusted:
            raise NoRescue(f"the GPU of rank {manifest.rank} is not trusted")
        if manifest.signature != self._signature:
            raise NoRescue(
                "the model, its frozen weights, the optimizer, `extra` or the call of protect "
                "differs from that of the copy"
            )
        if manifest.step <= step:
            return manifest
        # One rank of the node reads it for all.
        verdict = path / f"checked-in-{attempt}"
        try:
            with locked(path, wait=True):
                if not verdict.exists():
                    verdict.write_text(self._find_damage(path, manifest))
                damage = verdict.read_text()
        except OSError as error:
            damage = f"cannot be read: {error.strerror}"
        if damage:
            raise NoRescue(f"the copy of step {manifest.step} {damage}")
        return manifest

    def _find_damage(self, path: Path, manifest: Manifest) -> str:
        def check(number: int, batch: Batch, data: Any) -> None:
            if zlib.crc32(memory_of(data)) != manifest.checksums[number]:
                raise NoRescue("is corrupted")
            for index, _, length, at in batch:
                values = data[at : at + length].view(getattr(torch, manifest.tensors[index][0]))
                if values.is_floating_point() and values.element_size() > 1:
                    if not all(math.isfinite(it.item()) for it in torch.aminmax(values)):
                        raise NoRescue("holds NaN or infinity")

        try:
            self._transfer.scan(path, [size for _, size in manifest.tensors], manifest.files, check)
        except NoRescue as damage:
            return str(damage)
        return ""

    def prepare(self, own: Assignment, exchange: Exchange) -> tuple[Manifest, Resumption]:
        """Changes nothing yet. If any rank cannot restore the step exactly, it raises on all."""

        def share() -> None:
            for rank in own.shares:
                keys = [(own.attempt, step, rank) for step in (own.step - 1, own.step)]
                exchange.put(f"records/{rank}", [self._records.get(it, {}) for it in keys])
            if own.source == exchange.rank:
                manifest = self._copies[own.attempt, own.step][1]
                exchange.put(f"manifest/{own.source}", manifest._replace(checksums=[]))

        def assemble() -> tuple[Manifest, Resumption]:
            manifest: Manifest = exchange.get(f"manifest/{own.source}")
            records = exchange.get(f"records/{exchange.rank}") if own.has_record else [{}, {}]
            before, record = records
            inputs, is_resized = manifest.inputs, own.is_resized
            if not own.is_repeated:
                return manifest, timeline.resume(record, manifest.record, inputs, is_resized)
            if isinstance(manifest.earlier, str):
                raise NoRescue(manifest.earlier)
            timeline.check_not_paused(before)
            stepped = timeline.after_optimizer(record, manifest.record, is_resized)
            resumption = timeline.resume(before, manifest.earlier, inputs, is_resized)
            return manifest, resumption._replace(repeated=stepped)

        exchange.together(share, self._layout.device)
        try:
            return exchange.together(assemble, self._layout.device)
        except NoRescue as problem:
            if not own.is_repeated:
                raise
            raise NoRescue(
                f"a rank may have been about to evaluate or save after step {own.step}, and that "
                f"step cannot run again ({problem})"
            ) from problem

    def load(self, own: Assignment, manifest: Manifest, rank: int) -> None:
        """Overwrites the parameters and the optimizer's state."""
        layout = self._layout
        is_reader = not own.is_broadcast or own.source == rank
        tensors = [as_bytes(it) for it in OptimizerState(layout).allocate(manifest.structure)]
        if layout.device.type == "cuda":
            # The copy runs on other streams, and must not overtake what has used this memory.
            torch.cuda.synchronize(layout.device)

        def fill(_: int, batch: Batch, data: Any) -> None:
            for index, start, length, at in batch:
                piece = data[at : at + length]
                tensors[index][start : start + length].copy_(piece, non_blocking=True)

        if is_reader:
            path, local = self._copies[own.attempt, own.step]
            self._transfer.scan(path, [len(it) for it in tensors], local.files, fill)
        for tensor in filter(len, tensors if own.is_broadcast else ()):
            dist.broadcast(tensor, own.source, layout.replica_group)
