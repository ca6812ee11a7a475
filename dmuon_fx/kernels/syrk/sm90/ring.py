"""The ring of shared-memory stages that carries operands from the loading warp to the multiplying ones."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, cute

from .boxes import BOX_BYTES, BOXES
from .patches import CLUSTER

RING_BOXES = BOXES - 4  # the rest are the outboxes'
HALF_STAGE = 4  # of a split product's stage; no other is smaller, as an addend's takes four boxes
_MOST_STAGES = RING_BOXES // HALF_STAGE
SHARED_BYTES = BOXES * BOX_BYTES + 2 * _MOST_STAGES * 8


@dataclass(frozen=True)
class Ring:
    """One thread's view. A stage has a barrier that tells it is filled, and one that tells it is emptied."""

    memory: Any
    stage_boxes: Any
    stages: Any
    _filled: Any
    _emptied: Any
    _place: Any
    """The stage, the parity of the lap, and the stage that is held or -1."""

    @classmethod
    def over(cls, memory: Any, stage_boxes: Any) -> "Ring":
        # Hides where the address comes from, or the compiler would work it out again in every step.
        memory = cute.make_ptr(
            cutlass.Int8, cute.arch.make_warp_uniform(memory.toint()), memory.memspace, assumed_align=1024
        )
        barriers = cute.recast_ptr(memory + BOXES * BOX_BYTES, dtype=cutlass.Int64)
        place = cute.make_rmem_tensor(3, Int32)
        place[0], place[1], place[2] = Int32(0), Int32(0), Int32(-1)
        return cls(memory, stage_boxes, RING_BOXES // stage_boxes, barriers, barriers + _MOST_STAGES, place)

    @property
    def stage(self) -> Any:
        return self._place[0]

    @property
    def first_box(self) -> Any:
        return self.stage * self.stage_boxes

    def advance(self) -> None:
        wraps = self.stage + 1 == self.stages
        self._place[0] = Int32(cutlass.select_(wraps, Int32(0), self.stage + 1))
        self._place[1] ^= Int32(wraps)

    @cute.jit
    def initialize(self) -> None:
        thread = cute.arch.thread_idx()[0]
        if thread < _MOST_STAGES:
            cute.arch.mbarrier_init(self._filled + thread, 1)
            cute.arch.mbarrier_init(self._emptied + thread, 8 * CLUSTER)
        cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()

    def await_filled(self) -> None:
        cute.arch.mbarrier_wait(self._filled + self.stage, self._place[1])

    def await_emptied(self) -> None:
        cute.arch.mbarrier_wait(self._emptied + self.stage, self._place[1] ^ 1)

    def hold(self) -> None:
        """Moves on, but keeps the stage until `release`."""
        self._place[2] = self.stage
        self.advance()

    @cute.jit
    def release(self) -> None:
        """Every multiplying warp tells every block of the cluster."""
        lane = cute.arch.lane_idx()
        if (lane < CLUSTER) & (self._place[2] >= 0):
            cute.arch.mbarrier_arrive(self._emptied + self._place[2], lane)
        self._place[2] = Int32(-1)

    @cute.jit
    def claim(self, boxes: Any) -> Any:
        """Returns the barrier on which this many boxes must land."""
        self.await_emptied()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self._filled + self.stage, boxes * BOX_BYTES)
        return self._filled + self.stage

    @cute.jit
    def outlive_readers(self) -> None:
        """The cluster's other block signals these barriers, so they must stay until it has."""
        for _ in cutlass.range(self.stages, unroll=1):
            self.await_emptied()
            self.advance()
