"""What generated kernels call to move fp16 shards of matrices into and out of a buffer. See `kernels/wire.py`."""

import triton
import triton.language as tl

from .library import _pointer, narrow, record, scalar

_LARGEST = tl.constexpr(3.4028234663852886e38)


@triton.jit
def _shard(entry, span):
    # It claims 8 bytes, not 16, so that a thread has four elements here as in float32, and threads need not swap any.
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(tl.float16)), 8) + span[0] + span[1]


@triton.jit
def receive(entry, span):
    return tl.load(_shard(entry, span), span[2], other=0).to(tl.float32)


@triton.jit
def send(entry, record_entry, span, value):
    """As `pack`, but into a shard, which has no padding."""
    packed, step = narrow(span, value)
    tl.store(_shard(entry, span), packed, span[2])
    record(record_entry, span, packed, step)


@triton.jit
def seal(entry, header_entry, record_entry, scale_entry, row, span, BLOCK: tl.constexpr):
    """Writes a shard's scale to its header, and brings the span's blocks to it. Nearly always they have it already."""
    if span[3] == 0:
        tl.store(_pointer(header_entry, tl.float32, False), scalar(scale_entry, tl.float32))
    together: tl.constexpr = span[1].shape[0] // BLOCK
    size, records = tl.load(row + 1).to(tl.int32), _pointer(record_entry, tl.float32, False)
    first = span[3].to(tl.int32) * together
    end = tl.minimum(first + together, (size + BLOCK - 1) // BLOCK)
    blocks = first + tl.arange(0, together)
    if tl.min(tl.load(records + 2 * blocks, blocks < end, other=1)) < 1:
        for block in range(first, end):
            shrink = tl.load(records + 2 * block)
            if shrink < 1:
                offsets = block * BLOCK + tl.arange(0, BLOCK)
                values, mask = _pointer(entry, tl.float16, True) + offsets, offsets < (size + 7) // 8 * 8
                tl.store(values, (tl.load(values, mask).to(tl.float32) * shrink).to(tl.float16), mask)


@triton.jit
def _locate(grid_entry, starts_entry, row, span, VECTOR: tl.constexpr):
    """For each vector of a padded matrix's block: its shard's start, its elements' offsets, and whether it is there."""
    size: tl.constexpr = span[1].shape[0]
    rows, vectors = tl.load(row + 1).to(tl.int32), tl.load(row + 2).to(tl.int32) // VECTOR
    pitch = tl.load(row + 3).to(tl.int32) // VECTOR
    padded = span[3].to(tl.int32) * (size // VECTOR) + tl.arange(0, size // VECTOR)[:, None]
    i, j = padded // pitch, padded % pitch
    inside = (i < rows) & (j < vectors)
    by_row = _pointer(grid_entry, tl.int32, False)
    by_column = by_row + 2 * rows
    shard = tl.load(by_row + i, inside, other=0) + tl.load(by_column + j, inside, other=0)
    within = tl.load(by_row + rows + i, inside, other=0) * tl.load(by_column + 2 * vectors + j, inside, other=0)
    within += tl.load(by_column + vectors + j, inside, other=0)
    start = 8 * tl.load(_pointer(starts_entry, tl.int32, False) + shard, inside, other=0).to(tl.int64)
    return start, start + within * VECTOR + tl.arange(0, VECTOR)[None, :], inside


@triton.jit
def gather(entry, header_entry, grid_entry, starts_entry, row, span, VECTOR: tl.constexpr):
    start, offsets, inside = _locate(grid_entry, starts_entry, row, span, VECTOR)
    scale = tl.load(_pointer(header_entry, tl.float32, False) + (start >> 1), inside, other=0)
    packed = tl.load(_pointer(entry, tl.float16, True) + offsets, inside, other=0).to(tl.float32)
    # Rounding to fp16 may have taken a value past float32's range. The last term keeps a true infinity from passing.
    return tl.reshape(tl.minimum(tl.maximum(packed * scale, -_LARGEST), _LARGEST) + 0 * packed, span[1].shape)


@triton.jit
def scatter(entry, grid_entry, starts_entry, row, span, value, VECTOR: tl.constexpr):
    _, offsets, inside = _locate(grid_entry, starts_entry, row, span, VECTOR)
    tl.store(_pointer(entry, tl.float16, True) + offsets, tl.reshape(value.to(tl.float16), offsets.shape), inside)
