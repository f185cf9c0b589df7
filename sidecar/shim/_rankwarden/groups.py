"""Tells the monitor when PyTorch makes or destroys a process group."""

from __future__ import annotations

import sys

from . import flight_recorder, joining, monitor, nccl_settings
from .hooks import after, before, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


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
    # There, a batch of sends uses up a number of the group's collectives, on its own ranks only.
    if flight_recorder.torch_is_before(2, 6):
        before(c10d, "_coalescing_manager", distrust)


def _note_group(name: str, group: Any, *_: Any, **__: Any) -> None:
    monitor.current().add(name, group)


def _prepare_group(*args: Any, **options: Any) -> None:
    quietly(flight_recorder.switch_on)
    quietly(lambda: nccl_settings.note(str(args[3])))
    monitor.current().note_timeout(options["timeout"])


def _note_extension(timeout: Any) -> None:
    monitor.current().timeouts.extend(timeout)
