"""How a leaf is read as matrices."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import accumulate, pairwise
from numbers import Integral
from typing import NamedTuple

import einops
import torch
from torch import Tensor

from .tree import Leaf


@dataclass(frozen=True)
class Block:
    """`leaf[start:stop]`, which holds `count` whole matrices and can be cut into `parts` equal blocks."""

    start: int
    stop: int
    count: int
    rows: int
    cols: int
    parts: int = 1
    number: int = 0
    """Which of the leaf's blocks it is, or is cut from."""
    first: int = 0
    """Its first matrix among those of that block."""

    def split(self, most: int = 1) -> list["Block"]:
        """Slabs of at most `most` matrices each, or as few as a cut allows."""
        height, count = (self.stop - self.start) // self.parts, self.count // self.parts
        cuts = [*range(0, self.parts, max(1, most // count)), self.parts]
        return [
            replace(
                self,
                start=self.start + a * height,
                stop=self.start + b * height,
                count=(b - a) * count,
                parts=b - a,
                first=self.first + a * count,
            )
            for a, b in pairwise(cuts)
        ]


class Axis(NamedTuple):
    """`size` indices, `step` apart along one of a leaf's dimensions."""

    dim: int
    size: int
    step: int


type Axes = tuple[Axis, ...]


class MatrixView:
    """A way to read a leaf as matrices. By default they lie one after another in it, row by row."""

    def blocks(self, shape: torch.Size) -> list[Block]:
        raise NotImplementedError

    def keeps_order(self, shape: torch.Size) -> bool:
        return True

    def read(self, values: Tensor, block: Block) -> Tensor:
        """One block's values as `[count, rows, cols]`."""
        return self._ungrouped(values).reshape(block.count, block.rows, block.cols)

    def _ungrouped(self, values: Tensor) -> Tensor:
        """A view whose elements are in the matrices' order."""
        return values

    def axes(self, shape: Sequence[int], block: Block) -> tuple[Axes, Axes, Axes]:
        """The axes of a leaf's block that count its matrices, their rows and their columns, outermost first."""
        whole = torch.empty(block.stop - block.start, *shape[1:], device="meta")
        view = self._ungrouped(whole)
        left = [(size, stride) for size, stride in zip(view.shape, view.stride(), strict=True) if size > 1]
        sides: list[Axes] = []
        for wanted in (block.cols, block.rows, block.count):
            side: Axes = ()
            while wanted > 1:
                size, stride = left.pop()
                taken = math.gcd(size, wanted)
                left += [(size // taken, stride * taken)] * (taken < size)
                dim = next(i for i, step in enumerate(whole.stride()) if step <= stride and whole.shape[i] > 1)
                side, wanted = (Axis(dim, taken, stride // whole.stride(dim)), *side), wanted // taken
            sides.append(side)
        return sides[2], sides[1], sides[0]

    def write(self, matrices: Tensor, shape: torch.Size) -> Tensor:
        """The inverse of `read`, for a block of this shape."""
        return matrices.reshape(shape)


@dataclass(frozen=True)
class Flatten(MatrixView):
    """One matrix: the first dimension by all the others, as for a convolution."""

    def blocks(self, shape: torch.Size) -> list[Block]:
        return [Block(0, shape[0], 1, shape[0], math.prod(shape[1:]))]


@dataclass(frozen=True)
class Batch(MatrixView):
    """A matrix for each index of the leading dimensions, as for a stack of experts."""

    def blocks(self, shape: torch.Size) -> list[Block]:
        parts = shape[0] if len(shape) > 2 else 1
        return [Block(0, shape[0], math.prod(shape[:-2]), shape[-2], shape[-1], parts)]


@dataclass(frozen=True, init=False)
class RowBlocks(MatrixView):
    """A matrix for each block of rows, as for fused query, key and value weights."""

    sizes: tuple[int, ...]

    def __init__(self, *sizes: int) -> None:
        if not sizes or not all(isinstance(size, Integral) and size > 0 for size in sizes):
            raise ValueError(f"RowBlocks takes positive row counts, as in RowBlocks(2048, 512, 512), not {sizes}.")
        object.__setattr__(self, "sizes", tuple(map(int, sizes)))

    def blocks(self, shape: torch.Size) -> list[Block]:
        if sum(self.sizes) != shape[0]:
            raise ValueError(f"the blocks add up to {sum(self.sizes)} rows, not {shape[0]}")
        cols = math.prod(shape[1:])
        return [Block(a, b, 1, b - a, cols) for a, b in pairwise(accumulate(self.sizes, initial=0))]


@dataclass(frozen=True, init=False)
class Rearrange(MatrixView):
    """An einops pattern whose result is `[..., rows, cols]`, as in `"(heads d) i -> heads d i"`."""

    pattern: str
    sizes: tuple[tuple[str, int], ...]

    def __init__(self, pattern: str, **sizes: int) -> None:
        if pattern.count("->") != 1:
            raise ValueError(f"Rearrange takes an einops pattern such as '(heads d) i -> heads d i', not {pattern!r}.")
        object.__setattr__(self, "pattern", pattern)
        object.__setattr__(self, "sizes", tuple(sizes.items()))

    def _ungrouped(self, values: Tensor) -> Tensor:
        """A view with a dimension for each axis that the pattern names, in the result's order."""
        source, target = self.pattern.split("->")
        return einops.rearrange(values, f"{source} -> {re.sub('[()]', ' ', target)}", **dict(self.sizes))

    def blocks(self, shape: torch.Size) -> list[Block]:
        result = einops.rearrange(torch.empty(shape, device="meta"), self.pattern, **dict(self.sizes)).shape
        if len(result) < 2:
            raise ValueError(f"the result {tuple(result)} has fewer than two dimensions")
        count = math.prod(result[:-2])
        parts = (
            math.gcd(count, shape[0]) if self.keeps_order(shape) else shape[0] if self._is_stack(shape, result) else 1
        )
        return [Block(0, shape[0], count, result[-2], result[-1], parts)]

    def _is_stack(self, shape: torch.Size, result: torch.Size) -> bool:
        """Whether the first dimension only counts matrices, so that the pattern also reads any part of the stack."""
        source, target = (side.split()[0] for side in self.pattern.split("->"))
        is_free = source == target and "(" not in source and source not in dict(self.sizes)
        return is_free and len(result) > 2 and result[0] == shape[0] and (source != "..." or len(shape) > 2)

    def keeps_order(self, shape: torch.Size) -> bool:
        return self._ungrouped(torch.empty(shape, device="meta")).is_contiguous()

    def write(self, matrices: Tensor, shape: torch.Size) -> Tensor:
        view = self._ungrouped(torch.empty(shape, device="meta"))
        order = sorted(range(view.ndim), key=view.stride, reverse=True)
        return matrices.reshape(view.shape).permute(order).reshape(shape)


type Views = Mapping[str, MatrixView] | Callable[[str, Tensor], MatrixView | None]
type Matrices = MatrixView | Views | None

_CHOICES = "Use fx.Batch(), fx.Flatten(), fx.RowBlocks(...) or fx.Rearrange(...)."


def check_matrices(matrices: Matrices) -> Views:
    """`matrices=` as a function, or as a dict from globs to views."""
    if matrices is not None and not isinstance(matrices, (Mapping, MatrixView, type)) and callable(matrices):
        return matrices
    globs = dict(matrices) if isinstance(matrices, Mapping) else {} if matrices is None else {"*": matrices}
    for glob, view in globs.items():
        if not isinstance(view, MatrixView):
            raise TypeError(f"matrices[{glob!r}] is {view!r}. {_CHOICES}")
    return globs  # type: ignore[return-value]


def unmatched_globs(views: Views, leaves: Sequence[Leaf], gaps: Sequence[str]) -> dict[str, str | None]:
    """For each glob, an error, or None if it matches. `gaps` hold None, so their way through the chain is unknown."""
    paths = [*(leaf.path for leaf in leaves), *gaps]
    fix = f"that this transform gets (such as {paths[:3]}). Correct the pattern or remove it."
    return {
        glob: None
        if any(fnmatchcase(x, glob) for x in paths)
        else f"matrices pattern {glob!r} matches none of the leaves {fix}"
        for glob in (() if callable(views) else views.keys() - {"*"})
    }


def view_for(leaf: Leaf, views: Views, routed: MatrixView | None = None) -> tuple[MatrixView, list[Block]]:
    """The leaf's view and its blocks: by `views`, or else the routing's, or else the default."""
    where = f"leaf {leaf.path!r} of shape {tuple(leaf.shape)}"
    if callable(views):
        chosen = views(leaf.path, leaf.placeholder()) or routed
    else:
        chosen = next((view for glob, view in views.items() if fnmatchcase(leaf.path, glob)), routed)
    if not isinstance(chosen, MatrixView | None):
        raise TypeError(f"matrices= gives {chosen!r} for {where}. {_CHOICES} None takes the default.")
    if len(leaf.shape) < (1 if isinstance(chosen, Rearrange) else 2):
        raise ValueError(
            f"{where} is not a matrix. Use fx.muon(), which sends vectors and scalars to AdamW, "
            "or route it elsewhere with fx.partition()."
        )
    if not (view := chosen or default_view(leaf.path, leaf.shape)):
        raise ValueError(
            f"{where} could be a stack of matrices or a convolution. Say which: "
            f"matrices={{{leaf.path!r}: fx.Batch()}} or matrices={{{leaf.path!r}: fx.Flatten()}}."
        )
    try:
        blocks = view.blocks(leaf.shape)
    except (ValueError, einops.EinopsError) as error:
        raise ValueError(f"{where} cannot be read as {view}: {error}. Correct its entry in matrices=.") from None
    if isinstance(view, Rearrange) and view.keeps_order(leaf.shape):
        view = Batch()  # only a reshape, so any cut of a block can be read alone
    return view, [replace(block, number=i) for i, block in enumerate(blocks)] if leaf.shape.numel() else []


def default_view(path: str, shape: Sequence[int]) -> MatrixView | None:
    """None for a 3-D leaf whose path says neither that it is a convolution nor that it holds experts."""
    path = path.lower()
    if "expert" in path and "conv" not in path:
        return Batch()
    return Flatten() if len(shape) != 3 or "conv" in path else None
