"""Loads a rank's small state, and takes the script from `protect` to its first forward pass."""

from __future__ import annotations

from . import NoRescue, batches, timeline, warn
from .batches import Batch
from .layout import Layout
from .loaders import Positions
from .probe import sample_all
from .small_state import SmallState, Snapshot, unpack
from .timeline import BATCH, NEXT, POSITIONS, Resumption


class Resume:
    """With `same_batches`, the script's set-up draws what it drew for the interrupted epoch.

    `should_warn` is true on one rank of the job.
    """

    def __init__(
        self,
        layout: Layout,
        state: SmallState,
        resumption: Resumption,
        same_batches: bool,
        should_warn: bool,
    ) -> None:
        self._layout, self._state, self._resumption = layout, state, resumption
        self._should_warn = should_warn
        self._restored = sample_all(layout)
        self._positions: Positions | None = None
        self._expected: Batch | None = None
        state.load(resumption.at_protect)
        if not same_batches:
            return
        if record := resumption.record:
            self._positions = dict(unpack(record[NEXT][1][POSITIONS], None))
            if not state.has_stateful_loader:
                state.load(timeline.for_set_up(record, state.before_draws))
            # A rank has no sample if it failed before its GPU came to that batch.
            if BATCH in record:
                indices = [it.indices for it in self._positions.values()]
                self._expected = Batch(record[BATCH][1].get(BATCH, b""), indices)
        at_top = timeline.generators(resumption.at_protect)
        state.loaders.replay(self._positions, to_last_step=lambda: state.load(at_top))

    def at_first_forward(self, sample: Snapshot | None) -> None:
        if sample_all(self._layout) != self._restored:
            raise NoRescue(
                "the script changed the weights or the optimizer's state between the rescue and "
                "its first step, and the failed attempt may have made that change already"
            )
        self._check_data(sample)
        self._state.load_changed(self._resumption.at_forward)

    def _check_data(self, sample: Snapshot | None) -> None:
        loaders, is_stateful = self._state.loaders, self._state.has_stateful_loader
        if self._expected and sample:
            now = Batch(sample.wait().get(BATCH, b""), loaders.used_indices())
            is_same = batches.compare(self._expected, now, is_stateful, loaders.has_script_drawn)
            if (loaders.has_new_seeds or not is_same) and self._should_warn:
                warn(
                    "the batches could not be checked, or the data loader's random state has "
                    "changed in the restart. Training continues. If the script augments or samples "
                    "at random, the result is not bit for bit that of a run without the fault."
                )
        if self._positions and not is_stateful:
            batches.check_positions(self._positions.values(), loaders.positions().values())
