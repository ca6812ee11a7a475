"""The SYRK's TMA pipeline: the reader of the work table, the stages with their barriers, and the producer warp.

A cluster tile takes a stage for each k step, then two for A's low diagonal, then one for every two columns of each
addend. A k step's stage holds a tile of A for each warpgroup and then B's tiles; if the product is split, the stage's
second half holds their lo parts.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int16, Int32, Uint32, cute, range_constexpr

from .interface import (
    A_LOW,
    CLUSTER,
    DESCRIPTORS,
    FIELDS,
    FIRST_ADDEND,
    HALF_STAGE,
    MOST_STAGES,
    PIPELINE_TILES,
    SHARED_TILES,
    TMA_TILE_BYTES,
    WIDEST,
    A,
    B,
    ClusterTile,
    Options,
    WarpgroupTile,
)
from .memory import copy_tile


def _rank_in_cluster() -> Any:
    return cute.arch.block_idx()[0] & CLUSTER - 1


@dataclass(frozen=True)
class Work:
    """A warp's reader of its cluster's row in the work table. Each lane reads one field, a turn before it is needed."""

    table: Any
    turns: Any
    _prefetched: Any

    @classmethod
    def at_start(cls, table: Any, turns: Any) -> "Work":
        work = cls(table, turns, cute.make_rmem_tensor(1, Int32))
        work._prefetch(0)
        return work

    def _prefetch(self, turn: Any) -> None:
        # With a flat 32-bit index, no address has to stay in registers.
        entry = Int32(Uint32(cute.arch.block_idx()[0]) // CLUSTER) * self.turns + turn
        field = cutlass.min(cute.arch.lane_idx(), FIELDS - 1)
        self._prefetched[0] = self.table[entry * FIELDS + field]

    def take(self, turn: Any, *groups: Any) -> tuple[Any, ...]:
        """The cluster tile, and these warpgroups' tiles."""
        entry, own = self._prefetched[0], len(ClusterTile._fields)

        def fields(first: Any, count: int) -> list[Any]:
            return [cute.arch.make_warp_uniform(cute.arch.shuffle_sync(entry, first + n)) for n in range(count)]

        wg_tiles = [WarpgroupTile(*fields(own + 2 * (2 * _rank_in_cluster() + group), 2)) for group in groups]
        tile = ClusterTile(*fields(0, own))
        self._prefetch(cutlass.min(turn + 1, self.turns - 1))  # last, or the shuffles would wait for it
        return tile, *wg_tiles


@dataclass(frozen=True)
class Pipeline:
    """One thread's view of the stages. Each has a full barrier and an empty barrier."""

    smem: Any
    stage_tiles: Any
    stages: Any
    _full: Any
    _empty: Any
    _state: Any
    """The stage, the phase, and the stage that is held or -1."""

    @classmethod
    def over(cls, smem: Any, stage_tiles: Any) -> "Pipeline":
        # Hides where the address comes from, or the compiler would work it out again in every k step.
        smem = cute.make_ptr(cutlass.Int8, cute.arch.make_warp_uniform(smem.toint()), smem.memspace, assumed_align=1024)
        barriers = cute.recast_ptr(smem + SHARED_TILES * TMA_TILE_BYTES, dtype=cutlass.Int64)
        state = cute.make_rmem_tensor(3, Int32)
        state[0], state[1], state[2] = Int32(0), Int32(0), Int32(-1)
        return cls(smem, stage_tiles, PIPELINE_TILES // stage_tiles, barriers, barriers + MOST_STAGES, state)

    @property
    def stage(self) -> Any:
        return self._state[0]

    @property
    def first_slot(self) -> Any:
        return self.stage * self.stage_tiles

    def advance(self) -> None:
        wraps = self.stage + 1 == self.stages
        self._state[0] = Int32(cutlass.select_(wraps, Int32(0), self.stage + 1))
        self._state[1] ^= Int32(wraps)

    @cute.jit
    def initialize(self) -> None:
        thread = cute.arch.thread_idx()[0]
        if thread < MOST_STAGES:
            cute.arch.mbarrier_init(self._full + thread, 1)
            cute.arch.mbarrier_init(self._empty + thread, 8 * CLUSTER)
        cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()

    def consumer_wait(self) -> None:
        cute.arch.mbarrier_wait(self._full + self.stage, self._state[1])

    def consumer_hold(self) -> None:
        """Advances, but keeps the stage until `consumer_release`."""
        self._state[2] = self.stage
        self.advance()

    @cute.jit
    def consumer_release(self) -> None:
        """Every consumer warp arrives at the held stage's empty barrier in every block of the cluster."""
        lane = cute.arch.lane_idx()
        if (lane < CLUSTER) & (self._state[2] >= 0):
            cute.arch.mbarrier_arrive(self._empty + self._state[2], lane)
        self._state[2] = Int32(-1)

    def _wait_until_empty(self) -> None:
        cute.arch.mbarrier_wait(self._empty + self.stage, self._state[1] ^ 1)

    @cute.jit
    def producer_acquire(self, tiles: Any) -> Any:
        """Returns the full barrier, which now expects this many tiles."""
        self._wait_until_empty()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self._full + self.stage, tiles * TMA_TILE_BYTES)
        return self._full + self.stage

    @cute.jit
    def producer_tail(self) -> None:
        """Keeps the block alive until the cluster's other block has made its last arrival at these barriers."""
        for _ in cutlass.range(self.stages, unroll=1):
            self._wait_until_empty()
            self.advance()


def _load(tma: Any, pipeline: Pipeline, slot: Any, mn: Any, k: Any, matrix: Any, transposed: Any, **how: Any) -> None:
    row, col = Int32(cutlass.select_(transposed, k, mn)), Int32(cutlass.select_(transposed, mn, k))
    copy_tile(tma, pipeline.smem, pipeline.first_slot + slot, row, col, matrix, **how)


@cute.jit
def _load_k_steps(
    tmas: Any, pipeline: Pipeline, tile: ClusterTile, wg_tiles: Any, options: Options, parts: cutlass.Constexpr
) -> None:
    """Each block loads half of B, and multicasts it to both."""
    a_transposed, b_transposed = options.transposed_operands > 1, options.transposed_operands > 0
    loads_a = [(wg_tile.width > 0) & (tile.b_holds_a == 0) for wg_tile in wg_tiles]
    expected, rank = (Int32(loads_a[0]) + Int32(loads_a[1]) + tile.width) * parts, _rank_in_cluster()
    for step in cutlass.range(tile.first + tile.skip, tile.end + tile.skip, unroll=1):
        k = step if step < tile.end else step - tile.end + tile.first
        full = pipeline.producer_acquire(expected)
        for low in range_constexpr(parts):
            for n in range_constexpr(0, WIDEST // parts, CLUSTER):
                if rank + n < tile.width:
                    at = (low * HALF_STAGE + 2 + rank + n, tile.col + rank + n, k, tile.matrix, b_transposed)
                    _load(tmas[B + low], pipeline, *at, tma_bar_ptr=full, mcast_mask=Int16(2**CLUSTER - 1))
            for group in range_constexpr(2):
                if loads_a[group]:
                    at = (low * HALF_STAGE + group, wg_tiles[group].row, k, tile.matrix, a_transposed)
                    _load(tmas[A + low], pipeline, *at, tma_bar_ptr=full)
        pipeline.advance()


@cute.jit
def _load_low_diagonal(tmas: Any, pipeline: Pipeline, tile: ClusterTile, wg_tiles: Any, options: Options) -> None:
    for group in range_constexpr(2):
        row, width = wg_tiles[group]
        full = pipeline.producer_acquire(width + Int32(width > 0))
        if width > 0:
            copy_tile(tmas[A_LOW], pipeline.smem, pipeline.first_slot + group, row, row, tile.matrix, tma_bar_ptr=full)
        for n in cutlass.range(width, unroll=1):
            at = (tile.col + n, row, tile.matrix, options.transposed_operands > 0)
            _load(tmas[B], pipeline, 2 + n, *at, tma_bar_ptr=full, mcast_mask=Int16(1 << _rank_in_cluster()))
        pipeline.advance()


@cute.jit
def _load_addend(tma: Any, pipeline: Pipeline, tile: ClusterTile, wg_tiles: Any) -> None:
    for first in cutlass.range(0, tile.width, 2, unroll=1):
        counts = [cutlass.max(cutlass.min(wg_tile.width - first, 2), 0) for wg_tile in wg_tiles]
        full = pipeline.producer_acquire(counts[0] + counts[1])
        for group in range_constexpr(2):
            for n in cutlass.range(counts[group], unroll=1):
                at = (wg_tiles[group].row, tile.col + first + n, tile.matrix)
                copy_tile(tma, pipeline.smem, pipeline.first_slot + 2 * group + n, *at, tma_bar_ptr=full)
        pipeline.advance()


@cute.jit
def produce(tmas: Any, pipeline: Pipeline, work: Work, factors: Any, options: Options) -> None:
    for turn in cutlass.range(work.turns, unroll=1):
        taken = work.take(turn, 0, 1)
        tile, wg_tiles = taken[0], taken[1:]
        cute.arch.prefetch((factors.iterator + tile.matrix).llvm_ptr, cache_level="L1")  # for the consumers
        if tile.width > 0:
            for split in range_constexpr(2):
                if options.split == split:
                    _load_k_steps(tmas, pipeline, tile, wg_tiles, options, 1 + split)
            if options.low_diagonal != 0:
                _load_low_diagonal(tmas, pipeline, tile, wg_tiles, options)
            for n in range_constexpr(DESCRIPTORS - FIRST_ADDEND):
                if n < options.addends:
                    _load_addend(tmas[FIRST_ADDEND + n], pipeline, tile, wg_tiles)
    pipeline.producer_tail()
