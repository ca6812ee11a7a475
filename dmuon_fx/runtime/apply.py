"""Adds updates to parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from optree import PyTreeSpec
from torch import Tensor
from torch.autograd.graph import increment_version

from ..backends.step import cast
from ..cache import AddressedList, LruCache
from ..modes import is_plain, is_traced, is_transformed
from ..plan.tree import PyTree, flatten, leaf_paths
from ..selection import Selection
from ..sharding.dtensor import any_dtensor, place_like, spec_of, specs_of, unwrap, wrap
from .checks import describe, extents_of, match
from .compile import compilable
from .dispatch import kernels_for
from .memory import InPlaceCheck, check_writable, fallback_reason
from .signature import Signature


class _Pairing(NamedTuple):
    """Where the parameters that move, and their updates, sit in the flattened trees."""

    params: Selection
    updates: Selection
    paths: list[str]
    distributed: bool
    adders: LruCache["_Adder"]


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
        shards, steps = (unwrap(old), unwrap(steps)) if pairing.distributed else (old, steps)
        _add(pairing, shards, steps, in_place=True)
        if pairing.distributed:  # autograd watches a DTensor's own version, not its shard's
            increment_version(old)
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
        return _Pairing(
            Selection(moved),
            Selection(order[i] for i in moved),
            [paths[i] for i in moved],
            any_dtensor(steps),
            LruCache(4),
        )

    pairing = _pairings.get((tree, step_tree, signature), check)
    old, steps = AddressedList(pairing.params.take(values)), AddressedList(pairing.updates.take(steps))
    if pairing.distributed:
        steps = [place_like(step, spec_of(p)) for p, step in zip(old, steps, strict=True)]
    return pairing, old, steps


def _add(pairing: _Pairing, old: list[Tensor], steps: list[Tensor], in_place: bool) -> list[Tensor]:
    kernels = kernels_for(old[0].device)
    adder = pairing.adders.get((kernels, in_place), lambda: _Adder(kernels, pairing.paths, old, steps, in_place))
    return adder(old, steps)


class _Adder:
    """Checks the memory of plain tensors of one form, and adds them."""

    def __init__(self, kernels: Any, paths: list[str], old: list[Tensor], steps: list[Tensor], in_place: bool) -> None:
        params = {i: (f"params leaf {path!r}", old[i]) for i, path in enumerate(paths)}
        updates = {i: (f"updates leaf {path!r}", steps[i]) for i, path in enumerate(paths)}
        for name, param in params.values() if in_place else ():
            check_writable(name, param)
        self._params, self._updates = extents_of(params), extents_of(updates)
        self._in_place = InPlaceCheck([self._params], self._updates) if in_place else None
        self._add: Callable[[Any, Any], Any] = torch._foreach_add_ if in_place else _add_with_torch
        if kernels and not any(map(fallback_reason, (*old, *steps))):
            from ..backends.gpu.apply import Addition, can_add

            if can_add(old, steps):
                self._add = Addition(kernels, old, steps, in_place)

    def __call__(self, old: list[Tensor], steps: list[Tensor]) -> list[Tensor]:
        if self._in_place:
            self._in_place([old], steps).protect(steps)
        else:
            self._params.locate(old)
            self._updates.locate(steps)
        return self._add(old, steps)  # type: ignore[no-any-return]


def _add_with_torch(old: list[Tensor], steps: list[Tensor]) -> list[Tensor]:
    return [cast(new, p.dtype) for new, p in zip(torch._foreach_add(old, steps), old, strict=True)]
