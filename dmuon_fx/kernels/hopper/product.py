"""The SYRK, and every other product, for SM90.

Each block is persistent: one warp feeds a ring of stages by TMA, and two warpgroups multiply them by wgmma.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float16, Float32, Int32, Uint32, const_expr, cute, range_constexpr
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup

from .boxes import BOX, BOX_BYTES, BOXES, GROUP, swizzled, view
from .epilogue import SUMS, Epilogue
from .form import B_LOW, CLUSTER, OUT, OUT_LOW, B, Options
from .ring import Ring, entry

_TURN = 1  # a named barrier for each warpgroup, from here on


def _carry(total: Any, carry: Any, take_out: bool) -> None:
    """Adds the carried part of each sum back, with rounding, then perhaps takes the new leading 16 bits out.

    That flushes the accumulator with half the registers of a second one: only a small rest is left to be truncated.
    """
    for n in range(SUMS // 2):
        parts = (carry[n] << 16, carry[n] & -0x10000)
        sums = [total[2 * n + half] + part.bitcast(Float32) for half, part in enumerate(parts)]
        if take_out:
            carry[n] = Int32(cute.arch.prmt(sums[0].bitcast(Int32), sums[1].bitcast(Int32), 0x7632))
            sums = [value - (value.bitcast(Int32) & -0x10000).bitcast(Float32) for value in sums]
        total[2 * n], total[2 * n + 1] = sums


@dataclass(frozen=True)
class HopperProduct(Ring):
    @cute.jit
    def __call__(self, planes: Any, work: Any, factors: Any, options: Options, blocks: Int32, stream: Any) -> None:
        load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
        uses = [(load, i) for i in range(OUT)] + [(store, OUT), (store, OUT_LOW)]
        uses += [(cpasync.CopyBulkTensorTileG2SMulticastOp(), i) for i in (B, B_LOW)]
        by_matrix = [cute.make_tensor(plane.iterator, cute.select(plane.layout, [1, 2, 0])) for plane in planes]
        tmas = [tuple(cpasync.make_tiled_tma_atom(op, by_matrix[i], swizzled(BOX, BOX), (BOX, BOX))) for op, i in uses]
        majors = {False: OperandMajorMode.K, True: OperandMajorMode.MN}
        shape, source = (64, self.part[1], 16), warpgroup.OperandSource.SMEM
        ops = [warpgroup.MmaF16BF16Op(Float16, Float32, shape, source, majors[n > 1], majors[n > 0]) for n in range(3)]
        self.kernel(tmas, [cute.make_tiled_mma(op) for op in ops], work, factors, options).launch(
            grid=(blocks, 1, 1),
            block=(3 * GROUP, 1, 1),
            cluster=(CLUSTER, 1, 1),
            smem=BOXES * BOX_BYTES + 2 * self.stages * 8,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, tmas: Any, mmas: Any, work: Any, factors: Any, options: Options) -> None:
        memory = cute.arch.get_dyn_smem(cutlass.Int8, alignment=1024)
        barriers = cute.recast_ptr(memory + BOXES * BOX_BYTES, dtype=cutlass.Int64)
        self.initialize(barriers)
        warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)
        if warp >= 8:
            cute.arch.setmaxregister_decrease(24)
            if warp == 8:
                self.fill(tmas, memory, barriers, work, options)
        else:
            cute.arch.setmaxregister_increase(240)
            self.consume(tmas, mmas, memory, barriers, work, factors, options, warp)

    def steps(self, tile: Any, options: Options) -> Any:
        return Uint32(options.diagonal_steps + (tile[4] - tile[3]) // BOX * (2 if self.split else 1))

    def multiply(self, mma: Any, transposed: int, total: Any, memory: Any, a_box: Any, b_box: Any, adds: Any) -> None:
        group = mma.get_slice(0)
        a = mma.make_fragment_A(group.partition_A(view(memory, self.part[0], BOX, transposed > 1)))
        b = mma.make_fragment_B(group.partition_B(view(memory, self.part[1], BOX, transposed > 0)))
        atom = cute.make_mma_atom(mma.op)
        warpgroup.fence()
        for k in range(BOX // 16):
            atom.set(warpgroup.Field.ACCUMULATE, True if k else adds)
            cute.gemm(atom, total, a[None, None, k, a_box], b[None, None, k, b_box], total)
        warpgroup.commit_group()

    @cute.jit
    def accumulate(
        self,
        mma: Any,
        transposed: cutlass.Constexpr,
        total: Any,
        memory: Any,
        barriers: Any,
        first: Any,
        count: Any,
        adds: Any,
        warp: Any,
    ) -> None:
        """Starts the products of `count` stages. The last is left running, with its stage held."""
        for step in cutlass.range(0, Int32(count), 2 if self.split else 1, unroll=1):
            position = first + Uint32(step)
            box = self.first_box(position)
            self.await_filled(barriers, position)
            a_box = box + Uint32(warp // 4 * self.wide)
            self.multiply(mma, transposed, total, memory, a_box, box + 2, adds | (step > 0))
            warpgroup.wait_group(1)
            if step > 0:
                self.release(barriers, position - 1)
            if const_expr(self.split):  # the two stages hold (A high, B low) and (A low, B high)
                second = self.first_box(position + 1)
                self.await_filled(barriers, position + 1)
                self.multiply(mma, transposed, total, memory, box, second + 2, True)
                self.multiply(mma, transposed, total, memory, second, second + 2, True)
                warpgroup.wait_group(1)
                self.release(barriers, position)

    @cute.jit
    def consume(
        self, tmas: Any, mmas: Any, memory: Any, barriers: Any, work: Any, factors: Any, options: Options, warp: Any
    ) -> None:
        block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        mma, group, epilogue = mmas[0], warp // 4, Epilogue(*self.part)
        total = cute.make_rmem_tensor(mma.partition_shape_C(self.part), Float32)
        if not self.wide and group == 1:
            cute.arch.barrier_arrive(barrier_id=_TURN, number_of_threads=2 * GROUP)
        extras = 2 * cutlass.max(options.addends, 1) if self.wide else options.addends
        position = Uint32(0)
        for turn in range(0 if self.wide else group, self.turns(work), 1 if self.wide else 2):
            index = block + turn * blocks
            tile = entry(work, index)
            if not self.wide and turn > 0:  # the other group's tile
                position += self.steps(entry(work, index - blocks), options) + Uint32(extras)
            start, end = position, position + self.steps(tile, options)
            scale = options.scale
            for _ in cutlass.range(options.factor_power, unroll=1):
                scale *= factors[tile[0]]
            carry = cute.make_rmem_tensor(SUMS // 2, Int32)
            carry.fill(0)

            if const_expr(not self.wide):
                cute.arch.barrier(barrier_id=_TURN + group, number_of_threads=2 * GROUP)
            more = cutlass.Boolean(True)
            while more:
                more = position + Uint32(options.flush_steps) < end
                count = Uint32(options.flush_steps) if more else end - position
                for n in range_constexpr(2 if self.split else 3):
                    if options.transposed_operands == n:
                        self.accumulate(mmas[n], n, total, memory, barriers, position, count, position > start, warp)
                if more:
                    position += count
                    warpgroup.wait_group(0)
                    self.release(barriers, position - 1)
                    _carry(total, carry, take_out=True)
            if const_expr(not self.wide):
                # A barrier's parity tells only two phases apart, so the other group must not get a lap ahead of these.
                for n in cutlass.range(extras, unroll=1):
                    self.await_filled(barriers, end + Uint32(n))
                cute.arch.barrier_arrive(barrier_id=_TURN + 1 - group, number_of_threads=2 * GROUP)
            warpgroup.wait_group(0)
            self.release(barriers, end - 1)
            if position > start:
                _carry(total, carry, take_out=False)

            total.store(total.load() * scale)
            position = end + Uint32(extras)
            kept = position - 2 + Uint32(group)  # the stage through which a wide tile leaves
            for n in cutlass.range(extras, unroll=1):
                extra = end + Uint32(n)
                number, mine = (n // 2, n % 2 == group) if self.wide else (n, True)
                if const_expr(self.wide):
                    self.await_filled(barriers, extra)
                if mine and number < options.addends:
                    addend = cute.make_rmem_tensor(total.layout, Float16)
                    epilogue.load(mma, memory, self.first_box(extra), addend)
                    weight = options.weight_0 if number == 0 else options.weight_1
                    total.store(total.load() + addend.load().to(Float32) * weight)
                    cute.arch.fence_proxy("async.shared", space="cta")
                    cute.arch.sync_warp()
                if not self.wide or extra != kept:
                    self.release(barriers, extra)
            if tile[5] != 0:
                box = Int32(self.first_box(kept)) if self.wide else BOXES - 8 + 4 * group
                box = cute.arch.make_warp_uniform(box)  # keeps 32 addresses from being hoisted, and then spilled
                place = (tile[0], tile[1] + BOX * group * self.wide, tile[2])
                epilogue.store(tmas, mma, memory, box, total, place, options, warp)
            if const_expr(self.wide):
                cute.arch.cp_async_bulk_wait_group(0, read=True)
                self.release(barriers, kept)
        cute.arch.cp_async_bulk_wait_group(0, read=True)
