"""Copies the step that this rank holds into the rescue folder, once for each shard and node."""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

from . import NoRescue, memory
from .folder import AttemptFolder, Manifest, Notes, Request, locked
from .layout import as_bytes, local, own_rank, world_size
from .repeating import check_independent_of_loss
from .settings_check import Saved
from .timeline import (
    NEXT,
    PAUSED,
    STEPPED,
    Record,
    check_next,
    check_not_paused,
    check_weights,
    check_weights_settled,
)
from .tracker import Step, Tracker
from .transfer import Transfer

POLL_SECONDS = 0.002
HEARTBEAT_SECONDS = 0.1
# Another rank's partial copy that has not grown for this long is abandoned.
ABANDONED_SECONDS = 2.0


class _Moved(Exception):
    """The device has gone on to the next step."""


class Save:
    """One try. The training thread waits at its next forward pass meanwhile."""

    def __init__(
        self,
        tracker: Tracker,
        transfer: Transfer,
        folder: AttemptFolder,
        request: Request,
        seconds: float,
    ) -> None:
        self._tracker, self._transfer, self._folder = tracker, transfer, folder
        self._request, self._seconds = request, seconds
        self._began = time.monotonic()
        self._beats, self._beat_at = 0, 0.0
        self._rank, self._world_size = own_rank(), world_size()
        # Set by the session: whether the training thread can make no further step,
        self.is_host_still: Callable[[], bool] = lambda: False
        # whether this step was finished before any communicator can have been aborted,
        self.is_trusted: Callable[[int], bool] = lambda _: True
        # the bytes that were free while all ranks trained,
        self.room_in_training: list[int] = []
        # and the rest of a manifest.
        self.signature: Callable[[], str] = str
        self.gradient_order: list[int] = []
        self.attachment: Callable[[], Any] = lambda: None
        # Once it is, the training thread must not begin another optimizer step.
        self.has_chosen = False
        self._settings: dict[int, Saved] = {}

    def run(self) -> None:
        # A later failure, or a kill, must not lose the records.
        self._write_notes("it did not finish its copy")
        problem = None
        try:
            self._beat()
            self._copy_held_step()
            self._wait_for_backup()
        except NoRescue as error:
            problem = str(error)
        except Exception as error:  # such as a CUDA error, whose text may be long
            problem = (
                f"its copy failed with {type(error).__name__}: {str(error).splitlines()[0]:.100}"
            )
        self._write_notes(problem)

    def _write_notes(self, problem: str | None) -> None:
        tracker = self._tracker
        # After a CUDA error no event can be queried, but what was read before it is still good.
        with suppress(RuntimeError):
            tracker.poll()
        step = tracker.finished
        notes = Notes(step, tracker.records(), problem, self._settings.get(step))
        self._folder.store(f"{self._rank}.records", notes)

    def _beat(self) -> None:
        """Keeps the launcher waiting, until the deadline."""
        now = time.monotonic()
        if now - self._began > self._seconds:
            raise NoRescue(f"its copy took over {self._seconds:g} s (RANKWARDEN_RESCUE_TIMEOUT)")
        if now - self._beat_at > HEARTBEAT_SECONDS:
            self._beats, self._beat_at = self._beats + 1, now
            self._folder.replace(f"{os.getpid()}.state", b"saving %d" % self._beats)

    def _wait(self) -> None:
        self._beat()
        time.sleep(POLL_SECONDS)

    def _copy_held_step(self) -> None:
        if self._request.refusal:
            raise NoRescue(self._request.refusal)
        if self._rank in self._request.distrusted_ranks:
            raise NoRescue("its GPU is not trusted")
        self._transfer.find_free_streams()
        while True:
            with suppress(_Moved):
                return self._copy(self._choose_step())

    def _wait_for_backup(self) -> None:
        """The other rank may be slower to begin the next step, and its pod may be ending."""
        tracker, backup = self._tracker, self._tracker.backup
        while backup and backup.is_due(tracker.finished):
            if tracker.is_stuck(is_patient=self._request.is_planned):
                return
            self._wait()
            tracker.poll()

    def _choose_step(self) -> int:
        """Waits until the rank has stopped moving. After a fault, a whole replica need not."""
        tracker = self._tracker
        is_urgent = not self._request.is_planned and tracker.layout.shards == 1
        while True:
            with tracker.lock:
                held = tracker.held_step()
                step = tracker.steps.get(held) if held is not None else None
                is_complete = step is not None and NEXT in step.record()
                is_still = self.is_host_still() and tracker.finished == tracker.step
                # One batch may take far longer than the others.
                is_loading = step is not None and not step.points.keys() & {NEXT, PAUSED}
                is_stuck = tracker.is_stuck(is_patient=self._request.is_planned and is_loading)
                if is_stuck or is_still and is_complete or is_urgent and is_complete:
                    self.has_chosen = True
                    break
            self._wait()
        if held is None:
            raise NoRescue("it stopped in the middle of an optimizer step")
        if held == tracker.first:
            raise NoRescue("it had not finished a step")
        if not self.is_trusted(held):
            raise NoRescue("NCCL may have been aborted before its last step")
        return held

    def _check_staying(self) -> None:
        if self._folder.is_leaving():
            raise NoRescue("its node is ending")

    def _copy(self, number: int) -> None:
        self._check_staying()
        tracker = self._tracker
        with tracker.lock:
            self._check_held(number)
            step = tracker.steps[number]
            earlier = step.host_values
            structure, tensors = tracker.optimizer_state.describe(earlier)
        record, before = self._records(number)
        signature = self.signature()
        data = [as_bytes(it) for it in tensors]
        partial = self._claim(number, sum(map(len, data)))
        if partial is None:
            self._settings[number] = self._read_settings()
            return
        try:
            checksums = self._transfer.write(data, partial, lambda: self._check_progress(partial))
            self._check_held(number)
            types = [str(local(it).dtype)[len("torch.") :] for it in tensors]
            manifest = Manifest(
                step=number,
                rank=self._rank,
                world_size=self._world_size,
                signature=signature,
                structure=structure,
                tensors=list(zip(types, map(len, data))),
                files=self._transfer.threads,
                checksums=checksums,
                record=record,
                earlier=before,
                inputs=tracker.inputs,
                settings=self._read_settings(),
                gradient_order=self.gradient_order,
                attachment=self.attachment(),
            )
            self._folder.store(f"{partial.name}/manifest", manifest)
            shard = tracker.layout.shard
            partial.rename(self._folder.path / f"copy-{number}-{shard}-{self._rank}")
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _read_settings(self) -> Saved:
        return self._tracker.settings.read(is_evaluating=not self._tracker.is_in_training_mode())

    def _check_held(self, number: int) -> None:
        if self._tracker.held_step() != number:
            raise _Moved

    def _records(self, number: int) -> tuple[Record, Record | str]:
        """A manifest's `record` and `earlier`."""
        tracker = self._tracker
        step, before = tracker.steps[number], tracker.steps.get(number - 1, Step())
        record, samples = step.record(), step.taken_samples()
        weights = self._transfer.read(tracker.probe.current())
        self._check_held(number)
        if STEPPED not in record or NEXT in step.points and NEXT not in record:
            raise NoRescue("it stopped before its last step was recorded")
        check_weights(weights, samples)
        earlier = self._earlier_record(step, before)
        if NEXT in record:
            check_next(record, tracker.steps[number + 1].record())
        elif isinstance(earlier, str):
            raise NoRescue(f"it stopped after a step that cannot run again, because {earlier}")
        return record, earlier

    def _earlier_record(self, step: Step, before: Step) -> Record | str:
        record = before.record()
        try:
            check_not_paused(record)
            if NEXT not in record or STEPPED not in record:
                raise NoRescue("the step before was not recorded")
            check_weights_settled(before.taken_samples())
            check_weights_settled(step.taken_samples())
            if not self._tracker.is_told_of_ends:
                check_independent_of_loss(self._tracker.state, record, self._tracker.inputs)
        except NoRescue as problem:
            return str(problem)
        return record

    def _claim(self, step: int, size: int) -> Path | None:
        """Makes the folder for this rank's copy. None once another rank here has made that copy."""
        folder, shard = self._folder, self._tracker.layout.shard
        while True:
            with locked(folder.path, wait=False) as is_ours:
                if folder.copies(step, shard):
                    return None
                if is_ours:
                    partials = list(filter(_is_growing, folder.path.glob("partial-*")))
                    if not any(it.name.startswith(f"partial-{step}-{shard}-") for it in partials):
                        self._check_room(size, partials)
                        partial = folder.path / f"partial-{step}-{shard}-{self._rank}-{size}"
                        partial.mkdir()
                        return partial
            self._wait()

    def _check_room(self, size: int, partials: list[Path]) -> None:
        # This rank has made a step since, so the copy that it started from is outdated.
        self._folder.remove_earlier()
        ranks_here = len(list(self._folder.path.glob("*.calls")))
        copied = sum(map(_written, [*self._folder.path.glob("copy-*"), *partials]))
        room = min([memory.room(self._folder.path), *(it - copied for it in self.room_in_training)])
        room -= sum(map(_unwritten, partials)) + ranks_here * memory.start_up_peak()
        if size > room:
            raise NoRescue(
                f"its copy needs {size >> 20} MiB of memory in {self._folder.root.parent}, and "
                f"{max(room, 0) >> 20} MiB can be spared"
            )

    def _check_progress(self, partial: Path) -> None:
        self._beat()
        self._check_staying()
        os.utime(partial)
        if not memory.room(partial):
            raise NoRescue("memory ran short during its copy")


def _is_growing(partial: Path) -> bool:
    """Removes it if not."""
    with suppress(FileNotFoundError):
        if abs(time.time() - partial.stat().st_mtime) < ABANDONED_SECONDS:
            return True
    shutil.rmtree(partial, ignore_errors=True)
    return False


def _unwritten(partial: Path) -> int:
    return max(0, int(partial.name.rpartition("-")[2]) - _written(partial))


def _written(copy: Path) -> int:
    with suppress(FileNotFoundError):
        return sum(it.stat().st_size for it in copy.iterdir())
    return 0
