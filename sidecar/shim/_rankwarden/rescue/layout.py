"""What is trained and how it is spread over the ranks. Refuses what cannot be rescued exactly."""

from __future__ import annotations

import ctypes
import hashlib
from typing import Any, Iterable, Iterator

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from . import NoRescue

# A buffer of more bytes must be constant, as a mask is. Smaller ones are saved at every step.
MAX_BUFFER_BYTES = 256 << 10
# Of a frozen parameter, this much is compared. An update or a new random start changes all of it.
SAMPLE_BYTES = 4096
# Their state is not what `optimizer.state` holds on each replica, or a step runs the model.
UNSUPPORTED_OPTIMIZERS = ("ZeroRedundancyOptimizer", "PostLocalSGDOptimizer", "LBFGS")


class Layout:
    def __init__(self, model: Any, optimizer: Any) -> None:
        if not isinstance(model, torch.nn.Module):
            raise NoRescue(f"the model is a {type(model).__name__}, and not a torch.nn.Module")
        self.model, self.optimizer = model, _unwrap(optimizer)
        self.parameters = [it for group in self.optimizer.param_groups for it in group["params"]]
        trained = {id(it) for it in self.parameters}
        self._frozen = [it for it in model.parameters() if id(it) not in trained]
        if any(it.requires_grad for it in self._frozen):
            raise NoRescue("the model has trainable parameters that the optimizer does not have")
        self.device = _only_device([*self.parameters, *self._frozen])
        self.ddp: Any = next(_modules_of_type(model, DistributedDataParallel), None)
        # Ranks with the same `shard` hold the same tensors, and are in one `replica_group`.
        self.shard, self.shards = 0, 1
        self.replica_group: Any = None
        if world_size() > 1:
            self._check_distribution(trained)
        buffers = list(persistent_buffers(model.modules()))
        if sharded := [name for module, name in buffers if is_dtensor(_buffer((module, name)))]:
            raise NoRescue(f"the buffer {sharded[0]} is sharded")
        self._buffers = [it for it in buffers if _size(_buffer(it)) <= MAX_BUFFER_BYTES]
        self._constants = [it for it in buffers if _size(_buffer(it)) > MAX_BUFFER_BYTES]

    def _check_distribution(self, trained: set[int]) -> None:
        if any(type(it).__name__ == "FullyShardedDataParallel" for it in self.model.modules()):
            raise NoRescue("FSDP1 is not supported; use fully_shard (FSDP2)")
        if not trained <= {id(it) for it in self.model.parameters()}:
            raise NoRescue("the optimizer has parameters that are not the model's")
        if self.device.type not in {it.type for it in dist.group.WORLD._device_types}:
            raise NoRescue(f"the process group has no backend for parameters on {self.device}")
        if any(map(is_dtensor, self.parameters)) and self.ddp is None:
            self._find_shard()
        elif self.ddp is None:
            raise NoRescue("the model is not wrapped in DistributedDataParallel or fully_shard")
        else:
            _check_ddp(self.ddp, trained)

    def _find_shard(self) -> None:
        kinds = {
            (it.device_mesh, tuple(p.is_replicate() for p in it.placements))
            if is_dtensor(it)
            else None
            for it in self.parameters
        }
        kind = kinds.pop()
        if kinds or kind is None:
            raise NoRescue("the parameters are not all sharded over the same mesh in the same way")
        mesh, is_replicated = kind
        if mesh.size() != world_size():
            raise NoRescue("the mesh does not span all ranks, as with pipeline parallelism")
        if sum(is_replicated) > 1:
            raise NoRescue("the mesh has more than one dimension of replicas")
        for dimension, place in enumerate(mesh.get_coordinate()):
            if is_replicated[dimension]:
                self.replica_group = mesh.get_group(dimension)
            else:
                self.shard = self.shard * mesh.size(dimension) + place
                self.shards *= mesh.size(dimension)

    def wrapped(self) -> list[Any]:
        """The modules inside DDP and `torch.compile`, which a script may also call directly."""
        found, module = [], self.model
        while module is self.ddp or "_orig_mod" in module._modules:
            module = module.module if module is self.ddp else module._orig_mod
            found.append(module)
        return found

    def has_stepped(self) -> bool:
        entry = next(filter(None, self.optimizer.state.values()), None)
        return entry is not None and bool(entry.get("step", 1))

    def buffers(self) -> list[Any]:
        """The small ones that a checkpoint would hold."""
        return [_buffer(it) for it in self._buffers]

    def signature(self, read: Any) -> str:
        """Equal only if a state fits both. `read` gives the bytes of a tensor from `as_bytes`."""
        groups = [len(group["params"]) for group in self.optimizer.param_groups]
        tensors = [*map(local, self.parameters), *self.buffers()]
        shapes = [(str(it.dtype), it.shape, it.stride(), it.device.type) for it in tensors]
        described = type(self.optimizer).__name__, groups, self.shards, shapes
        digest = hashlib.sha256(repr(described).encode())
        for parameter in self._frozen:
            digest.update(read(as_bytes(parameter)[:SAMPLE_BYTES]))
        for place in self._constants:
            digest.update(read(as_bytes(_buffer(place))))
        return digest.hexdigest()


def world_size() -> int:
    return int(dist.get_world_size()) if dist.is_available() and dist.is_initialized() else 1


def own_rank() -> int:
    return int(dist.get_rank()) if world_size() > 1 else 0


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Any:
    """This rank's part, without autograd."""
    return (tensor._local_tensor if is_dtensor(tensor) else tensor).detach()


def as_bytes(tensor: Any) -> Any:
    """A flat view of the memory of this rank's part. Making it runs nothing on the GPU."""
    part = local(tensor)
    if type(part) is not torch.Tensor or part.layout != torch.strided:
        raise NoRescue(f"a tensor is sparse or of the subclass {type(part).__name__}")
    if not part.numel():
        return part.new_empty(0, dtype=torch.uint8)
    if not part.permute(sorted(range(part.dim()), key=part.stride, reverse=True)).is_contiguous():
        raise NoRescue("a tensor has gaps or overlaps in memory")
    return part.as_strided((part.numel(),), (1,)).view(torch.uint8)


def memory_of(tensor: Any) -> memoryview:
    """That of a dense tensor on the CPU, which the caller must keep alive."""
    array = (ctypes.c_ubyte * _size(tensor)).from_address(tensor.data_ptr())
    return memoryview(array).cast("B")


def bytes_of(tensor: Any) -> bytes:
    """A copy of that memory."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def _size(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def _unwrap(optimizer: Any) -> Any:
    if type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    names = [kind.__name__ for kind in type(optimizer).__mro__]
    is_plain = isinstance(optimizer, torch.optim.Optimizer) and hasattr(
        optimizer, "_optimizer_step_pre_hooks"
    )
    if not is_plain or set(names).intersection(UNSUPPORTED_OPTIMIZERS):
        raise NoRescue(f"the optimizer {names[0]} is not supported")
    # Such as master weights or a wrapped optimizer. They would be left out of the copy.
    for name, value in vars(optimizer).items():
        if isinstance(value, torch.optim.Optimizer) or "master" in name and value:
            raise NoRescue(f"the optimizer {names[0]} keeps state in its attribute {name}")
    return optimizer


def _only_device(parameters: list[Any]) -> Any:
    devices = {local(it).device for it in parameters}
    if len(devices) != 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        names = ", ".join(sorted(map(str, devices)))
        raise NoRescue(f"the parameters must all be on the CPU or on one GPU, but are on {names}")
    return devices.pop()


def _modules_of_type(model: Any, kind: type) -> Iterator[Any]:
    return (module for module in model.modules() if isinstance(module, kind))


def _check_ddp(ddp: Any, trained: set[int]) -> None:
    replicated = {id(it) for it in ddp._module_parameters if not is_dtensor(it)}
    if ddp.process_group.size() != world_size() or not trained <= replicated:
        raise NoRescue("DistributedDataParallel does not replicate all parameters on all ranks")
    for hook, state in getattr(ddp, "_comm_hooks", ()):
        if state is not None and not isinstance(state, dist.ProcessGroup):
            name = getattr(hook, "__name__", hook)
            raise NoRescue(f"the communication hook {name} has a state of its own")
    if any(hasattr(it, "_in_backward_optimizers") for it in ddp.parameters()):
        raise NoRescue("the optimizer runs in the backward pass")


def persistent_buffers(modules: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    """Modules may replace their buffers, so each is given by its module and its name."""
    for module in modules:
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                yield module, name


def _buffer(place: tuple[Any, str]) -> Any:
    return place[0]._buffers[place[1]]


def is_loader(value: Any) -> bool:
    """Call it with an object that has a state. A container of modules is iterable too."""
    return hasattr(value, "__iter__") and not isinstance(value, torch.nn.Module)


def is_scaler(value: Any) -> bool:
    return isinstance(value, torch.amp.GradScaler)
