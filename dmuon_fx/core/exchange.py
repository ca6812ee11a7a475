"""Drives an exchange's rounds: the collectives, their overlap with the products, and the buffers' lifetimes."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .rounds import Round


class Courier(Protocol):
    """What an engine does in each round. Each method sees the rounds in order, but `pack` runs ahead."""

    def pack(self, round: Round, sent: Tensor) -> None:
        """Writes `round.sent`: the update, after the stages before the matrixwise one."""

    def compute(self, round: Round, received: Tensor, replied: Tensor) -> None:
        """Runs the matrixwise stage on `round.owned`."""

    def unpack(self, round: Round, returned: Tensor) -> None:
        """Takes `round.returned` through the remaining stages, and finishes the leaves in `round.completes`."""


class _Flight:
    """An all-to-all under way. It holds the source, which the allocator must not hand out before the wait."""

    def __init__(self, round: Round, source: Tensor, gives: list[int], gets: list[int]) -> None:
        self.source, self.target = source, _buffer(round, gets)
        self.work = round.team.all_to_all(self.target, source, gets, gives)

    def land(self) -> Tensor:
        self.work.wait()
        target = self.target
        del self.source, self.target, self.work
        return target


def run_rounds(rounds: Sequence[Round], courier: Courier) -> None:
    """While one round is computed, the next one's pieces and the last one's results are on their way."""

    def send(round: Round) -> _Flight:
        sent = _buffer(round, round.splits.sent)
        courier.pack(round, sent)
        return _Flight(round, sent, round.splits.sent, round.splits.received)

    def reply(round: Round, inbound: _Flight) -> _Flight:
        received, replied = inbound.land(), _buffer(round, round.splits.replied)
        courier.compute(round, received, replied)
        return _Flight(round, replied, round.splits.replied, round.splits.returned)

    inbound, outbound = [], []
    for i in range(len(rounds) + 2):
        if i < len(rounds):
            inbound.append(send(rounds[i]))
        if 1 <= i <= len(rounds):
            outbound.append(reply(rounds[i - 1], inbound[i - 1]))
        if i >= 2:
            courier.unpack(rounds[i - 2], outbound[i - 2].land())


def _buffer(round: Round, splits: list[int]) -> Tensor:
    return torch.empty(sum(splits), dtype=round.dtype, device=round.device)
