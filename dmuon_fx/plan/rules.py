"""Traces each elementwise rule once for each kind of leaf. A reduction's terms and apply are such rules too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..kernels.pointwise.formula import Formula
from .stages import Elementwise, LeafView, Reduction, Sums, Tensors
from .trace import Trace, trace
from .tree import Leaf


@dataclass(frozen=True, kw_only=True)
class Terms(Elementwise):
    """Passes the update on, and returns a reduction's terms in place of state."""

    @classmethod
    def of(cls, stage: Reduction) -> "Terms":
        return cls(name=stage.name, rule=partial(_terms, stage), derive=_no_keywords)


@dataclass(frozen=True, kw_only=True)
class Apply(Elementwise):
    """Gets a reduction's coefficients as its keywords."""

    reduction: Reduction

    @classmethod
    def of(cls, stage: Reduction) -> "Apply":
        return cls(name=stage.name, rule=partial(_apply, stage), derive=_no_keywords, reduction=stage)


def _terms(stage: Reduction, update: Tensor, state: Tensors, leaf: LeafView) -> tuple[Tensor, Tensors]:
    return update, stage.terms(update, leaf)


def _apply(
    stage: Reduction, update: Tensor, state: Tensors, leaf: LeafView, /, **coefficients: Tensor
) -> tuple[Tensor, Tensors]:
    return stage.apply(update, leaf, **coefficients), state


def _no_keywords(**hyper: Any) -> Tensors:
    return {}


class Formulas:
    """A formula's inputs are update, param, count, state.<slot>, hyper.<name> and coefficient.<name>.

    Its outputs are update, state.<slot> and term.<name>.
    """

    def __init__(self) -> None:
        self._traces: dict[tuple[object, ...], Trace] = {}

    def get(self, position: int, stage: Elementwise, leaf: Leaf, matrix_shape: tuple[int, int] | None) -> Formula:
        any_shape = (position, type(stage), leaf.dtype, leaf.device)
        this_shape = (*any_shape, leaf.shape, matrix_shape)
        found = self._traces.get(any_shape) or self._traces.get(this_shape) or _trace(stage, leaf, matrix_shape)
        self._traces[this_shape if found.reads_shape else any_shape] = found
        return found.formula


def _trace(stage: Elementwise, leaf: Leaf, matrix_shape: tuple[int, int] | None) -> Trace:
    kind, form = "elementwise stage", "rule(update, state, leaf, **keywords)"
    keywords = {name: f"hyper.{name}" for name in stage.keywords(dict.fromkeys(stage.hyper_names, 0.5))}
    sliced = dict.fromkeys(keywords.values(), False) | {f"state.{name}": True for name in stage.state}
    if isinstance(stage, Apply):
        kind, form = "the apply of stage", "apply(update, leaf, **coefficients)"
        keywords = {name: f"coefficient.{name}" for name in stage.reduction.applied}
        sliced = dict.fromkeys(keywords.values(), stage.reduction.over != "leaf")
    elif isinstance(stage, Terms):
        kind, form = "the terms of stage", "terms(update, leaf)"
    where = f"{kind} {stage.name!r}, on leaf {leaf.path!r},"

    def rule(inputs: Tensors, view: LeafView) -> dict[str, Tensor]:
        state = {name: inputs[f"state.{name}"] for name in stage.state}
        result = stage.rule(
            inputs["update"], state, view, **{k: inputs[x] for k, x in keywords.items()}, **stage.options
        )
        if isinstance(stage, Terms):
            if not isinstance(result[1], Mapping):
                raise ValueError(f"{where} must be a dict from names to tensors.")
            return {"update": result[0]} | {f"term.{name}": value for name, value in result[1].items()}
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not (is_pair and isinstance(result[1], Mapping) and set(result[1]) == set(stage.state)):
            keys = list(stage.state)
            raise ValueError(f"{where} must return (update, state), where state is a dict with the keys {keys}.")
        return {"update": result[0]} | {f"state.{name}": result[1][name] for name in stage.state}

    return trace(rule, sliced, leaf, matrix_shape, where, form)


_LINES = ("row", "column", "long side")

# Stands in a trace for a sum over each matrix, which a kernel takes over its block.
torch.library.define("dmuon_fx::matrix_total", "(Tensor values) -> Tensor", tags=(torch.Tag.pointwise,))
torch.library.impl("dmuon_fx::matrix_total", "default", torch.clone)


class _TracedSums(Sums):
    def matrix_total(self, values: Tensor) -> Tensor:
        return torch.ops.dmuon_fx.matrix_total(values)


def trace_rule(stage: Reduction, terms: Sequence[str], names: Sequence[str]) -> Formula:
    """In float64. Its inputs are sums.<term>, size, state.<field> and hyper.<name>.

    Its outputs are coefficient.<name> and state.<field>.
    """

    def rule(inputs: Tensors, view: LeafView) -> dict[str, Tensor]:
        sums = (_TracedSums if stage.over in _LINES else Sums)(
            {name: inputs[f"sums.{name}"] for name in terms}, inputs["size"], names
        )
        state = {name: inputs[f"state.{name}"] for name in stage.state}
        keywords = {name: inputs[f"hyper.{name}"] for name in stage.hyper_names}
        coefficients, new = stage.rule(sums, state, **keywords)
        return {f"coefficient.{k}": x for k, x in coefficients.items()} | {f"state.{k}": x for k, x in new.items()}

    sliced = dict.fromkeys(["size", *(f"sums.{x}" for x in terms), *(f"state.{x}" for x in stage.state)], True)
    sliced |= {f"hyper.{name}": False for name in stage.hyper_names}
    wide = Leaf(0, "", torch.Size(), torch.float64, torch.device("cpu"))
    where = f"the rule of stage {stage.name!r}, which has traced=True,"
    return trace(rule, sliced, wide, None, where, "rule(sums, state, **keywords)").formula
