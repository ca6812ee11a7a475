"""A plan in words."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ..kernels.schedules import Schedule
from .engines import backend, kernels_for, uses_llvm
from .plan import Call, Exchange, Measure, Phase, Plan, RowMeasure, RowTable, Run, Sweep
from .sharded.traffic import explain_sharding
from .stages import Stage
from .tree import Leaf


def explain(stages: Sequence[Stage], plan: Plan) -> str:
    has_kernels = kernels_for(plan.device) is not None or uses_llvm(plan.device)
    on_kernels = has_kernels and plan.on_one_device
    passes = ["norms of the raw gradients, in one read"] * plan.measures_raw
    passes += [line for phase in plan.phases for line in _passes(phase, on_kernels)]
    return "\n".join(
        [
            f"backend: {backend(plan.device) if on_kernels else 'torch operations'}",
            "routing:",
            *_routing(stages, plan),
            "passes:",
            *(f"  {number}. {line}" for number, line in enumerate(passes, 1)),
            *explain_sharding(plan),
        ]
    )


def _routing(stages: Sequence[Stage], plan: Plan) -> Iterator[str]:
    routes: dict[tuple[int, ...], list[Leaf]] = {}
    for leaf, route in zip(plan.leaves, plan.routes, strict=True):
        routes.setdefault(route, []).append(leaf)
    matrices = {run.leaf.index: _matrices(run) for run in plan.runs if run.matrix}
    for route, leaves in routes.items():
        yield f"  {' > '.join(stages[position].name for position in route) or 'unchanged'} ({_size(leaves)})"
        alike: dict[tuple[str, str], list[str]] = {}
        for leaf in leaves:
            form = f"{tuple(leaf.shape)} {str(leaf.dtype).removeprefix('torch.')}{matrices.get(leaf.index, '')}"
            alike.setdefault((re.sub(r"\b\d+\b", "*", leaf.path), form), []).append(leaf.path)
        for (glob, form), paths in alike.items():
            yield f"    {paths[0] if len(paths) == 1 else f'{glob} ({len(paths)} leaves)'}: {form}"


def _matrices(run: Run) -> str:
    assert run.matrix
    counts: Counter[tuple[int, int]] = Counter()
    for slab in run.matrix.global_slabs:
        counts[slab.rows, slab.cols] += slab.count
    return ", as " + " and ".join(f"{count} of {rows} × {cols}" for (rows, cols), count in counts.items())


def _passes(phase: Phase, on_kernels: bool) -> Iterator[str]:
    if isinstance(phase, Measure):
        source = "those norms" if phase.raw else "another read"
        yield f"{phase.stage.name}: {len(phase.labels)} scales from {source}, folded into the next pass"
    elif isinstance(phase, RowMeasure):
        yield f"{phase.stage.name}: {len(phase.order):,} row scales from another read, folded into the next pass"
    elif isinstance(phase, RowTable):
        yield f"{phase.stage.name}: row scales for {len(phase.lines)} leaves from a table, folded into their last pass"
    elif isinstance(phase, Call):
        yield f"{phase.stage.name}: unfused ({_size(phase.leaves)})"
    elif isinstance(phase, Sweep | Exchange):
        alike: dict[str, list[Leaf]] = {}
        for run in phase.runs:
            alike.setdefault(_stages(run) + (_way(run) if on_kernels else ""), []).append(run.leaf)
        yield from (f"{what} ({_size(leaves)})" for what, leaves in alike.items())


def _stages(run: Run) -> str:
    """Stages in one pair of brackets share a pass over memory."""
    before = ["scale"] * bool(run.scale) + [use.stage.name for use in run.before]
    after = [use.stage.name for use in run.after] + ["apply" if run.final else "store"]
    if not run.matrix:
        return f"[{', '.join(before + after)}]"
    stage = run.matrix.stage
    middle = stage.name + (f" {stage.identity.name}" if isinstance(stage.identity, Schedule) else "")
    return f"[{', '.join([*before, 'pack'])}] {middle}{' on its owner' * run.travels} [{', '.join(after)}]"


def _way(run: Run) -> str:
    from .fused.eligibility import obstacle

    return f", on torch operations because {cause}" if (cause := obstacle(run)) else ", on kernels"


def _size(leaves: Iterable[Leaf]) -> str:
    sizes = [leaf.shape.numel() for leaf in leaves]
    return f"{len(sizes)} {'leaf' if len(sizes) == 1 else 'leaves'}, {sum(sizes):,} values"
