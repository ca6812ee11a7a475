"""Adds updates to parameters."""

from typing import Any

import torch
from torch import Tensor

from ..sharding.dtensor import any_dtensor, place_like, spec_of, unwrap, wrap
from .modes import compilable, is_plain
from .recent import Recent
from .signature import Signature
from .tree import PyTree, describe, flatten, leaf_paths, match

_orders: Recent[list[int]] = Recent(32)


@compilable
def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """New parameters: `params + updates`, rounded once to each parameter's dtype. A None update keeps its leaf."""
    values, tree, moved, steps = _pair(params, updates)
    old = [values[i] for i in moved]
    batched = old and is_plain([*old, *steps])
    specs = list(map(spec_of, old)) if batched and any_dtensor(old) else None
    if specs:
        old, steps = unwrap(old), unwrap(steps)
    new = torch._foreach_add(old, steps) if batched else [p + u for p, u in zip(old, steps, strict=True)]
    new = [value if value.dtype == p.dtype else value.to(p.dtype) for value, p in zip(new, old, strict=True)]
    for i, value in zip(moved, wrap(new, specs) if specs else new, strict=True):
        values[i] = value
    return tree.unflatten(values)


@torch.no_grad()
@compilable
def apply_updates_(params: PyTree, updates: PyTree) -> None:
    """Add `updates` to `params` in place, as modules and FSDP2 need."""
    values, _, moved, steps = _pair(params, updates)
    if moved and is_plain(()):
        torch._foreach_add_(unwrap([values[i] for i in moved]), unwrap(steps))
    else:
        for i, update in zip(moved, steps, strict=True):
            values[i].add_(update)


def _pair(params: PyTree, updates: PyTree) -> tuple[list[Any], Any, list[int], list[Tensor]]:
    (values, tree), (steps, step_tree) = flatten(params), flatten(updates)

    signature = Signature([*values, *steps])

    def check() -> list[int]:
        paths = leaf_paths(tree)
        describe("params", paths, values)
        order = match("updates", leaf_paths(step_tree), steps, paths, values)
        signature.seal()
        return order

    order = _orders.get((tree, step_tree, signature), check)
    moved = [i for i, j in enumerate(order) if steps[j] is not None]
    steps = [steps[order[i]] for i in moved]
    if any_dtensor(steps):
        steps = [place_like(step, spec_of(values[i])) for i, step in zip(moved, steps, strict=True)]
    return values, tree, moved, steps
