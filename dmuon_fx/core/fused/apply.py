"""`apply_updates` on the kernels: one launch for any number of leaves and any mix of dtypes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ...kernels.product import Kernels
from ...kernels.program import Program
from ...kernels.replay import LAST
from ...kernels.rows import Row
from .operands import Blank, Stack, is_dense, memory_order


def can_add(params: Sequence[Tensor], updates: Sequence[Tensor]) -> bool:
    # One tensor at two paths would be written twice at once.
    return len({p.data_ptr() for p in params if p.numel()}) == sum(p.numel() > 0 for p in params) and all(
        p.device == params[0].device
        and torch.float64 not in (p.dtype, u.dtype)
        and is_dense(p, memory_order(p))
        and is_dense(u, memory_order(p))
        for p, u in zip(params, updates, strict=True)
    )


class Addition:
    def __init__(self, kernels: Kernels, params: Sequence[Tensor], updates: Sequence[Tensor], in_place: bool) -> None:
        self._program = program = Program(kernels)
        self._stacks: dict[Blank, tuple[int, Stack]] = {}
        rows, count = [], len(params)
        for i, (p, u) in enumerate(zip(params, updates, strict=True)):
            target = program.operand(i)
            if not in_place:
                blank = Blank(p.shape, memory_order(p), p.dtype)
                number, stack = self._stacks.setdefault(blank, (len(self._stacks), Stack(blank)))
                target = program.operand(2 * count + number, stack.offset(i))
            row = Row.flat(p.numel())
            row.store(
                target,
                p.dtype,
                f"{row.load(program.operand(i), p.dtype)} + {row.load(program.operand(count + i), u.dtype)}",
            )
            rows.append(row)
        program.add_rows(rows, LAST)

    def __call__(self, params: Sequence[Tensor], updates: Sequence[Tensor]) -> list[Tensor]:
        results = list(params)
        outputs = [stack.allocate(self._program.kernels.device) for _, stack in self._stacks.values()]
        self._program.run([*params, *updates, *outputs])
        for number, stack in self._stacks.values():
            for i, result in zip(stack.places, outputs[number].unbind(), strict=True):
                results[i] = result
        if not outputs:
            increment_version(params)
        return results
