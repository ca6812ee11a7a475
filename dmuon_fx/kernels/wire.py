"""Matrices in fp16 shards: a shard is a dense box of a matrix, and starts at a multiple of 8 elements in its buffer.

A scaled shard has a float32 scale at a fixed distance before it, in its header.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .launch import LAST
from .pointwise.kernel import ARENA, BLOCK, Address, Pointwise
from .program import Program

_SEALED_TOGETHER = 8


class Outgoing(NamedTuple):
    kernel: Pointwise
    """From `Pointwise.flat(size, BLOCK)`."""
    value: str
    size: int
    address: Address
    header: Address


def add_shards(program: Program, shards: Sequence[Outgoing]) -> None:
    """Writes each shard with one scale, in one pass over its source."""
    from .normalize import find_scales  # needs Triton, which the rest of this file does not

    if not shards:
        return
    blocks = [shard.kernel.blocks for shard in shards]
    records, scales = program.reserve(8 * sum(blocks)), program.reserve(4 * len(shards))
    seals, first = [], records
    for i, (kernel, value, size, address, header) in enumerate(shards):
        kernel.send(address, Address(ARENA, first), value)
        seals.append(Pointwise.flat(size, _SEALED_TOGETHER * BLOCK))
        seals[-1].seal(address, header, Address(ARENA, first), Address(ARENA, scales + 4 * i))
        first += 8 * kernel.blocks
    program.add_pointwise((shard.kernel for shard in shards), LAST)
    program.launches.append((LAST, find_scales(blocks, records, scales, program.kernels.device)))
    program.add_pointwise(seals, LAST)


class Grid(NamedTuple):
    """How a matrix is cut, as byte offsets into `Grids.tensor`."""

    vector: int
    """No cut separates this many neighbours in a row."""
    lookup: int
    starts: int


class Grids:
    """Lookup tables from the rows and columns of matrices to their places in a buffer."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._size = 0
        self._lookups: dict[tuple[object, ...], tuple[int, int]] = {}

    def add(self, shape: tuple[int, ...], cols: int, starts: dict[tuple[int, ...], int]) -> Grid:
        """For a tensor whose last dimensions are the matrix's columns. `starts` has each shard's, by its corner."""
        corners = sorted(starts)
        cuts = tuple(tuple(sorted(set(along))) for along in zip(*corners, strict=True))
        if (key := (shape, cols, cuts)) not in self._lookups:
            split = column_dimension(shape, cols)
            row_band, line, _ = _cells(shape[:split], cuts[:split])
            column_band, column, width = _cells(shape[split:], cuts[split:])
            vector = math.gcd(8, cols, *(np.flatnonzero(np.diff(column_band)) + 1).tolist())
            by_column = column_band[::vector], column[::vector] // vector, width[::vector] // vector
            self._lookups[key] = (
                vector,
                self._append(np.concatenate([row_band * (column_band[-1] + 1), line, *by_column])),
            )
        return Grid(*self._lookups[key], self._append(np.array([starts[corner] for corner in corners]) // 8))

    def tensor(self, device: torch.device) -> Tensor:
        return torch.from_numpy(np.concatenate(self._arrays).astype(np.int32)).to(device)

    def _append(self, array: np.ndarray) -> int:
        self._arrays.append(array)
        self._size += 4 * len(array)
        return self._size - 4 * len(array)


def column_dimension(shape: Sequence[int], cols: int) -> int | None:
    """The first of the last dimensions that together make `cols` columns, if any do."""
    return next((dim for dim in range(1, len(shape) + 1) if math.prod(shape[dim:]) == cols), None)


def _cells(shape: Sequence[int], cuts: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each element of a tensor cut into boxes: its box's number, its place in that box, and the box's size."""
    cell, place, size = np.array([[0], [0], [1]])
    for length, firsts in zip(shape, cuts, strict=True):
        lengths = np.diff([*firsts, length])
        chunk = np.arange(len(firsts)).repeat(lengths)
        cell = (cell[:, None] * len(firsts) + chunk).ravel()
        place = (place[:, None] * lengths[chunk] + np.arange(length) - np.repeat(firsts, lengths)).ravel()
        size = (size[:, None] * lengths[chunk]).ravel()
    return cell, place, size
