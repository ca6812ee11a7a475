"""Checks a call's trees against each other and the plan, once for each distinct kind of call."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import optree

from .plan import Call, Plan
from .planner import make_plan
from .recent import Recent
from .stages import Node
from .state import locate_slots
from .tree import check_untied, describe, leaf_paths, match

Flat = tuple[list[Any], optree.PyTreeSpec]

_metadata = attrgetter("shape", "dtype", "device", "layout")


@dataclass(frozen=True, eq=False)
class Binding:
    """A plan, and where its leaves and slots sit in a call's flattened trees."""

    plan: Plan
    grads: list[int]
    params: list[int]
    slots: list[int]
    param_readers: dict[int, str]
    """The position of each stage that reads parameters, with the path of one leaf where it does."""
    programs: Recent[Any] = field(default_factory=lambda: Recent(4))
    """What the kernel engine has prepared for this plan."""


_bindings: Recent[Binding] = Recent(32)


def bind(nodes: tuple[Node, ...], grads: Flat, state: Flat, params: Flat | None) -> Binding:
    key = (nodes, *(tree and (tree[1], signature(tree[0])) for tree in (grads, state, params)))
    return _bindings.get(key, lambda: _bind(nodes, grads, state, params))


def signature(values: Sequence[Any]) -> list[Any]:
    try:
        return list(map(_metadata, values))
    except AttributeError:
        return [_metadata(value) if hasattr(value, "layout") else type(value) for value in values]


def _bind(nodes: tuple[Node, ...], grads: Flat, state: Flat, params: Flat | None) -> Binding:
    like, tree = params or grads
    paths = leaf_paths(tree)
    leaves = describe("params" if params else "grads", paths, like)
    if params:
        check_untied(paths, like)
    grad_of = match("grads", leaf_paths(grads[1]), grads[0], paths, like)
    kept = [i for i, value in enumerate(like) if value is not None]
    absent = {leaf.index for leaf, i in zip(leaves, kept, strict=True) if grads[0][grad_of[i]] is None}
    plan = make_plan(nodes, leaves, tree, absent)
    unseen = set() if params else {path for path, value in zip(paths, like, strict=True) if value is None}
    if not params:
        _check_runs_without_params(plan, state[1], unseen)
    readers = {use.position: run.leaf.path for run in plan.runs for use in run.before + run.after if use.reads_param}
    return Binding(plan, [grad_of[i] for i in kept], kept, locate_slots(plan, state[1], state[0], unseen), readers)


def _check_runs_without_params(plan: Plan, state: optree.PyTreeSpec, unseen: set[str]) -> None:
    for key in state.paths():
        if key[:1] == ("compensation",):
            raise missing_params("compensation", key[-1])
    for phase in plan.phases:
        if isinstance(phase, Call) and unseen:
            raise missing_params(phase.stage.name, min(unseen))


def missing_params(stage: str, path: str) -> ValueError:
    return ValueError(f"stage {stage!r} needs the parameter of leaf {path!r}. Call tx.update(grads, state, params).")
