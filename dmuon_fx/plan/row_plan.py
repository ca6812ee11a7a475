"""Plans the stages that give each row a scale, which an elementwise use then reads as `leaf.row_scale`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .layout import RankGroup
from .lines import Lines, leading_lines, matrix_lines
from .matrices import Block, MatrixView
from .plan import RowBatch, RowMeasure, RowTable
from .stages import Lookup, Rowwise
from .tree import Leaf


def plan_rowwise(
    position: int,
    stage: Rowwise,
    readings: Mapping[Leaf, tuple[MatrixView, Sequence[Block]]],
    slots: Mapping[str, tuple[int, ...]],
    device: torch.device,
) -> RowMeasure:
    """Lays all rows out by group and then by shape, so that each reduction and each call of the rule gets a slice."""
    groups: dict[frozenset[int], RankGroup] = {}
    alike: dict[RankGroup | None, dict[tuple[int, int, int], list[tuple[Leaf, np.ndarray]]]] = {}
    sizes, total = [], 0
    for leaf, (_, blocks) in readings.items():
        layout, start = leaf.layout, total
        group = groups.setdefault(frozenset(layout.group.ranks), layout.group) if layout else None
        for block in blocks:
            members = alike.setdefault(group, {}).setdefault(
                (block.rows, block.cols, layout.replicas if layout else 1), []
            )
            members.append((leaf, np.arange(total, total := total + block.count * block.rows)))
        sizes.append(total - start)

    batches, sums, end = [], [], 0
    for group, kinds in alike.items():
        start = end
        for (rows, cols, replicas), members in kinds.items():
            owners = np.concatenate([np.full(len(own) // rows, leaf.index) for leaf, own in members])
            span = slice(end, end := end + len(owners) * rows)
            batches.append(RowBatch(span, rows, cols, replicas, _index([owners], device)))
        sums += [(group, slice(start, end))] if group else []
    _try_rowwise(stage, batches[0])

    order = np.concatenate([own for kinds in alike.values() for members in kinds.values() for _, own in members])
    places = np.empty_like(order)
    places[order] = np.arange(total)
    lines: list[Lines] = []
    entries = []
    for (leaf, (view, blocks)), own in zip(readings.items(), np.split(places, np.cumsum(sizes)[:-1]), strict=True):
        leaf_lines, held = matrix_lines(leaf, _end(lines), own, view, blocks[0])
        lines.append(leaf_lines)
        entries.append(held)
    return RowMeasure(
        position=position,
        lines=tuple(lines),
        entries=_index(entries, device),
        stage=stage,
        batches=tuple(batches),
        sums=tuple(sums),
        slots=slots,
        sizes=tuple(sizes),
        order=_index([order], device).int(),
        places=_index([places], device).int(),
    )


def plan_lookup(position: int, stage: Lookup, named: Mapping[Leaf, np.ndarray], device: torch.device) -> RowTable:
    lines: list[Lines] = []
    entries = []
    for leaf, own in named.items():
        leaf_lines, held = leading_lines(leaf, _end(lines), own)
        lines.append(leaf_lines)
        entries.append(held)
    return RowTable(position=position, lines=tuple(lines), entries=_index(entries, device), stage=stage)


def _end(lines: Sequence[Lines]) -> int:
    return lines[-1].span.stop if lines else 0


def _index(parts: Sequence[np.ndarray], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(parts)).to(device, torch.int64)


def _try_rowwise(stage: Rowwise, batch: RowBatch) -> None:
    """Finds a malformed rule before a step writes anything. One that needs values is checked only as it runs."""
    norms = torch.empty(len(batch.leaves), batch.rows, dtype=torch.float64, device="meta")
    state = dict.fromkeys(stage.state, norms)
    result: Any = (norms, state)
    try:
        with suppress(RuntimeError):
            result = stage.rule(norms, dict(state), batch.cols, **dict.fromkeys(stage.hyper_names, norms[0, 0]))
    except (TypeError, LookupError) as error:
        raise ValueError(
            f"rowwise stage {stage.name!r} failed on a trial batch: {error}. "
            "Its form is rule(norms, state, cols, **keywords)."
        ) from error
    stage.checked(result, norms)
