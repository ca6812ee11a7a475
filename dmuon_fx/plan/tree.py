"""Pytrees as flat lists of named leaves."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from itertools import count
from typing import Any

import optree
import torch
from torch import Tensor

from ..cache import LruCache
from ..selection import Selection
from .layout import Layout

type PyTree = Any

_NAMESPACE = "dmuon_fx"  # of the containers that are registered with optree here
_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_structures: LruCache[tuple[optree.PyTreeSpec, Selection]] = LruCache(32)


@dataclass(frozen=True)
class Leaf:
    """What planning may know of a parameter: never its values."""

    index: int
    path: str
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    layout: Layout | None = None
    """Where it lies among ranks; None if no other rank shares it. `shape` is the whole leaf's."""
    distributed: bool = False
    """It is a DTensor, if only on a mesh of one rank."""
    on_host: bool = False
    """Its values lie in host memory although `device` is a GPU, as under FSDP2's CPU offload."""

    @property
    def local_shape(self) -> torch.Size:
        return torch.Size(self.layout.local_shape) if self.layout else self.shape

    def local_rows(self, start: int, stop: int) -> tuple[int, int]:
        """Where `leaf[start:stop]` lies in this rank's shard."""
        return self.layout.local_rows(start, stop) if self.layout else (start, stop)

    @property
    def work_dtype(self) -> torch.dtype:
        return work_dtype(self.dtype)

    def placeholder(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def work_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def flatten(tree: PyTree) -> tuple[list[Any], optree.PyTreeSpec]:
    # Most of optree's time goes into asking whether each tensor is a container, which a known structure spares it.
    leaves: list[Any] = []
    if type(tree) is not dict or (outline := _outline(tree, leaves)) is None:
        return _flatten_any(tree)
    spec, order = _structures.get(outline, lambda: _structure(tree))
    return list(order.take(leaves)), spec


def _flatten_any(tree: PyTree) -> tuple[list[Any], optree.PyTreeSpec]:
    leaves, spec = optree.tree_flatten(tree, none_is_leaf=True, namespace=_NAMESPACE)
    if unregistered := [kind for kind in set(map(type, leaves)) if is_dataclass(kind) and not _is_leaf(kind)]:
        for kind in unregistered:
            _register_dataclass(kind)
        return _flatten_any(tree)
    return leaves, spec


def _register_dataclass(kind: type) -> None:
    names = tuple(field.name for field in fields(kind))

    def split(node: Any) -> tuple[list[Any], None, tuple[str, ...]]:
        return [getattr(node, name) for name in names], None, names

    def join(_: object, children: Iterable[Any]) -> Any:
        return new_dataclass(kind, dict(zip(names, children, strict=True)))

    with suppress(ValueError):  # another thread came first
        optree.register_pytree_node(kind, split, join, namespace=_NAMESPACE)


def new_dataclass(kind: type, values: dict[str, Any]) -> Any:
    """An instance with these fields. Its `__init__` is not called, since that may check or derive them."""
    instance: Any = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(instance, name, value)
    return instance


def _outline(tree: dict[Any, Any], leaves: list[Any]) -> list[Any] | None:
    """The keys at each level of nested dicts of tensors, or None for any other tree. Adds the leaves as they come."""
    if all(map(_is_leaf, set(map(type, tree.values())))):
        leaves += tree.values()
        return list(tree)
    inner: list[Any] = []
    for value in tree.values():
        if value is None or isinstance(value, Tensor):
            leaves.append(value)
            inner.append(None)
        elif type(value) is dict and (outline := _outline(value, leaves)) is not None:
            inner.append(outline)
        else:
            return None
    return [list(tree), inner]


@cache
def _is_leaf(kind: type) -> bool:
    return issubclass(kind, Tensor | None)


def _structure(tree: dict[Any, Any]) -> tuple[optree.PyTreeSpec, Selection]:
    """The treespec, and the permutation from the dicts' own order to optree's."""

    def numbered(node: Any, numbers: Iterator[int]) -> Any:
        return {key: numbered(value, numbers) for key, value in node.items()} if type(node) is dict else next(numbers)

    order, spec = optree.tree_flatten(numbered(tree, count()), none_is_leaf=True)
    return spec, Selection(order)


def leaf_paths(spec: optree.PyTreeSpec) -> list[str]:
    """Dotted paths, without the prefixes that DDP, torch.compile and activation checkpointing add."""
    # A NamedTuple's entries are positions, but they have field names too.
    dotted = [".".join(str(getattr(entry, "field", entry.entry)) for entry in path) for path in spec.accessors()]
    split = [bare_path(path).split(".") for path in dotted]
    while split and all(len(parts) > 1 and parts[0] == "module" for parts in split):
        split = [parts[1:] for parts in split]
    paths = [".".join(parts) or "param" for parts in split]
    for path, times in Counter(paths).items():
        if times > 1:
            raise ValueError(f"{times} leaves have the path {path!r}, and state is kept by path. Rename one of them.")
    return paths


def bare_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)
