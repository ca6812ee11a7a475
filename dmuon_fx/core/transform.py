"""`Transform`: a chain of stages, and the ways to call it."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..sharding.team import world
from . import call
from .compensation import COMPENSATION
from .explain import explain
from .modes import compilable
from .plan import Plan
from .planner import make_plan
from .recent import Recent
from .stages import Node, Stage, flat_stages
from .state import State, initial_state
from .tree import PyTree, check_untied, describe, flatten, leaf_paths

# A meta-gradient or an ensemble calls `init` on every iteration.
_plans: Recent[Plan] = Recent(8)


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
        return _plans.get((self.nodes, tree, leaves, world()), lambda: make_plan(self.nodes, leaves, tree))

    @compilable
    def init(self, params: PyTree) -> State:
        """The state before the first step: nested dicts of tensors."""
        return initial_state(self.plan(params), [p.detach() for p in flatten(params)[0] if isinstance(p, Tensor)])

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
        return explain(self.stages, self.plan(params))
