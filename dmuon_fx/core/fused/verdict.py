"""Takes the raw gradients' norms and judges them in one graph replay.

Nothing else can start before that, so the dozen small launches of `judge` would leave the device idle.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.norms import SquaredNorms
from ...kernels.replay import LAST
from ..hyper import Scalar
from ..measure import Measurement, Verdict, judge
from ..plan import Plan
from ..step import Step


def can_replay(step: Step) -> bool:
    """A user's rule may do anything, and a graph would repeat only what it did once."""
    return all(
        phase.stage.replayable and all(isinstance(value, float) for value in step.hyper[phase.position].values())
        for phase in step.plan.raw_measures
    )


def hyper_values(step: Step) -> list[Scalar]:
    return [value for phase in step.plan.raw_measures for value in step.hyper[phase.position].values()]


class ReplayedVerdict:
    def __init__(self, plan: Plan, norms: SquaredNorms) -> None:
        self.plan, self.norms = plan, norms
        self._sizes = [len(phase.labels) for phase in plan.raw_measures for _ in Measurement._fields]
        self._finite = norms.program.reserve(1)
        self._first = norms.program.reserve(8 * sum(self._sizes)) // 8
        norms.program.launches.append((LAST, self._judge))

    def _judge(self, arena: Tensor) -> None:
        plan, values = self.plan, iter(self.norms.program.floats(arena))
        hyper = {x.position: {name: next(values) for name in x.stage.hyper_names} for x in plan.raw_measures}
        verdict = judge(plan, self.norms.squares(arena), hyper, differentiated=False)
        if verdict.finite is not None:
            arena[self._finite].copy_(verdict.finite)
        if self._sizes:
            torch.cat([x.double() for pair in verdict.measurements.values() for x in pair], out=self._results(arena))

    def _results(self, arena: Tensor) -> Tensor:
        return arena.view(torch.float64)[self._first : self._first + sum(self._sizes)]

    def __call__(self, gradients: Sequence[Tensor], hyper: Sequence[Scalar]) -> Verdict:
        arena = self.norms.program.run(gradients, hyper)
        parts = iter(self._results(arena).split_with_sizes(self._sizes))
        measurements = {phase.position: Measurement(next(parts), next(parts)) for phase in self.plan.raw_measures}
        return Verdict(arena.view(torch.bool)[self._finite] if self.plan.guarded else None, measurements)
