"""Memory for results that are made anew on every step.

`malloc` hands large blocks back to the system, and faulting their pages in again takes several times as long as the
pass that fills them.
"""

import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

_SMALLEST_BYTES = 1 << 18


class Recycler:
    """Makes tensors like `likes`. Once nothing refers to one's storage, the next for the same owner gets its pages."""

    def __init__(self, likes: Sequence[Tensor]) -> None:
        self._forms = [(x.shape, x.stride(), x.dtype, x.untyped_storage().nbytes()) for x in likes]
        self._spares: weakref.WeakKeyDictionary[object, list[deque[mmap.mmap]]] = weakref.WeakKeyDictionary()

    def allocate(self, owner: object) -> list[Tensor]:
        """Spare pages are freed with their `owner`. One that comes only once is left to `malloc`."""
        returns = owner in self._spares
        if not returns:
            self._spares[owner] = [deque(maxlen=1) for _ in self._forms]
        return [
            torch.frombuffer(_lease(spare, size), dtype=dtype).as_strided(shape, strides).detach()
            if returns and size >= _SMALLEST_BYTES
            else torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            for (shape, strides, dtype, size), spare in zip(self._forms, self._spares[owner], strict=True)
        ]


def _lease(spare: deque[mmap.mmap], size: int) -> memoryview:
    """Its pages go to `spare` when it is no longer referred to."""
    try:
        pages = spare.pop()
    except IndexError:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with suppress(OSError):  # a kernel may be built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
    lease = memoryview(pages)
    weakref.finalize(lease, spare.append, pages).atexit = False
    return lease
