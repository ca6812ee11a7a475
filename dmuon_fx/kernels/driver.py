"""The CUDA driver calls that load kernels, launch them, and build graphs of them node by node.

Stream capture would build the same graphs, but while any stream captures, other threads cannot wait for the device.
"""

import ctypes
import re
import struct
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

try:
    from cuda.bindings import driver as cu
except ImportError:
    cu = None

_PTX_PARAMETER = re.compile(r"\.param\s[^,]*?\.[busf](\d+)\s[^,\[]*(?:\[(\d+)\])?")
# Enumerations from cuda.h: CUtensorMapDataType, CUtensorMapSwizzle and CUtensorMapL2promotion.
_TMA_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
SWIZZLE_BYTES = (0, 32, 64, 128)
_L2_PROMOTION_128B = 2

# Graphs that nothing refers to any more. The collector may run inside a caller's capture or in a forked worker, where a
# driver call would do harm, so they are destroyed when the next graph is built.
_retired: list[Any] = []


class DriverError(RuntimeError):
    """The driver refused a call, or a kernel cannot be launched through it."""


def is_available() -> bool:
    return cu is not None and not torch.version.hip


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise DriverError(f"{function.__name__} returned {status.name}")
    return results[0] if results else None


@contextmanager
def _beside_captures() -> Iterator[None]:
    """By default some calls are refused while a caller captures a graph in any thread, and spoil that capture."""
    mode = _call(cu.cuThreadExchangeStreamCaptureMode, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)


def _ensure_context(device: int) -> None:
    """A new thread has none until torch first works on the device there."""
    if not int(_call(cu.cuCtxGetCurrent)):
        _call(cu.cuCtxSetCurrent, _call(cu.cuDevicePrimaryCtxRetain, _call(cu.cuDeviceGet, device)))


def new_stream(device: int) -> torch.cuda.Stream:
    """Unlike the streams in torch's pool, it is never handed to anyone else."""
    _ensure_context(device)
    with _beside_captures():
        stream = _call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    return torch.cuda.ExternalStream(int(stream), device)


class Cubin(NamedTuple):
    """One compiled kernel."""

    name: str
    parameter_sizes: tuple[int, ...]
    image: bytes

    @classmethod
    def of(cls, ptx: str, image: bytes) -> "Cubin":
        name, _, parameters = ptx[ptx.index(".entry ") : ptx.index(")", ptx.index(".entry "))].partition("(")
        sizes = (int(bits) // 8 * int(count or 1) for bits, count in _PTX_PARAMETER.findall(parameters))
        return cls(name.split()[1], tuple(sizes), image)


class TensorMap(NamedTuple):
    """A tiled TMA descriptor, as a kernel's argument. Dimensions are in torch's order, and strides count elements."""

    address: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    tile: tuple[int, ...]
    swizzle_bytes: int


@cache
def _encoder() -> Any:
    """Called directly, since cuda.bindings does not give the descriptor the 64-byte alignment that it must have."""
    pointer, number = ctypes.c_void_p, ctypes.c_uint
    signature = ctypes.CFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)
    return signature(_call(cu.cuGetProcAddress, b"cuTensorMapEncodeTiled", 12000, 0))


@lru_cache(4096)
def _encoded(tensor: TensorMap) -> bytes:
    item, rank = tensor.dtype.itemsize, len(tensor.shape)
    memory = ctypes.create_string_buffer(128 + 64)
    descriptor = ctypes.addressof(memory) + -ctypes.addressof(memory) % 64
    status = _encoder()(
        descriptor,
        _TMA_TYPES[tensor.dtype],
        rank,
        tensor.address,
        (ctypes.c_uint64 * rank)(*reversed(tensor.shape)),
        (ctypes.c_uint64 * rank)(*(stride * item for stride in reversed(tensor.strides[:-1]))),
        (ctypes.c_uint32 * rank)(*reversed(tensor.tile)),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        0,  # not interleaved
        SWIZZLE_BYTES.index(tensor.swizzle_bytes),
        _L2_PROMOTION_128B,
        0,  # zeros beyond the bounds
    )
    if status:
        raise DriverError(f"cuTensorMapEncodeTiled returned {status} for {tensor}")
    words = list(struct.unpack("16Q", ctypes.string_at(descriptor, 128)))
    # Drivers up to CUDA 13.1 set a bit that is wrong for tensors under 128 KiB. Triton clears it too, after CUTLASS.
    span = 1 + item * sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    if span < 128 << 10 and _call(cu.cuDriverGetVersion) <= 13010:
        words[1] &= ~(1 << 21)
    return struct.pack("16Q", *words)


Argument = Tensor | TensorMap | bytes
"""A tensor stands for its address."""


def size_of(argument: Argument) -> int:
    return len(argument) if isinstance(argument, bytes) else 128 if isinstance(argument, TensorMap) else 8


def _packed(argument: Argument) -> bytes:
    if isinstance(argument, bytes):
        return argument
    return _encoded(argument) if isinstance(argument, TensorMap) else struct.pack("Q", argument.data_ptr())


@cache
def _function(cubin: Cubin, shared_bytes: int, device: int) -> Any:
    with _beside_captures():
        function = _call(cu.cuModuleGetFunction, _call(cu.cuModuleLoadData, cubin.image), cubin.name.encode())
        if shared_bytes > 48 << 10:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(cu.cuFuncSetAttribute, function, limit, shared_bytes)
            _call(cu.cuFuncSetCacheConfig, function, cu.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED)
    return function


class Kernel:
    """A kernel on the current device, with its grid and arguments. It holds addresses, and keeps no tensor alive."""

    def __init__(
        self,
        cubin: Cubin,
        arguments: Sequence[Argument],
        grid: tuple[int, ...],
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
    ) -> None:
        if (sizes := tuple(map(size_of, arguments))) != cubin.parameter_sizes:
            raise DriverError(f"{cubin.name[:60]} takes parameters of {cubin.parameter_sizes} bytes, not {sizes}")
        self._device = torch.cuda.current_device()
        _ensure_context(self._device)
        self._function = _function(cubin, shared_bytes, self._device)
        self._grid, self._threads, self._shared_bytes, self._cluster = (*grid, 1, 1)[:3], threads, shared_bytes, cluster
        self._values = ctypes.create_string_buffer(b"".join(map(_packed, arguments)))
        starts = accumulate(sizes, initial=ctypes.addressof(self._values))
        self._pointers = (ctypes.c_void_p * (len(sizes) + 1))(*starts)
        self.priority = 0
        """As for streams, lower numbers go first."""

    def launch(self) -> None:
        """On the current stream."""
        config, attributes = self._with_shape(cu.CUlaunchConfig()), self._attributes()
        config.hStream = torch._C._cuda_getCurrentRawStream(self._device)
        config.attrs, config.numAttrs = attributes, len(attributes)
        _call(cu.cuLaunchKernelEx, config, self._function, ctypes.addressof(self._pointers), 0)

    def add_to(self, graph: Any, dependencies: list[Any]) -> Any:
        parameters = self._with_shape(cu.CUDA_KERNEL_NODE_PARAMS())
        parameters.func, parameters.kernelParams = self._function, ctypes.addressof(self._pointers)
        node = _call(cu.cuGraphAddKernelNode, graph, dependencies, len(dependencies), parameters)
        for attribute in self._attributes():
            value = cu.CUkernelNodeAttrValue(attribute.value.getPtr())
            _call(cu.cuGraphKernelNodeSetAttribute, node, cu.CUkernelNodeAttrID(int(attribute.id)), value)
        return node

    def _with_shape(self, launch: Any) -> Any:
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = self._grid
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = self._threads, 1, 1
        launch.sharedMemBytes = self._shared_bytes
        return launch

    def _attributes(self) -> list[Any]:
        attributes = []
        if self.priority:
            attributes.append(priority := cu.CUlaunchAttribute())
            priority.id, priority.value.priority = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PRIORITY, self.priority
        if self._cluster > 1:
            attributes.append(cluster := cu.CUlaunchAttribute())
            cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = self._cluster, 1, 1
        return attributes


class Graph:
    """The kernels of each branch run in order, beside the other branches. Those of `last` follow them all."""

    def __init__(self, branches: Sequence[Sequence[Kernel]], last: Sequence[Kernel]) -> None:
        self._device = torch.cuda.current_device()
        with _beside_captures():
            _destroy_retired()
            graph = _call(cu.cuGraphCreate, 0)
            try:
                _chain(graph, [end for branch in branches for end in _chain(graph, [], branch)], last)
                flags = int(cu.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY)
                self._executable = _call(cu.cuGraphInstantiate, graph, flags)
            finally:
                cu.cuGraphDestroy(graph)
        weakref.finalize(self, _retired.append, self._executable)

    def launch(self) -> None:
        """On the current stream."""
        _ensure_context(self._device)
        _call(cu.cuGraphLaunch, self._executable, torch._C._cuda_getCurrentRawStream(self._device))


def _chain(graph: Any, dependencies: list[Any], kernels: Sequence[Kernel]) -> list[Any]:
    """Returns what a kernel after these would depend on."""
    for kernel in kernels:
        dependencies = [kernel.add_to(graph, dependencies)]
    return dependencies


def _destroy_retired() -> None:
    """The driver lets a graph that is still running finish."""
    while True:
        try:
            executable = _retired.pop()
        except IndexError:
            return
        cu.cuGraphExecDestroy(executable)
