"""Drives an exchange's rounds: the collectives, their overlap with the products, and the buffers' lifetimes.

The caller's stream packs and unpacks, two more run the owners' products, and all collectives go on a fourth, in the
same order on every rank. That order also frees each buffer before the next round needs it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .buffers import Round
from .group import all_gather_, all_to_all
from .rounds import OWNER_BUFFERS, PRODUCT_STREAMS, SHARD_BUFFERS, Rounds

_HIGHEST_PRIORITY = -3  # a collective gets the first multiprocessors that a product leaves


class ExchangeWorker(Protocol):
    """What a backend does in each round. Each method sees the rounds in order, but earlier methods run ahead."""

    def pack(self, round: Round, shards: Tensor) -> None:
        """Writes `round.sent`: the update, after the stages before the matrixwise one."""

    def advance(self, round: Round) -> None:
        """May run those stages on the rest of `round.returned`, which other replicas send. Or else `unpack` does."""

    def can_overlap(self, round: Round) -> bool:
        """Whether `compute` touches nothing but its buffer and its stream's scratch, and so may use another stream."""

    def compute(self, round: Round, owned: Tensor, stream: int) -> None:
        """Overwrites `round.owned` with the matrixwise stage's results."""

    def unpack(self, round: Round, shards: Tensor) -> None:
        """Takes `round.returned` through the remaining stages, and finishes the leaves in `round.completes`."""


def run_rounds(
    rounds: Rounds,
    worker: ExchangeWorker,
    attempt: Callable[[Callable[[], Any]], Any],
    alongside: Callable[[], Any] | None,
) -> None:
    """Every call of the worker goes through `attempt`, which may put an error off and skip the calls after it.

    `alongside` is called once, when as many rounds are under way as the buffers hold.
    """
    for i, device in enumerate(rounds.buffers):
        with torch.accelerator.device_index(device.index):
            _Exchange(rounds, worker, attempt, device).run(None if i else alongside)


@cache
def _streams(device: torch.device) -> tuple[Any, ...]:
    """That of the collectives, and those of the products."""
    if device.type == "cpu":
        return (torch.cpu.Stream(),) * (1 + PRODUCT_STREAMS)
    stream = torch.get_device_module(device).Stream
    return stream(device, priority=_HIGHEST_PRIORITY), *(stream(device) for _ in range(PRODUCT_STREAMS))


class _Exchange:
    """The rounds on one device, in one step."""

    def __init__(
        self, rounds: Rounds, worker: ExchangeWorker, attempt: Callable[[Callable[[], Any]], Any], device: torch.device
    ) -> None:
        self._rounds, self._worker, self._attempt = rounds, worker, attempt
        self._own = [i for i, round in enumerate(rounds.all) if round.device == device]
        module, self._buffers = torch.get_device_module(device), _Buffers(rounds, device)
        self._main, (self._link, *self._products) = module.current_stream(device.index), _streams(device)
        # Quicker than entering a stream's context. The CPU has only one stream.
        self._set_stream = getattr(module, "set_stream", id)
        self._done: dict[int, Any] = {}
        """By round, an event after its latest part."""
        self._forked: set[Any] = set()

    def run(self, alongside: Callable[[], Any] | None) -> None:
        try:
            for i in self._own[:SHARD_BUFFERS]:
                self._start(i)
            # Work that nothing waits for comes after the first sends, and before the first wait for a reply.
            for i in self._own[:SHARD_BUFFERS]:
                self._advance(i)
            if alongside:
                self._attempt(alongside)
            for i in self._own:
                self._unpack(i)
                if i + SHARD_BUFFERS <= self._own[-1]:  # it takes over the shard buffer
                    self._start(i + SHARD_BUFFERS)
                    self._advance(i + SHARD_BUFFERS)
        except BaseException:
            for stream in self._forked:  # before the allocator can hand the buffers out again
                self._main.wait_stream(stream)
            raise

    def _start(self, i: int) -> None:
        """Packs and sends a round, and queues as much of the earlier ones as must come first."""
        round = self._rounds.all[i]
        self._attempt(lambda: self._worker.pack(round, self._buffers.shards(i)))
        self._done[i] = self._main.record_event()
        if i - OWNER_BUFFERS >= self._own[0]:  # it hands over the owner buffer
            self._on(self._link, i - OWNER_BUFFERS, self._buffers.reply)
        if round.hops:
            self._on(self._link, i, self._buffers.send)
        if i > self._own[0]:  # only now, since on the caller's stream it would hold up the packing
            self._compute(i - 1)
        if i == self._own[-1]:
            self._compute(i)
            for left in self._own[-OWNER_BUFFERS:]:
                self._on(self._link, left, self._buffers.reply)

    def _compute(self, i: int) -> None:
        round, number = self._rounds.all[i], self._rounds.streams[i]

        def compute(i: int) -> None:
            self._attempt(lambda: self._worker.compute(round, self._buffers.owned(i), number))

        if round.owned:
            overlaps = self._attempt(lambda: self._worker.can_overlap(round))
            self._on(self._products[number] if overlaps else self._main, i, compute)

    def _advance(self, i: int) -> None:
        self._attempt(lambda: self._worker.advance(self._rounds.all[i]))

    def _unpack(self, i: int) -> None:
        self._main.wait_event(self._done[i])
        self._attempt(lambda: self._worker.unpack(self._rounds.all[i], self._buffers.shards(i)))

    def _on(self, stream: Any, i: int, part: Callable[[int], None]) -> None:
        """Runs a part of round `i` on this stream, after the part before it."""
        self._forked.add(stream)
        stream.wait_event(self._done[i])
        try:
            self._set_stream(stream)
            part(i)
        finally:
            self._set_stream(self._main)
        self._done[i] = stream.record_event()


class _Buffers:
    """One allocation for all of an exchange, and the collectives between its parts."""

    def __init__(self, rounds: Rounds, device: torch.device) -> None:
        self._rounds, sizes = rounds.all, rounds.buffers[device]
        self._parts = torch.empty(sum(sizes), dtype=torch.uint8, device=device).split_with_sizes(sizes)

    def shards(self, i: int) -> Tensor:
        return self._view(i, i % SHARD_BUFFERS, sum(self._rounds[i].windows))

    def owned(self, i: int) -> Tensor:
        if hops := self._rounds[i].hops:
            return self._view(i, SHARD_BUFFERS + i % OWNER_BUFFERS, sum(hops[-1].gets))
        return self.shards(i)[self._rounds[i].window]

    def send(self, i: int) -> None:
        hops, source = self._rounds[i].hops, self.shards(i)[self._rounds[i].window]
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
