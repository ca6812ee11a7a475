"""The SYRK in Triton: one tile of a `Product` for each program. The same kernel computes the general products.

A matrix is addressed by its offset in the arena, in units of `UNIT` elements. So one tensor descriptor, whose outer
stride is that unit, reaches every matrix of its pitch, and the mainloop can turn from hi parts to lo parts with an
integer. Where a descriptor is None, plain loads and stores take its place.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from .product import DITHER_STEPS

UNIT = tl.constexpr(128)
_ROW_STEP, _COL_STEP = (tl.constexpr(step) for step in DITHER_STEPS)


@triton.jit
def _load(arena, descriptor, matrix, pitch, row, col, ROWS: tl.constexpr, COLS: tl.constexpr):
    if descriptor is None:
        corner = arena + matrix.to(tl.int64) * UNIT + (row * pitch + col)
        tile = tl.load(corner + (tl.arange(0, ROWS)[:, None] * pitch + tl.arange(0, COLS)[None, :]))
    else:
        tile = descriptor.load([matrix, row, col]).reshape(ROWS, COLS)
    return tile


@triton.jit
def _store(arena, descriptor, matrix, pitch, row, col, tile):
    if descriptor is None:
        corner = arena + matrix.to(tl.int64) * UNIT + (row * pitch + col)
        tl.store(corner + (tl.arange(0, tile.shape[0])[:, None] * pitch + tl.arange(0, tile.shape[1])[None, :]), tile)
    else:
        descriptor.store([matrix, row, col], tile.reshape(1, tile.shape[0], tile.shape[1]))


@triton.jit
def _pick(values, index):
    chosen = values[0]
    for n in tl.static_range(1, len(values)):
        chosen = tl.where(index == n, values[n], chosen)
    return chosen


@triton.jit
def _dither(total, i, j):
    noise = (i * _ROW_STEP + j * _COL_STEP) >> 19 & 0x1FFF  # as wide as the bits that fp16 drops
    return (total.to(tl.int32, bitcast=True) + noise & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _epilogue(
    total, arena, out_descriptor, target, out_pitch, row, col, out, out_low, a_low, addends, weights,
    shift, a_low_weight, addend_count, keeps_low, low_band, transposed, mirror, dither, SIDE: tl.constexpr,
):  # fmt: skip
    """Adds what a square tile has besides its product, and stores it. Loops keep one copy of each load and store."""
    i, j = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    for n in tl.range(addend_count + (row == col and a_low_weight != 0), num_stages=1):
        at = tl.where(n < addend_count, (_pick(addends, n) // 16).to(tl.int32) + target, a_low)
        addend = _load(arena, out_descriptor, at, out_pitch, row, col, SIDE, SIDE).to(tl.float32)
        total = tl.fma(addend, tl.where(n < addend_count, _pick(weights, n), a_low_weight), total)
    if row == col:
        total = tl.where(i == j, total + shift, total)

    if mirror != 0 and row == col:
        high = total.to(tl.float16)
        high = tl.where(i >= j, high, high.T)
        _store(arena, out_descriptor, out + target, out_pitch, row, col, high)
        if keeps_low != 0:
            low = (total - high.to(tl.float32)).to(tl.float16)
            _store(arena, out_descriptor, out_low + target, out_pitch, row, col, low)
    else:
        if dither != 0 and row != col:
            total = _dither(total, row + i, col + j)
        for n in tl.range(1 + (keeps_low != 0 and (low_band == 0 or row == col)), num_stages=1):
            part, at = total.to(tl.float16), tl.where(n == 0, out, out_low) + target
            if transposed == 0:
                _store(arena, out_descriptor, at, out_pitch, row, col, part)
            if transposed != 0 or mirror != 0:
                _store(arena, out_descriptor, at, out_pitch, col, row, part.T)
            if keeps_low != 0:
                total -= part.to(tl.float32)


# Only the tile's shape, the operands' layouts and the flush are compiled in, so that a step needs few variants.
_RUN_TIME = """a a_low b b_low out out_low a_size b_size out_size factor_power addend_count split low_steps flush_steps
keeps_low low_band transposed mirror dither"""


@triton.jit(do_not_specialize=_RUN_TIME.split(), do_not_specialize_on_alignment=["factors"])
def triton_syrk(
    work, arena, factors, a_descriptor, b_descriptor, out_descriptor,
    a, a_low, b, b_low, out, out_low, addends, a_size, b_size, out_size, a_pitch, b_pitch, out_pitch,
    weights, scale, shift, a_low_weight, factor_power, addend_count, split, low_steps, flush_steps,
    keeps_low, low_band, transposed, mirror, dither,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, FLUSHES: tl.constexpr,
):  # fmt: skip
    """`addends` count sixteenths of a unit: Triton specialises a tuple's integers on whether 16 divides them."""
    work += 6 * tl.program_id(0)
    matrix, target = tl.load(work), tl.load(work + 5) * out_size
    row, col = tl.multiple_of(tl.load(work + 1), 32), tl.multiple_of(tl.load(work + 2), 32)
    first, end = tl.multiple_of(tl.load(work + 3), 32), tl.multiple_of(tl.load(work + 4), 32)
    factor = tl.load(factors + matrix, factor_power > 0, other=1.0)
    a, a_low = a + matrix * a_size, a_low + matrix * a_size
    b, b_low = b + matrix * b_size, b_low + matrix * b_size

    # A split product takes three steps for each slice of the depth: lo·hi, hi·lo and hi·hi. They are not three dots in
    # one step, which Triton before 3.9 miscompiles for SM100. Negative steps add the diagonal block of a lone lo part.
    total = tl.zeros((ROWS, COLS), tl.float32)
    flushed, flush_at = total, flush_steps - 1
    for step in range(-low_steps, (end - first) // DEPTH * tl.where(split != 0, 3, 1)):
        term = tl.where(split != 0, step % 3, 2)
        k = tl.where(step < 0, row + ROWS, first) + tl.where(split != 0, step // 3, step) * DEPTH
        a_part, b_part = tl.where((term == 0) | (step < 0), a_low, a), tl.where(term == 1, b_low, b)
        if A_TRANSPOSED:
            x = _load(arena, a_descriptor, a_part, a_pitch, k, row, DEPTH, ROWS).T
        else:
            x = _load(arena, a_descriptor, a_part, a_pitch, row, k, ROWS, DEPTH)
        if B_TRANSPOSED:
            y = _load(arena, b_descriptor, b_part, b_pitch, k, col, DEPTH, COLS)
        else:
            y = _load(arena, b_descriptor, b_part, b_pitch, col, k, COLS, DEPTH).T
        total = tl.dot(x, y, total)
        if FLUSHES:  # noqa: SIM102 - decided at compile time
            if step == flush_at:  # a branch keeps the pipeline full, where an outer loop would drain it
                flushed, total, flush_at = flushed + total, tl.zeros_like(total), flush_at + flush_steps
    if FLUSHES:
        total += flushed

    total *= scale * tl.where(factor_power == 2, factor * factor, factor)
    if ROWS == COLS:
        _epilogue(
            total, arena, out_descriptor, target, out_pitch, row, col, out, out_low, a_low, addends, weights,
            shift, a_low_weight, addend_count, keeps_low, low_band, transposed, mirror, dither, ROWS,
        )  # fmt: skip
    elif B_TRANSPOSED:  # an oblong tile is of a plain QX, which is stored as X lies
        _store(arena, out_descriptor, out + target, out_pitch, row, col, total.to(tl.float16))
    else:
        _store(arena, out_descriptor, out + target, out_pitch, col, row, total.to(tl.float16).T)


@triton.jit(do_not_specialize=["count"])
def triton_split_k_sum(parts, parts_low, out, out_low, side, count, shift, BLOCK: tl.constexpr):
    matrix, at = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in range(matrix * count, (matrix + 1) * count):
        value = tl.load(parts + part * side * side + at).to(tl.float32)
        if out_low is not None:
            value += tl.load(parts_low + part * side * side + at).to(tl.float32)
        total += value
    total += tl.where(at % (side + 1) == 0, shift, 0.0)
    high = total.to(tl.float16)
    tl.store(out + matrix * side * side + at, high)
    if out_low is not None:
        tl.store(out_low + matrix * side * side + at, (total - high.to(tl.float32)).to(tl.float16))
