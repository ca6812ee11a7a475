"""Small caches for keys that are slow or impossible to hash."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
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

    def get(self, part: object, form: object, prepare: Callable[[], T]) -> T:
        return self._parts[id(part)].get(form, prepare)
