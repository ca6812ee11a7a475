"""Memory for results that are made anew on every step.

`malloc` hands large blocks back to the system, and faulting their pages in again takes several times as long as the
pass that fills them.
"""

import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import starmap

import torch
from torch import Tensor

from ..outputs import allocator

_SMALLEST_BYTES = 1 << 18
_empty = allocator(torch.device("cpu"))


class Recycler:
    """Makes tensors like `likes`. Once nothing refers to one's storage, the next for the same owner gets its pages."""

    def __init__(self, likes: Sequence[Tensor]) -> None:
        self._layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in likes]
        self._large = {
            i: size for i, x in enumerate(likes) if (size := x.untyped_storage().nbytes()) >= _SMALLEST_BYTES
        }
        # Where recycled pages will go, an empty tensor holds the place.
        self._small = [((0,), (1,), x[2]) if i in self._large else x for i, x in enumerate(self._layouts)]
        self._spares: weakref.WeakKeyDictionary[object, list[deque[mmap.mmap]]] = weakref.WeakKeyDictionary()

    def allocate(self, owner: object) -> list[Tensor]:
        """Spare pages are freed with their `owner`. One that comes only once is left to `malloc`."""
        if not self._large:
            return list(starmap(_empty, self._layouts))
        if owner not in self._spares:
            self._spares[owner] = [deque(maxlen=1) for _ in self._large]
            return list(starmap(_empty, self._layouts))
        tensors = list(starmap(_empty, self._small))
        for (i, size), spare in zip(self._large.items(), self._spares[owner], strict=True):
            shape, strides, dtype = self._layouts[i]
            tensors[i] = torch.frombuffer(_lease(spare, size), dtype=dtype).as_strided(shape, strides).detach()
        return tensors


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
