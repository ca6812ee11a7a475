"""Every public transform keeps the contract and computes its formula."""

import inspect

import optree
import pytest
import torch

import dmuon_fx as fx
import oracle
from examples.lion import lion
from recipes import hyperball_oracle, rms_oracle
from trees import random_like

MATRICES = {"wide": (5, 9), "tall": (12, 4)}
MODEL = {**MATRICES, "bias": (7,), "embed": (6, 3)}


def each(make):
    """The oracle of a whole tree, from `make(path)`, which gives one leaf's `step(grad, param)`."""
    steps = {path: make(path) for path in MODEL}
    return lambda grads, params: {path: steps[path](grad, params[path]) for path, grad in grads.items()}


def stateless(formula):
    return lambda: each(lambda _: formula)


def clipped(grads, params):
    segments = [[path for path in grads if (path in MATRICES) == hidden] for hidden in (True, False)]
    return {
        path: grads[path] * oracle.clip_coefficient([grads[other] for other in paths], 1.0)
        for paths in segments
        for path in paths
    }


def whole_model():
    return each(
        lambda path: (
            oracle.muon(0.1, fx.HALLEY, weight_decay=0.2)
            if path in MATRICES
            else oracle.adamw(0.1, weight_decay=0.0 if path == "bias" else 0.2)
        )
    )


def clipped_whole_model():
    step = whole_model()
    return lambda grads, params: step(clipped(grads, params), params)


def lion_oracle(_):
    m = 0.0

    def step(grad, param):
        nonlocal m
        direction, m = (0.9 * m + 0.1 * grad).sign(), 0.99 * m + 0.01 * grad
        return -0.1 * (direction + 0.2 * param)

    return step


def running_sum(updates, state, params):
    total = optree.tree_map(torch.add, updates, state)
    return total, total


def normuon_oracle(_):
    direction, even = oracle.momentum(), oracle.normalize_rows(0.9)
    return lambda g, p: -0.1 * (0.2 * max(g.shape) ** 0.5 * even(oracle.polar(direction(g), fx.HALLEY)) + 0.2 * p)


def clipped_heads(grads, params):
    factors = torch.tensor([1, 1, 0.5, 0.5], dtype=torch.float64)[:, None]
    return {
        path: g if path == "attn.v_proj" else factors * (params[path] + g) - params[path] for path, g in grads.items()
    }


# name: (transform, the shapes it is tried on, a function that makes its oracle)
CASES = {
    "reduction": (
        fx.reduction(
            lambda u, leaf: {"size": u.abs()}, lambda x, state: ({"scale": x["size"] / x.size}, {}), over="row"
        ),
        MATRICES,
        stateless(lambda grad, param: grad * grad.abs().mean(1, keepdim=True)),
    ),
    "segment_clip": (fx.segment_clip(1.0), MODEL, lambda: clipped),
    "skip_nonfinite": (fx.skip_nonfinite(), MODEL, stateless(lambda g, p: g)),
    "momentum": (fx.momentum(0.9), MODEL, lambda: each(lambda _: oracle.momentum(0.9))),
    "scale_by_adam": (fx.scale_by_adam((0.8, 0.9)), MODEL, lambda: each(lambda _: oracle.adam((0.8, 0.9)))),
    "scale_by_shape": (fx.scale_by_shape("spectral"), MATRICES, stateless(lambda g, p: g * (len(g) / len(g.T)) ** 0.5)),
    "add_decayed_weights": (fx.add_decayed_weights(0.2), MODEL, stateless(lambda g, p: g + 0.2 * p)),
    "add_cautious_decay": (fx.add_cautious_decay(0.2), MODEL, stateless(lambda g, p: g + 0.2 * p * (g * p >= 0))),
    "scale_by_lr": (fx.scale_by_lr(0.1), MODEL, stateless(lambda g, p: -0.1 * g)),
    "newton_schulz": (fx.newton_schulz(), MATRICES, stateless(lambda g, p: oracle.polar(g, fx.HALLEY))),
    "muon_update": (
        fx.muon_update(0.1, schedule=fx.POLAR_EXPRESS, weight_decay=0.2),
        MATRICES,
        lambda: each(lambda _: oracle.muon(0.1, fx.POLAR_EXPRESS, weight_decay=0.2)),
    ),
    "adamw_update": (fx.adamw_update(0.1), MODEL, lambda: each(lambda _: oracle.adamw(0.1))),
    "muon": (fx.muon(0.1, weight_decay=0.2), MODEL, whole_model),
    "chain": (fx.chain(fx.segment_clip(1.0), fx.muon(0.1, weight_decay=0.2)), MODEL, clipped_whole_model),
    "partition": (
        fx.partition({"muon": fx.momentum(), "adamw": fx.freeze()}, fx.muon_labels),
        MODEL,
        lambda: each(lambda path: oracle.momentum() if path in MATRICES else lambda g, p: 0 * g),
    ),
    "independent": (fx.independent(), MODEL, stateless(lambda g, p: g)),
    "offload_state": (fx.chain(fx.offload_state(), fx.momentum()), MODEL, lambda: each(lambda _: oracle.momentum())),
    "freeze": (fx.freeze(), MODEL, stateless(lambda g, p: 0 * g)),
    "elementwise": (lion(0.1, weight_decay=0.2), MODEL, lambda: each(lion_oracle)),
    "normwise": (fx.normwise(lambda norms: 1 / (norms + 1)), MODEL, stateless(lambda g, p: g / (g.norm() + 1))),
    "rowwise": (
        fx.rowwise(lambda norms, state, cols: (cols / (norms + 1), state)),
        MATRICES,
        stateless(lambda g, p: g * len(g.T) / (g.norm(dim=1, keepdim=True) + 1)),
    ),
    "normalize_rows": (fx.normalize_rows(0.8), MATRICES, lambda: each(lambda _: oracle.normalize_rows(0.8))),
    "normuon": (fx.muon_update(0.1, normuon_beta=0.9, weight_decay=0.2), MATRICES, lambda: each(normuon_oracle)),
    "hyperball": (fx.hyperball(0.1), MATRICES, lambda: each(lambda _: hyperball_oracle(0.1))),
    "scale_by_trust_ratio": (fx.scale_by_trust_ratio(), MODEL, stateless(lambda g, p: g * p.norm() / g.norm())),
    "scale_by_rms": (fx.scale_by_rms(0.8, 0.1), MODEL, lambda: each(lambda _: rms_oracle(0.8, 0.1))),
    "normalize_matrices": (
        fx.normalize_matrices(0.3),
        MATRICES,
        stateless(lambda g, p: 0.3 * g / g.square().mean().sqrt()),
    ),
    "monitor": (fx.monitor(fx.momentum()), MODEL, lambda: each(lambda _: oracle.momentum())),
    "skip_spikes": (fx.skip_spikes(), MODEL, stateless(lambda g, p: g)),
    "qk_clip": (
        fx.qk_clip({"attn": torch.tensor([50.0, 400.0])}, head_dim=2),
        {f"attn.{name}_proj": (4, 3) for name in "qkv"},
        lambda: clipped_heads,
    ),
    "matrixwise": (
        fx.matrixwise(lambda x: x - x.mean(-1, keepdim=True)),
        MATRICES,
        stateless(lambda g, p: g - g.mean(1)[:, None]),
    ),
    "from_functions": (
        fx.from_functions(lambda params: optree.tree_map(torch.zeros_like, params), running_sum),
        MODEL,
        lambda: each(lambda _: oracle.momentum(1.0, nesterov=False)),
    ),
}


def random_params(shapes, device="cpu", dtype=torch.float32):
    return {path: torch.randn(shape, dtype=dtype).to(device) for path, shape in shapes.items()}


def worst_error(name, device, dtype):
    """Over three steps and all leaves."""
    tx, shapes, make_oracle = CASES[name]
    params = random_params(shapes, device, dtype)
    state, expect, errors = tx.init(params), make_oracle(), []
    for _ in range(3):
        grads = random_params(shapes, device, dtype)
        expected = expect(*optree.tree_map(lambda x: x.cpu().double(), (grads, params)))
        updates, state = tx.update(grads, state, params)
        errors += [oracle.error(updates[path], expected[path]) for path in shapes]
        params = fx.apply_updates(params, updates)
    return max(errors)


def test_every_public_transform_has_a_case():
    functions = inspect.getmembers(fx, inspect.isfunction)
    transforms = {name for name, fn in functions if inspect.signature(fn).return_annotation is fx.Transform}
    assert transforms - set(CASES) == {"replicated_over", "pipelined_over"}  # those need a process group


@pytest.mark.parametrize("name", CASES)
def test_transform_keeps_the_contract(name, target):
    tx, shapes, _ = CASES[name]
    fx.testing.check_transform(tx, random_params(shapes, target.device), differentiable=target.backend == "torch")


@pytest.mark.parametrize("name", CASES)
def test_float64_equals_the_oracle(name):
    assert worst_error(name, "cpu", torch.float64) < 1e-9


@pytest.mark.interpreter
@pytest.mark.parametrize("name", CASES)
def test_float32_equals_the_oracle_on_every_backend(name, target):
    orthogonalizes = "newton_schulz" in repr(CASES[name][0])
    assert worst_error(name, target.device, torch.float32) < (target.tolerance if orthogonalizes else 1e-5)


def stateless_functions(fn):
    return fx.from_functions(lambda _: {}, lambda updates, state, _: (optree.tree_map(fn, updates), state))


class WrongDerivative(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: 2 * x)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = jvp = staticmethod(lambda ctx, x: x)


@pytest.mark.parametrize(
    ("claim", "fn"),
    [
        ("same result twice", random_like),
        ("float32 matches float64", lambda x: (x + 1e6) - 1e6),
        ("match finite differences", WrongDerivative.apply),
        ("finite at zero gradients", lambda x: x.square().sum().sqrt() * x),
    ],
)
def test_check_transform_catches_a_broken_transform(claim, fn):
    with pytest.raises(AssertionError, match=claim):
        fx.testing.check_transform(stateless_functions(fn))


def test_check_transform_catches_a_transform_that_changes_an_argument():
    params = {"w": torch.ones(2)}

    class Writes(fx.Transform):
        def update(self, grads, state, params=None):
            grads["w"].mul_(2)
            return super().update(grads, state, params)

    with pytest.raises(AssertionError, match="changes none of its arguments"):
        fx.testing.check_transform(Writes(()), params)


def test_from_functions_may_write_into_what_it_is_given():
    fx.testing.check_transform(stateless_functions(lambda x: x.mul_(2)))


def test_from_functions_keeps_a_leafs_state_of_any_shape_while_it_has_no_gradient():
    def init(params):
        return {path: torch.ones(len(x), len(x)) for path, x in params.items()}

    tx = fx.from_functions(
        init, lambda u, state, _: (u, {path: x / 2 + u[path] @ u[path].T for path, x in state.items()})
    )
    params = {"busy": torch.ones(2, 3), "idle": torch.ones(4, 3)}
    state = tx.update({"busy": torch.ones(2, 3), "idle": None}, tx.init(params), params)[1]
    assert [x.unique().tolist() for x in optree.tree_leaves(state["from_functions"])] == [[3.5], [1.0]]


def test_check_transform_can_leave_out_derivatives():
    fx.testing.check_transform(stateless_functions(WrongDerivative.apply), differentiable=False)


@pytest.mark.parametrize(
    "tx",
    [
        fx.matrixwise(lambda x: x / x.norm()),
        fx.rowwise(lambda norms, state, cols: (norms / norms.mean(), state)),
    ],
    ids=["matrixwise", "rowwise"],
)
def test_check_transform_catches_a_stage_that_mixes_the_matrices_of_a_batch(tx):
    with pytest.raises(AssertionError, match="each matrix of a batch by itself"):
        fx.testing.check_transform(tx)
