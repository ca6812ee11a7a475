"""A consumer warpgroup's mainloop: the wgmmas over one warpgroup tile, and the flushes that keep long sums exact."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Float16, Float32, Int32, const_expr, cute, range_constexpr
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from .interface import FORMS, HALF_STAGE, TMA_TILE, WIDEST, ClusterTile, Form, Options, WarpgroupTile
from .memory import FRAGMENT, opaque, view
from .pipeline import Pipeline
from .staging import SUBTILES, Staging

_IDLE = FORMS[-1]._replace(width=0)  # only releases its stages


def _mma_for(transposed_operands: int, width: int) -> Any:
    a, b = (OperandMajorMode.MN if transposed_operands > n else OperandMajorMode.K for n in (1, 0))
    shape = (TMA_TILE, width * TMA_TILE, 16)
    return cute.make_tiled_mma(warpgroup.MmaF16BF16Op(Float16, Float32, shape, warpgroup.OperandSource.SMEM, a, b))


def _wgmmas(transposed_operands: int, width: int, acc: Any, smem: Any, a_slot: Any, b_slot: Any, adds: Any) -> None:
    mma = _mma_for(transposed_operands, width)
    group, atom = mma.get_slice(0), cute.make_mma_atom(mma.op)
    a = mma.make_fragment_A(group.partition_A(view(smem, TMA_TILE, TMA_TILE, transposed_operands > 1)))
    b = mma.make_fragment_B(group.partition_B(view(smem, width * TMA_TILE, TMA_TILE, transposed_operands > 0)))
    c = cute.make_tensor(acc.iterator, mma.partition_shape_C((TMA_TILE, width * TMA_TILE)))
    warpgroup.fence()
    for k in range(TMA_TILE // 16):
        atom.set(warpgroup.Field.ACCUMULATE, True if k else adds)
        cute.gemm(atom, c, a[None, None, k, a_slot], b[None, None, k, b_slot], c)
    warpgroup.commit_group()


@cute.jit
def _k_steps(form: cutlass.Constexpr, acc: Any, pipeline: Pipeline, a_slot: Any, first: Any, end: Any) -> None:
    """The last k step is left running, with its stage held."""
    split, transposed, width = form
    for step in cutlass.range(first, end, unroll=1):
        a, b = pipeline.first_slot + a_slot, pipeline.first_slot + 2
        pipeline.consumer_wait()
        if const_expr(width):
            _wgmmas(transposed, width, acc, pipeline.smem, a, b, step > 0)
        warpgroup.wait_group(min(width, 1))
        pipeline.consumer_release()
        pipeline.consumer_hold()
        if const_expr(split and width):
            _wgmmas(transposed, width, acc, pipeline.smem, a + HALF_STAGE, b, True)
            _wgmmas(transposed, width, acc, pipeline.smem, a, b + HALF_STAGE, True)


def _first_branch(forms: Sequence[Form]) -> int:
    alike = sum(form._replace(width=0) == forms[0]._replace(width=0) for form in forms)
    return alike if alike < len(forms) else 1


@cute.jit
def _dispatch(forms: cutlass.Constexpr, number: Any, *arguments: Any) -> None:
    """Runs the form with this number. A few comparisons, widest first, take less time than a jump table."""
    if const_expr(len(forms) == 1):
        _k_steps(forms[0], *arguments)
    elif opaque(number) < forms[_first_branch(forms)].number:
        _dispatch(forms[: _first_branch(forms)], number, *arguments)
    else:
        _dispatch(forms[_first_branch(forms) :], number, *arguments)


def _clear(carry: Any) -> None:
    for n in range(WIDEST * FRAGMENT // 2):
        carry[n] = opaque(0)  # plain zeros would become selects, which every flush would run


def _carry_fragment(acc: Any, carry: Any, fragment: int, take_out: bool) -> None:
    for n in range(fragment * FRAGMENT // 2, (fragment + 1) * FRAGMENT // 2):
        # The second value's carry is the whole word, with the first one's as its last bits: that saves masking them.
        first, second = acc[2 * n] + (carry[n] << 16).bitcast(Float32), acc[2 * n + 1] + carry[n].bitcast(Float32)
        if take_out:
            carry[n] = Int32(cute.arch.prmt(first.bitcast(Int32), second.bitcast(Int32), 0x7632))
            first -= (first.bitcast(Int32) & -0x10000).bitcast(Float32)
            second -= carry[n].bitcast(Float32)
        acc[2 * n], acc[2 * n + 1] = first, second


@cute.jit
def _carry(acc: Any, carry: Any, width: Any, take_out: cutlass.Constexpr) -> None:
    """Adds the carried part of each accumulator back, with rounding, then perhaps takes the new leading 16 bits out.

    That flushes the accumulators with half the registers of a second set: only a small rest is left to be truncated.
    """
    for fragment in range_constexpr(WIDEST):
        if fragment < width:
            _carry_fragment(acc, carry, fragment, take_out)


class MainloopPlan(NamedTuple):
    """What `mainloop` will do for a warpgroup tile. All but the first three count k steps."""

    width: Any
    form: Any
    a_slot: Any
    depth: Any
    steps: Any
    first_flush: Any
    between_sends: Any

    @classmethod
    def of(cls, tile: ClusterTile, wg_tile: WarpgroupTile, options: Options, group: Any) -> "MainloopPlan":
        depth = tile.end - tile.first
        steps = depth + 2 * options.low_diagonal
        form = Form(options.split, options.transposed_operands, wg_tile.width).number
        form = Int32(cutlass.select_(wg_tile.width > 0, form, _IDLE.number))
        a_slot = Int32(cutlass.select_(tile.b_holds_a != 0, 2 + wg_tile.row - tile.col, group))
        # Neighbouring rows flush at different k steps, so that a block's other warpgroup can go on multiplying.
        flushes = options.flush_steps < steps
        first_flush = Int32(cutlass.select_(flushes, options.flush_steps >> (wg_tile.row & 1), steps))
        between_sends = cutlass.max(Int32(cutlass.Uint32(first_flush) // len(SUBTILES)), 1)
        return cls(*map(opaque, (wg_tile.width, form, a_slot, depth, steps, first_flush, between_sends)))


def _drain(acc: Any, pipeline: Pipeline) -> None:
    warpgroup.wait_group(0)
    for n in range(WIDEST * FRAGMENT):
        acc[n] = opaque(acc[n])  # or a copy could move up into a running wgmma's time
    pipeline.consumer_release()


@cute.jit
def mainloop(acc: Any, pipeline: Pipeline, staging: Staging, plan: MainloopPlan, options: Options) -> None:
    """Sends the staged tile on the way, and then keeps the carry of a flushed sum in the staging registers.

    The last k step is left running until `mainloop_tail`.
    """
    width, own_form, a_slot, depth, steps, first_flush, between_sends = plan
    form, step, end, flush_at, more = own_form, Int32(0), Int32(1), first_flush, cutlass.Boolean(True)
    send_at = 1 + staging.group * (between_sends >> 1)  # the two warpgroups take turns
    while more:  # in a `for` loop, ptxas would run the wgmmas one at a time
        unfinished = cutlass.Boolean(True)
        while unfinished:
            _dispatch([*FORMS, _IDLE], form, acc, pipeline, a_slot, step, end)
            if staging.is_pending:
                staging.send_one()
            step, unfinished = end, (end < flush_at) | staging.is_pending
            if not unfinished:
                flush_at = cutlass.min(step + options.flush_steps, steps)
            send_at += between_sends
            end = cutlass.min(flush_at, cutlass.max(depth, step + 1))
            if staging.is_pending:
                end = cutlass.min(end, send_at)
            # Past the depth come the low diagonal's k steps, one for each warpgroup.
            form = Int32(cutlass.select_((step < depth) | (step - depth == staging.group), own_form, _IDLE.number))
        more = step < steps
        if more:
            _drain(acc, pipeline)
            if step == first_flush:
                _clear(staging.words)
            _carry(acc, staging.words, width, take_out=True)


@cute.jit
def mainloop_tail(acc: Any, pipeline: Pipeline, staging: Staging, plan: MainloopPlan) -> None:
    _drain(acc, pipeline)
    if plan.first_flush < plan.steps:
        _carry(acc, staging.words, plan.width, take_out=False)
