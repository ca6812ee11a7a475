"""A plan in words."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ..plan.plan import Call, Fusion, Measure, Pass, Phase, Plan, RowMeasure, RowTable
from ..plan.stages import Stage
from ..plan.tree import Leaf
from ..polar import Schedule
from ..sharding.owners import Exchange
from ..sharding.traffic import explain_sharding
from .dispatch import backend, kernels_for, uses_llvm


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
    matrices = {fusion.leaf.index: _matrices(fusion) for fusion in plan.fusions if fusion.matrix}
    for route, leaves in routes.items():
        yield f"  {' > '.join(stages[position].name for position in route) or 'unchanged'} ({_size(leaves)})"
        alike: dict[tuple[str, str], list[str]] = {}
        for leaf in leaves:
            form = f"{tuple(leaf.shape)} {str(leaf.dtype).removeprefix('torch.')}{matrices.get(leaf.index, '')}"
            alike.setdefault((re.sub(r"\b\d+\b", "*", leaf.path), form), []).append(leaf.path)
        for (glob, form), paths in alike.items():
            yield f"    {paths[0] if len(paths) == 1 else f'{glob} ({len(paths)} leaves)'}: {form}"


def _matrices(fusion: Fusion) -> str:
    assert fusion.matrix
    counts: Counter[tuple[int, int]] = Counter()
    for block in fusion.matrix.global_blocks:
        counts[block.rows, block.cols] += block.count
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
    elif isinstance(phase, Pass | Exchange):
        alike: dict[str, list[Leaf]] = {}
        for fusion in phase.fusions:
            alike.setdefault(_stages(fusion) + (_way(fusion) if on_kernels else ""), []).append(fusion.leaf)
        yield from (f"{what} ({_size(leaves)})" for what, leaves in alike.items())


def _stages(fusion: Fusion) -> str:
    """Stages in one pair of brackets share a pass over memory."""
    before = ["scale"] * bool(fusion.scale) + [use.stage.name for use in fusion.before]
    after = [use.stage.name for use in fusion.after] + ["apply" if fusion.final else "store"]
    if not fusion.matrix:
        return f"[{', '.join(before + after)}]"
    stage = fusion.matrix.stage
    middle = stage.name + (f" {stage.identity.name}" if isinstance(stage.identity, Schedule) else "")
    return f"[{', '.join([*before, 'pack'])}] {middle}{' on its owner' * fusion.travels} [{', '.join(after)}]"


def _way(fusion: Fusion) -> str:
    from ..backends.eligibility import fallback_reason

    return f", on torch operations because {cause}" if (cause := fallback_reason(fusion)) else ", on kernels"


def _size(leaves: Iterable[Leaf]) -> str:
    sizes = [leaf.shape.numel() for leaf in leaves]
    return f"{len(sizes)} {'leaf' if len(sizes) == 1 else 'leaves'}, {sum(sizes):,} values"
