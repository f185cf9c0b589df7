"""Raises if a rescue has lost a setting of the model. One that had changed is not lost if:

- the script has given it that value again
- the forward pass assigns it before anything reads it, as with a statistic or an auxiliary loss
- only the first forward pass had set it, as with a cache, and that now does exactly the same
- it is a helper's, and the forward pass does not read it, as with what saving adds to a config
"""

from __future__ import annotations

from enum import Enum
from typing import Any, Dict, Tuple

from . import NoRescue
from .accesses import Accesses
from .attributes import ABSENT, HOOKS, Attributes, Name, Values
from .layout import Layout
from .probe import sample_all


class Origin(Enum):
    """What had given an attribute its value."""

    OTHER = 0
    FIRST_FORWARD = 1
    # An equal value proves nothing here, because the interrupted step may have changed it.
    EACH_FORWARD = 2


Saved = Dict[Name, Tuple[str, Origin]]


class SettingsCheck:
    """Lasts from the restore until the first forward pass has ended."""

    def __init__(self, layout: Layout, attributes: Attributes, expected: Saved) -> None:
        self._layout, self._attributes, self._expected = layout, attributes, expected
        self._read_by_script: set[Name] = set()
        self._guarded_before: Any = None
        self._accesses = self._watch_accesses()

    def before_forward(self, values: Values) -> None:
        self._read_by_script = {n for n, is_write in self._accesses.stop().items() if not is_write}
        flags = self._attributes.flags(with_modes=True)
        now = {**flags, **values}
        self._expected = {
            name: (value, origin)
            for name, (value, origin) in self._expected.items()
            if origin is Origin.EACH_FORWARD or now.get(name, ABSENT) != value
        }
        for name, value in flags.items():
            if name in self._expected:
                raise _lost(name, self._expected[name][0], value)
        self._guarded_before = self._guarded_state()
        self._accesses = self._watch_accesses()

    def after_forward(self, before: Values, after: Values) -> None:
        is_write_first = self._accesses.stop()
        has_only_cached = self._guarded_state() == self._guarded_before
        guards, helpers = self._owners_of_guards(), self._attributes.helpers()
        for name, (value, origin) in self._expected.items():
            if origin is Origin.FIRST_FORWARD:
                is_right = has_only_cached and after.get(name, ABSENT) == value
            elif name in self._read_by_script:
                is_right = False
            elif name in is_write_first:
                is_guarded = any(f"{name[0]}.".startswith(f"{it}.".lstrip(".")) for it in guards)
                is_right = is_write_first[name] and not is_guarded
            else:
                is_right = name[0] in helpers
            if not is_right:
                raise _lost(name, value, before.get(name, ABSENT))

    def close(self) -> None:
        self._accesses.stop()

    def _owners_of_guards(self) -> set[str]:
        """What only the first forward pass sets may be a flag that guards an initialization."""
        once = (n for n, (_, origin) in self._expected.items() if origin is Origin.FIRST_FORWARD)
        return {owner for owner, key in once if key != HOOKS}

    def _guarded_state(self) -> Any:
        if not (guards := self._owners_of_guards()):
            return None
        found = [it for name, it in self._attributes.modules().items() if name in guards]
        return sample_all(self._layout), list(map(self._attributes.read_buffers, found))

    def _watch_accesses(self) -> Accesses:
        """A cache is compared afterwards, and needs no watching."""
        owners = {**self._attributes.modules(), **self._attributes.helpers()}
        wanted = (n for n, (_, it) in self._expected.items() if it is not Origin.FIRST_FORWARD)
        names = (it for it in wanted if it[0] in owners and it[1] not in (HOOKS, "training"))
        return Accesses({it: owners[it[0]] for it in names})


def _lost(name: Name, value: str, now: str) -> NoRescue:
    owner, key = name
    if key == HOOKS:
        return NoRescue(
            f"the hooks of {f'`{owner}`' if owner else 'the model'} were {value}, and are {now} "
            "after the rescue; add a hook also when the script resumes past its step"
        )
    change = f"was {value}, and is {now} after the rescue" if now != value else "changes in forward"
    return NoRescue(
        f"the model's `{f'{owner}.{key}'.lstrip('.')}` {change}; keep it in a persistent buffer "
        "or in `extra`, set it before each step, or, if it is a cache, fill it before protect"
    )
