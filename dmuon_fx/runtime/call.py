"""From a call's pytrees to a flat step, and back."""

from collections.abc import Sequence
from itertools import chain, compress, count
from operator import is_not
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from ..backends.step import Step
from ..modes import is_only_batched, is_plain
from ..plan.hyper import ByStage, Scalar, resolve_all
from ..plan.plan import COUNT
from ..plan.stages import Elementwise, Node, Stage
from ..plan.state import State
from ..plan.tree import PyTree, flatten
from ..sharding.dtensor import unwrap, wrap
from ..sharding.fill import fill_
from .binding import Flat, bind, missing_params
from .dispatch import backend_for
from .execute import execute
from .memory import Footprints

Written: TypeAlias = Literal["grads", "params"] | None
"""What a call writes into, beside the state. A pure one writes into neither."""


def update(
    nodes: tuple[Node, ...], stages: Sequence[Stage], grads: PyTree, state: State, params: PyTree
) -> tuple[PyTree, Any]:
    flat_grads, flat_state = flatten(grads), flatten(state)
    run_flat(nodes, hyper_of(stages), flat_grads, flat_state, _flatten_if_given(params), None)
    return flat_grads[1].unflatten(flat_grads[0]), flat_state[1].unflatten(flat_state[0])


def in_place(
    nodes: tuple[Node, ...], stages: Sequence[Stage], grads: PyTree, state: State, params: PyTree, written: Written
) -> None:
    with torch.no_grad():
        run_flat(nodes, hyper_of(stages), flatten(grads), flatten(state), _flatten_if_given(params), written)


def _flatten_if_given(params: PyTree) -> Flat | None:
    return None if params is None else flatten(params)


def hyper_of(stages: Sequence[Stage]) -> ByStage:
    return [stage.hyper for stage in stages]


def run_flat(
    nodes: tuple[Node, ...], given: ByStage, grads: Flat, state: Flat, params: Flat | None, written: Written
) -> None:
    """`given` stands for the nodes' hyperparameters. A pure step leaves its results in `grads` and `state`."""
    binding = bind(nodes, grads, state, params)
    gradients = binding.grads.take(grads[0])
    updates, slots = list(gradients), list(binding.slots.take(state[0]))
    hyper = resolve_all(given, slots[COUNT])
    if params is None:
        _check_idle(binding.param_readers, hyper)
    values = [*chain(*map(dict.values, hyper))]
    plain = is_plain(chain(values, updates, slots) if binding.may_require_grad else values)
    leaves = None if params is None else list(binding.params.take(params[0]))
    differentiated = not (plain or is_only_batched(chain(values, updates, slots, leaves or ())))
    if shards := binding.shards:
        if not plain:
            raise RuntimeError(
                "a sharded step cannot be differentiated, batched or traced. "
                "Call it outside torch.func and torch.compile, on gradients that do not require grad."
            )
        with torch.no_grad():
            updates, slots, leaves = shards.local_grads(updates), unwrap(slots), leaves and unwrap(leaves)
    step = Step(binding.plan, bool(written), plain, differentiated, updates, leaves, slots, hyper, shards=shards)
    if written == "grads":
        if not plain:
            raise RuntimeError("update_ cannot be differentiated or batched. Under torch.func, call tx.update.")
        step.targets = targets = unwrap(gradients) if shards else gradients
        footprints = binding.footprints.get(None, lambda: Footprints([x.path for x in step.plan.leaves], targets))
        footprints.check_apart(targets)
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled() and differentiated):
            execute(step, backend_for(step, binding.programs))
        if written == "grads":
            _write_over(gradients, step)
    except Exception as error:
        if step.wrote:
            raise RuntimeError(
                f"the step is partly applied: {type(error).__name__} came after some of {written} or state were "
                f"written. Restore both, as from a checkpoint. The cause: {error}"
            ) from error
        raise
    if not written:
        if shards and any(shards.params):
            step.updates, step.state = wrap(step.updates, shards.updates), wrap(step.state, shards.state)
        binding.grads.put(grads[0], step.updates)
        binding.slots.put(state[0], step.state)


def _write_over(gradients: Sequence[Any], step: Step) -> None:
    """The kernels leave an update in its gradient where they can. This copies the others."""
    assert step.targets is not None
    for i in compress(count(), map(is_not, step.targets, step.updates)):
        if (gradient := gradients[i]) is not None:
            update = step.update_of(step.plan.leaves[i])
            if step.shards and (spec := step.shards.updates[i]):
                (update,) = wrap([update], [spec])
            fill_(gradient, update)


def _check_idle(param_readers: dict[int, tuple[Elementwise, str]], hyper: list[dict[str, Scalar]]) -> None:
    for position, (stage, path) in param_readers.items():
        value = hyper[position].get(stage.idle_at_zero or "")
        if isinstance(value, Tensor) or value != 0:
            raise missing_params(stage.name, path)
