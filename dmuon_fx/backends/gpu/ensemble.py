"""A step under vmap on the kernels: one program, with rows for every member, over the tensors that vmap wraps."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

from ...cache import LruCache
from ...kernels.pointwise.kernel import Address
from ...kernels.pointwise.norms import SquaredNorms
from ...kernels.program import Program
from ...kernels.syrk.product import Kernels
from ...modes import vmap_size
from ...plan.lines import Lines
from ...plan.plan import Pass
from ...plan.tree import Leaf
from ..operands import GATE, PARAM, SCALE, STATE, UPDATE, StepProgram, is_dense, memory_order
from ..outputs import Blank, Order
from ..step import Step
from ..torch.backend import TorchBackend
from ..vmap import VmapBatch, member_bytes
from .backend import GpuBackend, forms

# A program has rows for each leaf of each member, and preparing more than this many would take seconds.
_MOST_LEAVES = 8192


def suits_ensemble(step: Step) -> bool:
    return vmap_size() * len(step.plan.active) <= _MOST_LEAVES


class GpuVmapBackend(GpuBackend):
    """Its step holds vmap's tensors. Its programs get plain ones, with the members along a first dimension."""

    def __init__(self, step: Step, kernels: Kernels, programs: LruCache[Any]) -> None:
        self._vmap = retrieve_current_functorch_interpreter()
        self._members = VmapBatch.of(step)
        super().__init__(step, kernels, programs.get(("members", self._members.count), lambda: LruCache(4)))

    def squared_norms(self, leaves: tuple[Leaf, ...]) -> Tensor:
        size, width = self._members.count, len(self.step.plan.leaves)
        updates: list[Any] = [None] * width
        for leaf in leaves:
            updates[leaf.index] = self._members.stacked(self.step.update_of(leaf))

        def prepare() -> tuple[SquaredNorms, list[int]]:
            own = {leaf.index: updates[leaf.index] for leaf in leaves}
            scattered = [i for i, x in own.items() if not is_dense(x[0], memory_order(x[0]))]
            steps = {i: x[0].nbytes if i in scattered else member_bytes(x) for i, x in own.items()}
            tensors = {m * width + i: (x.shape[1:].numel(), x.dtype) for m in range(size) for i, x in own.items()}
            return SquaredNorms(_Repeating(self.kernels, width, steps), tensors, size * width), scattered

        with self._vmap.lower():
            norms, scattered = self._prepared.get(leaves, forms(updates[leaf.index] for leaf in leaves), prepare)
            for i in scattered:
                updates[i] = updates[i].contiguous()
            squares = norms.squares(norms.program.run([updates])).view(size, width)
        return self._members.wrap(squares)

    def line_squares(self, lines: tuple[Lines, ...]) -> Tensor:
        return TorchBackend(self.step).line_squares(lines)

    def _can_replay(self) -> bool:
        return False

    def sweep(self, sweep: Pass) -> None:
        step = self.step
        with self._vmap.lower():
            whole = self._whole()
            tensors = [x for x in (*whole.updates, *whole.state, *(whole.params or ())) if x is not None]
            form = forms(tensors), [type(x) for values in step.hyper for x in values.values()]
            program, rest = self._prepared.get(sweep, form, lambda: self._prepare_members(sweep, whole))
            outputs = replace(whole, updates=list(whole.updates), state=list(whole.state))
            program.run(outputs)
        pools: Any = ((step.updates, whole.updates, outputs.updates), (step.state, whole.state, outputs.state))
        for pool, before, after in pools:
            for i, (old, new) in enumerate(zip(before, after, strict=True)):
                if new is not old:
                    pool[i] = self._members.wrap(new)
        if rest.fusions:
            TorchBackend(step).sweep(rest)

    def _prepare_members(self, sweep: Pass, whole: Step) -> tuple[StepProgram, Pass]:
        def first(values: Any) -> Any:
            return values and [None if x is None else x[0] for x in values]

        one = replace(whole, updates=first(whole.updates), params=first(whole.params), state=first(whole.state))
        target = StepProgram(
            self.kernels, whole, [use for fusion in sweep.fusions for use in fusion.before + fusion.after]
        )
        members = [_Member(target, whole, number, self._members) for number in range(self._members.count)]
        return target, self._lower(sweep.fusions, one, target.program, members)

    def _whole(self) -> Step:
        """What a program computes afresh on each run is contiguous here, so its stride needs no check."""
        step = self.step

        def packed(x: Any) -> Any:
            return self._members.stacked(x).contiguous() if isinstance(x, Tensor) else x

        return replace(
            step,
            updates=[None if x is None else self._members.stacked(x) for x in step.updates],
            params=step.params and list(map(self._members.stacked, step.params)),
            state=list(map(self._members.stacked, step.state)),
            hyper=[{name: packed(x) for name, x in values.items()} for values in step.hyper],
            finite=packed(step.finite),
            scales={position: packed(x).double() for position, x in step.scales.items()},
        )


class _Member:
    """A `Target` that moves each address to one member's part of its tensor."""

    def __init__(self, program: StepProgram, whole: Step, number: int, members: VmapBatch) -> None:
        self._program, self._whole, self._number, self._members = program, whole, number, members

    def relay(self, index: int, order: Order) -> None:
        self._program.relay(index, self._members.in_front_of(order))

    def hyper(self, position: int) -> dict[str, Address]:
        values = self._program.keywords(self._whole)[position]
        return {
            name: at._replace(offset=torch.float32.itemsize * self._number) if isinstance(values[name], Tensor) else at
            for name, at in self._program.hyper(position).items()
        }

    def address(self, role: int, index: int, offset: int = 0, blank: Blank | None = None) -> Address:
        whole = self._whole
        if blank:
            stride = blank.shape.numel() * blank.dtype.itemsize
            blank = self._members.widen(blank)
        else:
            pools: Any = {UPDATE: whole.updates, PARAM: whole.params, STATE: whole.state, SCALE: whole.scales}
            x: Any = whole.finite if role == GATE else pools[role][index]
            relaid = role == UPDATE and index in self._program.relaid
            stride = x.nbytes // self._members.count if relaid else member_bytes(x)
        return self._program.address(role, index, offset + self._number * stride, blank)


class _Repeating(Program):
    """After `width` operands come the same ones again, for the next member."""

    def __init__(self, kernels: Kernels, width: int, strides: Mapping[int, int]) -> None:
        super().__init__(kernels)
        self._width, self._strides = width, strides

    def operand(self, index: int, offset: int = 0, pool: int = 0) -> Address:
        member, index = divmod(index, self._width)
        return super().operand(index, offset + member * self._strides[index], pool)
