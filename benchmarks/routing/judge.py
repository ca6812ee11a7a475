"""Compares a routing with the roles that forward passes showed."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

import dmuon_fx as fx
from dmuon_fx.plan.labels import Routing
from dmuon_fx.plan.matrices import MatrixView, default_view
from dmuon_fx.transforms.labels import with_matrices

from .usage import is_matrix

FINDINGS = {
    "raises": "it takes Muon, and has no view",
    "misrouted": "a table, gain, router, depthwise filter, stem or head takes Muon",
    "misread": "its view gives other matrices than the model multiplies by",
    "transposed": "its view gives the right matrices, with inputs as rows",
    "unknown layout": "a hidden matrix takes AdamW, as its layout cannot be known",
    "left on AdamW": "a hidden matrix takes AdamW, as part of an embedding, stem, head or router",
}
MOST_FUSED = 3  # query, key and value are one matrix, though a model may multiply by each apart


def findings(routing: Routing, params: Mapping[str, Tensor], roles: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """`(finding, path)` for each parameter that is not routed and read as the model uses it."""
    with_any_layout = with_matrices(routing, fx.Batch())
    for path, param in params.items():
        role, matrices = roles.get(path, (None, []))
        if routing(path, param) == "adamw":
            if role == "hidden":
                yield "unknown layout" if with_any_layout(path, param) == "muon" else "left on AdamW", path
        elif (view := routing.view(path, param) or default_view(path, param.shape)) is None:
            yield "raises", path
        elif not is_matrix(param) or role in ("table", "depthwise", "router", "stem", "head"):
            yield "misrouted", path
        elif matrices:
            rows, cols = _matrix_shape(view, param.shape)
            if not any(cols == i and rows in range(o, MOST_FUSED * o + 1, o) for o, i in matrices):
                yield "transposed" if (cols, rows) in map(tuple, matrices) else "misread", path


@cache
def _matrix_shape(view: MatrixView, shape: torch.Size) -> tuple[int, int]:
    (block,) = view.blocks(shape)
    return block.rows, block.cols
