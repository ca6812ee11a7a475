"""Evaluates `labels=` and `segments=` on a tree's leaves."""

from collections.abc import Sequence

import optree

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


def check_labels_match(labels: Labels, tree: optree.PyTreeSpec) -> None:
    """Against the whole tree: inside a partition, a tree of labels may rightly cover other branches' leaves."""
    if isinstance(labels, str) or callable(labels):
        return
    paths = leaf_paths(tree)
    prefixes = {".".join(parts[:i]) for parts in (path.split(".") for path in paths) for i in range(len(parts) + 1)}
    for prefix in sorted(set(leaf_paths(flatten(labels)[1])) - prefixes):
        raise ValueError(
            f"the label for {prefix!r} matches no leaf (the tree has paths such as {list(paths[:3])}). "
            "Correct it or remove it."
        )


def _longest_prefix(by_prefix: dict[str, object], path: str) -> object:
    while path and path not in by_prefix:
        path = path.rpartition(".")[0]
    return by_prefix.get(path)
