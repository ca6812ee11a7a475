"""`Optimizer`: the interface that schedulers, checkpoints and trainers expect."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..plan.stages import Replicas
from ..plan.state import State
from ..runtime.checks import check_untied
from ..runtime.transform import Transform
from ..transforms.combine import chain
from ..transforms.distributed import replicated_over
from .contents import Contents, Entry
from .grouped import GroupedChain
from .groups import CHAIN, Group, SharedTensors, named_params, routes_of, scheduled_on, split_group
from .saved import FORMER_ROUTING, Saved, entries_to_load, write_entries, write_record
from .store import Store, is_large, trainable

Params = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor] | nn.Module | Iterable[Tensor] | Iterable[Group]

_NOT_ZERO = (
    "ZeroRedundancyOptimizer cannot wrap fx.Optimizer: each rank would clip and skip alone. Put fx.replicated_over() "
    "in the chain to share the work under DDP, or shard the state too with FSDP2's fully_shard."
)


@dataclass
class _Setup:
    """What the optimizer was given. It is kept so that a state saved under another routing can have its groups back."""

    chains: dict[str, Transform]
    """By routing."""
    routing: str
    entries: Group
    model: Callable[[], nn.Module | None] | None
    """A weak reference."""
    groups: list[Group] = field(default_factory=list)
    """As they were passed, with names in place of the parameters."""
    tensors: SharedTensors = field(default_factory=SharedTensors)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "model": None}


class Optimizer(torch.optim.Optimizer):
    """`tx.step_` as a `torch.optim.Optimizer`: `fx.Optimizer(model, tx)`.

    With a module, as `params` or as `model`, `fx.labels_from(model)` stands for the default labels, and parameters need
    no names. Each branch of the chain becomes a param group, whose `lr`, `weight_decay`, `momentum`, `betas` and other
    entries are read on every step. `params` may also be a list of groups, as in torch.optim, whose entries override
    `entries` and the chain's values; each is split by branch.
    """

    def __init__(self, params: Params, tx: Transform, *, model: nn.Module | None = None, **entries: Any) -> None:
        model = params if model is None and isinstance(params, nn.Module) else model
        chains = _chains(chain(tx), model)
        routing = "names" if model is None else "module"
        # Trainers wrap optimizers in proxies that forward reads but not writes, so all that changes is in these two.
        self._setup = _Setup(chains, routing, entries, None if model is None else weakref.ref(model))
        self._store = Store(chains[routing])
        whole = isinstance(params, nn.Module | Mapping | Tensor)
        super().__init__([{"params": params}] if whole else params, {})  # type: ignore[arg-type]
        # OneCycleLR looks here to choose what it cycles.
        self.defaults = {key: value for group in self.param_groups[::-1] for key, value in group.items()}
        for key in ("params", "param_names", "name", CHAIN, *["betas"] * ("momentum" in self.defaults)):
            self.defaults.pop(key, None)
        self._store.tx.plan(trainable(named_params(self.param_groups), {}))  # refuses bad input now

    @property
    def state(self) -> defaultdict[Tensor, Entry]:  # type: ignore[override]
        """Each parameter's state. Reading it allocates it, so that checkpointing never has to fake a step for that."""
        return self._store.expose(self.param_groups)

    @state.setter
    def state(self, state: Mapping[Tensor, Entry]) -> None:
        self._store.by_param = defaultdict(dict, state)

    @property
    def chain_state(self) -> State:
        """The whole state, nested as `tx.init` nests it: for `fx.clip_stats` and `["skipped"]`."""
        return self._store.nested(self.param_groups)

    def explain(self) -> str:
        """The param groups, and `tx.explain` for the chain as it runs with them."""
        lines = ["param groups:"]
        for group in self.param_groups:
            shown = (f"{key}={value}" for key, value in group.items() if key not in ("params", "param_names", CHAIN))
            lines.append(f"  {len(group['params'])} parameters: {', '.join(shown)}")
        if self._setup.routing == FORMER_ROUTING:
            lines.append("routed as in dmuon_fx 0.3, where the loaded state began")
        named = named_params(self.param_groups)
        tree = trainable(named, {name: p for name, p in named.items() if p in self._store.by_param})
        return "\n".join([*lines, GroupedChain(self._store.tx, self.param_groups).tx.explain(tree)])

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step on the parameters that have a gradient. Returns what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._setup.tensors.follow()
        self._store.step_(self.param_groups)
        return loss

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, as one group for each branch that they take."""
        setup, named = self._setup, named_params(self.param_groups)
        added = _with_names(param_group, setup.model and setup.model())  # type: ignore[arg-type]
        for name, param in added:
            if name in named:
                raise ValueError(f"two parameters are named {name!r}. Pass each once, under a name of its own.")
            if not (param.is_leaf or param.retains_grad):
                raise ValueError(f"{name!r} is the result of an operation, so it gets no gradient. Pass a leaf tensor.")
            named[name] = param
        check_untied(list(named), list(named.values()))
        given = {"capturable": False, **setup.entries, **param_group, "param_names": [name for name, _ in added]}
        del given["params"]
        taken = [group.get("name", "") for group in self.param_groups]
        self.param_groups.extend(split_group(self._store.tx, given, named, taken, setup.tensors))
        setup.groups.append(given)
        setup.tensors.separate(self.param_groups)

    def state_dict(self) -> dict[str, Any]:
        """As in torch.optim. Each group's "chain" entry holds the state that belongs to no parameter."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        store, named = self._store, named_params(self.param_groups)
        entries, shared = store.to_save(self.param_groups)
        state = {i: dict(entries[name]) for i, name in enumerate(named) if name in entries}
        shared = {key: value.tolist() for key, value in shared.items() if not (is_large(value) or value.is_meta)}
        self._setup.tensors.follow()
        index, route_of, groups = {name: i for i, name in enumerate(named)}, routes_of(store.tx, named), []
        for group in self.param_groups:
            names = list(group["param_names"])
            record = write_record(self._setup.routing, scheduled_on(store.tx, route_of[names[0]]), shared)
            groups.append({**group, "params": [index[name] for name in names], "param_names": names, CHAIN: record})
        state_dict = {"state": state, "param_groups": groups}
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state_dict = post_hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch.optim, but parameters are matched by name, and the state is copied and keeps its dtypes."""
        state_dict = state_dict.copy()
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        saved, setup = Saved.read(state_dict), self._setup
        routing = saved.routing if saved.routing in setup.chains else "names"
        tx = setup.chains[routing]
        pairs = self._groups_under(tx)
        groups = [{**group, **members} for group, members in pairs]
        saved_name, route_of = saved.match(groups), routes_of(tx, named_params(groups))
        values = [
            entries_to_load(tx, route_of[group["param_names"][0]], group, own)
            for group, own in zip(groups, saved.values_for(groups, saved_name), strict=True)
        ]
        entries = {name: saved.contents.entries[x] for name, x in saved_name.items() if x in saved.contents.entries}
        self._store.load(tx, groups, Contents(entries, saved.contents.shared))

        setup.routing = routing
        self.param_groups[:] = [group for group, _ in pairs]
        setup.tensors.separate(self.param_groups)
        for (group, members), own in zip(pairs, values, strict=True):
            group.update(members)
            write_entries(group, own)
        setup.tensors.write_back()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("defaults", "param_groups", "_setup", "_store")}

    def _groups_under(self, tx: Transform) -> list[tuple[Group, Group]]:
        """The groups that this chain's routing makes: each as a dict to keep, and the members to give it."""
        named = named_params(self.param_groups)
        branch_of = {name: "/".join(route.labels) for name, route in routes_of(tx, named).items()}
        branches = [{branch_of[name] for name in group["param_names"]} for group in self.param_groups]
        pairs = list(zip(self.param_groups, branches, strict=True))
        if all(len(own) == 1 and group.get(CHAIN, min(own)) in own for group, own in pairs):
            return [(group, {CHAIN: min(own)}) for group, own in pairs]
        if sorted(name for given in self._setup.groups for name in given["param_names"]) != sorted(named):
            raise ValueError(
                "the state was saved under another routing, and param_groups was changed by hand, so it cannot be "
                "split anew. Add groups with add_param_group(), or call fx.import_state()."
            )
        found: list[tuple[Group, Group]] = []
        for given in self._setup.groups:
            kept = {x.get(CHAIN): x for x in self.param_groups if x["param_names"][0] in given["param_names"]}
            for new in split_group(tx, given, named, [x["name"] for _, x in found], self._setup.tensors):
                found.append((kept.get(new[CHAIN], new), {key: new[key] for key in ("params", "param_names", "name")}))
        return found


def chain_state(optimizer: torch.optim.Optimizer) -> State:
    """`optimizer.chain_state`, also through a wrapper such as the one that `accelerator.prepare` returns."""
    inner = unwrapped(optimizer)
    if not isinstance(inner, Optimizer):
        raise TypeError(f"{type(inner).__name__} has no chain. Pass an fx.Optimizer, or a trainer's wrapper of one.")
    return inner.chain_state


def unwrapped(optimizer: Any) -> Any:
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _chains(tx: Transform, model: nn.Module | None) -> dict[str, Transform]:
    """The chain under each routing that a state may have been saved with."""
    is_replicated = isinstance(model, DistributedDataParallel) and not model.parameters_to_ignore
    if is_replicated and not any(isinstance(stage, Replicas) for stage in tx.stages):
        tx = chain(replicated_over(model.process_group), tx)  # type: ignore[union-attr]
    chains = {"names": tx, FORMER_ROUTING: tx}
    if model is not None:
        chains["module"] = tx
    return chains


def _with_names(group: Group, model: nn.Module | None) -> list[tuple[str, Tensor]]:
    if "tx" in group:  # it copies its keywords into the groups
        raise TypeError(_NOT_ZERO)
    params, names = group["params"], group.get("param_names")
    if isinstance(params, set):
        raise TypeError("the parameters are in a set, whose order changes between runs. Pass a list.")
    if isinstance(params, nn.Module | Mapping):
        params = params.named_parameters() if isinstance(params, nn.Module) else params.items()
    items: Sequence[Any] = [params] if isinstance(params, Tensor) else list(params)
    name_of: dict[Tensor, str] = {} if model is None else {param: name for name, param in model.named_parameters()}
    if names is not None and all(isinstance(item, Tensor) for item in items):
        if len(names) != len(items):
            raise ValueError(f"a group has {len(items)} params but {len(names)} param_names. Give each a name.")
        items = list(zip(names, items, strict=True))
    pairs = [(name_of[item], item) if isinstance(item, Tensor) and item in name_of else item for item in items]
    for pair in pairs:
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], Tensor)):
            raise TypeError(
                f"fx.Optimizer routes parameters by name, but got a {type(pair).__name__} that it cannot name. "
                "Pass the model itself or model.named_parameters(), or pass the module that holds it as model=."
            )
    return pairs
