"""Checks a call's trees against each other and the plan, once for each distinct kind of call."""

from dataclasses import dataclass, field, replace
from typing import Any

import optree
import torch

from ..cache import LruCache
from ..plan.plan import Call, Plan
from ..plan.planner import make_plan, with_replicas
from ..plan.stages import Elementwise, Node
from ..plan.tree import leaf_paths
from ..selection import Selection
from ..sharding import dtensor
from ..sharding.group import world
from ..sharding.owners import distribute
from ..sharding.shards import Shards
from .checks import check_placements, check_untied, describe, locate_slots, match
from .memory import Footprints
from .signature import Signature

Flat = tuple[list[Any], optree.PyTreeSpec]


@dataclass(frozen=True, eq=False)
class Binding:
    """A plan, and where its leaves and slots sit in a call's flattened trees."""

    plan: Plan
    grads: Selection
    params: Selection
    slots: Selection
    param_readers: dict[int, tuple[Elementwise, str]]
    """By position, each stage that reads parameters, with the path of one leaf where it does."""
    programs: LruCache[Any] = field(default_factory=lambda: LruCache(4))
    """What the kernel engine has prepared for this plan."""
    footprints: LruCache[Footprints] = field(default_factory=lambda: LruCache(1))
    shards: Shards | None = None
    may_require_grad: bool = True
    """False if the gradients and the state are known not to."""


_bindings: LruCache[Binding] = LruCache(32)
_shared_plans: LruCache[Plan] = LruCache(4)


def bind(nodes: tuple[Node, ...], grads: Flat, state: Flat, params: Flat | None) -> Binding:
    trees = [grads, state, params] if params else [grads, state]
    signatures = [Signature(values) for values, _ in trees]
    frozen = params and type(None) in set(map(type, grads[0])) and list(map(_is_frozen, params[0]))

    def check_and_plan() -> Binding:
        binding = _bind(nodes, grads, state, params)
        for signature in signatures:
            signature.seal()
        return replace(binding, may_require_grad=not all(x.rules_out_autograd for x in signatures[:2]))

    return _bindings.get((nodes, frozen, [spec for _, spec in trees], signatures), check_and_plan)


def _is_frozen(param: Any) -> bool:
    return isinstance(param, torch.nn.Parameter) and not param.requires_grad


def _bind(nodes: tuple[Node, ...], grads: Flat, state: Flat, params: Flat | None) -> Binding:
    like, tree = params or grads
    paths = leaf_paths(tree)
    leaves = with_replicas(nodes, describe("params" if params else "grads", paths, like))
    if params:
        check_untied(paths, like)
    grad_of = match("grads", leaf_paths(grads[1]), grads[0], paths, like)
    kept = [i for i, value in enumerate(like) if value is not None]
    absent = {leaf.index for leaf, i in zip(leaves, kept, strict=True) if grads[0][grad_of[i]] is None}
    unseen = set() if params else {path for path, value in zip(paths, like, strict=True) if value is None}
    if any(leaf.layout for leaf in leaves):
        if unseen:
            raise ValueError(
                f"grads leaf {min(unseen)!r} is None, and other ranks may hold a gradient for it, so the plan must "
                "come from the parameters. Call tx.update(grads, state, params)."
            )
        # Every rank needs the same plan, and only a frozen parameter is known to lack a gradient on all of them.
        absent = {i for i in absent if _is_frozen(like[kept[i]])}
        plan = _shared_plans.get(
            (nodes, leaves, tree, absent, world()), lambda: distribute(make_plan(nodes, leaves, tree, absent))
        )
    else:
        plan = make_plan(nodes, leaves, tree, absent)
    if not params:
        _check_runs_without_params(plan, state[1], unseen)
    uses = ((use, fusion.leaf.path) for fusion in plan.fusions for use in fusion.before + fusion.after)
    readers = {use.position: (use.stage, path) for use, path in uses if use.reads_param}
    grad_of, slot_of = [grad_of[i] for i in kept], locate_slots(plan, state[1], state[0], unseen)
    shards = None
    if plan.groups or dtensor.any_dtensor([*like, *state[0]]):
        slots, tensors = [state[0][i] for i in slot_of], [like[i] for i in kept]
        check_placements(plan, slots, tensors)
        shards = Shards(plan, [grads[0][i] for i in grad_of], tensors, slots)
    return Binding(plan, Selection(grad_of), Selection(kept), Selection(slot_of), readers, shards=shards)


def _check_runs_without_params(plan: Plan, state: optree.PyTreeSpec, unseen: set[str]) -> None:
    for key in state.paths():
        if key[:1] == ("compensation",):
            raise missing_params("compensation", key[-1])
    for phase in plan.phases:
        if isinstance(phase, Call) and unseen:
            raise missing_params(phase.stage.name, min(unseen))


def missing_params(stage: str, path: str) -> ValueError:
    return ValueError(f"stage {stage!r} needs the parameter of leaf {path!r}. Call tx.update(grads, state, params).")
