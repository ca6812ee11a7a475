"""`Optimizer`: the interface that schedulers, checkpoints and trainers expect."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..plan.state import State
from ..plan.tree import Leaf, flatten, leaf_paths
from ..runtime.checks import check_untied
from ..runtime.transform import Transform
from ..transforms.combine import chain
from .groups import Group, branches_of, first_values
from .store import Entry, Store

NamedParams = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor] | nn.Module


class Optimizer(torch.optim.Optimizer):
    """`tx.step_` as a `torch.optim.Optimizer`: `fx.Optimizer(model.named_parameters(), tx)`.

    Each branch of the chain becomes a param group, whose `lr`, `weight_decay`, `momentum`, `betas` and other
    elementwise hyperparameters are read on every step. `params` may also be a list of groups, as in torch.optim, whose
    entries override the chain's values; each is split by branch.
    """

    def __init__(self, params: NamedParams | Iterable[Group], tx: Transform, *, capturable: bool = False) -> None:
        # Trainers wrap optimizers in proxies that forward reads but not writes, so all that changes is in the store.
        self._store = Store(chain(tx))
        self._allocates, self._capturable = True, capturable
        whole = isinstance(params, nn.Module | Mapping | Tensor)
        super().__init__([{"params": params}] if whole else params, {})  # type: ignore[arg-type]
        # Set last, or torch would copy them into every group. OneCycleLR looks here to choose what it cycles.
        self.defaults = {key: value for group in self.param_groups[::-1] for key, value in _values(group).items()}
        if "momentum" in self.defaults:
            self.defaults.pop("betas", None)
        tx.plan({name: p if p.requires_grad else None for name, p in self._named()})  # refuses bad input now

    @property
    def state(self) -> defaultdict[Tensor, Entry]:  # type: ignore[override]
        """Each parameter's state. Reading it allocates it, so that checkpointing never has to fake a step for that."""
        if self._allocates:
            self._store.follow(self.param_groups)
        return self._store.by_param

    @state.setter
    def state(self, state: Mapping[Tensor, Entry]) -> None:
        self._store.by_param = defaultdict(dict, state)

    @property
    def chain_state(self) -> State:
        """The same tensors, nested as `tx.init` nests them: for `fx.clip_stats` and `["skipped"]`."""
        return self._store.nested(self.param_groups)

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step on the parameters that have a gradient. Returns what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._store.step_(self.param_groups)
        return loss

    def add_param_group(self, param_group: Group) -> None:
        """Add named parameters, as one group for each branch that they take."""
        params, names = param_group["params"], param_group.get("param_names")
        named = _with_names(params if names is None else zip(names, params, strict=True))
        param_group = {"capturable": self._capturable, **param_group}
        everything = dict(self._named())
        for name, param in named:
            if name in everything:
                raise ValueError(f"two parameters are named {name!r}. Pass each once, under a name of its own.")
            everything[name] = param
        check_untied(list(everything), list(everything.values()))
        tree = flatten(everything)[1]
        path_of = dict(zip(tree.entries(), leaf_paths(tree), strict=True))
        leaves = [Leaf(i, path_of[name], p.shape, p.dtype, p.device) for i, (name, p) in enumerate(named)]
        branches = branches_of(self._store.tx.nodes, leaves)
        defaults, self.defaults = self.defaults, {}
        try:
            for branch in sorted(set(branches)):
                members = [pair for pair, own in zip(named, branches, strict=True) if own == branch]
                super().add_param_group({**first_values(self._store.tx, branch), **param_group, "params": members})
                self._store.branches.append(branch)
        finally:
            self.defaults = defaults

    def state_dict(self) -> dict[str, Any]:
        """As in torch.optim. Until the state is first used it is empty here, since trainers ask before they shard."""
        self._allocates = bool(self._store.by_param)
        try:
            return super().state_dict()
        finally:
            self._allocates = True

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch.optim, but the state is copied and keeps its dtypes: torch casts it to the parameters'."""
        state_dict = state_dict.copy()
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        saved_groups = state_dict["param_groups"]
        sizes, saved_sizes = (
            [len(group["params"]) for group in groups] for groups in (self.param_groups, saved_groups)
        )
        if sizes != saved_sizes:
            raise ValueError(
                f"the state dict has param groups of {saved_sizes} parameters, and this optimizer of {sizes}. "
                "Load a state that an fx.Optimizer with the same model, chain and labels saved."
            )
        pairs = list(zip(self.param_groups, saved_groups, strict=True))
        keys = {name: key for group, saved in pairs for name, key in _saved_keys(group, saved).items()}
        entries = {name: state_dict["state"][key] for name, key in keys.items() if state_dict["state"].get(key)}
        self._store.load(self.param_groups, entries)
        for group, saved in pairs:
            _load_values(group, saved)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("defaults", "param_groups", "_store", "_allocates", "_capturable")}

    def _named(self) -> list[tuple[str, Tensor]]:
        return [pair for group in self.param_groups for pair in zip(group["param_names"], group["params"], strict=True)]


def _with_names(params: Any) -> list[tuple[str, Tensor]]:
    if isinstance(params, nn.Module | Mapping):
        params = params.named_parameters() if isinstance(params, nn.Module) else params.items()
    named: list[Any] = [params] if isinstance(params, Tensor) else list(params)
    for pair in named:
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], Tensor)):
            raise TypeError(
                f"fx.Optimizer routes parameters by name, but got a {type(pair).__name__} where it needs a "
                "(name, tensor) pair. Pass model.named_parameters(), not model.parameters()."
            )
    return named


def _values(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in ("params", "param_names", "name")}


def _saved_keys(group: Group, saved: Group) -> dict[str, Any]:
    """Each name's key in a saved state: by position, as in torch.optim, unless the same names came in another order."""
    names = group["param_names"]
    # set_optimizer_state_dict has already matched them by name, and passes strings.
    if set(saved.get("param_names", ())) == set(names) and all(isinstance(key, int) for key in saved["params"]):
        names = saved["param_names"]
    return dict(zip(names, saved["params"], strict=True))


@torch.no_grad()
def _load_values(group: Group, saved: Group) -> None:
    for key, value in _values(saved).items():
        if isinstance(group.get(key), Tensor) and isinstance(value, Tensor):
            group[key].copy_(value)  # its owner may still be writing to it
        else:
            group[key] = copy.deepcopy(value)
