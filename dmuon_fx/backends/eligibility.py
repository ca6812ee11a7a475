"""Which fusion groups the kernels can take, and how their matrices lie in memory. The rest run as torch operations."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.pointwise.operations import unsupported
from ..plan.matrices import Axes, Block, MatrixView
from ..plan.plan import Fusion
from .outputs import Order
from .step import Step

_LARGEST_MATRIX = 2**31 - 2**26  # within a padded matrix, offsets are 32-bit

_Strided = tuple[tuple[int, int], ...]


def memory_order(x: Tensor) -> Order:
    """Its dimensions, outermost first."""
    return tuple(range(x.ndim) if x.is_contiguous() else sorted(range(x.ndim), key=x.stride, reverse=True))


def is_dense(x: Tensor, order: Order) -> bool:
    return x.permute(order).is_contiguous()


def dense_copy(x: Tensor, order: Order) -> Tensor:
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


class StoredMatrices(NamedTuple):
    """A block's matrices as they lie in memory, from element `start`. Each side is a list of sizes and strides."""

    start: int
    batch: _Strided
    rows: _Strided
    cols: _Strided
    transposed: bool
    """Against the view. A polar factor's transpose is the transpose's, so nothing has to move."""

    @classmethod
    def of(
        cls, view: MatrixView, block: Block, shape: torch.Size, order: Order, ordered: bool = False
    ) -> "StoredMatrices":
        """Permuting a matrix's columns permutes its polar factor's, so unless `ordered` they are taken as they lie."""
        strides = {dim: math.prod(shape[inner] for inner in order[i + 1 :]) for i, dim in enumerate(order)}

        def strided(axes: Axes) -> _Strided:
            return tuple((axis.size, axis.step * strides[axis.dim]) for axis in axes)

        batch, rows, cols = map(strided, view.axes(shape, block))
        cols = cols if ordered else tuple(sorted(cols, key=lambda axis: -axis[1]))
        transposed = bool(rows and cols) and min(x for _, x in rows) < min(x for _, x in cols)
        return cls(block.start * strides[0], batch, *((cols, rows) if transposed else (rows, cols)), transposed)

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(size for size, _ in self.rows), math.prod(size for size, _ in self.cols)

    @property
    def dense(self) -> bool:
        axes = self.batch + self.rows + self.cols
        return all(stride == math.prod(size for size, _ in axes[i + 1 :]) for i, (_, stride) in enumerate(axes))

    def offsets(self) -> list[np.ndarray]:
        """Those of the rows, the columns and the matrices. An element lies at the sum of its three."""
        tables = []
        for axes in (self.rows, self.cols, self.batch):
            tables.append(np.zeros(1, dtype=np.int64))
            for size, stride in axes:
                tables[-1] = np.add.outer(tables[-1], stride * np.arange(size)).ravel()
        return tables


def fallback_reason(fusion: Fusion) -> str | None:
    """Why no kernels can take a fusion group, whatever its tensors."""
    if fusion.leaf.dtype == torch.float64:
        return "it is float64"
    for use in fusion.uses:
        for part in use.parts:
            if cause := unsupported(part.formula):
                return f"{use.stage.name} uses {cause}"
    if not (matrix := fusion.matrix):
        return None
    borders = {part.stop for use in fusion.uses for part in use.parts}
    spans = [(block.start, block.stop) for block in matrix.blocks]
    spans += [fusion.leaf.local_rows(block.start, block.stop) for block in matrix.exchanged]
    if any(start < border < stop for start, stop in spans for border in borders):
        return "two of its stages read it as different matrices"
    if any(block.rows * block.cols > _LARGEST_MATRIX for block in matrix.blocks + matrix.exchanged):
        return "a matrix has about 2³¹ elements or more"
    return None


def kernel_order(step: Step, fusion: Fusion, on_gpu: bool = True) -> Order | str:
    """The memory order in which kernels walk the group's tensors together, or else why they cannot."""
    if not on_gpu and fusion.read_only:
        update = step.update_of(fusion.leaf)
        return memory_order(update) if fusion.is_norm else "the CPU's loops sum only leaves' squares"
    if fusion.is_exchanged and not on_gpu:
        return "the CPU's loops do not serve exchanges"
    if reason := fallback_reason(fusion):
        return reason
    update, uses = step.update_of(fusion.leaf), fusion.uses
    tensors = [step.state[slot] for use in uses for slot in use.slots.values()]
    if step.params is not None and (not fusion.read_only or any(use.reads_param for use in uses)):
        tensors.append(step.params[fusion.leaf.index])
    if any(x.dtype == torch.float64 for x in (update, *tensors)):
        return "its gradient or state is float64"
    order = memory_order((*tensors, update)[0])
    reason = _why_not_in_order(step, fusion, order, on_gpu)
    if not all(is_dense(x, order) for x in tensors or [update]):
        reason = "its parameter and state are not dense in one memory order"
    if reason and not tensors:  # an update alone can be copied into any order
        order = tuple(range(update.ndim))
        reason = _why_not_in_order(step, fusion, order, on_gpu)
    return reason or order


def _why_not_in_order(step: Step, fusion: Fusion, order: Order, on_gpu: bool) -> str | None:
    shape, matrix = fusion.leaf.local_shape, fusion.matrix
    if fusion.is_exchanged and order != tuple(range(len(shape))):
        return "it is sharded, and not contiguous"
    orthogonalized = bool(matrix and matrix.stage.schedule)
    borders = {part.start for use in fusion.uses for part in use.parts} | {
        x.start for x in (matrix.blocks if matrix else ())
    }
    if order[:1] != (0,) and borders - {0} and not orthogonalized:
        return "it is cut into blocks of rows, which are interleaved in memory"
    for use in fusion.uses:
        lines = use.entries and use.entries.lines(order)
        period = lines.depth * lines.inner if lines else 1
        if period > _LARGEST_MATRIX or (use.terms and any(x * shape[1:].numel() % period for x in borders)):
            return f"the sums of {use.stage.name} span too much of it"
        if not on_gpu and use.terms:
            return f"the CPU's loops do not take the sums of {use.stage.name}"
    if matrix and not orthogonalized and not (on_gpu and step.plain):
        return f"{matrix.stage.name} is a function of whole matrices"
    if matrix and orthogonalized and (not on_gpu or shape.numel() > _LARGEST_MATRIX):  # noqa: SIM102
        if not all(StoredMatrices.of(matrix.view, block, shape, order).dense for block in matrix.blocks):
            return "its matrices are interleaved in memory"
    return None
