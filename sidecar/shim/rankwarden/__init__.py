"""Lets a training script work with rankwarden. Without rankwarden, every call does nothing.

done = load_my_checkpoint()
run = rankwarden.protect(model, optimizer, extra={"scheduler": scheduler}, step=done)
for step in range(run.step, total_steps):
    ...
"""

from __future__ import annotations

import operator
import os
import sys
from contextlib import contextmanager, suppress
from datetime import timedelta
from types import FrameType
from typing import Any, Iterator, Mapping, NamedTuple, Protocol, Sequence

__all__ = ["Run", "Stateful", "phase", "protect", "step"]

_phase = ""


class Stateful(Protocol):
    """Such as a scheduler, a GradScaler or a stateful data loader."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class Run(NamedTuple):
    """Where the training loop is to begin."""

    step: int
    """The number of optimizer steps that the loop is to skip, because they are finished."""
    is_rescued: bool
    """Whether `protect` has restored a state that is newer than the script's own."""


def protect(
    model: Any,
    optimizer: Any,
    *,
    extra: Mapping[str, Stateful] | None = None,
    step: int | None = None,
    same_batches: bool = True,
) -> Run:
    """Keeps the training state across restarts, and restores it if it is newer than `step`.

    Call it on every rank, after loading the checkpoint and just before the training loop. `model`
    is what the loop calls, with DDP or FSDP2 applied. `extra` holds all other state that the loop
    changes. `step` is the number of optimizer steps in the loaded checkpoint.

    A rescued state is used only if the loop goes on with the batch at which it stopped. Pass
    `same_batches=False` if any batch will do, as for an endless stream of random samples.

    A set-up that is not supported gets a warning, and trains as it would without this call.
    """
    frame = sys._getframe(1)
    place = f"{os.path.basename(frame.f_code.co_filename)} {frame.f_code.co_name}"
    started = _start(model, optimizer, extra or {}, step, place, frame, same_batches)
    return Run(started.step, started.is_rescued) if started else Run(step or 0, False)


def _start(
    model: Any,
    optimizer: Any,
    extra: Mapping[str, Any],
    step: int | None,
    place: str,
    frame: FrameType | None = None,
    same_batches: bool = True,
    trainer: tuple[Any, Sequence[Any]] | None = None,
) -> Any:
    """The work is done by the launcher's own code, which always matches its version."""
    step = None if step is None else operator.index(step)
    if step and step < 0:
        raise ValueError(f"step is {step}, but must be the number of finished steps")
    if "_rankwarden" not in sys.modules:
        return None
    if not os.environ.get("RANKWARDEN_RESCUE_DIR"):
        _warn("that needs `rankwarden run`, `rankwarden watch` or an NcclJob")
        return None
    if tuple(map(int, sys.modules["torch"].__version__.split(".")[:2])) < (2, 6):
        _warn("that needs PyTorch 2.6 or later")
        return None
    from _rankwarden.rescue import start

    return start.protect(model, optimizer, extra, step, place, frame, same_batches, trainer)


def _warn(reason: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"rankwarden: training state will not be rescued: {reason}", file=sys.stderr)


def step(number: int) -> None:
    """Tells rankwarden the number of the last finished step. `protect` does this by itself."""
    _hint("step", str(operator.index(number)))


@contextmanager
def phase(name: str, timeout: timedelta | float | str | None = None) -> Iterator[None]:
    """Marks a part of the script in which other ranks may wait for this one.

    `timeout` is how long that may last: seconds, a timedelta, or text such as "20m". Without it,
    the rank counts as working. It can also decorate a function.
    """
    global _phase
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if isinstance(timeout, (int, float)):
        if timeout <= 0:
            raise ValueError(f"the timeout of the phase {name!r} is not positive")
        timeout = f"{max(1, round(1000 * timeout))}ms"
    outer, _phase = _phase, f"{name} {timeout}" if timeout else name
    _hint("phase", _phase)
    try:
        yield
    finally:
        _phase = outer
        _hint("phase", outer)


def _hint(name: str, text: str) -> None:
    if folder := os.environ.get("RANKWARDEN_RANK_DIR"):
        with suppress(OSError), open(os.path.join(folder, name), "w", errors="replace") as file:
            file.write(text)
