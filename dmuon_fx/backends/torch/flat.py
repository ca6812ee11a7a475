"""Brings leaves to a size that suits torch operations: small ones join in flat buckets, and huge ones are sliced."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from ...kernels.pointwise.formula import Formula
from ...kernels.pointwise.operations import OPERATIONS
from ...plan.plan import Fusion, Pass
from ..step import Step

# Beyond this many elements, copying a leaf into a bucket costs more than operations of its own.
_SMALL = 1 << 14
_BUCKET = 1 << 18
_COPIES = 10  # about how many of a bucket its rules keep alive


@dataclass(frozen=True, eq=False)
class FlatBucket:
    """Several fusion groups that differ only in their leaves, and have no matrixwise stage."""

    fusions: tuple[Fusion, ...]

    @cached_property
    def indices(self) -> list[int]:
        return [fusion.leaf.index for fusion in self.fusions]

    @cached_property
    def sizes(self) -> list[int]:
        return [fusion.leaf.local_shape.numel() for fusion in self.fusions]

    @cached_property
    def slots(self) -> dict[tuple[int, str], list[int]]:
        """Each leaf's slot, by stage position and name, "count" included."""
        slots: dict[tuple[int, str], list[int]] = {}
        for use in (use for fusion in self.fusions for use in fusion.before + fusion.after):
            for name, slot in (*use.slots.items(), ("count", use.count_slot)):
                if slot is not None:
                    slots.setdefault((use.position, name), []).append(slot)
        return slots


_buckets: WeakKeyDictionary[Pass, dict[int, tuple[list[FlatBucket], tuple[Fusion, ...]]]] = WeakKeyDictionary()


def flat_buckets(phase: Pass, limit: int) -> tuple[list[FlatBucket], tuple[Fusion, ...]]:
    """The buckets, whose work fits `limit` bytes, and the groups that are in none."""
    by_limit = _buckets.setdefault(phase, {})
    if limit not in by_limit:
        spelled: dict[Formula, str | None] = {}
        kinds: dict[object, list[Fusion]] = {}
        for fusion in phase.fusions:
            kinds.setdefault(_kind(fusion, spelled), []).append(fusion)
        rest = kinds.pop(None, [])
        groups = [group for fusions in kinds.values() for group in _divide(fusions, limit)]
        rest += [group[0] for group in groups if len(group) == 1]
        by_limit[limit] = [FlatBucket(group) for group in groups if len(group) > 1], tuple(rest)
    return by_limit[limit]


def in_slices(step: Step, fusion: Fusion, limit: int) -> Iterator[Step]:
    """The step with some rows of an elementwise group's tensors at a time, so that its work fits `limit` bytes."""
    leaf, uses = fusion.leaf, fusion.before
    most = max(_BUCKET, limit // _COPIES // leaf.work_dtype.itemsize)
    writes_in_place = step.plain and step.applies and fusion.final
    if (
        leaf.local_shape.numel() <= most
        or not writes_in_place
        or any(len(x.parts) > 1 or x.entries or x.terms for x in uses)
    ):
        yield step
        return
    assert step.params
    step.wrote, height = True, max(1, most // leaf.local_shape[1:].numel())
    for start in range(0, leaf.local_shape[0], height):
        rows, is_last = slice(start, start + height), start + height >= leaf.local_shape[0]
        state = {slot: step.state[slot][rows] for use in uses for slot in use.slots.values()}
        counters = [use.count_slot for use in uses if use.count_slot is not None]
        state |= {slot: step.state[slot] if is_last else step.state[slot].clone() for slot in counters}
        pools = {"updates": step.update_of(leaf), "params": step.params[leaf.index]}
        own: Any = {name: {leaf.index: x[rows]} for name, x in pools.items()}
        yield replace(step, state=state, **own)  # type: ignore[arg-type]


def _kind(fusion: Fusion, spelled: dict[Formula, str | None]) -> object:
    leaf, formulas = fusion.leaf, []
    if fusion.matrix or not 0 < leaf.local_shape.numel() <= _SMALL:
        return None
    for use in fusion.before + fusion.after:
        formula = use.parts[0].formula
        if formula not in spelled:
            spelled[formula] = repr(formula) if _is_arithmetic(formula) else None
        if len(use.parts) > 1 or use.entries or use.terms or not spelled[formula]:
            return None
        formulas.append((use.position, spelled[formula], use.first))
    return leaf.dtype, leaf.device, fusion.final, *formulas


def _is_arithmetic(formula: Formula) -> bool:
    """Whether it has no random numbers, and no tensors but its own inputs."""
    return "captured" not in formula.inputs and all(op.name in OPERATIONS for op in formula.ops)


def _divide(fusions: Sequence[Fusion], limit: int) -> Iterator[tuple[Fusion, ...]]:
    most = min(_BUCKET, limit // _COPIES // fusions[0].leaf.work_dtype.itemsize)
    group: list[Fusion] = []
    total = 0
    for fusion in fusions:
        size = fusion.leaf.local_shape.numel()
        if group and total + size > most:
            yield tuple(group)
            group, total = [], 0
        group.append(fusion)
        total += size
    yield tuple(group)
