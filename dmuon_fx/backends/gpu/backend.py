"""Prepares a program for each phase of a plan, once, and runs it."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ...cache import ByPart, LruCache
from ...kernels.launch import LAST, Stream
from ...kernels.pointwise.norms import SquaredNorms
from ...kernels.program import Program
from ...kernels.syrk.buckets import add_jobs
from ...kernels.syrk.product import Kernels
from ...plan.lines import Lines
from ...plan.plan import Call, Fusion, Pass, Plan
from ...plan.tree import Leaf
from ...settings import current_workspace_limit
from ...sharding.exchange import ExchangeWorker
from ...sharding.owners import Exchange
from ..lowering import lower_runs
from ..measure import Verdict, judge
from ..operands import StepProgram, Target, is_dense, memory_order
from ..step import Step
from ..torch.backend import TorchBackend
from .exchange import ExchangePrograms, GpuWorker
from .line_squares import LineSquares
from .verdict import ReplayedVerdict


class GpuBackend:
    def __init__(self, step: Step, kernels: Kernels, programs: LruCache[Any]) -> None:
        self.step, self.kernels = step, kernels
        self._limit = current_workspace_limit()
        self._prepared: ByPart = programs.get((kernels, step.in_place, step.applies, self._limit), ByPart)

    def squared_norms(self, leaves: tuple[Leaf, ...]) -> Tensor:
        form = leaves is self.step.plan.active or forms(map(self.step.update_of, leaves))
        norms, scattered = self._prepared.get(leaves, form, lambda: self._norms(leaves))
        return norms.squares(norms.program.run([self._dense_updates(scattered)]))

    def line_squares(self, lines: tuple[Lines, ...]) -> Tensor:
        updates = [self.step.update_of(own.leaf) for own in lines]
        return self._prepared.get(lines, forms(updates), lambda: LineSquares(self.kernels, lines, updates))(updates)

    def verdict(self, squares: Tensor | None = None) -> Verdict:
        step, plan = self.step, self.step.plan
        if not self._can_replay():
            squares = self.squared_norms(plan.active) if squares is None else squares
            return judge(plan, squares, step.hyper, differentiated=False)
        hyper = [value for phase in plan.raw_measures for value in step.hyper[phase.position].values()]
        if squares is not None:
            replayed = self._prepared.get(
                plan, "given", lambda: ReplayedVerdict.of_squares(plan, self.kernels, len(hyper))
            )
            return replayed([squares], hyper)

        def prepare() -> tuple[ReplayedVerdict, list[int]]:
            norms, scattered = self._norms(plan.active, len(hyper))
            return ReplayedVerdict(plan, norms.program, norms.squares), scattered

        replayed, scattered = self._prepared.get(plan, "measured", prepare)
        return replayed(self._dense_updates(scattered), hyper)

    def _can_replay(self) -> bool:
        """A user's rule may do anything, and a graph would repeat only what it did once."""
        return all(
            phase.stage.replayable and all(isinstance(x, float) for x in self.step.hyper[phase.position].values())
            for phase in self.step.plan.raw_measures
        )

    def _norms(self, leaves: tuple[Leaf, ...], numbers: int = 0) -> tuple[SquaredNorms, list[int]]:
        """With the leaves whose updates must be made dense first."""
        updates = {leaf.index: self.step.update_of(leaf) for leaf in leaves}
        tensors = {i: (x.numel(), x.dtype) for i, x in updates.items()}
        norms = SquaredNorms(Program(self.kernels, numbers), tensors, len(self.step.plan.leaves))
        return norms, [i for i, x in updates.items() if not is_dense(x, memory_order(x))]

    def _dense_updates(self, scattered: list[int]) -> list[Any]:
        updates: list[Any] = list(self.step.updates) if scattered else self.step.updates
        for i in scattered:
            updates[i] = updates[i].contiguous()
        return updates

    def sweep(self, sweep: Pass) -> None:
        program, rest = self._prepared.get(sweep, self._form(sweep), lambda: self._prepare(sweep.fusions))
        program.run(self.step)
        if rest.fusions:
            TorchBackend(self.step).sweep(rest)

    def courier(self, exchange: Exchange) -> ExchangeWorker:
        step = self.step
        programs = self._prepared.get(
            exchange, self._form(exchange), lambda: ExchangePrograms(step, self.kernels, exchange)
        )
        return GpuWorker(step, exchange, programs)

    def _form(self, phase: Pass | Exchange) -> object:
        step = self.step
        on_gradients = self._prepared.get(step.plan.phases, None, lambda: _on_gradients(step.plan))
        return phase in on_gradients or forms(step.update_of(fusion.leaf) for fusion in phase.fusions)

    def _prepare(self, fusions: Sequence[Fusion]) -> tuple[StepProgram, Pass]:
        target = StepProgram(
            self.kernels, self.step, [use for fusion in fusions for use in fusion.before + fusion.after]
        )
        return target, self._lower(fusions, self.step, target.program, [target])

    def _lower(self, fusions: Sequence[Fusion], step: Step, program: Program, targets: Sequence[Target]) -> Pass:
        """Adds the runs to `program`, once for each target. Returns those that the kernels cannot take."""
        fused, rest = lower_runs(fusions, step, targets)
        lanes = add_jobs(
            program, [x.job(block) for x in fused if x.fusion.matrix for block in x.fusion.matrix.blocks], self._limit
        )
        program.add_pointwise((row for x in fused if not x.fusion.matrix for row in x.flat_rows()), Stream(lanes))
        program.add_pointwise((row for x in fused for row in x.count_rows()), LAST)
        return rest


def _on_gradients(plan: Plan) -> set[Pass | Exchange]:
    """The phases that take no update from an earlier one."""
    found, written = set(), set[int]()
    for phase in plan.phases:
        if isinstance(phase, Call):
            written.update(leaf.index for leaf in phase.leaves)
        elif isinstance(phase, Pass | Exchange):
            if written.isdisjoint(own := [fusion.leaf.index for fusion in phase.fusions]):
                found.add(phase)
            written.update(own)
    return found


def forms(tensors: Iterable[Tensor]) -> list[object]:
    """A binding fixes the form of the caller's tensors, but not of what one phase hands to the next."""
    return [(x.dtype, x.stride()) for x in tensors]
