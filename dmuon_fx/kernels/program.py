"""A fixed list of launches that can be run again on other tensors.

All scratch is one allocation, the arena, taken for the length of a run. The launches find everything else through a
table of addresses at its end, so a CUDA graph of them stays valid for as long as the arena lands in the same place.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .product import Kernels, Launch
from .replay import Lane, Replayer
from .rows import ARENA, FIRST_OPERAND, Address, Row, kernel_from

ALIGNMENT = 256
_WARPS = 8
# An arena this small stays with its thread and stream: among small allocations, it would seldom land in one place.
_KEPT_BYTES = 4 << 20


def aligned_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Program:
    """The first `numbers` operands of a run are 0-d float32 tensors or floats; the others are tensors."""

    def __init__(self, kernels: Kernels, numbers: int = 0) -> None:
        self.kernels = kernels
        self.scratch = 0
        self.launches: list[tuple[Lane, Launch]] = []
        self._numbers = numbers
        self._entries: list[Address] = []
        self._arrays: list[list[int]] = []  # for each pass, the entries that decide whether it can use vectors
        self._aligned: tuple[bool, ...] = ()
        self._kept: tuple[object, Tensor] | None = None
        self._replayer = Replayer(kernels.device)

    def reserve(self, size: int) -> int:
        self.scratch += aligned_size(size)
        return self.scratch - aligned_size(size)

    def add_rows(self, rows: Iterable[Row], lane: Lane) -> None:
        """Rows with one source become one launch."""
        alike: dict[tuple[str, bool], list[Row]] = {}
        for row in rows:
            if row.blocks:
                alike.setdefault((row.source(), row.whole_vectors), []).append(row)
        for (source, whole_vectors), group in alike.items():
            self.launches.append((lane, self._pass(source, whole_vectors, group)))

    def _pass(self, source: str, whole_vectors: bool, rows: list[Row]) -> Launch:
        number, start, blocks = len(self._arrays), len(self._entries), 0
        self._arrays.append([])
        for row in rows:
            self._arrays[-1] += [len(self._entries) + column for column in row.arrays.values()]
            self._entries += [row.entries[0]._replace(offset=blocks), *row.entries[1:]]
            blocks += row.blocks
        block_rows = np.arange(len(rows), dtype=np.int32).repeat([row.blocks for row in rows])
        on_device, kernel = torch.from_numpy(block_rows).to(self.kernels.device), kernel_from(source)
        self._entries += [Address(0)] * (len(self._entries) % 2)  # Triton compiles anew for an unaligned table

        def launch(arena: Tensor) -> None:
            table = arena.view(torch.int64)[self.scratch // 8 + start :]
            aligned = whole_vectors and self._aligned[number]
            kernel[(blocks,)](table, on_device, aligned, num_warps=_WARPS, enable_fp_fusion=False)

        return launch

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        bases, offsets = np.array(self._entries, dtype=np.int64).reshape(-1, 2).T.copy()
        arrays = np.array([entry for entries in self._arrays for entry in entries], dtype=np.int64)
        return bases, offsets, arrays, np.cumsum([0, *map(len, self._arrays)])[:-1]

    def run(
        self, tensors: Sequence[Tensor], numbers: Sequence[Tensor | float] = (), ready: Callable[[], None] | None = None
    ) -> Tensor:
        """Returns the arena, good until the next run. `ready` is called after allocating and before launching."""
        device = self.kernels.device
        bases, offsets, arrays, passes = self._table
        size = aligned_size(8 * len(bases) + 4 * self._numbers + 1)
        arena = self._arena(self.scratch + size)
        upload = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        host = upload.numpy()
        table, floats = host[: 8 * len(bases)].view(np.int64), host[8 * len(bases) :].view(np.float32)

        pointers = [0, arena.data_ptr()]
        first_float = pointers[ARENA] + self.scratch + table.nbytes
        floats[: self._numbers] = [x if isinstance(x, float) else 0.0 for x in numbers]
        pointers += [first_float + 4 * i if isinstance(x, float) else x.data_ptr() for i, x in enumerate(numbers)]
        pointers += map(Tensor.data_ptr, tensors)
        np.add(np.array(pointers, dtype=np.int64)[bases], offsets, out=table)
        aligned = tuple((np.bitwise_or.reduceat(table[arrays], passes) % 16 == 0).tolist())

        if ready:
            ready()
        with self._replayer.exclusive():
            self._aligned = aligned
            arena[self.scratch :].copy_(upload, non_blocking=True)
            self._replayer.run(self.launches, arena, aligned, upload)
        return arena

    def _arena(self, size: int) -> Tensor:
        device = self.kernels.device
        if size > _KEPT_BYTES or device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return torch.empty(size, dtype=torch.uint8, device=device)
        user = (threading.get_ident(), torch._C._cuda_getCurrentRawStream(device.index))
        kept = self._kept
        if kept is None or kept[0] != user:
            with torch.inference_mode(False):  # or a later step outside that mode could not write it
                kept = self._kept = (user, torch.empty(size, dtype=torch.uint8, device=device))
        return kept[1]

    def floats(self, arena: Tensor) -> Tensor:
        """The numbers of a run that were given as floats."""
        first = self.scratch // 4 + 2 * len(self._entries)
        return arena.view(torch.float32)[first : first + self._numbers]

    def operand(self, index: int, offset: int = 0) -> Address:
        """Into the `index`th of a run's tensors."""
        return Address(FIRST_OPERAND + self._numbers + index, offset)

    def number(self, index: int) -> Address:
        return Address(FIRST_OPERAND + index)
