"""The two settings: which kernels run, and how much scratch memory a step may take."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

BACKENDS = ("auto", "cute", "triton", "torch")

_backend: ContextVar[str | None] = ContextVar("backend", default=None)
_workspace_limit: ContextVar[int | None] = ContextVar("workspace_limit", default=None)


def use_backend(name: str) -> AbstractContextManager[None]:
    """Inside the block, run on `"cute"`, `"triton"` or `"torch"`, or raise. Overrides `DMUON_FX_BACKEND`."""
    return _set(_backend, _check_backend(name))


def workspace_limit(size: int) -> AbstractContextManager[None]:
    """Inside the block, keep a step's scratch memory under `size` bytes. Overrides `DMUON_FX_WORKSPACE`."""
    if size <= 0:
        raise ValueError(f"the workspace limit is {size}. It must be a positive number of bytes.")
    return _set(_workspace_limit, int(size))


def current_backend() -> str:
    return _backend.get() or _check_backend(os.environ.get("DMUON_FX_BACKEND") or "auto")


def current_workspace_limit() -> int:
    return _workspace_limit.get() or int(os.environ.get("DMUON_FX_WORKSPACE") or 4 << 30)


def _check_backend(name: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"there is no backend {name!r}. Choose one of {BACKENDS}.")
    return name


@contextmanager
def _set[T](variable: ContextVar[T | None], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
