"""Groups runs that compute the same formulas, so that the torch engine can treat their leaves as one long vector."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from ...kernels.formula import Formula
from ...kernels.operations import OPERATIONS
from ..plan import Run, Sweep

# Beyond this many elements, copying a leaf into a bundle costs more than operations of its own.
_SMALL = 1 << 14
_BUNDLE = 1 << 18


@dataclass(frozen=True, eq=False)
class Bundle:
    """Several runs that differ only in their leaves, and have no matrixwise stage."""

    runs: tuple[Run, ...]

    @cached_property
    def indices(self) -> list[int]:
        return [run.leaf.index for run in self.runs]

    @cached_property
    def sizes(self) -> list[int]:
        return [run.leaf.local_shape.numel() for run in self.runs]

    @cached_property
    def slots(self) -> dict[tuple[int, str], list[int]]:
        """Each leaf's slot, by stage position and name, "count" included."""
        slots: dict[tuple[int, str], list[int]] = {}
        for use in (use for run in self.runs for use in run.before + run.after):
            for name, slot in (*use.slots.items(), ("count", use.count_slot)):
                if slot is not None:
                    slots.setdefault((use.position, name), []).append(slot)
        return slots


_known: WeakKeyDictionary[Sweep, dict[int, tuple[list[Bundle], list[Run]]]] = WeakKeyDictionary()


def bundles_of(sweep: Sweep, limit: int) -> tuple[list[Bundle], list[Run]]:
    """The bundles, each under `limit` bytes, and the runs that are in none."""
    by_limit = _known.setdefault(sweep, {})
    if limit not in by_limit:
        spelled: dict[Formula, str | None] = {}
        kinds: dict[object, list[Run]] = {}
        for run in sweep.runs:
            kinds.setdefault(_kind(run, spelled), []).append(run)
        rest = kinds.pop(None, [])
        groups = [group for runs in kinds.values() for group in _divide(runs, limit)]
        rest += [group[0] for group in groups if len(group) == 1]
        by_limit[limit] = [Bundle(group) for group in groups if len(group) > 1], rest
    return by_limit[limit]


def _kind(run: Run, spelled: dict[Formula, str | None]) -> object:
    leaf, formulas = run.leaf, []
    if run.matrix or not 0 < leaf.local_shape.numel() <= _SMALL:
        return None
    for use in run.before + run.after:
        formula = use.parts[0].formula
        if formula not in spelled:
            spelled[formula] = repr(formula) if _is_arithmetic(formula) else None
        if len(use.parts) > 1 or use.lines or not spelled[formula]:
            return None
        formulas.append((use.position, spelled[formula]))
    return leaf.dtype, leaf.device, run.scale, run.final, *formulas


def _is_arithmetic(formula: Formula) -> bool:
    """Whether it has no random numbers, and no tensors but its own inputs."""
    return "captured" not in formula.inputs and all(op.name in OPERATIONS for op in formula.ops)


def _divide(runs: Sequence[Run], limit: int) -> Iterator[tuple[Run, ...]]:
    most = min(_BUNDLE, limit // runs[0].leaf.work_dtype.itemsize)
    group: list[Run] = []
    total = 0
    for run in runs:
        size = run.leaf.local_shape.numel()
        if group and total + size > most:
            yield tuple(group)
            group, total = [], 0
        group.append(run)
        total += size
    yield tuple(group)
