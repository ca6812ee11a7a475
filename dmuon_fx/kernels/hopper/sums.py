"""A warpgroup's sums over one strip, by wgmma."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Float16, Float32, Int32, const_expr, cute, range_constexpr
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from ..patches import BOX, WIDEST, Patch, Strip
from .boxes import SUMS, view
from .options import Options
from .outbox import PARCELS, Outbox
from .ring import HALF_STAGE, Ring


class Form(NamedTuple):
    """These are constants in the instructions, so each form has a loop of its own."""

    split: Any
    transposed_operands: Any
    width: Any

    @property
    def number(self) -> Any:
        return (3 * self.split + self.transposed_operands) * WIDEST + self.width


FORMS = [Form(False, transposed, width) for transposed in range(3) for width in range(1, WIDEST + 1)]
FORMS += [Form(True, transposed, width) for transposed in range(3) for width in (1, 2)]
_IDLE = Form(False, 0, 0)


def mma_for(transposed_operands: int, width: int) -> Any:
    a, b = (OperandMajorMode.MN if transposed_operands > n else OperandMajorMode.K for n in (1, 0))
    shape = (BOX, width * BOX, 16)
    return cute.make_tiled_mma(warpgroup.MmaF16BF16Op(Float16, Float32, shape, warpgroup.OperandSource.SMEM, a, b))


def _wgmmas(transposed_operands: int, width: int, total: Any, memory: Any, a_box: Any, b_box: Any, adds: Any) -> None:
    mma = mma_for(transposed_operands, width)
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
    split, transposed, width = form
    for step in cutlass.range(first, end, unroll=1):
        a, b = ring.first_box + a_box, ring.first_box + 2
        ring.await_filled()
        if const_expr(width):
            _wgmmas(transposed, width, total, ring.memory, a, b, step > 0)
        warpgroup.wait_group(min(width, 1))
        ring.release()
        ring.hold()
        if const_expr(split):
            _wgmmas(transposed, width, total, ring.memory, a + HALF_STAGE, b, True)
            _wgmmas(transposed, width, total, ring.memory, a, b + HALF_STAGE, True)


def _pin(total: Any) -> None:
    """Keeps the compiler from moving a copy of the sums above this point, into a running wgmma's time."""
    for n in range(WIDEST * SUMS):
        total[n] = Float32(llvm.inline_asm(Float32.mlir_type, [total[n].ir_value()], "", "=f,0", has_side_effects=True))


def _carry_box(total: Any, carry: Any, box: int, take_out: bool) -> None:
    for n in range(box * SUMS // 2, (box + 1) * SUMS // 2):
        # The second sum's carry is the whole word, with the first one's as its last bits: that saves masking them.
        first, second = total[2 * n] + (carry[n] << 16).bitcast(Float32), total[2 * n + 1] + carry[n].bitcast(Float32)
        if take_out:
            carry[n] = Int32(cute.arch.prmt(first.bitcast(Int32), second.bitcast(Int32), 0x7632))
            first -= (first.bitcast(Int32) & -0x10000).bitcast(Float32)
            second -= carry[n].bitcast(Float32)
        total[2 * n], total[2 * n + 1] = first, second


@cute.jit
def _carry(total: Any, carry: Any, width: Any, take_out: cutlass.Constexpr) -> None:
    """Adds the carried part of each sum back, with rounding, then perhaps takes the new leading 16 bits out.

    That flushes the accumulator with half the registers of a second one: only a small rest is left to be truncated.
    """
    for box in range_constexpr(WIDEST):
        if box < width:
            _carry_box(total, carry, box, take_out)


@cute.jit
def accumulate(total: Any, ring: Ring, outbox: Outbox, patch: Patch, strip: Strip, options: Options) -> None:
    """Empties the outbox on the way, and then keeps the carry of a flushed sum in its registers."""
    depth = patch.end - patch.first
    steps = depth + 2 * options.low_diagonal
    a_box = 2 + strip.row - patch.col if patch.b_holds_a != 0 else outbox.group
    form = Form(options.split, options.transposed_operands, strip.width).number
    # Neighbouring strips flush at different steps, so that a block's other warpgroup can go on multiplying.
    flushes = options.flush_steps < steps
    first_flush = options.flush_steps >> (strip.row & 1) if flushes else steps
    steps_a_parcel = cutlass.max(first_flush // (len(PARCELS) + 1), 1)
    step, flush_at, more = Int32(0), first_flush, cutlass.Boolean(True)
    while more:  # in a `for` loop, ptxas would run the wgmmas one at a time
        unfinished = cutlass.Boolean(True)
        while unfinished:
            end = cutlass.min(flush_at, cutlass.max(depth, step + 1))
            if outbox.is_full:
                end = cutlass.min(end, step + steps_a_parcel)
            # Past the depth come the low diagonal's steps, one for each warpgroup.
            if (strip.width > 0) & ((step < depth) | (step - depth == outbox.group)):
                for n in range_constexpr(len(FORMS)):
                    if form == FORMS[n].number:
                        _steps(FORMS[n], total, ring, a_box, step, end)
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
            if step == first_flush:
                outbox.words.fill(0)
            _carry(total, outbox.words, strip.width, take_out=True)
        flush_at = cutlass.min(step + options.flush_steps, steps)
    if flushes:
        _carry(total, outbox.words, strip.width, take_out=False)
