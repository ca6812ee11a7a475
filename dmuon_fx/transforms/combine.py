"""Combinators."""

import copy
from collections.abc import Mapping

from ..plan.stages import Freeze, Labels, Node, Partition
from ..runtime.transform import Transform
from .labels import as_routing


def chain(*transforms: Transform) -> Transform:
    """Apply `transforms` in order, each to the result of the one before."""
    return Transform(tuple(node for transform in transforms for node in _nodes(transform)))


def partition(transforms: Mapping[str, Transform], labels: Labels) -> Transform:
    """Send each leaf to the transform of its label.

    `labels` is `fn(path, leaf) -> str`, where `leaf` has a shape and dtype but no values, or a prefix tree of strings.
    """
    if not isinstance(transforms, Mapping) or not all(isinstance(label, str) for label in transforms):
        raise TypeError(f"transforms is {transforms!r}. Pass a dict from string labels to transforms.")
    branches = tuple((label, _nodes(transform)) for label, transform in transforms.items())
    return Transform((Partition(branches, snapshot(labels)),))


def freeze() -> Transform:
    """Give these leaves zero updates, whatever else the chain holds."""
    return Transform((Freeze(name="freeze"),))


def snapshot(labels: Labels) -> Labels:
    """Plans are cached, so a tree of labels must not change under them."""
    if labels is None or isinstance(labels, str):  # torch 2.11 cannot compile a deepcopy
        return labels
    return as_routing(labels) if callable(labels) else copy.deepcopy(labels)


def _nodes(transform: Transform) -> tuple[Node, ...]:
    if not isinstance(transform, Transform):
        raise TypeError(
            f"{transform!r} is not a transform. Pass transforms one by one, each constructed, as in fx.muon(3e-4), "
            "or wrap an (init, update) pair with fx.from_functions()."
        )
    return transform.nodes
