"""The one check of whether a tensor's memory is what its pointer says. Backends rely on it, and check nothing.

What follows from a tensor's type is decided once for each binding. Addresses are read on every step, because a
tensor can be tied to another or freed with no change to its type, shape or strides.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_batchedtensor

from ..cache import AddressedList, are_same
from ..selection import Selection

ADDRESSED_DEVICES = ("cpu", "cuda")  # on others, a pointer is only a handle
_NO_DISPATCH = Tensor.__torch_dispatch__
# A view of a freed storage has its offset as its address. Real memory nearly always lies above this.
_LARGEST_OFFSET = 1 << 40
_NOWHERE = 1 << 62  # the address of a gradient that is None


def unbatched(x: Any) -> Any:
    """The tensor that a vmap wraps, which is the one that has memory."""
    return get_unwrapped(x) if x is not None and is_batchedtensor(x) else x


def fallback_reason(x: Tensor) -> str | None:
    """Why only torch operations can read `x`, or None if its values are what lies at its address."""
    x = unbatched(x)
    if type(x).__torch_dispatch__ is not _NO_DISPATCH:
        return f"it is a {type(x).__name__}, which handles operations itself"
    if x.is_neg():
        return "it is a negated view"
    return "it is autograd's zero tensor, which has no memory" if x._is_zerotensor() else None


def has_address(x: Tensor) -> bool:
    """Whether its pointer can be compared with others."""
    return x.device.type in ADDRESSED_DEVICES and x.numel() > 0 and not fallback_reason(x)


def check_allocated(name: str, x: Tensor) -> None:
    if has_address(x) and x.untyped_storage().nbytes() < x.storage_offset() * x.itemsize + _span(x):
        raise ValueError(f"{name} has no memory: its storage was freed. Restore it before the step.")


def check_writable(name: str, x: Tensor) -> None:
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} is an inference tensor, so it cannot be written. Pass a clone() of it.")
    inner = [part for part in vars(x).values() if isinstance(part, Tensor)] if fallback_reason(x) else []
    if inner and not any((part.shape, part.dtype) == (x.shape, x.dtype) for part in inner):
        raise TypeError(
            f"{name} is a {type(x).__name__}, which stores its values in another form, as a quantized weight does. "
            "Optimize a plain floating-point copy, and copy_() that into it after each step."
        )
    span = 1
    for stride, size in sorted(zip(map(int, x.stride()), x.shape, strict=True)) if x.numel() else ():
        if size > 1 and stride < span:
            raise ValueError(f"{name} has elements that share memory, as an expanded tensor's do. Pass a clone().")
        span += stride * (size - 1)


def _span(x: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    return (1 + sum(int(stride) * (size - 1) for stride, size in zip(x.stride(), x.shape, strict=True))) * x.itemsize


class Extents:
    """The address ranges of some tensors in a list, on any step where they have the same shapes and strides."""

    def __init__(self, named: Mapping[int, tuple[str, Tensor]]) -> None:
        """By position in the list: a name for errors, and a tensor of the same form."""
        self.selection = Selection(named)
        self.names = [name for name, _ in named.values()]
        self.spans = np.array([_span(like) for _, like in named.values()], dtype=np.int64)
        self._last = Located(self, [])

    def locate(self, values: Sequence[Any], address_of: Callable[[Tensor], int] = Tensor.data_ptr) -> "Located":
        """Refuses freed memory. Returns the same object for as long as no tensor moves."""
        tensors, last = self.selection.take(values), self._last
        try:
            addresses = list(map(address_of, tensors))
        except TypeError:
            addresses = [_NOWHERE if x is None else address_of(x) for x in tensors]
        if addresses != last.addresses:
            if not last.addresses or min(addresses) < _LARGEST_OFFSET:
                for name, x, address in zip(self.names, tensors, addresses, strict=True):
                    if address < (_LARGEST_OFFSET if last.addresses else _NOWHERE):
                        check_allocated(name, x)
            last = self._last = Located(self, addresses)
        if type(values) is AddressedList:
            values.read, values.packed = last.by_position(len(values)), last.packed
        return last


class LogExtents(Extents):
    """Of scalars that only torch operations write. They are located again only when one has been replaced."""

    _tensors: Sequence[Any] = ()

    def locate(self, values: Sequence[Any], address_of: Callable[[Tensor], int] = Tensor.data_ptr) -> "Located":
        if not are_same(tensors := self.selection.take(values), self._tensors):
            super().locate(list(values), address_of)
            self._tensors = tensors
        return self._last


class Located:
    """Where the tensors of an `Extents` lie."""

    def __init__(self, extents: Extents, addresses: list[int]) -> None:
        self.extents, self.addresses = extents, addresses
        self.packed: dict[Selection, bytes] = {}
        self._by_position = addresses

    def by_position(self, length: int) -> list[int]:
        if len(self._by_position) < length:
            self.extents.selection.put(addresses := [0] * length, self.addresses)
            self._by_position = addresses
        return self._by_position

    @cached_property
    def has_duplicates(self) -> bool:
        return len(set(self.addresses)) < len(self.addresses)


class Written:
    """The memory that a step in place writes. Making one refuses tensors that overlap."""

    def __init__(self, parts: Sequence[Located], lists: Sequence[Sequence[Any]]) -> None:
        self.parts = list(parts)
        starts = np.array([address for part in parts for address in part.addresses], dtype=np.int64)
        spans = np.concatenate([part.extents.spans for part in parts])
        order = starts.argsort(kind="stable")[: np.count_nonzero(starts != _NOWHERE)]
        self._starts = starts = starts[order]
        ends = starts + spans[order]
        self._ends = np.maximum.accumulate(np.concatenate(([0], ends)))
        """At i, the furthest end among the first i ranges."""
        if (suspects := (ends[:-1] > starts[1:]).nonzero()[0]).size:
            tensors = [x for part, values in zip(parts, lists, strict=True) for x in _placed(part, values)]
            # Ranges may also just interleave, as the columns of one matrix do.
            for at in suspects:
                for other in order[at + 1 : starts.searchsorted(ends[at])]:
                    _check_apart(tensors[order[at]], tensors[other])

    def holds(self, x: Tensor) -> bool:
        return has_address(x) and bool(self.reaches(np.array([x.data_ptr()]), np.array([_span(x)])).size)

    def reaches(self, starts: np.ndarray, spans: np.ndarray) -> np.ndarray:
        """The indices of those ranges that lie partly in a written one."""
        return (self._ends[self._starts.searchsorted(starts + spans)] > starts).nonzero()[0]


class _Placed(NamedTuple):
    name: str
    tensor: Tensor
    address: int


def _placed(part: Located, values: Sequence[Any]) -> Iterable[_Placed]:
    return map(_Placed, part.extents.names, part.extents.selection.take(values), part.addresses)


def _check_apart(a: _Placed, b: _Placed) -> None:
    if np.shares_memory(_as_array(a), _as_array(b)):
        (tree, _, first), (other_tree, _, second) = a.name.partition(" leaf "), b.name.partition(" leaf ")
        both = f"{tree} leaves {first} and {second}" if tree == other_tree else f"{a.name} and {b.name}"
        raise ValueError(
            f"{both} share memory, so a step in place would write it twice. Keep only one of them in the tree, or "
            "give one a clone(). For gradients, tx.update needs neither."
        )


def _as_array(placed: _Placed) -> np.ndarray:
    """An array at the same addresses. They may be a GPU's, so it must never be read."""
    x = placed.tensor
    strides = tuple(x.itemsize * int(stride) for stride in x.stride())
    layout = {"data": (placed.address, True), "shape": x.shape, "strides": strides, "typestr": f"<u{x.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}))


class InPlaceCheck:
    """For a call that writes into some lists of tensors while it reads another."""

    def __init__(self, written: Sequence[Extents], read: Extents) -> None:
        self.written, self.read = written, read
        self._last: Overwrite | None = None

    def __call__(self, written: Sequence[Sequence[Any]], read: Sequence[Any]) -> "Overwrite":
        parts, source = [x.locate(y) for x, y in zip(self.written, written, strict=True)], self.read.locate(read)
        last = self._last
        memory = last.memory if last and last.memory.parts == parts else Written(parts, written)
        if not (last and last.memory is memory and last.source is source):
            starts = np.array(source.addresses, dtype=np.int64)
            reached = [self.read.selection.positions[i] for i in memory.reaches(starts, self.read.spans).tolist()]
            last = self._last = Overwrite(memory, source, reached)
        return last


class Overwrite(NamedTuple):
    memory: Written
    source: Located
    reached: list[int]
    """The positions of the tensors that would be written before they are read."""

    def protect(self, read: list[Any]) -> None:
        for i in self.reached:
            read[i] = copy_with_strides(read[i], torch.clone)


def copy_with_strides(x: Tensor, copy: Callable[[Tensor], Tensor]) -> Tensor:
    """Programs are prepared for a tensor's strides, which torch's copies keep only if it is dense."""
    return copy(x.detach().as_strided((_span(x) // x.itemsize,), (1,))).as_strided(x.shape, x.stride())


def check_apart_in_trace(named: Mapping[str, Tensor]) -> None:
    """A compiler may hand an operator a copy of each alias, so the step itself would see no overlap."""
    storages: dict[object, int] = {}
    for name, x in named.items():
        check_writable(name, x)

    def address_of(x: Tensor) -> int:
        number = storages.setdefault(x.untyped_storage(), 1 + len(storages))
        return number * _LARGEST_OFFSET + int(x.storage_offset()) * x.itemsize

    extents = Extents({i: (name, x) for i, (name, x) in enumerate(named.items()) if x.numel()})
    values = list(named.values())
    Written([extents.locate(values, address_of)], [values])
