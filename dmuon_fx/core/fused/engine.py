"""Prepares a program for each phase of a plan, once, and runs it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from ...kernels.buckets import add_jobs
from ...kernels.norms import SquaredNorms
from ...kernels.product import Kernels
from ...kernels.replay import LAST, Lane
from ..eager import EagerEngine
from ..exchange import Courier
from ..plan import Exchange, Run, Sweep
from ..recent import Recent
from ..settings import current_workspace_limit
from ..step import Step
from ..tree import Leaf
from .courier import courier_for
from .eligibility import obstacle, shared_order
from .lowering import Lowering
from .operands import StepProgram, is_dense, memory_order

T = TypeVar("T")


class FusedEngine:
    def __init__(self, step: Step, kernels: Kernels, programs: Recent[Any]) -> None:
        self.step, self.kernels = step, kernels
        self._limit = current_workspace_limit()
        self._prepared: dict[int, Recent[Any]] = programs.get((kernels, step.in_place, self._limit), dict)

    def squared_norms(self, leaves: tuple[Leaf, ...]) -> Tensor:
        updates = [self.step.update_of(leaf) for leaf in leaves]

        def prepare() -> tuple[SquaredNorms, list[int]]:
            by_index = {leaf.index: update for leaf, update in zip(leaves, updates, strict=True)}
            norms = SquaredNorms(
                self.kernels, {index: (x.numel(), x.dtype) for index, x in by_index.items()}, len(self.step.plan.leaves)
            )
            return norms, [i for i, update in enumerate(updates) if not is_dense(update, memory_order(update))]

        norms, scattered = self._once(leaves, _forms(updates), prepare)
        for i in scattered:
            updates[i] = updates[i].contiguous()
        return norms(updates)

    def sweep(self, sweep: Sweep) -> None:
        step = self.step
        updates = [step.update_of(run.leaf) for run in sweep.runs]
        form = (_forms(updates), list(map(Tensor.stride, (*step.state, *(step.params or ())))), step.live is None)
        program, rest = self._once(sweep, form, lambda: self._prepare(sweep.runs))
        program.run(step)
        if rest.runs:
            EagerEngine(step).sweep(rest)

    def courier(self, exchange: Exchange) -> Courier:
        return courier_for(self.step, self.kernels, exchange, self._once)

    def _prepare(self, runs: Sequence[Run]) -> tuple[StepProgram, Sweep]:
        step = self.step
        orders = [None if obstacle(run) else shared_order(step, run) for run in runs]
        target = StepProgram(self.kernels, step, [use for run in runs for use in run.before + run.after])
        fused = [
            Lowering(target, step, run, order)
            for run, order in zip(runs, orders, strict=True)
            if order is not None and run.leaf.local_shape.numel()
        ]
        program = target.program
        lanes = add_jobs(
            program, [x.job(slab) for x in fused if x.run.matrix for slab in x.run.matrix.slabs], self._limit
        )
        program.add_rows((row for x in fused if not x.run.matrix for row in x.flat_rows()), Lane(lanes))
        program.add_rows((row for x in fused for row in x.count_rows()), LAST)
        taken = {x.index for x in fused}
        return target, Sweep(tuple(run for run in runs if run.leaf.index not in taken))

    def _once(self, part_of_plan: object, form: object, prepare: Callable[[], T]) -> T:
        """The plan outlives what is prepared for it, so its parts can be told by identity."""
        return self._prepared.setdefault(id(part_of_plan), Recent(2)).get(form, prepare)


def _forms(tensors: Sequence[Tensor]) -> list[object]:
    return [(x.dtype, x.stride()) for x in tensors]
