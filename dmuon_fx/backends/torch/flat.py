"""Flat buckets: small leaves that compute the same formulas, which torch operations can take as one long vector."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from ...kernels.pointwise.formula import Formula
from ...kernels.pointwise.operations import OPERATIONS
from ...plan.plan import Fusion, Pass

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
