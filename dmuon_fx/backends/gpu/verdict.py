"""Takes the raw gradients' norms and judges them in one graph replay.

Nothing else can start before that, so the dozen small launches of `judge` would leave the device idle.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...kernels.launch import LAST, HostCall
from ...kernels.pointwise.kernel import ARENA, Address, Pointwise
from ...kernels.program import Program
from ...kernels.syrk.product import Kernels
from ...plan.hyper import Scalar
from ...plan.plan import Plan
from ..measure import Measurement, Verdict, judge


class ReplayedVerdict:
    """Ends a program that leaves the squared norms at `squares(arena)`."""

    def __init__(self, plan: Plan, program: Program, squares: Callable[[Tensor], Tensor]) -> None:
        self.plan, self._program, self._squares = plan, program, squares
        self._sizes = [len(phase.labels) for phase in plan.raw_measures for _ in Measurement._fields]
        self._finite = program.reserve(1)
        self._first = program.reserve(8 * sum(self._sizes)) // 8
        self._last: tuple[Tensor, Verdict] | None = None
        program.launches.append((LAST, lambda arena: HostCall(lambda: self._judge(arena))))

    @classmethod
    def of_squares(cls, plan: Plan, kernels: Kernels, numbers: int) -> "ReplayedVerdict":
        """Its one operand is the vector of squared norms."""
        program, length = Program(kernels, numbers), len(plan.leaves)
        row = Pointwise.flat(length)
        copy = Address(ARENA, program.reserve(8 * length))
        row.store(copy, torch.float64, row.load(program.operand(0), torch.float64))
        program.add_pointwise([row], LAST)
        return cls(plan, program, lambda arena: arena.view(torch.float64)[:length])

    def _judge(self, arena: Tensor) -> None:
        plan, values = self.plan, iter(self._program.floats())
        hyper = {x.position: {name: next(values) for name in x.stage.hyper_names} for x in plan.raw_measures}
        verdict = judge(plan, self._squares(arena), hyper, differentiated=False)
        if verdict.finite is not None:
            arena[self._finite].copy_(verdict.finite)
        if self._sizes:
            torch.cat([x.double() for pair in verdict.measurements.values() for x in pair], out=self._results(arena))

    def _results(self, arena: Tensor) -> Tensor:
        return arena.view(torch.float64)[self._first : self._first + sum(self._sizes)]

    def __call__(self, operands: Sequence[Tensor], hyper: Sequence[Scalar]) -> Verdict:
        arena, last = self._program.run([operands], hyper), self._last
        if last is None or last[0] is not arena:
            last = self._last = arena, self._views(arena)
        return last[1]

    def _views(self, arena: Tensor) -> Verdict:
        parts = iter(self._results(arena).split_with_sizes(self._sizes))
        measurements = {phase.position: Measurement(next(parts), next(parts)) for phase in self.plan.raw_measures}
        return Verdict(arena.view(torch.bool)[self._finite] if self.plan.guarded else None, measurements)
