"""Runs matrixwise stages' functions on batches of like matrices, with their state."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..plan.matrices import Block
from ..plan.plan import Fusion, MatrixwiseUse
from .step import Step, cast

_MOST_PADDED = 1 << 27  # elements; copying more takes longer than the wait that it saves


def use_of(fusion: Fusion) -> MatrixwiseUse:
    assert fusion.matrix
    return fusion.matrix


def _most_elements(fusion: Fusion, limit: int) -> int:
    """How many elements a batch may have, by about how many copies of it the function keeps alive."""
    on_accelerator = fusion.leaf.device.type != "cpu" and fusion.leaf.dtype != torch.float64
    copies = 4 if use_of(fusion).stage.schedule and on_accelerator else 10
    return limit // (copies * fusion.leaf.work_dtype.itemsize)


def stackable(fusions: Sequence[Fusion], limit: int) -> Iterator[list[Fusion]]:
    """Groups with like blocks, as many at a time as fit `limit` bytes."""
    alike: dict[tuple[object, ...], list[Fusion]] = {}
    for x in fusions:
        assert x.matrix
        alike.setdefault((x.matrix.position, x.matrix.blocks, x.leaf.work_dtype, x.leaf.device), []).append(x)
    for group in alike.values():
        size = max(1, _most_elements(group[0], limit) // group[0].leaf.local_shape.numel())
        yield from (group[i : i + size] for i in range(0, len(group), size))


def same_short_sides(fusions: Sequence[Fusion], limit: int) -> list[list[Fusion]]:
    """On a GPU, the groups worth padding into one batch: each batch waits milliseconds for its Cholesky factors."""
    alike: dict[tuple[object, ...], list[Fusion]] = {}
    for x in fusions:
        if x.matrix and x.matrix.stage.schedule and len(x.matrix.blocks) == 1 and x.leaf.device.type == "cuda":
            short = min(x.matrix.blocks[0].rows, x.matrix.blocks[0].cols)
            alike.setdefault((x.matrix.position, short, x.leaf.work_dtype, x.leaf.device), []).append(x)

    def pays(group: list[Fusion]) -> bool:
        blocks = [use_of(x).blocks[0] for x in group]
        padded = sum(block.count for block in blocks) * max(block.rows * block.cols for block in blocks)
        several_shapes = len({(block.rows, block.cols) for block in blocks}) > 1
        return several_shapes and padded <= min(_MOST_PADDED, _most_elements(group[0], limit) * 2 // 3)

    return list(filter(pays, alike.values()))


def batches_of(blocks: Sequence[tuple[Fusion, Block]], limit: int) -> Iterator[list[int]]:
    """The places in `blocks` of like ones, as many at a time as fit `limit` bytes."""
    alike: dict[tuple[object, ...], list[int]] = {}
    for i, (fusion, block) in enumerate(blocks):
        shape = (block.count, block.rows, block.cols)
        kind = (use_of(fusion).position, shape, fusion.leaf.work_dtype, fusion.leaf.device)
        alike.setdefault(kind, []).append(i)
    for places in alike.values():
        fusion, like = blocks[places[0]]
        size = max(1, _most_elements(fusion, limit) // (like.count * like.rows * like.cols))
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
