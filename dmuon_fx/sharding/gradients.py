"""Brings gradients to their parameters' placements, whichever ranks have them, and checks that replicas' are alike."""

from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..plan.layout import Layout, RankGroup
from ..plan.tree import Leaf
from .dtensor import Spec, pending_sum, place_like, placed_alike, specs_of, sum_partials_, unwrap
from .group import all_reduce_max_

type Arrival = list[int] | str | Literal[False] | None
"""How a gradient differs from its parameter: the mesh dimensions to sum it over, as bits, and a divisor; or else its
placements, if it takes more than a sum; or None if it is missing, and False if its parameter is frozen too."""

_IN_PLACE: Arrival = [0, 1]
_SAMPLES = 64
# The share of the plain gradients' squared norm by which replicas may differ. Rounding stays far below it.
_MOST_DIFFERENCE = 1e-2


class Arrivals:
    """Finds the leaves whose gradients are not simply placed as their parameters are."""

    def __init__(self, params: list[Spec]) -> None:
        self._params = params
        self._in_place = params
        """Specs that are known to be placed so. They are usually the very objects, which compare at no cost."""

    def of(self, grads: Sequence[Any], params: Sequence[Any] | None) -> dict[int, Arrival]:
        specs = specs_of(grads)
        if all(map(is_, specs, self._in_place)) and type(None) not in set(map(type, grads)):
            return {}
        found: dict[int, Arrival] = {}
        for i, (grad, has, wants) in enumerate(zip(grads, specs, self._params, strict=True)):
            if grad is None:
                is_frozen = params and isinstance(params[i], torch.nn.Parameter) and not params[i].requires_grad
                found[i] = False if is_frozen else None
            elif not placed_alike(has, wants):
                pending = pending_sum(has, wants)
                found[i] = list(pending) if pending else str(has.placements)
        if not (found := {i: arrival for i, arrival in found.items() if arrival != _IN_PLACE}):
            self._in_place = specs
        return found


def reconcile(
    leaf: Leaf, arrivals: Mapping[int, Mapping[int, Arrival]], replicated: bool, overwritten: bool
) -> Arrival:
    """How the ranks that have the leaf's gradient got it, or None if none has. The others will take it as zero.

    `arrivals` has each rank's. `replicated` says that a leaf without a layout must be the same on all ranks too.
    """
    by_rank = {rank: own.get(leaf.index, _IN_PLACE) for rank, own in arrivals.items()}
    ranks = layout.mesh_ranks if (layout := leaf.layout) else tuple(by_rank)
    if layout and not any(by_rank[rank] for rank in ranks):  # ranks outside its mesh may hold a copy
        ranks, layout, replicated = tuple(by_rank), None, True
    if not (has := [rank for rank in ranks if by_rank[rank]]):
        return None
    arrival, where = by_rank[has[0]], f"grads leaf {leaf.path!r}"
    for rank in (rank for rank in has if by_rank[rank] != arrival):
        raise ValueError(f"{where} has different placements on ranks {has[0]} and {rank}. Give it the same on all.")
    if len(has) == len(ranks):
        return arrival
    for rank in (rank for rank in ranks if by_rank[rank] is False):
        raise ValueError(f"{where} is frozen on rank {rank}, but not on rank {has[0]}. Freeze it on all ranks or none.")
    where += f" is None on some ranks, such as {next(x for x in ranks if x not in has)}, but not on rank {has[0]}"
    if overwritten:
        cause = "update_ has nowhere to write its update there"
    elif not isinstance(arrival, list):
        cause = f"it cannot be redistributed from {arrival}"
    elif _replicas_differ(layout, np.isin(ranks, has), arrival[0]) if layout else replicated:
        cause = "its replicas would drift apart"
    else:
        return arrival
    raise ValueError(f"{where}, so {cause}. Pass it on every rank or on none; replicas need the same gradient.")


def _replicas_differ(layout: Layout, has: np.ndarray, summed: int) -> bool:
    has = has.reshape(layout.mesh_shape)
    copies = [axis for axis in range(has.ndim) if axis not in layout.cut_axes and not summed >> axis & 1]
    return any((has != has.take([0], axis)).any() for axis in copies)


def place_gradients_(
    local: list[Any],
    leaves: Sequence[Leaf],
    grads: Sequence[Any],
    params: Sequence[Spec],
    arrivals: Mapping[int, Arrival],
) -> None:
    """Replaces those of the gradients' `local` shards that lie otherwise. Ranks must agree on the arrivals."""
    sums = {}
    for i, arrival in sorted(arrivals.items()):
        leaf = leaves[i]
        if isinstance(arrival, str):
            (local[i],) = unwrap([place_like(grads[i].to(leaf.device), params[i])])
        elif arrival:
            if local[i] is None:
                local[i] = torch.zeros(leaf.local_shape, dtype=leaf.dtype, device=leaf.device)
            if arrival[0]:  # in a copy, since the caller's gradient must stay as it is
                local[i], sums[i] = local[i].to(leaf.device, leaf.work_dtype).contiguous() / arrival[1], arrival[0]
    sum_partials_([local[i] for i in sums], [params[i] for i in sums], list(sums.values()))


def check_replicas(
    leaves: Sequence[Leaf], grads: Sequence[Any], groups: Sequence[RankGroup], device: torch.device
) -> None:
    """Raises on all the groups' ranks if samples of these plain leaves' gradients differ by more than rounding."""
    leaves = [leaf for leaf in leaves if leaf.shape.numel()]
    if not leaves:
        return
    samples = torch.stack([_sample(grads[leaf.index], device) for leaf in leaves])
    extremes = torch.stack([samples, -samples])
    for group in groups:
        all_reduce_max_(group, extremes)
    highs, negated_lows = extremes.cpu()
    sizes = torch.tensor([leaf.shape.numel() for leaf in leaves], device="cpu")
    distances = (highs + negated_lows).square().mean(1) * sizes
    if distances.sum() > _MOST_DIFFERENCE * (torch.maximum(highs, negated_lows).square().mean(1) * sizes).sum():
        raise ValueError(
            f"grads leaf {leaves[int(distances.argmax())].path!r} is a plain tensor, which must be the same on all "
            "ranks, but it differs between them. Average its gradient over the ranks first. If each rank has its own, "
            "as with local experts, make it a DTensor: DTensor.from_local(tensor, mesh, [Shard(0)])."
        )


def _sample(grad: Tensor | None, device: torch.device) -> Tensor:
    """A value that is not finite becomes infinite, so that no comparison holds and the guard can skip the step."""
    if grad is None:
        return torch.zeros(_SAMPLES, dtype=torch.float64, device=device)
    places = torch.linspace(0, grad.numel() - 1, _SAMPLES, dtype=torch.float64, device=grad.device).long()
    return grad.take(places).to(device, torch.float64).nan_to_num(torch.inf, torch.inf, torch.inf)
