"""Straight-line elementwise programs: what a traced rule is, and what a kernel is generated from."""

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
