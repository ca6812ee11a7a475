"""Writes the source of a pointwise kernel, and with it the table row that points it at one stretch of memory.

Sizes, addresses and constants are all in the row, so stretches that compute alike share a kernel and a launch.
"""

import hashlib
import linecache
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from .formula import Formula, Value
from .operations import expression

BLOCK = 4096
FLAT_BLOCK = 2048
SUMS_BLOCK = 8192
# Tiles for sums along either side of a matrix, and for lines so long that a tile takes part of one.
_TILE, _LONG_TILE = (32, 128), (1, SUMS_BLOCK)

NOTHING, ARENA, FIRST_OPERAND = range(3)


class Address(NamedTuple):
    """A byte offset from `NOTHING`, the `ARENA`, or one of a run's operands."""

    base: int
    offset: int = 0


class Pointwise:
    """Methods that read return the name of a value in the kernel; methods that write take an expression."""

    def __init__(self, sizes: tuple[int, int, int, int], blocks: int, span: str, whole_vectors: bool) -> None:
        self.blocks, self.whole_vectors = blocks, whole_vectors
        self.entries = [Address(NOTHING, value) for value in (0, *sizes)]
        self.arrays: dict[Address, int] = {}
        self.lines, self.partials, self._summed_axis = 1, blocks, None
        """A sum has a result for each line, and this many partial sums for each."""
        self._span, self._tables = span, "None, None"
        # All loads come before any store: in a step in place they alias, and the compiler would keep their order.
        self._reads: dict[str, str] = {}
        self._steps: list[str] = []
        self._writes: list[str] = []

    @classmethod
    def flat(cls, size: int, block: int = FLAT_BLOCK) -> "Pointwise":
        return cls((size, 0, 0, 0), -(-size // block), f"flat_span(row, {block}, ALIGNED)", size % 4 == 0)

    @classmethod
    def matrices(cls, count: int, shape: tuple[int, int], padded: tuple[int, int]) -> "Pointwise":
        """Its blocks are consecutive elements of the padded matrices."""
        blocks, span = padded[0] * padded[1] // BLOCK, f"matrix_span(row, {BLOCK}, ALIGNED, {{}})"
        return cls((*shape, padded[1], blocks), count * blocks, span, shape[1] % 4 == 0)

    @classmethod
    def tiles(
        cls,
        count: int,
        shape: tuple[int, int],
        axis: int | None,
        padded: tuple[int, int] = (0, 0),
        tile: tuple[int, int] = _TILE,
    ) -> "Pointwise":
        """Its blocks are tiles of matrices, and its sums run along `axis`, or over each whole matrix."""
        tiles = [-(-size // side) for size, side in zip(shape, tile, strict=True)]
        span = f"tile_span(row, {tile[0]}, {tile[1]}, ALIGNED, {{}})"
        kernel = cls((*shape, padded[1], padded[0] * padded[1]), count * tiles[0] * tiles[1], span, shape[1] % 4 == 0)
        kernel.lines = count * (1 if axis is None else shape[1 - axis])
        kernel.partials, kernel._summed_axis = tiles[0] * tiles[1] if axis is None else tiles[axis], axis  # type: ignore[assignment]
        return kernel

    @classmethod
    def over_lines(cls, outer: int, depth: int, inner: int) -> "Pointwise":
        """For dense memory `[outer, depth, inner]`, whose sums run along `depth`."""
        if inner > 1:
            return cls.tiles(outer, (depth, inner), 0)
        if depth >= 4 * SUMS_BLOCK:
            return cls.tiles(outer, (1, depth), None, tile=_LONG_TILE)
        return cls.tiles(1, (outer, depth), 1)

    @classmethod
    def totals(cls, out: Address, partials: Address, lines: int, count: int) -> "Pointwise":
        """Adds up each line's `count` partial sums."""
        together, step = (1, 2048) if lines == 1 or count > 512 else (64, 32)
        kernel = cls((lines, count, 0, 0), -(-lines // together), f"flat_span(row, {together}, False)", False)
        kernel._writes.append(f"lib.total({kernel._several(out, partials)}, row, span, {step})")
        return kernel

    def look_up(self, sides: Address, matrices: Address, whole_vectors: bool) -> None:
        """Finds the matrices' elements by tables of offsets: for rows and then columns, and for matrices."""
        self._tables, self.whole_vectors = f"{self._entry(sides)}, {self._entry(matrices)}", whole_vectors

    def load(self, address: Address, dtype: torch.dtype) -> str:
        widen = ".to(tl.float32)" if dtype.itemsize == 2 else ""
        return self._read(f"lib.load({self._array(address)}, span, {_spell(dtype)}, ALIGNED){widen}")

    def scalar(self, address: Address, dtype: torch.dtype = torch.float32) -> str:
        return self._read(f"lib.scalar({self._entry(address)}, {_spell(dtype)}).to(tl.float32)")

    def line_scale(self, values: Address, offset: int, width: int) -> str:
        """A float32 for each line of `width` elements, where the kernel starts `offset` elements into them."""
        entries = map(self._entry, (values, Address(NOTHING, offset), Address(NOTHING, width)))
        return self._read(f"lib.line_scale({', '.join(entries)}, span)")

    def line_lookup(self, values: Address, table: Address, offset: int, depth: int, inner: int) -> str:
        """The same for memory `[outer, depth, inner]`, with a `table` of each line's place among the values."""
        sizes = (Address(NOTHING, size) for size in (offset, depth * inner, inner))
        return self._read(f"lib.line_lookup({', '.join(map(self._entry, (values, table, *sizes)))}, span)")

    def by_matrix(self, values: Address, axis: int | None) -> str:
        """A float32 for each line along `axis` of the kernel's matrices, or for each matrix."""
        return self._read(f"lib.by_matrix({self._entry(values)}, row, span, {axis})")

    def gathered_sum(self, values: Address, places: Address, count: int) -> str:
        """The total of `count` float64 values, by a table of their places."""
        entries = map(self._entry, (values, places, Address(NOTHING, count)))
        return self._read(f"lib.gathered_sum({', '.join(entries)})")

    def constant(self, value: float, wide: bool = False) -> str:
        if wide:
            return self._read(
                f"lib.wide_constant({self._entry(Address(NOTHING, int(np.float64(value).view(np.int64))))})"
            )
        bits = int(np.float32(value).view(np.int32))
        return self._read(f"lib.constant({self._entry(Address(NOTHING, bits))})")

    def unpack(self, address: Address) -> str:
        return self._read(f"lib.unpack({self._entry(address)}, span)")

    def unpack_tile(self, address: Address) -> str:
        return self._read(f"lib.unpack_tile({self._array(address)}, row, span)")

    def let(self, value: str) -> str:
        self._steps.append(f"s{len(self._steps)} = {value}")
        return f"s{len(self._steps) - 1}"

    def inline(self, formula: Formula, inputs: Mapping[str, str], wide: bool = False) -> dict[str, str]:
        """Returns the name in the kernel of each of the formula's values."""
        names = dict(inputs)

        def operand(arg: Value | float) -> str:
            return names[arg.name] if isinstance(arg, Value) else self.constant(arg, wide)

        for op in formula.ops:
            names[op.result] = self.let(expression(op, operand))
        return names

    def store(self, address: Address, dtype: torch.dtype, value: str) -> None:
        self._writes.append(f"lib.store({self._array(address)}, span, {value}, {_spell(dtype)}, ALIGNED)")

    def pack(self, address: Address, records: Address, value: str) -> None:
        self._writes.append(f"lib.pack({self._entry(address)}, {self._entry(records)}, span, {value})")

    def partial_sums(self, partials: Address, factors: Sequence[str]) -> None:
        """Of the product of one or two values."""
        a, b = factors[0], "None" if len(set(factors)) == 1 else factors[1]
        squared = len(factors) == 2 and b == "None"
        self._writes.append(
            f"lib.partial_sums({self._entry(partials)}, row, span, {a}, {b}, {squared}, {self._summed_axis})"
        )

    def send(self, shard: Address, records: Address, value: str) -> None:
        self._writes.append(f"wire.send({self._several(shard, records)}, span, {value})")

    def receive(self, shard: Address) -> str:
        return self._read(f"wire.receive({self._array(shard)}, span)")

    def seal(self, shard: Address, header: Address, records: Address, scale: Address) -> None:
        self._writes.append(f"wire.seal({self._several(shard, header, records, scale)}, row, span, {BLOCK})")

    def gather(self, buffer: Address, header: Address, lookup: Address, starts: Address, vector: int) -> str:
        """One matrix from scaled shards. `header` is where that of a shard at the buffer's start would be."""
        return self._read(f"wire.gather({self._several(buffer, header, lookup, starts)}, row, span, {vector})")

    def scatter(self, buffer: Address, lookup: Address, starts: Address, vector: int, value: str) -> None:
        self._writes.append(f"wire.scatter({self._several(buffer, lookup, starts)}, row, span, {value}, {vector})")

    def statements(self) -> list[str]:
        return [*(f"{name} = {value}" for value, name in self._reads.items()), *self._steps, *self._writes]

    def source(self) -> str:
        body = [
            f"row = table + {len(self.entries)} * tl.load(block_rows + tl.program_id(0))",
            f"span = lib.{self._span.format(self._tables)}",
            *self.statements(),
        ]
        return "\n    ".join(["def elementwise_pass(table, block_rows, ALIGNED: tl.constexpr):", *body]) + "\n"

    def _entry(self, address: Address) -> str:
        self.entries.append(address)
        return f"row + {len(self.entries) - 1}"

    def _array(self, address: Address) -> str:
        """A step in place reads and writes one address, which then takes one entry."""
        if address not in self.arrays:
            self.arrays[address] = len(self.entries)
            self.entries.append(address)
        return f"row + {self.arrays[address]}"

    def _several(self, array: Address, *others: Address) -> str:
        return ", ".join([self._array(array), *map(self._entry, others)])

    def _read(self, value: str) -> str:
        return self._reads.setdefault(value, f"r{len(self._reads)}")


def _spell(dtype: torch.dtype) -> str:
    return "tl.int8" if dtype == torch.bool else str(dtype).replace("torch", "tl")


@cache
def kernel_from(source: str) -> Any:
    import triton  # only now, since the CPU's compiled passes are written with rows too
    import triton.language as tl

    from . import library, wire_library

    # Triton reads a function's source through `inspect`, which asks `linecache`.
    name = f"<dmuon_fx pass {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "lib": library, "wire": wire_library}
    exec(compile(source, name, "exec"), scope)
    return triton.jit(scope["elementwise_pass"])
