"""Orthogonalization on 16-bit tensor cores, written down as a list of products for a backend to run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from .polar import polar
from .product import TILE, BlockFactor, Plane, Product, Region, Total
from .schedules import Schedule
from .tiling import lower_triangle, rectangle, tiles

# The Halley step magnifies errors in its Gram matrix and factorisation by k, about 12,000.
_GRAM_FLUSH = 2048
_FACTOR_FLUSH = 256
# Keeps the inverse factor's low plane out of fp16's subnormals.
_FACTOR_GAIN = 256.0
# A Gram product with few tiles is cut along its depth, into about this many.
_TILES_TO_FILL_A_GPU = 128


def padded_shape(rows: int, cols: int) -> tuple[int, int]:
    """Zero rows and columns do not change a polar factor."""
    short, long = sorted((rows, cols))
    short = next((side for side in (32, 64) if short <= side), -(-short // TILE) * TILE)
    long = -(-long // TILE) * TILE
    return (short, long) if rows <= cols else (long, short)


@dataclass(frozen=True)
class Stacks:
    """Stacks of matrices with one short side, each with that side first."""

    planes: tuple[Plane, ...]
    factors: Region | None = None
    """If set, each matrix stands for itself times its float32 here."""


@dataclass(frozen=True)
class Square:
    high: Plane
    low: Plane | None = None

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
        # Few rows cannot average rounding errors away, and one tile costs little, so there all squares are split.
        self.all_split = self.side <= TILE
        self.steps: list[Product | BlockFactor | Total] = []
        self.factors = Region(4 * self.batch)
        self.source = Stacks(self._new_stacks(), self.factors)
        self.result = polar(self, self.source, schedule)

    def gram(self, x: Stacks, scale: float = 1.0, shift: float = 0.0, to_invert: bool = False) -> Square:
        out = self._new_square(split=to_invert)
        for plane, first in self._numbered(x):
            depth, own = max(plane.rows, plane.cols), out.slice(first, plane.batch)
            part_depth = self._part_depth(plane.batch, depth)
            sums = self._new_square(to_invert, plane.batch * -(-depth // part_depth)) if part_depth else own
            product = Product(
                plane,
                plane,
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
                flush_every=_GRAM_FLUSH if to_invert else 0,
                part_depth=part_depth,
            )
            self.steps.append(product)
            if part_depth:
                self.steps.append(Total(sums.high, sums.low, own.high, own.low, shift))
        return out

    def _part_depth(self, batch: int, depth: int) -> int:
        """0 if cutting would not pay for the launch that adds the parts up."""
        flushes = -(-depth // _GRAM_FLUSH)
        parts = min(flushes, _TILES_TO_FILL_A_GPU // (batch * len(lower_triangle(self.side, self.tile, depth))))
        return -(-flushes // parts) * _GRAM_FLUSH if parts >= 3 else 0

    def inverse(self, a: Square) -> Square:
        assert a.low
        factor, w = self._new_plane(), self._new_plane()
        # L's and W's low planes take the place of A's, unless later products will read that.
        w_low = self._new_plane() if self.all_split else a.low
        self._cholesky(a.high, a.low, factor, w, w_low)
        self._invert_triangle(factor, a.low, w)
        out = self._new_square()
        low = w_low.t if self.all_split else None
        # W is zero above its diagonal. In the upper triangle of WᵀW, the tiles of a column are equally deep.
        entries = tiles((i, j, j, self.side) for j in range(0, self.side, TILE) for i in range(0, j + 1, TILE))
        product = Product(w.t, w.t, out.high, entries, (self.tile, self.tile), low, low, out.low, _FACTOR_GAIN**-2)
        self.steps.append(replace(product, lower=True, mirror=True, dither=True))
        return out

    def _cholesky(self, high: Plane, low: Plane, factor: Plane, w: Plane, w_low: Plane) -> None:
        """Left-looking, in split precision: `factor` gets L below the diagonal blocks, and `w` their inverses."""
        for j in range(0, self.side, TILE):
            rows = range(j, self.side, TILE)
            if j:
                update = Product(factor, factor, factor, tiles((i, j, 0, j) for i in rows), scale=-1.0)
                update = replace(update, addends=((1.0, high), (1.0, low)), lower=True, flush_every=_FACTOR_FLUSH)
                self.steps.append(replace(update, a_low=low, b_low=low, out_low=low))
            column = factor if j else high
            self.steps.append(BlockFactor(column, low, w, w_low, j, self.tile, _FACTOR_GAIN))
            if len(rows) > 1:
                solve = Product(column, w, factor, tiles((i, j, j, j + TILE) for i in rows[1:]), scale=1 / _FACTOR_GAIN)
                self.steps.append(replace(solve, a_low=low, b_low=low, out_low=low, flush_every=_FACTOR_FLUSH))

    def _invert_triangle(self, factor: Plane, low: Plane, w: Plane) -> None:
        """Doubles the inverted diagonal blocks of `w` until one is left: `W₂₁ = -W₂₂ L₂₁ W₁₁`.

        A spike in X lies in a few columns of L, whose rounding would not average out, so `L₂₁ W₁₁` is split. In `low`,
        W's blocks replace L's as those are used up.
        """
        size = TILE
        while size < self.side:
            corners = [
                (i, j, middle)
                for middle in range(size, self.side, 2 * size)
                for i in range(middle, min(middle + size, self.side), TILE)
                for j in range(middle - size, middle, TILE)
            ]
            half = self._new_plane()
            # The second is taken transposed, so that in both the tiles of a column are equally deep.
            right, left = tiles((i, j, j, m) for i, j, m in corners), tiles((j, i, m, i + TILE) for i, j, m in corners)
            self.steps += [
                Product(factor, w.t, half.t, right, a_low=low, b_low=low.t, scale=1 / _FACTOR_GAIN),
                Product(half, w, w.t, left, out_low=low.t if 2 * size < self.side else None, scale=-1.0),
            ]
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
        # For a spiked X, Q is a large multiple of I less the spike, and fp16 is too coarse for its diagonal.
        out = self._new_square(split=to_apply)
        terms = [(weight, x.high) for weight, x in addends]
        terms += [(weight, x.low) for weight, x in addends if x.low and self.all_split]
        product = Product(
            a.high,
            b.high,
            out.high,
            lower_triangle(self.side, self.tile, self.side),
            (self.tile, self.tile),
            a.low,
            b.low,
            out.low,
            scale,
            tuple(terms),
            shift,
            lower=True,
            mirror=True,
            dither=to_apply,
        )
        self.steps.append(product)
        return out

    def apply(self, q: Square, x: Stacks) -> Stacks:
        result = Stacks(self._new_stacks())
        for (plane, first), out in zip(self._numbered(x), result.planes, strict=True):
            product = Product(
                q.high.slice(first, plane.batch),
                plane.t,
                out,
                rectangle(self.side, self.tile, max(plane.rows, plane.cols)),
                (self.tile, TILE),
                a_low=q.low and q.low.slice(first, plane.batch),
                factors=x.factors,
                first_factor=first,
                factor_power=1 if x.factors else 0,
            )
            self.steps.append(product)
        return result

    def _numbered(self, x: Stacks) -> list[tuple[Plane, int]]:
        firsts = accumulate((plane.batch for plane in x.planes), initial=0)
        return list(zip(x.planes, firsts, strict=False))

    def _new_stacks(self) -> tuple[Plane, ...]:
        region, planes = Region(0), []
        for count, rows, cols, tall in self.stacks:
            planes.append(Plane(region, region.size, count, rows, cols, transposed=tall))
            region.size += count * planes[-1].matrix_bytes
        return tuple(planes)

    def _new_plane(self, batch: int | None = None) -> Plane:
        batch = batch or self.batch
        return Plane(Region(2 * batch * self.side**2), 0, batch, self.side, self.side)

    def _new_square(self, split: bool = False, batch: int | None = None) -> Square:
        return Square(self._new_plane(batch), self._new_plane(batch) if split or self.all_split else None)
