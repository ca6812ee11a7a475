"""A step under vmap on the kernels: one program, with work for every sample, over the tensors that vmap wraps."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

from ...cache import LruCache
from ...kernels.pointwise.kernel import Address, Pointwise
from ...kernels.syrk.product import Kernels
from ...modes import vmap_size
from ...plan.plan import Fusion, Pass, Read, Reduce
from ..operands import PARAM, SKIP_MASK, STATE, UPDATE, StepProgram, Target
from ..outputs import Blank, Order
from ..reduce import run_reductions
from ..step import NewState, Step
from ..torch.backend import TorchBackend
from ..vmap import VmapBatch, sample_bytes
from .backend import GpuBackend

# A program has a table row for each leaf of each sample, and preparing more than this many would take seconds.
_MOST_LEAVES = 8192


def suits_vmap(step: Step) -> bool:
    return vmap_size() * len(step.plan.active) <= _MOST_LEAVES


class GpuVmapBackend(GpuBackend):
    """Its step holds vmap's tensors. Its programs get plain ones, with the samples along a first dimension."""

    _whole: Step

    def __init__(self, step: Step, kernels: Kernels, programs: LruCache[Any]) -> None:
        self._vmap, self._batch = retrieve_current_functorch_interpreter(), VmapBatch.of(step)
        super().__init__(step, kernels, programs.get(("vmap", self._batch.count), lambda: LruCache(4)))

    def sums(self, read: Read) -> Tensor:
        with self._vmap.lower():
            program = self._program(read, self._prepare_read)
            sums = program.sums(self._whole)
        return self._with_rest(None if sums is None else self._batch.wrap(sums), program.rest)

    def run_read(self, read: Read) -> list[NewState]:
        return run_reductions(self.step, read, self.sums(read))

    def run_pass(self, phase: Pass) -> None:
        step = self.step
        with self._vmap.lower():
            program, _, rest = self._program(phase, self._prepare_pass)
            whole = self._whole
            outputs = replace(whole, updates=list(whole.updates), state=list(whole.state))
            program.run(outputs)
        pools: Any = ((step.updates, whole.updates, outputs.updates), (step.state, whole.state, outputs.state))
        for pool, before, after in pools:
            for i, (old, new) in enumerate(zip(before, after, strict=True)):
                if new is not old:
                    pool[i] = self._batch.wrap(new)
        for position, sums in outputs.sums.items():
            step.add_sums(position, self._batch.wrap(sums))
        if rest.fusions:
            TorchBackend(step).run_pass(rest)

    def _program(self, phase: Any, prepare: Any) -> Any:
        """Unwraps the step. Programs are lowered as if for the first sample, and each target moves the addresses."""
        step, stacked = self.step, self._batch.stacked

        def packed(x: Any) -> Any:  # what is computed afresh in each step is contiguous, so its stride needs no check
            return stacked(x).contiguous() if isinstance(x, Tensor) else x

        def first(values: Any) -> Any:
            return values and [None if x is None else x[0] for x in values]

        whole = self._whole = replace(
            step,
            updates=[None if x is None else stacked(x) for x in step.updates],
            params=step.params and list(map(stacked, step.params)),
            state=list(map(stacked, step.state)),
            hyper=[{name: packed(x) for name, x in values.items()} for values in step.hyper],
            skip=packed(step.skip),
            coefficients={at: {name: packed(x) for name, x in own.items()} for at, own in step.coefficients.items()},
            sums={},
        )
        tensors = [x for x in (*whole.updates, *whole.state, *(whole.params or ())) if x is not None]
        form = [(x.dtype, x.stride()) for x in tensors], [type(x) for values in step.hyper for x in values.values()]

        def one() -> Step:
            return replace(whole, updates=first(whole.updates), params=first(whole.params), state=first(whole.state))

        return self._prepared.get(phase, form, lambda: prepare(phase, one()))

    def _targets(
        self, fusions: Sequence[Fusion], read: Read | None, rules: Iterable[Reduce]
    ) -> tuple[StepProgram, Sequence[Target]]:
        uses = [use for fusion in fusions for use in fusion.uses]
        program = StepProgram(self.kernels, self._whole, uses, read=read, batch=self._batch.shape)
        return program, [_Sample(program, self._whole, number, self._batch) for number in range(self._batch.count)]


class _Sample:
    """A `Target` that moves each address to one sample's part of its tensor."""

    def __init__(self, program: StepProgram, whole: Step, number: int, batch: VmapBatch) -> None:
        self._program, self._whole, self._number, self._batch = program, whole, number, batch
        self.table = program.table

    def relay(self, index: int, order: Order) -> None:
        self._program.relay(index, self._batch.in_front_of(order))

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
            blank = self._batch.widen(blank)
        elif role == SKIP_MASK:
            stride = 1
        else:
            pools: Any = {UPDATE: whole.updates, PARAM: whole.params, STATE: whole.state}
            x = pools[role][index]
            relaid = role == UPDATE and index in self._program.relaid
            stride = x.nbytes // self._batch.count if relaid else sample_bytes(x)
        return self._program.address(role, index, offset + self._number * stride, blank)

    def coefficients(self, position: int, name: str, dtype: torch.dtype, entry: int) -> Address:
        entries = self._whole.coefficients[position][name].shape[1]
        return self._program.coefficients(position, name, dtype, self._number * entries + entry)

    def add_sum(self, position: int, row: int, entries: np.ndarray, kernel: Pointwise, factors: Sequence[str]) -> None:
        self._program.add_sum(position, row, entries, kernel, factors, self._number)
