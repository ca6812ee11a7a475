"""Which leaves take Muon."""

from torch import Tensor


def muon_labels(path: str, leaf: Tensor) -> str:
    """`"muon"` for hidden matrices, `"adamw"` for the rest."""
    if sum(size > 1 for size in leaf.shape) < 2 or "embed" in path or "head" in path:
        return "adamw"
    return "muon"
