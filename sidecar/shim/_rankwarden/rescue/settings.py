"""Notices that a rescue has lost a part of the model's state that no `state_dict` holds.

That is `requires_grad`, the modules' modes, their plain attributes and their hooks. Reading them in
each step would be slow, and some cannot be restored. So they are read for a copy, and are checked
around the first forward pass after it. One that had changed is not lost if:

- the script has given it that value again, or an item of `extra` has restored it
- the forward pass assigns it before anything reads it, as with a statistic or an auxiliary loss
- only the first forward pass had set it, as with a cache, and that now does exactly the same
"""

from __future__ import annotations

from enum import Enum
from typing import Any, Callable, Dict, Tuple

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


class Settings:
    def __init__(self, layout: Layout, read: Callable[[Any], bytes]) -> None:
        self._layout, self._attributes = layout, Attributes(layout, read)
        self._at_protect = self._latest = self._attributes.read()
        self._forwards = 0
        # What the first forward pass has set, and those of its values that the second has kept.
        self._set_by_forward: Values = {}
        self._kept: Values = {}
        # What is still to be checked.
        self._expected: Saved = {}
        self._accesses = Accesses({})
        self._read_by_script: set[Name] = set()
        self._guarded_before: Any = None

    @property
    def is_check_pending(self) -> bool:
        return bool(self._expected)

    def read(self, is_evaluating: bool) -> Saved:
        """An attribute that has not changed is left out, because it may differ between ranks."""
        now = self._attributes.read(wait_for_gpu=False)
        values = {**self._attributes.flags(not is_evaluating), **_changed(self._at_protect, now)}
        saved = {name: (it, Origin.OTHER) for name, it in values.items()}
        for name in self._set_by_forward:
            value = now.get(name, ABSENT)
            is_kept = self._kept.get(name) == value
            saved[name] = value, Origin.FIRST_FORWARD if is_kept else Origin.EACH_FORWARD
        return saved

    def expect(self, saved: Saved) -> None:
        """Call after a restore. An attribute that it has changed is kept by an item of `extra`."""
        restored = _changed(self._at_protect, self._attributes.read())
        self._expected = {name: it for name, it in saved.items() if name not in restored}
        self._watch_accesses()

    def before_first_forward(self) -> None:
        self._read_by_script = {n for n, is_write in self._accesses.stop().items() if not is_write}
        self._latest, flags = self._attributes.read(), self._attributes.flags(with_modes=True)
        now = {**flags, **self._latest}
        self._expected = {
            name: (value, origin)
            for name, (value, origin) in self._expected.items()
            if origin is Origin.EACH_FORWARD or now.get(name, ABSENT) != value
        }
        for name, value in flags.items():
            if name in self._expected:
                raise _lost(name, self._expected[name][0], value)
        self._guarded_before = self._guarded_state()
        self._watch_accesses()

    def after_forward(self) -> None:
        self._forwards += 1
        if self._forwards == 1:
            is_write_first, before = self._accesses.stop(), self._latest
            self._latest = self._attributes.read()
            self._set_by_forward = _changed(before, self._latest)
            self._check(before, is_write_first)
        elif self._forwards == 2 and self._set_by_forward:
            again = _changed(self._latest, self._attributes.read())
            self._kept = {n: it for n, it in self._set_by_forward.items() if n not in again}

    def close(self) -> None:
        self._accesses.stop()

    def _check(self, before: Values, is_write_first: dict[Name, bool]) -> None:
        has_only_cached = self._guarded_state() == self._guarded_before
        guards = self._modules_with_guards()
        for name, (value, origin) in self._expected.items():
            if origin is Origin.FIRST_FORWARD:
                is_right = has_only_cached and self._latest.get(name, ABSENT) == value
            else:
                is_guarded = any(f"{name[0]}.".startswith(f"{it}.".lstrip(".")) for it in guards)
                is_right = is_write_first.get(name, False) and name not in self._read_by_script
                is_right &= not is_guarded
            if not is_right:
                raise _lost(name, value, before.get(name, ABSENT))
        self._expected = {}

    def _modules_with_guards(self) -> list[str]:
        """What only the first forward pass sets may be a flag that guards an initialization."""
        once = (n for n, (_, origin) in self._expected.items() if origin is Origin.FIRST_FORWARD)
        return sorted({module for module, key in once if key != HOOKS})

    def _guarded_state(self) -> Any:
        if not (guards := self._modules_with_guards()):
            return None
        found = [it for name, it in self._attributes.modules().items() if name in guards]
        return sample_all(self._layout), list(map(self._attributes.read_buffers, found))

    def _watch_accesses(self) -> None:
        """A cache is compared afterwards, and needs no watching."""
        modules = self._attributes.modules() if self._expected else {}
        wanted = (n for n, (_, it) in self._expected.items() if it is not Origin.FIRST_FORWARD)
        names = (it for it in wanted if it[0] in modules and it[1] not in (HOOKS, "training"))
        self._accesses = Accesses({it: modules[it[0]] for it in names})


def _changed(before: Values, after: Values) -> Values:
    values = {**dict.fromkeys(before, ABSENT), **after}
    return {name: it for name, it in values.items() if before.get(name, ABSENT) != it}


def _lost(name: Name, value: str, now: str) -> NoRescue:
    owner, key = name
    if key == HOOKS:
        return NoRescue(
            f"the hooks of {f'`{owner}`' if owner else 'the model'} were {value}, and are {now} "
            "after the rescue; add a hook also when the script resumes past its step"
        )
    change = f"was {value}, and is {now} after the rescue" if now != value else "changes in forward"
    return NoRescue(
        f"the model's `{f'{owner}.{key}'.lstrip('.')}` {change}; set it from the step number "
        "before each step, or keep it in a buffer or in `extra`"
    )
