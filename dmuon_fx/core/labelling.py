"""Evaluates `labels=` and `segments=` on a tree's leaves."""

from collections.abc import Sequence

from .stages import Labels
from .tree import Leaf, flatten, leaf_paths


def label_leaves(labels: Labels, leaves: Sequence[Leaf]) -> list[str]:
    if isinstance(labels, str):
        return [labels] * len(leaves)
    if callable(labels):
        found = [labels(leaf.path, leaf.placeholder()) for leaf in leaves]
    else:
        values, spec = flatten(labels)
        by_prefix = dict(zip(leaf_paths(spec), values, strict=True))
        found = [_longest_prefix(by_prefix, leaf.path) for leaf in leaves]
    for leaf, label in zip(leaves, found, strict=True):
        if not isinstance(label, str):
            raise ValueError(
                f"leaf {leaf.path!r} got the label {label!r}. Give every leaf a string, from a function "
                "fn(path, leaf) or from a tree of strings that is a prefix of the parameters' tree."
            )
    return found


def _longest_prefix(by_prefix: dict[str, object], path: str) -> object:
    while path and path not in by_prefix:
        path = path.rpartition(".")[0]
    return by_prefix.get(path)
