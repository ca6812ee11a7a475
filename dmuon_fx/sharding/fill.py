"""Copies between tensors that may lie differently among ranks."""

import math
from typing import Any

from .dtensor import place_like, spec_of


def fill_(target: Any, source: Any) -> None:
    """`target.copy_(source)`. A plain source for a DTensor is the whole value, the same on every rank."""
    spec = spec_of(target)
    if spec is None or not any(placement.is_partial() for placement in spec.placements):
        target.copy_(place_like(source, spec))
        return
    from torch.distributed.tensor import Partial, Replicate

    # Torch does not redistribute to Partial, so each rank takes an equal term of the sum.
    terms = math.prod(spec.mesh.size(axis) for axis, x in enumerate(spec.placements) if x == Partial())
    whole = source.redistribute(spec.mesh, [Replicate() if x.is_partial() else x for x in spec.placements])
    target.to_local().copy_(whole.to_local() / terms)
