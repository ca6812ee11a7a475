"""The SYRK, and every other product, as one persistent and warp-specialized kernel.

In each block a producer warp fills the pipeline by TMA, two consumer warpgroups multiply a warpgroup tile each, and two
store warps send their results.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float16, Float32, Int32, Int64, cute, range_constexpr
from cutlass.cute.nvgpu import cpasync

from .epilogue import EpiloguePlan, epilogue, scale_of
from .interface import (
    B_LOW,
    CLUSTER,
    DESCRIPTORS,
    OUT,
    OUT_LOW,
    SHARED_BYTES,
    SYRK_THREADS,
    TMA_TILE,
    WIDEST,
    B,
    Options,
)
from .mainloop import MainloopPlan, mainloop, mainloop_tail
from .memory import ANY, FRAGMENT, global_matrices, global_tensor, strided_parameters, swizzled
from .pipeline import Pipeline, Work, produce
from .staging import Staging, store_subtiles

_PRODUCER_WARP = 8  # after the two warpgroups, and before the two store warps


@cute.jit
def _consume(
    pipeline: Pipeline, work: Work, factors: Any, a_low: Any, options: Options, group: Any, dither: cutlass.Constexpr
) -> None:
    acc, staging = cute.make_rmem_tensor(WIDEST * FRAGMENT, Float32), Staging.empty(pipeline.smem, group)
    fragments = [cute.make_tensor(acc.iterator + n * FRAGMENT, FRAGMENT) for n in range(WIDEST)]
    tile, wg_tile = work.take(0, group)
    plan = MainloopPlan.of(tile, wg_tile, options, group)
    for turn in cutlass.range(work.turns, unroll=1):
        if tile.width > 0:
            mainloop(acc, pipeline, staging, plan, options)
            # The tensor cores idle between two tiles, so what needs no accumulator is worked out under the last k step.
            next_tile, next_wg_tile = work.take(turn + 1, group)
            next_plan = MainloopPlan.of(next_tile, next_wg_tile, options, group)
            epilogue_plan = EpiloguePlan.of(tile, wg_tile, options, scale_of(tile, factors, options))
            mainloop_tail(acc, pipeline, staging, plan)
            epilogue(fragments, pipeline, staging, tile, wg_tile, epilogue_plan, a_low, options, dither)
            tile, wg_tile, plan = next_tile, next_wg_tile, next_plan
    staging.send_all()


def _tma_atoms() -> list[tuple[Any, Any]]:
    """Each becomes one descriptor among the kernel's parameters. Its coordinates are static, and take none."""
    ops = [cpasync.CopyBulkTensorTileG2SOp()] * DESCRIPTORS
    ops[OUT] = ops[OUT_LOW] = cpasync.CopyBulkTensorTileS2GOp()
    ops[B] = ops[B_LOW] = cpasync.CopyBulkTensorTileG2SMulticastOp()
    matrices = global_tensor(0, Float16, cute.make_ordered_layout((ANY, ANY, ANY), order=(1, 0, 2)), alignment=128)
    tile = (TMA_TILE, TMA_TILE)
    return [tuple(cpasync.make_tiled_tma_atom(op, matrices, swizzled(*tile), tile)) for op in ops]


@dataclass(frozen=True)
class HopperSyrk:
    row_dither: int
    col_dither: int

    @cute.jit
    def __call__(self) -> None:
        """Never runs. It gives the compiler the types of the parameters, which `kernels.py` fills."""
        options = Options(*[Float32(0) if kind is float else Int32(0) for kind in Options.__annotations__.values()])
        self.kernel(_tma_atoms(), Int64(0), Int32(0), Int64(0), strided_parameters(), options).launch(
            grid=(CLUSTER, 1, 1),
            block=(SYRK_THREADS, 1, 1),
            cluster=(CLUSTER, 1, 1),
            smem=SHARED_BYTES,
            min_blocks_per_mp=1,
        )

    @cute.kernel
    def kernel(self, tmas: Any, table: Int64, turns: Int32, factors_at: Int64, low: Any, options: Options) -> None:
        work = Work.at_start(global_tensor(table, Int32, ANY), turns)
        factors, a_low = global_tensor(factors_at, Float32, ANY), global_matrices(*low)
        pipeline = Pipeline.over(cute.arch.get_dyn_smem(cutlass.Int8, alignment=1024), options.stage_tiles)
        warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)
        if warp == _PRODUCER_WARP:
            for n in range_constexpr(DESCRIPTORS):
                cpasync.prefetch_descriptor(tmas[n][0])
        pipeline.initialize()
        if warp >= _PRODUCER_WARP:
            cute.arch.setmaxregister_decrease(24)
            if warp == _PRODUCER_WARP:
                produce(tmas, pipeline, work, factors, options)
            elif warp <= _PRODUCER_WARP + 2:
                store_subtiles(tmas, pipeline.smem, work, options, warp - _PRODUCER_WARP - 1)
        else:
            cute.arch.setmaxregister_increase(240)
            _consume(pipeline, work, factors, a_low, options, warp >> 2, (self.row_dither, self.col_dither))
