"""Takes a warpgroup's sums to the fp16 values in its outbox."""

from typing import Any

import cutlass
from cutlass import Float16, Float32, Int32, cute, range_constexpr

from ..patches import WIDEST, Patch, Strip
from ..product import DITHER_STEPS
from .boxes import BOX, SUMS, copy_fragment, view
from .form import OUT_LOW, Options
from .outbox import Outbox
from .ring import Ring


def _offsets(n: int) -> tuple[int, int]:
    """How far down and right a thread's `n`th sum in a box lies from its first."""
    return n // 2 % 2 * 8, n // 4 * 8 + n % 2


def _add_on_diagonal(sums: Any, i: Any, j: Any, shift: Any) -> None:
    for n in range(SUMS):
        down, right = _offsets(n)
        sums[n] += Float32(cutlass.select_(i - j == right - down, shift, Float32(0)))


def _dither(sums: Any, i: Any, j: Any) -> None:
    first = i * DITHER_STEPS[0] + j * DITHER_STEPS[1]
    for n in range(SUMS):
        down, right = _offsets(n)
        phase = (down * DITHER_STEPS[0] + right * DITHER_STEPS[1] + (1 << 31)) % (1 << 32) - (1 << 31)
        noise = Int32(cutlass.Uint32(first + phase) >> 19)  # as wide as the bits that fp16 drops
        sums[n] = (sums[n].bitcast(Int32) + noise & -0x2000).bitcast(Float32)


@cute.jit
def _add(mma: Any, boxes: Any, ring: Ring, patch: Patch, strip: Strip, weight: Any, group: Any) -> None:
    for first in range_constexpr(0, WIDEST, 2):
        if first < patch.width:
            ring.await_filled()
            for n in range_constexpr(2):
                if first + n < strip.width:
                    sums = boxes[first + n]
                    addend = cute.make_rmem_tensor(sums.layout, Float16)
                    box = view(ring.memory, BOX, BOX)[None, None, ring.first_box + 2 * group + n]
                    copy_fragment(mma, box, addend, store=False)
                    sums.store(sums.load() + addend.load().to(Float32) * weight)
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
            ring.release(ring.stage)
            ring.advance()


@cute.jit
def finish(
    tmas: Any, boxes: Any, ring: Ring, outbox: Outbox, patch: Patch, strip: Strip, scale: Any, options: Options
) -> None:
    """The outbox must be empty. It has no room for a low plane beside the high one, so that is sent at once."""
    warp, lane = outbox.warp, cute.arch.lane_idx()
    for n in range_constexpr(WIDEST):
        if (n < strip.width) & (scale != 1):
            boxes[n].store(boxes[n].load() * scale)
    for n in cutlass.range(options.addends, unroll=1):
        _add(outbox.mma, boxes, ring, patch, strip, options.weight_0 if n == 0 else options.weight_1, warp // 4)

    diagonal = Int32(0)
    for n in range_constexpr(WIDEST):
        i, j = strip.row * BOX + warp % 4 * 16 + lane // 4, (patch.col + n) * BOX + lane % 4 * 2
        if patch.col + n == strip.row:
            diagonal = Int32(1 << n)
            _add_on_diagonal(boxes[n], i, j, options.shift)
        elif (n < strip.width) & (options.dither != 0):
            _dither(boxes[n], i, j)

    place, every = (patch.matrix, strip.row, patch.col), (1 << strip.width) - 1
    plain, transposed = every * (1 - options.transposed), every * options.transposed
    lows = options.keeps_low * (every & diagonal if options.mirror != 0 else every)
    if lows != 0:
        for n in range_constexpr(WIDEST):
            if lows & 1 << n != 0:
                sums = boxes[n].load()
                outbox.values(n).store((sums - sums.to(Float16).to(Float32)).to(Float16))
        outbox.address(*place, plain & lows, transposed & lows)
        outbox.send_all(tmas[OUT_LOW])
    for n in range_constexpr(WIDEST):
        outbox.values(n).store(boxes[n].load().to(Float16))
    symmetric = options.mirror * (diagonal & ~lows)  # a low plane fits only the box's own high one
    outbox.address(*place, plain, transposed | options.mirror * (every & ~diagonal), symmetric)
