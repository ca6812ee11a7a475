"""Small caches for keys that are slow or impossible to hash."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    """Keeps the `size` values used last and finds them by equality, so a repeated call costs one comparison."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: list[tuple[Any, T]] = []

    def get(self, key: Any, make: Callable[[], T]) -> T:
        for entry in self._entries:
            if entry[0] == key:
                break
        else:
            entry = (key, make())
        if not self._entries or entry is not self._entries[0]:  # a new list: another thread may be reading the old one
            self._entries = [entry, *(other for other in self._entries if other is not entry)][: self._size]
        return entry[1]


class ByPart:
    """What an engine has prepared for each part of a plan. The plan outlives it, so parts are told by identity."""

    def __init__(self) -> None:
        self._parts: dict[int, LruCache[Any]] = defaultdict(lambda: LruCache(4))

    def get(self, part: object, form: object, prepare: Callable[[], T]) -> T:
        return self._parts[id(part)].get(form, prepare)
