"""Tells whether a call's leaves are like an earlier call's, in as little host time as possible."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import compress, repeat
from operator import is_, is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from ..cache import are_same
from ..modes import in_plain_torch, is_transformed
from ..selection import Selection
from ..sharding import dtensor
from ..sharding.group import world
from .memory import ADDRESSED_DEVICES, fallback_reason


class Form(NamedTuple):
    """All that checks and programs may assume of a tensor. For a DTensor, it describes the local shard."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    spec: dtensor.Spec = None
    kind: type = Tensor
    requires_grad: bool = False
    is_inference: bool = False
    fallback_reason: str | None = None

    @property
    def has_address(self) -> bool:
        return self.device.type in ADDRESSED_DEVICES and self.shape.numel() > 0 and not self.fallback_reason

    def placeholder(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")


def form_of(x: Tensor) -> Form:
    form = Form(*_describe(x))
    return form._replace(stride=tuple(map(int, form.stride)))  # a compiler's may be symbolic


def _describe(x: Any) -> Any:
    """Equal to the `Form` of a strided tensor, and quicker to make."""
    if not isinstance(x, Tensor) or x.layout != torch.strided:
        return x if x is None else type(x)
    spec, requires_grad = dtensor.spec_of(x), x.requires_grad
    x = x if spec is None else dtensor.unwrap([x])[0]
    return x.shape, x.stride(), x.dtype, x.device, spec, type(x), requires_grad, x.is_inference(), fallback_reason(x)


class Signature:
    """Once sealed, equals a new one whose leaves have the same forms.

    A new one costs nothing: the sealed one knows what there is to look at.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values
        self._local: list[Any] | None = None
        self._described: list[Any] | None = None

    @property
    def local(self) -> list[Any]:
        """The values, with each DTensor's shard in its place."""
        if self._local is None:
            self._local = dtensor.unwrap(self.values)
        return self._local

    @property
    def described(self) -> list[Any]:
        if self._described is None:
            self._described = list(map(_describe, self.values))
        return self._described

    def seal(self, are_params: bool = False) -> "Signature":
        """Lets go of the tensors, which must be strided."""
        given, self.values, self._local = self.values, (), None
        self._length, self._transformed, self._are_params = len(given), is_transformed(), are_params
        self._placed = self._placements(given) if dtensor.any_dtensor(given) else None
        values = dtensor.unwrap(given) if self._placed else given
        tensors = [x for x in values if x is not None]
        self._guards: TensorGuards | None = None
        # The guards compare in C++, at a tenth of the cost, but never pass a tensor that is given twice.
        if not (self._transformed or any(map(fallback_reason, tensors)) or len(set(map(id, tensors))) < len(tensors)):
            self._gaps = Selection(i for i, x in enumerate(values) if x is None)
            self._tensors = Selection(i for i, x in enumerate(values) if x is not None)
            self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        else:
            self._forms = [None if x is None else form_of(x) for x in given]
        return self

    def __eq__(self, new: Any) -> bool:
        if not isinstance(new, Signature) or len(values := new.values) != self._length:
            return False
        if self._transformed != is_transformed() or (self._placed and self._placed != self._placements(values)):
            return False
        if self._guards is None:
            return self._forms == new.described
        if self._placed:
            values = new.local
        if self._gaps.positions:
            if not all(map(is_, self._gaps.take(values), repeat(None))):
                return False
            values = self._tensors.take(values)
        return self._guards.check(*values)

    def _placements(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """What a DTensor knows and its shard does not. A mesh outlives its process group."""
        with torch._C.DisableTorchFunctionSubclass():  # looking for an override takes longer than the attribute
            trains = self._are_params and list(map(getattr, values, repeat("requires_grad"), repeat(None)))
        return world(), dtensor.specs_of(values), trains


class StateSignature:
    """For a state with logs by leaf, which can be most of its tensors.

    Only torch operations touch those, so they are not looked at while they stay the same objects.
    """

    def __init__(self, values: Sequence[Any], logs: Collection[int]) -> None:
        self._length, self._logs = len(values), Selection(sorted(logs))
        self._others = Selection(sorted(set(range(len(values))).difference(logs)))
        self._of_logs, self._of_others = (Signature(x.take(values)).seal() for x in (self._logs, self._others))
        self._may_keep = not (is_transformed() or any(x.requires_grad for x in self._logs.take(values)))
        self._last: Sequence[Any] = ()

    def __eq__(self, new: Any) -> bool:
        if not isinstance(new, Signature) or len(new.values) != self._length:
            return False
        if self._of_others != Signature(self._others.take(new.values)):
            return False
        if are_same(logs := self._logs.take(new.values), self._last):
            return True
        if (fits := self._of_logs == Signature(logs)) and self._may_keep:
            self._last = logs
        return fits


class GradientSignature:
    """Equals a new `Signature` in which each gradient has its form or, unless it is required, is None."""

    def __init__(self, values: Sequence[Any], forms: Sequence[Form | None], required: Iterable[int] = ()) -> None:
        """`values` is a first example. Where there is no form, there may be no gradient."""
        self.forms, self._required = forms, Selection(required)
        self._transformed = is_transformed()
        self._usual = Signature(values).seal()
        self._last_pattern: list[bool] = []

    def __eq__(self, new: Any) -> bool:
        if self._usual == new:
            return True
        if not isinstance(new, Signature) or len(new.values) != len(self.forms):
            return False
        pattern = list(map(is_not, new.values, repeat(None)))
        if self._transformed != is_transformed() or not all(self._required.take(pattern)):
            return False
        present = list(compress(new.values, pattern))
        guarded = not self._transformed and all(map(TensorGuards.check, compress(self._guards, pattern), present))
        if not (guarded or list(compress(self.forms, pattern)) == list(compress(new.described, pattern))):
            return False
        if pattern == self._last_pattern:  # it has settled, and one guard for all is twice as quick
            self._usual = Signature(new.values).seal()
        self._last_pattern = pattern
        return True

    @cached_property
    def _guards(self) -> list[TensorGuards]:
        """One for each leaf. It passes nothing unless the form is that of an ordinary tensor."""
        kinds = {(form.dtype, form.device) for form in self.forms if form}
        examples = in_plain_torch(lambda: {kind: torch.empty(0, dtype=kind[0], device=kind[1]) for kind in kinds})
        never = _guard(torch.empty(0, device="meta"), (-1,), (-1,))
        return [
            _guard(examples[x.dtype, x.device], x.shape, x.stride) if x and x == Form(*x[:4]) else never
            for x in self.forms
        ]


def _guard(example: Tensor, shape: Sequence[int], stride: Sequence[int]) -> TensorGuards:
    return TensorGuards(example, dynamic_dims_sizes=[list(shape)], dynamic_dims_strides=[list(stride)])  # type: ignore[misc, arg-type, list-item]
