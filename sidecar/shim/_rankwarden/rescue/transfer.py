"""Moves tensors to and from files, in batches with checksums, on several threads.

All that it needs is made ahead of time. While a kernel is stuck, allocating pinned memory can
block, and an interpreter that is exiting starts no thread.
"""

from __future__ import annotations

import ctypes
import math
import os
import queue
import threading
import time
import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator, List, Sequence, Tuple

import torch

from .. import gpu
from ..files import name_thread
from . import NoRescue
from .layout import memory_of

BATCH_BYTES = 4 << 20
# Every element type fits at such an offset.
ALIGNMENT = 16
MAX_THREADS = 16
# CUDA maps streams onto eight hardware queues, and a queue may be held up by a stuck stream.
STREAMS = 8
STREAM_ANSWERS_WITHIN = 0.05
GPU_ANSWERS_WITHIN = 3.0
NON_BLOCKING = 1

# Of a tensor: its index, the start and the length of a piece, and the piece's place in its batch.
Batch = List[Tuple[int, int, int, int]]


def batches(sizes: Sequence[int]) -> list[Batch]:
    found: list[Batch] = []
    used = BATCH_BYTES
    for index, size in enumerate(sizes):
        start = 0
        while start < size:
            if used == BATCH_BYTES:
                found.append([])
                used = 0
            length = min(size - start, BATCH_BYTES - used)
            found[-1].append((index, start, length, used))
            start, used = start + length, used + length + -length % ALIGNMENT
    return found


class Transfer:
    def __init__(self, device: Any, expected_bytes: int) -> None:
        self._device, self._is_gpu = device, device.type == "cuda"
        wanted = math.ceil(expected_bytes / BATCH_BYTES)
        self.threads = max(1, min(wanted, MAX_THREADS, len(os.sched_getaffinity(0))))
        self._staging = [self._allocate(BATCH_BYTES) for _ in range(self.threads + 1)]
        self._all_streams = [self._new_stream() for _ in range(STREAMS * self._is_gpu)]
        self._streams = self._all_streams
        self._probe = torch.zeros(1, dtype=torch.uint8, device=device), self._allocate(1)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        for _ in range(self.threads):
            threading.Thread(target=self._work, name="rankwarden", daemon=True).start()

    def _allocate(self, size: int) -> Any:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._is_gpu)

    def _new_stream(self) -> Any:
        """PyTorch's own come from a small pool, which NCCL's are from too."""
        handle = ctypes.c_void_p()
        with torch.cuda.device(self._device):
            torch.cuda.current_stream().query()  # makes the context current
            if gpu.driver().cuStreamCreate(ctypes.byref(handle), NON_BLOCKING):
                raise NoRescue("CUDA cannot create a stream")
        return torch.cuda.ExternalStream(handle.value, self._device)

    def prepare_thread(self) -> None:
        # The launcher does not count the work of a thread with this name as the rank's.
        name_thread("rankwarden")
        if self._is_gpu:
            torch.cuda.set_device(self._device)
            gpu.relax_capture_mode()

    def _work(self) -> None:
        self.prepare_thread()
        while job := self._jobs.get():
            job()

    def close(self) -> None:
        for _ in range(self.threads):
            self._jobs.put(None)

    def find_free_streams(self) -> None:
        """From now on, uses only the streams that get their work done."""
        source, target = self._probe
        for stream in self._all_streams:
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        began = time.monotonic()
        while self._is_gpu:
            self._streams = [it for it in self._all_streams if it.query()]
            waited = time.monotonic() - began
            if len(self._streams) >= (1 if waited > STREAM_ANSWERS_WITHIN else STREAMS):
                return
            if waited > GPU_ANSWERS_WITHIN:
                raise NoRescue("its GPU does not answer")
            time.sleep(0.001)

    def side_stream(self, number: int = 0) -> ContextManager[Any]:
        if not self._is_gpu:
            return nullcontext()
        stream: ContextManager[Any] = torch.cuda.stream(self._streams[number % len(self._streams)])
        return stream

    def _finish(self) -> None:
        if self._is_gpu:
            torch.cuda.current_stream(self._device).synchronize()

    def read(self, data: Any) -> bytes:
        """The bytes of a flat tensor, without waiting for the work that is queued on the GPU."""
        staging, pieces = self._staging[-1], []
        with self.side_stream():
            for piece in data.split(BATCH_BYTES):
                staging[: len(piece)].copy_(piece, non_blocking=True)
                self._finish()
                pieces.append(bytes(memory_of(staging)[: len(piece)]))
        return b"".join(pieces)

    def write(self, tensors: list[Any], folder: Path, check: Callable[[], None]) -> list[int]:
        """Returns the batches' checksums. `check` is called while they progress, and may raise."""
        parts = batches([len(it) for it in tensors])
        checksums = [0] * len(parts)

        def write_part(part: int, staging: Any) -> Iterator[None]:
            with open(folder / f"data-{part}", "wb", buffering=0) as file:
                for number in range(part, len(parts), self.threads):
                    # Padding is part of the checksum, which replicas must agree on.
                    data = memory_of(staging)[: _length(parts[number])]
                    for index, start, length, at in parts[number]:
                        piece = tensors[index][start : start + length]
                        staging[at : at + length].copy_(piece, non_blocking=True)
                        padding = min(-length % ALIGNMENT, len(data) - at - length)
                        data[at + length : at + length + padding] = bytes(padding)
                    self._finish()
                    checksums[number] = zlib.crc32(data)
                    if file.write(data) != len(data):
                        raise NoRescue("the memory for its copy ran out")
                    yield

        self._in_parallel(write_part, self.threads, check)
        return checksums

    def scan(
        self,
        folder: Path,
        sizes: list[int],
        files: int,
        use: Callable[[int, Batch, Any], None],
    ) -> None:
        """Reads the batches that `write` has put into so many files, and calls `use` with each."""
        parts = batches(sizes)

        def read_part(part: int, staging: Any) -> Iterator[None]:
            with open(folder / f"data-{part}", "rb", buffering=0) as file:
                for number in range(part, len(parts), files):
                    data = staging[: _length(parts[number])]
                    if file.readinto(memory_of(data)) != len(data):
                        raise NoRescue("the copy is cut short")
                    use(number, parts[number], data)
                    self._finish()
                    yield

        self._in_parallel(read_part, files, lambda: None)

    def _in_parallel(
        self, work: Callable[[int, Any], Iterator[None]], parts: int, check: Callable[[], None]
    ) -> None:
        results: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        cancelled, progress = threading.Event(), threading.Event()

        def run(thread: int) -> None:
            try:
                with self.side_stream(thread):
                    for part in range(thread, parts, self.threads):
                        for _ in work(part, self._staging[thread]):
                            progress.set()
                            if cancelled.is_set():
                                raise NoRescue("the copy was given up")
                results.put(None)
            except Exception as error:
                results.put(error)

        for thread in range(self.threads):
            self._jobs.put(lambda thread=thread: run(thread))  # type: ignore[misc]
        errors: list[BaseException | None] = []
        moved_at = time.monotonic()
        while len(errors) < self.threads:
            try:
                errors.append(results.get(timeout=0.05))
            except queue.Empty:
                pass
            if progress.is_set():
                progress.clear()
                moved_at = time.monotonic()
            try:
                if self._is_gpu and time.monotonic() - moved_at > GPU_ANSWERS_WITHIN:
                    raise NoRescue("its GPU does not answer")
                check()
            except NoRescue:
                cancelled.set()
                raise
        for error in filter(None, errors):
            raise error


def _length(batch: Batch) -> int:
    _, _, length, at = batch[-1]
    return at + length
