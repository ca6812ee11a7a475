"""Small caches: for keys that are slow or impossible to hash, and for the addresses of tensors."""

from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import is_
from typing import Any

from torch import Tensor

from .selection import Selection


class LruCache[T]:
    """Keeps the `size` values used last and finds them by equality, so a repeated call costs one comparison."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.entries: list[tuple[Any, T]] = []
        """Keys and values, the last used first. A change makes a new list, since another thread may be reading it."""

    def get(self, key: Any, make: Callable[[], T]) -> T:
        entry = self._find(key)
        return entry[1] if entry else self.add(key, make())

    def find(self, key: Any) -> T | None:
        entry = self._find(key)
        return entry[1] if entry else None

    def add(self, key: Any, value: T) -> T:
        self.entries = [(key, value), *self.entries][: self._size]
        return value

    def _find(self, key: Any) -> tuple[Any, T] | None:
        entries = self.entries
        for entry in entries:
            if entry[0] == key:
                if entry is not entries[0]:
                    self.entries = [entry, *(other for other in self.entries if other is not entry)]
                return entry
        return None


class ByPart:
    """What a backend has prepared for each part of a plan. The plan outlives it, so parts are told by identity."""

    def __init__(self) -> None:
        self._parts: dict[int, LruCache[Any]] = defaultdict(lambda: LruCache(4))

    def get[T](self, part: object, form: object, prepare: Callable[[], T]) -> T:
        return self._parts[id(part)].get(form, prepare)


class AddressedList(list[Any]):
    """Tensors whose addresses a step's memory check has just read, so that its programs need not read them again."""

    read: Sequence[int] | None = None
    """The addresses by position, with zero where the check reads none."""
    packed: dict[Selection, bytes]
    """Results of `addresses_of`. The check hands on the same dict from step to step, until a tensor moves."""

    def __setitem__(self, index: Any, value: Any) -> None:
        self.read = None
        super().__setitem__(index, value)


def addresses_of(tensors: Sequence[Any], used: Selection) -> bytes:
    """The data pointers of the used tensors, as int64."""
    if type(tensors) is AddressedList and tensors.read is not None:
        if used not in tensors.packed and all(addresses := used.take(tensors.read)):
            tensors.packed[used] = array("q", addresses).tobytes()
        if packed := tensors.packed.get(used):
            return packed
    return array("q", list(map(Tensor.data_ptr, used.take(tensors)))).tobytes()


def are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    """Whether they hold the very same objects."""
    return len(first) == len(second) and all(map(is_, first, second))


def put(target: list[Any], positions: Iterable[int], values: Iterable[Any]) -> None:
    """Assigns many entries of a list, with no call into Python for each."""
    if type(target) is AddressedList:
        target.read = None
    deque(map(list.__setitem__, repeat(target), positions, values), maxlen=0)
