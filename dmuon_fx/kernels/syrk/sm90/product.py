"""The SYRK, and every other product, for SM90.

Each block is persistent. One warp feeds a ring of stages by TMA, two warpgroups multiply a strip each, and two more
warps store their results.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, cute, range_constexpr
from cutlass.cute.nvgpu import cpasync

from .boxes import GROUP, SUMS, swizzled
from .epilogue import Ending, finish, scale_of
from .loader import fill
from .options import A_LOW, B_LOW, OUT, OUT_LOW, B, Options
from .outbox import Outbox, store_parcels
from .patches import BOX, CLUSTER, WIDEST
from .ring import SHARED_BYTES, Ring
from .sums import Course, accumulate, complete
from .work import Work

_LOADING_WARP = 8  # after the two warpgroups, and before the two storing warps


@cute.jit
def _consume(ring: Ring, work: Work, factors: Any, a_low: Any, options: Options, group: Any) -> None:
    total, outbox = cute.make_rmem_tensor(WIDEST * SUMS, Float32), Outbox.empty(ring.memory, group)
    boxes = [cute.make_tensor(total.iterator + n * SUMS, SUMS) for n in range(WIDEST)]
    patch, strip = work.take(0, group)
    course = Course.of(patch, strip, options, group)
    for turn in cutlass.range(work.turns, unroll=1):
        if patch.width > 0:
            accumulate(total, ring, outbox, course, options)
            # The tensor cores idle between two sums, so all that needs no sum is worked out under the last step.
            next_patch, next_strip = work.take(turn + 1, group)
            next_course = Course.of(next_patch, next_strip, options, group)
            ending = Ending.of(patch, strip, options, scale_of(patch, factors, options))
            complete(total, ring, outbox, course)
            finish(boxes, ring, outbox, patch, strip, ending, a_low, options)
            patch, strip, course = next_patch, next_strip, next_course
    outbox.send_all()


@dataclass(frozen=True)
class HopperProduct:
    @cute.jit
    def __call__(self, planes: Any, work: Any, factors: Any, options: Options, stream: Any) -> None:
        ops = [cpasync.CopyBulkTensorTileG2SOp()] * len(planes)
        ops[OUT] = ops[OUT_LOW] = cpasync.CopyBulkTensorTileS2GOp()
        ops[B] = ops[B_LOW] = cpasync.CopyBulkTensorTileG2SMulticastOp()
        by_matrix = [cute.make_tensor(plane.iterator, cute.select(plane.layout, [1, 2, 0])) for plane in planes]
        tmas = [
            tuple(cpasync.make_tiled_tma_atom(op, plane, swizzled(BOX, BOX), (BOX, BOX)))
            for op, plane in zip(ops, by_matrix, strict=True)
        ]
        self.kernel(tmas, work, factors, planes[A_LOW], options).launch(
            grid=(CLUSTER * work.shape[0], 1, 1),
            block=(3 * GROUP, 1, 1),
            cluster=(CLUSTER, 1, 1),
            smem=SHARED_BYTES,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, tmas: Any, table: Any, factors: Any, a_low: Any, options: Options) -> None:
        work = Work.at_start(table)
        ring = Ring.over(cute.arch.get_dyn_smem(cutlass.Int8, alignment=1024), options.stage_boxes)
        warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)
        if warp == _LOADING_WARP:
            for n in range_constexpr(len(tmas)):
                cpasync.prefetch_descriptor(tmas[n][0])
        ring.initialize()
        if warp >= _LOADING_WARP:
            cute.arch.setmaxregister_decrease(24)
            if warp == _LOADING_WARP:
                fill(tmas, ring, work, factors, options)
            elif warp <= _LOADING_WARP + 2:
                store_parcels(tmas, ring.memory, work, options, warp - _LOADING_WARP - 1)
        else:
            cute.arch.setmaxregister_increase(240)
            _consume(ring, work, factors, a_low, options, warp >> 2)
