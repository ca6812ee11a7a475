"""A tree on several devices in one process, as `device_map="auto"` makes: each has a backend for its own leaves."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from ..cache import ByPart, LruCache
from ..plan.plan import Fusion, Pass, Phase, Read
from ..sharding.exchange import ExchangeWorker
from ..sharding.owners import Exchange
from ..sharding.rounds import Rounds
from .reduce import run_reductions
from .step import Backend, NewState, Step, moved
from .torch.backend import TorchBackend


class SeveralDevices:
    def __init__(self, step: Step, backend_on: Callable[[torch.device], Backend], programs: LruCache[Any]) -> None:
        self.step, self._backend_on = step, cache(backend_on)
        self._parts: ByPart = programs.get("devices", ByPart)

    def phases(self) -> Sequence[Phase]:
        return self.step.plan.phases

    def sums(self, read: Read) -> Tensor:
        parts = [backend.sums(part) for backend, part in self._split(read)]  # all devices start before any is awaited
        return reduce(torch.add, (moved(sums, self.step.plan.device) for sums in parts))

    def run_read(self, read: Read) -> list[NewState]:
        return run_reductions(self.step, read, self.step.attempt(self.sums, read))

    def run_pass(self, phase: Pass) -> None:
        for backend, part in self._split(phase):
            backend.run_pass(part)

    def worker(self, exchange: Exchange, rounds: Rounds) -> ExchangeWorker:
        devices = {fusion.leaf.device for fusion in exchange.fusions}
        backend = self._backend_on(*devices) if len(devices) == 1 else TorchBackend(self.step)
        return backend.worker(exchange, rounds)

    def _split[T: (Pass, Read)](self, phase: T) -> list[tuple[Backend, T]]:
        def split() -> dict[torch.device, T]:
            fusions: dict[torch.device, list[Fusion]] = {}
            for fusion in phase.fusions:
                fusions.setdefault(fusion.leaf.device, []).append(fusion)
            return {device: replace(phase, fusions=tuple(own)) for device, own in fusions.items()}

        return [(self._backend_on(device), part) for device, part in self._parts.get(phase, None, split).items()]
