"""The cache of plans. It holds nothing of the user's, and `init` drops what users' functions no longer agree with."""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress

import optree
import torch

from ..cache import LruCache, are_same
from ..modes import in_plain_torch
from ..plan.labels import Routing
from ..plan.plan import Plan
from ..plan.planner import make_plan
from ..plan.stages import Node, map_labels
from ..plan.tree import Leaf
from ..plan.user_functions import Answers, weakened
from ..sharding.group import world
from ..sharding.owners import distribute

type StateShapes = frozenset[tuple[tuple[str, ...], torch.Size | None]]
"""Each tensor's key and shape."""


class CachedPlan:
    """A plan for one chain, tree and state."""

    def __init__(
        self,
        nodes: tuple[Node, ...],
        leaves: Sequence[Leaf],
        tree: optree.PyTreeSpec,
        absent: Collection[int],
        state: StateShapes | None = None,
    ) -> None:
        self.nodes = in_plain_torch(lambda: weakened(nodes))
        self.tree, self.leaves, self.absent, self.world = tree, list(leaves), set(absent), world()
        self.answers = Answers()

        def make(nodes: tuple[Node, ...]) -> Plan:
            return self.answers.record(
                lambda: in_plain_torch(lambda: distribute(make_plan(nodes, leaves, tree, absent)))
            )

        self.plan, resumed = (make(self.nodes), False) if state is None else _plan_for_state(make, self.nodes, state)
        slots = frozenset((slot.key, slot.shape) for slot in self.plan.slots)
        self.state = slots if state is None else state
        self.whole = self.state == slots and not absent and not resumed
        """It is the plan that `init` would make."""
        self.expired = False
        self._last_nodes: list[weakref.ref[Node]] = []
        _in_use[id(self)] = self

    def __eq__(self, nodes: object) -> bool:
        """As a cache key, it equals the nodes of any chain that it can run."""
        if self.expired or not isinstance(nodes, tuple):
            return False
        # An object has one plain weak reference, so this tells in a microsecond that they are the last call's nodes.
        refs = list(map(weakref.ref, nodes))
        if not are_same(refs, self._last_nodes):
            if self.nodes != nodes:
                return False
            self._last_nodes = refs
        if self.answers.traced and not self.answers.formulas_hold():
            self.expire()
        return not self.expired

    def expire(self) -> None:
        global epoch
        self.expired, epoch = True, str(int(epoch) + 1)


_recent: LruCache[CachedPlan] = LruCache(16)
_in_use: weakref.WeakValueDictionary[int, CachedPlan] = weakref.WeakValueDictionary()
"""Those, and the ones that bindings hold."""
epoch = "0"
"""Changes whenever a plan expires. torch.compile guards it, since a graph may hold an old plan's operations."""


def plans_of(nodes: tuple[Node, ...], tree: optree.PyTreeSpec) -> Iterator[CachedPlan]:
    """The recent plans of this chain for such a tree, the newest first."""
    return (x for _, x in _recent.entries if x.tree == tree and x == nodes and x.world is world())


def plan_for_step(
    nodes: tuple[Node, ...], leaves: Sequence[Leaf], tree: optree.PyTreeSpec, absent: set[int], state: StateShapes
) -> CachedPlan:
    """A state goes on with the routing that it was made for, whatever its label function has said since."""
    for cached in plans_of(nodes, tree):
        if (cached.leaves, cached.absent, cached.state) == (leaves, absent, state):
            return _keep(cached)
    return _keep(CachedPlan(nodes, leaves, tree, absent, state))


def current_plan(nodes: tuple[Node, ...], leaves: Sequence[Leaf], tree: optree.PyTreeSpec) -> CachedPlan:
    """The plan by what users' functions say now. It is a cached one if they still say the same."""
    for cached in plans_of(nodes, tree):
        if cached.leaves == leaves and cached.whole and cached.answers.still_hold():
            return _keep(cached)
    return _keep(CachedPlan(nodes, leaves, tree, ()))


def expire_rivals(current: CachedPlan, nodes: tuple[Node, ...]) -> None:
    """Drops the outdated plans that a step would take for a new state of `current`, and with them their bindings."""
    for ref in _in_use.valuerefs():
        other = ref()
        if other is None or other is current or not other.answers.given:
            continue
        if other == nodes and other.state == current.state and not other.answers.still_hold():
            other.expire()


def _plan_for_state(
    make: Callable[[tuple[Node, ...]], Plan], nodes: tuple[Node, ...], state: StateShapes
) -> tuple[Plan, bool]:
    """Also says whether the state needs the routing that it was saved under, which may be an earlier release's."""
    keys = {key for key, _ in state}
    with suppress(ValueError):  # today's routing may not even plan
        plan = make(nodes)
        if keys.issuperset(slot.key for slot in plan.slots):
            return plan, False
    held: dict[str, set[str]] = {}
    for key in (key for key in keys if len(key) > 1):
        held.setdefault(key[0], set()).add(key[-1])
    return make(map_labels(nodes, lambda x: x.resumed(held) if isinstance(x, Routing) else x)), True


def _keep(cached: CachedPlan) -> CachedPlan:
    return _recent.get(id(cached), lambda: cached)
