"""Passes over memory: the statements of a `Pointwise` as a vector loop, and squared norms.

A pass has a table with one row for each stretch of memory. Its work items are all the rows' elements, end to end.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
import torch

from .code import (
    BFLOAT16,
    BOOL,
    BYTE,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Code,
    Operand,
    Type,
    Value,
    Variable,
    size_of,
)
from .jit import address_of, compiled, launch

FLOATS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32, torch.float64: FLOAT64}

_LANES = 16
# Fewer elements than this are not worth waking another thread for.
_GRAIN = 1 << 15
# A norm is summed in stretches of this length, so that it does not depend on the number of threads.
STRETCH = 1 << 16

_Span = tuple[Value, Value | None]


class Loop:
    """Rows of one width, from entry `first` of a table on. Each starts with its first item and its size."""

    def __init__(self, kernel: int, first: int, width: int, sizes: Sequence[int]) -> None:
        self._kernel, self._first, self._width = kernel, first, width
        self._rows, self._items = len(sizes), sum(sizes)

    def __call__(self, tables: np.ndarray, arena: int) -> None:
        """Runs once on each row of `tables`."""
        layout = (address_of(tables) + 8 * self._first, tables.strides[0], 8 * self._width, self._rows, self._items)
        launch(self._kernel, len(tables) * self._items, _GRAIN, *layout)


def elementwise_kernel(statements: tuple[str, ...], streams: bool) -> int:
    """If it `streams`, its results bypass the caches."""
    return compiled(_elementwise, statements, streams)


def norm_kernel(dtype: torch.dtype) -> int:
    """Its rows go on with the address of the values and that of their float64 sum of squares."""
    return compiled(_norms, FLOATS[dtype])


def _stretches(code: Code) -> Iterator[tuple[Value, Value, Value]]:
    """Each row that has some of this thread's items, with the first of them and their end."""
    tables, table_bytes, row_bytes, rows, items = code.record(code.arguments, 5)
    for table in code.range(code.begin // items, (code.end + items - 1) // items):
        for i in code.range(0, rows):
            row = tables + table * table_bytes + i * row_bytes
            start, size = code.record(row, 2)
            start += table * items
            # Threads part a row between whole vectors.
            first, end = (
                code.where(x < size, code.call("smax", x, 0) & -_LANES, size)
                for x in (code.begin - start, code.end - start)
            )
            with code.when(first < end):
                yield row, first, end


def _norms(code: Code, kind: Type) -> None:
    for row, first, _ in _stretches(code):
        with code.when(first == 0):
            size, values, total = code.record(row + 8, 3)
            code.store(total, sum_of_squares(code, values, size, kind))


def sum_of_squares(code: Code, values: Value, size: Value, kind: Type) -> Value:
    """In float64, which holds the square of any narrower number."""
    sums = Variable(code.value(0, FLOAT64, 2 * _LANES))
    for index, mask in code.vectors(0, size, 2 * _LANES):
        x = code.load(values + index * size_of(kind), kind, 2 * _LANES, mask).to(FLOAT64)
        sums.value = code.call("fmuladd", x, x, sums.value)
    total = sums.value
    while half := total.lanes // 2:
        total = total.shuffle(total, range(half)) + total.shuffle(total, range(half, 2 * half))
    return total.lane(0)


def _elementwise(code: Code, statements: tuple[str, ...], streams: bool) -> None:
    # What does not depend on the elements is computed once for each row.
    once: list[CodeType] = []
    each: list[CodeType] = []
    varying = {"span"}
    for statement in statements:
        program = compile(statement, "<dmuon_fx pass>", "exec")
        varies = not varying.isdisjoint(program.co_names)
        (each if varies else once).append(program)
        varying |= {statement.partition(" = ")[0]} if varies else set()
    library = _Library(code, streams)
    for row, first, end in _stretches(code):
        library.row = row
        scope: dict[str, Any] = {"tl": library, "lib": library, "row": 0, "ALIGNED": False}
        for program in once:
            exec(program, scope)
        for scope["span"] in code.vectors(first, end, _LANES):
            for program in each:
                exec(program, scope)
    if streams:
        code.fence()


class _Library:
    """The names that a row's statements call, as `triton.language` and `pass_library` have them for a GPU."""

    int8, int64, bfloat16, float16, float32, float64 = BYTE, INT64, BFLOAT16, FLOAT16, FLOAT32, FLOAT64
    row: Value

    def __init__(self, code: Code, streams: bool) -> None:
        self.code, self.where, self._streams = code, code.where, streams
        self.abs, self.fma = partial(code.call, "fabs"), partial(code.call, "fmuladd")
        self.power = partial(code.call_library, "powf")
        for name in ("sqrt", "floor", "ceil"):
            setattr(self, name, partial(code.call, name))
        for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh", "erf"):
            setattr(self, name, partial(code.call_library, f"{name}f"))

    def _entry(self, column: int) -> Value:
        return self.code.load(self.row + 8 * column, INT64)

    def load(self, column: int, span: _Span, kind: Type, aligned: bool) -> Value:
        return self.code.load(self._entry(column) + span[0] * size_of(kind), kind, _LANES, span[1])

    def store(self, column: int, span: _Span, value: Value, kind: Type, aligned: bool) -> None:
        value = self.code.value(value.to(kind), kind, _LANES)
        address, mask = self._entry(column) + span[0] * size_of(kind), span[1]
        if self._streams and mask is None:
            self.code.stream(address, value)
        else:
            self.code.store(address, value, mask)

    def scalar(self, column: int, kind: Type) -> Value:
        return self.code.load(self._entry(column), kind)

    def constant(self, column: int) -> Value:
        return self._entry(column).cast("trunc", INT32).cast("bitcast", FLOAT32)

    def line_scale(self, values: int, offset: int, width: int, span: _Span) -> Value:
        return self._gather(values, self._quotient(offset, width, span), FLOAT32, span)

    def line_lookup(self, values: int, table: int, offset: int, period: int, inner: int, span: _Span) -> Value:
        elements = self._entry(offset) + span[0] + self.code.indices(_LANES, INT64)
        outer = self._quotient(offset, period, span) - self._quotient(offset, inner, span)
        return self._gather(
            values, self._gather(table, outer * self._entry(inner) + elements, INT64, span), FLOAT32, span
        )

    def _quotient(self, offset: int, divisor: int, span: _Span) -> Value:
        """Of each element's place. Vectors divide only as floats."""
        elements = (self._entry(offset) + span[0]).to(FLOAT64) + self.code.indices(_LANES, FLOAT64)
        return (elements / self._entry(divisor).to(FLOAT64)).to(INT64)

    def _gather(self, column: int, indices: Value, kind: Type, span: _Span) -> Value:
        mask = self.code.value(1, BOOL, _LANES) if span[1] is None else span[1]
        return self.code.load(self._entry(column) + size_of(kind) * indices, kind, _LANES, mask)

    def zeros_like(self, x: Value) -> Value:
        return self.code.value(0, x.kind)

    def maximum(self, a: Value, b: Operand) -> Value:
        return self.where((a > b) | (a != a), a, b)

    def minimum(self, a: Value, b: Operand) -> Value:
        return self.where((a < b) | (a != a), a, b)

    def rsqrt(self, x: Value) -> Value:
        return 1 / self.code.call("sqrt", x)

    def sigmoid(self, x: Value) -> Value:
        return 1 / (1 + self.code.call_library("expf", -x))

    def sign(self, x: Value) -> Value:
        return (x > 0).to(FLOAT32) - (x < 0).to(FLOAT32)

    def lerp(self, a: Value, b: Value, weight: Value) -> Value:
        return self.where(self.abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight))
