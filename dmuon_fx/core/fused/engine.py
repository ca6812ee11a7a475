"""Prepares a program for each phase of a plan, once, and runs it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from ...kernels.buckets import add_jobs
from ...kernels.norms import SquaredNorms
from ...kernels.product import Kernels
from ...kernels.program import Program
from ...kernels.replay import LAST, Lane
from ..eager.engine import EagerEngine
from ..lines import Lines
from ..measure import Verdict, judge
from ..plan import Exchange, Measure, RowScales, Run, Sweep
from ..recent import Recent
from ..settings import current_workspace_limit
from ..sharded.exchange import Courier
from ..step import Step
from ..tree import Leaf
from .courier import courier_for
from .eligibility import obstacle, shared_order
from .line_squares import LineSquares
from .lowering import Lowering
from .operands import StepProgram, Target, is_dense, memory_order
from .verdict import ReplayedVerdict, can_replay, hyper_values

T = TypeVar("T")


class FusedEngine:
    def __init__(self, step: Step, kernels: Kernels, programs: Recent[Any]) -> None:
        self.step, self.kernels = step, kernels
        self._limit = current_workspace_limit()
        self._prepared: dict[int, Recent[Any]] = programs.get((kernels, step.in_place, self._limit), dict)

    def squared_norms(self, leaves: tuple[Leaf, ...]) -> Tensor:
        updates = self._dense_updates(leaves)
        form = leaves is self.step.plan.active or forms(updates)
        norms = self._once(leaves, ("norms", form), lambda: self._norms(leaves, updates))
        return norms.squares(norms.program.run(updates))

    def line_squares(self, lines: tuple[Lines, ...]) -> Tensor:
        updates = [self.step.update_of(own.leaf) for own in lines]
        return self._once(lines, forms(updates), lambda: LineSquares(self.kernels, lines, updates))(updates)

    def verdict(self) -> Verdict:
        step, plan = self.step, self.step.plan
        if not can_replay(step):
            return judge(plan, self.squared_norms(plan.active), step.hyper, differentiated=False)
        gradients, hyper = self._dense_updates(plan.active), hyper_values(step)
        replayed = self._once(
            plan, None, lambda: ReplayedVerdict(plan, self._norms(plan.active, gradients, len(hyper)))
        )
        return replayed(gradients, hyper)

    def _norms(self, leaves: tuple[Leaf, ...], updates: Sequence[Tensor], numbers: int = 0) -> SquaredNorms:
        tensors = {leaf.index: (x.numel(), x.dtype) for leaf, x in zip(leaves, updates, strict=True)}
        return SquaredNorms(Program(self.kernels, numbers), tensors, len(self.step.plan.leaves))

    def _dense_updates(self, leaves: tuple[Leaf, ...]) -> list[Tensor]:
        updates: list[Any] = [self.step.updates[leaf.index] for leaf in leaves]

        def find_scattered() -> list[int]:
            return [i for i, update in enumerate(updates) if not is_dense(update, memory_order(update))]

        for i in self._once(leaves, ("scattered", leaves is self.step.plan.active or forms(updates)), find_scattered):
            updates[i] = updates[i].contiguous()
        return updates

    def sweep(self, sweep: Sweep) -> None:
        step = self.step
        raw = sweep is next(phase for phase in step.plan.phases if not isinstance(phase, (Measure, RowScales)))
        form = raw or forms([step.update_of(run.leaf) for run in sweep.runs])
        program, rest = self._once(sweep, form, lambda: self._prepare(sweep.runs))
        program.run(step)
        if rest.runs:
            EagerEngine(step).sweep(rest)

    def courier(self, exchange: Exchange) -> Courier:
        return courier_for(self.step, self.kernels, exchange, self._once)

    def _prepare(self, runs: Sequence[Run]) -> tuple[StepProgram, Sweep]:
        target = StepProgram(self.kernels, self.step, [use for run in runs for use in run.before + run.after])
        return target, self._lower(runs, self.step, target.program, [target])

    def _lower(self, runs: Sequence[Run], step: Step, program: Program, targets: Sequence[Target]) -> Sweep:
        """Adds the runs to `program`, once for each target. Returns those that the kernels cannot take."""
        orders = [None if obstacle(run) else shared_order(step, run) for run in runs]
        fused = [
            Lowering(target, step, run, order)
            for run, order in zip(runs, orders, strict=True)
            if order is not None and run.leaf.local_shape.numel()
            for target in targets
        ]
        lanes = add_jobs(
            program, [x.job(slab) for x in fused if x.run.matrix for slab in x.run.matrix.slabs], self._limit
        )
        program.add_rows((row for x in fused if not x.run.matrix for row in x.flat_rows()), Lane(lanes))
        program.add_rows((row for x in fused for row in x.count_rows()), LAST)
        taken = {x.index for x in fused}
        return Sweep(tuple(run for run in runs if run.leaf.index not in taken))

    def _once(self, part_of_plan: object, form: object, prepare: Callable[[], T]) -> T:
        """The plan outlives what is prepared for it, so its parts can be told by identity."""
        return self._prepared.setdefault(id(part_of_plan), Recent(4)).get(form, prepare)


def forms(tensors: Sequence[Tensor]) -> list[object]:
    """A binding fixes the form of the caller's tensors, but not of what one phase hands to the next."""
    return [(x.dtype, x.stride()) for x in tensors]
