"""A launch as data: a Triton kernel, a compiled kernel or some torch operations, with their arguments."""

import contextvars
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from threading import Semaphore, Thread
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from .driver import SWIZZLE_BYTES, Argument, Cubin, DriverError, Kernel, TensorMap

_COMPILING_THREADS = 8
_SCALARS = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}


class TritonCall:
    def __init__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        options.setdefault("enable_fp_fusion", True)  # rounding must not follow Triton's default, which is to change
        self.kernel, self.grid, self.arguments, self.options = kernel, grid, arguments, options

    def run(self) -> None:
        """Through Triton's own launcher, on the current stream."""
        self.kernel.run(*self.arguments, grid=self.grid, warmup=False, **self.options)

    def compile(self) -> Any:
        return self.kernel.run(*self.arguments, grid=self.grid, warmup=True, **self.options)

    def bind(self) -> Kernel:
        compiled = self.compile()
        cubin, arguments = self.flattened(compiled)
        return Kernel(cubin, arguments, self.grid, 32 * compiled.metadata.num_warps, compiled.metadata.shared)

    def flattened(self, compiled: Any) -> tuple[Cubin, list[Argument]]:
        """The arguments that Triton's launcher would give to the machine code."""
        cubin, metadata = _cubin_of(compiled), compiled.metadata
        values = dict(zip(self.kernel.arg_names, self.arguments, strict=False)) | self.options
        layouts = iter(getattr(metadata, "tensordesc_meta", None) or ())
        arguments = [
            x for name, kind in compiled.src.signature.items() for x in _flatten(kind, values.get(name), layouts)
        ]
        return cubin, [*arguments, bytes(8), bytes(8)]  # two pointers to scratch memory, of which our kernels use none


@cache
def _cubin_of(compiled: Any) -> Cubin:
    metadata = compiled.metadata
    features = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl")
    if metadata.num_ctas > 1 or any(getattr(metadata, feature, 0) for feature in features):
        raise DriverError(f"{compiled.name} needs Triton's own launcher")
    return Cubin.of(compiled.asm["ptx"], compiled.asm["cubin"])


def _flatten(kind: Any, value: Any, layouts: Iterator[dict[str, Any]]) -> Iterator[Argument]:
    if isinstance(kind, tuple):
        for own, member in zip(kind, value, strict=True):
            yield from _flatten(own, member, layouts)
    elif kind.startswith("*"):
        yield value
    elif kind in _SCALARS:
        yield struct.pack(_SCALARS[kind], value)
    elif kind.startswith("tensordesc") and (layout := next(layouts, None)) and getattr(value, "padding", "") != "nan":
        shape, strides, tile = tuple(value.shape), tuple(value.strides), tuple(layout["block_size"])
        swizzle_bytes = SWIZZLE_BYTES[layout["swizzle"]]
        yield TensorMap(value.base.data_ptr(), value.base.dtype, shape, strides, tile, swizzle_bytes)
        yield from (struct.pack("i", size) for size in shape)
        yield from (struct.pack("q", stride) for stride in strides)
    elif kind != "constexpr":
        raise DriverError(f"an argument of type {kind} needs Triton's own launcher")


@dataclass(frozen=True)
class CubinCall:
    """A kernel that is compiled elsewhere. `compile` waits for it."""

    compile: Callable[[], Cubin]
    arguments: Sequence[Argument]
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int = 0
    cluster: int = 1

    def run(self) -> None:
        self.bind().launch()

    def bind(self) -> Kernel:
        return Kernel(self.compile(), self.arguments, self.grid, self.threads, self.shared_bytes, self.cluster)


@dataclass(frozen=True)
class HostCall:
    """Torch operations, which may differ from step to step. They run afresh each time, and never enter our graphs."""

    run: Callable[[], object]


type Call = TritonCall | CubinCall | HostCall

type Launch = Callable[[Tensor], Call]
"""From the arena to a call, always of one kind and with no side effect.

A graph keeps only addresses, so a kernel's launch must own every tensor that it passes from outside the arena.
"""


def in_thread[T](work: Callable[[], T]) -> "Future[T]":
    """Not a `ThreadPoolExecutor`, which refuses work once the main thread has ended."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    try:
        Thread(target=run, name="dmuon_fx compile", daemon=True).start()
    except RuntimeError:  # some versions of Python start no thread then either
        run()
    return future


def compile_side_by_side(calls: Iterable[Call]) -> None:
    """Fills Triton's cache, in threads. An error shows when its kernel is next compiled alone."""
    import triton

    slots = Semaphore(_COMPILING_THREADS)

    def compile_one[T](work: Callable[[], T]) -> T:
        with slots:
            return work()

    def compile_all() -> None:
        executor = SimpleNamespace(submit=lambda work: in_thread(lambda: compile_one(work)))
        with suppress(Exception), triton.AsyncCompileMode(executor):
            for call in calls:
                if isinstance(call, TritonCall):
                    call.compile()

    contextvars.copy_context().run(compile_all)  # after an error, Triton 3.6 would leave the mode switched on
