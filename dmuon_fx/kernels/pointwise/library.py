"""What generated kernels call: finding a block's elements from the table, moving them, and a little maths.

A table row starts with its first block and four sizes; addresses and constants follow. A `span` tells where a block
lies in a tensor: a start, offsets, a mask and the block's number, and then for matrices each element's matrix, row
and column. A tile's span ends with the tile's own row and column.
"""

import triton
import triton.language as tl

# A packed block is scaled by a power of 2^EXPONENT_STEP, which puts its peak in [2^-1, 2^15). The steps are coarse so
# that the blocks of one matrix nearly always agree.
EXPONENT_STEP = tl.constexpr(16)


@triton.jit
def _size(entry, ALIGNED: tl.constexpr):
    size = tl.load(entry)
    return tl.multiple_of(size, 4) if ALIGNED else size


@triton.jit
def flat_span(row, BLOCK: tl.constexpr, ALIGNED: tl.constexpr):
    block = tl.program_id(0) - tl.load(row)
    offsets = tl.arange(0, BLOCK)
    left = tl.minimum(_size(row + 1, ALIGNED) - block * BLOCK, BLOCK).to(tl.int32)
    mask = offsets < (tl.multiple_of(left, 4) if ALIGNED else left)
    return block * BLOCK, offsets, mask, block


@triton.jit
def matrix_span(row, BLOCK: tl.constexpr, ALIGNED: tl.constexpr, sides, matrices):
    block = (tl.program_id(0) - tl.load(row)).to(tl.int32)
    rows, cols = tl.load(row + 1).to(tl.int32), _size(row + 2, ALIGNED)
    pitch, blocks = tl.multiple_of(tl.load(row + 3), 32).to(tl.int32), tl.load(row + 4).to(tl.int32)
    padded = block % blocks * BLOCK + tl.arange(0, BLOCK)
    i, j = padded // pitch, padded % pitch
    width, matrix = cols.to(tl.int32), block // blocks
    if sides is not None:
        start, offsets = _look_up(sides, matrices, matrix, i, j, rows, width, ALIGNED)
    else:
        start, offsets = matrix * cols * rows, i * width + j
    return start, offsets, (i < rows) & (j < width), block.to(tl.int64), matrix, i, j


@triton.jit
def tile_span(row, ROWS: tl.constexpr, COLS: tl.constexpr, ALIGNED: tl.constexpr, sides, matrices):
    block = (tl.program_id(0) - tl.load(row)).to(tl.int32)
    rows, cols = tl.load(row + 1).to(tl.int32), _size(row + 2, ALIGNED)
    width = cols.to(tl.int32)
    down, across = (rows + ROWS - 1) // ROWS, (width + COLS - 1) // COLS
    matrix, top = block // (down * across), block // across % down * ROWS
    below = tl.arange(0, ROWS)[:, None]
    i, j = top + below, block % across * COLS + tl.arange(0, COLS)[None, :]
    if sides is not None:
        start, offsets = _look_up(sides, matrices, matrix, i, j, rows, width, ALIGNED)
    else:
        start, offsets = (matrix.to(tl.int64) * rows + top) * cols, below * width + j
    return start, offsets, (i < rows) & (j < width), block.to(tl.int64), matrix, i, j, top // ROWS, block % across


@triton.jit
def _look_up(sides_entry, matrices_entry, matrix, i, j, rows, cols, ALIGNED: tl.constexpr):
    # Rounding down to whole vectors changes nothing, but tells the compiler that it can load them whole.
    VECTOR: tl.constexpr = 4 if ALIGNED else 1
    sides = _pointer(sides_entry, tl.int64, False)
    offsets = tl.load(sides + i, i < rows, other=0) + tl.load(sides + rows + j // VECTOR * VECTOR, j < cols, other=0)
    start = tl.load(_pointer(matrices_entry, tl.int64, False) + matrix)
    return start // VECTOR * VECTOR, offsets.to(tl.int32) // VECTOR * VECTOR + j % VECTOR


@triton.jit
def _pointer(entry, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    pointer = tl.load(entry).to(tl.pointer_type(DTYPE))
    return tl.multiple_of(pointer, 16) if ALIGNED else pointer


@triton.jit
def load(entry, span, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    return tl.load(_pointer(entry, DTYPE, ALIGNED) + span[0] + span[1], span[2], other=0)


@triton.jit
def store(entry, span, value, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    tl.store(_pointer(entry, DTYPE, ALIGNED) + span[0] + span[1], value.to(DTYPE), span[2])


@triton.jit
def scalar(entry, DTYPE: tl.constexpr):
    return tl.load(_pointer(entry, DTYPE, False))


@triton.jit
def _divided(offset_entry, width_entry, span):
    """The line of the block's start and, from that line's start, each element's offset."""
    # Only the block's start needs a 64-bit division.
    start, width = tl.load(offset_entry) + span[0], tl.load(width_entry)
    return start // width, (start % width).to(tl.uint32) + span[1].to(tl.uint32), width.to(tl.uint32)


@triton.jit
def line_scale(entry, offset_entry, width_entry, span):
    first, offsets, width = _divided(offset_entry, width_entry, span)
    return tl.load(_pointer(entry, tl.float32, False) + first + (offsets // width).to(tl.int32), span[2], other=0)


@triton.jit
def line_lookup(entry, table_entry, offset_entry, period_entry, inner_entry, span):
    first, offsets, period = _divided(offset_entry, period_entry, span)
    inner = tl.load(inner_entry)
    lines = offsets // period * inner.to(tl.uint32) + offsets % inner.to(tl.uint32)
    places = tl.load(_pointer(table_entry, tl.int64, False) + first * inner + lines.to(tl.int32), span[2], other=0)
    return tl.load(_pointer(entry, tl.float32, False) + places, span[2], other=0)


@triton.jit
def _line(row, span, AXIS: tl.constexpr):
    """Each element's line along this axis, counted through the matrices, and whether it is in one."""
    size, index = tl.load(row + 2 - AXIS).to(tl.int32), span[6 - AXIS]
    return span[4].to(tl.int64) * size + index, index < size


@triton.jit
def by_matrix(entry, row, span, AXIS: tl.constexpr):
    if AXIS is None:
        values = tl.load(_pointer(entry, tl.float32, False) + span[4])
    else:
        line, inside = _line(row, span, AXIS)
        values = tl.load(_pointer(entry, tl.float32, False) + line, inside, other=0)
    return values


@triton.jit
def constant(entry):
    return tl.load(entry).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def wide_constant(entry):
    return tl.load(entry).to(tl.float64, bitcast=True)


@triton.jit
def _padded(entry, span):
    return _pointer(entry, tl.float16, True) + span[3] * span[1].shape[0] + tl.arange(0, span[1].shape[0])


@triton.jit
def unpack(entry, span):
    return tl.load(_padded(entry, span)).to(tl.float32)


@triton.jit
def unpack_tile(entry, row, span):
    pitch, size = tl.multiple_of(tl.load(row + 3), 32).to(tl.int32), tl.multiple_of(tl.load(row + 4), 32)
    first = _pointer(entry, tl.float16, True) + span[4] * size
    return tl.load(first + (span[5] * pitch + span[6]), span[2], other=0).to(tl.float32)


@triton.jit
def narrow(span, value):
    """The block in fp16 at a scale of its own, and that scale's step."""
    value = tl.where(span[2], value, 0.0)
    step = (tl.max(tl.abs(value)).to(tl.int32, bitcast=True) >> 23 & 0xFF) // EXPONENT_STEP
    root = (127 + 63 - step * (EXPONENT_STEP // 2) << 23).to(tl.float32, bitcast=True)  # the scale itself may overflow
    return (value * root * root).to(tl.float16), step


@triton.jit
def scale_of(step):
    """What undoes `narrow`."""
    root = (127 - 63 + step * (EXPONENT_STEP // 2) << 23).to(tl.float32, bitcast=True)
    return root * root


@triton.jit
def record(entry, span, packed, step):
    pair = _pointer(entry, tl.float32, False) + 2 * span[3]
    tl.store(pair, step.to(tl.float32))
    tl.store(pair + 1, tl.sum(packed.to(tl.float32) * packed.to(tl.float32)))


@triton.jit
def pack(entry, record_entry, span, value):
    """Writes the narrowed block, and records its step and its sum of squares."""
    packed, step = narrow(span, value)
    tl.store(_padded(entry, span), packed)
    record(record_entry, span, packed, step)


@triton.jit
def _normalized(x, mask, AXIS: tl.constexpr):
    """`x` over a power of two near each line's peak, and that power in float64."""
    x = tl.where(mask, x, 0.0)
    peak = tl.max(tl.abs(x)) if AXIS is None else tl.max(tl.abs(x), AXIS, keep_dims=True)
    exponent = tl.minimum(tl.maximum(peak.to(tl.int32, bitcast=True) >> 23 & 0xFF, 1), 253)
    power = (exponent << 23).to(tl.float32, bitcast=True).to(tl.float64)
    return x * (254 - exponent << 23).to(tl.float32, bitcast=True), power


@triton.jit
def partial_sums(entry, row, span, a, b, SQUARED: tl.constexpr, AXIS: tl.constexpr):
    """Scaling keeps products in float32's range, so that a block needs only a few of the slow float64 instructions."""
    terms, scale = _normalized(a, span[2], AXIS)
    if SQUARED:
        terms, scale = terms * terms, scale * scale
    if b is not None:
        factors, power = _normalized(b, span[2], AXIS)
        terms, scale = terms * factors, scale * power
    partials = _pointer(entry, tl.float64, False)
    if AXIS is None:
        tl.store(partials + span[3], tl.sum(terms).to(tl.float64) * scale)
    else:
        SIDE: tl.constexpr = span[1].shape[AXIS]
        line, inside = _line(row, span, AXIS)
        count, tile = (tl.load(row + 1 + AXIS) + SIDE - 1) // SIDE, span[7 + AXIS]
        tl.store(partials + line * count + tile, tl.sum(terms, AXIS, keep_dims=True).to(tl.float64) * scale, inside)


@triton.jit
def total(entry, partials_entry, row, span, STEP: tl.constexpr):
    count, lines = tl.load(row + 2).to(tl.int32), span[0] + span[1]
    starts = _pointer(partials_entry, tl.float64, False) + lines[:, None] * count
    totals = tl.zeros((span[1].shape[0], STEP), tl.float64)
    for first in range(0, count, STEP):
        columns = first + tl.arange(0, STEP)[None, :]
        totals += tl.load(starts + columns, span[2][:, None] & (columns < count), other=0)
    tl.store(_pointer(entry, tl.float64, False) + lines, tl.sum(totals, 1), span[2])


@triton.jit
def gathered_sum(entry, places_entry, count_entry):
    count, totals = tl.load(count_entry).to(tl.int32), tl.zeros((256,), tl.float64)
    for first in range(0, count, 256):
        at = first + tl.arange(0, 256)
        places = tl.load(_pointer(places_entry, tl.int64, False) + at, at < count, other=0)
        totals += tl.load(_pointer(entry, tl.float64, False) + places, at < count, other=0)
    return tl.sum(totals)


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sign(x):
    return (x > 0).to(tl.float32) - (x < 0).to(tl.float32)


@triton.jit
def lerp(a, b, weight):
    return tl.where(tl.abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight))


@triton.jit
def expm1(x):
    series = 1 + x * (1 / 8)
    for n in tl.static_range(7, 1, -1):
        series = 1 + x * (1 / n) * series
    return tl.where(tl.abs(x) < 0.5, x * series, tl.exp(x) - 1)


@triton.jit
def log1p(x):
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * tl.where(x < 1e30, x / (rounded - 1), 1.0))


@triton.jit
def tanh(x):
    small = expm1(-2 * tl.abs(x))
    return -small / (small + 2) * sign(x)


@triton.jit
def power(base, exponent):
    size = tl.where(exponent == 0, 1.0, tl.exp2(exponent * tl.log2(tl.abs(base))))
    parity = exponent - 2 * tl.floor(exponent * 0.5)
    if_negative = tl.where(parity == 0, 1.0, tl.where(parity == 1, -1.0, float("nan")))
    return tl.where(base < 0, size * if_negative, size)
