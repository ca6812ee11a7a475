"""`Transform`: a chain of stages, and the ways to call it."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..modes import outside_inference_mode
from ..plan.compensation import COMPENSATION
from ..plan.plan import Plan
from ..plan.stages import Node, Stage, flat_stages
from ..plan.state import State
from ..plan.tree import PyTree, flatten, leaf_paths
from ..sharding.dtensor import unwrap
from ..sharding.shards import check_ranks_are_named
from ..sharding.state import owned_state
from . import call
from .checks import check_untied, describe
from .compile import compilable
from .explain import explain
from .offload import describe_offload, room_for_gradients, state_with_offload
from .plans import CachedPlan, current_plan, expire_rivals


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
        return self._current_plan(params).plan

    def _current_plan(self, params: PyTree) -> CachedPlan:
        values, tree = flatten(params)
        paths = leaf_paths(tree)
        leaves = describe("params", paths, values)
        check_untied(paths, values)
        return current_plan(self.nodes, leaves, tree)

    @compilable
    def init(self, params: PyTree) -> State:
        """The state before the first step: nested dicts of tensors. The chain's functions are asked afresh."""
        cached = self._current_plan(params)
        check_ranks_are_named(cached.plan)
        expire_rivals(cached, self.nodes)
        with outside_inference_mode() if torch.is_inference_mode_enabled() else nullcontext():
            tensors = [p.detach() for p in flatten(params)[0] if isinstance(p, Tensor)]
            return state_with_offload(cached.plan, tensors, owned_state(cached.plan))

    @compilable
    def update(self, grads: PyTree, state: State, params: PyTree = None) -> tuple[PyTree, State]:
        """The updates to add to `params`, and the next state. Changes none of its arguments."""
        return call.update(self.nodes, self.stages, grads, state, params)

    @compilable
    def update_(self, grads: PyTree, state: State, params: PyTree = None) -> None:
        """`update` in place: writes the updates over `grads`, in their dtypes, and the next state into `state`."""
        call.in_place(self.nodes, self.stages, grads, state, params, "grads")

    @compilable
    def step_(self, grads: PyTree, state: State, params: PyTree) -> None:
        """Take one step in place: writes `params` and `state`, and leaves `grads` alone."""
        if params is None:
            raise ValueError("step_ writes the parameters, so it needs them. Call tx.step_(grads, state, params).")
        call.in_place(self.nodes, self.stages, grads, state, params, "params")

    def explain(self, params: PyTree) -> str:
        """How a step on `params` will run: routing, matrices, passes, kernels and collectives."""
        plan, local = self.plan(params), unwrap([p for p in flatten(params)[0] if p is not None])
        with room_for_gradients(plan):
            return "\n".join([explain(self.stages, plan, local), *describe_offload(plan)])
