"""Groups runs that compute the same formulas, so that the torch engine can treat their leaves as one long vector."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary

from ...kernels.formula import Formula
from ..plan import Run, Sweep
from .sliced import SlicedPass, can_slice

# Beyond this many elements, copying a leaf into a bundle costs more than operations of its own.
_SMALL = 1 << 14
_BUNDLE = 1 << 18


@dataclass(frozen=True, eq=False)
class Bundle:
    """Runs that differ only in their leaves. If they have a matrixwise stage, the leaves have one shape."""

    runs: tuple[Run, ...]
    passes: dict[object, SlicedPass] = field(default_factory=dict)
    """Shared by the bundles of one kind."""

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

    @cached_property
    def singles(self) -> list["Bundle"]:
        return [Bundle((run,), self.passes) for run in self.runs]


_known: WeakKeyDictionary[Sweep, dict[int, tuple[list[Bundle], list[Run]]]] = WeakKeyDictionary()


def bundles_of(sweep: Sweep, limit: int) -> tuple[list[Bundle], list[Run]]:
    """The bundles, each of one leaf or under `limit` bytes, and the runs that fit in none."""
    by_limit = _known.setdefault(sweep, {})
    if limit not in by_limit:
        spelled: dict[Formula, str | None] = {}
        kinds: dict[object, list[Run]] = {}
        for run in sweep.runs:
            kinds.setdefault(_kind(run, spelled), []).append(run)
        rest = kinds.pop(None, [])
        by_limit[limit] = [bundle for runs in kinds.values() for bundle in _divide(runs, limit)], rest
    return by_limit[limit]


def _kind(run: Run, spelled: dict[Formula, str | None]) -> object:
    leaf, matrix, formulas = run.leaf, run.matrix, []
    for use in run.before + run.after:
        formula = use.parts[0].formula
        if formula not in spelled:
            spelled[formula] = repr(formula) if can_slice(formula) else None
        if len(use.parts) > 1 or use.lines or not spelled[formula]:
            return None
        formulas.append((use.position, spelled[formula]))
    if not leaf.local_shape.numel():
        return None
    if matrix and (len(matrix.slabs) > 1 or not matrix.reading.keeps_order(leaf.shape)):
        return None
    return leaf.dtype, leaf.device, run.scale, run.final, *formulas, matrix and (matrix.position, matrix.slabs)


def _divide(runs: Sequence[Run], limit: int) -> Iterator[Bundle]:
    passes: dict[object, SlicedPass] = {}
    most = min(_BUNDLE, limit // runs[0].leaf.work_dtype.itemsize)
    small: list[Run] = []
    total = 0
    for run in runs:
        size = run.leaf.local_shape.numel()
        if size > _SMALL and not run.matrix:  # matrices gain from a batch, too
            yield Bundle((run,), passes)
            continue
        if small and total + size > most:
            yield Bundle(tuple(small), passes)
            small, total = [], 0
        small.append(run)
        total += size
    if small:
        yield Bundle(tuple(small), passes)
