"""How the kernels see global and shared memory, and the copies between shared memory and everything else.

Shared memory is a row of slots, each for one fp16 TMA tile. A tile's rows fill the 128-byte swizzle, and a larger
matrix is its tiles in column-major order.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float16, Float32, Int32, Int64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import cpasync, warpgroup

from .interface import SHARED_TILES, TMA_TILE, TMA_TILE_BYTES, WARPGROUP

_ROW_BYTES = 2 * TMA_TILE
FRAGMENT = TMA_TILE * TMA_TILE // WARPGROUP  # a thread's share of one tile's accumulators
# Stands for any extent: the kernels check no bounds, and TMA finds the true ones in its descriptors.
ANY = 1 << 15
_GLOBAL = (getattr(cutlass, "AddressSpace", None) or cute.AddressSpace).gmem  # it moved after DSL 4.5


def global_tensor(address: Any, dtype: Any, layout: Any, alignment: int = 4) -> Any:
    return cute.make_tensor(cute.make_ptr(dtype, address, _GLOBAL, assumed_align=alignment), layout)


def strided_parameters() -> tuple[Any, Any, Any]:
    """Placeholders for the address of a batch of fp16 matrices, and its strides by matrix and by row."""
    return Int64(0), Int64(0), Int32(0)


def global_matrices(address: Any, *strides: Any) -> Any:
    layout = cute.make_layout((ANY, ANY, ANY), stride=(*(cute.assume(x, divby=128) for x in strides), 1))
    return global_tensor(address, Float16, layout, alignment=128)


def swizzled(rows: int, cols: int, transposed: bool = False) -> Any:
    kind = warpgroup.SmemLayoutAtomKind.MN_SW128 if transposed else warpgroup.SmemLayoutAtomKind.K_SW128
    return cute.tile_to_shape(
        warpgroup.make_smem_layout_atom(kind, Float16), (rows, cols), (1, 0) if transposed else (0, 1)
    )


def view(smem: Any, rows: int, cols: int, transposed: bool = False) -> Any:
    """Matrices by (row, column, first slot)."""
    layout = swizzled(rows, cols, transposed)
    by_slot = cute.append(layout.outer, cute.make_layout(SHARED_TILES, stride=TMA_TILE * TMA_TILE))
    return cute.make_tensor(cute.recast_ptr(smem, layout.inner, Float16), by_slot)


def copy_tile(tma: Any, smem: Any, slot: Any, row: Any, col: Any, matrix: Any, store: bool = False, **how: Any) -> None:
    """One TMA load or store. `row` and `col` count tiles."""
    atom, tensor = tma
    sides = view(smem, TMA_TILE, TMA_TILE), cute.local_tile(tensor, (TMA_TILE, TMA_TILE), (None, None, None))
    near, far = cpasync.tma_partition(atom, 0, cute.make_layout(1), *(cute.group_modes(x, 0, 2) for x in sides))
    near, far = near[None, slot], far[None, row, col, matrix]
    cute.copy(atom, *((near, far) if store else (far, near)), **how)


def opaque(x: Any) -> Any:
    """`x`, which the compiler can now neither compute later nor compute again."""
    kind, constraints = (Float32, "=f,0") if isinstance(x, Float32) else (Int32, "=r,0")
    return kind(llvm.inline_asm(kind.mlir_type, [kind(x).ir_value()], "", constraints, has_side_effects=True))


@dataclass(frozen=True)
class FragmentCopy:
    """ldmatrix and stmatrix between a slot and a warpgroup's registers, laid out as accumulators with two fp16 a word.

    Each instruction moves four 8 × 8 blocks, and a lane gives the address of one of their rows. CuTe's tiled copies
    work that address out anew each time, while the tensor cores wait.
    """

    _plain: Any
    _transposed: Any

    @classmethod
    def over(cls, smem: Any) -> "FragmentCopy":
        thread = cute.arch.thread_idx()[0]
        row, down, right = thread & 7, thread >> 4 & 6 | thread >> 3 & 1, thread >> 4 & 1
        places = ((8 * i + row) * _ROW_BYTES + (j ^ row) * 16 for i, j in ((down, right), (right, down)))
        return cls(*(opaque(Int32(smem.toint()) + place) for place in places))

    def _address(self, slot: Any, quarter: int, transposed: bool = False) -> Any:
        first = self._transposed + quarter * 16 * _ROW_BYTES if transposed else self._plain ^ quarter * 32
        return (first + slot * TMA_TILE_BYTES).ir_value()

    def load(self, words: Any, slot: Any) -> None:
        four = ir.Type.parse("!llvm.struct<(i32, i32, i32, i32)>")
        for quarter in range(4):
            code = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
            loaded = llvm.inline_asm(four, [self._address(slot, quarter)], code, "=r,=r,=r,=r,r", has_side_effects=True)
            for n in range(4):
                words[4 * quarter + n] = Int32(llvm.extractvalue(Int32.mlir_type, loaded, [n]))

    def store(self, words: Any, slot: Any, transposed: bool) -> None:
        for quarter in range(4):
            code = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 [$0], {{$1, $2, $3, $4}};"
            address = self._address(slot, quarter, transposed)
            operands = [address, *(words[4 * quarter + n].ir_value() for n in range(4))]
            llvm.inline_asm(None, operands, code, "r,r,r,r,r", has_side_effects=True)


def fragment_origin() -> tuple[Any, Any]:
    """The row and column, within a tile, of this thread's first accumulator."""
    thread = cute.arch.thread_idx()[0] & WARPGROUP - 1
    return thread // 32 * 16 + (thread & 31) // 4, (thread & 3) * 2


def fragment_offset(n: int) -> tuple[int, int]:
    """How far down and right a thread's `n`th accumulator in a tile lies from its first."""
    return n // 2 % 2 * 8, n // 4 * 8 + n % 2
