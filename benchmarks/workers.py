"""Fresh processes with their own compiler caches, and a rule for sharing one GPU's memory among them."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

_CACHES = ("TRITON_CACHE_DIR", "DMUON_FX_CACHE", "TORCHINDUCTOR_CACHE_DIR", "QUACK_CACHE_DIR", "CUTE_DSL_CACHE_DIR")

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch"])
_starting = threading.Lock()


class Worker:
    """A process that runs functions on request. If one crashes or hangs, no other process is harmed.

    It looks for packages in `packages` first.
    """

    def __init__(self, cache: Path | None, patience: float, packages: Path | None = None) -> None:
        self._pool, self._patience = ProcessPoolExecutor(1, _context), patience
        # A new process takes over this one's path, before it imports anything of ours.
        with _starting, mock.patch.object(sys, "path", [str(packages), *sys.path] if packages else sys.path):
            started = self._pool.submit(_use_cache, cache)
        self._pid = started.result()

    def call[T](self, fn: Callable[..., T], *args: Any, patience: float = 0) -> T:
        return self._pool.submit(fn, *args).result(patience or self._patience)

    def close(self) -> None:
        """Its GPU memory is free on return."""
        if self._pid:
            with suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
            self._pool.shutdown()
            self._pid = 0


def _use_cache(cache: Path | None) -> int:
    os.setpgrp()  # so that its compilers' processes end with it
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "4"
    if cache:
        os.environ.update({name: str(cache / name.lower()) for name in _CACHES})
    threading.Thread(target=_end_with_parent, daemon=True).start()
    return os.getpid()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)


class Memory:
    """Admits work while the estimates of all that runs fit in `free` bytes. Work that runs alone is always admitted."""

    def __init__(self, free: float) -> None:
        self.free = free
        self._running = 0
        self._changed = threading.Condition()

    @contextmanager
    def claim(self, size: float) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: size <= self.free or not self._running)
            self.free -= size
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self.free += size
                self._running -= 1
                self._changed.notify_all()

    def keep(self, size: float) -> None:
        with self._changed:
            self.free -= size
