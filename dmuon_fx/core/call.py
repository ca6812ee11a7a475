"""From a call's pytrees to a flat step, and back."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..sharding.dtensor import unwrap, wrap
from .binding import Flat, bind, missing_params
from .engines import engine_for
from .execute import execute
from .hyper import ByStage, Scalar, resolve_all
from .modes import is_only_batched, is_plain
from .plan import COUNT
from .stages import Elementwise, Node, Stage
from .state import State
from .step import Step
from .tree import PyTree, flatten


def update(
    nodes: tuple[Node, ...], stages: Sequence[Stage], grads: PyTree, state: State, params: PyTree
) -> tuple[PyTree, Any]:
    flat_grads, flat_state = flatten(grads), flatten(state)
    flat_params = None if params is None else flatten(params)
    run_flat(nodes, hyper_of(stages), flat_grads, flat_state, flat_params, in_place=False)
    return flat_grads[1].unflatten(flat_grads[0]), flat_state[1].unflatten(flat_state[0])


def step_(nodes: tuple[Node, ...], stages: Sequence[Stage], grads: PyTree, state: State, params: PyTree) -> None:
    with torch.no_grad():
        run_flat(nodes, hyper_of(stages), flatten(grads), flatten(state), flatten(params), in_place=True)


def hyper_of(stages: Sequence[Stage]) -> ByStage:
    return [stage.hyper for stage in stages]


def run_flat(
    nodes: tuple[Node, ...], given: ByStage, grads: Flat, state: Flat, params: Flat | None, in_place: bool
) -> None:
    """`given` stands for the nodes' hyperparameters. A pure step leaves its results in `grads` and `state`."""
    binding = bind(nodes, grads, state, params)
    updates, slots = list(binding.grads.take(grads[0])), list(binding.slots.take(state[0]))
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
    step = Step(binding.plan, in_place, plain, differentiated, updates, leaves, slots, hyper, shards=shards)
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled() and differentiated):
            execute(step, engine_for(step, binding.programs))
    except Exception as error:
        if step.wrote:
            raise RuntimeError(
                f"the step is partly applied: {type(error).__name__} came after some parameters or state were "
                f"written. Restore both from a checkpoint. The cause: {error}"
            ) from error
        raise
    if not in_place:
        if shards and any(shards.params):
            step.updates, step.state = wrap(step.updates, shards.updates), wrap(step.state, shards.state)
        binding.grads.put(grads[0], step.updates)
        binding.slots.put(state[0], step.state)


def _check_idle(param_readers: dict[int, tuple[Elementwise, str]], hyper: list[dict[str, Scalar]]) -> None:
    for position, (stage, path) in param_readers.items():
        value = hyper[position].get(stage.idle_at_zero or "")
        if isinstance(value, Tensor) or value != 0:
            raise missing_params(stage.name, path)
