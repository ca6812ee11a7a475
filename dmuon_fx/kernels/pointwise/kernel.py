"""Writes the source of an elementwise kernel, and with it the table row that points it at one stretch of memory.

Sizes, addresses and constants are all in the row, so stretches that compute alike share a kernel and a launch.
"""

import hashlib
import linecache
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from .formula import Formula, Value
from .operations import expression

BLOCK = 4096
FLAT_BLOCK = 2048
LINES_BLOCK = 8

NOTHING, ARENA, FIRST_OPERAND = range(3)


class Address(NamedTuple):
    """A byte offset from `NOTHING`, the `ARENA`, or one of a run's operands."""

    base: int
    offset: int = 0


class Pointwise:
    """Methods that read return the name of a value in the kernel; methods that write take an expression."""

    def __init__(
        self, sizes: tuple[int, int, int, int], blocks: int, span: str, block: int, whole_vectors: bool
    ) -> None:
        self.blocks, self.block, self.whole_vectors = blocks, block, whole_vectors
        self.entries = [Address(NOTHING, value) for value in (0, *sizes)]
        self.arrays: dict[Address, int] = {}
        self._span = span
        # All loads come before any store: in a step in place they alias, and the compiler would keep their order.
        self._reads: dict[str, str] = {}
        self._steps: list[str] = []
        self._writes: list[str] = []

    @classmethod
    def flat(cls, size: int, block: int = FLAT_BLOCK) -> "Pointwise":
        return cls((size, 0, 0, 0), -(-size // block), "flat_span", block, size % 4 == 0)

    @classmethod
    def matrices(cls, count: int, shape: tuple[int, int], padded: tuple[int, int]) -> "Pointwise":
        blocks = padded[0] * padded[1] // BLOCK
        return cls((*shape, padded[1], blocks), count * blocks, "matrix_span", BLOCK, shape[1] % 4 == 0)

    @classmethod
    def lines(cls, count: int, width: int) -> "Pointwise":
        """Its blocks are whole lines, for `line_squares` alone."""
        return cls((count, width, 0, 0), -(-count // LINES_BLOCK), "line_span", LINES_BLOCK, width % 8 == 0)

    def load(self, address: Address, dtype: torch.dtype) -> str:
        widen = ".to(tl.float32)" if dtype.itemsize == 2 else ""
        return self._read(f"lib.load({self._array(address)}, span, {_spell(dtype)}, ALIGNED){widen}")

    def scalar(self, address: Address, dtype: torch.dtype = torch.float32) -> str:
        return self._read(f"lib.scalar({self._entry(address)}, {_spell(dtype)}).to(tl.float32)")

    def line_scale(self, scales: Address, offset: int, width: int) -> str:
        """A float64 for each line of `width` elements, where the row's stretch starts `offset` elements into them."""
        entries = map(self._entry, (scales, Address(NOTHING, offset), Address(NOTHING, width)))
        return self._read(f"lib.line_scale({', '.join(entries)}, span)")

    def constant(self, value: float) -> str:
        bits = int(np.float32(value).view(np.int32))
        return self._read(f"lib.constant({self._entry(Address(NOTHING, bits))})")

    def unpack(self, address: Address) -> str:
        return self._read(f"lib.unpack({self._entry(address)}, span)")

    def let(self, value: str) -> str:
        self._steps.append(f"s{len(self._steps)} = {value}")
        return f"s{len(self._steps) - 1}"

    def inline(self, formula: Formula, inputs: Mapping[str, str]) -> dict[str, str]:
        names = dict(inputs)

        def operand(arg: Value | float) -> str:
            return names[arg.name] if isinstance(arg, Value) else self.constant(arg)

        for op in formula.ops:
            names[op.result] = self.let(expression(op, operand))
        return {output: operand(value) for output, value in formula.outputs.items()}

    def store(self, address: Address, dtype: torch.dtype, value: str) -> None:
        self._writes.append(f"lib.store({self._array(address)}, span, {value}, {_spell(dtype)}, ALIGNED)")

    def pack(self, address: Address, records: Address, value: str) -> None:
        self._writes.append(f"lib.pack({self._entry(address)}, {self._entry(records)}, span, {value})")

    def sum_squares(self, sums: Address, value: str) -> None:
        self._writes.append(f"lib.sum_squares({self._entry(sums)}, span, {value})")

    def line_squares(self, address: Address, dtype: torch.dtype, sums: Address) -> None:
        self._writes.append(f"lib.line_squares({self._several(address, sums)}, row, span, {_spell(dtype)}, ALIGNED)")

    def send(self, piece: Address, records: Address, value: str) -> None:
        self._writes.append(f"wire.send({self._several(piece, records)}, span, {value})")

    def receive(self, piece: Address) -> str:
        return self._read(f"wire.receive({self._array(piece)}, span)")

    def seal(self, piece: Address, header: Address, records: Address, scale: Address) -> None:
        self._writes.append(f"wire.seal({self._several(piece, header, records, scale)}, row, span, {BLOCK})")

    def gather(self, buffer: Address, header: Address, lookup: Address, starts: Address, vector: int) -> str:
        """One matrix from scaled pieces. `header` is where that of a piece at the buffer's start would be."""
        return self._read(f"wire.gather({self._several(buffer, header, lookup, starts)}, row, span, {vector})")

    def scatter(self, buffer: Address, lookup: Address, starts: Address, vector: int, value: str) -> None:
        self._writes.append(f"wire.scatter({self._several(buffer, lookup, starts)}, row, span, {value}, {vector})")

    def statements(self) -> list[str]:
        return [*(f"{name} = {value}" for value, name in self._reads.items()), *self._steps, *self._writes]

    def source(self) -> str:
        body = [
            f"row = table + {len(self.entries)} * tl.load(block_rows + tl.program_id(0))",
            f"span = lib.{self._span}(row, {self.block}, ALIGNED)",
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
