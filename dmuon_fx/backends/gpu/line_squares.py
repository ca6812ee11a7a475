"""The sums of squares of many tensors' lines, in one read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.launch import LAST
from ...kernels.pointwise.kernel import ARENA, Address, Pointwise
from ...kernels.program import Program
from ...kernels.syrk.product import Kernels
from ...plan.lines import Lines


class LineSquares:
    """Prepared for updates of these dtypes and strides."""

    def __init__(self, kernels: Kernels, lines: Sequence[Lines], updates: Sequence[Tensor]) -> None:
        self._program, self._length = Program(kernels), lines[-1].span.stop
        self._program.reserve(8 * self._length)
        self._rest: list[tuple[int, Lines]] = []
        rows = []
        for i, (own, update) in enumerate(zip(lines, updates, strict=True)):
            if own.width and update.is_contiguous() and update.dtype != torch.float64:
                rows.append(row := Pointwise.lines(own.count, own.width))
                row.line_squares(self._program.operand(i), update.dtype, Address(ARENA, 8 * own.first))
            else:
                self._rest.append((i, own))
        self._program.add_pointwise(rows, LAST)

    def __call__(self, updates: Sequence[Tensor]) -> Tensor:
        if self._program.launches:
            squares = self._program.run([updates]).view(torch.float64)[: self._length]
        else:
            squares = torch.empty(self._length, dtype=torch.float64, device=self._program.kernels.device)
        for i, own in self._rest:
            squares[own.span] = own.squares(updates[i])
        return squares
