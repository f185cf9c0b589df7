"""Carries the training state from one attempt to the next. `rankwarden.protect` is its entry.

While the job runs, `tracker` follows its steps, and `backup` sends each rank's small state to a
rank on another node. When the attempt ends, `saving` copies this rank's step to memory. In the next
attempt, `restoring` finds the newest complete step and loads it. `session` ties these together, and
`src/launcher/rescue.rs` is the launcher's part.
"""

import sys


class NoRescue(Exception):
    """The state cannot be rescued. The message says why, as a part of a sentence."""


def warn(text: str) -> None:
    print(f"rankwarden: {text}", file=sys.stderr, flush=True)
