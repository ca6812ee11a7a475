"""Straight-line elementwise programs: what a traced rule is, and what a kernel is generated from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch


@dataclass(frozen=True)
class Value:
    """An input or an earlier operation's result, by name."""

    name: str


@dataclass(frozen=True)
class Op:
    """`result = aten.<name>(*args, **kwargs)`; each argument is a `Value` or a Python constant."""

    result: str
    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True, eq=False)
class Formula:
    ops: tuple[Op, ...]
    outputs: Mapping[str, Value]

    @cached_property
    def inputs(self) -> frozenset[str]:
        used = [*self.outputs.values(), *(arg for op in self.ops for arg in (*op.args, *op.kwargs.values()))]
        return frozenset(arg.name for arg in used if isinstance(arg, Value)) - {op.result for op in self.ops}

    def factors(self, output: str) -> tuple[Value, ...]:
        """An output as the two factors of its last operation, or else as itself. A sum multiplies them unrounded."""
        value = self.outputs[output]
        op = next((op for op in self.ops if op.result == value.name), None)
        if op and op.name == "mul" and all(isinstance(arg, Value) for arg in op.args):
            return op.args
        return (op.args[0],) * 2 if op and op.name == "pow" and op.args[1] == 2 else (value,)

    @cached_property
    def scaling(self) -> tuple[float, tuple[str, ...]] | None:
        """If all that it does is to multiply the update: by which constant, and by which further inputs."""
        products: dict[str, tuple[float, tuple[str, ...]]] = {name: (1.0, (name,)) for name in self.inputs}
        for op in self.ops:
            if op.name not in ("mul", "neg") or op.dtype != torch.float32:
                return None
            parts = [products[x.name] if isinstance(x, Value) else (x, ()) for x in op.args]
            constant = math.prod(x for x, _ in parts) * (-1 if op.name == "neg" else 1)
            products[op.result] = constant, sum((names for _, names in parts), ())
        constant, names = products[self.outputs["update"].name]
        is_all = len(self.outputs) == names.count("update") == 1 and self.inputs == set(names)
        return (constant, tuple(name for name in names if name != "update")) if is_all else None

    def squared_input(self, output: str) -> str | None:
        """The input whose square this output is, if any."""
        first, *others = self.factors(output)
        return first.name if others == [first] and first.name in self.inputs else None
