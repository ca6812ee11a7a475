"""Runs merged formulas over flat CPU tensors, a cache-sized slice at a time.

Each input crosses the memory bus once, the temporaries are a few reused buffers, and what depends only on scalars
is computed once. The operations are the rules' own, so the results are too.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.formula import Formula, Op, Value

# Elements for each thread: enough to hide the cost of a call, and few enough for the cache.
_SLICE = 1 << 16


def _convert(x: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    return x.to(dtype, copy=True) if out is None else out.copy_(x)


def _rsub(x: Tensor, other: Tensor | float, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    return torch.sub(other, x, alpha=alpha, out=out)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for names in (
        ("add", "sub", "mul", "div", "neg", "reciprocal", "addcmul", "addcdiv", "lerp", "pow", "sqrt", "rsqrt"),
        ("abs", "sign", "floor", "clamp", "clamp_min", "clamp_max", "minimum", "maximum"),
        ("where", "lt", "le", "gt", "ge", "exp", "expm1", "log", "log1p", "tanh", "sigmoid"),
    )
    for name in names
}
_FUNCTIONS.update(_to_copy=_convert, rsub=_rsub)


def can_slice(formula: Formula) -> bool:
    """Whether the formula is nothing but arithmetic on its own inputs."""
    return "captured" not in formula.inputs and all(
        op.name in _FUNCTIONS and op.kwargs.keys() <= {"alpha", "value", "dtype"} for op in formula.ops
    )


class _Call(NamedTuple):
    """`cells[result] = fn(*cells[args], **kwargs, out=cells[result])`"""

    fn: Callable[..., Tensor]
    args: list[int]
    kwargs: Mapping[str, Any]
    result: int


class PassBuilder:
    """Collects operations on named arrays and scalars, which all have `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.ops: list[Op] = []
        self.arrays: dict[Hashable, Value] = {}
        self.scalars: dict[Hashable, Value] = {}
        self.outputs: dict[Hashable, Value] = {}

    def array(self, name: Hashable) -> Value:
        return self.arrays.setdefault(name, Value(f"array {name}"))

    def scalar(self, name: Hashable) -> Value:
        return self.scalars.setdefault(name, Value(f"scalar {name}"))

    def op(
        self, name: str, *args: Any, kwargs: Mapping[str, Any] | None = None, of: torch.dtype | None = None
    ) -> Value:
        self.ops.append(Op(str(len(self.ops)), name, args, kwargs or {}, of or self.dtype))
        return Value(self.ops[-1].result)

    def copy(self, value: Value) -> Value:
        return self.op("_to_copy", value, kwargs={"dtype": self.dtype})

    def inline(self, formula: Formula, inputs: Mapping[str, Value]) -> dict[str, Value]:
        values = dict(inputs)
        for op in formula.ops:
            args = (values[arg.name] if isinstance(arg, Value) else arg for arg in op.args)
            kwargs = {"dtype": op.dtype} if op.name == "_to_copy" else op.kwargs
            values[op.result] = self.op(op.name, *args, kwargs=kwargs, of=op.dtype)
        other = {op.result for op in formula.ops if op.dtype != self.dtype}
        return {
            name: self.copy(values[x.name]) if x.name in other else values[x.name]
            for name, x in formula.outputs.items()
        }


class SlicedPass:
    """An output may be the same memory as the input of its name."""

    def __init__(self, builder: PassBuilder) -> None:
        self._dtype = builder.dtype
        self._blank: list[Any] = []
        self.arrays, self.scalars, self.outputs = (
            {name: self._cell() for name in names} for names in (builder.arrays, builder.scalars, builder.outputs)
        )
        self._once: list[_Call] = []
        self._each_slice: list[_Call] = []
        self._buffers: dict[int, torch.dtype] = {}
        self._schedule(builder)

    def _cell(self, constant: Any = None) -> int:
        self._blank.append(constant)
        return len(self._blank) - 1

    def _schedule(self, builder: PassBuilder) -> None:
        """Gives each value a cell. An output is computed in its place, unless the old contents are still needed."""
        last_use = {arg: i for i, op in enumerate(builder.ops) for arg in op.args if isinstance(arg, Value)}
        last_use |= dict.fromkeys(builder.outputs.values(), len(builder.ops))
        targets: dict[Value, Hashable] = {}
        late: dict[Hashable, Value] = {}
        computed = {Value(op.result): i for i, op in enumerate(builder.ops)}
        for name, value in builder.outputs.items():
            needed_until = last_use.get(builder.arrays[name], -1)
            if value in computed and value not in targets and needed_until <= computed[value]:
                targets[value] = name
            else:
                late[name] = value

        cells = {builder.arrays[name]: cell for name, cell in self.arrays.items()}
        scalars = {builder.scalars[name]: cell for name, cell in self.scalars.items()}
        buffers: dict[Value, torch.dtype] = {}
        free: dict[torch.dtype, list[int]] = {}
        for i, op in enumerate(builder.ops):
            known, result = cells | scalars, Value(op.result)
            args = [known[arg] if isinstance(arg, Value) else self._cell(arg) for arg in op.args]
            if not any(arg in cells for arg in op.args):
                scalars[result] = self._cell()
                self._once.append(_Call(_FUNCTIONS[op.name], args, op.kwargs, scalars[result]))
                continue
            for arg in op.args:
                if arg in buffers and last_use[arg] == i:
                    free.setdefault(buffers.pop(arg), []).append(cells[arg])
            if result in targets:
                cells[result] = self.outputs[targets[result]]
            else:
                cells[result] = free[op.dtype].pop() if free.get(op.dtype) else self._buffer(op.dtype)
                buffers[result] = op.dtype
            self._each_slice.append(_Call(_FUNCTIONS[op.name], args, op.kwargs, cells[result]))

        # An input that is also an output, such as the old state, is saved before any of these is written.
        cells |= {x: self._copy(cells[x], self._buffer(self._dtype)) for x in late.values() if x not in computed}
        for name, value in late.items():
            self._copy(cells[value], self.outputs[name])

    def _buffer(self, dtype: torch.dtype) -> int:
        cell = self._cell()
        self._buffers[cell] = dtype
        return cell

    def _copy(self, source: int, target: int) -> int:
        self._each_slice.append(_Call(_convert, [source], {"dtype": self._dtype}, target))
        return target

    def bind(self, scalars: Mapping[Hashable, Tensor]) -> list[Any]:
        """The cells, with everything that depends only on these scalars."""
        cells = self._blank.copy()
        for name, cell in self.scalars.items():
            cells[cell] = scalars[name]
        _call_each(self._once, cells)
        return cells

    def run(self, bound: list[Any], arrays: Mapping[Hashable, Tensor], outputs: Mapping[Hashable, Tensor]) -> None:
        """All tensors are 1-D and equally long, and may have any floating-point dtype."""
        cells, dtype, step = bound.copy(), self._dtype, _SLICE * torch.get_num_threads()
        tensors = [*map(arrays.__getitem__, self.arrays), *map(outputs.__getitem__, self.outputs)]
        rounds = zip(*(x.split(step) for x in tensors), strict=True) if tensors[0].numel() > step else [tuple(tensors)]
        length = 0
        for slices in rounds:
            if length != slices[0].numel():
                length = slices[0].numel()
                for cell, kind in self._buffers.items():
                    cells[cell] = torch.empty(length, dtype=kind, device="cpu")
            written = list(zip(self.outputs.values(), slices[len(self.arrays) :], strict=True))
            for cell, x in zip(self.arrays.values(), slices, strict=False):
                cells[cell] = x if x.dtype == dtype else x.to(dtype)
            for cell, x in written:
                cells[cell] = x if x.dtype == dtype else None
            _call_each(self._each_slice, cells)
            for cell, x in written:
                if x.dtype != dtype:
                    x.copy_(cells[cell])


def _call_each(calls: list[_Call], cells: list[Any]) -> None:
    read = cells.__getitem__
    for fn, args, kwargs, result in calls:
        cells[result] = fn(*map(read, args), **kwargs, out=cells[result])
