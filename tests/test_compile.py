"""torch.compile(fullgraph=True) around training steps. Most tests stop before code generation, which is slow."""

import gc
import os
import subprocess
import sys
import weakref
from collections import OrderedDict, namedtuple

import optree
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jvp, vmap

import dmuon_fx as fx
import oracle
from trees import clone

SHAPES = {"wide": (3, 5), "tall": (4, 3), "bias": (4,)}
Pair = namedtuple("Pair", "first second")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def graphs():
    """The operations of each graph compiled by `traced`."""
    torch.compiler.reset()
    return []


@pytest.fixture
def traced(graphs):
    def record(module, inputs):
        graphs.append(
            [str(node.args[0] if "auto_func" in str(node.target) else node.target) for node in module.graph.nodes]
        )
        return module

    return lambda fn, **options: torch.compile(fn, fullgraph=True, backend=aot_autograd(fw_compiler=record), **options)


def random_tree(device, *batch, dtype=torch.float64):
    return {name: torch.randn(*batch, *shape, dtype=dtype).to(device) for name, shape in SHAPES.items()}


def recipe(lr=0.05, **options):
    return fx.chain(fx.segment_clip(1.0), fx.muon(lr, weight_decay=0.1, **options))


def assert_same(actual, expected, tolerance=1e-9):
    (values, tree), (wanted, wanted_tree) = (optree.tree_flatten(x, none_is_leaf=True) for x in (actual, expected))
    assert tree == wanted_tree
    for value, want in zip(values, wanted, strict=True):
        assert value is want is None or (value.dtype == want.dtype and oracle.error(value, want) < tolerance)


def pure_step(tx, grads, state, params):
    updates, state = tx.update(grads, state, params)
    return fx.apply_updates(params, updates), state


def mixed_step(tx, grads, state, params):
    updates, state = tx.update(grads, state, params)
    fx.apply_updates_(params, updates)
    return params, state


def step_in_place(tx, grads, state, params):
    tx.step_(grads, state, params)
    return params, state


def step_through_gradients(tx, grads, state, params):
    tx.update_(grads, state, params)
    fx.apply_updates_(params, grads)
    return params, state


@pytest.mark.slow
@pytest.mark.parametrize("step", [pure_step, mixed_step, step_in_place, step_through_gradients])
def test_inductor_trains_a_module_as_the_oracle_does_and_compiles_once(device, step):
    model = torch.nn.Linear(6, 4, dtype=torch.float64).to(device)
    params, x = dict(model.named_parameters()), torch.randn(8, 6, dtype=torch.float64).to(device)
    params = clone(params) if step is pure_step else params
    tx = fx.muon(0.05, weight_decay=0.1)
    state, expected = tx.init(params), clone(params)
    rules = {"weight": oracle.muon(0.05, fx.HALLEY, weight_decay=0.1), "bias": oracle.adamw(0.05, weight_decay=0)}
    gradient = grad(lambda params: functional_call(model, params, x).square().mean())

    @torch.compile(fullgraph=True)
    def train(params, state):
        return step(tx, gradient({name: value.detach() for name, value in params.items()}), state, params)

    for i in range(3):
        with torch._dynamo.config.patch(error_on_recompile=i > 0):
            params, state = train(params, state)
        expected = {k: expected[k] + rules[k](g, expected[k]) for k, g in gradient(expected).items()}
    assert_same(params, expected, 1e-7)
    assert state["count"] == 3


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.filterwarnings("error:.*may not alias")
@pytest.mark.parametrize("step", [pure_step, step_in_place])
def test_a_plain_step_is_one_operator_that_gives_the_uncompiled_result(target, traced, graphs, step):
    params, grads = ([random_tree(target.device, dtype=torch.float32) for _ in range(2)] for _ in range(2))
    tx = recipe()
    state = tx.init(params)
    expected = step(tx, grads, clone(state), clone(params))
    assert_same(traced(step)(tx, grads, state, params), expected, 1e-6)
    assert sum("dmuon_fx" in name for name in graphs[0]) == 1
    assert not any("mul" in name for name in graphs[0])


def test_a_clip_in_place_is_one_operator_that_needs_no_parameters(target, traced, graphs):
    tx, grads = fx.segment_clip(1.0, segments="all"), random_tree(target.device, dtype=torch.float32)
    state, scale = tx.init(grads), oracle.clip_coefficient(list(grads.values()), 1.0)
    expected = {name: g * float(scale) for name, g in grads.items()}
    traced(lambda grads, state: tx.update_(grads, state))(grads, state)
    assert_same(grads, expected, 1e-6)
    assert state["count"] == 1
    assert sum("dmuon_fx" in name for name in graphs[0]) == 1


def test_inductor_writes_over_separate_gradients_and_shared_ones_are_refused(device):
    tx, x = fx.momentum(0.5), torch.ones(6, device=device)

    @torch.compile(fullgraph=True)
    def run(state, share):
        grads = dict(zip("ab", share(2 * x), strict=True))
        tx.update_(grads, state)
        return grads

    for apart in (lambda y: (y[:3].clone(), y[:3].clone()), lambda y: (y[::2], y[1::2])):
        state = tx.init({"a": x[:3], "b": x[3:]})
        state["momentum"]["m"]["b"].fill_(4.0)
        assert_same(run(state, apart), {"a": 3 * x[:3], "b": 4 * x[:3]})
    for shared in (lambda y: (y[:3], y[2:5]), lambda y: (y[:3], y[5].expand(3))):
        with pytest.raises(RuntimeError, match="share memory"):
            run(state, shared)


@pytest.mark.parametrize("step", [pure_step, step_in_place])
def test_a_chain_built_inside_with_a_tensor_lr_compiles_once(device, traced, graphs, step):
    def train(lr, grads, state, params):
        tx = recipe(lambda count: lr / (1 + count), matrices={"tall": fx.RowBlocks(2, 2)}, schedule=[(1.5, -0.5, 0)])
        return step(tx, grads, tx.init(params) if state is None else state, params)

    compiled, params = traced(train), random_tree(device)
    state = None
    for lr in torch.tensor([0.1, 0.2, 0.3, 0.4], device=device):
        grads = random_tree(device)
        expected = train(lr, grads, clone(state), clone(params))
        params, state = compiled(lr, grads, state, params)
        assert_same((params, state), expected)
    assert len(graphs) == 2  # with and without a state


@pytest.mark.parametrize("step", [pure_step, step_in_place])
def test_a_chain_rebuilt_with_new_numbers_gets_them_and_stops_compiling(device, traced, graphs, step):
    compiled, params = traced(step), random_tree(device)
    state = recipe().init(params)
    for lr in (0.1, 0.2, 0.3, 0.4):
        tx, grads = recipe(lr), random_tree(device)
        expected = step(tx, grads, clone(state), clone(params))
        params, state = compiled(tx, grads, state, params)
        assert_same((params, state), expected)
    assert len(graphs) <= 2


def test_rules_that_differ_only_in_what_they_capture_are_told_apart(device, traced):
    class Times:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, update, state, leaf):
            return update * self.factor, state

    def times(factor):
        return lambda update, state, leaf: (update * factor, state)

    compiled, grads = traced(lambda tx, grads: tx.update(grads, tx.init(grads))[0]), random_tree(device)
    for make in (times, Times, lambda factor: Times(factor).__call__):
        for factor in (2, 3):
            updates = compiled(fx.elementwise(make(factor)), grads)
            assert_same(updates, {name: factor * value for name, value in grads.items()})


def test_inductor_keeps_containers_dtypes_layouts_and_missing_gradients(device):
    conv = torch.randn(4, 2, 3, 3).to(device, memory_format=torch.channels_last)
    half, unused = torch.randn(5).to(device, torch.bfloat16), torch.randn(3, 3).to(device)
    params = OrderedDict(z=[conv, None], a=Pair(half, unused))
    tx = fx.chain(fx.segment_clip(1.0), fx.momentum(nesterov=False))
    compiled, state = torch.compile(pure_step, fullgraph=True), tx.init(params)
    for i in range(2):
        grads = OrderedDict(z=[torch.randn(conv.shape).to(device), None], a=Pair(torch.randn_like(half), None))
        expected = pure_step(tx, grads, state, params)
        with torch._dynamo.config.patch(error_on_recompile=i > 0):
            params, state = compiled(tx, grads, state, params)
        assert_same((params, state), expected, 1e-2)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("step", [pure_step, step_in_place])
def test_one_compiled_step_serves_models_of_several_sizes(device, traced, step, dynamic):
    compiled, tx = traced(step, dynamic=dynamic), recipe()
    for rows in (3, 6):
        params, grads = ({"w": torch.randn(rows, 5, dtype=torch.float64).to(device)} for _ in range(2))
        expected = step(tx, grads, tx.init(params), clone(params))
        assert_same(compiled(tx, grads, tx.init(params), params), expected)


def test_orthogonalize_compiles_once_for_all_shapes(target, traced, graphs):
    compiled = traced(lambda x: fx.orthogonalize(x, schedule=fx.POLAR_EXPRESS), dynamic=True)
    for shape in [(3, 5), (40, 36), (7, 7)]:
        x = oracle.with_spectrum(*shape).float().to(target.device)
        assert oracle.error(compiled(x), oracle.polar(x, fx.POLAR_EXPRESS)) < target.tolerance
    assert len(graphs) == 1


@pytest.mark.slow
def test_vmap_inside_a_compiled_function_equals_a_loop(device, traced, graphs):
    def step(lr, grads, params):
        tx = recipe(lr)
        return pure_step(tx, grads, tx.init(params), params)

    arguments = torch.tensor([0.1, 0.2], device=device), random_tree(device, 2), random_tree(device, 2)
    members = [step(*optree.tree_map(lambda x, i=i: x[i], arguments)) for i in range(2)]
    expected = optree.tree_map(lambda *leaves: torch.stack(leaves), *members)
    assert_same(traced(lambda *arguments: vmap(step)(*arguments))(*arguments), expected)
    assert "dmuon_fx.orthogonalize.default" in graphs[0]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["grad", "jvp", "forward_ad", "backward"])
def test_derivatives_of_a_compiled_step_equal_finite_differences(device, traced, mode):
    params, grads, tx = random_tree(device), random_tree(device), recipe()
    state, point = tx.init(params), torch.tensor(0.3, dtype=torch.float64, device=device)

    def loss(shift):
        new, _ = pure_step(tx, {name: value + shift for name, value in grads.items()}, state, params)
        return new["wide"].square().sum() + new["bias"].sum()

    def by_forward_ad(point):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(loss(forward_ad.make_dual(point, torch.ones_like(point)))).tangent

    expected = (loss(point + 1e-6) - loss(point - 1e-6)) / 2e-6
    if mode == "backward":
        (actual,) = torch.autograd.grad(traced(loss)(point.requires_grad_()), point)
    else:
        inside = {"grad": grad(loss), "jvp": lambda x: jvp(loss, (x,), (torch.ones_like(x),))[1]}
        actual = traced(lambda point: inside.get(mode, by_forward_ad)(point))(point)
    assert oracle.error(actual, expected) < 1e-5


@pytest.mark.slow
def test_a_compiled_jvp_by_hyperparameters_takes_constant_gradients(device, traced):
    params, grads = random_tree(device), random_tree(device)

    def chain(beta):
        return fx.chain(fx.momentum(beta, name="first"), fx.segment_clip(1.0), fx.muon(0.1, betas=(beta, 0.9)))

    state = pure_step(chain(0.5), random_tree(device), chain(0.5).init(params), params)[1]

    def loss(beta):
        new, _ = pure_step(chain(beta), grads, state, params)
        return new["wide"].square().sum() + new["bias"].sum()

    point = torch.tensor(0.7, dtype=torch.float64, device=device)
    actual = traced(lambda point: jvp(loss, (point,), (torch.ones_like(point),))[1])(point)
    assert oracle.error(actual, (loss(point + 1e-6) - loss(point - 1e-6)) / 2e-6) < 1e-5


def test_a_step_that_dynamo_cannot_trace_runs_between_graphs():
    tx, params, grads = recipe(lambda count: 0.1 if count < 1 else 0.2), random_tree("cpu"), random_tree("cpu")
    compiled = torch.compile(lambda *arguments: pure_step(tx, *arguments), backend="eager")
    state = tx.init(params)
    for _ in range(2):
        expected = pure_step(tx, grads, state, params)
        params, state = compiled(grads, state, params)
        assert_same((params, state), expected)


def test_bad_input_to_a_compiled_step_names_the_leaf_and_writes_nothing(traced):
    tx, params = recipe(), random_tree("cpu")
    before, grads = clone(params), random_tree("cpu") | {"tall": torch.ones(2, 2)}
    with pytest.raises(ValueError, match="grads leaf 'tall'"):
        traced(step_in_place)(tx, grads, tx.init(params), params)
    assert_same(params, before)


class Labeller:
    def label(self, path, leaf):
        return fx.muon_labels(path, leaf)


@pytest.mark.parametrize("labels_of", [lambda x: x.label, lambda x: lambda *leaf: x.label(*leaf)])
def test_a_compiled_step_does_not_keep_a_model_alive(traced, labels_of):
    model, params, compiled = Labeller(), random_tree("cpu"), traced(step_in_place)
    tx = recipe(labels=labels_of(model))
    compiled(tx, random_tree("cpu"), tx.init(params), params)
    ref = weakref.ref(model)
    del model, tx
    gc.collect()
    assert ref() is None


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_compiled_step_follows_a_new_init(requires_grad):
    names, grads = {"frozen"}, {"w": torch.ones(3, requires_grad=requires_grad)}
    tx = fx.partition({"frozen": fx.freeze(), "trained": fx.scale_by_lr(1.0)}, lambda path, leaf: max(names))
    compiled = torch.compile(lambda state: tx.update(grads, state)[0]["w"], fullgraph=True, backend="aot_eager")
    assert compiled(tx.init(grads)).tolist() == [0] * 3
    names.add("trained")
    assert compiled(tx.init(grads)).tolist() == [-1] * 3


def test_a_rule_sees_what_the_compiled_function_wrote_into_a_tensor_that_it_captures():
    factor, grads = torch.ones(()), torch.ones(3)
    tx = fx.elementwise(lambda update, state, leaf: (update * factor, state))
    state = tx.init(grads)

    @torch.compile(backend="aot_eager")
    def step():
        factor.mul_(2)
        return tx.update(grads, state)[0]

    assert [step()[0].item() for _ in range(2)] == [2, 4]


_PROCESS = """
import sys, torch, dmuon_fx as fx
assert "torch._dynamo" not in sys.modules
lr, dtype = float(sys.argv[1]), getattr(torch, sys.argv[2])
tx, grads, params = fx.scale_by_lr(lr), torch.ones(3), torch.ones(3, dtype=dtype)
state = tx.init(params)
updates = torch.compile(lambda: tx.update(grads, state, params)[0], fullgraph=True)()
assert updates.dtype == dtype and updates.tolist() == [-lr] * 3, updates
"""


@pytest.mark.slow
def test_processes_that_share_inductors_cache_each_get_their_own_step(tmp_path):
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    for arguments in (["2", "float32"], ["3", "float32"], ["2", "float64"]):
        subprocess.run([sys.executable, "-c", _PROCESS, *arguments], env=env, check=True)
