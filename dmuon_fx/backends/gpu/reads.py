"""A read on the kernels: its sums and, where they are traced and over labels, its reductions' rules too.

No pass can start before the clip's coefficients exist, so a dozen small torch operations would leave the device idle.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.launch import LAST
from ...kernels.pointwise.clip import add_rule
from ...kernels.pointwise.kernel import ARENA, Address, Pointwise
from ...kernels.syrk.product import Kernels
from ...plan.plan import Read, Reduce
from ...plan.stages import SKIP
from ..lowering import Lowering, split_by_kernels
from ..operands import BUFFER, STATE, StepProgram, Target
from ..step import NewState, Step


class _Results(NamedTuple):
    arena: Tensor
    coefficients: dict[int, dict[str, Tensor]]
    votes: Tensor | None
    states: list[NewState]


def has_kernel_rules(step: Step, read: Read) -> bool:
    """Whether the kernels can take the read's rules. They use the sums as they are, and keywords in float32."""
    if (step.shards and step.shards.pipeline) or (step.absent and not read.sums_only_gradients):
        return False
    plan, on_labels = step.plan, all(map(_is_traced_over_labels, read.reductions))
    return on_labels and step.plain and plan.on_one_device and not plan.has_float64


def _is_traced_over_labels(reduce: Reduce) -> bool:
    return bool(reduce.formulas) and reduce.stage.segments is not None and not reduce.stage.vectors


def fused_rules(step: Step, read: Read) -> tuple[Reduce, ...]:
    """The rules that run in the program that takes the sums: none, or all but logs, for which nothing waits."""
    rules = tuple(x for x in read.reductions if x.stage.coefficients or _is_traced_over_labels(x))
    whole = len(read.fusions) * read.shape[0] and not split_by_kernels(read.fusions, step, on_gpu=True)[1].fusions
    return rules if whole and not step.plan.groups and has_kernel_rules(step, replace(read, reductions=rules)) else ()


class ReadProgram:
    def __init__(self, step: Step, read: Read, program: StepProgram, targets: Sequence[Target]) -> None:
        self._program = program
        taken, rest = split_by_kernels(read.fusions, step, on_gpu=True)
        self.rest = replace(read, fusions=tuple(x for x in rest.fusions if x.leaf.local_shape.numel()))
        lowerings = [Lowering(target, step, *pair) for pair in taken for target in targets]
        program.program.add_pointwise((kernel for x in lowerings for kernel in x.read_kernels()), LAST)
        fused = replace(read, reductions=fused_rules(step, read))
        self.rules = RuleProgram(step, fused, program, *program.finish_sums(read)) if fused.reductions else None
        self._logs = replace(read, reductions=tuple(x for x in read.reductions if x not in fused.reductions))

    def reduce(self, step: Step) -> list[NewState]:
        """Takes the sums and runs `rules`. The other rules are left for the end of the step."""
        assert self.rules
        arena = self.rules.launch(step)
        if self._logs.reductions:
            step.logs.append((self._logs, partial(self._program.sums, arena)))
        return self.rules.deliver(step, arena)

    def sums(self, step: Step) -> Tensor | None:
        """None if the kernels take none of the leaves."""
        arena = self._program.launch(step, ())
        return None if arena is None else self._program.sums(arena)


class RuleProgram:
    """Ends a program that has float64 `sums`, each with its place in the read's."""

    def __init__(self, step: Step, read: Read, target: StepProgram, sums: Address, places: np.ndarray) -> None:
        self._program, kernels = target, []
        self._outputs: dict[tuple[Reduce, str], tuple[int, torch.dtype]] = {}
        self._last: _Results | None = None
        voters = sum(len(x.formulas) for x in read.reductions if SKIP in x.stage.coefficients)
        first_vote = vote = target.program.reserve(voters)
        for reduce in read.reductions:
            (family,), labels = reduce.families, len(reduce.formulas)
            dtypes = {f"coefficient.{name}": torch.float64 for name in reduce.stage.applied}
            dtypes |= {f"state.{name}": step.state[slots[0]].dtype for name, slots in family.slots.items()}
            own = {name: (target.program.reserve(8 * labels), dtype) for name, dtype in dtypes.items()}
            self._outputs |= {(reduce, name): place for name, place in own.items()}
            if SKIP in reduce.stage.coefficients:
                own[f"coefficient.{SKIP}"], vote = (vote, torch.bool), vote + labels
            for label, (formula, leaves) in enumerate(zip(reduce.formulas, reduce.label_leaves, strict=True)):
                kernels.append(kernel := Pointwise.flat(1, block=32))
                inputs = {f"hyper.{name}": kernel.scalar(at) for name, at in target.hyper(reduce.position).items()}
                inputs["size"] = kernel.constant(sum(step.plan.leaves[i].shape.numel() for i in leaves), wide=True)
                for name, row in reduce.rows.items():
                    lines = np.flatnonzero(np.isin(places, row * read.shape[1] + np.array(leaves, dtype=np.int64)))
                    inputs[f"sums.{name}"] = kernel.gathered_sum(sums, target.table(np.append(lines, 0)), len(lines))
                for name, slots in family.slots.items():
                    if f"state.{name}" in formula.inputs:
                        inputs[f"state.{name}"] = kernel.load(
                            target.address(STATE, slots[label]), dtypes[f"state.{name}"]
                        )
                outputs = {name: (Address(ARENA, at + label * x.itemsize), x) for name, (at, x) in own.items()}
                add_rule(kernel, formula, inputs, outputs)
        target.program.add_pointwise(kernels, LAST)
        self._votes = slice(first_vote, vote)

    @classmethod
    def of_totals(cls, step: Step, read: Read, kernels: Kernels) -> "RuleProgram":
        """For sums over all ranks, which `launch` is given."""
        target = StepProgram(kernels, step, (), read=read, rules=read.reductions)
        return cls(step, read, target, target.address(BUFFER, 0), np.arange(math.prod(read.shape)))

    def launch(self, step: Step, *totals: Tensor) -> Tensor:
        arena = self._program.launch(step, (), *totals)
        assert arena is not None
        return arena

    def deliver(self, step: Step, arena: Tensor) -> list[NewState]:
        """Leaves the coefficients and the votes in `step`, as `run_reductions` does."""
        last = self._last
        if last is None or last.arena is not arena:
            last = self._last = self._results(arena)
        step.coefficients |= last.coefficients
        if last.votes is not None:
            step.vote(last.votes)
        return last.states

    def _results(self, arena: Tensor) -> _Results:
        coefficients: dict[int, dict[str, Tensor]] = {}
        states = []
        for (reduce, output), (offset, dtype) in self._outputs.items():
            kind, name = output.split(".", 1)
            values = arena.view(dtype)[offset // dtype.itemsize :][: len(reduce.formulas)]
            if kind == "state":
                states.append(NewState(reduce.families[0].slots[name], values, reduce.stage.records))
            else:
                coefficients.setdefault(reduce.position, {})[name] = values
        votes = arena.view(torch.bool)[self._votes]
        return _Results(arena, coefficients, votes if len(votes) else None, states)
