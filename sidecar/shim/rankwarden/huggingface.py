"""Rescue for Hugging Face Trainer: `trainer.add_callback(RescueCallback(trainer))`."""

from __future__ import annotations

import inspect
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from . import _start, _warn

__all__ = ["RescueCallback"]

_PROGRESS = (
    "global_step",
    "epoch",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
_POSITION = {"epoch", "epochs_trained", "steps_trained_in_current_epoch", "resume_from_checkpoint"}
_MAX_LOG_ENTRIES = 20_000


class _Progress:
    def __init__(self, state: Any) -> None:
        self._state = state

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._state, name, None) for name in _PROGRESS}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self._state).update(saved)


class _CallbackState:
    """Such as the patience that EarlyStoppingCallback has used."""

    def __init__(self, callback: Any) -> None:
        self._callback = callback

    def state_dict(self) -> Any:
        return self._callback.state()["attributes"]

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self._callback).update(saved)


class RescueCallback(TrainerCallback):  # type: ignore[misc]
    """After a restart, makes `trainer` go on from the last finished step and the next batch.

    Keep passing `resume_from_checkpoint`: that checkpoint is used if nothing newer was rescued.
    A Trainer subclass or a callback with state of its own needs `state_dict` and `load_state_dict`.
    `same_batches` is as for `rankwarden.protect`.
    """

    def __init__(self, trainer: Any, *, same_batches: bool = True) -> None:
        self._trainer, self._same_batches = trainer, same_batches
        self._session: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        run_epoch = getattr(trainer, "_run_epoch", None)
        if not run_epoch or not _POSITION <= inspect.signature(run_epoch).parameters.keys():
            return _warn("this version of Trainer is not supported; transformers 5.17 is")
        if state.is_hyper_param_search:
            return _warn("a hyperparameter search is not supported")
        extra = {"progress": _Progress(state), "scheduler": trainer.lr_scheduler}
        if trainer.accelerator.scaler is not None:
            extra["scaler"] = trainer.accelerator.scaler
        if hasattr(trainer, "state_dict"):
            extra["trainer"] = trainer
        unsaved = []
        for number, callback in enumerate(trainer.callback_handler.callbacks):
            if hasattr(callback, "state_dict"):
                extra[f"callback {number}"] = callback
            elif isinstance(callback, ExportableState):
                extra[f"callback {number}"] = _CallbackState(callback)
            elif callback is not self:
                unsaved.append(callback)
        model, place = trainer.model_wrapped, f"Trainer {args.output_dir}"
        same_batches = self._same_batches and not args.ignore_data_skip
        started = _start(
            model,
            trainer.optimizer,
            extra,
            state.global_step,
            place,
            None,
            same_batches,
            (trainer, unsaved),
        )
        self._session = started and started.session
        if not self._session:
            return
        # Other schedulers take their step after an evaluation.
        takes_metrics = "metrics" in inspect.signature(trainer.lr_scheduler.step).parameters
        self._session.tracker.is_told_of_ends = not takes_metrics
        self._session.attachment = lambda: state.log_history[-_MAX_LOG_ENTRIES:]
        if started.is_rescued:
            state.log_history[:] = [it for it in started.attachment if it["step"] <= started.step]
            trainer._globalstep_last_logged = state.global_step
            self._skip_to(state.global_step, args)

    def _skip_to(self, step: int, args: Any) -> None:
        """Trainer has already taken its position in the data from the checkpoint."""
        trainer, run_epoch = self._trainer, self._trainer._run_epoch

        def run_epoch_from_step(**given: Any) -> None:
            epochs, steps = divmod(step, given["num_update_steps_per_epoch"])
            if step >= trainer.state.max_steps:
                trainer.control.should_training_stop = True
            elif given["epoch"] >= epochs:
                batches = 0 if args.ignore_data_skip else steps * args.gradient_accumulation_steps
                position = {"epochs_trained": epochs, "steps_trained_in_current_epoch": batches}
                run_epoch(**{**given, **position, "resume_from_checkpoint": "rankwarden"})

        trainer._run_epoch = run_epoch_from_step
        trainer._load_rng_state = lambda _: None

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._session:
            self._session.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._session:
            self._session.end_step(ends_epoch=state.epoch % 1 == 0)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for name in ("_run_epoch", "_load_rng_state"):
            vars(self._trainer).pop(name, None)
        if self._session:
            self._session.close()
