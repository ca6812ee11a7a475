"""The epilogue's stores. A finished warpgroup tile waits in spare registers, and leaves under the next one's wgmmas.

It leaves as subtiles, each two TMA tiles, plain or transposed. The warpgroup writes a subtile to shared memory, and a
store warp of its own sends it on by TMA.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Float16, Int32, cute, range_constexpr

from .interface import OUT, OUT_LOW, PIPELINE_TILES, WARPGROUP, WIDEST, ClusterTile, Options, WarpgroupTile
from .memory import FRAGMENT, FragmentCopy, copy_tile, fragment_offset, fragment_origin
from .pipeline import Work

# The first TMA tile of each subtile, and whether it is transposed.
SUBTILES = [(first, transposed) for first in (0, 2) for transposed in (True, False)]
# Named barriers. Each is the first of two, one for each warpgroup.
_FREE, _WRITTEN, _TRANSPOSED = 1, 3, 5
_WITH_STORE_WARP = WARPGROUP + 32


class StoreMasks(NamedTuple):
    """Each has a bit for each TMA tile of a warpgroup tile."""

    plain: Any
    transposed: Any
    symmetric: Any
    """Takes its upper half from its transpose."""

    def subtiles(self) -> Any:
        """A bit for each that is needed."""
        masks = {True: self.transposed | self.symmetric, False: self.plain}
        return sum(Int32(masks[flipped] >> first & 3 != 0) << n for n, (first, flipped) in enumerate(SUBTILES))


def store_masks(tile: ClusterTile, wg_tile: WarpgroupTile, options: Options) -> tuple[StoreMasks, StoreMasks]:
    """Of the lo part, and of the hi part."""
    every, place = (1 << wg_tile.width) - 1, wg_tile.row - tile.col
    diagonal = Int32((place >= 0) & (place < wg_tile.width)) << (place & WIDEST - 1)
    plain = (1 - options.transposed) * every
    transposed = options.transposed * every | options.mirror * (every & ~diagonal)
    lows = options.keeps_low * (every & ~(options.low_band * ~diagonal))
    symmetric = options.mirror * (diagonal & ~lows)  # a lo part fits only the values that it was split from
    return StoreMasks(plain & lows, transposed & lows, Int32(0)), StoreMasks(plain, transposed, symmetric)


def _slot(group: Any, half: int) -> Any:
    return PIPELINE_TILES + 2 * group + half


def _take_upper_half(words: Any, source: Any) -> None:
    i, j = fragment_origin()
    for n in range(FRAGMENT // 2):
        down, right = fragment_offset(2 * n)
        below = i - j - (right - down)
        kept = Int32(cutlass.select_(below > 0, Int32(-1), Int32(0xFFFF) * Int32(below == 0)))
        words[n] = words[n] & kept | source[n] & ~kept


@dataclass(frozen=True)
class Staging:
    """The registers that hold one warpgroup tile in fp16."""

    copy: FragmentCopy
    group: Any
    words: Any
    """Two fp16 in each."""
    _masks: Any
    """Of the subtiles still to send, and of the symmetric TMA tile."""

    @classmethod
    def empty(cls, smem: Any, group: Any) -> "Staging":
        masks = cute.make_rmem_tensor(2, Int32)
        masks.fill(0)
        return cls(FragmentCopy.over(smem), group, cute.make_rmem_tensor(WIDEST * FRAGMENT // 2, Int32), masks)

    @property
    def is_pending(self) -> Any:
        return self._masks[0] != 0

    def words_of(self, n: int) -> Any:
        return cute.make_tensor(self.words.iterator + n * FRAGMENT // 2, FRAGMENT // 2)

    def values_of(self, n: int) -> Any:
        return cute.make_tensor(cute.recast_ptr(self.words_of(n).iterator, dtype=Float16), FRAGMENT)

    def commit(self, subtiles: Any, symmetric: Any = 0) -> None:
        self._masks[0], self._masks[1] = subtiles, Int32(symmetric)

    @cute.jit
    def send_one(self) -> None:
        bit = self._masks[0] & -self._masks[0]
        self._masks[0] ^= bit
        cute.arch.barrier(barrier_id=_FREE + self.group, number_of_threads=_WITH_STORE_WARP)
        for n in range_constexpr(len(SUBTILES)):
            first, transposed = SUBTILES[n]
            if bit & 1 << n != 0:
                for half in range_constexpr(2):
                    self.copy.store(self.words_of(first + half), _slot(self.group, half), transposed)
                for half in range_constexpr(2 * transposed):
                    if self._masks[1] & 1 << first + half != 0:
                        cute.arch.barrier(barrier_id=_TRANSPOSED + self.group, number_of_threads=WARPGROUP)
                        opposite = cute.make_rmem_tensor(FRAGMENT // 2, Int32)
                        self.copy.load(opposite, _slot(self.group, half))
                        _take_upper_half(self.words_of(first + half), opposite)
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.barrier_arrive(barrier_id=_WRITTEN + self.group, number_of_threads=_WITH_STORE_WARP)

    @cute.jit
    def send_all(self) -> None:
        for _ in cutlass.range(cute.arch.popc(self._masks[0]), unroll=1):
            self.send_one()


@cute.jit
def _store(tma: Any, smem: Any, group: Any, tile: ClusterTile, wg_tile: WarpgroupTile, masks: StoreMasks) -> None:
    subtiles = masks.subtiles()
    for n in range_constexpr(len(SUBTILES)):
        first, transposed = SUBTILES[n]
        if subtiles & 1 << n != 0:
            cute.arch.barrier_arrive(barrier_id=_FREE + group, number_of_threads=_WITH_STORE_WARP)
            cute.arch.barrier(barrier_id=_WRITTEN + group, number_of_threads=_WITH_STORE_WARP)
            for half in range_constexpr(2):
                row, col = (wg_tile.row, tile.col + first + half)[:: 1 - 2 * transposed]
                if masks[transposed] & 1 << first + half != 0:
                    copy_tile(tma, smem, _slot(group, half), row, col, tile.target, store=True)
            cute.arch.cp_async_bulk_commit_group()
            cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.jit
def store_subtiles(tmas: Any, smem: Any, work: Work, options: Options, group: Any) -> None:
    """The store warp of one warpgroup."""
    for turn in cutlass.range(work.turns, unroll=1):
        tile, wg_tile = work.take(turn, group)
        low, high = store_masks(tile, wg_tile, options)
        _store(tmas[OUT_LOW], smem, group, tile, wg_tile, low)
        _store(tmas[OUT], smem, group, tile, wg_tile, high)
