"""The files of a node's rescue folder, which is in memory and private to the job's user.

attempt-K/request.json       from the launcher: save now. Without it, nothing of K is restored
attempt-K/leaving            from the launcher: this node is ending, so stop but make no copy
attempt-K/PID.state          to the launcher: `armed`, `saving` with a count, or `done`
attempt-K/outcome.json       to the launcher: where attempt K has resumed, and why
attempt-K/discarded          why the state that K restored must not be used again
attempt-K/RANK.calls         one byte for each call of `protect`
attempt-K/RANK.records       a rank's `Notes`
attempt-K/copy-STEP-SHARD-RANK/   a `Manifest` and its data; named `partial-…` until it is whole
"""

from __future__ import annotations

import fcntl
import json
import os
import pickle
import shutil
import threading
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from . import NoRescue
from .optimizer_state import Structure
from .settings_check import Saved
from .timeline import Record

# A state that has been restored in this many attempts without a finished step is not used again.
USES = 2


class Request(NamedTuple):
    is_planned: bool = False
    distrusted_ranks: tuple[int, ...] = ()
    refusal: str | None = None


class Notes(NamedTuple):
    # The last step that the rank has finished.
    reached: int | None
    records: dict[int, dict[int, Record]]
    # Why it has made no copy.
    problem: str | None
    # Those at `reached`, if it has left the copy to another rank.
    settings: Saved | None = None


class Manifest(NamedTuple):
    step: int
    rank: int
    world_size: int
    signature: str
    structure: Structure
    # The type and the size in bytes of each tensor.
    tensors: list[tuple[str, int]]
    files: int
    checksums: list[int]
    record: Record
    # That of the step before, or else why this step cannot be repeated.
    earlier: Record | str
    inputs: set[str]
    settings: Saved
    gradient_order: list[int]
    attachment: Any


class AttemptFolder:
    def __init__(self, root: Path, attempt: int) -> None:
        self.root, self.attempt, self.path = root, attempt, root / f"attempt-{attempt}"

    def create(self) -> None:
        for folder in (self.root, self.path):
            folder.mkdir(mode=0o700, exist_ok=True)

    def earlier(self) -> list[AttemptFolder]:
        """Those whose copies may be restored in this attempt, newest first."""
        return [AttemptFolder(self.root, self.attempt - age) for age in range(1, USES + 1)]

    def _outcome(self) -> Any:
        return json.loads((self.path / "outcome.json").read_bytes())

    def was_restored(self) -> bool:
        try:
            return self._outcome()["reason"] is None
        except (OSError, ValueError):
            return False

    def discarded_for(self) -> str | None:
        try:
            return (self.path / "discarded").read_text()
        except OSError:
            return None

    def discard(self, reason: str) -> None:
        """Other ranks may still be loading the copy, so it is the next attempt that removes it."""
        self.replace("discarded", reason.encode())
        self.replace("outcome.json", json.dumps({**self._outcome(), "is_discarded": True}).encode())

    def remove_earlier(self) -> None:
        for folder in self.root.glob("attempt-*"):
            if folder != self.path:
                shutil.rmtree(folder, ignore_errors=True)

    def count_call(self, rank: int) -> int:
        with open(self.path / f"{rank}.calls", "ab") as calls:
            calls.write(b".")
            return calls.tell()

    def request(self) -> Request | None:
        try:
            found = json.loads((self.path / "request.json").read_bytes())
        except (OSError, ValueError):
            return None
        return Request(found["is_planned"], tuple(found["distrusted_ranks"]), found["refusal"])

    def is_leaving(self) -> bool:
        return (self.path / "leaving").exists()

    def replace(self, name: str, data: bytes) -> None:
        new = self.path / f"{name}.{threading.get_native_id()}.new"
        new.write_bytes(data)
        new.replace(self.path / name)

    def store(self, name: str, value: object) -> None:
        data = pickle.dumps(value, protocol=4)
        self.replace(name, zlib.crc32(data).to_bytes(4, "little") + data)

    def copies(self, step: int | str = "*", shard: int | str = "*") -> list[Path]:
        return sorted(self.path.glob(f"copy-{step}-{shard}-*"))

    def notes(self) -> Iterator[tuple[int, Notes]]:
        for file in sorted(self.path.glob("*.records")):
            try:
                yield int(file.stem), load(file)
            except NoRescue as error:
                yield int(file.stem), Notes(None, {}, str(error))


def load(file: Path) -> Any:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise NoRescue(f"the file {file.name} cannot be read: {error.strerror}") from error
    if not data[4:] or zlib.crc32(data[4:]).to_bytes(4, "little") != data[:4]:
        raise NoRescue(f"the file {file.name} is corrupted")
    return pickle.loads(data[4:])


@contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[bool]:
    """Gives whether this process has the folder's lock."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            yield False
        else:
            yield True
    finally:
        # A forked child may have the descriptor too.
        fcntl.flock(handle, fcntl.LOCK_UN)
        os.close(handle)
