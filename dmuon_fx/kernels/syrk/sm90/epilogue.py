"""Takes a warpgroup's sums to the fp16 values in its outbox."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Float16, Float32, Int32, cute, range_constexpr

from ..product import DITHER_STEPS
from .boxes import SUMS, first_of_thread, offsets, pinned
from .options import Options
from .outbox import Outbox, boxes_to_store
from .patches import BOX, WIDEST, Patch, Strip
from .ring import Ring


class Ending(NamedTuple):
    """What `finish` will do to a strip."""

    scale: Any
    parcels: Any
    symmetric: Any
    low_boxes: Any
    low_parcels: Any
    by_position: Any

    @classmethod
    def of(cls, patch: Patch, strip: Strip, options: Options, scale: Any) -> "Ending":
        low, high = boxes_to_store(patch, strip, options)
        on_diagonal = ((options.shift != 0) | (options.a_low_weight != 0)) & _reaches_diagonal(patch, strip)
        by_position = on_diagonal | (options.dither != 0)
        lows = low.plain | low.transposed
        return cls(*map(pinned, (scale, high.parcels(), high.symmetric, lows, low.parcels(), by_position)))


def _reaches_diagonal(patch: Patch, strip: Strip) -> Any:
    return strip.row < patch.col + strip.width


@cute.jit
def scale_of(patch: Patch, factors: Any, options: Options) -> Any:
    scale = options.scale
    for _ in cutlass.range(options.factor_power, unroll=1):
        scale *= factors[patch.matrix]
    return scale


def _add_on_diagonal(sums: Any, i: Any, j: Any, shifts: Any) -> None:
    """`shifts` are for the thread's two rows."""
    for n in range(SUMS):
        down, right = offsets(n)
        sums[n] += Float32(cutlass.select_(i - j == right - down, shifts[down // 8], Float32(0)))


def _dither(sums: Any, i: Any, j: Any) -> None:
    first = i * DITHER_STEPS[0] + j * DITHER_STEPS[1]
    for n in range(SUMS):
        down, right = offsets(n)
        phase = (down * DITHER_STEPS[0] + right * DITHER_STEPS[1] + (1 << 31)) % (1 << 32) - (1 << 31)
        noise = Int32(cutlass.Uint32(first + phase) >> 19)  # as wide as the bits that fp16 drops
        sums[n] = (sums[n].bitcast(Int32) + noise & -0x2000).bitcast(Float32)


@cute.jit
def _add(boxes: Any, ring: Ring, outbox: Outbox, patch: Patch, strip: Strip, weight: Any) -> None:
    """The addend lands in the empty outbox's registers."""
    for first in range_constexpr(0, WIDEST, 2):
        if first < patch.width:
            ring.await_filled()
            for n in range_constexpr(2):
                outbox.fragments.load(outbox.words_of(first + n), ring.first_box + 2 * outbox.group + n)
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
            ring.hold()
            ring.release()
            for n in range_constexpr(first, first + 2):
                if n < strip.width:
                    boxes[n].store(boxes[n].load() + outbox.values_of(n).load().to(Float32) * weight)


@cute.jit
def finish(
    boxes: Any, ring: Ring, outbox: Outbox, patch: Patch, strip: Strip, ending: Ending, a_low: Any, options: Options
) -> None:
    """The outbox must be empty. It has no room for a low plane beside the high one, so that is sent at once."""
    if ending.scale != 1:
        for n in range_constexpr(WIDEST):
            boxes[n].store(boxes[n].load() * ending.scale)
    for n in cutlass.range(options.addends, unroll=1):
        _add(boxes, ring, outbox, patch, strip, options.weight(n))
    if ending.by_position != 0:
        i, j = first_of_thread()
        upper, lower, row = options.shift, options.shift, strip.row * BOX + i
        if (options.a_low_weight != 0) & _reaches_diagonal(patch, strip):
            upper += options.a_low_weight * a_low[patch.matrix, row, row].to(Float32)
            lower += options.a_low_weight * a_low[patch.matrix, row + 8, row + 8].to(Float32)
        for n in range_constexpr(WIDEST):
            if patch.col + n == strip.row:
                _add_on_diagonal(boxes[n], i, j, (upper, lower))
            elif (n < strip.width) & (options.dither != 0):
                _dither(boxes[n], row, (patch.col + n) * BOX + j)

    if ending.low_boxes != 0:
        for n in range_constexpr(WIDEST):
            if ending.low_boxes & 1 << n != 0:
                sums = boxes[n].load()
                outbox.values_of(n).store((sums - sums.to(Float16).to(Float32)).to(Float16))
        outbox.post(ending.low_parcels)
        outbox.send_all()
    for n in range_constexpr(WIDEST):
        outbox.values_of(n).store(boxes[n].load().to(Float16))
    outbox.post(ending.parcels, ending.symmetric)
