"""Where the rows of a leaf's matrices lie in this rank's tensor."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .matrices import Block, MatrixView
from .tree import Leaf


@dataclass(frozen=True)
class Lines:
    """A local tensor as `count` lines of `width` neighbours. Each is a row, or the part of one that this rank holds.

    A stage keeps one vector over all its leaves' lines, in which these start at `first`.
    """

    leaf: Leaf
    first: int
    count: int
    width: int = 0
    scattered: tuple[MatrixView, Block] | None = None
    """Set if the rows do not lie so. The lines are then all the rows of the whole leaf, and have no `width`."""

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + self.count)

    def squares(self, values: Tensor) -> Tensor:
        """Each line's sum of squares, in float64."""
        squares = values.double().square()
        if not self.scattered:
            return squares.reshape(self.count, self.width).sum(1)
        view, block = self.scattered
        margins = [
            (part.start, size - part.stop) for part, size in zip(box_of(self.leaf), self.leaf.shape, strict=True)
        ]
        return view.read(torch.nn.functional.pad(squares, sum(reversed(margins), ())), block).sum(2).flatten()

    def spread(self, scales: Tensor) -> Tensor:
        """Each local element's entry of the stage's vector."""
        own = scales[self.span, None].to(self.leaf.device, self.leaf.work_dtype)
        if not self.scattered:
            return own.expand(self.count, self.width).reshape(self.leaf.local_shape)
        view, block = self.scattered
        return view.write(own.expand(self.count, block.cols), self.leaf.shape)[box_of(self.leaf)]


def box_of(leaf: Leaf) -> tuple[slice, ...]:
    """This rank's part of the leaf."""
    corner = leaf.layout.boxes[0][leaf.layout.group.me].tolist() if leaf.layout else [0] * len(leaf.shape)
    return tuple(slice(start, start + size) for start, size in zip(corner, leaf.local_shape, strict=True))


def leading_lines(leaf: Leaf, first: int, entries: np.ndarray) -> tuple[Lines, np.ndarray]:
    """For `entries` over the leaf's leading dimensions: a line for each that this rank holds, and those entries."""
    own = entries[box_of(leaf)[: entries.ndim]].ravel()
    return Lines(leaf, first, len(own), leaf.local_shape[entries.ndim :].numel()), own


def matrix_lines(
    leaf: Leaf, first: int, entries: np.ndarray, view: MatrixView, block: Block
) -> tuple[Lines, np.ndarray]:
    """The same, for `entries` over the rows of the leaf's matrices, all of which are as wide as this block's."""
    if view.keeps_order(leaf.shape):
        if not leaf.layout or leaf.layout.shards == 1:
            return Lines(leaf, first, len(entries), block.cols), entries
        for dim in range(1, len(leaf.shape) + 1):
            if leaf.shape[:dim].numel() == len(entries):
                return leading_lines(leaf, first, entries.reshape(leaf.shape[:dim]))
    return Lines(leaf, first, len(entries), scattered=(view, block)), entries
