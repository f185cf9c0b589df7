"""All of a rank's state but its parameters and the optimizer's tensors, as named items.

It changes between optimizer steps, and may differ between ranks, so it is recorded as the job runs.
Recording never waits for the GPU: tensors are copied in stream order, and read once that is done.
"""

from __future__ import annotations

import copyreg
import io
import pickle
from typing import Any, Callable, Iterable, Mapping

import torch

from . import NoRescue, timeline
from .generators import global_generators
from .layout import Layout, bytes_of, is_dtensor, is_loader, is_scaler, memory_of
from .loaders import Loaders
from .own_generators import OwnGenerators
from .timeline import BUFFERS, EXTRA, PARAM_GROUPS, RANDOM, SET_UP, SHUFFLES, Values, changed

MAX_BYTES = 1 << 20


class Snapshot:
    """Items at one point of the program."""

    def __init__(self) -> None:
        self._items: dict[str, tuple[bytes, list[tuple[Any, bool]]]] = {}
        self._packed: Values = {}
        self._values: Values | None = None
        self._event: Any = None
        self._gpu: Any = None
        self._size = 0

    def add(self, name: str, value: Any) -> None:
        file, tensors = io.BytesIO(), []

        def refer_to(tensor: Any) -> tuple[Any, ...]:
            tensors.append(self._copy(name, tensor))
            return _tensor_at, (len(tensors) - 1,)

        pickler = pickle.Pickler(file, protocol=4)
        pickler.dispatch_table = {**copyreg.dispatch_table, **dict.fromkeys(_TENSORS, refer_to)}
        # Without the memo, equal values give equal bytes.
        pickler.fast = True
        pickler.dump(value)
        self._count(name, file.tell())
        self._items[name] = file.getvalue(), tensors

    def add_packed(self, name: str, packed: bytes) -> None:
        self._packed[name] = packed

    def draws_since(self, earlier: Snapshot) -> Values:
        """The earlier states of the generators that have moved. It does not wait for the GPU."""
        moved = changed(earlier._packed, self._packed)
        return timeline.generators({name: earlier._packed[name] for name in moved})

    def _copy(self, name: str, tensor: Any) -> tuple[Any, bool]:
        self._count(name, tensor.numel() * tensor.element_size())
        if tensor.is_cuda:
            self._gpu = tensor.device
        copy = tensor.detach().contiguous().to("cpu", non_blocking=True, copy=True)
        return copy, tensor.is_cuda

    def _count(self, name: str, size: int) -> None:
        self._size += size
        if self._size > MAX_BYTES:
            raise NoRescue(f"with {name}, the buffers and `extra` take over {MAX_BYTES >> 20} MiB")

    def seal(self) -> Snapshot:
        if self._gpu is not None:
            self._event = torch.cuda.current_stream(self._gpu).record_event()
        return self

    def values(self) -> Values | None:
        """None until the GPU has come to this point."""
        if self._values is None and self._is_ready():
            packed = {name: _pack(*item) for name, item in self._items.items()}
            self._values = {**packed, **self._packed}
        return self._values

    def _is_ready(self) -> bool:
        try:
            return self._event is None or bool(self._event.query())
        except RuntimeError:  # after a CUDA error
            return False

    def wait(self) -> Values:
        if self._event is not None:
            self._event.synchronize()
        return self.values() or {}


_TENSORS = (torch.Tensor, torch.nn.Parameter)


def _tensor_at(index: int) -> Any:
    """Stands for a tensor in a pickle. `unpack` replaces it."""


def _pack(data: bytes, tensors: list[tuple[Any, bool]]) -> bytes:
    described = [
        (str(it.dtype)[len("torch.") :], tuple(it.shape), is_on_gpu, bytes_of(it))
        for it, is_on_gpu in tensors
    ]
    return pickle.dumps((data, described), protocol=4)


def unpack(packed: bytes, gpu: Any) -> Any:
    """Tensors that were on a GPU go to `gpu`, or stay on the CPU if that is None."""
    pickled, described = pickle.loads(packed)

    def tensor_at(index: int) -> Any:
        dtype, shape, is_on_gpu, data = described[index]
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        memory_of(tensor)[:] = data
        return tensor.to(gpu) if is_on_gpu and gpu else tensor

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_ours = (module, name) == (__name__, _tensor_at.__name__)
            return tensor_at if is_ours else super().find_class(module, name)

    return Unpickler(io.BytesIO(pickled)).load()


class SmallState:
    def __init__(
        self, layout: Layout, extra: Mapping[str, Any], variables: Iterable[tuple[str, Any]] = ()
    ) -> None:
        self._layout, self.extra = layout, dict(extra)
        self._items: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
            PARAM_GROUPS: (self._read_groups, self._load_groups),
        }
        generators, own = global_generators(layout.device), OwnGenerators(variables)
        self.own_generators = own
        for name, generator in {**generators, "script": own}.items():
            self._items[RANDOM + name] = generator.read, generator.load
        self.loaders = Loaders(generators | {f"script {k}": it for k, it in own.found.items()})
        self._items[SHUFFLES] = self.loaders.read, self.loaders.load
        # By name: a generator's state before its last draws that not every step makes.
        self.before_draws: Values = {}
        self._items[SET_UP] = lambda: tuple(self.before_draws.items()), self.before_draws.update
        # By name: a generator's last state, and that packed.
        self._generators: dict[str, tuple[Any, bytes]] = {}
        if layout.buffers():
            self._items[BUFFERS] = (self._read_buffers, self._load_buffers)
        for key, value in self.extra.items():
            self._items[f"{EXTRA}{key}"] = _of_extra(key, value)
        has_scheduler = any("initial_lr" in group for group in layout.optimizer.param_groups)
        if has_scheduler and not any(map(may_be_scheduler, self.extra.values())):
            raise NoRescue("the optimizer has a scheduler that is not in `extra`")

    @property
    def names(self) -> list[str]:
        return list(self._items)

    def capture(self, names: Iterable[str] | None = None) -> Snapshot:
        snapshot = Snapshot()
        for name in self._items if names is None else names:
            try:
                value = self._items[name][0]()
                if name.startswith(RANDOM) and isinstance(value, (tuple, bytes)):
                    snapshot.add_packed(name, self._pack_generator(name, value))
                else:
                    snapshot.add(name, value)
            except (pickle.PickleError, AttributeError, TypeError, ValueError) as error:
                raise NoRescue(
                    f"the state of {name} cannot be read or pickled ({type(error).__name__})"
                ) from error
        return snapshot.seal()

    @property
    def has_stateful_loader(self) -> bool:
        return any(map(is_loader, self.extra.values()))

    def _pack_generator(self, name: str, state: Any) -> bytes:
        last, packed = self._generators.get(name, (None, b""))
        if state != last:
            packed = _pack(pickle.dumps(state, protocol=4), [])
            self._generators[name] = state, packed
        return packed

    def load(self, values: Values) -> None:
        device = self._layout.device
        # Loading an extra may draw random numbers or set the learning rate, so those come last.
        for name in sorted(values, key=lambda name: not name.startswith(EXTRA)):
            self._items[name][1](unpack(values[name], device if device.type == "cuda" else "cuda"))

    def load_changed(self, values: Values) -> None:
        """In the middle of a step. Loading a data loader's state would make it start over."""
        wanted = {name: it for name, it in values.items() if not self._is_loader(name)}
        self.load({name: wanted[name] for name in changed(self.capture(wanted).wait(), wanted)})

    def _is_loader(self, name: str) -> bool:
        return name.startswith(EXTRA) and is_loader(self.extra.get(name[len(EXTRA) :]))

    def _read_groups(self) -> list[dict[str, Any]]:
        groups = self._layout.optimizer.param_groups
        return [{k: it for k, it in group.items() if k not in _OF_LAYOUT} for group in groups]

    def _load_groups(self, groups: list[dict[str, Any]]) -> None:
        for group, saved in zip(self._layout.optimizer.param_groups, groups):
            group.update(saved)

    def _by_type(self) -> Iterable[list[Any]]:
        kinds: dict[Any, list[Any]] = {}
        for buffer in self._layout.buffers():
            kinds.setdefault((buffer.dtype, buffer.is_cuda), []).append(buffer)
        return kinds.values()

    def _read_buffers(self) -> list[Any]:
        with torch.no_grad():
            return [torch._utils._flatten_dense_tensors(kind) for kind in self._by_type()]

    def _load_buffers(self, flat: list[Any]) -> None:
        for kind, joined in zip(self._by_type(), flat):
            for buffer, saved in zip(kind, torch._utils._unflatten_dense_tensors(joined, kind)):
                buffer.detach().copy_(saved)


_OF_LAYOUT = ("params", "param_names")


def may_be_scheduler(value: Any) -> bool:
    return hasattr(value, "step") and not is_scaler(value)


def _of_extra(key: str, value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if not hasattr(value, "state_dict") or not hasattr(value, "load_state_dict"):
        raise NoRescue(f"extra[{key!r}] lacks state_dict or load_state_dict")
    if isinstance(value, torch.nn.Module) and any(map(is_dtensor, value.parameters())):
        raise NoRescue(f"extra[{key!r}] is sharded")
    if not is_scaler(value) or not value.is_enabled():
        return value.state_dict, value.load_state_dict

    def overflow_flags() -> list[Any]:
        """From `unscale_` or `step`, until `update` has used them."""
        states = list(value._per_optimizer_states.values())
        return [flag for it in states for flag in it["found_inf_per_device"].values()]

    def read() -> dict[str, Any]:
        """Its own `state_dict` would wait for the GPU."""
        if value._scale is None:
            return dict(value.state_dict())
        names = ("growth_factor", "backoff_factor", "growth_interval")
        settings = {name: getattr(value, f"_{name}") for name in names}
        state = {"scale": value._scale, "_growth_tracker": value._growth_tracker, **settings}
        return {**state, "overflows": overflow_flags()}

    def load(state: dict[str, Any]) -> None:
        for flag, saved in zip(overflow_flags(), state.pop("overflows", ())):
            flag.copy_(saved)
        value.load_state_dict(
            {k: it.item() if torch.is_tensor(it) else it for k, it in state.items()}
        )

    return read, load
