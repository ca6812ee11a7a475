"""Drives an exchange's rounds: the collectives, their overlap with the products, and the buffers' lifetimes."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..plan.layout import RankGroup
from .group import all_to_all, start_all_reduce_
from .rounds import Round


class ExchangeWorker(Protocol):
    """What an engine does in each round. Each method sees the rounds in order, but `pack` runs ahead."""

    def pack(self, round: Round, sent: Tensor) -> None:
        """Writes `round.sent`: the update, after the stages before the matrixwise one."""

    def compute(self, round: Round, received: Tensor, replied: Tensor) -> None:
        """Runs the matrixwise stage on `round.owned`."""

    def unpack(self, round: Round, returned: Tensor) -> None:
        """Takes `round.returned` through the remaining stages, and finishes the leaves in `round.completes`."""


class _Flight:
    """A collective under way. It holds the source, which the allocator must not hand out before the wait."""

    def __init__(self, work: Any, result: Tensor, source: Tensor | None = None) -> None:
        self.work, self.result, self.source = work, result, source

    def land(self) -> Tensor:
        self.work.wait()
        result = self.result
        del self.work, self.result, self.source
        return result


def run_rounds(rounds: Sequence[Round], courier: ExchangeWorker) -> None:
    """While one round is computed, the next one's pieces and the last one's results are on their way."""

    def send(round: Round) -> _Flight:
        gives, gets = round.splits.sent, round.splits.received
        sent, received = _buffer(round, sum(gives)), _buffer(round, sum(gets))
        courier.pack(round, sent)
        return _Flight(all_to_all(round.group, received, sent, gets, gives), received, sent)

    def reply(round: Round, inbound: _Flight) -> _Flight:
        gives, gets = round.splits.replied, round.splits.returned
        received, replied = inbound.land(), _buffer(round, sum(gives))
        courier.compute(round, received, replied)
        returned = _buffer(round, round.size)
        window = returned.zero_()[round.window] if round.copies else returned
        return _Flight(all_to_all(round.group, window, replied, gets, gives), returned, replied)

    def share(group: RankGroup, outbound: _Flight) -> _Flight:
        returned = outbound.land()
        return _Flight(
            start_all_reduce_(group, returned.view(torch.int32)), returned
        )  # as integers, every bit survives

    inbound: list[_Flight] = []
    outbound: list[_Flight] = []
    for i in range(len(rounds) + 2):
        if i < len(rounds):
            inbound.append(send(rounds[i]))
        for group in rounds[i - 2].copies if i >= 2 else ():
            outbound[i - 2] = share(group, outbound[i - 2])
        if 1 <= i <= len(rounds):
            outbound.append(reply(rounds[i - 1], inbound[i - 1]))
        if i >= 2:
            courier.unpack(rounds[i - 2], outbound[i - 2].land())


def _buffer(round: Round, size: int) -> Tensor:
    return torch.empty(size, dtype=round.dtype, device=round.device)
