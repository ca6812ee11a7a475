"""Adds updates to parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from optree import PyTreeSpec
from torch import Tensor

from ..backends.step import cast
from ..cache import LruCache
from ..modes import is_plain, is_traced, is_transformed
from ..plan.tree import PyTree, flatten, leaf_paths
from ..selection import Selection
from ..sharding.dtensor import any_dtensor, place_like, spec_of, specs_of, unwrap, wrap
from .checks import describe, match
from .compile import compilable
from .dispatch import kernels_for
from .signature import Signature

_Add = Callable[[Any, Any], Any]


class _Pairing(NamedTuple):
    """Where the parameters that move, and their updates, sit in the flattened trees."""

    params: Selection
    updates: Selection
    distributed: bool
    adders: LruCache[_Add]


_pairings: LruCache[_Pairing] = LruCache(32)


@compilable
def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """New parameters: `params + updates`, rounded once to each parameter's dtype. A None update keeps its leaf."""
    values, tree = flatten(params)
    pairing, old, steps = _pair(values, tree, updates)
    if old and is_traced() and not is_transformed():  # the compiler makes one kernel of this
        new = _add_with_torch(old, steps)
    elif not old or not is_plain([*old, *steps]):
        new = [cast(p + u, p.dtype) for p, u in zip(old, steps, strict=True)]
    elif pairing.distributed:
        new = wrap(_add(pairing, unwrap(old), unwrap(steps), in_place=False), specs_of(old))
    else:
        new = _add(pairing, old, steps, in_place=False)
    pairing.params.put(values, new)
    return tree.unflatten(values)


@torch.no_grad()
@compilable
def apply_updates_(params: PyTree, updates: PyTree) -> None:
    """Add `updates` to `params` in place, as modules and FSDP2 need."""
    pairing, old, steps = _pair(*flatten(params), updates)
    if old and is_plain(()):
        old, steps = (unwrap(old), unwrap(steps)) if pairing.distributed else (old, steps)
        _add(pairing, old, steps, in_place=True)
    else:
        for p, u in zip(old, steps, strict=True):
            p.add_(u)


def _pair(values: list[Any], tree: PyTreeSpec, updates: PyTree) -> tuple[_Pairing, list[Tensor], list[Tensor]]:
    steps, step_tree = flatten(updates)
    signature = Signature([*values, *steps])

    def check() -> _Pairing:
        paths = leaf_paths(tree)
        describe("params", paths, values)
        order = match("updates", leaf_paths(step_tree), steps, paths, values)
        moved = [i for i, j in enumerate(order) if steps[j] is not None]
        signature.seal()
        return _Pairing(Selection(moved), Selection(order[i] for i in moved), any_dtensor(steps), LruCache(4))

    pairing = _pairings.get((tree, step_tree, signature), check)
    old, steps = list(pairing.params.take(values)), list(pairing.updates.take(steps))
    if pairing.distributed:
        steps = [place_like(step, spec_of(p)) for p, step in zip(old, steps, strict=True)]
    return pairing, old, steps


def _add(pairing: _Pairing, old: list[Tensor], steps: list[Tensor], in_place: bool) -> list[Tensor]:
    kernels = kernels_for(old[0].device)

    def prepare() -> _Add:
        if kernels:
            from ..backends.gpu.apply import Addition, can_add

            if can_add(old, steps):
                return Addition(kernels, old, steps, in_place)
        return torch._foreach_add_ if in_place else _add_with_torch

    return pairing.adders.get((kernels, in_place), prepare)(old, steps)


def _add_with_torch(old: list[Tensor], steps: list[Tensor]) -> list[Tensor]:
    return [cast(new, p.dtype) for new, p in zip(torch._foreach_add(old, steps), old, strict=True)]
