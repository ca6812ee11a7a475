"""A small cache for keys that are slow or impossible to hash."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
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
