"""The SYRK, and every other product, for SM90.

Each block is persistent: one warp feeds a ring of stages by TMA, and two warpgroups multiply a strip each by wgmma.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float16, Float32, Int32, cute, range_constexpr
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup

from ..patches import CLUSTER, WIDEST, Patch, Strip
from .boxes import BOX, GROUP, SUMS, swizzled, view
from .epilogue import finish
from .form import B_LOW, OUT, B, Options
from .loader import fill
from .outbox import Outbox
from .ring import SHARED_BYTES, Ring
from .work import own_patch, own_strip, prefetch

_ORIENTATIONS = 3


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
def _multiply(options: Options, width: Any, *operands: Any) -> None:
    """Starts one product, and waits for those before it. An instruction's width and orientation are constants."""
    for transposed in range_constexpr(_ORIENTATIONS):
        if options.transposed_operands == transposed:
            for n in range_constexpr(1, WIDEST + 1):
                if width == n:
                    _wgmmas(transposed, n, *operands)
    if width == 0:
        warpgroup.wait_group(0)
    warpgroup.wait_group(1)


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
def _accumulate(out: Any, total: Any, ring: Ring, outbox: Outbox, patch: Patch, strip: Strip, options: Options) -> None:
    """Leaves the outbox empty."""
    group, depth = outbox.warp // 4, patch.end - patch.first
    steps, half = depth + 2 * options.low_diagonal, ring.stage_boxes // 2
    a_box = 2 + strip.row - patch.col if patch.b_holds_a != 0 else group
    first, held, more = Int32(0), Int32(0), cutlass.Boolean(True)
    while more:  # in a `for` loop, ptxas would run the wgmmas one at a time
        end = cutlass.min(first + options.flush_steps, steps)
        for step in cutlass.range(first, end, unroll=1):
            width = strip.width if (step < depth) | (step - depth == group) else Int32(0)
            ring.await_filled()
            for term in cutlass.range(1 + 2 * options.split, unroll=1):  # high·high, low·high, high·low
                a, b = ring.first_box + a_box + (term & 1) * half, ring.first_box + 2 + (term >> 1) * half
                _multiply(options, width, total, ring.memory, a, b, step + term > 0)
                if (term == 0) & (step > first):
                    ring.release(held)
            held = ring.stage
            ring.advance()
            outbox.send_one(out)
        outbox.send_all(out)
        warpgroup.wait_group(0)
        _pin(total)
        ring.release(held)
        if end < steps:
            if first == 0:
                outbox.words.fill(0)
            _carry(total, outbox.words, strip.width, take_out=True)
        first, more = end, end < steps
    if options.flush_steps < steps:
        _carry(total, outbox.words, strip.width, take_out=False)


@cute.jit
def _consume(tmas: Any, ring: Ring, work: Any, factors: Any, options: Options, warp: Any) -> None:
    mma = _mma(0, 1)
    total, outbox = cute.make_rmem_tensor(WIDEST * SUMS, Float32), Outbox.empty(mma, ring.memory, warp)
    boxes = [cute.make_tensor(total.iterator + n * SUMS, mma.partition_shape_C((BOX, BOX))) for n in range(WIDEST)]
    for turn in cutlass.range(work.shape[1], unroll=1):
        patch, strip = own_patch(work, turn), own_strip(work, turn, warp // 4)
        if patch.width > 0:
            _accumulate(tmas[OUT], total, ring, outbox, patch, strip, options)
            scale = options.scale
            for _ in cutlass.range(options.factor_power, unroll=1):
                scale *= factors[patch.matrix]
            finish(tmas, boxes, ring, outbox, patch, strip, scale, options)
    outbox.send_all(tmas[OUT])
    cute.arch.cp_async_bulk_wait_group(0, read=True)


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
    def kernel(self, tmas: Any, work: Any, factors: Any, options: Options) -> None:
        ring = Ring.over(cute.arch.get_dyn_smem(cutlass.Int8, alignment=1024), options.stage_boxes)
        warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)
        if warp == 8:
            prefetch(work, 0)
            for n in range_constexpr(len(tmas)):
                cpasync.prefetch_descriptor(tmas[n][0])
        ring.initialize()
        if warp >= 8:
            cute.arch.setmaxregister_decrease(40)
            if warp == 8:
                fill(tmas, ring, work, factors, options)
        else:
            cute.arch.setmaxregister_increase(232)
            _consume(tmas, ring, work, factors, options, warp)
