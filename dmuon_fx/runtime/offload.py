"""Steps that a GPU takes on tensors in host memory: offloaded state, and FSDP2's offloaded parameters.

With unified addressing, a GPU reads and writes pinned memory at the host's own addresses. Each such tensor is
therefore replaced by a CUDA tensor over the same memory, and no backend has to know.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..backends.step import Step
from ..capture import is_capturing
from ..modes import is_plain
from ..plan.plan import Plan
from ..plan.stages import Marker
from ..plan.state import State, initial_state
from ..settings import current_workspace_limit, workspace_limit
from ..sharding.dtensor import spec_of, unwrap, with_dtype, wrap
from .memory import copy_with_strides, fallback_reason

_GPU = "cuda"


@dataclass(frozen=True, kw_only=True)
class Offload(Marker):
    """Keeps the large state of the leaves that pass it in host memory."""


def host_slots(plan: Plan) -> frozenset[int]:
    """The slots that a GPU works on and the host keeps."""
    marked = {position for position, stage in enumerate(plan.stages) if isinstance(stage, Offload)}
    on_host: set[int | None] = {leaf.index for leaf in plan.leaves if leaf.on_host}
    if not (marked or on_host):
        return frozenset()
    offloaded = {leaf.index for leaf in plan.leaves if not marked.isdisjoint(plan.routes[leaf.index])}
    if len(on_host) == len(plan.leaves):
        on_host.add(None)  # the chain's own counters belong to no leaf
    return frozenset(
        i
        for i, slot in enumerate(plan.slots)
        if slot.device.type == _GPU
        and (slot.leaf in on_host or (slot.leaf in offloaded and (slot.like is not None or slot.block)))
    )


def state_with_offload(plan: Plan, params: Sequence[Tensor], ready: Mapping[int, Tensor]) -> State:
    """`initial_state`, with the host's slots pinned. Moments never exist on the GPU, where they may not fit."""
    slots, plain = {i: plan.slots[i] for i in host_slots(plan)}, is_plain(())
    moments = {
        i: _pinned_like(params[slot.like], slot.dtype, zeros=True)
        for i, slot in slots.items()
        if slot.like is not None and plain
    }
    state = initial_state(plan, params, {**ready, **moments})
    for i, slot in slots.items():
        *branch, name = slot.key
        holder: Any = reduce(getitem, branch, state)
        if (value := holder[name]) is not moments.get(i):
            holder[name] = _pinned_like(value, value.dtype, zeros=False) if plain else value.cpu()
    return state


def _pinned_like(x: Tensor, dtype: torch.dtype, zeros: bool) -> Tensor:
    """Zeros or a copy, with the same placements."""
    (local,), spec = unwrap([x]), with_dtype(spec_of(x), dtype)
    pinned = _empty_pinned(local, dtype)
    pinned = pinned.zero_() if zeros else pinned.copy_(local)
    return pinned if spec is None else wrap([pinned], [spec])[0]


def _empty_pinned(like: Tensor, dtype: torch.dtype) -> Tensor:
    strides = torch.empty_like(like, device="meta").stride()
    return torch.empty_strided(like.shape, strides, dtype=dtype, device="cpu", pin_memory=True)


def _gradient_bytes(plan: Plan) -> int:
    """Gradients that a norm and then a pass read would cross the bus twice, so some are copied to the GPU."""
    return current_workspace_limit() // 2 if plan.early and any(leaf.on_host for leaf in plan.leaves) else 0


def room_for_gradients(plan: Plan) -> AbstractContextManager[None]:
    """Inside the block, scratch memory leaves room under the workspace limit for those copies."""
    return workspace_limit(current_workspace_limit() - _gradient_bytes(plan))


def describe_offload(plan: Plan) -> list[str]:
    slots = [plan.slots[i] for i in host_slots(plan)]
    size = sum(slot.shape.numel() * slot.dtype.itemsize for slot in slots)
    return [f"offload: {size / 2**20:,.1f} MiB of state, over all ranks, in pinned host memory"] if slots else []


class HostTensors:
    """Which tensors of one binding lie on the host."""

    def __init__(self, plan: Plan, state: Sequence[Tensor]) -> None:
        self.leaves = {leaf.index: leaf.device for leaf in plan.active if leaf.on_host}
        self.slots = {i: plan.slots[i].device for i in host_slots(plan) if state[i].is_cpu}
        self.devices = {*self.leaves.values(), *self.slots.values()}
        self.aliases: dict[tuple[Any, ...], Tensor] = {}
        """Those of the last step. They own no memory, and making one takes several microseconds."""


class OffloadedStep:
    """Points a step at its host tensors, and afterwards brings its results there."""

    def __init__(self, host: HostTensors, step: Step) -> None:
        self._host, self._step = host, step
        self._aliases: dict[tuple[Any, ...], Tensor] = {}
        self._written: list[Tensor] = []
        self._staged: list[tuple[Tensor, Tensor, bool]] = []
        """Each tensor that the GPU cannot reach, its copy, and whether the step writes that."""
        self._capturing = any(map(is_capturing, host.devices))
        targets = step.targets = None if step.targets is None else list(step.targets)
        self._room = _gradient_bytes(step.plan) if step.plain and not self._capturing else 0
        for i, device in host.leaves.items():
            gradient = step.updates[i]
            if step.params is not None:
                step.params[i] = self._reach(step.params[i], device, step.applies and gradient is not None)
            if gradient is not None and gradient.is_cpu:  # a sum over ranks is on the GPU already
                is_target = targets is not None and targets[i] is gradient
                step.updates[i] = self._reach(gradient, device, True) if is_target else self._read(gradient, device)
                if targets and is_target:
                    targets[i] = step.updates[i]
        for i, device in host.slots.items():
            step.state[i] = self._reach(step.state[i], device, step.in_place)
        host.aliases = self._aliases

    def _read(self, gradient: Tensor, device: torch.device) -> Tensor:
        if gradient.nbytes > self._room or fallback_reason(gradient) or not gradient.is_contiguous():
            return self._reach(gradient, device, False)
        self._room -= gradient.nbytes
        return gradient.to(device, non_blocking=True)

    def _reach(self, x: Tensor, device: torch.device, written: bool) -> Tensor:
        """A tensor on `device` for `x`: over its own memory if that is pinned, or else over a copy."""
        if not self._step.plain or fallback_reason(x) or not x.numel():
            copy = x.to(device)
            self._staged.append((x, copy, written))
            return copy
        if not x.is_pinned():
            if self._capturing:
                raise ValueError("a CUDA graph cannot reach host memory that is not pinned. Call pin_memory() on it.")
            original, x = x, copy_with_strides(x, Tensor.pin_memory)
            self._staged.append((original, x, written))
        elif written:
            self._written.append(x)
        key = (x.data_ptr(), x.shape, x.stride(), x.dtype, device)
        alias = self._host.aliases.get(key)
        alias = self._aliases[key] = _alias(x, device) if alias is None else alias
        return alias

    def finish(self) -> None:
        """When it returns, the host can read everything that the step wrote."""
        step = self._step
        if not step.in_place:
            borrowed = {key[0] for key in self._aliases}
            for i, update in enumerate(step.updates):
                if update is not None and i in self._host.leaves:
                    step.updates[i] = self._to_host(update)
                elif update is not None and borrowed and update.data_ptr() in borrowed:
                    step.updates[i] = update.clone()  # a rule returned its old state
            for i in self._host.slots:
                step.state[i] = self._to_host(step.state[i])
        self.wait()
        for original, copy, written in self._staged:
            if written:
                original.copy_(copy)
        increment_version(self._written)

    def _to_host(self, x: Tensor) -> Tensor:
        return _empty_pinned(x, x.dtype).copy_(x, non_blocking=True) if self._step.plain else x.cpu()

    def wait(self) -> None:
        """Also after an error, since the kernels may still use a copy that is about to be freed."""
        if self._step.plain and not self._capturing:
            for device in self._host.devices:
                torch.cuda.current_stream(device).synchronize()


def _alias(x: Tensor, device: torch.device) -> Tensor:
    whole = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(whole.data_ptr(), device, whole.nbytes())
    with torch.inference_mode(False):  # a later step may write it outside that mode
        return torch.empty(0, dtype=x.dtype, device=device).set_(storage, x.storage_offset(), x.shape, x.stride())
