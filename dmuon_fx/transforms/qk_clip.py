"""QK-clip, which makes Muon into MuonClip (Kimi Team, arXiv 2507.20534)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..plan.hyper import Hyper, check_hyper
from ..plan.stages import LeafView, Sums, Tensors
from ..plan.tree import bare_path
from ..runtime.transform import Transform
from .custom import reduction

_SUFFIXES = ("", ".weight", ".bias", "_weight", "_bias")


def qk_clip(
    max_logits: Mapping[str, Tensor],
    threshold: Hyper = 100.0,
    *,
    head_dim: int,
    query: str = "q_proj",
    key: str | None = "k_proj",
    qkv: str | None = None,
    interleaved: bool = False,
) -> Transform:
    """After the step, shrink the logits of each head whose largest exceeds `threshold` by `threshold / largest`.

    `max_logits` maps each attention module's path to a `[heads]` tensor, which every step looks up afresh.
    `query` and `key` name the module's projections, or else `qkv` names a fused one. Its rows are all queries, all
    keys and all values or, if `interleaved`, each key's queries, then that key and its value. Put it last in the chain.
    """
    if not (isinstance(max_logits, Mapping) and max_logits):
        raise TypeError("max_logits must map each attention module's path to a tensor of its heads' largest logits.")
    for path, logits in max_logits.items():
        if not isinstance(logits, Tensor) or type(logits).__name__ == "DTensor" or logits.ndim != 1 or not len(logits):
            raise ValueError(f"max_logits[{path!r}] must be a plain tensor of shape [heads], over all ranks' heads.")
    if head_dim < 1:
        raise ValueError(f"head_dim is {head_dim}. Pass the number of rows that each query head has.")
    modules = tuple([(path, len(logits)) for path, logits in max_logits.items()])
    heads, threshold = (
        _Heads(modules, int(head_dim), query, key, qkv, bool(interleaved)),
        check_hyper("threshold", threshold, 0),
    )
    return reduction(
        _no_terms, _factors, _shrink, over=heads, final=True, name="qk_clip", max_logits=max_logits, threshold=threshold
    )


def _no_terms(update: Tensor, leaf: LeafView) -> Tensors:
    return {}


def _factors(sums: Sums, state: Tensors, max_logits: Tensor, threshold: Tensor) -> tuple[Tensors, Tensors]:
    """For each head in turn: 1, its factor's root, and its factor. An overflowed logit must not zero a head."""
    over = (max_logits > threshold) & (max_logits < torch.inf)
    factors = threshold.where(over, 1.0) / max_logits.where(over, 1.0)
    table = torch.stack([torch.ones_like(factors), factors.sqrt(), factors], 1).flatten()
    assert isinstance(sums.size, Tensor)
    return {"scale": table[: len(sums.size)]}, {}


def _shrink(update: Tensor, leaf: LeafView, scale: Tensor) -> Tensor:
    # scale · (param + update) - param, in a form that leaves the update exact where the scale is 1.
    return torch.addcmul(update * scale, scale - 1, leaf.param)


@dataclass(frozen=True)
class _Heads:
    """Finds the projections' leaves, and each row's entry in `_factors`."""

    modules: tuple[tuple[str, int], ...]
    head_dim: int
    query: str
    key: str | None
    qkv: str | None
    interleaved: bool

    def __call__(self, shapes: Mapping[str, torch.Size | None]) -> dict[str, np.ndarray]:
        entries: dict[str, np.ndarray] = {}
        first = 0
        for module, heads in self.modules:
            ones = 3 * np.arange(first, first := first + heads)
            for path, by_head in self._module(module, ones, shapes).items():
                entries[path] = by_head.repeat(self.head_dim)
        return entries

    def _module(self, module: str, ones: np.ndarray, shapes: Mapping[str, torch.Size | None]) -> dict[str, np.ndarray]:
        """A key that several heads share stays as it is, and each of their queries takes its whole factor."""
        heads, roots, wholes = len(ones), ones + 1, ones + 2
        divisors = [count for count in range(1, heads + 1) if heads % count == 0]
        if self.qkv:
            entries = {}
            for path, total in self._find(module, self.qkv, [heads + 2 * count for count in divisors], shapes).items():
                unchanged = ones[: (total - heads) // 2]
                parts = (roots, roots, unchanged) if total == 3 * heads else (wholes, unchanged, unchanged)
                groups = len(unchanged) if self.interleaved else 1
                entries[path] = np.hstack([part.reshape(groups, -1) for part in parts]).ravel()
            return entries
        queries = self._find(module, self.query, [heads], shapes)
        keys = self._find(module, self.key, divisors, shapes) if self.key else {}
        if set(keys.values()) == {heads}:
            return dict.fromkeys([*queries, *keys], roots)
        return dict.fromkeys(queries, wholes)

    def _find(
        self, module: str, name: str, allowed: list[int], shapes: Mapping[str, torch.Size | None]
    ) -> dict[str, int]:
        """A projection's weight and bias, each with its number of heads."""
        stem = f"{module}.{name}".lstrip(".")
        stems = dict.fromkeys([bare_path(stem), bare_path(stem).removeprefix("module.")])
        paths = [stem + suffix for stem in stems for suffix in _SUFFIXES if stem + suffix in shapes]
        if not paths:
            raise ValueError(
                f"qk_clip finds no leaf '{stem}.weight' among such as {list(shapes)[:3]}. Key max_logits by the "
                "attention modules' paths, and name their projections with query= and key=, or with qkv=."
            )
        found = {}
        for path in paths:
            if (shape := shapes[path]) is not None:
                if len(shape) not in (1, 2) or shape[0] / self.head_dim not in allowed:
                    raise ValueError(
                        f"leaf {path!r} has shape {tuple(shape)}, but max_logits[{module!r}] and head_dim="
                        f"{self.head_dim} call for {' or '.join(str(count * self.head_dim) for count in allowed)} "
                        "rows. Correct those. qk_clip takes only weights stored as (out, in), as nn.Linear's are."
                    )
                found[path] = shape[0] // self.head_dim
        return found
