"""What each parameter is, judged only by what forward passes do with it. It reads no name and no module type.

The passes run on the CPU with weights of zeros that take no memory. Products, and operations on large tensors, are not
computed: only their results' shapes are.
"""

import contextlib
import math
import mmap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
# The positions of the two factors.
PRODUCTS = {aten.mm: (0, 1), aten.bmm: (0, 1), aten.addmm: (1, 2), aten.baddbmm: (1, 2), aten._grouped_mm: (0, 1)}
LOOKUPS = {aten.embedding, aten._embedding_bag, aten._embedding_bag_forward_only, aten.index_select, aten.gather}
CHOICES = {aten.topk, aten.argmax, aten.argmin, aten.sort, aten.max}
SUMS = {aten.add, aten.add_}
LARGE, TOO_LARGE = 1 << 19, 1 << 26
MAP_NORESERVE = 0x4000  # Linux's


@dataclass(frozen=True)
class Flow:
    """Where a tensor's values come from. Sets of steps are bit masks over `Trace.steps`."""

    params: frozenset[str] = frozenset()  # it is computed from these alone, as a normalized weight is
    active: bool = False  # it depends on an input, or has been through a layer
    earlier: int = 0  # all the steps that lead to it
    latest: int = 0  # the last step on each way to it
    depth: int = 0  # the most products on one way to it


@dataclass
class Step:
    """One use of parameters: as a product's weight if it has a `matrix`, (outputs, inputs), and else as a table."""

    params: frozenset[str]
    source: Flow
    matrix: tuple[int, int] | None = None
    role: str | None = None
    residual: bool = False  # it is in a residual branch
    carried: bool = False  # a residual branch is added to its result


def is_matrix(tensor: Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) > 1


def zeros(like: Tensor) -> Tensor:
    """Pages that are never written take no memory."""
    dtype = torch.float32 if like.is_floating_point() else like.dtype
    if like.numel() < 1 << 14:
        return torch.zeros_like(like, dtype=dtype, device="cpu")
    pages = mmap.mmap(-1, like.numel() * dtype.itemsize, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=dtype).as_strided(like.shape, torch.empty_like(like).stride())


def filled(*shape: int) -> Tensor:
    """A product's result. A small one is not zero, as the model may divide by it."""
    return torch.full(shape, 0.5) if math.prod(shape) < LARGE else zeros(torch.empty(shape, device="meta"))


def on_meta(args: Any) -> Any:
    return tree_map_only(Tensor, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"), args)


def run(op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    if any(tensor.numel() >= LARGE and tensor.is_floating_point() for tensor in tensors):
        if op._schema.is_mutable and torch.Tag.pointwise in op.tags:
            return args[0]
        if not op._schema.is_mutable and op.overloadpacket not in CHOICES:
            options = {key: value for key, value in kwargs.items() if key != "device"}
            with contextlib.suppress(NotImplementedError, RuntimeError):  # its shape may depend on values
                return tree_map_only(Tensor, zeros, op(*on_meta(args), **options))
    if any(tensor.numel() > TOO_LARGE and not flow_of(tensor).params for tensor in tensors):
        raise MemoryError(f"{op} would compute on too large a tensor")
    return op(*args, **kwargs)


def materialize(model: nn.Module) -> None:
    """Give a model on the meta device zeros on the CPU, and mark its matrices."""
    made = {}
    for path, param in model.named_parameters():
        flow = Flow(frozenset({path} if is_matrix(param) else ()))
        made[param] = mark(nn.Parameter(zeros(param), requires_grad=False), flow)
    for module in model.modules():
        for store in (module._buffers, vars(module)):
            store.update({name: zeros(t) for name, t in store.items() if isinstance(t, Tensor) and t.is_meta})
        for name, param in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, made[param])


def mark(tensor: Tensor, flow: Flow) -> Tensor:
    """A flow belongs to the storage, so views share it."""
    tensor.untyped_storage().flow = flow
    return tensor


def flow_of(tensor: Tensor) -> Flow:
    return getattr(tensor.untyped_storage(), "flow", Flow())


def bits(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


class Trace(TorchDispatchMode):
    """Records the steps of the passes that run under it."""

    def __init__(self) -> None:
        super().__init__()
        self.whole = 0  # how many of the steps are from a pass through the whole model
        self.steps = [Step(frozenset(), Flow())]  # the first stands for whatever comes before a part that runs alone

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = op.overloadpacket, kwargs or {}
        if op.is_view or kind is aten._unsafe_view:
            return op(*args, **kwargs)
        if kind in PRODUCTS:
            return self.product(kind, args)
        if kind is aten.convolution:
            return self.convolution(args)
        if kind is aten._scaled_dot_product_flash_attention_for_cpu:
            query, _, value = args[:3]
            result = filled(*query.shape[:-1], value.shape[-1]), query.new_zeros(query.shape[:-1])
            return mark(result[0], self.merge([flow_of(t) for t in args[:3]])), result[1]
        tensors = [t for arg in args for t in (arg if isinstance(arg, list) else [arg]) if isinstance(t, Tensor)]
        result = run(op, args, kwargs, tensors)
        if not (kind.__name__.endswith("_like") or kind.__name__.startswith("new_")):
            flow = self.observe(kind, args, [flow_of(t) for t in tensors])
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if isinstance(tensor, Tensor):
                    mark(tensor, flow)
        return result

    def observe(self, kind: Any, args: Any, flows: list[Flow]) -> Flow:
        if kind in LOOKUPS or kind is aten.index:
            picks_matrices = kind is aten.index and args[0].ndim - len(args[1]) >= 2
            if flows[0].params:
                return flows[0] if picks_matrices else self.merge([Flow(active=True), *flows])
        if kind in CHOICES and flows[0].latest.bit_count() == 1:
            step = self.steps[flows[0].latest.bit_length() - 1]
            if step.matrix and step.matrix[0] == args[0].shape[-1] and args[0].ndim < 4 and len(args) > 1:
                step.role = step.role or "router"
        if kind in SUMS and len(flows) == 2:
            for branch, stream in (flows, flows[::-1]):
                if stream.earlier and not stream.earlier & ~branch.earlier:
                    for index in bits(branch.earlier & ~stream.earlier):
                        step = self.steps[index]
                        step.residual |= not stream.earlier & ~step.source.earlier
                    for index in bits(stream.latest if branch.latest & ~stream.latest else 0):
                        self.steps[index].carried = True
        return self.merge(flows)

    def merge(self, flows: list[Flow]) -> Flow:
        """Parameters that meet an activation in anything but a product are tables or gains."""
        params = frozenset().union(*(flow.params for flow in flows))
        if not any(flow.active for flow in flows):
            return Flow(params)
        earlier, latest = reduce(or_, (f.earlier for f in flows)), reduce(or_, (f.latest for f in flows))
        if params:
            self.steps.append(Step(params, Flow(), role="table"))
            earlier |= 1 << len(self.steps) - 1
        return Flow(frozenset(), True, earlier, latest, max(flow.depth for flow in flows))

    def layer(self, weight: Tensor, source: Tensor, matrix: tuple[int, int], role: str | None = None) -> Flow:
        flow = self.merge([Flow(active=True), flow_of(source)])
        self.steps.append(Step(flow_of(weight).params, flow, matrix, role))
        bit = 1 << len(self.steps) - 1
        return Flow(frozenset(), True, flow.earlier | bit, bit, flow.depth + 1)

    def product(self, kind: Any, args: Any) -> Tensor:
        left, right = (args[i] for i in PRODUCTS[kind])
        if left.shape[-1] != right.shape[-2]:
            raise RuntimeError(f"cannot multiply {left.shape} by {right.shape}")
        if flow_of(right).params:
            flow = self.layer(right, left, (right.shape[-1], right.shape[-2]))
        elif flow_of(left).params:
            flow = self.layer(left, right, (left.shape[-2], left.shape[-1]))
        else:
            flow = self.merge([flow_of(left), flow_of(right)])
            flow = Flow(frozenset(), flow.active, flow.earlier, 0, flow.depth)  # scores are no layer's result
        if PRODUCTS[kind][0]:
            flow = self.merge([flow, flow_of(args[0])])
        return mark(filled(*left.shape[:-1], right.shape[-1]), flow)

    def convolution(self, args: Any) -> Tensor:
        source, weight, transposed, groups = args[0], args[1], args[6], args[8]
        if source.shape[1] != (weight.shape[0] if transposed else weight.shape[1] * groups):
            raise RuntimeError(f"cannot convolve {source.shape} with {weight.shape}")
        shape = aten.convolution(*on_meta(args)).shape
        matrix = weight.shape[0] // groups, math.prod(weight.shape[1:])
        depthwise = groups > 1 and source.shape[1] == groups
        role = "depthwise" if depthwise else "stem" if flow_of(source) == Flow(active=True) else None
        return mark(filled(*shape), self.layer(weight, source, matrix[:: -1 if transposed else 1], role))

    def finish(self, predictions: list[Tensor], features: list[Tensor]) -> None:
        """The last layers before a prediction are heads, unless their results are handed out as features too."""
        self.whole = len(self.steps)
        ends = [reduce(or_, (flow_of(t).latest for t in tensors), 0) for tensors in (predictions, features)]
        for index in bits(ends[0] & ~ends[1]):
            step = self.steps[index]
            if step.source.earlier and not (step.residual or step.carried):
                step.role = step.role or "head"

    def roles(self) -> dict[str, tuple[str, list[tuple[int, int]]]]:
        """Each parameter's role, and the matrices that products made of it.

        A layer is `hidden` if it is in a residual branch, or has two layers before it and two after. Any other is
        at an `edge`, as a pooler or the inner layer of a head is, where either optimizer is in common use. If only
        a part of the model ran, it is `unplaced`.
        """
        after = [0] * len(self.steps)
        for index in reversed(range(len(self.steps))):
            for before in bits(self.steps[index].source.latest):
                after[before] = max(after[before], after[index] + 1)
        roles, matrices = defaultdict(set), defaultdict(set)
        for index, (step, later) in enumerate(zip(self.steps, after, strict=True)):
            inside = step.residual or (step.source.depth >= 2 and later >= 2)
            role = None if step.role == "head" and inside else step.role  # a feature that is also handed out
            for path in step.params:
                roles[path].add(role or ("hidden" if inside else "edge" if index < self.whole else "unplaced"))
                matrices[path] |= {step.matrix} - {None}
        order = ["table", "depthwise", "router", "head", "stem", "hidden", "edge", "unplaced"]
        return {path: (min(found, key=order.index), sorted(matrices[path])) for path, found in roles.items()}
