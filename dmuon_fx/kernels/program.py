"""A fixed list of launches that can be run again on other tensors.

All scratch is one allocation, the arena, taken for the length of a run. The launches find everything else through a
table of addresses, so a CUDA graph of them stays valid for as long as the arena lands in the same place.
"""

from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..cache import addresses_of
from ..capture import keep_for_replay
from ..selection import Selection
from .launch import Launch, Launcher, Stream, TritonCall, queue_of
from .pointwise.kernel import FIRST_OPERAND, Address, Pointwise, kernel_from
from .syrk.product import Kernels

ALIGNMENT = 256
_WARPS = 8
# An arena this small stays with its queue: among small allocations, it would seldom land in one place.
_KEPT_BYTES = 4 << 20
_MOST_QUEUES = 8
# CUDA copies up to this much from any host memory at once, with no wait for the device. ROCm does not promise it.
_INLINE_BYTES = 0 if torch.version.hip else 64_000
_MOST_FILLS = 3  # so many numbers are written one by one sooner than a table is uploaded


def aligned_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class _Recipe(NamedTuple):
    """How a run's pointers become its table."""

    pools: list[tuple[int, Selection]]
    bases: np.ndarray
    """For each entry, the pointer that its offset is added to."""
    offsets: np.ndarray
    arrays: np.ndarray
    """The entries that decide whether a pass can use vector loads, pass after pass."""
    passes: np.ndarray
    """Where each pass starts in `arrays`."""


class _Queue:
    """What a program keeps for runs that follow each other on the device."""

    def __init__(self, entries: int, numbers: int, scratch: int, device: torch.device, launcher: Launcher) -> None:
        with torch.inference_mode(False):  # or a later step outside that mode could not write these
            self.table = torch.empty(entries + (numbers + 1) // 2, dtype=torch.int64, device=device)
            self.arena = torch.empty(scratch, dtype=torch.uint8, device=device) if scratch <= _KEPT_BYTES else None
            self.float_cells = self.table[entries:].view(torch.int32)[:numbers].unbind()
        self.first_float = self.table.data_ptr() + 8 * entries
        self.launcher = launcher
        # What the table was last written for, with the floats by their bits.
        self.pointers = b""
        self.float_bits: list[int] = []
        self.aligned: tuple[bool, ...] = ()


class Program:
    """A run takes lists of tensors, its pools, and `numbers` values that are floats or 0-d float32 tensors."""

    _queue: _Queue
    """That of the run under way."""

    def __init__(self, kernels: Kernels, numbers: int = 0) -> None:
        self.kernels = kernels
        self._device_index = kernels.device.index if kernels.device.type == "cuda" else -1
        self.scratch = 0
        self.launches: list[tuple[Stream, Launch]] = []
        self._numbers = numbers
        self._operands: dict[tuple[int, int], int] = {}
        self._entries: list[Address] = []
        self._arrays: list[list[int]] = []
        self._queues: dict[object, _Queue] = {}
        self._running = Lock()

    def operand(self, index: int, offset: int = 0, pool: int = 0) -> Address:
        base = FIRST_OPERAND + self._numbers + self._operands.setdefault((pool, index), len(self._operands))
        return Address(base, offset)

    def number(self, index: int) -> Address:
        return Address(FIRST_OPERAND + index)

    def used(self, pool: int) -> Selection:
        return Selection(sorted(index for own, index in self._operands if own == pool))

    def reserve(self, size: int) -> int:
        self.scratch += aligned_size(size)
        return self.scratch - aligned_size(size)

    def add_pointwise(self, kernels: Iterable[Pointwise], stream: Stream) -> None:
        """Those with one source become one launch."""
        alike: dict[tuple[str, bool], list[Pointwise]] = {}
        for x in kernels:
            if x.blocks:
                alike.setdefault((x.source(), x.whole_vectors), []).append(x)
        for (source, whole_vectors), group in alike.items():
            self.launches.append((stream, self._pass(source, whole_vectors, group)))

    def _pass(self, source: str, whole_vectors: bool, kernels: list[Pointwise]) -> Launch:
        number, start, blocks = len(self._arrays), len(self._entries), 0
        self._arrays.append([])
        for x in kernels:
            self._arrays[-1] += [len(self._entries) + column for column in x.arrays.values()]
            self._entries += [x.entries[0]._replace(offset=blocks), *x.entries[1:]]
            blocks += x.blocks
        kernel_of_block = np.arange(len(kernels), dtype=np.int32).repeat([x.blocks for x in kernels])
        on_device, jitted = torch.from_numpy(kernel_of_block).to(self.kernels.device), kernel_from(source)
        self._entries += [Address(0)] * (len(self._entries) % 2)  # Triton compiles anew for an unaligned table

        def launch(arena: Tensor) -> TritonCall:
            table, aligned = self._queue.table[start:], whole_vectors and self._queue.aligned[number]
            return TritonCall(jitted, (blocks,), table, on_device, aligned, num_warps=_WARPS, enable_fp_fusion=False)

        return launch

    def run(
        self,
        pools: Sequence[Sequence[Tensor]],
        numbers: Sequence[Tensor | float] = (),
        ready: Callable[[], None] | None = None,
        arena: Tensor | None = None,
    ) -> Tensor:
        """Returns the arena, good until the next run. `ready` is called when all that is left is to launch.

        The caller may bring the arena: a whole allocation of at least `scratch` bytes.
        """
        device, recipe = self.kernels.device, self._recipe
        with self._running, torch.cuda._DeviceGuard(self._device_index):
            name = queue_of(device)
            queue = self._queue = self._queues.get(name) or self._new_queue(name)
            arena = self._arena_for(queue, arena)
            own = [queue.first_float + 4 * i if isinstance(x, float) else x.data_ptr() for i, x in enumerate(numbers)]
            operands = [addresses_of(pools[pool], used) for pool, used in recipe.pools]
            pointers = b"".join([array("q", [0, arena.data_ptr(), *own]), *operands])
            floats = array("f", [x if isinstance(x, float) else 0.0 for x in numbers])
            upload = self._write_table(queue, pointers, array("i", floats.tobytes()).tolist())
            launch = queue.launcher.prepare(arena, queue.aligned)
            if name is None:
                keep_for_replay(upload, self.launches)
            if ready:
                ready()
            launch(arena)
        return arena

    @cached_property
    def _recipe(self) -> _Recipe:
        fixed = FIRST_OPERAND + self._numbers
        pools = [(pool, self.used(pool)) for pool in sorted({pool for pool, _ in self._operands})]
        in_pool_order = [*range(fixed), *(fixed + self._operands[key] for key in sorted(self._operands))]
        bases, offsets = np.array(self._entries, dtype=np.int64).reshape(-1, 2).T.copy()
        arrays = np.array([entry for entries in self._arrays for entry in entries], dtype=np.int64)
        passes = np.cumsum([0, *map(len, self._arrays)])[:-1]
        return _Recipe(pools, np.argsort(in_pool_order)[bases], offsets, arrays, passes)

    def _arena_for(self, queue: _Queue, given: Tensor | None) -> Tensor:
        if given is not None:
            assert len(given) >= self.scratch and not given.storage_offset()
            return given[: self.scratch]
        if queue.arena is not None:
            return queue.arena
        return torch.empty(self.scratch, dtype=torch.uint8, device=self.kernels.device)

    def _new_queue(self, name: Hashable) -> _Queue:
        launcher = Launcher(self.launches, captured=name is None)
        queue = _Queue(len(self._entries), self._numbers, self.scratch, self.kernels.device, launcher)
        if name is not None:
            self._queues = dict([*self._queues.items(), (name, queue)][-_MOST_QUEUES:])
        return queue

    def _write_table(self, queue: _Queue, pointers: bytes, float_bits: list[int]) -> Tensor | None:
        """Returns the host's copy, if it had to be uploaded."""
        moved = pointers != queue.pointers
        if not moved and float_bits == queue.float_bits:
            return None
        queue.pointers = b""  # in case of an interrupt
        changed = [] if moved else [i for i, bits in enumerate(float_bits) if bits != queue.float_bits[i]]
        upload = self._upload(queue, pointers, float_bits) if moved or len(changed) > _MOST_FILLS else None
        if upload is None:
            for i in changed:
                queue.float_cells[i].fill_(float_bits[i])
        queue.float_bits, queue.pointers = float_bits, pointers
        return upload

    def _upload(self, queue: _Queue, pointers: bytes, float_bits: list[int]) -> Tensor:
        _, bases, offsets, arrays, passes = self._recipe
        pinned = queue.table.is_cuda and (queue.launcher.captured or queue.table.nbytes > _INLINE_BYTES)
        upload = torch.empty(queue.table.shape, dtype=torch.int64, device="cpu", pin_memory=pinned)
        host = upload.numpy()
        table = np.add(np.frombuffer(pointers, np.int64).take(bases), offsets, out=host[: len(bases)])
        host[len(bases) :].view(np.int32)[: self._numbers] = float_bits
        queue.table.copy_(upload, non_blocking=True)
        queue.aligned = tuple((np.bitwise_or.reduceat(table.take(arrays), passes) % 16 == 0).tolist())
        return upload
