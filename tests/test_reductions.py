"""`fx.reduction`, stateful `fx.matrixwise` stages, and matrices that do not lie row by row."""

import random

import pytest
import torch

import dmuon_fx as fx
import oracle
from trees import assert_identical, clone

# path: (shape, view, the leaf as a list of [..., rows, cols] views of its memory)
LEAVES = {
    "wide": ((6, 136), None, lambda x: [x]),
    "tall": ((40, 7), None, lambda x: [x]),
    "conv": ((6, 4, 2, 2), None, lambda x: [x.flatten(1)]),
    "experts": ((3, 10, 8), None, lambda x: [x]),
    "qkv": ((26, 8), fx.RowBlocks(10, 6, 10), lambda x: x.split([10, 6, 10])),
    "heads": ((12, 6), fx.Rearrange("(h d) i -> h d i", h=3), lambda x: [x.unflatten(0, (3, 4))]),
    "input_heads": ((6, 12), fx.Rearrange("o (h d) -> h o d", h=3), lambda x: [x.unflatten(1, (3, 4)).transpose(0, 1)]),
    "transposed": ((5, 8), fx.Rearrange("i o -> o i"), lambda x: [x.T]),
    "transposed_experts": ((2, 4, 6), fx.Rearrange("e i o -> e o i"), lambda x: [x.mT]),
    "interleaved": (
        (12, 5),
        fx.Rearrange("(h two d) i -> two (h d) i", h=2, two=2),
        lambda x: [x.unflatten(0, (2, 2, 3)).transpose(0, 1).flatten(1, 2)],
    ),
    "adapter": ((5, 6), fx.Rearrange("o (r e) -> e o r", e=2), lambda x: [x.unflatten(1, (3, 2)).permute(2, 0, 1)]),
}
VIEWS = {path: view for path, (_, view, _) in LEAVES.items() if view}
QUICK = [(1.5, -0.5, 0.0)]  # a schedule of one step, since the interpreter is slow
WIDE = {"wide", "conv", "heads"}
SUMMED = {"row": (-1,), "column": (-2,), "matrix": (-2, -1)}


def tree(device, reversed_memory=False):
    """With `reversed_memory`, the first dimension is the innermost, as in a transposed parameter."""
    values = {path: torch.randn(shape).to(device) for path, (shape, _, _) in LEAVES.items()}
    if not reversed_memory:
        return values
    return {k: torch.empty_permuted(x.shape, [*range(x.ndim)][::-1], device=device).copy_(x) for k, x in values.items()}


def pairs(*trees):
    for path, (_, _, views) in LEAVES.items():
        for i, matrices in enumerate(zip(*(views(x[path]) for x in trees), strict=True)):
            yield (path, i), *matrices


def overlap_terms(update, leaf):
    return {"overlap": update * leaf.param, "squares": update.square(), "total": update + 1}


def overlap_rule(sums, state, gain):
    mean = state["mean"] / 2 + sums["total"] / sums.size
    return {"along": gain * sums["overlap"] / sums.size, "scale": mean / sums.root("squares")}, {"mean": mean}


def overlap_apply(update, leaf, along, scale):
    return update * scale + along * leaf.param


def overlap(over, **options):
    names = {"coefficients": ["along", "scale"], "state": ["mean"]}
    return fx.reduction(overlap_terms, overlap_rule, overlap_apply, over=over, gain=0.5, **names, **options)


def overlap_oracle(over, wide=False):
    mean = 0.0

    def step(u, p):
        nonlocal mean
        u, p = u.double(), p.double()
        dims = SUMMED.get(over) or SUMMED["column" if wide else "row"]
        mean = mean / 2 + (u + 1).mean(dims, keepdim=True)
        return u * mean / u.norm(dim=dims, keepdim=True) + 0.5 * (u * p).mean(dims, keepdim=True) * p

    return step


@pytest.mark.interpreter
@pytest.mark.parametrize("reversed_memory", [False, True])
@pytest.mark.parametrize("orthogonalized", [False, True])
@pytest.mark.parametrize("over", ["row", "column", "matrix", "long side"])
def test_sums_within_matrices_match_the_oracle_for_any_view_and_memory_order(
    target, over, orthogonalized, reversed_memory
):
    interpreted = [("row", True, False), ("matrix", True, True), ("column", False, False)]
    if (target.device, target.backend) == ("cpu", "triton") and (
        over,
        orthogonalized,
        reversed_memory,
    ) not in interpreted:
        pytest.skip("the interpreter is slow")
    first = fx.newton_schulz(schedule=QUICK, matrices=VIEWS) if orthogonalized else fx.momentum(0.0)
    tx = fx.chain(first, overlap(over, matrices=None if orthogonalized else VIEWS, traced=reversed_memory))
    params, steps = tree(target.device, reversed_memory), {}
    state = tx.init(params)
    for in_place in (False, True):
        grads, before = tree(target.device), clone(params)
        if in_place:
            tx.step_(grads, state, params)
            updates = {path: params[path] - before[path] for path in params}
        else:
            updates, state = tx.update(grads, state, params)
        for key, grad, param, update in pairs(grads, before, updates):
            given = oracle.polar(grad, QUICK) if orthogonalized else grad
            expected = steps.setdefault(key, overlap_oracle(over, key[0] in WIDE))(given, param)
            assert oracle.error(update, expected) < (5e-3 if orthogonalized else 1e-5), key
    if target.gpu_kernels:
        assert "on torch operations" not in tx.explain(params)
        assert ("in its bucket" in tx.explain(params)) == orthogonalized


@pytest.mark.interpreter
@pytest.mark.parametrize("reversed_memory", [False, True])
def test_muon_runs_on_the_kernels_for_any_view_and_memory_order(target, reversed_memory):
    tx = fx.muon_update(0.1, weight_decay=0.1, scale="spectral", schedule=QUICK, matrices=VIEWS)
    params, grads = tree(target.device, reversed_memory), tree(target.device, reversed_memory)
    updates, _ = tx.update(grads, tx.init(params), params)
    for key, grad, param, update in pairs(grads, params, updates):
        expected = oracle.muon(0.1, QUICK, weight_decay=0.1, scale="spectral")(grad, param)
        assert oracle.error(update, expected) < target.tolerance, key
    assert not target.gpu_kernels or "on torch operations" not in tx.explain(params)


@pytest.mark.interpreter
def test_a_leaf_whose_matrices_span_buckets_keeps_each_ones_state(target):
    params = {"experts": torch.randn(5, 8, 16).to(target.device)}
    tx, step = fx.chain(fx.newton_schulz(schedule=fx.JORDAN), overlap("row")), overlap_oracle("row")
    state = tx.init(params)
    for _ in range(2):
        grads = {"experts": torch.randn_like(params["experts"])}
        with fx.workspace_limit(100_000):
            updates, state = tx.update(grads, state, params)
        assert (
            oracle.error(updates["experts"], step(oracle.polar(grads["experts"], fx.JORDAN), params["experts"])) < 2e-2
        )


@pytest.mark.interpreter
@pytest.mark.parametrize("seed", range(3))
def test_sums_over_leaves_and_labels_leave_out_missing_gradients_and_hold_any_magnitude(target, seed):
    rng, sizes = random.Random(seed), {"a1": 9000, "a2": 3, "b1": 17, "b2": 40}
    params = {path: torch.randn(size).to(target.device) for path, size in sizes.items()}
    for segments in (None, lambda path, leaf: path[0]):
        rule = lambda sums, state: ({}, {"last": sums["overlap"] / sums["squares"] ** 0.5})  # noqa: E731
        log = fx.reduction(overlap_terms, rule, segments=segments, coefficients=[], state=["last"], name="log")
        tx = fx.chain(fx.scale_by_lr(1.0), log) if seed % 2 else log
        state, expected = tx.init(params), {}
        for missing in (None, "a2", "b1"):
            size = rng.choice([1e-30, 1.0, 1e30])
            grads = {path: None if path == missing else size * torch.randn_like(x) for path, x in params.items()}
            _, state = tx.update(grads, state, params)
            present = {path: grad.double() * (-1) ** seed for path, grad in grads.items() if grad is not None}
            for name in {path[0] if segments else path for path in present}:
                own = [path for path in present if path.startswith(name)]
                expected[name] = sum(present[x] @ params[x].double() for x in own) / oracle.norm(map(present.get, own))
            for name, value in expected.items():
                assert state["log"]["last"][name].item() == pytest.approx(value.item(), abs=1e-4), name


def too_large(sums, state, limit):
    return {"skip": sums["squares"] > limit**2}, {"seen": state["seen"] + 1}


@pytest.mark.interpreter
@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_a_vote_after_a_stateful_stage_skips_the_whole_step(target, records, traced):
    terms = lambda update, leaf: {"squares": update * update}  # noqa: E731
    options = {"segments": {"a": "a", "b": "b"}, "traced": True} if traced else {}
    vote = fx.reduction(terms, too_large, **options, coefficients=["skip"], state=["seen"], records=records, limit=10.0)
    tx = fx.chain(fx.momentum(0.5, nesterov=False), vote, fx.scale_by_lr(1.0))
    params = {"a": torch.zeros(4, device=target.device), "b": torch.zeros(4, device=target.device)}
    state = tx.init(params)
    for size in (4.0, 4.0, 1.0):  # the momentum's norm is 8, then 12
        tx.step_({"a": torch.full_like(params["a"], size), "b": torch.ones_like(params["b"])}, state, params)
    assert (params["a"].tolist(), params["b"].tolist()) == ([-7] * 4, [-2.5] * 4)
    assert (state["count"], state["skipped"], state["too_large"]["seen"]["b"]) == (2, 1, 2 + records)


@pytest.mark.interpreter
def test_rows_of_several_leaves_may_share_a_group(target):
    def heads(shapes):
        return {"q": torch.arange(4).numpy() // 2, "k": torch.arange(2).numpy()}

    terms = lambda update, leaf: {"total": update}  # noqa: E731
    tx = fx.reduction(terms, lambda sums, state: ({"scale": sums["total"] / sums.size}, {}), over=heads)
    grads = {"q": torch.tensor([[1.0], [2], [3], [4]]), "k": torch.tensor([[6.0], [8]]), "v": torch.ones(2)}
    grads = {path: x.to(target.device) for path, x in grads.items()}
    updates, _ = tx.update(grads, tx.init(grads))
    assert [updates[path].flatten().tolist() for path in "qkv"] == [[3, 6, 15, 20], [18, 40], [1, 1]]


def running_gram(x, state, decay):
    gram = decay * state["gram"] + x @ x.mT
    return gram @ x / (state["steps"][:, None, None] + 1), {"gram": gram, "steps": state["steps"] + 1}


def first_gram(rows, cols):
    return {"gram": torch.eye(rows), "steps": torch.zeros((), dtype=torch.int64)}


@pytest.mark.interpreter
@pytest.mark.parametrize("in_place", [False, True])
def test_a_matrixwise_stage_keeps_state_for_each_matrix_between_fused_passes(target, in_place):
    stage = fx.matrixwise(running_gram, state=first_gram, matrices=VIEWS, decay=lambda step: 0.5 + step / 10)
    tx, params, grams = (
        fx.chain(fx.skip_nonfinite(), fx.momentum(0.0), stage, fx.scale_by_lr(1.0)),
        tree(target.device),
        {},
    )
    params["tall"] = params["tall"].T.contiguous().T
    state = tx.init(params)
    for step in range(2):
        grads, before = tree(target.device), clone(params)
        if in_place:
            tx.step_(grads, state, params)
            updates = {path: params[path] - before[path] for path in params}
        else:
            updates, state = tx.update(grads, state, params)
        for key, grad, update in pairs(grads, updates):
            x = grad.double()
            grams[key] = (0.5 + step / 10) * grams.get(key, torch.eye(x.shape[-2]).to(x)) + x @ x.mT
            assert oracle.error(update, -grams[key] @ x / (step + 1)) < 1e-5, key
    before = clone(state["running_gram"])
    tx.step_(grads | {"wide": grads["wide"] * torch.nan}, state, params)
    assert_identical(state["running_gram"], before)
    tx.step_(grads | {"experts": None}, state, params)
    assert (state["running_gram"]["steps"]["experts"].tolist(), state["running_gram"]["steps_1"]["qkv"].tolist()) == (
        [2] * 3,
        [3],
    )
    assert not target.gpu_kernels or "on torch operations" not in tx.explain(params)


@pytest.mark.parametrize(
    "tx",
    [overlap("column"), overlap("leaf"), fx.matrixwise(running_gram, state=first_gram, decay=0.5)],
    ids=["column", "leaf", "matrixwise"],
)
def test_the_new_stages_batch_compile_and_differentiate(tx):
    params = {"a": torch.randn(3, 4, dtype=torch.float64), "b": torch.randn(3, 4, dtype=torch.float64)}

    def second_update(a):
        grads = {"a": a, "b": params["a"]}
        return tx.update(grads, tx.update(grads, tx.init(params), params)[1], params)[0]["a"]

    grads = torch.randn(2, 3, 4, dtype=torch.float64)
    expected = torch.stack([second_update(x) for x in grads])
    torch.testing.assert_close(torch.vmap(second_update)(grads), expected)
    torch.testing.assert_close(torch.compile(second_update, fullgraph=True, backend="aot_eager")(grads[0]), expected[0])
    assert torch.autograd.gradcheck(second_update, grads[0].requires_grad_(), check_forward_ad=True)


def test_matrices_may_be_a_function():
    tx = fx.newton_schulz(matrices=lambda path, leaf: fx.RowBlocks(2, 2) if len(leaf) == 4 else None)
    grads = {"split": torch.randn(4, 6), "whole": torch.randn(5, 6)}
    updates, _ = tx.update(grads, tx.init(grads))
    assert oracle.error(updates["split"].view(2, 2, 6), oracle.polar(grads["split"].view(2, 2, 6), fx.HALLEY)) < 3e-3
    assert oracle.error(updates["whole"], oracle.polar(grads["whole"], fx.HALLEY)) < 3e-3


def squares(update, leaf):
    return {"squares": update * update}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: overlap("rows"), "Choose"),
        (lambda: overlap("row", segments="all"), "Leave one of them out"),
        (lambda: fx.reduction(lambda u, leaf: {"sum": u.sum()}, overlap_rule), "terms of stage.*looks beyond"),
        (lambda: fx.reduction(lambda u, leaf: u, overlap_rule), "must be a dict"),
        (lambda: fx.reduction(squares, lambda sums: sums), r"Its form is rule\(sums, state"),
        (lambda: fx.reduction(squares, lambda sums, state: (sums, state)), r"keys \['scale'\]"),
        (lambda: fx.reduction(squares, lambda sums, state: ({"scale": sums["squares"].sqrt_()}, {})), "in place"),
        (
            lambda: fx.chain(
                fx.newton_schulz(), fx.reduction(squares, too_large, coefficients=["skip"], state="seen", limit=1)
            ),
            "may skip the step.*Put it before",
        ),
        (lambda: fx.matrixwise(lambda x, state: (x, {}), state=first_gram), r"must return \(update, state\)"),
        (lambda: fx.newton_schulz(matrices=lambda path, leaf: "rows"), "gives 'rows' for leaf 'w'"),
    ],
)
def test_a_malformed_stage_is_refused_by_init(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build().init({"w": torch.ones(3, 2)})


@pytest.mark.gpu
def test_a_tree_on_several_devices_keeps_each_ones_kernels(target):
    """The CPU stands in for a second GPU."""
    shapes = {"a.weight": (64, 96), "a.bias": (64,), "b.weight": (96, 64), "b.bias": (96,)}
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(0.1, normuon_beta=0.9, weight_decay=0.1))
    exact = {path: torch.randn(shape, dtype=torch.float64) for path, shape in shapes.items()}
    placed = lambda tree: {path: x.float().to("cuda" if path < "b" else "cpu") for path, x in tree.items()}  # noqa: E731
    with fx.use_backend("auto" if target.backend == "cute" else "torch"):
        start, params = clone(exact), placed(exact)
        states = tx.init(exact), tx.init(params)
        for spoiled in (False, True, False):
            grads = {path: torch.randn_like(x) for path, x in exact.items()}
            grads["b.bias"] *= torch.nan if spoiled else 1
            tx.step_(grads, states[0], exact)
            tx.step_(placed(grads), states[1], params)
        assert ("on kernels" in tx.explain(params)) == (target.backend == "cute")
        causes = tx.explain(params).split("on torch operations because ")[1:]
        assert all(cause.startswith("the CPU's loops") for cause in causes)
    assert max(oracle.error(params[path].cpu() - start[path], exact[path] - start[path]) for path in shapes) < 2e-2
    assert states[1]["skipped"] == 1
