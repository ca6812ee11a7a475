"""Prepares a program for each phase of a plan, once, and runs it."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ...cache import ByPart, LruCache
from ...kernels.buckets import add_jobs
from ...kernels.launch import LAST, Stream
from ...kernels.syrk.product import Kernels
from ...plan.plan import Fusion, Pass, Phase, Read, Reduce
from ...settings import current_workspace_limit
from ...sharding.exchange import ExchangeWorker
from ...sharding.owners import Exchange
from ...sharding.rounds import Rounds
from ..lowering import split_by_kernels
from ..merge import Merged, merge_reductions
from ..operands import StepProgram, Target
from ..reduce import run_reductions
from ..step import NewState, Step, moved
from ..torch.backend import TorchBackend
from .exchange import ExchangePrograms, GpuWorker
from .functions import FunctionPrograms
from .reads import ReadProgram, RuleProgram, fused_rules, has_kernel_rules
from .reductions import BucketReductions, running


class GpuBackend:
    def __init__(self, step: Step, kernels: Kernels, programs: LruCache[Any]) -> None:
        self.step, self.kernels, self._programs = step, kernels, programs
        self._limit = current_workspace_limit()

    @property
    def _prepared(self) -> ByPart:
        step = self.step
        return self._programs.get((self.kernels, step.in_place, step.applies, bool(step.absent), self._limit), ByPart)  # type: ignore[no-any-return]

    def phases(self) -> Sequence[Phase]:
        return self._prepared.get(self.step.plan, None, lambda: merge_reductions(self.step))

    def sums(self, read: Read) -> Tensor:
        program = self._read_program(read)
        return self._with_rest(program.sums(self.step), program.rest)

    def _read_program(self, read: Read) -> ReadProgram:
        return self._prepared.get(read, self.step.forms(read), lambda: self._prepare_read(read, self.step))

    def run_read(self, read: Read) -> list[NewState]:
        step = self.step
        program = step.attempt(self._read_program, read)
        if program and program.rules:
            return step.attempt(program.reduce, step) or []
        sums = step.attempt(self.sums, read)
        if sums is None or not (step.shards and has_kernel_rules(step, read)):
            return run_reductions(step, read, sums)
        totals = step.shards.total_(sums.contiguous())
        rules = step.attempt(self._prepared.get, read, "rules", lambda: RuleProgram.of_totals(step, read, self.kernels))
        return step.attempt(lambda: rules.deliver(step, rules.launch(step, totals))) or []

    def _with_rest(self, sums: Tensor | None, rest: Read) -> Tensor:
        """The kernels' sums, if they took any leaves, and those of the rest."""
        if sums is not None and not rest.fusions:
            return sums
        others = TorchBackend(self.step).sums(rest)
        return others if sums is None else moved(sums, others.device) + others

    def run_pass(self, phase: Pass) -> None:
        program, functions, rest = self._prepared.get(
            phase, self.step.forms(phase), lambda: self._prepare_pass(phase, self.step)
        )
        with running(self.step):
            program.run(self.step)
        functions.run(self.step)
        if rest.fusions:
            TorchBackend(self.step).run_pass(rest)

    def worker(self, exchange: Exchange, rounds: Rounds) -> ExchangeWorker:
        step, form = self.step, (rounds, self.step.forms(exchange))
        programs = self._prepared.get(exchange, form, lambda: ExchangePrograms(step, self.kernels, exchange, rounds))
        return GpuWorker(step, exchange, programs)

    def _targets(
        self, fusions: Sequence[Fusion], read: Read | None, rules: Iterable[Reduce]
    ) -> tuple[StepProgram, Sequence[Target]]:
        """A new program, and what to lower each group into."""
        program = StepProgram(self.kernels, self.step, [use for x in fusions for use in x.uses], read=read, rules=rules)
        return program, [program]

    def _prepare_read(self, read: Read, step: Step) -> ReadProgram:
        return ReadProgram(step, read, *self._targets(read.fusions, read, fused_rules(step, read)))

    def _prepare_pass(self, phase: Pass, step: Step) -> tuple[StepProgram, FunctionPrograms, Pass]:
        taken, rest = split_by_kernels(phase.fusions, step, on_gpu=True)
        functions = [pair for pair in taken if pair[0].matrix and not pair[0].matrix.stage.schedule]
        taken = [pair for pair in taken if not pair[0].matrix or pair[0].matrix.stage.schedule]
        reads = phase.reads if isinstance(phase, Merged) else {}
        rules = {read.reductions[0] for own in reads.values() for read in own}
        step_program, targets = self._targets([fusion for fusion, _ in taken], None, rules)
        program = step_program.program
        reductions = BucketReductions(program, reads)
        lowerings = [reductions.lowering(target, step, *pair) for pair in taken for target in targets]
        jobs = [x.job(block) for x in lowerings if x.fusion.matrix for block in x.fusion.matrix.blocks]
        streams = add_jobs(program, jobs, self._limit, reductions.add)
        flat = (kernel for x in lowerings if not x.fusion.matrix for kernel in x.flat_kernels())
        program.add_pointwise(flat, Stream(streams))
        program.add_pointwise((kernel for x in lowerings for kernel in x.count_kernels()), LAST)
        return step_program, FunctionPrograms(self.kernels, step, functions, self._limit), rest
