"""The inverse Cholesky factor of a diagonal block in Triton, with one program for each matrix.

This is elimination by columns on `A` stacked over `I`, kept in one square: as a panel of columns of `A` is eliminated,
the same columns of `L⁻ᵀ` take its place. Only a panel's small diagonal block is eliminated one pivot at a time.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

PANEL = tl.constexpr(16)
_LOW_GAIN = tl.constexpr(2048.0)  # keeps a lo part out of fp16's subnormals


@triton.jit
def _split(x):
    high = x.to(tl.float16)
    return high, ((x - high.to(tl.float32)) * _LOW_GAIN).to(tl.float16)


@triton.jit
def _split_dot(a, b):
    """About as exact as float32. Unlike `tf32x3`, it compiles for AMD too."""
    a_high, a_low = _split(a)
    b_high, b_low = _split(b)
    return tl.dot(a_high, b_high, tl.dot(a_low, b_high, tl.dot(a_high, b_low)) * (1 / _LOW_GAIN))


@triton.jit
def _eliminate(block):
    """`L⁻¹`, by Gaussian elimination on `[A | I]` in one square. The compiler drops the terms that are -0.0."""
    i, j = tl.arange(0, PANEL)[:, None], tl.arange(0, PANEL)[None, :]
    pivots = tl.sum(tl.where(i == j, block, 0.0), 0, keep_dims=True)
    for step in tl.static_range(PANEL - 1):
        below = (j == step) & (i > step)
        row = tl.sum(tl.where(i == step, block, -0.0), 0, keep_dims=True)
        column = tl.sum(tl.where(below, block, -0.0), 1, keep_dims=True)
        pivot = tl.sum(tl.where(j == step, pivots, -0.0), 1, keep_dims=True)
        scaled = tl.where(j == step, 1.0, row) * (1 / pivot)
        pivots = tl.where(j > step, tl.fma(-row, scaled, pivots), pivots)
        block = tl.fma(-column, scaled, tl.where(below, 0.0, block))
    pivots = tl.sum(tl.where(i == j, pivots, 0.0), 1, keep_dims=True)
    return tl.where(j < i, block, (i == j).to(tl.float32)) * tl.rsqrt(pivots)


@triton.jit(do_not_specialize=["number"])
def triton_block_factor(high, low, out, out_low, side, number, gain, SIZE: tl.constexpr):
    PANELS: tl.constexpr = SIZE // PANEL
    i, j, own = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :], tl.arange(0, PANEL)[None, :]
    corner = tl.program_id(0).to(tl.int64) * side * side + number * SIZE * (side + 1)
    at = corner + (i * side + j)
    block = tl.load(high + at).to(tl.float32) + tl.load(low + at).to(tl.float32)
    tl.debug_barrier()  # `out_low` may be `low`
    panels = tl.arange(0, PANELS)
    for p in tl.range(PANELS, num_stages=1):
        panel = tl.sum(tl.where(panels[None, :, None] == p, block.reshape(SIZE, PANELS, PANEL), 0.0), 1)
        pivot_block = tl.sum(tl.where(panels[:, None, None] == p, panel.reshape(PANELS, PANEL, PANEL), 0.0), 0)
        in_pivot_block, columns = i // PANEL == p, p * PANEL + own
        # Down to the diagonal, the panel becomes columns of L⁻ᵀ, and below the pivot block, columns of L.
        panel = _split_dot(tl.where(in_pivot_block, (i == columns).to(tl.float32), panel), _eliminate(pivot_block).T)
        block = tl.where(in_pivot_block, 0.0, block) - _split_dot(panel, panel.T)

        inverse = tl.where(i <= columns, gain * panel, 0.0)
        diagonal = tl.sum(tl.where(i == columns, inverse, 0.0), 0, keep_dims=True)
        rounded = (inverse * (diagonal.to(tl.float16).to(tl.float32) / diagonal)).to(tl.float16)
        transposed = corner + (columns * side + i)
        tl.store(out + transposed, rounded)
        tl.store(out_low + transposed, (inverse - rounded.to(tl.float32)).to(tl.float16))
