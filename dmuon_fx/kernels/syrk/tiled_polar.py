"""Orthogonalization on 16-bit tensor cores, written down as a list of products for a backend to run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from ...polar import Schedule, polar
from .product import TILE, BlockFactor, MatrixBatch, Product, Region, SplitKSum
from .tiling import lower_triangle, rectangle, tiles

# The Halley step magnifies errors in its Gram matrix and factorisation by k, about 12,000.
_GRAM_FLUSH = 256
_FINE_FLUSH = 128  # for the factorisation, and for a short side too small to average errors away
_DEEPEST_PART = 16384  # beyond this, what a flush leaves in the accumulator is large enough to matter
# Columns of the factorisation. A column's update has few tiles, so a deeper one would leave most of the GPU idle.
_PANEL = 1024
# Keeps the inverse factor's lo part out of fp16's subnormals.
_FACTOR_GAIN = 256.0
# Few rows cannot average rounding errors away, and small squares cost little, so up to here they are all split.
_SPLIT_HALLEY_SIDE = 640
# Split-K: a Gram product with few tiles is cut along its depth, into about this many.
_TILES_TO_FILL_A_GPU = 128
_SHALLOWEST_PART = 2048


def padded_shape(rows: int, cols: int) -> tuple[int, int]:
    """Zero rows and columns do not change a polar factor."""
    short, long = sorted((rows, cols))
    short = next((side for side in (32, 64) if short <= side), -(-short // TILE) * TILE)
    long = -(-long // TILE) * TILE
    return (short, long) if rows <= cols else (long, short)


@dataclass(frozen=True)
class Stacks:
    """Stacks of matrices with one short side, each with that side first."""

    matrices: tuple[MatrixBatch, ...]
    factors: Region | None = None
    """If set, each matrix stands for itself times its float32 here."""


@dataclass(frozen=True)
class Square:
    """A batch of square matrices, as their hi parts and perhaps their lo parts."""

    high: MatrixBatch
    low: MatrixBatch | None = None

    @property
    def t(self) -> "Square":
        return Square(self.high.t, self.low and self.low.t)

    def slice(self, first: int, count: int) -> "Square":
        return Square(self.high.slice(first, count), self.low and self.low.slice(first, count))


class TiledPolar:
    """The products that take `source` to `result`, for padded stacks `(count, rows, cols, tall)` of one short side.

    `tall` is as before padding: the longer side's Gram matrix is singular, and its null space would amplify rounding.
    """

    gram_space_pays = True  # with symmetric products, it never costs more

    def __init__(self, stacks: Sequence[tuple[int, int, int, bool]], schedule: Schedule) -> None:
        self.stacks = stacks
        self.side = min(stacks[0][1:3])
        self.tile = min(self.side, TILE)
        self.batch = sum(stack[0] for stack in stacks)
        self.all_split = self.side <= (_SPLIT_HALLEY_SIDE if schedule.rational else TILE)
        self.steps: list[Product | BlockFactor | SplitKSum] = []
        self.factors = Region(4 * self.batch)
        self.source = Stacks(self._new_stacks(), self.factors)
        self.result = polar(self, self.source, schedule)

    def gram(self, x: Stacks, scale: float = 1.0, shift: float = 0.0, to_invert: bool = False) -> Square:
        out = self._new_square(split=to_invert)
        flush_every = _GRAM_FLUSH if self.side > 2 * TILE else _FINE_FLUSH
        for stack, first in self._numbered(x):
            depth, own = max(stack.rows, stack.cols), out.slice(first, stack.batch)
            part_depth = self._part_depth(stack.batch, depth)
            sums = self._new_square(to_invert, stack.batch * -(-depth // part_depth)) if part_depth else own
            product = Product(
                stack,
                stack,
                sums.high,
                lower_triangle(self.side, self.tile, depth, part_depth),
                (self.tile, self.tile),
                out_low=sums.low,
                scale=scale,
                shift=0.0 if part_depth else shift,
                factors=x.factors,
                first_factor=first,
                factor_power=2 if x.factors else 0,
                lower=True,
                mirror=not to_invert,
                flush_every=flush_every if to_invert else 0,
                part_depth=part_depth,
            )
            self.steps.append(product)
            if part_depth:
                self.steps.append(SplitKSum(sums.high, sums.low, own.high, own.low, shift))
        return out

    def _part_depth(self, batch: int, depth: int) -> int:
        """0 if the sum stays whole: two parts do not pay for the launch that adds them up."""
        spans, tile_count = -(-depth // _SHALLOWEST_PART), batch * len(lower_triangle(self.side, self.tile, depth))
        for_speed = min(spans, _TILES_TO_FILL_A_GPU // tile_count)
        parts = max(for_speed if for_speed > 2 else 1, -(-depth // _DEEPEST_PART))
        return -(-spans // parts) * _SHALLOWEST_PART if parts > 1 else 0

    def inverse(self, a: Square) -> Square:
        # L's lo part and then W's take the place of A's, unless a later product will read that.
        low = self._new_part() if self.all_split else a.low
        factor, w = Square(self._new_part(), low), Square(self._new_part(), low)
        self._cholesky(a, factor, w)
        self._invert_triangle(factor, w)
        # W is zero above its diagonal. In the upper triangle of WᵀW, the tiles of a column are equally deep.
        entries = tiles((i, j, j, self.side) for j in range(0, self.side, TILE) for i in range(0, j + 1, TILE))
        w, out, banded = self._as_operand(w.t), self._new_square(split=True), not self.all_split
        self._add(w, w, out, entries, scale=_FACTOR_GAIN**-2, lower=True, mirror=True, low_band=banded, dither=banded)
        return out

    def _cholesky(self, a: Square, factor: Square, w: Square) -> None:
        """In split precision: `factor` gets L below the diagonal blocks, and `w` their inverses.

        It is left-looking within a panel, and each finished panel updates all that lies to its right at once.
        """
        assert a.low and w.low
        add, panel = partial(self._add, flush_every=_FINE_FLUSH), _PANEL if self.side > 2 * _PANEL else self.side
        for j in range(0, self.side, TILE):
            rows, column = range(j, self.side, TILE), factor if j else a
            if j:
                first = (j - 1) // panel * panel
                entries = tiles((i, col, first, j) for col in ((j,) if j % panel else rows) for i in rows if i >= col)
                rest = factor if first else a
                assert rest.low
                add(
                    factor, factor, factor, entries, scale=-1.0, addends=((1.0, rest.high), (1.0, rest.low)), lower=True
                )
            self.steps.append(
                BlockFactor(column.high, w.low if j else a.low, w.high, w.low, j, self.tile, _FACTOR_GAIN)
            )
            if len(rows) > 1:
                add(column, w, factor, tiles((i, j, j, j + TILE) for i in rows[1:]), scale=1 / _FACTOR_GAIN)

    def _invert_triangle(self, factor: Square, w: Square) -> None:
        """Doubles the inverted diagonal blocks of `w` until one is left: `W₂₁ = -W₂₂ L₂₁ W₁₁`.

        A spike in X lies in a few columns of L, whose rounding would not average out, so `L₂₁ W₁₁` is always split.
        """
        size = TILE
        while size < self.side:
            corners = [
                (i, j, middle)
                for middle in range(size, self.side, 2 * size)
                for i in range(middle, min(middle + size, self.side), TILE)
                for j in range(middle - size, middle, TILE)
            ]
            half, out = self._new_square(), w if 2 * size < self.side else self._as_operand(w)
            # The second is taken transposed, so that in both the tiles of a column are equally deep.
            self._add(factor, w.t, half.t, tiles((i, j, j, m) for i, j, m in corners), scale=1 / _FACTOR_GAIN)
            self._add(half, self._as_operand(w), out.t, tiles((j, i, m, i + TILE) for i, j, m in corners), scale=-1.0)
            size *= 2

    def symmetric(
        self,
        scale: float,
        a: Square,
        b: Square,
        addends: Sequence[tuple[float, Square]],
        shift: float = 0.0,
        to_apply: bool = False,
    ) -> Square:
        # For a spiked X, H and Q are large multiples of I less the spike, and fp16 is too coarse for their diagonals.
        out, banded = self._new_square(split=to_apply), to_apply and not self.all_split
        terms = [(weight, self._as_operand(x)) for weight, x in addends]
        self._add(
            a if banded else self._as_operand(a),
            self._as_operand(b),
            out,
            lower_triangle(self.side, self.tile, self.side),
            scale=scale,
            addends=tuple((weight, part) for weight, x in terms for part in (x.high, x.low) if part),
            shift=shift,
            a_low_weight=sum((weight for weight, x in addends if x is a and a.low and banded), 0.0),
            low_band=to_apply,
            lower=True,
            mirror=True,
            dither=to_apply,
        )
        return out

    def apply(self, q: Square, x: Stacks) -> Stacks:
        result = Stacks(self._new_stacks())
        for (stack, first), out in zip(self._numbered(x), result.matrices, strict=True):
            product = Product(
                q.high.slice(first, stack.batch),
                stack.t,
                out,
                rectangle(self.side, self.tile, max(stack.rows, stack.cols)),
                (self.tile, TILE),
                a_low=q.low and q.low.slice(first, stack.batch),
                factors=x.factors,
                first_factor=first,
                factor_power=1 if x.factors else 0,
                applies=True,
            )
            self.steps.append(product)
        return result

    def _add(self, a: Square, b: Square, out: Square, entries: np.ndarray, **options: Any) -> None:
        shape = (self.tile, self.tile)
        self.steps.append(Product(a.high, b.high, out.high, entries, shape, a.low, b.low, out.low, **options))

    def _as_operand(self, x: Square) -> Square:
        return x if self.all_split else Square(x.high)

    def _numbered(self, x: Stacks) -> list[tuple[MatrixBatch, int]]:
        firsts = accumulate((stack.batch for stack in x.matrices), initial=0)
        return list(zip(x.matrices, firsts, strict=False))

    def _new_stacks(self) -> tuple[MatrixBatch, ...]:
        region, stacks = Region(0), []
        for count, rows, cols, tall in self.stacks:
            stacks.append(MatrixBatch(region, region.size, count, rows, cols, transposed=tall))
            region.size += count * stacks[-1].matrix_bytes
        return tuple(stacks)

    def _new_part(self, batch: int | None = None) -> MatrixBatch:
        batch = batch or self.batch
        return MatrixBatch(Region(2 * batch * self.side**2), 0, batch, self.side, self.side)

    def _new_square(self, split: bool = False, batch: int | None = None) -> Square:
        return Square(self._new_part(batch), self._new_part(batch) if split or self.all_split else None)
