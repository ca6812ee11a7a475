"""The SYRK, and every other product, for SM90.

Each block is persistent: one warp feeds a ring of stages by TMA, and two warpgroups multiply a strip each by wgmma.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float16, Float32, Int32, const_expr, cute, range_constexpr
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup

from ..patches import CLUSTER, WIDEST, Patch, Strip
from .boxes import BOX, GROUP, SUMS, swizzled, view
from .epilogue import finish
from .form import B_LOW, OUT, B, Options
from .loader import fill
from .outbox import Outbox, store_parcels
from .ring import SHARED_BYTES, SMALLEST_STAGE, Ring
from .work import Work

# An instruction's orientation and width are constants, so each has a loop of its own. The third entry says "split".
_FORMS = [(t, n, False) for t in range(3) for n in range(1, WIDEST + 1)] + [
    (t, n, True) for t in (0, 1) for n in (1, 2)
]
_IDLE = (0, 0, False)


def _mma(transposed_operands: int, width: int) -> Any:
    a, b = (OperandMajorMode.MN if transposed_operands > n else OperandMajorMode.K for n in (1, 0))
    shape = (BOX, width * BOX, 16)
    return cute.make_tiled_mma(warpgroup.MmaF16BF16Op(Float16, Float32, shape, warpgroup.OperandSource.SMEM, a, b))


def _wgmmas(transposed_operands: int, width: int, total: Any, memory: Any, a_box: Any, b_box: Any, adds: Any) -> None:
    mma = _mma(transposed_operands, width)
    group, atom = mma.get_slice(0), cute.make_mma_atom(mma.op)
    a = mma.make_fragment_A(group.partition_A(view(memory, BOX, BOX, transposed_operands > 1)))
    b = mma.make_fragment_B(group.partition_B(view(memory, width * BOX, BOX, transposed_operands > 0)))
    sums = cute.make_tensor(total.iterator, mma.partition_shape_C((BOX, width * BOX)))
    warpgroup.fence()
    for k in range(BOX // 16):
        atom.set(warpgroup.Field.ACCUMULATE, True if k else adds)
        cute.gemm(atom, sums, a[None, None, k, a_box], b[None, None, k, b_box], sums)
    warpgroup.commit_group()


@cute.jit
def _steps(form: cutlass.Constexpr, total: Any, ring: Ring, a_box: Any, first: Any, end: Any) -> None:
    """The last step is left running, with its stage held."""
    transposed, width, split = form
    for step in cutlass.range(first, end, unroll=1):
        a, b = ring.first_box + a_box, ring.first_box + 2
        ring.await_filled()
        if const_expr(width):
            _wgmmas(transposed, width, total, ring.memory, a, b, step > 0)
        warpgroup.wait_group(min(width, 1))
        ring.release()
        ring.hold()
        if const_expr(split):
            _wgmmas(transposed, width, total, ring.memory, a + SMALLEST_STAGE, b, True)
            _wgmmas(transposed, width, total, ring.memory, a, b + SMALLEST_STAGE, True)


def _pin(total: Any) -> None:
    """Keeps the compiler from moving a copy of the sums above this point, into a running wgmma's time."""
    for n in range(WIDEST * SUMS):
        total[n] = Float32(llvm.inline_asm(Float32.mlir_type, [total[n].ir_value()], "", "=f,0", has_side_effects=True))


def _carry_box(total: Any, carry: Any, box: int, take_out: bool) -> None:
    for n in range(box * SUMS // 2, (box + 1) * SUMS // 2):
        parts = (carry[n] << 16, carry[n] & -0x10000)
        sums = [total[2 * n + half] + part.bitcast(Float32) for half, part in enumerate(parts)]
        if take_out:
            carry[n] = Int32(cute.arch.prmt(sums[0].bitcast(Int32), sums[1].bitcast(Int32), 0x7632))
            sums = [value - (value.bitcast(Int32) & -0x10000).bitcast(Float32) for value in sums]
        total[2 * n], total[2 * n + 1] = sums


@cute.jit
def _carry(total: Any, carry: Any, width: Any, take_out: cutlass.Constexpr) -> None:
    """Adds the carried part of each sum back, with rounding, then perhaps takes the new leading 16 bits out.

    That flushes the accumulator with half the registers of a second one: only a small rest is left to be truncated.
    """
    for box in range_constexpr(WIDEST):
        if box < width:
            _carry_box(total, carry, box, take_out)


@cute.jit
def _accumulate(total: Any, ring: Ring, outbox: Outbox, patch: Patch, strip: Strip, options: Options) -> None:
    """Leaves the outbox empty."""
    depth = patch.end - patch.first
    steps = depth + 2 * options.low_diagonal
    a_box = 2 + strip.row - patch.col if patch.b_holds_a != 0 else outbox.group
    form = (3 * options.split + options.transposed_operands) * WIDEST + strip.width
    step, more = Int32(0), cutlass.Boolean(True)
    while more:  # in a `for` loop, ptxas would run the wgmmas one at a time
        flush_at, unfinished = cutlass.min(step + options.flush_steps, steps), cutlass.Boolean(True)
        while unfinished:
            end = cutlass.min(flush_at, cutlass.max(depth, step + 1))
            if outbox.is_full:  # its parcels, four at most, go at even intervals
                end = cutlass.min(end, step + cutlass.max(cutlass.min(depth, options.flush_steps) // 5, 1))
            if (strip.width > 0) & ((step < depth) | (step - depth == outbox.group)):
                for n in range_constexpr(len(_FORMS)):
                    transposed, width, split = _FORMS[n]
                    if form == (3 * split + transposed) * WIDEST + width:
                        _steps(_FORMS[n], total, ring, a_box, step, end)
            else:
                _steps(_IDLE, total, ring, a_box, step, end)
            if outbox.is_full:
                outbox.send_one()
            step, unfinished = end, (end < flush_at) | outbox.is_full
        warpgroup.wait_group(0)
        _pin(total)
        ring.release()
        more = step < steps
        if more:
            if step == options.flush_steps:
                outbox.words.fill(0)
            _carry(total, outbox.words, strip.width, take_out=True)
    if options.flush_steps < steps:
        _carry(total, outbox.words, strip.width, take_out=False)


@cute.jit
def _consume(ring: Ring, work: Work, factors: Any, options: Options, group: Any) -> None:
    mma = _mma(0, 1)
    total, outbox = cute.make_rmem_tensor(WIDEST * SUMS, Float32), Outbox.empty(mma, ring.memory, group)
    boxes = [cute.make_tensor(total.iterator + n * SUMS, mma.partition_shape_C((BOX, BOX))) for n in range(WIDEST)]
    for turn in cutlass.range(work.turns, unroll=1):
        patch, strip = work.take(turn, group)
        if patch.width > 0:
            _accumulate(total, ring, outbox, patch, strip, options)
            scale = options.scale
            for _ in cutlass.range(options.factor_power, unroll=1):
                scale *= factors[patch.matrix]
            finish(boxes, ring, outbox, patch, strip, scale, options)
    outbox.send_all()


@dataclass(frozen=True)
class HopperProduct:
    @cute.jit
    def __call__(self, planes: Any, work: Any, factors: Any, options: Options, stream: Any) -> None:
        ops = [cpasync.CopyBulkTensorTileG2SOp()] * OUT + [cpasync.CopyBulkTensorTileS2GOp()] * 2
        ops[B] = ops[B_LOW] = cpasync.CopyBulkTensorTileG2SMulticastOp()
        by_matrix = [cute.make_tensor(plane.iterator, cute.select(plane.layout, [1, 2, 0])) for plane in planes]
        tmas = [
            tuple(cpasync.make_tiled_tma_atom(op, plane, swizzled(BOX, BOX), (BOX, BOX)))
            for op, plane in zip(ops, by_matrix, strict=True)
        ]
        self.kernel(tmas, work, factors, options).launch(
            grid=(CLUSTER * work.shape[0], 1, 1),
            block=(3 * GROUP, 1, 1),
            cluster=(CLUSTER, 1, 1),
            smem=SHARED_BYTES,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, tmas: Any, table: Any, factors: Any, options: Options) -> None:
        work = Work.at_start(table)
        ring = Ring.over(cute.arch.get_dyn_smem(cutlass.Int8, alignment=1024), options.stage_boxes)
        warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)
        if warp == 8:
            for n in range_constexpr(len(tmas)):
                cpasync.prefetch_descriptor(tmas[n][0])
        ring.initialize()
        if warp >= 8:
            cute.arch.setmaxregister_decrease(24)
            if warp == 8:
                fill(tmas, ring, work, factors, options)
            elif warp < 11:
                store_parcels(tmas, ring.memory, work, options, warp - 9)
        else:
            cute.arch.setmaxregister_increase(240)
            _consume(ring, work, factors, options, warp >> 2)
