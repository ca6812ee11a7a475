"""Checks a call's trees against each other and the plan, once for each distinct kind of call.

Which gradients are None does not make a new kind. The binding expects a form for each leaf that can have a gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import optree
import torch
from torch import Tensor

from ..cache import LruCache
from ..modes import in_plain_torch
from ..plan.plan import Call, Plan
from ..plan.stages import Elementwise, Node
from ..plan.tree import Leaf, leaf_paths
from ..selection import Selection
from ..sharding import dtensor
from ..sharding.shards import Shards, shards_for
from .checks import StepMemory, check_placements, check_untied, describe, locate_slots, match
from .offload import HostTensors
from .plans import StateShapes, plan_for_step, plans_of
from .signature import Form, GradientSignature, Signature, StateSignature, form_of

Flat = tuple[list[Any], optree.PyTreeSpec]


class Prepared:
    """The forms of the gradients that reach the backends, by leaf, and what those have prepared for them."""

    def __init__(self, forms: Sequence[Form | None]) -> None:
        self.forms = forms
        shared = in_plain_torch(lambda: {form[:4]: form.placeholder() for form in forms if form})
        self.gradient_forms = [form and shared[form[:4]] for form in forms]
        self.programs: LruCache[Any] = LruCache(4)


@dataclass(frozen=True, eq=False)
class Binding:
    """A plan, and where its leaves and slots sit in a call's flattened trees."""

    plan: Plan
    grads: Selection
    params: Selection
    slots: Selection
    moving: Selection
    """The leaves that a step may move."""
    prepared: Prepared
    param_readers: dict[int, tuple[Elementwise, str]]
    """By position, each stage that reads parameters, with the path of one leaf where it does."""
    memory: StepMemory
    needs_torch: bool
    """Some tensor's memory is not what its pointer says, so only torch operations can take the step."""
    shards: Shards | None
    """Set if the call has DTensors, or other ranks take part."""
    host: HostTensors | None
    """Set if a GPU works on tensors in host memory."""
    may_require_grad: bool
    """False if the gradients and the state are known not to."""
    _by_local_forms: LruCache[Prepared] = field(default_factory=lambda: LruCache(4))

    def prepared_for(self, local: Sequence[Tensor | None]) -> Prepared:
        """For a sharded step, whose gradients have new forms if they were summed, offloaded or made up of zeros."""
        if prepared := self._by_local_forms.find(Signature(local)):
            return prepared
        forms = [None if x is None else form_of(x) for x in local]
        for leaf in self.plan.active:
            given = self.prepared.forms[leaf.index]
            fits = given and given.shape == leaf.local_shape
            forms[leaf.index] = forms[leaf.index] or (Form(*given[:3], leaf.device) if given and fits else _dense(leaf))
        return self._by_local_forms.add(GradientSignature(local, forms), Prepared(forms))


_bindings: LruCache[Binding] = LruCache(32)


class FlatCall:
    """One call's flat trees."""

    def __init__(self, nodes: tuple[Node, ...], grads: Flat, state: Flat, params: Flat | None) -> None:
        self.nodes, self.grads, self.state, self.params = nodes, grads, state, params
        self._signatures = Signature(state[0]), params and Signature(params[0]), Signature(grads[0])
        self._key = nodes, (grads[1], state[1], params and params[1]), *self._signatures
        self._binding: Binding | None = None

    def earlier_binding(self) -> Binding | None:
        """That of an earlier call of this kind."""
        self._binding = self._binding or _bindings.find(self._key)
        return self._binding

    def bind(self) -> Binding:
        if binding := self.earlier_binding():
            return binding
        # A call that differed only in its gradients knows the forms of those that are None now.
        earlier = next((key[-1].forms for key, _ in _bindings.entries if key[:-1] == self._key[:-1]), None)
        binding, cached_plan, gradients = _bind(self.nodes, self.grads, self.state, self.params, earlier)
        logs = [binding.slots.positions[i] for i in binding.plan.logs]
        state = StateSignature(self.state[0], logs) if logs else Signature(self.state[0]).seal()
        params = self.params and Signature(self.params[0]).seal(are_params=True)
        return _bindings.add((cached_plan, self._key[1], state, params, gradients), binding)

    def local(self, binding: Binding) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any] | None]:
        """The shards of the gradients, the state and the parameters, in the plan's order."""
        state, params, grads = self._signatures
        shards = None if params is None else binding.params.take(params.local)
        return binding.grads.take(grads.local), binding.slots.take(state.local), shards


def _bind(
    nodes: tuple[Node, ...], grads: Flat, state: Flat, params: Flat | None, earlier: Sequence[Form | None] | None
) -> tuple[Binding, object, GradientSignature]:
    like, tree = params or grads
    paths = leaf_paths(tree)
    leaves = describe("params" if params else "grads", paths, like)
    if params:
        check_untied(paths, like)
    grad_at = dict(zip(paths, match("grads", leaf_paths(grads[1]), grads[0], paths, like), strict=True))
    shapes: StateShapes = frozenset(zip(state[1].paths(), (getattr(x, "shape", None) for x in state[0]), strict=True))
    forms = [None if x is None else form_of(x) for x in grads[0]]
    if not params and len(leaves) < len(paths):
        leaves = _with_known_leaves(leaves, paths, [x.leaves for x in plans_of(nodes, tree) if x.state == shapes])
    place = {path: i for i, path in enumerate(paths)}
    grad_of, param_of = [grad_at[leaf.path] for leaf in leaves], [place[leaf.path] for leaf in leaves]
    tensors = [like[i] for i in param_of]

    # Every rank needs the same plan, and only a frozen parameter is known to lack a gradient on all of them.
    frozen = {i for i, x in enumerate(tensors) if params and isinstance(x, torch.nn.Parameter) and not x.requires_grad}
    absent = {i for i in frozen if forms[grad_of[i]] is None}
    cached = plan_for_step(nodes, leaves, tree, absent, shapes)
    plan, required = cached.plan, [grad_of[i] for i in frozen - absent]
    unseen = set(paths) - {leaf.path for leaf in leaves} if not params else set()
    if not params:
        _check_runs_without_params(plan, state[1], unseen)
        if plan.groups:
            _check_all_present(paths, grads[0])
            required = grad_of
    slot_of = locate_slots(plan, state[1], state[0], unseen)
    slots = [state[0][i] for i in slot_of]
    if shards := shards_for(plan, tensors, slots):
        check_placements(plan, slots, tensors)

    known = [earlier[i] if earlier else None for i in grad_of]
    by_leaf = _expected_forms(plan, [forms[i] for i in grad_of], known, tensors if params else None)
    Selection(grad_of).put(forms, by_leaf)
    moving = sorted({leaf.index for leaf in plan.active} - {leaf.index for leaf in plan.frozen})
    used = [*slots, *(tensors[i] for i in moving if params)]
    uses = ((use, fusion.leaf.path) for fusion in plan.fusions for use in fusion.before + fusion.after)
    binding = Binding(
        plan,
        grads=Selection(grad_of),
        params=Selection(param_of),
        slots=Selection(slot_of),
        moving=Selection(moving),
        prepared=Prepared(by_leaf),
        param_readers={use.position: (use.stage, path) for use, path in uses if use.reads_param},
        memory=StepMemory(plan, by_leaf, moving),
        needs_torch=any(x and x.fallback_reason for x in (*by_leaf, *map(form_of, used))),
        shards=shards,
        host=host if (host := HostTensors(plan, slots)).devices else None,
        may_require_grad=bool(shards) or any(x is not None and x.requires_grad for x in (*forms, *state[0])),
    )
    return binding, cached, GradientSignature(grads[0], forms, required)


def _with_known_leaves(leaves: list[Leaf], paths: Sequence[str], planned: Sequence[Sequence[Leaf]]) -> list[Leaf]:
    """Without parameters, a leaf whose gradient is None is known only from earlier plans, such as `init`'s."""
    known = {leaf.path: leaf for some in reversed(planned) for leaf in some if not leaf.distributed}
    known |= {leaf.path: leaf for leaf in leaves}
    return [replace(known[path], index=i) for i, path in enumerate(path for path in paths if path in known)]


def _expected_forms(
    plan: Plan, given: list[Form | None], earlier: Sequence[Form | None], params: Sequence[Tensor] | None
) -> list[Form | None]:
    """By leaf, the form of each active one's gradient: as it is now, or was earlier, or is likely to be."""
    forms, usual = list(given), {leaf.dtype: form for leaf, form in zip(plan.leaves, given, strict=True) if form}
    for leaf in (leaf for leaf in plan.active if given[leaf.index] is None):
        old = earlier[leaf.index]
        # Without parameters, the leaf itself may be known from another model's plan.
        fits = old and (params or (old.shape, old.dtype, old.device) == (leaf.shape, leaf.dtype, leaf.device))
        forms[leaf.index] = old if fits else _guess(leaf, params[leaf.index] if params else None, usual.get(leaf.dtype))
    return forms


def _guess(leaf: Leaf, param: Tensor | None, other: Form | None) -> Form:
    """The form of a gradient not seen yet, from its parameter and another gradient. A wrong guess costs one binding."""
    form = _dense(leaf) if param is None else Form(*form_of(param)[:5])
    if other is None:
        return form
    spec = dtensor.with_dtype(form.spec, other.dtype)
    return form._replace(dtype=other.dtype, spec=spec, requires_grad=other.requires_grad)


def _dense(leaf: Leaf) -> Form:
    shape = leaf.local_shape
    return Form(shape, tuple(shape[i + 1 :].numel() for i in range(len(shape))), leaf.dtype, leaf.device)


def _check_runs_without_params(plan: Plan, state: optree.PyTreeSpec, unseen: set[str]) -> None:
    for key in state.paths():
        if key[:1] == ("compensation",):
            raise missing_params("compensation", key[-1])
    for phase in plan.phases:
        if isinstance(phase, Call) and unseen:
            raise missing_params(phase.stage.name, min(unseen))


def _check_all_present(paths: Sequence[str], grads: Sequence[Any]) -> None:
    for path in sorted(path for path, grad in zip(paths, grads, strict=True) if grad is None):
        raise ValueError(
            f"grads leaf {path!r} is None, and other ranks may hold a gradient for it, so the plan must "
            "come from the parameters. Call tx.update(grads, state, params)."
        )


def missing_params(stage: str, path: str) -> ValueError:
    return ValueError(f"stage {stage!r} needs the parameter of leaf {path!r}. Call tx.update(grads, state, params).")
