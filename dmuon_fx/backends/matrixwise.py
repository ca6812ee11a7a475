"""Runs matrixwise stages' functions on batches of like matrices, with their state."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..plan.matrices import Block
from ..plan.plan import Fusion, MatrixwiseUse
from .step import Step, cast


def use_of(fusion: Fusion) -> MatrixwiseUse:
    assert fusion.matrix
    return fusion.matrix


def most_elements(fusion: Fusion, blocks: Sequence[Block], limit: int) -> int:
    """How many elements a batch of such blocks may have, by about how many copies the function keeps alive."""
    copies = 10.0
    if use_of(fusion).stage.schedule and fusion.leaf.device.type != "cpu" and fusion.leaf.dtype != torch.float64:
        # Five of the matrix, and four of a square on its short side.
        copies = 5 + 4 * max((min(x.rows, x.cols) / max(x.rows, x.cols) for x in blocks), default=1)
    return int(limit / (copies * fusion.leaf.work_dtype.itemsize))


def stackable(fusions: Sequence[Fusion], limit: int) -> Iterator[list[Fusion]]:
    """Groups with like blocks, as many at a time as fit `limit` bytes."""
    alike: dict[tuple[object, ...], list[Fusion]] = {}
    for x in fusions:
        assert x.matrix
        alike.setdefault((x.matrix.position, x.matrix.blocks, x.leaf.work_dtype, x.leaf.device), []).append(x)
    for group in alike.values():
        first = group[0]
        size = max(1, most_elements(first, use_of(first).blocks, limit) // first.leaf.local_shape.numel())
        yield from (group[i : i + size] for i in range(0, len(group), size))


def batches_of(blocks: Sequence[tuple[Fusion, Block]], limit: int) -> Iterator[list[int]]:
    """The places in `blocks` of like ones, as many at a time as fit `limit` bytes."""
    alike: dict[tuple[object, ...], list[int]] = {}
    for i, (fusion, block) in enumerate(blocks):
        shape = (block.count, block.rows, block.cols)
        kind = (use_of(fusion).position, shape, fusion.leaf.work_dtype, fusion.leaf.device)
        alike.setdefault(kind, []).append(i)
    for places in alike.values():
        fusion, like = blocks[places[0]]
        size = max(1, most_elements(fusion, [like], limit) // (like.count * like.rows * like.cols))
        yield from (places[i : i + size] for i in range(0, len(places), size))


def map_matrices(
    step: Step, blocks: Sequence[tuple[Fusion, Block]], values_of: Callable[[int], Tensor], limit: int
) -> Iterator[tuple[int, Tensor]]:
    """Each block's place in `blocks`, and its result."""
    for places in batches_of(blocks, limit):
        own = [blocks[i] for i in places]
        parts = [use_of(fusion).view.read(values_of(i), block) for i, (fusion, block) in zip(places, own, strict=True)]
        # A user's function gets a copy, which it may write into.
        batch = parts[0] if len(parts) == 1 and use_of(own[0][0]).stage.schedule else torch.cat(parts)
        del parts
        output = call_function(step, own, batch)
        for i, (fusion, block), matrices in zip(
            places, own, output.chunk(len(own)) if own[1:] else [output], strict=True
        ):
            yield i, use_of(fusion).view.write(matrices, torch.Size((block.stop - block.start, *fusion.leaf.shape[1:])))


def call_function(step: Step, blocks: Sequence[tuple[Fusion, Block]], batch: Tensor) -> Tensor:
    """On a batch of these blocks' matrices. It stores their state."""
    use, path = use_of(blocks[0][0]), blocks[0][0].leaf.path
    places = {
        name: [
            (use_of(x).slots[block.number][name], slice(block.first, block.first + block.count)) for x, block in blocks
        ]
        for name in (use.slots[0] if use.slots else ())
    }
    state = {name: torch.cat([step.state[slot][rows] for slot, rows in own]) for name, own in places.items()}
    keywords = step.keywords(use.position, step.hyper[use.position], batch.dtype, batch.device)
    output, new = use.stage.call(batch, state, keywords, path)
    for name, own in places.items():
        for (slot, rows), value in zip(own, new[name].chunk(len(own)), strict=True):
            step.store(slot, value, rows=rows)
    return cast(output, batch.dtype)
