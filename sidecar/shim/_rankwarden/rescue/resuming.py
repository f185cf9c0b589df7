"""Loads a rank's small state, and takes the script from `protect` to its first forward pass."""

from __future__ import annotations

from . import batches, timeline, warn
from .batches import Batch
from .loaders import Positions
from .small_state import SmallState, Snapshot, unpack
from .timeline import BATCH, NEXT, POSITIONS, Resumption


class Resume:
    """With `same_batches`, the script's set-up draws what it drew for the interrupted epoch.

    `should_warn` is true on one rank of the job.
    """

    def __init__(
        self, state: SmallState, resumption: Resumption, same_batches: bool, should_warn: bool
    ) -> None:
        self._state, self._resumption, self._should_warn = state, resumption, should_warn
        self._expected: Batch | None = None
        state.load(resumption.at_protect)
        if not same_batches:
            return
        positions: Positions | None = None
        if record := resumption.record:
            positions = dict(unpack(record[NEXT][1][POSITIONS], None))
            if not state.has_stateful_loader:
                state.load(timeline.for_set_up(record, state.before_draws))
            # A rank that was killed has no sample. The others have theirs.
            if BATCH in record:
                indices = [it.indices for it in positions.values()]
                self._expected = Batch(record[BATCH][1].get(BATCH, b""), indices)
        at_top = timeline.generators(resumption.at_protect)
        state.loaders.replay(positions, to_last_step=lambda: state.load(at_top))

    def at_first_forward(self, sample: Snapshot | None) -> None:
        state, loaders = self._state, self._state.loaders
        if self._expected and sample:
            now = Batch(sample.wait().get(BATCH, b""), loaders.used_indices())
            is_same = batches.compare(
                self._expected, now, state.has_stateful_loader, loaders.has_script_drawn
            )
            if (loaders.has_new_seeds or not is_same) and self._should_warn:
                warn(
                    "the data loader's random state may have changed in the restart. Training "
                    "continues. If the loader augments or samples at random, the result is not "
                    "bit for bit that of a run without the fault."
                )
        state.load_changed(self._resumption.at_forward)
