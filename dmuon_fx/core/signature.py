"""Tells whether a call's leaves are like an earlier call's, in as little host time as possible."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from ..sharding import dtensor
from ..sharding.team import world
from .modes import is_transformed

_ORDINARY = {Tensor, torch.nn.Parameter, type(None)}


class Signature:
    """Once sealed, equals a new one whose leaves have the same shapes, strides, dtypes, devices and placements."""

    def __init__(self, values: Sequence[Any]) -> None:
        kinds = set(map(type, values))
        self.has_gaps = type(None) in kinds
        self._tensors: Sequence[Tensor] = ()
        self._guards: TensorGuards | None = None
        self._placed: Any = None
        if any(hasattr(kind, "_spec") for kind in kinds):
            self._placed = (world(), [getattr(x, "_spec", None) for x in values])  # meshes outlive a process group
            values = dtensor.unwrap(values)
            kinds = set(map(type, values))
        if kinds <= _ORDINARY and not is_transformed():  # compared in C++, at a fifth of the cost
            self._tensors = [x for x in values if x is not None] if self.has_gaps else values
            self._described: Any = [x is None for x in values] if self.has_gaps else len(values)
        else:
            self._described = tuple(map(_describe, values))

    def seal(self) -> None:
        """Lets go of the tensors, which must be strided."""
        if self._tensors:
            self._guards = TensorGuards(*self._tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._tensors = ()

    def __eq__(self, new: Any) -> bool:
        return (
            isinstance(new, Signature)
            and self._placed == new._placed
            and self._described == new._described
            and (self._guards is None or self._guards.check(*new._tensors))
        )


def _describe(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return type(value)
    return value.shape, value.dtype, value.device, value.stride() if value.layout == torch.strided else value.layout
