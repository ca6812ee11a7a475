"""`apply_updates` on the kernels: one launch for any number of leaves and any mix of dtypes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ...kernels.launch import LAST
from ...kernels.pointwise.kernel import Pointwise
from ...kernels.program import Program
from ...kernels.syrk.product import Kernels
from ..eligibility import is_dense, memory_order
from ..outputs import Blank, Outputs

_PARAM, _UPDATE, _OUTPUT = range(3)


def can_add(params: Sequence[Tensor], updates: Sequence[Tensor]) -> bool:
    return all(
        p.device == params[0].device
        and torch.float64 not in (p.dtype, u.dtype)
        and is_dense(p, memory_order(p))
        and is_dense(u, memory_order(p))
        for p, u in zip(params, updates, strict=True)
    )


class Addition:
    def __init__(self, kernels: Kernels, params: Sequence[Tensor], updates: Sequence[Tensor], in_place: bool) -> None:
        self._program = program = Program(kernels)
        self._outputs, self._in_place = Outputs(kernels.device), in_place
        sums = []
        for i, (p, u) in enumerate(zip(params, updates, strict=True)):
            target = old = program.operand(i, pool=_PARAM)
            if not in_place:
                place = self._outputs.place(_PARAM, i, Blank(p.shape, memory_order(p), p.dtype))
                target = program.operand(*place, pool=_OUTPUT)
            sums.append(kernel := Pointwise.flat(p.numel()))
            total = f"{kernel.load(old, p.dtype)} + {kernel.load(program.operand(i, pool=_UPDATE), u.dtype)}"
            kernel.store(target, p.dtype, total)
        program.add_pointwise(sums, LAST)

    def __call__(self, params: Sequence[Tensor], updates: Sequence[Tensor]) -> list[Tensor]:
        allocations = self._outputs.allocate()
        self._program.run((params, updates, allocations))
        self._outputs.deliver(allocations, {_PARAM: (results := list(params))})
        if self._in_place:
            increment_version(params)
        return results
