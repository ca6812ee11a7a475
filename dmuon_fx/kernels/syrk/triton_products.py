"""Products and block factors in Triton, for SM80 and newer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launch, TritonCall
from .product import DITHER_STEPS, BlockFactor, Plane, Product, Region, Total
from .tiling import work_list

_ROW_STEP, _COL_STEP = (tl.constexpr(step) for step in DITHER_STEPS)
_TOTAL_BLOCK = 256
_ELIMINATED_WHOLE = tl.constexpr(32)


@triton.jit
def _tile(pitch, first, k, SIDE: tl.constexpr, DEPTH: tl.constexpr, TRANSPOSED: tl.constexpr):
    i, j = first + tl.arange(0, SIDE)[:, None], k + tl.arange(0, DEPTH)[None, :]
    return j * pitch + i if TRANSPOSED else i * pitch + j


@triton.jit
def _accumulate(total, a, a_low, b, b_low, a_pitch, b_pitch, row, col, first, end, FORM: tl.constexpr):
    A_T: tl.constexpr = FORM[0]
    B_T: tl.constexpr = FORM[1]
    DEPTH: tl.constexpr = FORM[2]
    at_a = _tile(a_pitch, row, first, total.shape[0], DEPTH, A_T)
    at_b = _tile(b_pitch, col, first, total.shape[1], DEPTH, B_T)
    for _ in range(first, end, DEPTH):
        x, y = tl.load(a + at_a), tl.load(b + at_b).T
        if b_low is not None:
            total = tl.dot(tl.load(a_low + at_a), y, total)
            total = tl.dot(x, tl.load(b_low + at_b).T, total)
        total = tl.dot(x, y, total)
        at_a += DEPTH * a_pitch if A_T else DEPTH
        at_b += DEPTH * b_pitch if B_T else DEPTH
    return total


@triton.jit
def _store(out, pitch, i, j, values, plain, turned):
    if plain:
        tl.store(out + (i * pitch + j), values)
    if turned:
        tl.store(out + (j * pitch + i), values)


@triton.jit(
    do_not_specialize=["factor_power", "addend_count", "keeps_low", "low_band", "transposed", "mirror", "dither"],
    do_not_specialize_on_alignment=["factors"],
)
def triton_product(
    work, a, a_low, b, b_low, out, out_low, addends, weights, factors, a_layout, b_layout, out_layout,
    scale, shift, a_low_weight, factor_power, addend_count, keeps_low, low_band, transposed, mirror, dither,
    ROWS: tl.constexpr, COLS: tl.constexpr, FORM: tl.constexpr, FLUSH_EVERY: tl.constexpr,
):  # fmt: skip
    work += 6 * tl.program_id(0)
    matrix = tl.load(work).to(tl.int64)
    row, col = tl.multiple_of(tl.load(work + 1), 32), tl.multiple_of(tl.load(work + 2), 32)
    first, end = tl.multiple_of(tl.load(work + 3), 32), tl.multiple_of(tl.load(work + 4), 32)
    a += matrix * a_layout[0]
    b += matrix * b_layout[0]
    if a_low is not None:
        a_low += matrix * a_layout[0]
    if b_low is not None:
        b_low += matrix * b_layout[0]

    zero = tl.zeros((ROWS, COLS), tl.float32)
    total = zero
    if FLUSH_EVERY:
        for k in range(first, end, FLUSH_EVERY):
            stop = tl.minimum(k + FLUSH_EVERY, end)
            total += _accumulate(zero, a, a_low, b, b_low, a_layout[1], b_layout[1], row, col, k, stop, FORM)
    else:
        if a_low is not None and b_low is None:
            total = _accumulate(total, a_low, None, b, None, a_layout[1], b_layout[1], row, col, row, row + ROWS, FORM)
        total = _accumulate(total, a, a_low, b, b_low, a_layout[1], b_layout[1], row, col, first, end, FORM)

    for _ in range(factor_power):
        scale *= tl.load(factors + matrix)
    i, j = row + tl.arange(0, ROWS)[:, None], col + tl.arange(0, COLS)[None, :]
    base, pitch = tl.load(work + 5).to(tl.int64) * out_layout[0], out_layout[1]
    total *= scale
    for n in tl.static_range(len(addends)):
        if n < addend_count:
            total += weights[n] * tl.load(addends[n] + base + (i * pitch + j)).to(tl.float32)
    total += tl.where(i == j, shift, 0.0)
    if a_low is not None and b_low is None:  # noqa: SIM102 - decided at compile time
        if a_low_weight != 0 and row == col:
            total += tl.where(i == j, a_low_weight * tl.load(a_low + i * (a_layout[1] + 1)).to(tl.float32), 0.0)

    high = total.to(tl.float16)
    if dither != 0 and row != col:
        noise = (i * _ROW_STEP + j * _COL_STEP) >> 19 & 0x1FFF  # as wide as the bits that fp16 drops
        high = (total.to(tl.int32, bitcast=True) + noise & -0x2000).to(tl.float32, bitcast=True).to(tl.float16)
    if ROWS == COLS:  # noqa: SIM102 - decided at compile time
        if mirror != 0 and row == col:
            high = tl.where(i >= j, high, high.T)
    turned = transposed != 0 or (mirror != 0 and row != col)
    _store(out + base, pitch, i, j, high, transposed == 0, turned)
    if keeps_low != 0 and (low_band == 0 or row == col):
        _store(out_low + base, pitch, i, j, (total - high.to(tl.float32)).to(tl.float16), transposed == 0, turned)


@triton.jit(do_not_specialize=["count"])
def triton_total(parts, parts_low, out, out_low, side, count, shift, BLOCK: tl.constexpr):
    matrix, at = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in range(matrix * count, (matrix + 1) * count):
        value = tl.load(parts + part * side * side + at).to(tl.float32)
        if out_low is not None:
            value += tl.load(parts_low + part * side * side + at).to(tl.float32)
        total += value
    total += tl.where(at % (side + 1) == 0, shift, 0.0)
    high = total.to(tl.float16)
    tl.store(out + matrix * side * side + at, high)
    if out_low is not None:
        tl.store(out_low + matrix * side * side + at, (total - high.to(tl.float32)).to(tl.float16))


@triton.jit
def _eliminate(block):
    """Gaussian elimination on `[A | I]` in one square: each eliminated column of A makes room for one of L⁻¹."""
    index = tl.arange(0, block.shape[0])
    i, j = index[:, None], index[None, :]
    for step in range(block.shape[0] - 1):
        pivot_row = tl.sum(tl.where(i == step, block, 0.0), 0)
        pivot = tl.sum(tl.where(index == step, pivot_row, 0.0))
        multipliers = tl.where(index > step, pivot_row / pivot, 0.0)[:, None]
        block = tl.where((j == step) & (i > step), -multipliers, block - multipliers * pivot_row[None, :])
    pivots = tl.sum(tl.where(i == j, block, 0.0), 1)[:, None]
    return tl.where(j < i, block, (i == j).to(tl.float32)) / tl.sqrt_rn(pivots)


@triton.jit
def _exact_dot(a, b):
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def _inverse_factor(block):
    """By halves, since a step of elimination takes longer the larger the block."""
    HALF: tl.constexpr = block.shape[0] // 2
    if HALF < _ELIMINATED_WHOLE:
        inverse = _eliminate(block)
    else:
        left, right = block.reshape(2, HALF, 2, HALF).permute(1, 3, 0, 2).split()
        a11, a21 = left.split()
        a22 = right.split()[1]
        w11 = _inverse_factor(a11)
        l21 = _exact_dot(a21, w11.T)
        w22 = _inverse_factor(a22 - _exact_dot(l21, l21.T))
        w21 = -_exact_dot(w22, _exact_dot(l21, w11))
        quarters = tl.join(tl.join(w11, w21), tl.join(tl.zeros_like(w22), w22))
        inverse = quarters.permute(2, 0, 3, 1).reshape(2 * HALF, 2 * HALF)
    return inverse


@triton.jit(do_not_specialize=["number"])
def triton_block_factor(high, low, out, out_low, side, number, gain, SIZE: tl.constexpr):
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    at = tl.program_id(0).to(tl.int64) * side * side + (number * SIZE * (side + 1) + i * side + j)
    inverse = gain * _inverse_factor(tl.load(high + at).to(tl.float32) + tl.load(low + at).to(tl.float32))
    diagonal = tl.sum(tl.where(i == j, inverse, 0.0), 1)[:, None]
    rounded = (inverse * (diagonal.to(tl.float16).to(tl.float32) / diagonal)).to(tl.float16)
    tl.store(out + at, rounded)
    tl.store(out_low + at, (inverse - rounded.to(tl.float32)).to(tl.float16))


class TritonKernels:
    name = "triton"
    probe_size = 32

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def probe(self) -> None:
        plane = Plane(Region(0), 0, 1, self.probe_size, self.probe_size)
        arena = torch.ones(plane.matrix_bytes, dtype=torch.uint8, device=self.device)
        with torch.cuda.device_of(arena):
            self.block_factor(BlockFactor(plane, plane, plane, plane, 0, self.probe_size, 1.0))(arena).run()

    def product(self, product: Product, alone: bool = True) -> Launch:
        p = product
        work = torch.from_numpy(work_list(p)).to(self.device)
        rows, cols = p.tile_shape
        weights, addends = zip(*p.padded_addends, strict=True)
        layouts = [(plane.rows * plane.cols, plane.cols) for plane in (p.a, p.b, p.out)]
        flags = (len(p.addends), p.out_low is not None, p.low_band, p.out.transposed, p.mirror, p.dither)
        form = (p.a.transposed, p.b.transposed, 32 if p.b_low or rows == 32 else 64)
        flush_every = p.flush_every if p.flushes else 0
        warps = 8 if rows * cols == 128 * 128 else 4

        def launch(arena: Tensor) -> TritonCall:
            return TritonCall(
                triton_product,
                (len(work),),
                work,
                *(plane and plane.tensor(arena) for plane in (p.a, p.a_low, p.b, p.b_low, p.out, p.out_low or p.out)),
                tuple(plane.tensor(arena) for plane in addends),
                weights,
                p.factor_tensor(arena),
                *layouts,
                p.scale,
                p.shift,
                p.a_low_weight,
                p.factor_power,
                *map(int, flags),
                rows,
                cols,
                form,
                flush_every,
                num_warps=warps,
                num_stages=3,
            )

        return launch

    def block_factor(self, factor: BlockFactor) -> Launch:
        def launch(arena: Tensor) -> TritonCall:
            planes = (plane.tensor(arena) for plane in factor.planes)
            place = (factor.out.rows, factor.corner // factor.size)
            warps = 1 if factor.size == 32 else 4
            return TritonCall(
                triton_block_factor, (factor.out.batch,), *planes, *place, factor.gain, factor.size, num_warps=warps
            )

        return launch

    def total(self, total: Total) -> Launch:
        out, count = total.out, total.parts.batch // total.out.batch

        def launch(arena: Tensor) -> TritonCall:
            planes = (plane and plane.tensor(arena) for plane in (total.parts, total.parts_low, out, total.out_low))
            return TritonCall(
                triton_total,
                (out.rows**2 // _TOTAL_BLOCK, out.batch),
                *planes,
                out.rows,
                count,
                total.shift,
                _TOTAL_BLOCK,
            )

        return launch
