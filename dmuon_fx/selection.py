"""Fixed positions in a list, read without a Python loop."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any


class Selection:
    def __init__(self, positions: Iterable[int]) -> None:
        self.positions = positions = list(positions)
        first = positions[0] if positions else 0
        end = first + len(positions)
        self.take: Callable[[Sequence[Any]], Sequence[Any]] = (
            itemgetter(slice(first, end)) if positions == list(range(first, end)) else itemgetter(*positions)
        )

    def put(self, target: list[Any], values: Iterable[Any]) -> None:
        for position, value in zip(self.positions, values, strict=True):
            target[position] = value
