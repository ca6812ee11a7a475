"""Shared memory as a row of 64 × 64 fp16 boxes, and the copies into and out of them.

A box is what TMA moves: its rows fill the 128-byte swizzle. A larger matrix is its boxes in column-major order.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Float16, Float32, Int32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import cpasync, warpgroup

from .patches import BOX

_ROW_BYTES = 2 * BOX
BOX_BYTES = BOX * _ROW_BYTES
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


def pinned(x: Any) -> Any:
    """`x`, which the compiler can now neither compute later nor compute again."""
    kind, constraints = (Float32, "=f,0") if isinstance(x, Float32) else (Int32, "=r,0")
    return kind(llvm.inline_asm(kind.mlir_type, [kind(x).ir_value()], "", constraints, has_side_effects=True))


@dataclass(frozen=True)
class Fragments:
    """Copies between a box and a warpgroup's registers, which are laid out as its accumulator with two fp16 a word.

    Each instruction moves four 8 × 8 blocks, and a lane gives the address of one of their rows. CuTe's tiled copies
    work that address out anew each time, while the tensor cores wait.
    """

    _plain: Any
    _transposed: Any

    @classmethod
    def over(cls, memory: Any) -> "Fragments":
        thread = cute.arch.thread_idx()[0]
        row, down, right = thread & 7, thread >> 4 & 6 | thread >> 3 & 1, thread >> 4 & 1
        places = ((8 * i + row) * _ROW_BYTES + (j ^ row) * 16 for i, j in ((down, right), (right, down)))
        return cls(*(pinned(Int32(memory.toint()) + place) for place in places))

    def _address(self, box: Any, quarter: int, transposed: bool = False) -> Any:
        first = self._transposed + quarter * 16 * _ROW_BYTES if transposed else self._plain ^ quarter * 32
        return (first + box * BOX_BYTES).ir_value()

    def load(self, words: Any, box: Any) -> None:
        four = ir.Type.parse("!llvm.struct<(i32, i32, i32, i32)>")
        for quarter in range(4):
            code = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
            loaded = llvm.inline_asm(four, [self._address(box, quarter)], code, "=r,=r,=r,=r,r", has_side_effects=True)
            for n in range(4):
                words[4 * quarter + n] = Int32(llvm.extractvalue(Int32.mlir_type, loaded, [n]))

    def store(self, words: Any, box: Any, transposed: bool) -> None:
        for quarter in range(4):
            code = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 [$0], {{$1, $2, $3, $4}};"
            operands = [self._address(box, quarter, transposed), *(words[4 * quarter + n].ir_value() for n in range(4))]
            llvm.inline_asm(None, operands, code, "r,r,r,r,r", has_side_effects=True)


def first_of_thread() -> tuple[Any, Any]:
    """The row and column, within a box, of this thread's first sum."""
    thread = cute.arch.thread_idx()[0] & GROUP - 1
    return thread // 32 * 16 + (thread & 31) // 4, (thread & 3) * 2


def offsets(n: int) -> tuple[int, int]:
    """How far down and right a thread's `n`th sum in a box lies from its first."""
    return n // 2 % 2 * 8, n // 4 * 8 + n % 2
