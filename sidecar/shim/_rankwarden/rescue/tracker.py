"""Follows the steps of a training loop, and knows which one the device holds.

The host runs ahead of a GPU. So each step has two CUDA events, around the optimizer's work.
The GPU holds step N while N's second has completed and N+1's first has not.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import Any, Callable

import torch

from . import NoRescue, batches
from .backup import Backup
from .call_sites import CallSites
from .layout import Layout, own_rank
from .optimizer_state import HostValues, OptimizerState
from .probe import Probe
from .repeating import RepeatedStep
from .settings import Settings
from .small_state import SmallState, Snapshot
from .timeline import BATCH, FORWARD, NEXT, PAUSED, POSITIONS, STEPPED, Record, changed

# Ranks stop at most one step apart, and repeating a step needs the one before.
KEPT_STEPS = 2
# A rank that has not moved for two of its steps is stuck. That time is kept within these bounds.
SHORTEST_PATIENCE, LONGEST_PATIENCE = 0.5, 15.0


class Step:
    def __init__(self) -> None:
        self.points: dict[str, tuple[int, Snapshot]] = {}
        self.forwards = 0
        self.has_begun = self.ends_epoch = False
        # Whether an evaluation came after it, and whether it is to have no NEXT.
        self.was_evaluated = self.is_next_unknown = False
        self.began: Any = None
        self.ended: Any = None
        self.host_values: HostValues | None = None
        # By point: a sample of the weights, which only the next step may change, and its event.
        self.samples: dict[str, tuple[Any, Any]] = {}

    def taken_samples(self) -> dict[str, bytes]:
        samples = list(self.samples.items())
        return {point: Probe.read(it) for point, (it, event) in samples if _is_done(event)}

    def record(self) -> Record:
        ready = {point: (n, it.values()) for point, (n, it) in list(self.points.items())}
        return {point: (n, values) for point, (n, values) in ready.items() if values is not None}


class Tracker:
    """The training thread calls the hooks. Any thread may call the rest."""

    def __init__(
        self,
        layout: Layout,
        state: SmallState,
        settings: Settings,
        step: int,
        backup: Backup | None,
    ) -> None:
        self.layout, self.state, self.settings, self.backup = layout, state, settings, backup
        self.optimizer_state = OptimizerState(layout)
        self.lock = threading.RLock()
        self.first = self.step = self.finished = step
        self.steps = {step + 1: Step()}
        self.inputs: set[str] = set()
        # Whether `end_step` says when a step is over, and not the optimizer.
        self.is_told_of_ends = False
        # For what a restore has left to do. It gets a sample of the batch, if that is comparable.
        self.at_first_forward: Callable[[Snapshot | None], None] = lambda _: None
        self.repeated: RepeatedStep | None = None
        self._moved_at = self._stepped_at = time.monotonic()
        self._step_seconds = 0.0
        self._rank, self._is_gpu = own_rank(), layout.device.type == "cuda"
        self._depth = 0
        self._stream: Any = None
        # A script may call `eval` on the wrapper, or on the module inside it.
        modules = list(layout.model.modules())
        self._modules = [*modules[:3], modules[-1]]
        self._training_modes: list[bool] | None = None
        self._has_run_model = False
        self._call_sites = CallSites()
        self._usual_draws: set[str] | None = None
        # If every step begins with an evaluation, that is a part of the step, as a rollout is.
        self._always_evaluates = False
        self._unsent: deque[tuple[int, str, int, Snapshot]] = deque()
        self._unsent_batches: deque[tuple[int, str, int, Snapshot]] = deque()
        self._at_start: Snapshot | None = state.capture()
        self._at_start.wait()
        self.probe = Probe(layout)
        state.loaders.progress = lambda: (self.step, self._at_start is not None)
        state.loaders.is_training = lambda: torch.is_grad_enabled() and self.is_in_training_mode()

    @property
    def is_restore_pending(self) -> bool:
        is_unchecked = self._at_start is not None or self.settings.is_check_pending
        return is_unchecked or self.repeated is not None

    @property
    def is_in_step(self) -> bool:
        return self._depth > 0

    def is_stuck(self, is_patient: bool) -> bool:
        usual = min(max(2 * self._step_seconds, SHORTEST_PATIENCE), LONGEST_PATIENCE)
        return time.monotonic() - self._moved_at > (LONGEST_PATIENCE if is_patient else usual)

    def is_training(self) -> bool:
        """Whether a forward pass now is part of a step. An evaluation may leave autograd on."""
        self._has_run_model |= torch.is_grad_enabled()
        if torch.is_grad_enabled() and self.is_in_training_mode():
            return True
        self.note_evaluation()
        return False

    def is_in_training_mode(self) -> bool:
        return self._training_modes in (None, self._modes())

    def _is_between_steps(self) -> bool:
        return self.step > self.first and NEXT not in self.steps[self.step].points

    def note_evaluation(self) -> None:
        """Does nothing once the next step has begun."""
        with self.lock:
            if self._at_start is not None:
                self._always_evaluates = True
            elif self._is_between_steps():
                self.steps[self.step].was_evaluated = True
                if not self._always_evaluates:
                    self.note_pause()

    def note_pause(self) -> None:
        """The script has begun an evaluation or a checkpoint, which a restart must not skip."""
        with self.lock:
            if self._is_between_steps() and PAUSED not in self.steps[self.step].points:
                self._record(self.step, PAUSED, Snapshot())

    def _modes(self) -> list[bool]:
        return [module.training for module in self._modules]

    def before_forward(self, arguments: Any) -> None:
        if self._depth:
            raise NoRescue("the model ran inside optimizer.step, or that call has failed")
        if self._is_gpu and torch.cuda.is_current_stream_capturing():
            raise NoRescue("the training step is captured in a CUDA graph")
        is_known_site = self._call_sites.enter()
        if self._at_start is not None:
            start, now = self._at_start, self.state.capture()
            self.inputs |= changed(start.wait(), now.wait())
            self._at_start = None
            # A rollout comes from the weights, and a repeated step finds those changed.
            is_comparable = not (self.repeated and self._always_evaluates)
            self.at_first_forward(_sample(arguments) if is_comparable else None)
            self.state.before_draws.update(now.draws_since(start))
            self.settings.before_first_forward()
        elif self._is_between_steps():
            step = self.steps[self.step]
            step.is_next_unknown |= not is_known_site
            if step.is_next_unknown:
                self.note_pause()
            else:
                self._record_next(step, arguments)

    def _record_next(self, step: Step, arguments: Any) -> None:
        snapshot = self.state.capture()
        before = snapshot.draws_since(step.points[STEPPED][1]) if STEPPED in step.points else {}
        draws = set(before)
        usual, self._usual_draws = self._usual_draws, draws
        self.state.before_draws.update({name: before[name] for name in draws - (usual or set())})
        # The code that made them may have run on this rank alone.
        if usual is not None and draws - usual and not step.ends_epoch:
            self.note_pause()
        # It is not known which of these draws came before the top of the loop.
        step.is_next_unknown = PAUSED in step.points and bool(draws & self.inputs)
        if not step.is_next_unknown:
            step.samples[NEXT] = self.probe.sample(), self._event()
            snapshot.add(POSITIONS, self.state.loaders.positions())
            batch = _sample(arguments)
            with self.lock:
                self._record(self.step, BATCH, batch)
                self._record(self.step, NEXT, snapshot)

    def after_forward(self, output: Any) -> None:
        self._call_sites.leave(output)
        self.settings.after_forward()
        self.steps[self.step + 1].forwards += 1
        self._record(self.step + 1, FORWARD)

    def before_step(self) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        step = self.steps[self.step + 1]
        if not self._has_run_model:
            raise NoRescue("the optimizer took a step without a call of the model that was given")
        self._has_run_model, self._training_modes = False, self._modes()
        self._call_sites.before_step()
        if self.step > self.first:
            self._always_evaluates &= self.steps[self.step].was_evaluated
        with self.lock:
            step.began, step.has_begun = self._event(), True

    def after_step(self) -> None:
        self._depth -= 1
        if self._depth:
            return
        if self.repeated:
            self.repeated.after_optimizer()
        if not self.is_told_of_ends:
            self._finish_repeating()
        step = self.steps[self.step + 1]
        step.host_values = self.optimizer_state.host_values() if self._is_gpu else None
        sample = self.probe.sample()
        with self.lock:
            if not self.is_told_of_ends:
                self._record(self.step + 1, STEPPED)
            step.ended = self._event()
            step.samples[STEPPED] = sample, step.ended
            self.step += 1
            self.steps[self.step + 1] = Step()
        now = time.monotonic()
        self._step_seconds = max(now - self._stepped_at, self._step_seconds / 2)
        self._stepped_at = now
        self._catch_up()

    def end_step(self, ends_epoch: bool) -> None:
        """For a loop that knows when it has made all updates of a step."""
        if self.is_told_of_ends and self.step > self.first:
            self._finish_repeating()
            self.steps[self.step].ends_epoch = ends_epoch
            self._record(self.step, STEPPED)

    def _finish_repeating(self) -> None:
        if self.repeated:
            self.repeated.finish()
            self.repeated = None

    def _event(self) -> Any:
        if not self._is_gpu:
            return None
        # Making a Stream object takes longer than recording the event.
        handle = torch._C._cuda_getCurrentRawStream(self.layout.device.index)
        if self._stream is None or self._stream.cuda_stream != handle:
            self._stream = torch.cuda.current_stream(self.layout.device)
        return self._stream.record_event()

    def _record(self, number: int, point: str, snapshot: Snapshot | None = None) -> None:
        step, snapshot = self.steps[number], snapshot or self.state.capture()
        with self.lock:
            step.points[point] = step.forwards, snapshot
            self._moved_at = time.monotonic()
            if self.backup:
                unsent = self._unsent_batches if point == BATCH else self._unsent
                unsent.append((number, point, step.forwards, snapshot))
            # Before a forward pass the GPU may be idle, so that record goes with the next one.
            if point != BATCH and (point != NEXT or not self._is_gpu):
                self._send()

    def _send(self) -> None:
        if not self.backup:
            return
        oldest = self.finished - KEPT_STEPS
        for unsent in (self._unsent_batches, self._unsent):
            while unsent and (values := unsent[0][-1].values()) is not None:
                number, point, forwards, _ = unsent.popleft()
                self.backup.add(self._rank, number, point, (forwards, values), oldest)
        self.backup.flush()

    def _catch_up(self) -> None:
        with self.lock:
            while self.finished < self.step and _is_done(self.steps[self.finished + 1].ended):
                self.finished += 1
                self.steps.pop(self.finished - KEPT_STEPS - 1, None)
                self._moved_at = time.monotonic()
            self._send()

    def poll(self) -> bool:
        """Catches up with the device and the backup. Returns whether records wait for the GPU."""
        with self.lock:
            # No hook sees an evaluation that calls a method such as `generate`.
            if not self.is_in_training_mode():
                self.note_evaluation()
            self._catch_up()
            if self.backup:
                self.backup.poll()
            return bool(self._unsent)

    def held_step(self) -> int | None:
        """The step that the device holds. None if it is in the middle of the optimizer's work."""
        with self.lock:
            self.poll()
            following = self.steps[self.finished + 1]
            return None if following.has_begun and _is_done(following.began) else self.finished

    def records(self) -> dict[int, dict[int, Record]]:
        """By rank and step: this rank's, and those that it keeps for another."""
        with self.lock:
            theirs = self.backup.records if self.backup else {}
            copied = {
                rank: {n: dict(it) for n, it in steps.items()} for rank, steps in theirs.items()
            }
            return {**copied, self._rank: {n: it.record() for n, it in self.steps.items()}}


def _sample(arguments: Any) -> Snapshot:
    snapshot = Snapshot()
    if values := batches.sample(arguments):
        snapshot.add(BATCH, values)
    return snapshot.seal()


def _is_done(event: Any) -> bool:
    return event is None or bool(event.query())
