"""Tells whether a call's leaves are like an earlier call's, in as little host time as possible."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from ..modes import is_transformed
from ..selection import Selection
from ..sharding import dtensor
from ..sharding.group import world

_ORDINARY = {Tensor, torch.nn.Parameter, type(None)}


class Signature:
    """Once sealed, equals a new one whose leaves have the same shapes, strides, dtypes, devices and placements.

    A new one costs nothing: the sealed one knows what there is to look at.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values

    def seal(self) -> None:
        """Lets go of the tensors, which must be strided."""
        values, self._values = self._values, ()
        self._length = len(values)
        self._placed = _placements(values) if dtensor.any_dtensor(values) else None
        values = dtensor.unwrap(values)
        self._guards: TensorGuards | None = None
        self.rules_out_autograd = False
        """No tensor in an equal signature requires grad."""
        tensors = [x for x in values if x is not None]
        # The guards compare in C++, at a fifth of the cost, but never pass a tensor that is given twice.
        if set(map(type, values)) <= _ORDINARY and len(set(map(id, tensors))) == len(tensors) and not is_transformed():
            self._gaps = Selection(i for i, x in enumerate(values) if x is None)
            self._tensors = Selection(i for i, x in enumerate(values) if x is not None)
            self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self.rules_out_autograd = not self._placed and not any(x.requires_grad for x in tensors)
        else:
            self._described = _describe(values)

    def __eq__(self, new: Any) -> bool:
        if not isinstance(new, Signature) or len(values := new._values) != self._length:
            return False
        if self._placed:
            if self._placed != _placements(values):
                return False
            values = dtensor.unwrap(values)
        if self._guards is None:
            return self._described == _describe(values)
        if self._gaps.positions:
            if any(x is not None for x in self._gaps.take(values)):
                return False
            values = self._tensors.take(values)
        return not is_transformed() and self._guards.check(*values)


def _placements(values: Sequence[Any]) -> tuple[Any, list[dtensor.Spec]]:
    return world(), dtensor.specs_of(values)  # meshes outlive a process group


def _describe(values: Sequence[Any]) -> tuple[bool, list[Any]]:
    return is_transformed(), [
        (type(x), x.shape, x.dtype, x.device, x.stride() if x.layout == torch.strided else x.layout)
        if isinstance(x, Tensor)
        else type(x)
        for x in values
    ]
