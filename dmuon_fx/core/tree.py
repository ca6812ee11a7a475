"""Pytrees as flat lists of named leaves."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from ..kernels.selection import Selection
from ..sharding.dtensor import layout_of, on_same_mesh, spec_of, spell
from ..sharding.layout import Layout
from .modes import is_plain
from .recent import Recent

PyTree: TypeAlias = Any

_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_structures: Recent[tuple[optree.PyTreeSpec, Selection]] = Recent(32)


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
        return optree.tree_flatten(tree, none_is_leaf=True)
    spec, order = _structures.get(outline, lambda: _structure(tree))
    return list(order.take(leaves)), spec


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
    """With what takes the leaves from the dicts' own order to optree's."""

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


def check_tensor(tree_name: str, path: str, value: object) -> None:
    where = f"{tree_name} leaf {path!r}"
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{where} is a {type(value).__name__}, not a tensor. "
            "Pass a pytree of tensors, such as dict(model.named_parameters())."
        )
    if value.layout != torch.strided:
        raise TypeError(f"{where} is sparse. Call .to_dense() on it, or build the embedding with sparse=False.")
    if value.is_complex():
        raise TypeError(f"{where} is complex ({value.dtype}). Pass torch.view_as_real() of it.")
    if value.dtype not in DTYPES:
        raise TypeError(
            f"{where} has dtype {value.dtype}, which cannot be optimized. "
            "Leave it out of the tree, or cast it to float16, bfloat16, float32 or float64."
        )


def describe(tree_name: str, paths: Sequence[str], values: Sequence[Any]) -> list[Leaf]:
    """The tensors among `values`; `Leaf.index` counts those alone."""
    leaves: list[Leaf] = []
    layouts: dict[Any, Layout | None] = {}
    for path, value in zip(paths, values, strict=True):
        if value is not None:
            check_tensor(tree_name, path, value)
            layout = layout_of(f"{tree_name} leaf {path!r}", value, layouts)
            distributed = spec_of(value) is not None
            leaves.append(Leaf(len(leaves), path, value.shape, value.dtype, value.device, layout, distributed))
    return leaves


def check_untied(paths: Sequence[str], params: Sequence[Any]) -> None:
    def identity(param: Tensor) -> object:
        """`state_dict()` and `detach()` give tied weights two objects over one memory."""
        in_memory = type(param) in (Tensor, torch.nn.Parameter) and is_plain(()) and param.data_ptr()
        return (param.device, param.data_ptr(), param.shape, param.stride()) if in_memory else id(param)

    seen: dict[object, str] = {}
    for path, param in zip(paths, params, strict=True):
        if param is not None and (first := seen.setdefault(identity(param), path)) != path:
            raise ValueError(
                f"params leaves {first!r} and {path!r} are the same tensor, and whether their gradients "
                "add up cannot be known. Keep one of them, as dict(model.named_parameters()) does."
            )


def match(
    tree_name: str, paths: Sequence[str], values: Sequence[Any], param_paths: Sequence[str], params: Sequence[Any]
) -> list[int]:
    """For each entry of `params`, the position of its counterpart in `values`, which is None or fits it."""
    position = {path: i for i, path in enumerate(paths)}
    for path in sorted(position.keys() ^ set(param_paths)):
        has, lacks = (tree_name, "params") if path in position else ("params", tree_name)
        raise ValueError(
            f"{has} has a leaf {path!r} and {lacks} does not. "
            f"Give both trees the same structure, with None in {tree_name} for a parameter to leave alone."
        )
    for path, param in zip(param_paths, params, strict=True):
        value = values[position[path]]
        if value is None:
            continue
        check_tensor(tree_name, path, value)
        if param is None:
            raise ValueError(f"{tree_name} leaf {path!r} is a tensor but its parameter is None. Make both None.")
        if value.shape != param.shape or value.device != param.device:
            raise ValueError(
                f"{tree_name} leaf {path!r} is {tuple(value.shape)} on {value.device} but its parameter is "
                f"{tuple(param.shape)} on {param.device}. Give it the parameter's shape and device."
            )
        if not on_same_mesh(spec_of(value), spec_of(param)):
            raise ValueError(
                f"{tree_name} leaf {path!r} is {spell(spec_of(value))} but its parameter is {spell(spec_of(param))}. "
                "Put both on one mesh."
            )
    return [position[path] for path in param_paths]
