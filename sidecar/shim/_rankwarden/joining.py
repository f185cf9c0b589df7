"""A process that no launcher has registered registers itself when it joins a job of several."""

from __future__ import annotations

import os
import sys

from . import exit_status, monitor, rank, registry
from .files import RANK_DIR
from .hooks import after, before, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Where PyTorch's MPI backend gets its numbers from.
MPI_VARIABLES = (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))

# A forked child has its parent's.
_own: registry.Registration | None = None


def watch_pytorch(c10d: Any) -> None:
    before(c10d, "rendezvous", _before_rendezvous)
    # NCCL may load its plugin before the group is registered, but not before this call.
    before(c10d, "_new_process_group_helper", _before_group)


def _before_rendezvous(url: str, rank: int = -1, world_size: int = -1, **_: Any) -> None:
    """Ranks that wait here are seen to wait for one that never comes."""
    if url == "env://":
        rank = int(os.environ["RANK"]) if rank < 0 else rank
        world_size = int(os.environ["WORLD_SIZE"]) if world_size < 0 else world_size
    if rank >= 0 and world_size > 0:
        _join(rank, world_size)


def _before_group(world_size: int, rank: int, _: Any, backend: str, *__: Any, **kw: Any) -> None:
    if kw.get("group_desc") != "default_pg" or backend == "fake":
        return
    if backend == "mpi":
        names = next(names for names in MPI_VARIABLES if names[0] in os.environ)
        rank, world_size = (int(os.environ[name]) for name in names)
    _join(rank, world_size)


def watch_jax(distributed: Any) -> None:
    after(distributed.State, "initialize", _after_initialize)


def _after_initialize(state: Any, *_: Any, **__: Any) -> None:
    _join(state.process_id, state.num_processes)


def note_membership(is_in_job: bool) -> None:
    """A rank that has destroyed its process groups harms no other, however it then ends."""
    if _own is not None and _own.pid == os.getpid():
        _own.note("joined" if is_in_job else "destroying")


def _join(number: int, world_size: int) -> None:
    global _own
    if _own is not None and _own.pid == os.getpid():
        # Under other numbers than it has registered with, it would be named wrongly.
        if _own.numbers != (number, world_size):
            _own.note("left")
            _own.release()
        note_membership(True)
        return
    if world_size < 2 or not registry.accepts(world_size):
        if RANK_DIR in os.environ:
            registry.close()
        return
    _own = registration = registry.Registration(os.environ, number, world_size, os.getpid())
    has_own_output = registration.pipe_for(2) is not None
    quietly(lambda: _use_own_pipes(registration))
    registration.note_start(os.getpid(), has_own_output)
    registration.apply_to(os.environ)
    registry.close()
    rank.watch_process()
    monitor.current().move_to(os.environ[RANK_DIR])
    exit_status.follow(registration)
    rank.allow_reading_by(registration.inspector)


def _use_own_pipes(registration: registry.Registration) -> None:
    for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
        if (pipe := registration.pipe_for(descriptor)) is not None:
            quietly(stream.flush)
            os.dup2(pipe, descriptor)
    registration.close_pipes()
