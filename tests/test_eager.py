"""The short cuts on the CPU (flat buckets, compiled loops) change no result."""

import random
from contextlib import contextmanager
from itertools import product

import optree
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dmuon_fx as fx
import oracle
from operations import Operations

SHAPES = {"a": (5, 7), "b": (5, 7), "c": (3,), "d": (3,), "e": (), "f": (0, 2), "g": (130, 131), "h": (4, 2, 3, 3)}


@pytest.fixture(params=["torch", "auto"])
def backend(request):
    with fx.use_backend(request.param):
        yield request.param


@contextmanager
def leaf_by_leaf():
    with fx.use_backend("torch"), fx.workspace_limit(1):
        yield


def tree(shapes=SHAPES, dtype=torch.float64):
    return {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}


def train(tx, params, gradients, in_place):
    params = optree.tree_map(torch.clone, params)
    state = tx.init(params)
    for grads in gradients:
        if in_place:
            tx.step_(grads, state, params)
        else:
            updates, state = tx.update(grads, state, params)
            params = fx.apply_updates(params, updates)
    return params, state


def assert_same_as_leaf_by_leaf(tx, params, gradients, in_place, **tolerance):
    actual = train(tx, params, gradients, in_place)
    # Compiled loops give new state the old one's layout, and torch operations the gradient's.
    on_torch = fx.backend("cpu").startswith("torch")
    with leaf_by_leaf():
        torch.testing.assert_close(actual, train(tx, params, gradients, in_place), check_stride=on_torch, **tolerance)


@pytest.mark.parametrize("in_place", [False, True])
def test_leaves_of_any_size_match_the_oracle(backend, in_place):
    params, gradients = tree(), [tree() for _ in range(3)]
    result, _ = train(fx.chain(fx.segment_clip(1.0, segments="all"), fx.adamw_update(0.1)), params, gradients, in_place)
    for name, expected in params.items():
        step = oracle.adamw(0.1)
        for grads in gradients:
            expected = expected + step(grads[name] * oracle.clip_coefficient(grads.values(), 1.0), expected)
        torch.testing.assert_close(result[name], expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_missed_and_skipped_steps_and_odd_layouts_change_nothing(backend, in_place, dtype):
    # It turns on the update's sign, which the compiled products' own rounding can flip.
    cautious = backend == "torch" or dtype == torch.float64
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(0.01, weight_decay=0.1, cautious_decay=cautious, schedule=fx.JORDAN))
    params, gradients = tree(dtype=dtype), [tree(dtype=dtype) for _ in range(4)]
    params["h"], params["b"] = params["h"].contiguous(memory_format=torch.channels_last), params["b"].T.contiguous().T
    gradients[0]["c"] = None  # its count falls behind its neighbour's
    gradients[1]["a"][0, 0] = torch.inf
    gradients[2]["g"] = gradients[2]["g"].T.contiguous().T
    assert_same_as_leaf_by_leaf(
        tx, params, gradients, in_place, **({"atol": 1e-4, "rtol": 0} if dtype.itemsize == 2 else {})
    )


OPERATIONS = [
    lambda x, y, h: x * h + y,
    lambda x, y, h: 1 - x,
    lambda x, y, h: torch.sub(x, y, alpha=2),
    lambda x, y, h: torch.where(x > y, x, h),
    lambda x, y, h: (x < 0).to(x.dtype) * y,
    lambda x, y, h: x.bfloat16(),
    lambda x, y, h: (x * 2).bfloat16().add_(y),
    lambda x, y, h: torch.lerp(x, y.to(x.dtype), 0.3),
    lambda x, y, h: torch.addcmul(x, y, y, value=0.5).clamp(-2, 2),
    lambda x, y, h: x.abs().add_(1).sqrt_() / (2**-h + 1),
    lambda x, y, h: x * torch.floor(h * 5),
    lambda x, y, h: torch.atan(x),  # not on the list of operations that are bundled or compiled
]


def random_rule(seed):
    """Its outputs may be any of its values, so inputs are returned, swapped and shared too."""

    def rule(update, state, leaf, h):
        choose = random.Random(seed)
        values = [update, state["x"], state["y"], leaf.param]
        for _ in range(choose.randrange(6)):
            operation, scalar = choose.choice(OPERATIONS), choose.choice([h, leaf.count])
            values.append(operation(choose.choice(values), choose.choice(values), scalar).to(update.dtype))
        return choose.choice(values), {"x": choose.choice(values), "y": choose.choice(values)}

    return rule


@pytest.mark.parametrize("seed", range(40))
def test_random_rules_give_the_same_result_in_bundles_and_compiled(backend, seed):
    stages = [
        fx.elementwise(random_rule(2 * seed + i), state={"x": None, "y": dtype}, name=f"rule{i}", h=0.7)
        for i, dtype in enumerate([None, torch.bfloat16])
    ]
    for in_place, dtype in product((False, True), (torch.float64, torch.float32)):
        trees = [tree(dtype=dtype) for _ in range(4)]
        if dtype == torch.float32:  # on quarters, most rules round nothing, so rounding decides no comparison
            trees = optree.tree_map(lambda x: (4 * x).round() / 4, trees)
        params, *gradients = trees
        assert_same_as_leaf_by_leaf(fx.chain(*stages), params, gradients, in_place)


def test_a_pure_result_shares_no_memory_with_arguments_or_between_update_and_state():
    tx, params, grads = fx.momentum(nesterov=False), tree(), tree()
    state = tx.init(params)
    updates, new_state = tx.update(grads, state, params)
    storages = [
        {x.untyped_storage().data_ptr() for x in part.values() if x.numel()}
        for part in (params, grads, state["momentum"]["m"], updates, new_state["momentum"]["m"])
    ]
    assert len(set.union(*storages)) == sum(map(len, storages))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [3, 2048, 1_000_003])
@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1.0, 1e18, 1e30])
def test_norms_are_accurate_at_any_scale(dtype, size, scale):
    tx, grads = fx.segment_clip(1.0, segments="all"), {"w": (scale * (1 + torch.rand(size))).to(dtype)}
    _, state = tx.update(grads, tx.init(grads))
    assert state["skipped"] == 0
    assert fx.clip_stats(state)["all"]["norm"].item() == pytest.approx(oracle.norm(grads.values()), rel=3e-7, abs=0)


def test_joined_leaves_have_the_same_values_and_derivatives_under_torch_func():
    params, grads = tree(), tree()

    def loss(lr, scale):
        tx = fx.chain(fx.segment_clip(1.0), fx.muon(lr, weight_decay=0.1))
        gradients = [grads | {"c": None}, optree.tree_map(lambda g: g * scale, grads), grads]
        result, state = train(tx, params, gradients, in_place=False)
        return sum(x.sin().sum() for x in result.values()), state

    def run():
        rates, scales = torch.tensor([[0.1, 0.2], [0.01, torch.inf]], dtype=torch.float64)
        return torch.func.vmap(torch.func.grad_and_value(loss, has_aux=True))(rates, scales)

    actual = run()
    with leaf_by_leaf():
        torch.testing.assert_close(actual, run())


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.roots = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.roots += func.overloadpacket is torch.ops.aten.sqrt
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("method, differentiated", [("step_", False), ("update", False), ("update", True)])
def test_small_leaves_share_their_arithmetic(method, differentiated):
    def roots(leaves):
        tx = fx.adamw_update(torch.tensor(0.1, requires_grad=differentiated))
        params = tree({str(i): (1 + i % 3,) for i in range(leaves)})
        state = tx.init(params)
        with Counter() as counter:
            getattr(tx, method)(params, state, params)
        return counter.roots

    assert 0 < roots(2) == roots(100)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_huge_leaf_is_stepped_in_slices_that_fit_the_workspace(dtype):
    start = {"embed": torch.randn(1001, 700).to(dtype), "vector": torch.randn(600_001).to(dtype)}
    gradients = [{name: scale * torch.randn_like(x) for name, x in start.items()} for scale in (1, torch.nan, 1)]
    tx, runs = fx.chain(fx.skip_nonfinite(), fx.adamw_update(0.1)), []
    for limit in (1 << 30, 1 << 20):
        params, state = {name: x.clone() for name, x in start.items()}, tx.init(start)
        with fx.use_backend("torch"), fx.workspace_limit(limit), Operations() as ran:
            for grads in gradients:
                tx.step_(grads, state, params)
        runs.append((params, state))
    assert max(ran.stepped) <= 1 << 18
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (lambda update, state, leaf, a: (-(a * 3) * update * a, state), -24),
        (lambda update, state, leaf, a: (update * a * update, state), 8),
        (lambda update, state, leaf, a: (update * leaf.param * a, state), 20),
        (lambda update, state, leaf, a: (update * a * 0, state), 0),
    ],
)
def test_a_last_rule_that_multiplies_gives_its_own_result(rule, expected):
    tx, params = fx.elementwise(rule, a=2.0), torch.full((3,), 5.0)
    with fx.use_backend("torch"):
        tx.step_(torch.full((3,), 2.0), tx.init(params), params)
    assert params.tolist() == [5 + expected] * 3
