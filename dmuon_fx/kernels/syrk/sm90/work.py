"""Reads the table from `patches.py` inside the kernel."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Uint32, cute

from .patches import CLUSTER, FIELDS, Patch, Strip


def rank() -> Any:
    return cute.arch.block_idx()[0] & CLUSTER - 1


@dataclass(frozen=True)
class Work:
    """A warp's place in its cluster's turns. Each lane reads one field, a turn before it is needed."""

    table: Any
    _coming: Any

    @classmethod
    def at_start(cls, table: Any) -> "Work":
        work = cls(table, cute.make_rmem_tensor(1, Int32))
        work._read(0)
        return work

    @property
    def turns(self) -> Any:
        return self.table.shape[1]

    def _read(self, turn: Any) -> None:
        # With a flat 32-bit index, no address has to stay in registers.
        entry = Int32(Uint32(cute.arch.block_idx()[0]) // CLUSTER) * self.turns + turn
        field = cutlass.min(cute.arch.lane_idx(), FIELDS - 1)
        self._coming[0] = cute.make_tensor(self.table.iterator, cute.size(self.table))[entry * FIELDS + field]

    def take(self, turn: Any, *groups: Any) -> tuple[Any, ...]:
        """The patch, and these warpgroups' strips."""
        entry = self._coming[0]

        def fields(first: Any, count: int) -> list[Any]:
            return [cute.arch.make_warp_uniform(cute.arch.shuffle_sync(entry, first + n)) for n in range(count)]

        strips = [Strip(*fields(len(Patch._fields) + 2 * (2 * rank() + group), 2)) for group in groups]
        patch = Patch(*fields(0, len(Patch._fields)))
        self._read(cutlass.min(turn + 1, self.turns - 1))  # last, or the shuffles would wait for it
        return patch, *strips
