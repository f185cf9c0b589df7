"""A protected training loop: its hooks, and the moments at which its state is saved.

It is saved once: when the launcher asks, on SIGTERM, or before the process ends with an error.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, NoReturn

import torch

from .. import ending, groups, monitor
from ..files import RANK_DIR
from . import NoRescue, loaders, module_hooks, warn
from .aborts import Aborts
from .buckets import GradientOrder
from .folder import AttemptFolder, Notes, Request
from .layout import own_rank
from .memory import RoomInTraining
from .saving import Save
from .sigterm import Sigterm, has_script_handler
from .tracker import Tracker
from .trainer_state import TrainerState
from .transfer import Transfer

TICK_SECONDS = 0.05
# While records wait for the GPU.
SHORT_TICK_SECONDS = 0.002
HINT_SECONDS = 0.2
CHECK_SECONDS = 1.0
# After its copy, a rank waits this long for its signal. A further step would outdate the copy.
PARKED_SECONDS = 30.0

_current: Session | None = None


def close_current() -> None:
    if _current:
        _current.close()


class Session:
    def __init__(
        self,
        tracker: Tracker,
        transfer: Transfer,
        folder: AttemptFolder,
        gradient_order: GradientOrder,
        seconds: float,
    ) -> None:
        self.tracker, self._transfer, self._folder = tracker, transfer, folder
        self._gradient_order, self._seconds = gradient_order, seconds
        self.signature: Callable[[], str] = str
        # Gives anything else that is to be kept with a copy.
        self.attachment: Callable[[], Any] = lambda: None
        # Gets the number of a step in this attempt: before steps 1 and 2, then once a second.
        self.check_script: Callable[[int], None] = lambda _: None
        self._check_at = 0.0
        self.trainer: TrainerState | None = None
        self.is_restored = False
        # Any wrapper's `state_dict` comes to it.
        self._last_module = list(filter(_takes_hooks, tracker.layout.model.modules()))[-1]
        # Whether the script has saved its state at the restored step before.
        self.has_saved_here = False
        self._rank = own_rank()
        self._aborts, self._sigterm = Aborts(tracker.layout.device.type == "cuda"), Sigterm()
        self.hooks = module_hooks.ModuleHooks(self._register_module_hooks)
        self.room = RoomInTraining(folder.path)
        self._save: Save | None = None
        self._saving = threading.Lock()
        self._may_go_on = threading.Event()
        self._is_parked = self._is_ending = self._is_closed = False
        self._hint: tuple[str, float] | None = "", 0.0
        self._thread = threading.Thread(target=self._run, name="rankwarden", daemon=True)

    def start(self) -> None:
        global _current
        _current = self
        _install_once()
        self.hooks.add()
        optimizer = self.tracker.layout.optimizer
        # PyTorch loops over these hooks without a copy, so none may remove another.
        if _before_step not in optimizer._optimizer_step_pre_hooks.values():
            optimizer.register_step_pre_hook(_before_step)
            optimizer.register_step_post_hook(_after_step)
            optimizer.register_load_state_dict_pre_hook(_before_load)
            optimizer.register_state_dict_pre_hook(_before_checkpoint)
        self._gradient_order.start()
        self._aborts.call_before_exit(self._save_at_end)
        self._tell_launcher(b"armed")
        self._thread.start()

    def _register_module_hooks(self) -> list[Any]:
        layout = self.tracker.layout
        inner = filter(_takes_hooks, layout.wrapped())
        return [
            layout.model.register_forward_pre_hook(_before_forward, prepend=True, with_kwargs=True),
            layout.model.register_forward_hook(_after_forward),
            self._last_module.register_state_dict_pre_hook(_before_checkpoint),
            *(it.register_forward_pre_hook(_before_inner_forward) for it in inner),
        ]

    def close(self) -> None:
        """Nothing is saved afterwards."""
        global _current
        if self._is_closed:
            return
        self._is_closed, _current = True, None
        self._may_go_on.set()
        # No thread of ours may be inside PyTorch when the interpreter ends.
        self._thread.join(self._seconds if self._save else 1)
        self.hooks.remove()
        self.tracker.settings.close()
        if self.trainer:
            self.trainer.close()
        self._gradient_order.stop()
        self._aborts.close()
        self._transfer.close()
        if self.tracker.backup:
            self.tracker.backup.close()
        self._tell_launcher(b"done")
        self._sigterm.release()

    def give_up(self, reason: str) -> None:
        if self._rank == 0:
            warn(f"training state will not be rescued: {reason}")
        with suppress(OSError):
            self._folder.store(f"{self._rank}.records", Notes(None, {}, reason))
        self._folder.remove_earlier()
        self.close()

    def follow(self, hook: Callable[[], None]) -> None:
        """Runs one of the tracker's hooks. Only a failed restore may raise into the script."""
        is_restoring = self.is_restored and self.tracker.is_restore_pending
        try:
            hook()
        except Exception as error:
            if is_restoring:
                if isinstance(error, NoRescue):
                    self._discard_restored(str(error))
                raise
            if isinstance(error, NoRescue):
                self.give_up(str(error))
            # The script is about to meet a CUDA error too. The records so far are still good.
            elif not self._is_gpu_broken():
                self.give_up(f"{type(error).__name__}: {error}")

    def _is_gpu_broken(self) -> bool:
        device = self.tracker.layout.device
        try:
            if device.type == "cuda":
                torch.cuda.current_stream(device).query()
        except RuntimeError:
            return True
        return False

    def at_forward(self, hook: Callable[[], None]) -> None:
        self.follow(hook)
        if self._save:
            self._park()

    def before_step(self) -> None:
        number = self.tracker.step + 1 - self.tracker.first
        if (number <= 2 or time.monotonic() > self._check_at) and not self._save:
            self._check_at = time.monotonic() + CHECK_SECONDS
            self.follow(lambda: self.check_script(number))
        with self.tracker.lock:
            if not (self._save and self._save.has_chosen and not self.tracker.is_in_step):
                return self.follow(self.tracker.before_step)
        self._park()
        self.follow(self.tracker.before_step)

    def after_step(self) -> None:
        self._gradient_order.stop()
        self.follow(self.tracker.after_step)

    def begin_step(self) -> None:
        if (trainer := self.trainer) and not self._is_closed and not self._save:
            self.follow(lambda: trainer.at_step(self.tracker.layout.device, self._transfer.read))

    def end_step(self, ends_epoch: bool) -> None:
        if not self._is_closed:
            self.follow(lambda: self.tracker.end_step(ends_epoch))

    def before_load(self) -> None:
        if self.is_restored and self.tracker.step == self.tracker.first:
            self._discard_restored(
                "a checkpoint is loaded after rankwarden.protect has restored a newer state; load "
                "it before that call"
            )
        self.give_up("a checkpoint was loaded after the call of protect")

    def before_checkpoint(self, owner: Any) -> None:
        if owner is not self._last_module and owner is not self.tracker.layout.optimizer:
            return
        # As at the top of an epoch. It would be labelled with another step than its weights have.
        if self.is_restored and self.tracker.is_restore_pending and not self.has_saved_here:
            self._discard_restored(
                "the script calls state_dict between a rescue and its first step; save at the top "
                "of an epoch only if no batches are skipped"
            )
        self.tracker.note_pause()

    def _discard_restored(self, reason: str) -> NoReturn:
        """Fails this attempt, whose state is wrong. The next one uses the checkpoint."""
        with suppress(OSError, ValueError):
            self._folder.discard(reason)
        self.close()
        raise RuntimeError(f"rankwarden: {reason}")

    def _park(self) -> None:
        self._is_parked = True
        if not self._may_go_on.wait(self._seconds + PARKED_SECONDS):
            self._may_go_on.set()
        self._is_parked = False

    def _run(self) -> None:
        self._transfer.prepare_thread()
        is_waiting, has_cleaned = False, False
        while not self._is_closed:
            if self._sigterm.wait(SHORT_TICK_SECONDS if is_waiting else TICK_SECONDS):
                self._save_once(self._folder.request() or Request())
                return self._sigterm.release()
            if self._save:
                continue
            if request := self._folder.request():
                self._save_once(request)
                # The script may now save a checkpoint of its own.
                if has_script_handler():
                    self._may_go_on.set()
            with suppress(RuntimeError):
                is_waiting = self.tracker.poll()
                self._aborts.is_trusted(self.tracker.finished)
            if self.tracker.finished > self.tracker.first:
                self._write_hint()
                if not has_cleaned:
                    self._folder.remove_earlier()
                    has_cleaned = True
                with suppress(OSError):
                    self.room.sample(self.tracker.finished)

    def _save_once(self, request: Request) -> None:
        with self._saving:
            # The launcher removes the folder if no attempt follows on this node.
            if self._save or not self._folder.path.exists():
                return
            save = Save(self.tracker, self._transfer, self._folder, request, self._seconds)
            save.is_host_still = lambda: self._is_parked or self._is_ending
            save.is_trusted, save.signature = self._aborts.is_trusted, self.signature
            save.gradient_order, save.attachment = self._gradient_order.indices, self.attachment
            save.room_in_training = list(self.room.samples)
            self._save = save
            with suppress(Exception):
                save.run()
            self._tell_launcher(b"done")

    def _save_at_end(self) -> None:
        self._save_once(self._folder.request() or Request())

    def end(self, has_failed: bool) -> None:
        """Call from the training thread, which will make no further step."""
        self._is_ending = True
        if has_failed:
            self._save_at_end()
        self.close()

    def forget_in_child(self) -> None:
        self._sigterm.let_go()
        if self.tracker.backup:
            self.tracker.backup.close()

    def _tell_launcher(self, state: bytes) -> None:
        with suppress(OSError):
            self._folder.replace(f"{os.getpid()}.state", state)

    def _write_hint(self) -> None:
        """Gives the hint `step`, unless the script gives it itself."""
        step, now = str(self.tracker.finished), time.monotonic()
        if self._hint is None or self._hint[0] == step or now - self._hint[1] < HINT_SECONDS:
            return
        with suppress(KeyError, OSError):
            file = Path(os.environ[RANK_DIR], "step")
            if file.exists() and file.read_text() != self._hint[0]:
                self._hint = None
            else:
                file.write_text(step)
                self._hint = step, now


# A shallow copy of the model shares its hooks, so each checks which model has called it.


def _takes_hooks(module: Any) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def _training(model: Any) -> Session | None:
    is_ours = _current and model is _current.tracker.layout.model
    return _current if _current and is_ours and _current.tracker.is_training() else None


def _stepping(optimizer: Any) -> Session | None:
    return _current if _current and optimizer is _current.tracker.layout.optimizer else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_forward(model: Any, *arguments: Any) -> None:
    if session := _training(model):
        session.at_forward(functools.partial(session.tracker.before_forward, arguments))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_forward(model: Any, _inputs: Any, output: Any) -> None:
    if session := _training(model):
        session.at_forward(functools.partial(session.tracker.after_forward, output))


def _before_inner_forward(*_: Any) -> None:
    """It may be inside the compiled model, whose graph it must not break."""
    if not torch.compiler.is_compiling() and _current:
        _current.tracker.note_evaluation()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(optimizer: Any, *_: Any) -> None:
    if session := _stepping(optimizer):
        session.before_step()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_step(optimizer: Any, *_: Any) -> None:
    if session := _stepping(optimizer):
        session.after_step()


def _before_load(optimizer: Any, *_: Any) -> None:
    if session := _stepping(optimizer):
        session.before_load()


def _before_checkpoint(owner: Any, *_: Any) -> None:
    if _current:
        _current.before_checkpoint(owner)


def _loaders() -> loaders.Loaders | None:
    return _current.tracker.state.loaders if _current else None


@functools.lru_cache(maxsize=None)
def _install_once() -> None:
    loaders.intercept(_loaders)
    module_hooks.intercept_scripting(lambda: _current.hooks if _current else None)
    step = torch.amp.GradScaler.step

    @functools.wraps(step)
    def count_skipped_steps(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """After an overflow the scaler does not call the optimizer, but the loop counts a step."""
        session = _stepping(optimizer)
        if session and scaler.is_enabled():
            if not any(scaler is it for it in session.tracker.state.extra.values()):
                session.give_up("the GradScaler is not in `extra`")
        _before_step(optimizer)
        result = step(scaler, optimizer, *args, **kwargs)
        _after_step(optimizer)
        return result

    torch.amp.GradScaler.step = count_skipped_steps
    groups.before_end.append(_before_groups_end)
    atexit.register(_at_exit)
    # This comes before the script's own exit handlers, and also in a child of multiprocessing.
    if threading.current_thread() is threading.main_thread():
        threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
    os.register_at_fork(after_in_child=_in_child)


def _before_groups_end() -> None:
    if _current:
        error = sys.exc_info()[1]
        is_exit = isinstance(error, SystemExit) and ending.is_success(error.code)
        _current.end(has_failed=error is not None and not is_exit)


def _at_exit() -> None:
    if _current:
        try:
            has_failed = not monitor.existing().has_ended_well
        except KeyError:  # it has no process group
            has_failed = ending.uncaught_exception() is not None
        _current.end(has_failed)


def _in_child() -> None:
    global _current
    if _current:
        _current.forget_in_child()
    _current = None
