"""Evaluates `labels=` and `segments=` on a tree's leaves."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from torch import Tensor

from .matrices import MatrixView
from .stages import Freeze, Labels, Node, Partition
from .tree import Leaf, flatten, leaf_paths


class Routing(ABC):
    """A label function that also knows how to read its leaves, and whose rules may change between releases."""

    @abstractmethod
    def __call__(self, path: str, leaf: Tensor) -> str: ...

    def view(self, path: str, leaf: Tensor) -> MatrixView | None:
        """How a leaf that it routed is read where `matrices=` does not say. None leaves that to the default."""
        return None

    def resumed(self, held: Mapping[str, Collection[str]]) -> "Routing":
        """The routing under which a state goes on as it was. `held` has the paths that each stage name keeps."""
        return self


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


def unmatched_labels(labels: Labels, paths: Sequence[str]) -> dict[str, str | None]:
    """For each prefix in a tree of labels, an error, or None if it matches.

    `paths` are the whole tree's: inside a partition, labels may rightly cover other branches' leaves.
    """
    if labels is None or isinstance(labels, str) or callable(labels):
        return {}
    prefixes = {".".join(parts[:i]) for parts in (path.split(".") for path in paths) for i in range(len(parts) + 1)}
    fix = f"(the tree has paths such as {list(paths[:3])}). Correct it or remove it."
    given = leaf_paths(flatten(labels)[1])
    return {
        prefix: None if prefix in prefixes else f"the label for {prefix!r} matches no leaf {fix}" for prefix in given
    }


def _longest_prefix(by_prefix: dict[str, object], path: str) -> object:
    while path and path not in by_prefix:
        path = path.rpartition(".")[0]
    return by_prefix.get(path)


@dataclass(frozen=True, order=True)
class Route:
    """One way through a chain: its stages' positions, and its label at each partition."""

    positions: tuple[int, ...] = ()
    labels: tuple[str, ...] = ()


def route_leaves(nodes: tuple[Node, ...], leaves: Sequence[Leaf]) -> tuple[list[Route], dict[int, list[Routing]]]:
    """Each leaf's route and, by leaf index, the routings that labelled it. It asks only for a leaf's labels."""
    positions, taken = ({leaf.index: list[Any]() for leaf in leaves} for _ in range(2))
    routings = {leaf.index: list[Routing]() for leaf in leaves}
    numbers, frozen = count(), set[int]()

    def walk(nodes: tuple[Node, ...], leaves: Sequence[Leaf]) -> None:
        for node in nodes:
            leaves = [leaf for leaf in leaves if leaf.index not in frozen]
            if isinstance(node, Partition):
                branches: dict[str, list[Leaf]] = {label: [] for label, _ in node.branches}
                for leaf, label in zip(leaves, label_leaves(node.labels, leaves), strict=True):
                    if label not in branches:
                        raise ValueError(
                            f"leaf {leaf.path!r} has the label {label!r}, but there are transforms only for "
                            f"{list(branches)}. Add one for it (fx.freeze() leaves it alone), or change the label."
                        )
                    branches[label].append(leaf)
                    taken[leaf.index].append(label)
                    if isinstance(node.labels, Routing):
                        routings[leaf.index].append(node.labels)
                for label, inner in node.branches:
                    walk(inner, branches[label])
                continue
            position = next(numbers)
            for leaf in leaves:
                positions[leaf.index].append(position)
            if isinstance(node, Freeze):
                frozen.update(leaf.index for leaf in leaves)

    walk(nodes, leaves)
    return [Route(tuple(positions[leaf.index]), tuple(taken[leaf.index])) for leaf in leaves], routings
