"""Writes the orthogonalization of one shape down as stages of tasks on blocks, which one call then runs."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...polar import Schedule, polar
from . import blocks
from .jit import FEATURES, address_of, compiled, launch

type Index = np.ndarray | int

# The sums of a product fill half the vector registers.
_REGISTERS = 256 if FEATURES.get("avx512f") else 64
# A stage with fewer multiplications than this stays on one thread.
_GRAIN = 1 << 19
# Up to this size of arena, each thread takes whole matrices, which then stay in its cache.
_PRIVATE_BYTES = 4 << 20
# A product's tasks come in squares of this many blocks a side, which share their operands while those are cached.
_GROUP = 8


class Panels(NamedTuple):
    """A matrix in the arena."""

    offset: int
    height: int
    """In blocks."""
    block_bytes: int

    def at(self, row: Index, column: Index) -> Index:
        return self.offset + (column * self.height + row) * self.block_bytes


class BlockPolar:
    """`X` is kept with its long side first, so that its Gram matrix reads whole panels."""

    def __init__(self, rows: int, cols: int, schedule: Schedule) -> None:
        self.rows, self.cols = rows, cols
        self.side = 16 if min(rows, cols) <= 16 else 32
        self._short, self._long = (-(-n // self.side) for n in sorted((rows, cols)))
        self.gram_space_pays = self._long > self._short
        self._block_bytes = 4 * self.side**2
        self._tables: list[np.ndarray] = []
        self._stages: list[tuple[int, int, int, int]] = []
        self.arena_bytes = self._top = 0
        self._wides = [self._matrix(self._long) for _ in range(2)]
        self._first_square = self._top
        self._triangle = _grouped(*np.tril_indices(self._short))

        self._move(self._wides[0], inward=True)
        self._move(polar(self, self._wides[0], schedule), inward=False)
        self._program = np.array(self._stages, dtype=np.int64)

    def workers(self, count: int) -> int:
        """How many arenas a batch needs."""
        threads = torch.get_num_threads()
        return min(threads, count) if self.arena_bytes <= _PRIVATE_BYTES and 2 * count > threads else 1

    def run(self, source: int, target: int, count: int, arenas: int, workers: int) -> None:
        """The addresses are of `count` dense matrices, which may be the same ones, and of `workers` arenas."""
        stages = address_of(self._program)
        program = (stages, stages + self._program.nbytes, workers, arenas, self.arena_bytes)
        launch(compiled(blocks.run_stages), workers, 1, *program, source, target, count, self.rows * self.cols)

    def gram(self, x: Panels, scale: float = 1.0, shift: float = 0.0, to_invert: bool = False) -> Panels:
        return self._symmetric(x, x, scale, [], shift, precise=True)

    def inverse(self, a: Panels) -> Panels:
        """Row operations take `[A | I]` to `[Lᵀ | L⁻¹]`, a row of blocks at a time. One square holds both results:
        `Lᵀ` above its diagonal blocks, and `L⁻¹` in the rest."""
        both, everything = self._matrix(self._short), np.arange(self._short)
        for i in range(self._short):
            j = everything
            first = np.where(j < i, j, 0)
            self._product(both.at(first, i), both.at(first, j), i - first, both.at(i, j), -1.0, [(j >= i, a.at(i, j))])
            self._stage(compiled(blocks.invert_factor, self.side), 1, both.at(i, i))
            j = everything[everything != i]
            self._product(both.at(i, i), both.at(i, j), 1, both.at(i, j), across=0)
        return self._symmetric(both, both, 1.0, [], 0.0, triangular=True)

    def symmetric(
        self,
        scale: float,
        a: Panels,
        b: Panels,
        addends: Sequence[tuple[float, Panels]],
        shift: float = 0.0,
        to_apply: bool = False,
    ) -> Panels:
        return self._symmetric(a, b, scale, addends, shift)

    def apply(self, q: Panels, x: Panels) -> Panels:
        (out,) = (wide for wide in self._wides if wide != x)
        i, j = _grouped(*np.divmod(np.arange(self._long * self._short), self._short))
        self._product(x.at(i, 0), q.at(0, j), self._short, out.at(i, j), across=self._long * self._block_bytes)
        self._top = self._first_square  # no square is read after this
        return out

    def _symmetric(
        self,
        a: Panels,
        b: Panels,
        scale: float,
        addends: Sequence[tuple[float, Panels]],
        shift: float,
        precise: bool = False,
        triangular: bool = False,
    ) -> Panels:
        """`AᵀB`, by the blocks of one triangle. Of `triangular` operands, only the lower triangle of blocks is read."""
        (i, j), out = self._triangle, self._matrix(self._short)
        first = i * triangular
        terms = [(weight, addend.at(i, j)) for weight, addend in addends]
        edges = {"mirror": np.where(i == j, -1, out.at(j, i)), "shift": shift * (i == j)}
        self._product(a.at(first, i), b.at(first, j), a.height - first, out.at(i, j), scale, terms, precise, **edges)
        return out

    def _product(
        self,
        a: Index,
        b: Index,
        depth: Index,
        out: Index,
        scale: float = 1.0,
        addends: Sequence[tuple[np.ndarray | float, Index]] = (),
        precise: bool = False,
        *,
        across: int | None = None,
        mirror: Index = -1,
        shift: np.ndarray | float = 0.0,
    ) -> None:
        """`A` is transposed, unless `across` gives the bytes from one of its blocks to the next."""
        kernel = compiled(blocks.product, self.side, _REGISTERS, across is None, precise)
        terms = [x for weight, addend in addends for x in (addend, weight)]
        work = int(np.max(depth) + 1) * self.side**3
        self._stage(kernel, work, a, across or self._block_bytes, b, depth, out, mirror, scale, shift, *terms)

    def _move(self, x: Panels, inward: bool) -> None:
        transposed = self.rows < self.cols
        height, width = (n * self.side for n in (self._long, self._short)[:: -1 if transposed else 1])
        kernel, tops = compiled(blocks.move, self.side, transposed, inward), np.arange(0, height, blocks.TILE)
        panel_bytes = x.height * x.block_bytes
        self._stage(kernel, 16 * blocks.TILE * width, tops, self.rows, self.cols, width, x.offset, panel_bytes)

    def _stage(self, kernel: int, work: int, *columns: np.ndarray | float) -> None:
        """`work` is about how many multiplications a task is worth."""
        table = np.zeros((np.broadcast(*columns).size, blocks.TASK_LENGTH))
        for i, column in enumerate(columns):
            table[:, i] = column
        self._tables.append(table)
        self._stages.append((kernel, address_of(table), len(table), max(1, _GRAIN // work)))

    def _matrix(self, height: int) -> Panels:
        matrix = Panels(self._top, height, self._block_bytes)
        self._top += height * self._short * self._block_bytes
        self.arena_bytes = max(self.arena_bytes, self._top)
        return matrix


def _grouped(i: np.ndarray, j: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort((j // _GROUP, i // _GROUP))
    return i[order], j[order]


block_polar = lru_cache(256)(BlockPolar)


def orthogonalize_on_cpu(x: Tensor, schedule: Schedule) -> Tensor:
    """`[batch, rows, cols]` to the same shape and dtype, in float32."""
    count, rows, cols = x.shape
    program, source = block_polar(rows, cols, schedule), x.float().contiguous()
    workers = program.workers(count)
    result, arenas = torch.empty_like(source), source.new_empty(workers * program.arena_bytes // 4)
    program.run(source.data_ptr(), result.data_ptr(), count, arenas.data_ptr(), workers)
    return result.to(x.dtype)
