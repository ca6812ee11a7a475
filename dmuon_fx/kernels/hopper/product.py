"""The SYRK, and every other product, for SM90.

Each block is persistent. One warp feeds a ring of shared-memory stages by TMA, and two warpgroups take tiles in turn,
so that one's epilogue runs under the other's wgmma. Addends ride the same ring, behind their tile's operands. In a
cluster of two, blocks whose tiles lie in one column each load half of B for both.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Float16, Float32, Int32, const_expr, cute, range_constexpr
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warp, warpgroup

from ..product import DITHER_STEPS, TILE

BOX = 64  # TMA moves 64 × 64 boxes: a row fills the 128-byte swizzle
STAGES = 5
_GROUP = 128  # threads in a warpgroup
_TURN, _STAGING = 1, 3  # named barriers, one of each for each consumer

# The kernel's TMA descriptors.
A, A_LOW, B, B_LOW, ADDEND_0, ADDEND_1, OUT, OUT_LOW, B_PAIR, B_LOW_PAIR = range(10)


class Options(NamedTuple):
    """The fields of a `Product` that need no kernel of their own."""

    scale: Float32
    shift: Float32
    weight_0: Float32
    weight_1: Float32
    addends: Int32
    factor_power: Int32
    diagonal_steps: Int32
    flush_steps: Int32
    keeps_low: Int32
    transposed: Int32
    mirror: Int32
    dither: Int32


def _swizzled(shape: tuple[int, int, int], transposed: bool) -> Any:
    """Shared memory for `shape[2]` matrices, made of whole boxes."""
    kind = warpgroup.SmemLayoutAtomKind.MN_SW128 if transposed else warpgroup.SmemLayoutAtomKind.K_SW128
    order = (1, 0, 2) if transposed else (0, 1, 2)
    return cute.tile_to_shape(warpgroup.make_smem_layout_atom(kind, Float16), shape, order)


def _view(memory: Any, rows: int, cols: int, transposed: bool = False) -> Any:
    layout = _swizzled((rows, cols, (STAGES + 2) * TILE * TILE // (rows * cols)), transposed)
    return cute.make_tensor(cute.recast_ptr(memory, layout.inner, Float16), layout.outer)


def _copy_box(
    tma: Any, memory: Any, box: Any, row: Any, col: Any, matrix: Any, store: bool = False, **how: Any
) -> None:
    atom, tensor = tma
    tiled = cute.local_tile(tensor, (BOX, BOX), (None, None, None))
    boxes = cute.group_modes(_view(memory, BOX, BOX), 0, 2)
    near, far = cpasync.tma_partition(atom, 0, cute.make_layout(1), boxes, cute.group_modes(tiled, 0, 2))
    near, far = near[None, box], far[None, row, col, matrix]
    cute.copy(atom, *((near, far) if store else (far, near)), **how)


def _copy_tile(tma: Any, memory: Any, slot: Any, row: Any, col: Any, matrix: Any, **how: Any) -> None:
    for box in range(4):
        _copy_box(tma, memory, 4 * slot + box, row // BOX + box % 2, col // BOX + box // 2, matrix, **how)


def _load_half(tma: Any, memory: Any, box: Any, line: Any, k: Any, matrix: Any, transposed: bool, **how: Any) -> None:
    _copy_box(tma, memory, box, *((k, line) if transposed else (line, k)), matrix, **how)


def _copy_fragment(mma: Any, memory: Any, slot: Any, fragment: Any, store: bool, transposed: bool = False) -> None:
    """Moves a warpgroup's fp16 tile between its registers and a slot."""
    op = (warp.StMatrix8x8x16bOp if store else warp.LdMatrix8x8x16bOp)(transposed, 4)
    copy = cute.make_tiled_copy_C(cute.make_copy_atom(op, Float16), mma)
    mine = copy.get_slice(cute.arch.thread_idx()[0] % _GROUP)
    tile = _view(memory, TILE, TILE, transposed)[None, None, slot]
    if store:
        cute.copy(copy, mine.retile(fragment), mine.partition_D(tile))
    else:
        cute.copy(copy, mine.partition_S(tile), mine.retile(fragment))


def _packed(total: Any) -> tuple[Any, Any]:
    """Registers for an fp16 tile, two values in each: as words, and as values."""
    words = cute.make_rmem_tensor(TILE // 2, Int32)
    return words, cute.make_tensor(cute.recast_ptr(words.iterator, dtype=Float16), total.layout)


def _carry(total: Any, carry: Any, take_out: bool) -> None:
    """Adds the carried part of each sum back, with rounding, then perhaps takes the new leading 16 bits out.

    That flushes the accumulator with half the registers of a second one: only a small rest is left to be truncated.
    """
    for n in range(TILE // 2):
        parts = (carry[n] << 16, carry[n] & -0x10000)
        sums = [total[2 * n + half] + part.bitcast(Float32) for half, part in enumerate(parts)]
        if take_out:
            carry[n] = Int32(cute.arch.prmt(sums[0].bitcast(Int32), sums[1].bitcast(Int32), 0x7632))
            sums = [value - (value.bitcast(Int32) & -0x10000).bitcast(Float32) for value in sums]
        total[2 * n], total[2 * n + 1] = sums


def _entry(work: Any, index: Any) -> tuple[Any, ...]:
    """Past the end, the last entry: an odd one out still needs a partner in its cluster."""
    return tuple(work[cutlass.min(index, work.shape[0] - 1), field] for field in range(5))


def _offsets(element: int) -> tuple[int, int]:
    """Where an accumulator element lies, from its thread's first."""
    return element // 64 * 64 + element // 2 % 2 * 8, element % 64 // 4 * 8 + element % 2


def _wrapped(value: int) -> int:
    return (value + (1 << 31)) % (1 << 32) - (1 << 31)


@dataclass(frozen=True)
class HopperProduct:
    a_transposed: bool
    b_transposed: bool
    split: bool
    flushes: bool
    cluster: int

    @cute.jit
    def __call__(self, planes: Any, work: Any, factors: Any, options: Options, blocks: Int32, stream: Any) -> None:
        box = cute.slice_(_swizzled((BOX, BOX, 1), False), (None, None, 0))
        load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
        uses = [(load, i) for i in range(OUT)] + [(store, OUT), (store, OUT_LOW)]
        uses += [(cpasync.CopyBulkTensorTileG2SMulticastOp(), i) for i in (B, B_LOW)] * (self.cluster - 1)
        by_matrix = [cute.make_tensor(plane.iterator, cute.select(plane.layout, [1, 2, 0])) for plane in planes]
        tmas = [tuple(cpasync.make_tiled_tma_atom(op, by_matrix[i], box, (BOX, BOX))) for op, i in uses]
        majors = [OperandMajorMode.MN if t else OperandMajorMode.K for t in (self.a_transposed, self.b_transposed)]
        op = warpgroup.MmaF16BF16Op(Float16, Float32, (64, TILE, 16), warpgroup.OperandSource.SMEM, *majors)
        self.kernel(tmas, cute.make_tiled_mma(op), work, factors, options).launch(
            grid=(blocks, 1, 1),
            block=(3 * _GROUP, 1, 1),
            cluster=(self.cluster, 1, 1),
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, tmas: Any, mma: Any, work: Any, factors: Any, options: Options) -> None:
        allocator = cutlass.utils.SmemAllocator()
        memory = allocator.allocate(2 * (STAGES + 2) * TILE * TILE, byte_alignment=1024)
        filled = allocator.allocate_array(cutlass.Int64, 2 * STAGES)
        emptied = filled + STAGES
        thread = cute.arch.thread_idx()[0]
        if thread < STAGES:
            cute.arch.mbarrier_init(filled + thread, 1)
            cute.arch.mbarrier_init(emptied + thread, 4 * self.cluster)
        cute.arch.mbarrier_init_fence()
        if const_expr(self.cluster > 1):
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()

        warp_index = cute.arch.make_warp_uniform(thread // 32)
        if warp_index >= 8:
            cute.arch.setmaxregister_decrease(24)
            if warp_index == 8:
                self.produce(tmas, memory, filled, emptied, work, options)
        else:
            cute.arch.setmaxregister_increase(240)
            self.consume(tmas, mma, memory, filled, emptied, work, factors, options, warp_index)

    def turns(self, work: Any) -> Any:
        leader = cute.arch.block_idx()[0] // self.cluster * self.cluster
        return cute.ceil_div(work.shape[0] - leader, cute.arch.grid_dim()[0])

    def steps(self, first: Any, end: Any) -> Any:
        return (end - first) // BOX * (2 if self.split else 1)

    @cute.jit
    def claim(self, filled: Any, emptied: Any, position: Any) -> Any:
        stage = position % STAGES
        cute.arch.mbarrier_wait(emptied + stage, position // STAGES & 1 ^ 1)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(filled + stage, 2 * TILE * TILE)
        return stage

    @cute.jit
    def load_operands(
        self, a: Any, b: Any, b_pair: Any, memory: Any, filled: Any, stage: Any, tile: Any, k: Any, shared: Any
    ) -> None:
        matrix, row, col = tile[0], tile[1] // BOX, tile[2] // BOX
        done = filled + stage
        for half in range_constexpr(2):
            _load_half(a, memory, 4 * stage + half, row + half, k, matrix, self.a_transposed, tma_bar_ptr=done)
        if const_expr(b_pair is not None):
            if shared:
                mine = cute.arch.block_idx()[0] % 2
                box = 4 * stage + 2 + mine
                both = cutlass.Int16(3)
                _load_half(
                    b_pair, memory, box, col + mine, k, matrix, self.b_transposed, tma_bar_ptr=done, mcast_mask=both
                )
        if not shared:
            for half in range_constexpr(2):
                _load_half(b, memory, 4 * stage + 2 + half, col + half, k, matrix, self.b_transposed, tma_bar_ptr=done)

    @cute.jit
    def produce(self, tmas: Any, memory: Any, filled: Any, emptied: Any, work: Any, options: Options) -> None:
        block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        pair, low_pair = [*tmas[B_PAIR:], None, None][:2]
        position = Int32(0)
        coming, partner = _entry(work, block), _entry(work, block ^ 1)
        for turn in range(self.turns(work)):
            tile, shared = coming, False
            if const_expr(self.cluster > 1):
                shared = (tile[0] == partner[0]) & (tile[2] == partner[2]) & (tile[3] == partner[3])
            index = block + (turn + 1) * blocks
            coming, partner = _entry(work, index), _entry(work, index ^ 1)
            for step in cutlass.range(options.diagonal_steps, unroll=1):
                stage = self.claim(filled, emptied, position)
                self.load_operands(
                    tmas[A_LOW], tmas[B], None, memory, filled, stage, tile, tile[1] // BOX + step, False
                )
                position += 1
            for k in cutlass.range(tile[3] // BOX, tile[4] // BOX, unroll=1):
                stage = self.claim(filled, emptied, position)
                if const_expr(self.split):
                    self.load_operands(tmas[A], tmas[B_LOW], low_pair, memory, filled, stage, tile, k, shared)
                    position += 1
                    stage = self.claim(filled, emptied, position)
                self.load_operands(
                    tmas[A_LOW if self.split else A], tmas[B], pair, memory, filled, stage, tile, k, shared
                )
                position += 1
            for n in range_constexpr(2):
                if n < options.addends:
                    slot = self.claim(filled, emptied, position)
                    _copy_tile(tmas[ADDEND_0 + n], memory, slot, tile[1], tile[2], tile[0], tma_bar_ptr=filled + slot)
                    position += 1
        # The other block of the cluster signals these barriers, so they must outlive its last use of them.
        for last in range(position, position + STAGES):
            cute.arch.mbarrier_wait(emptied + last % STAGES, last // STAGES & 1 ^ 1)

    @cute.jit
    def release(self, emptied: Any, position: Any) -> None:
        lane = cute.arch.lane_idx()
        if lane < self.cluster:
            cute.arch.mbarrier_arrive(emptied + position % STAGES, lane if self.cluster > 1 else None)

    @cute.jit
    def multiply(self, mma: Any, total: Any, memory: Any, a_position: Any, b_position: Any, adds: Any) -> None:
        group = mma.get_slice(0)
        a = mma.make_fragment_A(group.partition_A(_view(memory, TILE, BOX, self.a_transposed)))
        b = mma.make_fragment_B(group.partition_B(_view(memory, TILE, BOX, self.b_transposed)))
        a_slot, b_slot = 2 * (a_position % STAGES), 2 * (b_position % STAGES) + 1
        atom = cute.make_mma_atom(mma.op)
        atom.set(warpgroup.Field.ACCUMULATE, adds)
        warpgroup.fence()
        for k in range_constexpr(BOX // 16):
            cute.gemm(atom, total, a[None, None, k, a_slot], b[None, None, k, b_slot], total)
            atom.set(warpgroup.Field.ACCUMULATE, True)
        warpgroup.commit_group()

    @cute.jit
    def accumulate(
        self, mma: Any, total: Any, memory: Any, filled: Any, emptied: Any, start: Any, first: Any, end: Any
    ) -> None:
        """Starts the products of ring positions `first` to `end`; the last is left running, with its stage held."""
        for position in cutlass.range(first, end, 2 if self.split else 1, unroll=1):
            cute.arch.mbarrier_wait(filled + position % STAGES, position // STAGES & 1)
            self.multiply(mma, total, memory, position, position, position > start)
            warpgroup.wait_group(1)
            if position > first:
                self.release(emptied, position - 1)
            if const_expr(self.split):  # the two stages hold (A high, B low) and (A low, B high)
                cute.arch.mbarrier_wait(filled + (position + 1) % STAGES, (position + 1) // STAGES & 1)
                self.multiply(mma, total, memory, position, position + 1, True)
                self.multiply(mma, total, memory, position + 1, position + 1, True)
                warpgroup.wait_group(1)
                self.release(emptied, position)

    @cute.jit
    def consume(
        self,
        tmas: Any,
        mma: Any,
        memory: Any,
        filled: Any,
        emptied: Any,
        work: Any,
        factors: Any,
        options: Options,
        warp_index: Any,
    ) -> None:
        block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        group = warp_index // 4
        total = cute.make_rmem_tensor(mma.partition_shape_C((TILE, TILE)), Float32)
        if group == 1:
            cute.arch.barrier_arrive(barrier_id=_TURN, number_of_threads=2 * _GROUP)
        position = Int32(0)
        for turn in range(group, self.turns(work), 2):
            index = block + turn * blocks
            tile, other = _entry(work, index), _entry(work, cutlass.max(index - blocks, 0))
            if turn > 0:
                position += options.diagonal_steps + self.steps(other[3], other[4]) + options.addends
            end = position + options.diagonal_steps + self.steps(tile[3], tile[4])
            scale = options.scale
            for _ in cutlass.range(options.factor_power, unroll=1):
                scale *= factors[tile[0]]
            start = position
            carry = cute.make_rmem_tensor(TILE // 2, Int32)
            carry.fill(0)

            cute.arch.barrier(barrier_id=_TURN + group, number_of_threads=2 * _GROUP)
            if const_expr(self.flushes):
                while position + options.flush_steps < end:
                    self.accumulate(
                        mma, total, memory, filled, emptied, start, position, position + options.flush_steps
                    )
                    position += options.flush_steps
                    warpgroup.wait_group(0)
                    self.release(emptied, position - 1)
                    _carry(total, carry, take_out=True)
            self.accumulate(mma, total, memory, filled, emptied, start, position, end)
            # A barrier's parity tells only two phases apart, so the other group must not get a lap ahead of these.
            for addend in cutlass.range(end, end + options.addends, unroll=1):
                cute.arch.mbarrier_wait(filled + addend % STAGES, addend // STAGES & 1)
            cute.arch.barrier_arrive(barrier_id=_TURN + 1 - group, number_of_threads=2 * _GROUP)
            warpgroup.wait_group(0)
            self.release(emptied, end - 1)
            if const_expr(self.flushes):
                _carry(total, carry, take_out=False)

            total.store(total.load() * scale)
            for n in range(options.addends):
                fragment = cute.make_rmem_tensor(total.layout, Float16)
                _copy_fragment(mma, memory, (end + n) % STAGES, fragment, store=False)
                cute.arch.fence_proxy("async.shared", space="cta")
                cute.arch.sync_warp()
                self.release(emptied, end + n)
                weight = options.weight_0 if n == 0 else options.weight_1
                total.store(total.load() + fragment.load().to(Float32) * weight)
            position = end + options.addends
            if index < work.shape[0]:
                self.finish(tmas, mma, memory, total, tile, options, warp_index)
        if warp_index % 4 == 0:
            cute.arch.cp_async_bulk_wait_group(0, read=True)

    @cute.jit
    def stage(self, mma: Any, memory: Any, fragment: Any, warp_index: Any, transposed: cutlass.Constexpr) -> None:
        """Puts a tile in this group's own slot, once the slot's last store has left."""
        group = warp_index // 4
        if warp_index % 4 == 0:
            cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.barrier(barrier_id=_STAGING + group, number_of_threads=_GROUP)
        _copy_fragment(mma, memory, STAGES + group, fragment, store=True, transposed=transposed)
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.barrier(barrier_id=_STAGING + group, number_of_threads=_GROUP)

    @cute.jit
    def send(self, tma: Any, memory: Any, row: Any, col: Any, matrix: Any, warp_index: Any) -> None:
        if warp_index % 4 == 0:
            _copy_tile(tma, memory, STAGES + warp_index // 4, row, col, matrix, store=True)
            cute.arch.cp_async_bulk_commit_group()

    @cute.jit
    def finish(
        self, tmas: Any, mma: Any, memory: Any, total: Any, tile: Any, options: Options, warp_index: Any
    ) -> None:
        matrix, row, col = tile[0], tile[1], tile[2]
        lane = cute.arch.lane_idx()
        i, j = warp_index % 4 * 16 + lane // 4, lane % 4 * 2
        if row == col:
            for n in range_constexpr(TILE):
                down, right = _offsets(n)
                if const_expr(-8 < right - down < 64):
                    total[n] += options.shift if i - j == right - down else Float32(0)

        keeps_low = (options.keeps_low != 0) & ((options.mirror == 0) | (row == col))
        if options.dither != 0 and not keeps_low:
            phase = (row + i) * DITHER_STEPS[0] + (col + j) * DITHER_STEPS[1]
            for n in range_constexpr(TILE):
                down, right = _offsets(n)
                noise = cutlass.Uint32(phase + _wrapped(down * DITHER_STEPS[0] + right * DITHER_STEPS[1])) >> 19
                total[n] = (total[n].bitcast(Int32) + Int32(noise) & -0x2000).bitcast(Float32)

        words, high = _packed(total)
        high.store(total.load().to(Float16))
        if keeps_low:
            low = _packed(total)[1]
            low.store((total.load() - high.load().to(Float32)).to(Float16))
            self.stage(mma, memory, low, warp_index, False)
            self.send(tmas[OUT_LOW], memory, row, col, matrix, warp_index)
        if options.transposed != 0 or options.mirror != 0:
            self.stage(mma, memory, high, warp_index, True)
            if options.mirror != 0 and row == col:
                opposite_words, opposite = _packed(total)
                _copy_fragment(mma, memory, STAGES + warp_index // 4, opposite, store=False)
                for n in range_constexpr(TILE // 2):
                    down, right = _offsets(2 * n)
                    below = i - j - (right - down)
                    kept = Int32(-1) if below > 0 else Int32(0xFFFF) * Int32(below == 0)
                    words[n] = words[n] & kept | opposite_words[n] & ~kept
            else:
                self.send(tmas[OUT], memory, col, row, matrix, warp_index)
        if options.transposed == 0:
            self.stage(mma, memory, high, warp_index, False)
            self.send(tmas[OUT], memory, row, col, matrix, warp_index)
