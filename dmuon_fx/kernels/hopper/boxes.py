"""Shared memory as a row of 64 × 64 fp16 boxes, and the copies into and out of them.

A box is what TMA moves: its rows fill the 128-byte swizzle. A larger matrix is its boxes in column-major order.
"""

from typing import Any

from cutlass import Float16, cute
from cutlass.cute.nvgpu import cpasync, warp, warpgroup

from ..patches import BOX

BOX_BYTES = 2 * BOX * BOX
BOXES = 28  # 224 of an SM's 227 KiB
GROUP = 128  # threads in a warpgroup
SUMS = BOX * BOX // GROUP  # of a box, in each thread


def swizzled(rows: int, cols: int, transposed: bool = False) -> Any:
    kind = warpgroup.SmemLayoutAtomKind.MN_SW128 if transposed else warpgroup.SmemLayoutAtomKind.K_SW128
    return cute.tile_to_shape(
        warpgroup.make_smem_layout_atom(kind, Float16), (rows, cols), (1, 0) if transposed else (0, 1)
    )


def view(memory: Any, rows: int, cols: int, transposed: bool = False) -> Any:
    """Matrices by (row, column, first box)."""
    layout = swizzled(rows, cols, transposed)
    by_box = cute.append(layout.outer, cute.make_layout(BOXES, stride=BOX * BOX))
    return cute.make_tensor(cute.recast_ptr(memory, layout.inner, Float16), by_box)


def copy_box(tma: Any, memory: Any, box: Any, row: Any, col: Any, matrix: Any, store: bool = False, **how: Any) -> None:
    """`row` and `col` count boxes."""
    atom, tensor = tma
    near, far = view(memory, BOX, BOX), cute.local_tile(tensor, (BOX, BOX), (None, None, None))
    near, far = cpasync.tma_partition(atom, 0, cute.make_layout(1), *(cute.group_modes(x, 0, 2) for x in (near, far)))
    near, far = near[None, box], far[None, row, col, matrix]
    cute.copy(atom, *((near, far) if store else (far, near)), **how)


def copy_fragment(mma: Any, matrix: Any, fragment: Any, store: bool, transposed: bool = False) -> None:
    """Between a warpgroup's registers, laid out as its accumulator, and a matrix from `view`."""
    op = (warp.StMatrix8x8x16bOp if store else warp.LdMatrix8x8x16bOp)(transposed, 4)
    copy = cute.make_tiled_copy_C(cute.make_copy_atom(op, Float16), mma)
    mine = copy.get_slice(cute.arch.thread_idx()[0] & GROUP - 1)
    if store:
        cute.copy(copy, mine.retile(fragment), mine.partition_D(matrix))
    else:
        cute.copy(copy, mine.partition_S(matrix), mine.retile(fragment))


def first_of_thread() -> tuple[Any, Any]:
    """The row and column, within a box, of this thread's first sum."""
    thread = cute.arch.thread_idx()[0] & GROUP - 1
    return thread // 32 * 16 + (thread & 31) // 4, (thread & 3) * 2


def offsets(n: int) -> tuple[int, int]:
    """How far down and right a thread's `n`th sum in a box lies from its first."""
    return n // 2 % 2 * 8, n // 4 * 8 + n % 2
