"""A plan in words."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from ..backends.eligibility import kernel_order
from ..backends.merge import Merged, merge_reductions
from ..backends.step import Step
from ..plan.plan import Call, Fusion, Phase, Plan, Read
from ..plan.stages import Stage
from ..plan.tree import Leaf
from ..sharding.traffic import explain_sharding
from .dispatch import backend, kernels_for, uses_llvm
from .memory import fallback_reason


def explain(stages: Sequence[Stage], plan: Plan, params: Sequence[Tensor]) -> str:
    """For `step_` with a new state, and gradients that lie as their parameters do. `params` are local tensors."""
    causes = (f"leaf {x.path!r}: {cause}" for x in plan.active if (cause := fallback_reason(params[x.index])))
    cause, step = next(causes, None), _stand_in(plan, params)
    devices = {} if cause else dict.fromkeys([plan.device, *(leaf.device for leaf in plan.leaves)])
    on_gpu = {device: kernels_for(device) is not None for device in devices}
    phases = merge_reductions(step) if on_gpu.get(plan.device) else plan.phases

    def way(fusion: Fusion) -> str:
        device = fusion.leaf.device
        return _way(step, fusion, on_gpu[device]) if not cause and (on_gpu[device] or uses_llvm(device)) else ""

    backends = f"torch operations, because of {cause}" if cause else "; ".join(map(backend, devices))
    passes = [line for phase in (*plan.early, *phases) for line in _passes(phase, way)]
    return "\n".join(
        [
            f"backend: {backends}",
            "routing:",
            *_routing(stages, plan),
            "passes:",
            *(f"  {number}. {line}" for number, line in enumerate(passes, 1)),
            *explain_sharding(plan),
        ]
    )


def _stand_in(plan: Plan, params: Sequence[Tensor]) -> Step:
    """A step on meta tensors, of which the backends' own choices can be asked."""
    leaves = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in params]
    state = [
        torch.empty(x.shape, dtype=x.dtype, device="meta")
        if x.like is None
        else torch.empty_like(leaves[x.like], dtype=x.dtype)
        for x in plan.slots
    ]
    return Step(plan, True, True, False, list(leaves), leaves, state, [])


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


def _passes(phase: Phase, way: Callable[[Fusion], str]) -> Iterator[str]:
    if isinstance(phase, Call):
        yield f"{phase.stage.name}: unfused ({_size(phase.leaves)})"
        return
    alike: dict[str, list[Leaf]] = {}
    for fusion in phase.fusions:
        inside = phase.reads.get(fusion.leaf.index, ()) if isinstance(phase, Merged) else ()
        alike.setdefault(_stages(fusion, inside) + way(fusion), []).append(fusion.leaf)
    yield from (f"{what} ({_size(leaves)})" for what, leaves in alike.items())
    if isinstance(phase, Read):
        yield _rules([phase]) + (", on sums taken on the way" if phase.rides else ", on those sums" if alike else "")


def _stages(fusion: Fusion, reads: Sequence[Read]) -> str:
    """Stages in one pair of brackets share a pass over memory."""
    before, after = (
        [f"sums for {x.stage.name}" if x.terms else x.stage.name for x in uses]
        for uses in (fusion.before, fusion.after)
    )
    after += [] if fusion.read_only else ["apply" if fusion.final else "store"]
    if not fusion.matrix:
        return f"[{', '.join(before + after)}]"
    stage = fusion.matrix.stage
    middle = stage.name + (f" {stage.schedule.name}" if stage.schedule else "") + " on its owner" * fusion.is_exchanged
    middle += f", then in its bucket {_rules(reads)}" if reads else ""
    return f"[{', '.join([*before, 'pack'])}] {middle} [{', '.join(after)}]"


def _rules(reads: Sequence[Read]) -> str:
    names = [reduce.stage.name for read in reads for reduce in read.reductions]
    return f"the {'rule' if len(names) == 1 else 'rules'} of {' and '.join(names)}"


def _way(step: Step, fusion: Fusion, on_gpu: bool) -> str:
    cause = kernel_order(step, fusion, on_gpu)
    return f", on torch operations because {cause}" if isinstance(cause, str) else ", on kernels"


def _size(leaves: Iterable[Leaf]) -> str:
    sizes = [leaf.shape.numel() for leaf in leaves]
    return f"{len(sizes)} {'leaf' if len(sizes) == 1 else 'leaves'}, {sum(sizes):,} values"
