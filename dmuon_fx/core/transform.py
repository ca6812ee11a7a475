"""`Transform`: a chain of stages, and the three ways to call it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .binding import Binding, bind, missing_params
from .compensation import COMPENSATION
from .engines import engine_for
from .execute import execute
from .explain import explain
from .hyper import Scalar, resolve
from .modes import is_plain
from .plan import COUNT, Plan
from .planner import make_plan
from .stages import Elementwise, Node, Stage, flat_stages
from .state import State, initial_state
from .step import Step
from .tree import PyTree, check_untied, describe, flatten, leaf_paths


@dataclass(frozen=True, eq=False, repr=False)
class Transform:
    """A pure function from gradients and state to updates and state. Build one with `fx.chain` and its relatives."""

    nodes: tuple[Node, ...]

    def __repr__(self) -> str:
        return f"Transform({', '.join(stage.name for stage in flat_stages(self.nodes))})"

    @cached_property
    def stages(self) -> list[Stage]:
        """Every stage by its position in a plan."""
        return [*flat_stages(self.nodes), COMPENSATION]

    def plan(self, params: PyTree) -> Plan:
        values, tree = flatten(params)
        paths = leaf_paths(tree)
        leaves = describe("params", paths, values)
        check_untied(paths, values)
        return make_plan(self.nodes, leaves, tree)

    def init(self, params: PyTree) -> State:
        """The state before the first step: nested dicts of tensors."""
        return initial_state(self.plan(params), [p.detach() for p in flatten(params)[0] if isinstance(p, Tensor)])

    def update(self, grads: PyTree, state: State, params: PyTree = None) -> tuple[PyTree, State]:
        """The updates to add to `params`, and the next state. Changes none of its arguments."""
        flat_grads, flat_state = flatten(grads), flatten(state)
        binding, step = self._run(flat_grads, flat_state, None if params is None else flatten(params), in_place=False)
        return _rebuild(flat_grads, binding.grads, step.updates), _rebuild(flat_state, binding.slots, step.state)

    def step_(self, grads: PyTree, state: State, params: PyTree) -> None:
        """Take one step in place: writes `params` and `state`, and leaves `grads` alone."""
        if params is None:
            raise ValueError("step_ writes the parameters, so it needs them. Call tx.step_(grads, state, params).")
        with torch.no_grad():
            self._run(flatten(grads), flatten(state), flatten(params), in_place=True)

    def explain(self, params: PyTree) -> str:
        """How a step on `params` will run: routing, matrices, passes, kernels and collectives."""
        return explain(self.stages, self.plan(params))

    def _run(self, grads: Any, state: Any, params: Any, in_place: bool) -> tuple[Binding, Step]:
        binding = bind(self.nodes, grads, state, params)
        updates, slots = [grads[0][i] for i in binding.grads], [state[0][i] for i in binding.slots]
        hyper = [{k: resolve(k, v, slots[COUNT]) for k, v in stage.hyper.items()} for stage in self.stages]
        if not params:
            self._check_idle(binding.param_readers, hyper)
        plain = is_plain(chain(updates, slots, *(values.values() for values in hyper)))
        step = Step(
            binding.plan, in_place, plain, updates, params and [params[0][i] for i in binding.params], slots, hyper
        )
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not plain):
                execute(step, engine_for(step, binding))
        except Exception as error:
            if step.wrote:
                raise RuntimeError(
                    f"the step is partly applied: {type(error).__name__} came after some parameters or state were "
                    f"written. Restore both from a checkpoint. The cause: {error}"
                ) from error
            raise
        return binding, step

    def _check_idle(self, param_readers: dict[int, str], hyper: list[dict[str, Scalar]]) -> None:
        for position, path in param_readers.items():
            stage = self.stages[position]
            value = hyper[position].get(stage.idle_at_zero or "") if isinstance(stage, Elementwise) else None
            if isinstance(value, Tensor) or value != 0:
                raise missing_params(stage.name, path)


def _rebuild(tree: Any, positions: list[int], values: list[Any]) -> PyTree:
    leaves, spec = tree
    for position, value in zip(positions, values, strict=True):
        leaves[position] = value
    return spec.unflatten(leaves)
