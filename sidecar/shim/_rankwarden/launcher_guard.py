"""Refuses to start a launcher as one of several ranks, where each copy would run the whole job.

That happens when the command is a shell script that calls torchrun. The first Python of a rank
takes the variable away, so a trainer may start launchers of its own.
"""

from __future__ import annotations

import os
import sys

from .hooks import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

VARIABLE = "RANKWARDEN_REFUSE_LAUNCHER"
ENTRY_POINTS = {
    "torch.distributed.launcher.api": "launch_agent",
    "deepspeed.launcher.runner": "main",
}


def install() -> None:
    if os.environ.pop(VARIABLE, None):
        for module, function in ENTRY_POINTS.items():
            after_import(module, lambda it, name=function: setattr(it, name, _refuse))  # type: ignore[misc]


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    sys.exit(
        "Error: the command starts a launcher in each rank, which would run the job several times. "
        "To run it once, set commandIsLauncher: true or RANKWARDEN_COMMAND_IS_LAUNCHER=true."
    )
