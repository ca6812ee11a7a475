"""Runs matrixwise stages' functions on batches of like matrices, with their state."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..plan.matrices import Block
from ..plan.plan import Fusion, MatrixwiseUse
from .step import Step, cast


def batch_limit(fusion: Fusion, limit: int) -> int:
    """How many elements a batch may have, by about how many copies of it the function keeps alive."""
    assert fusion.matrix
    copies = (
        4
        if fusion.matrix.stage.schedule and fusion.leaf.device.type != "cpu" and fusion.leaf.dtype != torch.float64
        else 10
    )
    return limit // (copies * fusion.leaf.work_dtype.itemsize)


def stackable(fusions: Sequence[Fusion], limit: int) -> Iterator[list[Fusion]]:
    """Groups with like blocks, as many at a time as fit `limit` bytes."""
    alike: dict[tuple[object, ...], list[Fusion]] = {}
    for x in fusions:
        assert x.matrix
        alike.setdefault((x.matrix.position, x.matrix.blocks, x.leaf.work_dtype, x.leaf.device), []).append(x)
    for group in alike.values():
        size = max(1, batch_limit(group[0], limit) // group[0].leaf.local_shape.numel())
        yield from (group[i : i + size] for i in range(0, len(group), size))


def map_matrices(
    step: Step,
    blocks: Sequence[tuple[Fusion, Block]],
    values_of: Callable[[int], Tensor],
    limit: int,
    scratch: bool = False,
) -> Iterator[tuple[int, Tensor]]:
    """Each block's place in `blocks` and its result. If the values are `scratch`, the function may write into them."""
    alike: dict[tuple[object, ...], list[tuple[int, MatrixwiseUse, Block]]] = {}
    for i, (fusion, block) in enumerate(blocks):
        assert fusion.matrix
        kind = (fusion.matrix.position, block.count, block.rows, block.cols, fusion.leaf.work_dtype, fusion.leaf.device)
        alike.setdefault(kind, []).append((i, fusion.matrix, block))
    for group in alike.values():
        first, like = blocks[group[0][0]]
        size = max(1, batch_limit(first, limit) // (like.count * like.rows * like.cols))
        for bucket in (group[i : i + size] for i in range(0, len(group), size)):
            parts = [use.view.read(values_of(i), block) for i, use, block in bucket]
            batch = _joined(parts, may_alias=scratch or bool(bucket[0][1].stage.schedule), adjacent=scratch)
            del parts
            output = _call(step, [(use, block) for _, use, block in bucket], batch, first.leaf.path)
            outputs = output.split(like.count) if len(bucket) > 1 else [output]
            for (i, use, block), matrices in zip(bucket, outputs, strict=True):
                yield i, use.view.write(matrices, torch.Size((block.stop - block.start, *blocks[i][0].leaf.shape[1:])))


def _call(step: Step, blocks: Sequence[tuple[MatrixwiseUse, Block]], batch: Tensor, path: str) -> Tensor:
    use = blocks[0][0]
    places = {
        name: [(own.slots[block.number][name], slice(block.first, block.first + block.count)) for own, block in blocks]
        for name in (use.slots[0] if use.slots else ())
    }
    state = {name: torch.cat([step.state[slot][rows] for slot, rows in own]) for name, own in places.items()}
    keywords = step.keywords(use.position, step.hyper[use.position], batch.dtype, batch.device)
    output, new = use.stage.call(batch, state, keywords, path)
    for name, own in places.items():
        for (slot, rows), value in zip(own, new[name].chunk(len(own)), strict=True):
            step.store(slot, value, rows=rows)
    return cast(output, batch.dtype)


def _joined(parts: list[Tensor], may_alias: bool, adjacent: bool) -> Tensor:
    first = parts[0]
    if may_alias and len(parts) == 1:
        return first
    if adjacent and all(
        x.is_contiguous() and x.data_ptr() == first.data_ptr() + i * x.nbytes for i, x in enumerate(parts)
    ):
        return first.as_strided((len(parts) * len(first), *first.shape[1:]), (first[0].numel(), first.shape[2], 1))
    return torch.cat(parts)
