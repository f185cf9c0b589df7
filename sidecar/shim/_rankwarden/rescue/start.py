"""What `protect` does: the ranks agree on what to restore, and then a session begins."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, Mapping, NamedTuple, Sequence

import torch

from . import NoRescue, planning, session, warn
from .backup import Address, Backup
from .buckets import GradientOrder
from .exchange import Exchange
from .folder import AttemptFolder, Manifest
from .layout import Layout, as_bytes, own_rank, world_size
from .loaders import check_not_shuffled
from .omissions import Omissions
from .planning import Offer
from .repeating import RepeatedStep
from .restoring import Assignment, Restore, assign
from .resuming import Resume
from .settings import Settings
from .small_state import SmallState
from .timeline import Resumption
from .tracker import Tracker
from .trainer_state import TrainerState
from .transfer import Transfer
from .variables import running_in, variables

# Adam keeps two tensors for each parameter.
STATE_PER_PARAMETER = 3


class Started(NamedTuple):
    step: int
    is_rescued: bool = False
    session: session.Session | None = None
    # What the rescued session's `attachment` gave.
    attachment: Any = None


class _Hello(NamedTuple):
    """Why this rank cannot take part, or else its offer."""

    offer: Offer | str
    address: Address | None


class _Answer(NamedTuple):
    # Why no rank takes part.
    refusal: str | None
    # Why nothing is restored, or else what.
    assignment: Assignment | str = ""
    reached: int | None = None
    backup: Address | None = None


class _Rank:
    """The parts of a rank that can take part."""

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        extra: Mapping[str, Any],
        caller: str,
        frame: FrameType | None,
        same_batches: bool,
        trainer: TrainerState | None,
    ) -> None:
        self.seconds, self.same_batches, self.trainer = _read_settings(), same_batches, trainer
        self.layout = Layout(model, optimizer)
        script_variables = self.variables(frame)
        if same_batches:
            check_not_shuffled(script_variables)
        self.state = SmallState(self.layout, extra, script_variables)
        self.state.capture().wait()
        size = STATE_PER_PARAMETER * sum(len(as_bytes(it)) for it in self.layout.parameters)
        self.transfer = Transfer(self.layout.device, size)
        self.settings = Settings(self.layout, self.transfer.read, script_variables, extra)
        self._caller = caller
        self.signature = self.read_signature()
        self.restore = Restore(self.layout, self.transfer, self.signature)
        self.gradient_order = GradientOrder(self.layout)
        self.backup: Backup | None = None

    def variables(self, frame: FrameType | None) -> list[tuple[str, Any]]:
        return [*variables(frame), *(self.trainer.variables() if self.trainer else ())]

    def read_signature(self) -> str:
        described = self.layout.signature(self.transfer.read), self.state.names, self._caller
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def close(self) -> None:
        self.transfer.close()
        if self.backup:
            self.backup.close()


def protect(
    model: Any,
    optimizer: Any,
    extra: Mapping[str, Any],
    given: int | None,
    caller: str,
    frame: FrameType | None = None,
    same_batches: bool = True,
    trainer: tuple[Any, Sequence[Any]] | None = None,
) -> Started:
    """`given` is the script's step, if it has given one. `caller` tells this call from others.

    The variables of `frame` are searched for random generators, and for state that is missing from
    `extra`. So is `trainer`: a Hugging Face Trainer, and its callbacks that are not in `extra`.
    """
    step = given or 0
    session.close_current()
    attempt = int(os.environ["RANKWARDEN_ATTEMPT"])
    folder = AttemptFolder(Path(os.environ["RANKWARDEN_RESCUE_DIR"]), attempt)
    exchange, rank = Exchange(), None
    try:
        folder.create()
        # A script that trains several models must not get one's state for another.
        caller = f"{caller} {folder.count_call(own_rank())}"
        state = TrainerState(*trainer) if trainer else None
        rank = _Rank(model, optimizer, extra, caller, frame, same_batches, state)
        offer: Offer | str = rank.restore.offer(folder, step)
        with suppress(OSError):
            is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(world_size())
            rank.backup = Backup(is_one_node) if world_size() > 1 else None
    except Exception as error:
        offer = str(error) if isinstance(error, NoRescue) else f"{type(error).__name__}: {error}"
    address = rank.backup.address if rank and rank.backup else None
    try:
        answer: _Answer = exchange.agree(_Hello(offer, address), _decide)
    except NoRescue as problem:
        answer = _Answer(str(problem))
    if rank is None or answer.refusal:
        if rank:
            rank.close()
        if own_rank() == 0:
            warn(f"training state will not be rescued: {answer.refusal}")
        folder.remove_earlier()
        _report(folder, given, None, answer.refusal)
        return Started(step)
    is_step_unknown = given is None and rank.layout.has_stepped()
    started = _begin(rank, answer, exchange, folder, None if is_step_unknown else step)
    if current := started.session:
        current.follow(lambda: _install_checks(current, rank, frame))
        if is_step_unknown and not started.is_rescued:
            current.give_up("the optimizer has already taken steps; pass their number as `step`")
            return Started(step)
    return started


def _begin(
    rank: _Rank, answer: _Answer, exchange: Exchange, folder: AttemptFolder, step: int | None
) -> Started:
    own, manifest, resumption = answer.assignment, None, Resumption({}, {})
    resume = None
    try:
        if isinstance(own, str):
            raise NoRescue(own)
        manifest, resumption = rank.restore.prepare(own, exchange)
    except NoRescue as problem:
        # The checkpoint is now the job's past, and no copy may overrule it later.
        folder.remove_earlier()
        _report(folder, step, answer.reached, str(problem))
    else:
        _load(rank, own, manifest)
        should_warn = manifest.rank == own_rank() and rank.layout.shard == 0
        resume = Resume(rank.layout, rank.state, resumption, rank.same_batches, should_warn)
        # Another rank may have other statistics, caches or hooks.
        if own.is_resized or manifest.rank == own_rank():
            rank.settings.expect(manifest.settings)
        elif saved := rank.restore.settings.get((own.attempt, own.step, own_rank())):
            rank.settings.expect(saved)
        step = manifest.step - (resumption.repeated is not None)
        _report(folder, step, answer.reached, None)
    step = step or 0
    _connect(rank.backup, answer.backup)
    tracker = Tracker(rank.layout, rank.state, rank.settings, step, rank.backup)
    if manifest and resume:
        tracker.inputs.update(manifest.inputs)
        tracker.at_first_forward = resume.at_first_forward
    if resumption.repeated is not None:
        tracker.repeated = RepeatedStep(
            rank.layout.optimizer, rank.state, tracker.probe, resumption.repeated
        )
        if own_rank() == 0:
            warn(
                f"step {step + 1} runs again, in case an evaluation or a checkpoint was due after "
                "it. Its update is kept and not made again, so it may log another loss."
            )
    current = session.Session(tracker, rank.transfer, folder, rank.gradient_order, rank.seconds)
    current.is_restored, current.has_saved_here = manifest is not None, resumption.was_paused
    current.start()
    return Started(step, manifest is not None, current, manifest and manifest.attachment)


def _load(rank: _Rank, own: Assignment, manifest: Manifest) -> None:
    """An error here ends the attempt, because the script's own state is partly overwritten."""
    rank.restore.load(own, manifest, own_rank())
    rank.gradient_order.replay(manifest.gradient_order)


def _install_checks(current: session.Session, rank: _Rank, frame: FrameType | None) -> None:
    """Makes the session check that what a copy leaves out has not changed."""

    def signature() -> str:
        if rank.read_signature() != rank.signature:
            raise NoRescue("its frozen weights, its large buffers or its shapes have changed")
        omissions.check(with_loaders=False)
        if rank.trainer:
            rank.trainer.check(rank.layout.device, rank.transfer.read)
        return rank.signature

    def check_script(number: int) -> None:
        if number == 2:
            omissions.check(with_loaders=True)
        if not current.tracker.is_in_step:
            found = rank.variables(running_in(script))
            omissions.watch(found)
            # Later, a generator may be one for evaluation.
            if number <= 2:
                rank.state.own_generators.check_late(found)

    script = frame.f_globals if frame else None
    if rank.layout.device.type == "cuda":
        torch.cuda.synchronize(rank.layout.device)
    omissions = Omissions(rank.layout, rank.state.extra, rank.transfer.read)
    if rank.trainer:
        omissions.remedy = rank.trainer.remedy
    omissions.watch(rank.variables(frame))
    current.signature, current.check_script = signature, check_script
    current.trainer = rank.trainer


def _decide(hellos: list[_Hello]) -> list[_Answer]:
    offers = [hello.offer for hello in hellos if isinstance(hello.offer, Offer)]
    for number, hello in enumerate(hellos):
        if isinstance(hello.offer, str):
            where = f" (on rank {number})" if offers else ""
            return [_Answer(hello.offer + where)] * len(hellos)
    assignments: list[Assignment] | list[str]
    try:
        assignments = assign(planning.choose(offers), offers)
    except NoRescue as problem:
        assignments = [str(problem)] * len(offers)
    reached = max((it.reached for it in offers if it.reached is not None), default=None)
    backups = planning.backups([offer.node for offer in offers])
    return [
        _Answer(None, assignments[n], reached, hellos[it].address) for n, it in enumerate(backups)
    ]


def _connect(backup: Backup | None, address: Address | None) -> None:
    try:
        if backup and address:
            backup.connect(address)
        elif world_size() > 1:
            raise OSError("no port could be opened")
    except OSError as error:
        warn(
            f"rank {own_rank()} cannot reach the rank that backs up its random state, so nothing "
            f"will be rescued if it is killed: {error}"
        )


def _read_settings() -> float:
    """Returns the seconds that a copy may take."""
    if os.environ.get("RANKWARDEN_RESCUE", "").lower() in ("off", "false", "0"):
        raise NoRescue("RANKWARDEN_RESCUE is off")
    text = os.environ.get("RANKWARDEN_RESCUE_TIMEOUT", "60")
    with suppress(ValueError):
        if 0 < (seconds := float(text[:-1] if text.endswith("s") else text)) <= 600:
            return seconds
    raise NoRescue(f"RANKWARDEN_RESCUE_TIMEOUT is {text!r}, and must be seconds, at most 600")


def _report(
    folder: AttemptFolder, step: int | None, reached: int | None, problem: str | None
) -> None:
    """Tells the launcher where a restarted job has resumed."""
    if folder.attempt == 1:
        return
    lost = None if reached is None or step is None else max(0, reached - step)
    outcome = {"step": step, "steps_lost": lost, "reason": problem}
    with suppress(OSError):
        folder.replace("outcome.json", json.dumps(outcome).encode())
