"""`Optimizer`: the interface that schedulers, checkpoints and trainers expect."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import profiler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ..plan.state import State
from ..runtime.transform import Transform
from ..transforms.combine import chain
from .contents import Contents, Entry
from .grouped import GroupedChain
from .groups import CHAIN, Group, named_params, routes_of
from .saved import Saved, entries_to_load, write_entries, write_record
from .setup import Setup
from .store import Store, is_large, trainable

Params = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor] | nn.Module | Iterable[Tensor] | Iterable[Group]

_NOT_ENTRIES = {"params", "param_names", "name", CHAIN}


class Optimizer(torch.optim.Optimizer):
    """`tx.step_` as a `torch.optim.Optimizer`: `fx.Optimizer(model, tx)`.

    With a module, as `params` or as `model`, `fx.labels_from(model)` stands for the default labels, and parameters need
    no names. Each branch of the chain becomes a param group, whose `lr`, `weight_decay`, `momentum`, `betas` and other
    entries are read on every step. `params` may also be a list of groups, as in torch.optim, whose entries override
    `entries` and the chain's values; each is split by branch.
    """

    def __init__(self, params: Params, tx: Transform, *, model: nn.Module | None = None, **entries: Any) -> None:
        model = params if model is None and isinstance(params, nn.Module) else model
        # Trainers wrap optimizers in proxies that forward reads but not writes, so all that changes is in these two.
        self._setup = setup = Setup(chain(tx), model, entries)
        self._store = Store(setup.chains[setup.routing])
        whole = isinstance(params, nn.Module | Mapping | Tensor)
        super().__init__([{"params": params}] if whole else params, {})  # type: ignore[arg-type]
        # OneCycleLR looks here to choose what it cycles.
        self.defaults = {key: x[key] for x in self.param_groups[::-1] for key in x if key not in _NOT_ENTRIES}
        if "momentum" in self.defaults:
            self.defaults.pop("betas", None)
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
            shown = (f"{key}={group[key]}" for key in sorted(group.keys() - _NOT_ENTRIES))
            lines.append(f"  {group.get('name') or 'all'} ({len(group['params'])} parameters): {', '.join(shown)}")
        if self._store.tx is not self._setup.chains.get("module", self._setup.chains["names"]):
            lines.append("routed as the loaded state was; fx.import_state() moves a run to today's routing")
        named = named_params(self.param_groups)
        tree = trainable(named, {name: p for name, p in named.items() if p in self._store.by_param})
        return "\n".join([*lines, GroupedChain(self._store.tx, self.param_groups).tx.explain(tree)])

    @staticmethod
    def profile_hook_step(step: Callable[..., Any]) -> Callable[..., Any]:  # type: ignore[override]
        """torch's wrapper, only while a hook or the profiler looks on: its annotation is 1% of a small model's step."""
        observed = torch.optim.Optimizer.profile_hook_step(step)

        @wraps(step)
        def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            has_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
            has_hooks = has_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
            return (observed if has_hooks or profiler._is_profiler_enabled else step)(self, *args, **kwargs)

        return wrapper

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
        self._setup.add_group(self._store.tx, self.param_groups, param_group)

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
            record = write_record(self._setup.routing, store.tx, route_of[names[0]], shared)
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
        routing, tx = setup.chain_for(saved, named_params(self.param_groups))
        pairs = setup.regroup(tx, self.param_groups)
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
