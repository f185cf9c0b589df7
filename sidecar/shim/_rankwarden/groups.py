"""Tells the monitor when PyTorch makes or destroys a process group."""

from __future__ import annotations

import os
import sys

from . import flight_recorder, joining, monitor, nccl_settings
from .hooks import after, before, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
# Called before the default group is destroyed, or any group is aborted.
before_end: list[Callable[[], None]] = []


def watch_groups(c10d: Any) -> None:
    import functools

    destroy = c10d.destroy_process_group

    def note_destroying(caller: Any, group: Any = None) -> None:
        if group is None or group is c10d.GroupMember.WORLD:
            joining.note_membership(False)
            monitor.existing().note_destroying(caller)

    def distrust(group: Any = None, *_: Any, **__: Any) -> None:
        monitor.current().distrust(group or c10d.GroupMember.WORLD)

    @functools.wraps(destroy)
    def destroy_and_tell(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe().f_back
        if [*args, *kwargs.values(), None][0] in (None, c10d.GroupMember.WORLD):
            _note_end()
        quietly(lambda: monitor.existing().note_group_ending())
        quietly(lambda: note_destroying(caller, *args, **kwargs))
        try:
            return destroy(*args, **kwargs)
        finally:
            quietly(lambda: note_destroying(None))

    after(c10d, "_register_process_group", _note_group)
    c10d.destroy_process_group = destroy_and_tell
    before(c10d, "_new_process_group_helper", _prepare_group)
    before(c10d, "_add_ephemeral_timeout_for_all_pgs", _note_extension)
    before(c10d, "_abort_process_group", lambda *_, **__: monitor.current().note_group_ending())
    before(c10d, "_abort_process_group", lambda *_, **__: _note_end())
    # There, a batch of sends uses up a number of the group's collectives, on its own ranks only.
    if flight_recorder.torch_is_before(2, 6):
        before(c10d, "_coalescing_manager", distrust)


def _note_group(name: str, group: Any, *_: Any, **__: Any) -> None:
    monitor.current().add(name, group)


def _note_end() -> None:
    for action in before_end:
        quietly(action)


def _prepare_group(*args: Any, **options: Any) -> None:
    # On an error, 1 aborts NCCL before it ends the process, and 3 only ends the process. An abort
    # would let a queued optimizer step overwrite the state that is to be rescued.
    if "rankwarden" in sys.modules and os.environ.get(ERROR_HANDLING) == "1":
        os.environ[ERROR_HANDLING] = "3"
    quietly(flight_recorder.switch_on)
    quietly(lambda: nccl_settings.note(str(args[3])))
    monitor.current().note_timeout(options["timeout"])


def _note_extension(timeout: Any) -> None:
    monitor.current().timeouts.extend(timeout)
