"""What a matrix costs to compute and to move, and from that which matrices replicas share and which each recomputes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch

from ..plan.layout import Layout
from ..plan.matrices import Block

# FLOPs and bytes of memory a second: an H100 on the kernels, and a few CPU cores.
_GPU_RATES = 5e14, 3e12
_CPU_RATES = 2e11, 5e10
# The memory traffic of norm, momentum and parameter update, which collectives can hide behind too.
_PASS_BYTES_AN_ELEMENT = 28
# Of the shorter of computing and communicating, the share that the longer fails to hide.
_EXPOSED = 0.5
# Moving an element to its owner and back takes as long as this many FLOPs, on NVLink.
_FLOPS_A_TRIP = 6000


class Link(NamedTuple):
    """Bytes a second that one rank sends, and the number of consecutive ranks that make a node."""

    within_node: float
    between_nodes: float
    node_size: int

    def all_to_all_seconds(self, ranks: np.ndarray) -> float:
        """For each byte that a rank has, in equal parts for all of `ranks`."""
        near = self._on_first_node(ranks)
        return max((near - 1) / self.within_node, (len(ranks) - near) / self.between_nodes) / len(ranks)

    def all_gather_seconds(self, ranks: np.ndarray) -> float:
        """For each byte of the result. A ring leaves a node over the links of all its members there."""
        near = self._on_first_node(ranks)
        rate = self.within_node if near == len(ranks) else min(self.within_node, near * self.between_nodes)
        return (1 - 1 / len(ranks)) / rate

    def _on_first_node(self, ranks: np.ndarray) -> int:
        return int((ranks // self.node_size == ranks[0] // self.node_size).sum())


_link: ContextVar[Link | None] = ContextVar("link", default=None)


@contextmanager
def link_rates(
    *, within_node: float | None = None, between_nodes: float | None = None, node_size: int | None = None
) -> Iterator[None]:
    """Inside the block, plan for links of these bytes a second. Overrides `DMUON_FX_LINK`.

    The rates decide only which matrices replicas share and which each of them recomputes.
    """
    given = zip((within_node, between_nodes, node_size), current_link(), strict=True)
    token = _link.set(_checked(*(old if new is None else new for new, old in given)))
    try:
        yield
    finally:
        _link.reset(token)


def current_link() -> Link:
    if link := _link.get():
        return link
    # NVLink and 400 Gb/s InfiniBand, as NCCL achieves them.
    defaults = ["350e9", "45e9", os.environ.get("LOCAL_WORLD_SIZE") or "8"]
    given = text.split(",") if (text := os.environ.get("DMUON_FX_LINK")) else []
    try:
        return _checked(*map(float, given + defaults[len(given) :]))
    except (TypeError, ValueError):
        raise ValueError(
            f"DMUON_FX_LINK is {text!r}. It must be bytes a second within a node and between nodes, and optionally "
            "the ranks in a node, as in 350e9,45e9,8."
        ) from None


def _checked(within_node: float, between_nodes: float, node_size: float) -> Link:
    if not (within_node > 0 and between_nodes > 0 and node_size >= 1):
        raise ValueError(
            f"the link has rates of {within_node} and {between_nodes} bytes a second, and {node_size} ranks a node. "
            "All must be positive."
        )
    return Link(float(within_node), float(between_nodes), int(node_size))


def flops(block: Block) -> float:
    """Of a Halley step and a quintic. Those of other schedules are nearly in proportion."""
    short, long = sorted((block.rows, block.cols))
    return block.count * short**2 * (3 * long + 5.3 * short)


def numel(block: Block) -> int:
    return block.count * block.rows * block.cols


def owners_cost(block: Block) -> float:
    """In FLOPs, with the time that its owner's link is busy."""
    return flops(block) + _FLOPS_A_TRIP * numel(block)


def worth_sharing(
    blocks: Sequence[Block], layout: Layout, link: Link, itemsize: int, round_bytes: int, device: torch.device
) -> np.ndarray:
    """For each block, whether one replica should compute it for all, which saves FLOPs and costs an all-gather.

    Those with the most FLOPs for their bytes are shared, and as many of them as gives the shortest step.
    """
    flop_rate, memory_rate = _CPU_RATES if device.type == "cpu" else _GPU_RATES
    shards, replicas = layout.shards, layout.replicas
    seconds = np.array([flops(block) / flop_rate for block in blocks])
    local_bytes = np.array([numel(block) * itemsize / shards for block in blocks])
    order = np.argsort(-seconds / local_bytes, kind="stable")
    seconds, local_bytes = seconds[order], local_bytes[order]

    def first(values: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
        """Over the blocks that are shared, for each number of them from none to all."""
        return combine.accumulate(np.append(0.0, values))

    def rest(values: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
        return first(values[::-1], combine)[::-1]

    # Only as many owners work at once as two rounds have room for the results of.
    owners = np.clip(2 * round_bytes / local_bytes, 1, shards * replicas)
    computing = np.maximum(first(seconds / owners), first(seconds, np.maximum))
    computing += np.maximum(rest(seconds) / shards, rest(seconds, np.maximum))
    computing += local_bytes.sum() / itemsize * _PASS_BYTES_AN_ELEMENT / memory_rate
    moving = first(local_bytes) * link.all_gather_seconds(layout.rank_grid[:, 0])
    moving += 2 * (first(local_bytes) / replicas + rest(local_bytes)) * link.all_to_all_seconds(layout.rank_grid[0])
    total = np.maximum(computing, moving) + _EXPOSED * np.minimum(computing, moving)
    total[:-1][np.arange(len(blocks)) % replicas > 0] = np.inf  # replicas gather fastest in equal parts
    return np.argsort(order) < len(blocks) - total[::-1].argmin()
