"""Into and out of DTensors.

A DTensor operation costs tens of microseconds, so a step reads `_local_tensor` and `_spec` directly. DTensor's module
is imported only once one has been seen.
"""

import copy
import math
from collections.abc import Sequence
from itertools import accumulate, repeat
from operator import mul
from typing import Any

import torch
from torch import Tensor

from ..plan.layout import Layout
from .group import all_reduce_, group_of_mesh

type Spec = Any
"""A DTensor's mesh, placements, global shape and stride. None stands for a plain tensor."""


def any_dtensor(values: Sequence[Any]) -> bool:
    return any(hasattr(kind, "_spec") for kind in set(map(type, values)))


def spec_of(value: Any) -> Spec:
    return getattr(value, "_spec", None)


def specs_of(values: Sequence[Any]) -> list[Spec]:
    return list(map(getattr, values, repeat("_spec"), repeat(None)))


def spell(spec: Spec) -> str:
    return "a plain tensor" if spec is None else f"a DTensor with {spec.placements} on {spec.mesh}"


def on_same_mesh(a: Spec, b: Spec) -> bool:
    return a is b or (a is not None and b is not None and a.mesh == b.mesh)


def placed_alike(a: Spec, b: Spec) -> bool:
    return a is b or (on_same_mesh(a, b) and a.placements == b.placements)


def with_dtype(spec: Spec, dtype: torch.dtype) -> Spec:
    if spec is not None and spec.tensor_meta.dtype != dtype:
        spec = copy.copy(spec)
        spec.tensor_meta = spec.tensor_meta._replace(dtype=dtype)
    return spec


def unwrap(values: Sequence[Any]) -> list[Any]:
    """Each DTensor's local tensor, and other values as they are."""
    shards: list[Any] = list(map(getattr, values, repeat("_local_tensor"), values))
    if any(hasattr(kind, "wait") for kind in set(map(type, shards))):  # the result of an asynchronous collective
        shards = [shard.wait() if hasattr(shard, "wait") else shard for shard in shards]
    return shards


def wrap(shards: Sequence[Any], specs: Sequence[Spec]) -> list[Any]:
    from torch.distributed.tensor import DTensor

    return [
        shard if spec is None or shard is None else DTensor(shard, spec, requires_grad=False)
        for shard, spec in zip(shards, specs, strict=True)
    ]


def place_like(value: Any, spec: Spec) -> Any:
    """`value` with these placements. It issues collectives if a DTensor has others. A plain tensor is whole."""
    if placed_alike(spec_of(value), spec):
        return value
    if spec_of(value) is None:
        from torch.distributed.tensor import DTensor

        value = DTensor.from_local(value, spec.mesh)
    return value.full_tensor() if spec is None else value.redistribute(spec.mesh, spec.placements)


def layout_of(where: str, value: Any, known: dict[Any, Layout | None]) -> Layout | None:
    """None for a tensor that no other rank shares. Tensors that lie alike share one layout through `known`."""
    spec = spec_of(value)
    if spec is None:
        return None
    key = (spec.mesh, spec.placements, value.shape)
    if key not in known:
        known[key] = _layout(where, spec, tuple(value.shape))
    layout = known[key]
    expected, found = layout.local_shape if layout else tuple(value.shape), tuple(value._local_tensor.shape)
    if found != expected:
        raise ValueError(
            f"{where} has a local shard of shape {found}, but its shape {tuple(value.shape)} and placements "
            f"{spec.placements} give this rank {expected}. Pass shape= and stride= to DTensor.from_local."
        )
    return layout


def _layout(where: str, spec: Spec, shape: tuple[int, ...]) -> Layout | None:
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

    mesh = spec.mesh
    if mesh.get_coordinate() is None:
        raise ValueError(f"{where} lies on {mesh}, which does not hold this rank. Leave it out of this rank's tree.")
    sizes = tuple(mesh.shape)
    cuts: list[list[int]] = [[] for _ in shape]
    for axis, placement in reversed(list(enumerate(spec.placements))):
        if type(placement) is Replicate:
            continue
        if type(placement) in (Shard, _StridedShard):
            # A strided shard cuts what later mesh dimensions have already cut into `split_factor` chunks.
            axes, factor = cuts[placement.dim], getattr(placement, "split_factor", 1)
            chunks = list(accumulate((sizes[other] for other in axes), mul, initial=1))
            if factor in chunks:
                axes.insert(chunks.index(factor), axis)
                continue
        raise ValueError(
            f"{where} has the placement {placement!r}, which does not give each rank one box of the tensor. "
            "Redistribute it to Shard or Replicate. If it is a gradient, pass params too."
        )
    if mesh.size() == 1:
        return None
    cut = sorted(axis for axes in cuts for axis in axes)
    uncut = [axis for axis in range(mesh.ndim) if axis not in cut]
    ranks, groups = tuple(mesh.mesh.flatten().tolist()), (group_of_mesh(mesh, axes) for axes in (cut, uncut))
    return Layout(shape, group_of_mesh(mesh), sizes, ranks, tuple(map(tuple, cuts)), *groups)


def pending_sum(grad: Spec, param: Spec) -> tuple[int, int] | None:
    """How a gradient comes to its parameter's placements: the mesh dimensions to sum over, as bits, and a divisor.

    None if that takes more than a sum.
    """
    axes, divisors = 0, []
    for axis, (has, wants) in enumerate(zip(grad.placements, param.placements, strict=True)):
        if has != wants and grad.mesh.size(axis) > 1:
            if not (type(has).__name__ == "Partial" and has.reduce_op in ("sum", "avg") and wants.is_replicate()):
                return None
            axes |= 1 << axis
            divisors.append(grad.mesh.size(axis) if has.reduce_op == "avg" else 1)
    return axes, math.prod(divisors)


def sum_partials_(shards: Sequence[Any], specs: Sequence[Spec], axes: Sequence[int]) -> None:
    """Sums each shard over its `axes`, with one all-reduce for each mesh dimension and dtype."""
    buckets: dict[tuple[Any, ...], list[Tensor]] = {}
    for shard, spec, bits in zip(shards, specs, axes, strict=True):
        for axis in range(bits.bit_length()):
            if bits >> axis & 1:
                buckets.setdefault((spec.mesh, axis, shard.dtype, shard.device), []).append(shard.view(-1))
    for (mesh, axis, *_), bucket in buckets.items():
        joined = torch.cat(bucket)
        all_reduce_(group_of_mesh(mesh, [axis]), joined)
        torch._foreach_copy_(bucket, joined.split([len(shard) for shard in bucket]))
