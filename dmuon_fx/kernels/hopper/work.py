"""Reads the table from `patches.py` inside the kernel."""

from typing import Any

import cutlass
from cutlass import cute

from ..patches import CLUSTER, FIELDS, Patch, Strip


def rank() -> Any:
    return cute.arch.block_idx()[0] % CLUSTER


def _fields(work: Any, turn: Any, first: Any, count: int) -> list[Any]:
    return [work[cute.arch.block_idx()[0] // CLUSTER, turn, first + field] for field in range(count)]


def own_patch(work: Any, turn: Any) -> Patch:
    return Patch(*_fields(work, turn, 0, len(Patch._fields)))


def own_strip(work: Any, turn: Any, group: Any) -> Strip:
    return Strip(*_fields(work, turn, len(Patch._fields) + 2 * (2 * rank() + group), 2))


def prefetch(work: Any, turn: Any) -> None:
    """A turn past the last one stands for the last."""
    turn, field = cutlass.min(turn, work.shape[1] - 1), cutlass.min(cute.arch.lane_idx(), FIELDS - 1)
    entry = work[cute.arch.block_idx()[0] // CLUSTER, turn, None]
    cute.arch.prefetch((entry.iterator + field).llvm_ptr, cache_level="L1")
