"""Refuses gradients that share memory, since each must hold its own update."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from ..kernels.selection import Selection
from .tree import Leaf

_FIX = "so update_ cannot write there. Pass a clone(), or call tx.update."


class Footprints:
    """The stretch of memory that each gradient spans, for any gradients with these shapes and strides."""

    def __init__(self, leaves: Sequence[Leaf], grads: Sequence[Any]) -> None:
        filled = [i for i, x in enumerate(grads) if x is not None and x.numel() and not x.is_meta]
        self._filled, self._paths = Selection(filled), [leaves[i].path for i in filled]
        self._spans = np.array(list(map(_span, self._paths, self._filled.take(grads))), dtype=np.int64)
        self._known_apart: list[int] = []

    def check_apart(self, grads: Sequence[Any]) -> None:
        """On every call: gradients that look alike may lie elsewhere."""
        grads = self._filled.take(grads)
        if (addresses := list(map(Tensor.data_ptr, grads))) != self._known_apart:
            self._check(grads, np.array(addresses))
            self._known_apart = addresses

    def _check(self, grads: Sequence[Tensor], starts: np.ndarray) -> None:
        order = starts.argsort(kind="stable")
        starts = starts[order]
        ends = starts + self._spans[order]
        # Stretches may also just interleave, as the columns of one matrix do.
        for at in np.flatnonzero(ends[:-1] > starts[1:]):
            first = order[at]
            for second in order[at + 1 : starts.searchsorted(ends[at])]:
                if np.shares_memory(_outline(grads[first]), _outline(grads[second])):
                    raise ValueError(
                        f"grads leaves {self._paths[first]!r} and {self._paths[second]!r} share memory, {_FIX}"
                    )


def _span(path: str, x: Tensor) -> int:
    """In bytes."""
    span = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < span:
            raise ValueError(f"grads leaf {path!r} has elements that share memory, as an expanded tensor's do, {_FIX}")
        span += stride * (size - 1)
    return span * x.itemsize


def _outline(x: Tensor) -> np.ndarray:
    """An array at the same addresses. They may be a GPU's, so it must never be read."""
    strides = tuple(x.itemsize * stride for stride in x.stride())
    interface = {"data": (x.data_ptr(), True), "shape": x.shape, "strides": strides, "typestr": f"<u{x.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))
