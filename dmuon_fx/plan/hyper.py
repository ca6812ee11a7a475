"""Hyperparameters: numbers, live 0-d tensors, or functions of the step."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from ..capture import is_capturing
from ..modes import is_plain, is_traced

type Scalar = float | Tensor
type Hyper = Scalar | Callable[[Tensor], Scalar]
type ByStage = Sequence[Mapping[str, Hyper]]


@dataclass(frozen=True, eq=False)
class _Bounded:
    """A schedule whose values are held to its hyperparameter's bounds."""

    schedule: Callable[[Tensor], Scalar]
    name: str
    low: float
    below: float | None

    def __call__(self, count: Tensor) -> Scalar:
        value = check_hyper(f"the schedule for {self.name}", self.schedule(count), self.low, self.below)
        assert not callable(value)
        return value


@dataclass(frozen=True, eq=False)
class Vectors:
    """A hyperparameter that is a user's mapping of vectors, end to end. Each step looks them up afresh."""

    name: str
    tensors: Mapping[str, Tensor]
    lengths: tuple[tuple[str, int], ...]

    def __call__(self, count: Tensor) -> Tensor:
        if dict(_lengths(self.name, self.tensors)) != dict(self.lengths):
            raise ValueError(
                f"{self.name} had the keys and lengths {dict(self.lengths)} when the chain was built, and now has "
                f"{dict(_lengths(self.name, self.tensors))}. Keep them, or build the chain again."
            )
        parts = [self.tensors[key] for key, _ in self.lengths]
        if any(part.device != parts[0].device for part in parts):
            parts = [part.to(count.device) for part in parts]
        return torch.cat(parts).to(count.device, non_blocking=not count.is_cpu)  # the copy is never pinned


def vectors(name: str, tensors: Mapping[str, Tensor]) -> Vectors:
    if not (isinstance(tensors, Mapping) and tensors):
        raise TypeError(f"{name} must map at least one path to a tensor.")
    return Vectors(name, tensors, _lengths(name, tensors))


def _lengths(name: str, tensors: Mapping[str, Tensor]) -> tuple[tuple[str, int], ...]:
    for key, x in tensors.items():
        if not isinstance(x, Tensor) or type(x).__name__ == "DTensor" or x.ndim != 1 or not x.shape[0]:
            raise ValueError(f"{name}[{key!r}] must be a plain 1-D tensor with at least one entry, not a DTensor.")
    return tuple([(key, x.shape[0]) for key, x in tensors.items()])


def check_hyper(name: str, value: Hyper, low: float = -math.inf, below: float | None = None) -> Hyper:
    """`value` in its plain form. A tensor is held to the bounds only if reading it waits for no device."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} has shape {tuple(value.shape)}. Pass a 0-d tensor; to try many values, use vmap.")
        if type(value) is Tensor and value.is_cpu and is_plain([value]):
            check_hyper(name, value.item(), low, below)
        return value
    if callable(value):
        # A recipe and its parts may both check one value.
        return value if isinstance(value, (_Bounded, Vectors)) else _Bounded(value, name, low, below)
    if not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}. Pass a number, a 0-d tensor or a function of the step.")
    number = float(value)
    if not (number >= low and (below is None or number < below)):
        bounds = f"at least {low:g}" + ("" if below is None else f" and below {below:g}")
        raise ValueError(f"{name} is {value}. It must be {bounds}.")
    return number


def resolve(name: str, value: Hyper, count: Tensor) -> Scalar:
    if isinstance(value, Vectors):
        return value(count)
    if callable(value):
        value = check_hyper(f"the schedule for {name}", value(count.clone()))  # it may write to its argument
    assert not callable(value)
    return value.reshape(()) if isinstance(value, Tensor) and value.ndim and value.numel() == 1 else value


def resolve_all(by_stage: ByStage, count: Tensor) -> list[dict[str, Scalar]]:
    """A schedule that several stages share is evaluated once."""
    known: dict[Hashable, Scalar] = {}

    def once(name: str, value: Hyper) -> Scalar:
        key = (id(value.schedule), value.low, value.below) if isinstance(value, _Bounded) else id(value)
        if key not in known:
            known[key] = _snapshot_on_host(resolve(name, value, count), count)
        return known[key]

    return [{name: x if type(x) is float else once(name, x) for name, x in hyper.items()} for hyper in by_stage]


def _snapshot_on_host(value: Scalar, count: Tensor) -> Scalar:
    """A device reads pinned memory only when its queue gets there, and by then the caller may have rewritten it."""
    if count.is_cpu or not (isinstance(value, Tensor) and value.is_cpu):
        return value
    # Each replay of a CUDA graph is meant to read it afresh.
    return value if not is_traced() and is_capturing(count.device) else value.clone()


def as_tensor(value: Scalar, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device, dtype, non_blocking=device.type != "cpu")
    return torch.full((), value, dtype=dtype, device=device)
