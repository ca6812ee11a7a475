"""Compiles each kernel once for a machine, in a process of its own, and keeps its cubin on disk.

The DSL traces in Python for seconds on end. In its own process it runs beside the rest of the first step, and a warm
start does not import it at all.
"""

import gc
import hashlib
import inspect
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

_HERE = Path(__file__).resolve().parent
_ENTRY = b".entry "


class Source(NamedTuple):
    """A kernel's module and class in this folder, and the constants that the class is built with."""

    module: str
    name: str
    constants: tuple[int, ...] = ()


def cache_directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("DMUON_FX_CACHE") or Path(home) / "dmuon_fx")


def load_or_compile(source: Source) -> tuple[str, bytes]:
    """The kernel's signature in PTX, and its cubin. Needs no GPU."""
    signature, _, image = (_load(source) or _compile_in_child(source)).partition(b"\0")
    return signature.decode(), image


def _load(source: Source) -> bytes | None:
    """Each file is named by its own digest and moved into place whole, so ranks need no lock and damage shows."""
    with suppress(OSError):
        for path in cache_directory().glob(f"{_key(source)}-*.cubin"):
            if path == _path(source, contents := path.read_bytes()):
                return contents
    return None


def _store(source: Source, contents: bytes) -> None:
    with suppress(OSError):  # a read-only cache costs only time
        cache_directory().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_directory()) as scratch:
            draft = Path(scratch) / "draft"
            draft.write_bytes(contents)
            draft.replace(_path(source, contents))


def _path(source: Source, contents: bytes) -> Path:
    return cache_directory() / f"{_key(source)}-{_digest(contents)}.cubin"


@cache
def _key(source: Source) -> str:
    code = b"".join(path.read_bytes() for path in sorted(_HERE.glob("*.py")))
    return _digest(code + f"{source} {version('nvidia-cutlass-dsl')}".encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _compile_in_child(source: Source) -> bytes:
    path = [*map(str, sys.path), str(_HERE.parent)]
    program = f"import sys; sys.path[:] = {path!r}; from {_HERE.name}.cubins import Source, main; main({source!r})"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # or the DSL would initialize the driver for every GPU
    command = [sys.executable, "-c", program]
    child = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    if child.returncode:
        reason = child.stderr.decode(errors="replace")[-2000:].strip() or f"exit status {child.returncode}"
        raise RuntimeError(f"CuTe DSL could not compile {source.name}: {reason}")
    return child.stdout[child.stdout.index(_ENTRY) :]


def _cache_source_positions() -> None:
    """DSL 4.5 looks up a source position for each operation, which takes a quarter of its time. They repeat."""
    look_up, known = inspect.getframeinfo, {}

    def cached(frame: Any, context: int = 1) -> inspect.Traceback:
        if (key := (frame.f_code, frame.f_lasti, context)) not in known:
            known[key] = look_up(frame, context)
        return known[key]

    inspect.getframeinfo = cached


def main(source: Source) -> None:
    """The child. It fills the cache itself, since its parent may end first."""
    gc.disable()  # tracing makes millions of objects, and little garbage
    _cache_source_positions()
    # The DSL does not need these here, and would spend seconds importing them.
    sys.modules.update(torch=None, jax=None)  # type: ignore[call-overload]
    from cutlass import cute

    kernel = getattr(import_module(f".{source.module}", __package__), source.name)(*source.constants)
    with tempfile.TemporaryDirectory() as scratch:
        options = f"--gpu-arch sm_90a --keep-ptx --keep-cubin --dump-dir {shlex.quote(scratch)}"
        compiled = cute.compile(kernel, options=options)
        ptx = compiled.__ptx__.encode()
        start = ptx.index(_ENTRY)
        contents = ptx[start : ptx.index(b")", start) + 1] + b"\0" + compiled.__cubin__
    _store(source, contents)
    sys.stdout.buffer.write(contents)
    sys.stdout.buffer.flush()
    os._exit(0)  # nothing may follow on stdout
