"""Refuses gradients that share memory, since each must hold its own update."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from ..selection import Selection

_FIX = "so update_ cannot write there. Pass a clone(), or call tx.update."
_BEYOND_ANY_STORAGE = 1 << 42  # bytes


class Footprints:
    """The stretch of memory that each gradient spans, for any gradients with these shapes and strides."""

    def __init__(self, paths: Sequence[str], grads: Sequence[Any]) -> None:
        self._filled = Selection(i for i, x in enumerate(grads) if x is not None and x.numel() and not x.is_meta)
        self._paths = self._filled.take(paths)
        self._spans = np.array(list(map(_span, self._paths, self._filled.take(grads))), dtype=np.int64)
        self._known_apart: list[int] = []

    def check_apart(self, grads: Sequence[Any], address_of: Callable[[Tensor], int] = Tensor.data_ptr) -> None:
        """On every call: gradients that look alike may lie elsewhere."""
        grads = self._filled.take(grads)
        if (addresses := list(map(address_of, grads))) == self._known_apart:
            return
        order = np.argsort(addresses, kind="stable")
        starts = np.take(addresses, order)
        ends = starts + self._spans[order]
        # Stretches may also just interleave, as the columns of one matrix do.
        for at in np.flatnonzero(ends[:-1] > starts[1:]):
            i = order[at]
            for j in order[at + 1 : starts.searchsorted(ends[at])]:
                if np.shares_memory(_outline(grads[i], addresses[i]), _outline(grads[j], addresses[j])):
                    raise ValueError(f"grads leaves {self._paths[i]!r} and {self._paths[j]!r} share memory, {_FIX}")
        self._known_apart = addresses


def check_apart_in_trace(grads: Mapping[str, Tensor]) -> None:
    """A compiler hands an operator a copy of each alias, so the step itself would see no overlap."""
    storages: dict[object, int] = {}

    def address_of(x: Tensor) -> int:
        number = storages.setdefault(x.untyped_storage(), 1 + len(storages))
        return number * _BEYOND_ANY_STORAGE + int(x.storage_offset()) * x.itemsize

    Footprints(list(grads), values := list(grads.values())).check_apart(values, address_of)


def _span(path: str, x: Tensor) -> int:
    """In bytes."""
    span = 1
    for stride, size in sorted(zip(map(int, x.stride()), x.shape, strict=True)):
        if size > 1 and stride < span:
            raise ValueError(f"grads leaf {path!r} has elements that share memory, as an expanded tensor's do, {_FIX}")
        span += stride * (size - 1)
    return span * x.itemsize


def _outline(x: Tensor, address: int) -> np.ndarray:
    """An array at the same addresses. They may be a GPU's, so it must never be read."""
    strides = tuple(x.itemsize * int(stride) for stride in x.stride())
    layout = {"data": (address, True), "shape": x.shape, "strides": strides, "typestr": f"<u{x.itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout))
