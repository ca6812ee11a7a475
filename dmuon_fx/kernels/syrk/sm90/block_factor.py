"""The inverse Cholesky factor of a 128 × 128 block, in the registers of one thread block.

This is Gaussian elimination on `[A | I]` in one square: each eliminated column of A makes room for one of the inverse.
A is symmetric, so the pivot row also gives the multipliers, and a step takes one broadcast and one barrier.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float16, Float32, Int32, const_expr, cute, range_constexpr

from .interface import FACTOR_GRID, FACTOR_SIZE
from .memory import global_matrices, strided_parameters

_GRID = FACTOR_GRID  # thread (y, x) holds the rows y + 16a and the columns x + 16b
_HELD = FACTOR_SIZE // _GRID


def _row() -> Any:
    return cute.make_rmem_tensor(((4, 2),), Float32)


def _load_upper(block: Any, high: Any, low: Any, first: tuple[Any, Any, Any], y: Any, x: Any) -> None:
    """Only the lower triangle is in memory. It is read along its rows, and transposed in shared memory."""
    places = [(b, a) for a in range(_HELD) for b in range(a, _HELD)]
    layout = cute.make_layout((_GRID, _GRID, len(places)), stride=(_GRID + 1, 1, _GRID * (_GRID + 1)))
    transposed = cute.make_tensor(cute.arch.alloc_smem(Float32, cute.cosize(layout)), layout)
    for n, (b, a) in enumerate(places):
        at = (first[0], first[1] + _GRID * b, first[2] + _GRID * a)
        transposed[x, y, n] = high[at].to(Float32) + low[at].to(Float32)
    cute.arch.sync_threads()
    for n, place in enumerate(places):
        block[place] = transposed[y, x, n]


def _eliminate(block: Any, rows: Iterable[int], band: int, multipliers: Any, across: Any, in_pivot_column: Any) -> None:
    for a in rows:
        for b in range(_HELD):
            if b <= band or b >= a:  # between them lies A's lower triangle, which nothing reads
                block[b, a] += multipliers[a] * across[b]
        block[band, a] = Float32(cutlass.select_(in_pivot_column, multipliers[a], block[band, a]))


@dataclass(frozen=True)
class HopperBlockFactor:
    @cute.jit
    def __call__(self) -> None:
        """Never runs. It gives the compiler the types of the parameters, which `kernels.py` fills."""
        self.kernel([strided_parameters() for _ in range(4)], Int32(0), Float32(0)).launch(
            grid=(1, 1, 1), block=(_GRID * _GRID, 1, 1)
        )

    @cute.kernel
    def kernel(self, operands: Any, corner: Int32, gain: Float32) -> None:
        high, low, out, out_low = [global_matrices(*x) for x in operands]
        matrix, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        y, x = thread // _GRID, thread & _GRID - 1
        # Two pivot rows, used in turn, each laid out so that a thread's entries are two 16-byte reads.
        layout = cute.make_layout(((4, 2), _GRID, 2), stride=((1, 4 * _GRID), 4, FACTOR_SIZE))
        published = cute.make_tensor(cute.arch.alloc_smem(Float32, 2 * FACTOR_SIZE, alignment=16), layout)
        block = cute.make_rmem_tensor(cute.make_layout(((4, 2), _HELD)), Float32)  # by (b, a)
        pivots = cute.make_rmem_tensor(_HELD, Float32)
        block.fill(0.0)
        pivots.fill(1.0)
        _load_upper(block, high, low, (matrix, corner + y, corner + x), y, x)

        for band in range_constexpr(_HELD):
            across, multipliers = (_row(), _row())
            across.fill(0.0)
            multipliers.fill(0.0)
            for step in cutlass.range(_GRID, unroll=2):
                pivot_row = published[None, None, step & 1]
                if y == step:
                    cute.autovec_copy(block[None, band], pivot_row[None, x])
                cute.arch.sync_threads()
                pivot, next_across, down = pivot_row[band, step], _row(), _row()
                cute.autovec_copy(pivot_row[None, x], next_across)
                cute.autovec_copy(pivot_row[None, y], down)
                # Later bands hold no pivot yet, so they lag a step and fill the wait for these reads.
                _eliminate(block, range(band + 1, _HELD), band, multipliers, across, x == step - 1)
                across.store(next_across.load())
                multipliers.store(down.load() * -cute.arch.rcp_approx(pivot))
                multipliers[band] = multipliers[band] if y > step else Float32(0)
                pivots[band] = pivot if y == step else pivots[band]
                _eliminate(block, range(band, band + 1), band, multipliers, across, x == step)
            _eliminate(block, range(band + 1, _HELD), band, multipliers, across, x == _GRID - 1)

        for a in range_constexpr(_HELD):
            scale = gain * cute.math.rsqrt(pivots[a])
            stretch = scale.to(Float16).to(Float32) * cute.arch.rcp_approx(scale)
            for b in range_constexpr(_HELD):
                value = Float32(0)
                if const_expr(b < a):
                    value = block[b, a] * scale
                elif const_expr(b == a):
                    value = block[b, a] * scale if x < y else scale * Float32(x == y)
                at = (matrix, corner + y + _GRID * a, corner + x + _GRID * b)
                rounded = (value * stretch).to(Float16)
                out[at] = rounded
                out_low[at] = (value - rounded.to(Float32)).to(Float16)
