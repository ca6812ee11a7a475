"""Drives an exchange's rounds: the collectives, their overlap with the products, and the buffers' lifetimes."""

from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .buffers import Round
from .group import all_gather_, all_to_all
from .rounds import OWNER_BUFFERS, RELAY_BUFFERS, SHARD_BUFFERS

_BUFFER_ALIGNMENT = 256


class ExchangeWorker(Protocol):
    """What a backend does in each round. Each method sees the rounds in order, but `pack` runs ahead."""

    def pack(self, round: Round, sent: Tensor) -> None:
        """Writes `round.sent`: the update, after the stages before the matrixwise one."""

    def compute(self, round: Round, received: Tensor, replied: Tensor) -> None:
        """Runs the matrixwise stage on `round.owned`. The two tensors are one: a result overwrites its matrix."""

    def unpack(self, round: Round, returned: Tensor) -> None:
        """Takes `round.returned` through the remaining stages, and finishes the leaves in `round.completes`."""


def run_rounds(rounds: Sequence[Round], worker: ExchangeWorker) -> None:
    """While one round is computed, the next one's shards and the last one's results are on their way."""
    for device, own in groupby(rounds, key=lambda round: round.device):
        _run(list(own), worker, device)


def _run(rounds: Sequence[Round], worker: ExchangeWorker, device: torch.device) -> None:
    # All collectives go on one stream, in the same order on every rank. That order also frees each buffer in time.
    streams = torch.get_device_module(device)
    main, link = streams.current_stream(device), _link_stream(device)
    buffers, sent, replied = _Buffers(rounds, device), [], []
    try:
        for i in range(len(rounds) + 2):
            if i < len(rounds):
                worker.pack(rounds[i], buffers.shards(i))
                link.wait_stream(main)
                with streams.stream(link):
                    buffers.send(i)
                sent.append(link.record_event())
            if 1 <= i <= len(rounds):
                main.wait_event(sent[i - 1])
                worker.compute(rounds[i - 1], owned := buffers.owned(i - 1), owned)
                link.wait_stream(main)
                with streams.stream(link):
                    buffers.reply(i - 1)
                replied.append(link.record_event())
            if i >= 2:
                main.wait_event(replied[i - 2])
                worker.unpack(rounds[i - 2], buffers.shards(i - 2))
    finally:
        main.wait_stream(link)  # before the allocator can hand the buffers out again


@cache
def _link_stream(device: torch.device) -> Any:
    return torch.cpu.Stream() if device.type == "cpu" else torch.get_device_module(device).Stream(device, priority=-1)


def buffer_sizes(rounds: Sequence[Round]) -> list[int]:
    """The bytes of the shard buffers, the owner buffers and the relay buffers. Rounds take turns at the first two."""
    sizes = [0] * (SHARD_BUFFERS + OWNER_BUFFERS + RELAY_BUFFERS)
    for i, round in enumerate(rounds):
        needs = {i % SHARD_BUFFERS: sum(round.windows)}
        if round.hops:
            needs[SHARD_BUFFERS + i % OWNER_BUFFERS] = sum(round.hops[-1].gets)
            needs[-1] = needs[-2] = max((sum(hop.gets) for hop in round.hops[:-1]), default=0)
        for place, size in needs.items():
            sizes[place] = max(sizes[place], size * round.dtype.itemsize)
    return [size + -size % _BUFFER_ALIGNMENT for size in sizes]


class _Buffers:
    """One allocation for all of an exchange, and the collectives between its parts."""

    def __init__(self, rounds: Sequence[Round], device: torch.device) -> None:
        self._rounds, sizes = rounds, buffer_sizes(rounds)
        self._parts = torch.empty(sum(sizes), dtype=torch.uint8, device=device).split_with_sizes(sizes)

    def shards(self, i: int) -> Tensor:
        return self._view(i, i % SHARD_BUFFERS, sum(self._rounds[i].windows))

    def owned(self, i: int) -> Tensor:
        if hops := self._rounds[i].hops:
            return self._view(i, SHARD_BUFFERS + i % OWNER_BUFFERS, sum(hops[-1].gets))
        return self.shards(i)[self._rounds[i].window]

    def send(self, i: int) -> None:
        if not (hops := self._rounds[i].hops):
            return
        source = self.shards(i)[self._rounds[i].window]
        for hop in hops[:-1]:
            relayed, regrouped = (self._view(i, place, sum(hop.gets)) for place in (-1, -2))
            all_to_all(hop.handle, relayed, source, hop.gets, hop.gives)
            source = _transpose(relayed, hop.segments, regrouped)
        all_to_all(hops[-1].handle, self.owned(i), source, hops[-1].gets, hops[-1].gives)

    def reply(self, i: int) -> None:
        round, shards = self._rounds[i], self.shards(i)
        if hops := round.hops:
            source = self.owned(i)
            for hop, earlier in zip(hops[:0:-1], hops[-2::-1], strict=True):
                relayed, regrouped = (self._view(i, place, sum(hop.gives)) for place in (-1, -2))
                all_to_all(hop.handle, relayed, source, hop.gives, hop.gets)
                source = _transpose(relayed, earlier.segments.T, regrouped)
            all_to_all(hops[0].handle, shards[round.window], source, hops[0].gives, hops[0].gets)
        all_gather_(round.replica_group, shards, round.windows)

    def _view(self, i: int, place: int, size: int) -> Tensor:
        return self._parts[place].view(self._rounds[i].dtype)[:size]


def _transpose(source: Tensor, sizes: np.ndarray, target: Tensor) -> Tensor:
    """Copies segments of these sizes, which lie row by row, so that they lie column by column."""
    segments = source.split_with_sizes(sizes.ravel().tolist())
    order = np.arange(sizes.size).reshape(sizes.shape).T.ravel()
    return torch.cat([segments[i] for i in order], out=target)
