"""The three kinds of launch that orthogonalization needs, described as data: SYRK or GEMM, Cholesky block, split-K sum.

Every matrix is fp16 and padded to whole tiles, so no kernel has a ragged edge. Where fp16 is too coarse, a value is
the sum of two fp16 numbers: its hi part, and its lo part, which is what rounding lost.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..launch import Launch

TILE = 128
MOST_ADDENDS = 4
# Steps of the R2 low-discrepancy sequence (Roberts, 2018) as 32-bit fractions, for dithering by row and column.
DITHER_STEPS = (0xC13FA9A9 - (1 << 32), 0x91E10DA5 - (1 << 32))


@dataclass(eq=False)
class Region:
    """Bytes in the arena. `offset` is set once all lifetimes are known."""

    size: int
    offset: int = 0


@dataclass(frozen=True)
class MatrixBatch:
    """`[batch, rows, cols]` in fp16, `start` bytes into a region. If transposed, it is used with its sides swapped."""

    region: Region
    start: int
    batch: int
    rows: int
    cols: int
    transposed: bool = False

    @property
    def offset(self) -> int:
        return self.region.offset + self.start

    @property
    def matrix_bytes(self) -> int:
        return 2 * self.rows * self.cols

    @property
    def t(self) -> "MatrixBatch":
        return replace(self, transposed=not self.transposed)

    def slice(self, first: int, count: int) -> "MatrixBatch":
        return replace(self, start=self.start + first * self.matrix_bytes, batch=count)

    def tensor(self, arena: Tensor) -> Tensor:
        """As it lies in memory."""
        shape, strides = (self.batch, self.rows, self.cols), (self.rows * self.cols, self.cols, 1)
        return arena.view(torch.float16).as_strided(shape, strides, self.offset // 2)


@dataclass(frozen=True, eq=False)
class Product:
    """`out = scale·ABᵀ + Σ weight·addend + shift·I` on the listed tiles of every matrix in a batch.

    A tile may overwrite a part of `A` that no other tile reads.
    """

    a: MatrixBatch
    b: MatrixBatch
    out: MatrixBatch
    tiles: np.ndarray
    """One `(row, col, first k, end k)` for each tile of one matrix."""
    tile_shape: tuple[int, int] = (TILE, TILE)
    a_low: MatrixBatch | None = None
    """With `b_low`, the product is split: lo·hi + hi·lo + hi·hi. Alone, it was stored as a `low_band`."""
    b_low: MatrixBatch | None = None
    out_low: MatrixBatch | None = None
    """Gets the lo part of the result."""
    scale: float = 1.0
    addends: tuple[tuple[float, MatrixBatch], ...] = ()
    shift: float = 0.0
    a_low_weight: float = 0.0
    """The diagonal of a lone `a_low`, or its whole band, is added with this weight."""
    low_band: bool = False
    """`out_low` is kept only in blocks on the diagonal, whose size is the backend's."""
    factors: Region | None = None
    """A float32 for each matrix, from `first_factor` on; `scale` is multiplied by it, `factor_power` times."""
    first_factor: int = 0
    factor_power: int = 0
    lower: bool = False
    """The upper right quarter of a whole diagonal tile need not be computed."""
    mirror: bool = False
    """The result is symmetric: what lies off the diagonal is also stored transposed.

    Without `out_low`, it equals its transpose exactly: later products would amplify any difference.
    """
    dither: bool = False
    """Away from the diagonal, round by position, so that equal entries do not all err the same way.

    It leaves no lo part there.
    """
    flush_every: int = 0
    """Tensor cores truncate as they accumulate. If set, partial sums are rounded after this many terms."""
    part_depth: int = 0
    """Split-K. If set, the tiles cut each sum into parts this long, and `out` has a matrix for each part."""
    applies: bool = False
    """This is `QX`: the tiles fill a rectangle, nothing is added, and `out` lies as `X` does. Tiles may be oblong."""

    @property
    def padded_addends(self) -> tuple[tuple[float, MatrixBatch], ...]:
        """One compiled kernel takes any number of them, and reads only the real ones."""
        return (*self.addends, *[(0.0, self.out)] * (MOST_ADDENDS - len(self.addends)))

    def target(self, matrix: Any, first_k: Any) -> Any:
        """The matrix of `out` that a tile goes to."""
        if not self.part_depth:
            return matrix
        return matrix * (self.out.batch // self.a.batch) + first_k // self.part_depth

    @property
    def operands(self) -> list[MatrixBatch]:
        named = (self.a, self.b, self.out, self.a_low, self.b_low, self.out_low)
        return [*filter(None, named), *(addend for _, addend in self.addends)]

    @property
    def flushes(self) -> bool:
        return 0 < self.flush_every < int((self.tiles[:, 3] - self.tiles[:, 2]).max())

    def factor_tensor(self, arena: Tensor) -> Tensor:
        first = self.factors.offset // 4 + self.first_factor if self.factors else 0
        return arena.view(torch.float32)[first : first + self.a.batch]


@dataclass(frozen=True)
class BlockFactor:
    """`gain·L⁻¹`, where `LLᵀ` is the diagonal block of `high + low` at `corner`.

    The block's upper right quarter is not read. The result goes to the same block of `out + out_low`. In `out` alone,
    each row is stretched by what rounding did to its diagonal entry: unlike that rounding, this cannot uncover a spike.
    """

    high: MatrixBatch
    low: MatrixBatch
    out: MatrixBatch
    out_low: MatrixBatch
    corner: int
    size: int
    gain: float

    @property
    def operands(self) -> list[MatrixBatch]:
        return [self.high, self.low, self.out, self.out_low]


@dataclass(frozen=True)
class SplitKSum:
    """`out = Σ parts + shift·I`, where each matrix has as many consecutive parts. Both have lo parts, or neither."""

    parts: MatrixBatch
    parts_low: MatrixBatch | None
    out: MatrixBatch
    out_low: MatrixBatch | None
    shift: float

    @property
    def operands(self) -> list[MatrixBatch]:
        return [*filter(None, (self.parts, self.parts_low, self.out, self.out_low))]


class Kernels(Hashable, Protocol):
    """The kernels of one device. A launch that is not `alone` will share the device with other streams' work."""

    name: str
    device: torch.device

    def probe(self) -> None:
        """Launches something small, and raises if that fails."""

    def product(self, product: Product, spare: float = 0.0) -> Launch: ...

    def block_factor(self, factor: BlockFactor) -> Launch: ...

    def split_k_sum(self, step: SplitKSum) -> Launch: ...
