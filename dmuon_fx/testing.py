"""The contract that every transform keeps, as a check for unit tests."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import optree
import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError, gradcheck

from .plan.stages import Matrixwise, Replicas, Stage, map_stages
from .plan.state import State
from .plan.tree import PyTree
from .runtime.apply import apply_updates
from .runtime.transform import Transform
from .settings import use_backend
from .sharding.dtensor import any_dtensor, place_like, spec_of
from .sharding.pipeline import Independent, Pipelined

__all__ = ["check_transform"]

_STEPS = 3


def check_transform(
    tx: Transform, params: PyTree = None, *, tolerance: float | None = None, differentiable: bool = True
) -> None:
    """Take a few steps on seeded gradients, and raise `AssertionError` unless `tx` keeps the contract.

    `update` is pure; `update_` and `step_` equal it; a None gradient leaves its parameter alone; `vmap` equals a loop;
    float32 on the current backend is within `tolerance` of float64 on torch operations; a matrix's result does not
    depend on the others in its batch; and, if `differentiable`, derivatives match finite differences and are finite at
    zero gradients. If `params` has DTensors, or `tx` has `replicated_over`, the ranks must together give the result of
    one process. Then call it on all of them.

    `params` is a small tree, which is only read; the default is two matrices, on the GPU if there is one. `tolerance`
    is a relative L2 error: by default 1e-4, or 3e-2 with a matrixwise stage, since kernels multiply in 16 bits.
    """
    generator = torch.Generator().manual_seed(0)

    def normal(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, device="cpu").to(like.device)

    if params is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        params = {"wide": normal(torch.empty(5, 9, device=device)), "tall": normal(torch.empty(12, 4, device=device))}
    if tolerance is None:
        tolerance = 3e-2 if any(isinstance(stage, Matrixwise) for stage in tx.stages) else 1e-4
    given, params = params, optree.tree_map(lambda x: place_like(x.detach(), None), params)
    params = _copy(params, torch.float32)
    grads = [optree.tree_map(normal, params) for _ in range(_STEPS)]

    if any_dtensor(optree.tree_leaves(given)) or any(isinstance(stage, Replicas) for stage in tx.stages):
        _check_ranks(_without(tx, Pipelined), grads, params, given, tolerance)
    tx = _without(tx, Pipelined, Replicas)
    _check_purity(tx, grads, params)
    _check_in_place(tx, grads, params)
    _check_missing_gradient(tx, grads, params)
    updates = _run(tx, grads, params)[0]
    grads, params = _copy(grads, torch.float64), _copy(params, torch.float64)
    with use_backend("torch"):
        _compare("float32 matches float64", updates, _run(tx, grads, params)[0], tolerance)
        _check_batches(tx, params, normal)
        _check_vmap(tx, grads, params)
        if differentiable:
            _check_derivatives(tx, grads, params)


def _without(tx: Transform, *markers: type[Stage]) -> Transform:
    """`tx`, with no regard for the ranks that these markers name, or for any that its tree does not reach."""
    alone = Independent(name="independent")
    return replace(tx, nodes=(*map_stages(tx.nodes, lambda _, x: alone if isinstance(x, markers) else x), alone))


def _check_ranks(tx: Transform, grads: Sequence[PyTree], params: PyTree, like: PyTree, tolerance: float) -> None:
    """`grads` and `params` are whole, and `like` has the placements."""

    def placed(tree: PyTree, dtype: torch.dtype) -> PyTree:
        return optree.tree_map(lambda x, other: place_like(x, spec_of(other)), _copy(tree, dtype), like)

    def whole(tree: PyTree) -> PyTree:
        return optree.tree_map(lambda x: place_like(x, None), tree)

    # A rank that raised would leave the others waiting, so all collectives come before the first comparison.
    results = []
    for dtype, allowed in ((torch.float64, 1e-8), (torch.float32, tolerance)):
        shards, written = [placed(gradient, dtype) for gradient in grads], placed(params, dtype)
        updates, state = _run(tx, shards, written)[0], tx.init(written)
        for gradient in shards:
            tx.step_(gradient, state, written)
        results.append((dtype, allowed, whole({"updates": updates, "params": written})))
    for dtype, allowed, actual in results:
        updates, _, last = _run(_without(tx, Replicas), _copy(grads, dtype), _copy(params, dtype))
        _compare(f"the ranks match one process in {dtype}", actual, {"updates": updates, "params": last}, allowed)


def _check_batches(tx: Transform, params: PyTree, normal: Callable[[Tensor], Tensor]) -> None:
    """Which matrices share a batch depends on the layout and on the workspace limit, so it must not matter."""
    plan = tx.plan(params)
    reductions = [reduce for read in plan.reads for reduce in read.reductions]
    batched = [(x.matrix.position, x.matrix.blocks) for x in plan.fusions if x.matrix]
    batched += [(x.position, view.blocks) for x in reductions for view in x.views.values()]
    for position, *shape in sorted({(position, x.rows, x.cols) for position, blocks in batched for x in blocks}):
        stage: Any = tx.stages[position]
        one = Transform((replace(stage, matrices={}),))
        like = torch.empty(shape, device=plan.device)
        *grads, pair = ({"a": normal(like).double(), "b": normal(like).double()} for _ in range(_STEPS + 1))
        together = [updates["a"] for updates in _run(one, grads, pair)[0]]
        alone = _run(one, [gradient["a"] for gradient in grads], pair["a"])[0]
        _compare(f"stage {stage.name!r} treats each matrix of a batch by itself", together, alone, 1e-8)


def _check_purity(tx: Transform, grads: Sequence[PyTree], params: PyTree) -> None:
    state = tx.init(params)
    for gradient in grads:
        arguments = {"grads": gradient, "state": state, "params": params}
        before = _copy(arguments)
        result = tx.update(gradient, state, params)
        _compare("update changes none of its arguments", arguments, before)
        _compare("update gives the same result twice", tx.update(gradient, state, params), result)
        state = result[1]


def _check_in_place(tx: Transform, grads: Sequence[PyTree], params: PyTree) -> None:
    given, written, state = _copy(grads), _copy(params), tx.init(params)
    for gradient in given:
        # Each step starts from the same values, so that one rounding cannot grow.
        updates, new_state = _copy(tx.update(gradient, state, written))
        expected = {"params": apply_updates(written, updates), "state": new_state}
        overwritten = {"updates": _copy(gradient), "state": _copy(state)}
        tx.update_(overwritten["updates"], overwritten["state"], written)
        _compare("update_ equals update", overwritten, {"updates": updates, "state": new_state}, 1e-5)
        tx.step_(gradient, state, written)
        _compare("step_ equals update", {"params": written, "state": state}, expected, 1e-5)
    _compare("step_ leaves the gradients alone", given, grads)


def _check_missing_gradient(tx: Transform, grads: Sequence[PyTree], params: PyTree) -> None:
    _, state, params = _run(tx, grads[:1], params)
    leaves, tree = optree.tree_flatten(grads[1])
    written = _copy(params)
    tx.step_(tree.unflatten([None, *leaves[1:]]), _copy(state), written)
    after, before = (optree.tree_leaves(x)[:1] for x in (written, params))
    _compare("a None gradient leaves its parameter alone", after, before)


def _check_vmap(tx: Transform, grads: Sequence[PyTree], params: PyTree) -> None:
    samples = [(grads, params), (grads[::-1], optree.tree_map(torch.neg, params))]
    batched = torch.func.vmap(lambda *sample: _run(tx, *sample))(*_stack(samples))
    _compare("vmap equals a loop", batched, _stack([_run(tx, *sample) for sample in samples]), 1e-8)


def _check_derivatives(tx: Transform, grads: Sequence[PyTree], params: PyTree) -> None:
    # Two steps, so that derivatives pass through the state.
    inputs, tree = optree.tree_flatten(_copy((grads[:2], params)))

    def moved(*leaves: Tensor) -> Tensor:
        return torch.cat([p.flatten() for p in optree.tree_leaves(_run(tx, *tree.unflatten(leaves))[2])])

    try:
        gradcheck(moved, [x.requires_grad_() for x in inputs], fast_mode=True, check_forward_ad=True)
    except GradcheckError as error:
        raise AssertionError(f"broken: derivatives match finite differences. {error}") from None
    at_zero: PyTree = ([optree.tree_map(torch.zeros_like, params)] * 2, params)
    derivatives = torch.func.grad(lambda leaves: moved(*leaves).sum())(optree.tree_leaves(at_zero))
    if not all(derivative.isfinite().all() for derivative in derivatives):
        raise AssertionError("broken: derivatives are finite at zero gradients. Clamp the argument of each root.")


def _run(tx: Transform, grads: Sequence[PyTree], params: PyTree) -> tuple[list[PyTree], State, PyTree]:
    """Each step's updates, then the last state and parameters."""
    state, history = tx.init(params), []
    for gradient in grads:
        updates, state = tx.update(gradient, state, params)
        params = apply_updates(params, updates)
        history.append(updates)
    return history, state, params


def _copy(tree: PyTree, dtype: torch.dtype | None = None) -> Any:
    return optree.tree_map(lambda x: x.detach().to(dtype or x.dtype, copy=True), tree)


def _stack(trees: Sequence[PyTree]) -> Any:
    return optree.tree_map(lambda *leaves: torch.stack(leaves), *trees)


def _compare(claim: str, actual: PyTree, expected: PyTree, tolerance: float = 0.0) -> None:
    def compare(path: tuple[Any, ...], a: Tensor, b: Tensor) -> None:
        distance, size = (a.double() - b.double()).norm(), b.double().norm()
        if not distance <= tolerance * size:
            raise AssertionError(f"broken: {claim}. At {path}, the relative error is {distance / size:.3g}.")

    optree.tree_map_with_path(compare, actual, expected)
