"""The epilogue's arithmetic: from a warpgroup's float32 accumulators to fp16 values in its staging registers."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Float16, Float32, Int32, cute, range_constexpr

from .interface import TMA_TILE, WIDEST, ClusterTile, Options, WarpgroupTile
from .memory import FRAGMENT, fragment_offset, fragment_origin, opaque
from .pipeline import Pipeline
from .staging import Staging, store_masks


class EpiloguePlan(NamedTuple):
    """What `epilogue` will do to a warpgroup tile."""

    scale: Any
    subtiles: Any
    symmetric: Any
    low_tiles: Any
    low_subtiles: Any
    by_position: Any

    @classmethod
    def of(cls, tile: ClusterTile, wg_tile: WarpgroupTile, options: Options, scale: Any) -> "EpiloguePlan":
        low, high = store_masks(tile, wg_tile, options)
        on_diagonal = ((options.shift != 0) | (options.a_low_weight != 0)) & _reaches_diagonal(tile, wg_tile)
        by_position = on_diagonal | (options.dither != 0)
        lows = low.plain | low.transposed
        return cls(*map(opaque, (scale, high.subtiles(), high.symmetric, lows, low.subtiles(), by_position)))


def _reaches_diagonal(tile: ClusterTile, wg_tile: WarpgroupTile) -> Any:
    return wg_tile.row < tile.col + wg_tile.width


@cute.jit
def scale_of(tile: ClusterTile, factors: Any, options: Options) -> Any:
    scale = options.scale
    for _ in cutlass.range(options.factor_power, unroll=1):
        scale *= factors[tile.matrix]
    return scale


def _weight(options: Options, addend: Any) -> Any:
    chosen = options.weight_0
    for n, weight in enumerate((options.weight_1, options.weight_2, options.weight_3), 1):
        chosen = Float32(cutlass.select_(addend == n, weight, chosen))
    return chosen


def _add_on_diagonal(fragment: Any, i: Any, j: Any, shifts: Any) -> None:
    """`shifts` are for the thread's two rows."""
    for n in range(FRAGMENT):
        down, right = fragment_offset(n)
        fragment[n] += Float32(cutlass.select_(i - j == right - down, shifts[down // 8], Float32(0)))


def _dither(fragment: Any, i: Any, j: Any, steps: tuple[int, int]) -> None:
    first = i * steps[0] + j * steps[1]
    for n in range(FRAGMENT):
        down, right = fragment_offset(n)
        phase = (down * steps[0] + right * steps[1] + (1 << 31)) % (1 << 32) - (1 << 31)
        noise = Int32(cutlass.Uint32(first + phase) >> 19)  # as wide as the bits that fp16 drops
        fragment[n] = (fragment[n].bitcast(Int32) + noise & -0x2000).bitcast(Float32)


@cute.jit
def _add(
    fragments: Any, pipeline: Pipeline, staging: Staging, tile: ClusterTile, wg_tile: WarpgroupTile, weight: Any
) -> None:
    """The addend passes through the staging registers, which are free."""
    for first in range_constexpr(0, WIDEST, 2):
        if first < tile.width:
            pipeline.consumer_wait()
            for n in range_constexpr(2):
                staging.copy.load(staging.words_of(first + n), pipeline.first_slot + 2 * staging.group + n)
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
            pipeline.consumer_hold()
            pipeline.consumer_release()
            for n in range_constexpr(first, first + 2):
                if n < wg_tile.width:
                    fragments[n].store(fragments[n].load() + staging.values_of(n).load().to(Float32) * weight)


@cute.jit
def epilogue(
    fragments: Any,
    pipeline: Pipeline,
    staging: Staging,
    tile: ClusterTile,
    wg_tile: WarpgroupTile,
    plan: EpiloguePlan,
    a_low: Any,
    options: Options,
    dither_steps: cutlass.Constexpr,
) -> None:
    """The staging registers must be free. They have room for one part, so a lo part is sent at once."""
    if plan.scale != 1:
        for n in range_constexpr(WIDEST):
            fragments[n].store(fragments[n].load() * plan.scale)
    for n in cutlass.range(options.addends, unroll=1):
        _add(fragments, pipeline, staging, tile, wg_tile, _weight(options, n))
    if plan.by_position != 0:
        i, j = fragment_origin()
        upper, lower, row = options.shift, options.shift, wg_tile.row * TMA_TILE + i
        if (options.a_low_weight != 0) & _reaches_diagonal(tile, wg_tile):
            upper += options.a_low_weight * a_low[tile.matrix, row, row].to(Float32)
            lower += options.a_low_weight * a_low[tile.matrix, row + 8, row + 8].to(Float32)
        for n in range_constexpr(WIDEST):
            if tile.col + n == wg_tile.row:
                _add_on_diagonal(fragments[n], i, j, (upper, lower))
            elif (n < wg_tile.width) & (options.dither != 0):
                _dither(fragments[n], row, (tile.col + n) * TMA_TILE + j, dither_steps)

    if plan.low_tiles != 0:
        for n in range_constexpr(WIDEST):
            if plan.low_tiles & 1 << n != 0:
                values = fragments[n].load()
                staging.values_of(n).store((values - values.to(Float16).to(Float32)).to(Float16))
        staging.commit(plan.low_subtiles)
        staging.send_all()
    for n in range_constexpr(WIDEST):
        staging.values_of(n).store(fragments[n].load().to(Float16))
    staging.commit(plan.subtiles, plan.symmetric)
