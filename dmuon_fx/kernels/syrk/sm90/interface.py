"""What the host and the SYRK kernel agree on: tile sizes, the work table, and the kernel's parameters.

Positions and sizes count TMA tiles of 64 × 64. A cluster of two blocks computes a cluster tile of up to 4 × 4 of them,
and each of its four warpgroups computes one row of that, its warpgroup tile. A k step advances the sum by one TMA tile.
"""

from typing import Any, NamedTuple

TMA_TILE = 64
TMA_TILE_BYTES = 2 * TMA_TILE * TMA_TILE
WIDEST = 4
CLUSTER = 2
WARPGROUP = 128
SYRK_THREADS = 3 * WARPGROUP

SHARED_TILES = 28  # 224 of an SM's 227 KiB
PIPELINE_TILES = SHARED_TILES - 4  # the rest stage the epilogue's stores
HALF_STAGE = 4  # of a split product's stage; no stage is smaller, since an addend's takes four tiles
MOST_STAGES = PIPELINE_TILES // HALF_STAGE
SHARED_BYTES = SHARED_TILES * TMA_TILE_BYTES + 2 * MOST_STAGES * 8

# The kernel's TMA descriptors, in order.
A, A_LOW, B, B_LOW, OUT, OUT_LOW, FIRST_ADDEND = range(7)
DESCRIPTORS = FIRST_ADDEND + 4

FACTOR_SIZE = 128
FACTOR_GRID = 16  # the block factor's threads form a square with this side


class ClusterTile(NamedTuple):
    matrix: int
    target: int
    col: int
    width: int
    first: int
    end: int
    b_holds_a: int
    """On the diagonal of `XXᵀ`, A need not be loaded."""
    skip: int = 0
    """The sum starts this many k steps in, and wraps around."""


class WarpgroupTile(NamedTuple):
    row: int
    width: int


# An entry of the work table is a cluster tile and then its warpgroup tiles.
FIELDS = len(ClusterTile._fields) + 2 * CLUSTER * len(WarpgroupTile._fields)


class Options(NamedTuple):
    """The fields of a `Product`, as the kernel's last parameters. Each is 32 bits wide."""

    scale: float
    shift: float
    a_low_weight: float
    weight_0: float
    weight_1: float
    weight_2: float
    weight_3: float
    addends: int
    factor_power: int
    split: int
    low_diagonal: int
    flush_steps: int
    keeps_low: int
    low_band: int
    transposed: int
    mirror: int
    dither: int
    transposed_operands: int
    """0 for none, 1 for B, 2 for both."""
    stage_tiles: int


class Form(NamedTuple):
    """These are constants in the wgmma instructions, so each form has a mainloop of its own."""

    split: Any
    transposed_operands: Any
    width: Any

    @property
    def number(self) -> Any:
        return (3 * self.split + self.transposed_operands) * WIDEST + WIDEST - self.width


FORMS = [Form(False, transposed, width) for transposed in range(3) for width in range(WIDEST, 0, -1)]
FORMS += [Form(True, transposed, width) for transposed in range(3) for width in (2, 1)]
