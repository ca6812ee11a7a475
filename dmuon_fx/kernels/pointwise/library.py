"""What generated kernels call: finding a block's elements from the table, moving them, and a little maths.

A table row starts with its first block and four sizes; addresses and constants follow. A `span` tells where a block
lies in a dense tensor (a start, offsets, a mask) and, for matrices, in their padded stack.
"""

import triton
import triton.language as tl

# A packed block is scaled by a power of 2^EXPONENT_STEP, which puts its peak in [2^-1, 2^15). The steps are coarse so
# that the blocks of one matrix nearly always agree.
EXPONENT_STEP = tl.constexpr(16)
_LINE_STEP = tl.constexpr(512)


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
def matrix_span(row, BLOCK: tl.constexpr, ALIGNED: tl.constexpr):
    block = (tl.program_id(0) - tl.load(row)).to(tl.int32)
    rows, cols = tl.load(row + 1).to(tl.int32), _size(row + 2, ALIGNED)
    pitch, blocks = tl.multiple_of(tl.load(row + 3), 32).to(tl.int32), tl.load(row + 4).to(tl.int32)
    padded = block % blocks * BLOCK + tl.arange(0, BLOCK)
    i, j = padded // pitch, padded % pitch
    width, matrix = cols.to(tl.int32), block // blocks
    return matrix * cols * rows, i * width + j, (i < rows) & (j < width), block.to(tl.int64)


@triton.jit
def line_span(row, BLOCK: tl.constexpr, ALIGNED: tl.constexpr):
    """As `flat_span`, but it counts lines, not elements."""
    return flat_span(row, BLOCK, False)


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
def line_scale(entry, offset_entry, width_entry, span):
    # Only the block's start needs a 64-bit division.
    start, width = tl.load(offset_entry) + span[0], tl.load(width_entry)
    lines = ((start % width).to(tl.uint32) + span[1].to(tl.uint32)) // width.to(tl.uint32)
    first = _pointer(entry, tl.float64, False) + start // width
    return tl.load(first + lines.to(tl.int32), span[2], other=0).to(tl.float32)


@triton.jit
def constant(entry):
    return tl.load(entry).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _padded(entry, span):
    return _pointer(entry, tl.float16, True) + span[3] * span[1].shape[0] + tl.arange(0, span[1].shape[0])


@triton.jit
def unpack(entry, span):
    return tl.load(_padded(entry, span)).to(tl.float32)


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
def sum_squares(entry, span, value):
    wide = value.to(tl.float64)  # so that a large finite value does not look infinite
    tl.store(_pointer(entry, tl.float64, False) + span[3], tl.sum(wide * wide))


@triton.jit
def line_squares(entry, sums_entry, row, span, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    width = tl.load(row + 2).to(tl.int32)
    if ALIGNED:
        width = tl.multiple_of(width, 8)
    lines = span[0] + span[1]
    starts = _pointer(entry, DTYPE, ALIGNED) + lines[:, None] * width
    WIDE: tl.constexpr = tl.float32 if tl.float16 == DTYPE else tl.float64  # holds any square
    totals = tl.zeros((span[1].shape[0], _LINE_STEP), WIDE)
    for first in range(0, width, _LINE_STEP):
        columns = first + tl.arange(0, _LINE_STEP)[None, :]
        values = tl.load(starts + columns, span[2][:, None] & (columns < width), other=0).to(tl.float32).to(WIDE)
        totals += values * values
    tl.store(_pointer(sums_entry, tl.float64, False) + lines, tl.sum(totals, 1).to(tl.float64), span[2])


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
