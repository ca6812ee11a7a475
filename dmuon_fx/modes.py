"""Tells whether torch is differentiating, batching or tracing the current call, and steps outside all that."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack, get_unwrapped, is_batchedtensor, maybe_get_level
from torch._functorch.pyfunctorch import (
    VmapInterpreter,
    retrieve_current_functorch_interpreter,
    temporarily_clear_interpreter_stack,
)
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

_FAKE, _PROXY = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY
_KEY = torch._C.DispatchKey
_DEFAULT_KEYS = torch._C.DispatchKeySet(_KEY.BackendSelect).add(_KEY.ADInplaceOrView)


def is_plain(tensors: Iterable[object]) -> bool:
    """Whether work on `tensors` may bypass torch's dispatcher without anything being lost."""
    if is_traced() or is_transformed() or forward_ad._current_level >= 0:
        return False
    return not (torch.is_grad_enabled() and any(map(getattr, tensors, repeat("requires_grad"), repeat(False))))


def is_only_batched(tensors: Iterable[object]) -> bool:
    """Whether one vmap is all that keeps work on `tensors` from being plain."""
    if is_traced() or forward_ad._current_level >= 0 or [x.key() for x in _transforms()] != [TransformType.Vmap]:
        return False
    inner = (get_unwrapped(t) if is_batchedtensor(t) else t for t in tensors if isinstance(t, Tensor))
    return not (torch.is_grad_enabled() and any(t.requires_grad for t in inner))


def is_only_reverse() -> bool:
    """Whether any derivative is taken by a backward pass, and nothing traces the call."""
    kinds = {x.key() for x in _transforms()}
    return not is_traced() and forward_ad._current_level < 0 and kinds <= {TransformType.Grad, TransformType.Vmap}


def can_read(device: torch.device) -> bool:
    """Whether Python can look at a value there without waiting, and without breaking a trace or a vmap."""
    return device.type == "cpu" and not is_traced() and all(x.key() != TransformType.Vmap for x in _transforms())


def vmap_size() -> int:
    """How many times the vmaps around this call repeat it."""
    return math.prod(VmapInterpreter(x).batch_size() for x in _transforms() if x.key() == TransformType.Vmap)


def _transforms() -> list[Any]:
    return get_interpreter_stack() or []


def is_traced() -> bool:
    """Whether operations are being recorded, as by torch.compile or make_fx, or run on fake tensors."""
    return torch.compiler.is_dynamo_compiling() or any(map(torch._C._get_dispatch_mode, (_FAKE, _PROXY)))


def is_transformed() -> bool:
    """Whether the call is inside a torch.func transform."""
    return torch._C._are_functorch_transforms_active()


def carries_derivative(x: Tensor) -> bool:
    """Whether autograd, forward AD or a torch.func transform at any depth differentiates what is computed from `x`."""
    if not is_transformed():
        return _is_tracked(x)
    transform = retrieve_current_functorch_interpreter()
    if maybe_get_level(x) == transform.level():
        if transform.key() in (TransformType.Grad, TransformType.Jvp) and _is_tracked(x):
            return True
        x = get_unwrapped(x)
    with transform.lower():
        return carries_derivative(x)


def _is_tracked(x: Tensor) -> bool:
    # The level is spelled out because a compiled graph enters it without telling `forward_ad`.
    return (x.requires_grad and torch.is_grad_enabled()) or torch._unpack_dual(x, level=0)[1] is not None


def rounds_float32(device: str) -> bool:
    """Whether a global setting lets float32 products run in TF32 or bfloat16."""
    if device not in ("cpu", "cuda"):
        return False
    backend = torch.backends.mkldnn if device == "cpu" else torch.backends.cuda
    return backend.matmul.fp32_precision in ("tf32", "bf16")


def constant(x: Tensor) -> Tensor:
    """A tensor that a plan holds, in a form that a trace accepts too."""
    return torch.ops.aten.lift_fresh_copy(x) if is_traced() else x


def in_plain_torch[T](fn: Callable[[], T]) -> T:
    """Calls `fn` outside the caller's torch.func transforms, modes and autocast. Only this thread's state changes."""
    with ExitStack() as stack:
        stack.enter_context(temporarily_clear_interpreter_stack())
        stack.enter_context(_disable_current_modes())
        while torch._C._len_torch_function_stack():  # such as a default device
            stack.callback(torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack())
        stack.enter_context(torch._C._ForceDispatchKeyGuard(_DEFAULT_KEYS, _DEFAULT_KEYS - _DEFAULT_KEYS))
        stack.enter_context(torch._C._EnableTorchFunction())
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch.inference_mode(False))
        return fn()


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """For making tensors that a later step may write, which it cannot do to inference tensors."""
    grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        yield


class TrialMode(TorchDispatchMode):
    """Runs a user's function on trial tensors. Random operations give ones, so that no generator is touched."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing compiles here, and importing dynamo takes seconds

    # The base class's versions of these two also set flags that other threads' torch.compile reads.
    def __enter__(self) -> "TrialMode":
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0]).fill_(1)
        device = kwargs.get("device") or next((x.device for x in args if isinstance(x, Tensor)), "cpu")
        args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
        kwargs |= {"device": "meta"} if "device" in kwargs else {}
        return tree_map_only(Tensor, lambda x: torch.ones_like(x, device=device), func(*args, **kwargs))
