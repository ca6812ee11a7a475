"""A warpgroup's sums over one strip, by wgmma."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Float16, Float32, Int32, const_expr, cute, range_constexpr
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from .boxes import SUMS, pinned, view
from .options import Options
from .outbox import PARCELS, Outbox
from .patches import BOX, WIDEST, Patch, Strip
from .ring import HALF_STAGE, Ring


class Form(NamedTuple):
    """These are constants in the instructions, so each form has a loop of its own."""

    split: Any
    transposed_operands: Any
    width: Any

    @property
    def number(self) -> Any:
        return (3 * self.split + self.transposed_operands) * WIDEST + WIDEST - self.width


FORMS = [Form(False, transposed, width) for transposed in range(3) for width in range(WIDEST, 0, -1)]
FORMS += [Form(True, transposed, width) for transposed in range(3) for width in (2, 1)]
_IDLE = FORMS[-1]._replace(width=0)


def _mma_for(transposed_operands: int, width: int) -> Any:
    a, b = (OperandMajorMode.MN if transposed_operands > n else OperandMajorMode.K for n in (1, 0))
    shape = (BOX, width * BOX, 16)
    return cute.make_tiled_mma(warpgroup.MmaF16BF16Op(Float16, Float32, shape, warpgroup.OperandSource.SMEM, a, b))


def _wgmmas(transposed_operands: int, width: int, total: Any, memory: Any, a_box: Any, b_box: Any, adds: Any) -> None:
    mma = _mma_for(transposed_operands, width)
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
        if const_expr(split and width):
            _wgmmas(transposed, width, total, ring.memory, a + HALF_STAGE, b, True)
            _wgmmas(transposed, width, total, ring.memory, a, b + HALF_STAGE, True)


def _first_branch(forms: Sequence[Form]) -> int:
    alike = sum(form._replace(width=0) == forms[0]._replace(width=0) for form in forms)
    return alike if alike < len(forms) else 1


@cute.jit
def _steps_among(forms: cutlass.Constexpr, number: Any, *arguments: Any) -> None:
    """A few comparisons, with the widest strips first, take less time than the jump table that they would become."""
    if const_expr(len(forms) == 1):
        _steps(forms[0], *arguments)
    elif pinned(number) < forms[_first_branch(forms)].number:
        _steps_among(forms[: _first_branch(forms)], number, *arguments)
    else:
        _steps_among(forms[_first_branch(forms) :], number, *arguments)


def _clear(carry: Any) -> None:
    for n in range(WIDEST * SUMS // 2):
        carry[n] = pinned(0)  # plain zeros would become selects, which every flush would run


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


class Course(NamedTuple):
    """How a strip's sum goes. All but the first three count steps."""

    width: Any
    form: Any
    a_box: Any
    depth: Any
    steps: Any
    first_flush: Any
    between_parcels: Any

    @classmethod
    def of(cls, patch: Patch, strip: Strip, options: Options, group: Any) -> "Course":
        depth = patch.end - patch.first
        steps = depth + 2 * options.low_diagonal
        form = Form(options.split, options.transposed_operands, strip.width).number
        form = Int32(cutlass.select_(strip.width > 0, form, _IDLE.number))
        a_box = Int32(cutlass.select_(patch.b_holds_a != 0, 2 + strip.row - patch.col, group))
        # Neighbouring strips flush at different steps, so that a block's other warpgroup can go on multiplying.
        first_flush = Int32(cutlass.select_(options.flush_steps < steps, options.flush_steps >> (strip.row & 1), steps))
        between_parcels = cutlass.max(Int32(cutlass.Uint32(first_flush) // len(PARCELS)), 1)
        return cls(*map(pinned, (strip.width, form, a_box, depth, steps, first_flush, between_parcels)))


def _drain(total: Any, ring: Ring) -> None:
    warpgroup.wait_group(0)
    for n in range(WIDEST * SUMS):
        total[n] = pinned(total[n])  # or a copy could move up into a running wgmma's time
    ring.release()


@cute.jit
def accumulate(total: Any, ring: Ring, outbox: Outbox, course: Course, options: Options) -> None:
    """Empties the outbox on the way, and then keeps the carry of a flushed sum in its registers.

    The last step is left running until `complete`.
    """
    width, own_form, a_box, depth, steps, first_flush, between_parcels = course
    form, step, end, flush_at, more = own_form, Int32(0), Int32(1), first_flush, cutlass.Boolean(True)
    send_at = 1 + outbox.group * (between_parcels >> 1)  # the two warpgroups take turns
    while more:  # in a `for` loop, ptxas would run the wgmmas one at a time
        unfinished = cutlass.Boolean(True)
        while unfinished:
            _steps_among([*FORMS, _IDLE], form, total, ring, a_box, step, end)
            if outbox.is_full:
                outbox.send_one()
            step, unfinished = end, (end < flush_at) | outbox.is_full
            if not unfinished:
                flush_at = cutlass.min(step + options.flush_steps, steps)
            send_at += between_parcels
            end = cutlass.min(flush_at, cutlass.max(depth, step + 1))
            if outbox.is_full:
                end = cutlass.min(end, send_at)
            # Past the depth come the low diagonal's steps, one for each warpgroup.
            form = Int32(cutlass.select_((step < depth) | (step - depth == outbox.group), own_form, _IDLE.number))
        more = step < steps
        if more:
            _drain(total, ring)
            if step == first_flush:
                _clear(outbox.words)
            _carry(total, outbox.words, width, take_out=True)


@cute.jit
def complete(total: Any, ring: Ring, outbox: Outbox, course: Course) -> None:
    _drain(total, ring)
    if course.first_flush < course.steps:
        _carry(total, outbox.words, course.width, take_out=False)
