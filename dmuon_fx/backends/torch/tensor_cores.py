"""Orthogonalization in torch operations on 16-bit tensor cores, for large matrices that nothing differentiates.

Operands are fp16 and sums are float32. The safeguards are those of the kernels; docs/method.md gives their reasons.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from ...devices import architecture_of, has_tensor_cores
from ...polar import Schedule, polar
from .cholesky import inverse_factor
from .half import add_product, product

Shape = Sequence[int]
"""`[count, rows, cols]`."""

# Fewer rows than this cannot average fp16's rounding errors away.
SHORTEST_SIDE = 641
# A flushed sum is bound by memory, so only one triangle is computed, in bands of this many rows.
_BAND = 512
_DITHERED_BELOW = 1 / 32  # of the diagonal
_GOLDEN_RATIO = 0.6180339887
_LEAST_FLOAT32 = 2.0**-149


def suits_tensor_cores(shape: Shape, dtype: torch.dtype, device: torch.device) -> bool:
    return min(shape[-2:]) >= SHORTEST_SIDE and dtype != torch.float64 and has_tensor_cores(architecture_of(device))


def how_many_fit(shapes: Sequence[Shape], schedule: Schedule, limit: int, stacked: int) -> int:
    """From the front, in `limit` bytes, but at least one.

    The peak is among the squares, or in the elementwise work on the largest input or on `stacked` elements.
    """
    copies, held, squares = 1 if schedule.rational and len(schedule.quintics) == 1 else 2, 0, 0
    for i, (count, rows, cols) in enumerate(shapes):
        held, squares = held + 2 * copies * count * rows * cols, squares + count * min(rows, cols) ** 2
        stacked = max(stacked, count * rows * cols)
        if i and held + max(15 * squares, 2 * squares + 24 * stacked) > limit:
            return i
    return len(shapes)


def orthogonalize_on_tensor_cores(
    shapes: Sequence[Shape], inputs: Iterable[Tensor], schedule: Schedule, device: torch.device
) -> list[Callable[..., Tensor]]:
    """For batches with one short side. Only one input, or one result, needs to exist at a time.

    For each batch it returns a function that makes the float32 result, times an optional factor.
    """
    runs = [(sides, [shape[0] for shape in alike]) for sides, alike in groupby(shapes, key=lambda shape: shape[1:])]
    x = Stacks([torch.empty(sum(counts), *sides, dtype=torch.float16, device=device) for sides, counts in runs])

    def by_input(x: Stacks) -> list[Tensor]:
        return [part for stack, (_, counts) in zip(x.values, runs, strict=True) for part in stack.split(counts)]

    deque(map(_narrow, inputs, by_input(x)), maxlen=0)
    with torch.autocast(device.type, enabled=False):
        x = polar(HalfProducts(), x, schedule)
    assert x.pending is not None
    squares = x.pending.split([shape[0] for shape in shapes])
    return [partial(_times, q, values) for q, values in zip(squares, by_input(x), strict=True)]


def _narrow(x: Tensor, out: Tensor) -> None:
    peak = torch.linalg.vector_norm(x, torch.inf, (-2, -1), keepdim=True).float()
    torch.div(x, peak.clamp_min_(_LEAST_FLOAT32), out=out)


def _times(q: Tensor, x: Tensor, factor: float = 1.0) -> Tensor:
    """`QX` on the short side. It keeps `x`'s layout, so that a tall matrix is never transposed in memory."""
    operands = (x, q.mT) if _is_tall(x) else (q, x)
    return add_product(torch.empty_like(x, dtype=torch.float32), *operands, alpha=factor)


def _is_tall(x: Tensor) -> bool:
    return x.shape[-2] > x.shape[-1]


@dataclass
class Stacks:
    """Stacks of fp16 matrices with one short side. The products change it in place, so that old values are freed."""

    values: list[Tensor]
    factor: Tensor | float = 1.0
    """Each matrix stands for itself times this. The first Gram matrix sets it, since its trace is the squared norm."""
    pending: Tensor | None = None
    """A `Q` that they have yet to be multiplied by."""

    def each(self, squares: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(squares.split([len(x) for x in self.values]), self.values, strict=True)


class HalfProducts:
    """A square is float32 if it is made `to_invert` or `to_apply`, and otherwise fp16."""

    gram_space_pays = True

    def gram(self, x: Stacks, scale: float = 1.0, shift: float = 0.0, to_invert: bool = False) -> Tensor:
        is_first, side = x.pending is None, min(x.values[0].shape[1:])
        if x.pending is not None:
            x.values, x.pending = [y @ q.mT if _is_tall(y) else q @ y for q, y in x.each(x.pending)], None
        total = x.values[0].new_empty((sum(map(len, x.values)), side, side), dtype=torch.float32)
        for out, values in x.each(total):
            values = values.mT if _is_tall(values) else values
            if to_invert:
                _flushed_gram(out, values)
            else:
                add_product(out, values, values.mT)
        if is_first:  # the largest value is 1, unless all are zero
            x.factor = _diagonal(total).sum(-1).clamp_min(1).rsqrt()[:, None, None]
        total.mul_(scale * x.factor**2)
        _diagonal(total).add_(shift)
        return total if to_invert else total.half()

    def inverse(self, a: Tensor) -> Tensor:
        w = _stretched(inverse_factor(a))
        return _stretched(_dither_(product(w.mT, w)))

    def symmetric(
        self,
        scale: float,
        a: Tensor,
        b: Tensor,
        addends: Sequence[tuple[float, Tensor]],
        shift: float = 0.0,
        to_apply: bool = False,
    ) -> Tensor:
        """Takes `BA`, so that `A`, whose rows may be stretched, is the first to meet `X`."""
        if len(addends) == 1 and not shift and not to_apply:
            return torch.baddbmm(addends[0][1], b, a, beta=addends[0][0], alpha=scale)
        (beta, total), *others = addends
        if total.dtype != torch.float32:  # else it is the Gram matrix, and this is its last use
            beta, total, others = 0.0, torch.empty_like(a, dtype=torch.float32), list(addends)
        add_product(total, b, a, beta, scale)
        for weight, addend in others:
            total.add_(addend, alpha=weight)
        _diagonal(total).add_(shift)
        return total if to_apply else total.half()

    def apply(self, q: Tensor, x: Stacks) -> Stacks:
        x.pending, x.factor = _stretched(_dither_(q), x.factor), 1.0
        return x


def _flushed_gram(out: Tensor, x: Tensor) -> None:
    side = x.shape[1]
    for start in range(0, side, _BAND):
        rows, cols = slice(start, start + _BAND), slice(start + _BAND)
        add_product(out[:, rows, cols], x[:, rows], x[:, cols].mT, flush=True)
        out[:, :start, rows] = out[:, rows, :start].mT


def _dither_(square: Tensor) -> Tensor:
    """A spike over many rows makes many small entries, which must not all round the same way.

    One in a few rows makes a few large entries, which noise would harm.
    """
    phases = torch.arange(square.shape[-1], dtype=square.dtype, device=square.device).mul_(_GOLDEN_RATIO).frac_()
    limit = _diagonal(square).abs().amax(-1)[:, None, None] * _DITHERED_BELOW
    return square.addcmul_(square.clamp(-limit, limit), phases.sub_(0.5), value=2**-10)


def _stretched(square: Tensor, factor: Tensor | float = 1.0) -> Tensor:
    """`square · factor` in fp16. Each row is stretched to an exact diagonal, and so still cancels a spike in `X`."""
    diagonal = _diagonal(square)[:, :, None]
    rounded = (diagonal * factor).half()
    stretch = torch.where(rounded == 0, factor, rounded / diagonal)
    return torch.mul(square, stretch, out=square.new_empty(square.shape, dtype=torch.float16))


def _diagonal(x: Tensor) -> Tensor:
    return x.diagonal(0, -2, -1)
