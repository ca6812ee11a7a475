"""Copies between tensors that may lie differently among ranks."""

from torch import Tensor

from .dtensor import place_like, spec_of


def fill_(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`. A plain source for a DTensor is the whole value, the same on every rank."""
    spec = spec_of(target)
    if spec is not None and spec_of(source) is None:
        from torch.distributed.tensor import DTensor, Replicate

        source = DTensor.from_local(source, spec.mesh, [Replicate()] * spec.mesh.ndim)
    target.copy_(place_like(source, spec))
