"""A warpgroup's finished strip waits in spare registers, and leaves in parcels under the next strip's wgmma.

A parcel is two boxes, plain or transposed. The warpgroup writes it to shared memory, and a warp of its own stores it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Float16, Int32, cute, range_constexpr

from .boxes import GROUP, SUMS, Fragments, copy_box, first_of_thread, offsets
from .options import OUT, OUT_LOW, Options
from .patches import WIDEST, Patch, Strip
from .ring import RING_BOXES
from .work import Work

# The first box of each parcel, and whether it is transposed.
PARCELS = [(first, transposed) for first in (0, 2) for transposed in (True, False)]
# Named barriers, one for each warpgroup from here on.
_FREE, _WRITTEN, _TURNED = 1, 3, 5


class Boxes(NamedTuple):
    """Each has a bit for each box of a strip."""

    plain: Any
    transposed: Any
    symmetric: Any
    """Takes its upper half from its transpose."""

    def parcels(self) -> Any:
        """A bit for each that is needed."""
        masks = {True: self.transposed | self.symmetric, False: self.plain}
        return sum(Int32(masks[turned] >> first & 3 != 0) << n for n, (first, turned) in enumerate(PARCELS))


def boxes_to_store(patch: Patch, strip: Strip, options: Options) -> tuple[Boxes, Boxes]:
    """Of the low plane, and of the high one."""
    every, place = (1 << strip.width) - 1, strip.row - patch.col
    diagonal = Int32((place >= 0) & (place < strip.width)) << (place & WIDEST - 1)
    plain = (1 - options.transposed) * every
    transposed = options.transposed * every | options.mirror * (every & ~diagonal)
    lows = options.keeps_low * (every & ~(options.low_band * ~diagonal))
    symmetric = options.mirror * (diagonal & ~lows)  # a low plane fits only the box's own high one
    return Boxes(plain & lows, transposed & lows, Int32(0)), Boxes(plain, transposed, symmetric)


def _box(group: Any, slot: int) -> Any:
    return RING_BOXES + 2 * group + slot


def _take_upper_half(words: Any, source: Any) -> None:
    i, j = first_of_thread()
    for n in range(SUMS // 2):
        down, right = offsets(2 * n)
        below = i - j - (right - down)
        kept = Int32(cutlass.select_(below > 0, Int32(-1), Int32(0xFFFF) * Int32(below == 0)))
        words[n] = words[n] & kept | source[n] & ~kept


@dataclass(frozen=True)
class Outbox:
    fragments: Fragments
    group: Any
    words: Any
    """Two fp16 in each."""
    _bits: Any
    """Of the parcels to send, and of the symmetric box."""

    @classmethod
    def empty(cls, memory: Any, group: Any) -> "Outbox":
        bits = cute.make_rmem_tensor(2, Int32)
        bits.fill(0)
        return cls(Fragments.over(memory), group, cute.make_rmem_tensor(WIDEST * SUMS // 2, Int32), bits)

    @property
    def is_full(self) -> Any:
        return self._bits[0] != 0

    def words_of(self, box: int) -> Any:
        return cute.make_tensor(self.words.iterator + box * SUMS // 2, SUMS // 2)

    def values_of(self, box: int) -> Any:
        return cute.make_tensor(cute.recast_ptr(self.words_of(box).iterator, dtype=Float16), SUMS)

    def post(self, parcels: Any, symmetric: Any = 0) -> None:
        self._bits[0], self._bits[1] = parcels, Int32(symmetric)

    @cute.jit
    def send_one(self) -> None:
        bit = self._bits[0] & -self._bits[0]
        self._bits[0] ^= bit
        cute.arch.barrier(barrier_id=_FREE + self.group, number_of_threads=GROUP + 32)
        for n in range_constexpr(len(PARCELS)):
            first, transposed = PARCELS[n]
            if bit & 1 << n != 0:
                for slot in range_constexpr(2):
                    self.fragments.store(self.words_of(first + slot), _box(self.group, slot), transposed)
                for slot in range_constexpr(2 * transposed):
                    if self._bits[1] & 1 << first + slot != 0:
                        cute.arch.barrier(barrier_id=_TURNED + self.group, number_of_threads=GROUP)
                        opposite = cute.make_rmem_tensor(SUMS // 2, Int32)
                        self.fragments.load(opposite, _box(self.group, slot))
                        _take_upper_half(self.words_of(first + slot), opposite)
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.barrier_arrive(barrier_id=_WRITTEN + self.group, number_of_threads=GROUP + 32)

    @cute.jit
    def send_all(self) -> None:
        for _ in cutlass.range(cute.arch.popc(self._bits[0]), unroll=1):
            self.send_one()


@cute.jit
def _store(tma: Any, memory: Any, group: Any, patch: Patch, strip: Strip, boxes: Boxes) -> None:
    parcels = boxes.parcels()
    for n in range_constexpr(len(PARCELS)):
        first, transposed = PARCELS[n]
        if parcels & 1 << n != 0:
            cute.arch.barrier_arrive(barrier_id=_FREE + group, number_of_threads=GROUP + 32)
            cute.arch.barrier(barrier_id=_WRITTEN + group, number_of_threads=GROUP + 32)
            for slot in range_constexpr(2):
                row, col = (strip.row, patch.col + first + slot)[:: 1 - 2 * transposed]
                if boxes[transposed] & 1 << first + slot != 0:
                    copy_box(tma, memory, _box(group, slot), row, col, patch.target, store=True)
            cute.arch.cp_async_bulk_commit_group()
            cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.jit
def store_parcels(tmas: Any, memory: Any, work: Work, options: Options, group: Any) -> None:
    """The storing warp of one warpgroup."""
    for turn in cutlass.range(work.turns, unroll=1):
        patch, strip = work.take(turn, group)
        low, high = boxes_to_store(patch, strip, options)
        _store(tmas[OUT_LOW], memory, group, patch, strip, low)
        _store(tmas[OUT], memory, group, patch, strip, high)
