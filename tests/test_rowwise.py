"""Stages that scale rows by their norms, and NorMuon."""

import copy
import random
from unittest import mock

import optree
import pytest
import torch

import dmuon_fx as fx
import oracle

# path: (shape, reading, the leaf as a list of [..., rows, cols] views)
LEAVES = {
    "wide": ((6, 1040), None, lambda x: [x]),
    "tall": ((700, 7), None, lambda x: [x]),
    "tall_too": ((700, 7), None, lambda x: [x]),
    "column": ((9, 1), None, lambda x: [x]),
    "conv": ((6, 4, 2, 2), None, lambda x: [x.view(6, 16)]),
    "experts": ((3, 10, 8), None, lambda x: [x]),
    "qkv": ((26, 8), fx.RowBlocks(10, 6, 10), lambda x: x.split([10, 6, 10])),
    "heads": ((12, 6), fx.Rearrange("(h d) i -> h d i", h=3), lambda x: [x.view(3, 4, 6)]),
    "folded": ((4, 12), fx.Rearrange("o (h i) -> (o h) i", h=3), lambda x: [x.view(12, 4)]),
    "transposed": ((5, 8), fx.Rearrange("i o -> o i"), lambda x: [x.T]),
}
READINGS = {path: reading for path, (_, reading, _) in LEAVES.items() if reading}


def randn(shapes, device="cpu", dtype=torch.float32):
    return {path: torch.randn(shape).to(device, dtype) for path, shape in shapes.items()}


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.parametrize("orthogonalized", [False, True])
def test_each_reading_normalizes_its_own_matrices_rows_on_the_kernels(target, orthogonalized):
    shapes = {path: shape for path, (shape, _, _) in LEAVES.items()}
    tx = fx.normalize_rows(0.5, matrices=READINGS)
    if orthogonalized:
        tx = fx.chain(fx.newton_schulz(schedule=fx.JORDAN, matrices=READINGS), fx.normalize_rows(0.5))
    state, steps = tx.init(randn(shapes, target.device)), {}
    for _ in range(2):
        grads = randn(shapes, target.device)
        updates, state = tx.update(grads, state)
        for path, (_, _, views) in LEAVES.items():
            for i, (grad, update) in enumerate(zip(views(grads[path]), views(updates[path]), strict=True)):
                step = steps.setdefault((path, i), oracle.normalize_rows(0.5))
                expected = step(oracle.polar(grad, fx.JORDAN) if orthogonalized else grad)
                assert oracle.error(update, expected) < (target.tolerance if orthogonalized else 1e-6), path
    assert not target.gpu_kernels or "on torch operations" not in tx.explain(grads)


@pytest.mark.interpreter
@pytest.mark.parametrize("seed", range(4))
def test_row_norms_are_right_for_any_size_dtype_alignment_and_magnitude(target, seed):
    rng, grads = random.Random(seed), {}
    for i in range(6):
        rows, cols, offset = rng.choice([1, 7, 8, 19]), rng.choice([1, 8, 100, 512, 1031]), seed % 2
        dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32])
        size = 1e4 if dtype == torch.float16 else rng.choice([1e-30, 1, 1e30])
        grads[str(i)] = (size * torch.randn(offset + rows * cols)).to(target.device, dtype)[offset:].view(rows, cols)
    tx = fx.rowwise(lambda norms, state, cols: (1 / norms, state))
    updates, _ = tx.update(grads, tx.init(grads))
    for path, grad in grads.items():
        assert oracle.error(updates[path], grad.double() / grad.double().norm(dim=1, keepdim=True)) < 1e-6


@pytest.mark.interpreter
@pytest.mark.parametrize("eps", [0.0, 1e-10])
def test_zero_rows_and_zero_matrices_stay_zero(target, eps):
    grads = randn({"tall": (12, 4), "wide": (4, 12), "zero": (4, 4), "empty": (0, 4)}, target.device)
    grads["tall"][3] = grads["wide"][3] = grads["zero"][:] = 0
    tx = fx.chain(fx.newton_schulz(), fx.normalize_rows(eps=eps))
    for path, update in tx.update(grads, tx.init(grads))[0].items():
        assert update.isfinite().all()
        assert torch.equal(update.any(1), grads[path].any(1))


@pytest.mark.interpreter
def test_a_skipped_step_and_a_missing_gradient_leave_the_rows_state_alone(target):
    params = randn({"a": (8, 4), "b": (8, 4)}, target.device)
    tx = fx.muon(0.1, normuon_beta=0.9)
    state = tx.init(params)
    tx.step_(randn({"a": (8, 4), "b": (8, 4)}, target.device), state, params)
    before = copy.deepcopy((params, state["normalize_rows"]["v"]))
    tx.step_({"a": params["a"] * torch.nan, "b": params["b"].clone()}, state, params)
    torch.testing.assert_close((params, state["normalize_rows"]["v"]), before, rtol=0, atol=0)
    tx.step_({"a": None, "b": params["b"].clone()}, state, params)
    assert [torch.equal(state["normalize_rows"]["v"][path], before[1][path]) for path in "ab"] == [True, False]


@pytest.mark.interpreter
def test_channels_last_and_16_bit_and_float64_parameters_step_as_plain_ones_do(target):
    plain = randn({"conv": (6, 4, 2, 2), "half": (8, 8), "double": (8, 4)}, target.device, torch.bfloat16)
    plain = {path: value.float() for path, value in plain.items()}
    odd = {"conv": plain["conv"].clone(memory_format=torch.channels_last)}
    odd |= {"half": plain["half"].bfloat16(), "double": plain["double"].double()}
    tx = fx.muon_update(1.0, normuon_beta=0.9)
    expected = fx.apply_updates(plain, tx.update(plain, tx.init(plain), plain)[0])
    tx.step_(copy.deepcopy(odd), tx.init(odd), odd)
    assert max(oracle.error(odd[path], expected[path]) for path in plain) < 2e-2


@pytest.mark.interpreter
def test_calls_of_the_rule_do_not_grow_with_the_leaves(target):
    rule = mock.Mock(side_effect=lambda norms, state, cols: (1 / norms, state))
    tx = fx.rowwise(rule, state=["unused"], name="unit")
    for layers in (1, 6):
        grads = randn({f"{i}.{rows}": (rows, 8) for i in range(layers) for rows in (8, 24)}, target.device)
        state = tx.init(grads)
        tx.update(grads, state)
        rule.reset_mock()
        tx.update(grads, state)
        assert rule.call_count == 2


def test_the_optimizer_steps_and_resumes_as_step__does(target):
    model = torch.nn.Sequential(torch.nn.Linear(4, 12), torch.nn.Linear(12, 4)).to(target.device)
    tx = fx.muon(0.1, normuon_beta=0.9)
    params = {path: param.detach().clone() for path, param in model.named_parameters()}
    state, saved = tx.init(params), None
    for _ in range(3):
        opt = fx.Optimizer(model.named_parameters(), tx)
        if saved:
            opt.load_state_dict(saved)
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        opt.step()
        saved = opt.state_dict()
        tx.step_({path: param.grad for path, param in model.named_parameters()}, state, params)
    torch.testing.assert_close((dict(model.named_parameters()), opt.chain_state), (params, state))


def test_the_derivative_by_beta_matches_finite_differences():
    grads = [randn({"w": (6, 3)}, dtype=torch.float64) for _ in range(2)]

    def second_update(beta):
        tx = fx.muon_update(0.1, normuon_beta=beta)
        return tx.update(grads[1], tx.update(grads[0], tx.init(grads[0]))[1])[0]["w"]

    assert torch.autograd.gradcheck(second_update, torch.tensor(0.7, dtype=torch.float64, requires_grad=True))


@pytest.mark.parametrize("batched", [False, True])
def test_a_compiled_step_equals_the_eager_one(target, batched):
    tx, params = fx.muon(0.1, normuon_beta=0.9), randn({"w": (6, 3), "bias": (6,)}, target.device)
    arguments, update = (params, tx.init(params), params), tx.update
    if batched:
        arguments, update = optree.tree_map(lambda x: torch.stack([x, 2 * x]), arguments), torch.vmap(tx.update)
    compiled = torch.compile(lambda *args: update(*args), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), update(*arguments), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda norms, state: (norms, state), r"Its form is rule\(norms, state, cols"),
        (lambda norms, state, cols: norms, r"must return \(scales, state\)"),
        (lambda norms, state, cols: (norms.sum(1), state), "shape of norms"),
        (lambda norms, state, cols: (norms, {}), r"keys \['v'\]"),
    ],
)
def test_a_malformed_rule_is_refused_at_init(rule, message):
    with pytest.raises(ValueError, match=message):
        fx.rowwise(rule, state=["v"]).init({"w": torch.ones(3, 2)})


def test_a_glob_may_match_only_a_leaf_without_a_gradient():
    tx = fx.muon_update(0.1, normuon_beta=0.9, matrices={"qkv": fx.RowBlocks(2, 2)})
    grads = randn({"qkv": (4, 3), "w": (4, 3)})
    updates, _ = tx.update(grads | {"qkv": None}, tx.init(grads))
    assert updates["qkv"] is None
    assert torch.equal(updates["w"], tx.update(grads, tx.init(grads))[0]["w"])
    with pytest.raises(ValueError, match="matches none of the leaves"):
        fx.newton_schulz(matrices={"typo": fx.Batch()}).update(grads | {"qkv": None}, fx.chain().init(grads))


@pytest.mark.gpu
def test_a_large_step_with_both_row_stages_matches_torch_on_every_replay_and_never_waits(target):
    shapes = {"attn.q_proj": (1024, 1024), "attn.k_proj": (256, 1024), "up": (3003, 1001), "experts": (4, 512, 2048)}
    params, logits = randn(shapes, "cuda"), torch.zeros(16, device="cuda")
    tx = fx.chain(fx.muon(1.0, normuon_beta=0.9), fx.qk_clip({"attn": logits}, head_dim=64))
    state = tx.init(params)
    for step in range(4):
        grads, before = randn(shapes, "cuda"), copy.deepcopy(params)
        logits.uniform_(50, 105)
        with fx.use_backend("torch"):
            expected = copy.deepcopy(tx.update(grads, state, params)[0])
        torch.cuda.set_sync_debug_mode("error" if step and target.backend != "torch" else "default")
        try:
            tx.step_(grads, state, params)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert max(oracle.error(params[path] - before[path], expected[path]) for path in shapes) < 2e-2


@pytest.mark.interpreter
def test_by_the_long_side_wide_matrices_go_by_columns(target):
    shapes = {"wide": (4, 12), "tall": (12, 4), "experts": (2, 4, 8)}
    tx = fx.chain(fx.newton_schulz(schedule=fx.JORDAN), fx.normalize_rows(0.5, long_side=True))
    state, steps = tx.init(randn(shapes, target.device)), {path: oracle.normalize_rows(0.5) for path in shapes}
    for _ in range(2):
        grads = randn(shapes, target.device)
        updates, state = tx.update(grads, state)
        for path, grad in grads.items():
            turn = (lambda x: x) if path == "tall" else (lambda x: x.mT)
            assert (
                oracle.error(turn(updates[path]), steps[path](turn(oracle.polar(grad, fx.JORDAN)))) < target.tolerance
            )
    assert state["normalize_rows"]["v"]["experts"].shape == (16,)
