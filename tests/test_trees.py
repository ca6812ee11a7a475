"""Pytrees, paths and the state's layout."""

import random
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import optree
import pytest
import torch

import dmuon_fx as fx
import oracle
from dmuon_fx.plan.tree import flatten
from trees import assert_identical, first_update, random_like

Pair = namedtuple("Pair", "left right")
RECIPE = fx.chain(fx.segment_clip(1.0), fx.muon(0.1, weight_decay=0.1))


def random_tree(pick, depth=3):
    if depth == 0 or pick.random() < 0.2:
        return torch.randn([pick.randint(1, 4) for _ in range(pick.randint(0, 2))], dtype=torch.float64)
    a, b = random_tree(pick, depth - 1), random_tree(pick, depth - 1)
    return pick.choice([[a, None, b], (a, b), {"z": a, "y": b}, {7: a, 3: b}, OrderedDict(z=a, y=b), Pair(a, b)])


@pytest.mark.parametrize("seed", range(12))
def test_any_tree_moves_as_the_list_of_its_leaves(seed):
    params = random_tree(random.Random(seed))
    grads = random_like(params)
    updates = first_update(RECIPE, grads, params)
    assert optree.tree_structure(updates) == optree.tree_structure(params)
    flat = first_update(RECIPE, optree.tree_leaves(grads), optree.tree_leaves(params))
    assert max(map(oracle.error, optree.tree_leaves(updates), flat)) < 1e-12


def test_leaves_are_matched_by_path_not_by_order_or_container():
    params = OrderedDict([("z.weight", torch.tensor(1.0)), ("a.weight", torch.tensor(2.0))])
    grads = {"a": {"weight": torch.tensor(10.0)}, "z": {"weight": torch.tensor(20.0)}}
    moved = fx.apply_updates(params, first_update(fx.add_decayed_weights(1.0), grads, params))
    assert list(moved.items()) == [("z.weight", 22), ("a.weight", 14)]


def test_the_state_is_dicts_of_tensors_keyed_by_stage_and_path():
    params = {"blocks": [Pair(torch.ones(2, 3, dtype=torch.bfloat16), torch.ones(3))]}
    state = RECIPE.init(params)
    assert all(isinstance(x, torch.Tensor) for x in optree.tree_leaves(state, is_leaf=lambda x: type(x) is not dict))
    assert all(isinstance(key, str) for path in optree.tree_paths(state) for key in path)
    assert_identical(list(state["momentum"]["m"].values()), [torch.zeros(2, 3)])


def test_a_namedtuples_fields_are_its_paths():
    assert set(fx.momentum().init(Pair(torch.ones(1), torch.ones(1)))["momentum"]["m"]) == {"left", "right"}


@pytest.mark.parametrize("path", ["module.a.w", "_orig_mod.module.a.w", "a._checkpoint_wrapped_module.w"])
def test_a_wrapper_does_not_change_the_state(path):
    assert_identical(RECIPE.init({path: torch.ones(2, 2)}), RECIPE.init({"a.w": torch.ones(2, 2)}))


def test_adding_a_stateless_stage_keeps_the_state_valid():
    params = {"w": torch.randn(3, 4)}
    state = RECIPE.update(params, RECIPE.init(params), params)[1]
    longer = fx.chain(fx.elementwise(lambda u, s, leaf: (u + 0, s)), RECIPE)
    assert_identical(longer.update(params, state, params), RECIPE.update(params, state, params))


@pytest.mark.interpreter
@pytest.mark.parametrize("shapes", [[], [(0,)], [(0, 3), (3, 0), (2, 2)]], ids=str)
def test_empty_trees_and_leaves_take_a_step(shapes, target):
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(0.1, labels=lambda _, leaf: "muon" if leaf.ndim == 2 else "adamw"))
    params = [torch.ones(shape, device=target.device) for shape in shapes]
    state = tx.init(params)
    tx.step_(optree.tree_map(torch.ones_like, params), state, params)
    assert state["count"] == 1
    assert all((param < 1).all() for param in params)


def test_an_update_is_rounded_once():
    # In bfloat16 this update is 2⁻⁸, a tie that would round back to 1.
    params, updates = [torch.ones(1, dtype=torch.bfloat16), torch.ones(1)], [torch.tensor([2**-8 + 2**-18]), None]
    expected = [torch.tensor([1 + 2**-7], dtype=torch.bfloat16), torch.ones(1)]
    assert_identical(fx.apply_updates(params, updates), expected)
    fx.apply_updates_(params, updates)
    assert_identical(params, expected)


def test_nested_dicts_flatten_as_in_optree_whatever_the_order_of_their_keys():
    pick = random.Random(0)

    def tree(depth):
        keys = pick.sample("abc", pick.randint(0, 3))
        return {
            k: tree(depth - 1) if depth and pick.random() < 0.5 else pick.choice([None, torch.ones(1)]) for k in keys
        }

    for _ in range(500):
        example = tree(2)
        (leaves, spec), expected = flatten(example), optree.tree_flatten(example, none_is_leaf=True)
        assert (list(map(id, leaves)), spec) == (list(map(id, expected[0])), expected[1])
        assert list(spec.unflatten(leaves)) == list(example)


def test_one_tensor_can_be_two_gradients():
    params, tx = [torch.ones(3), torch.ones(3)], fx.elementwise(lambda update, state, leaf: (-update / 4, state))
    state = tx.init(params)
    for _ in range(3):
        tx.step_([torch.ones(3)] * 2, state, params)
    assert_identical(params, [torch.full((3,), 0.25)] * 2)


@dataclass(frozen=True)
class Layer:
    weight: torch.Tensor
    bias: torch.Tensor | None


@dataclass
class Net:
    first: Layer
    rest: list


def test_plain_dataclasses_are_trees_whose_fields_are_the_paths(target):
    def net(flat):
        return Net(Layer(flat["first.weight"], flat["first.bias"]), [Layer(flat["rest.0.weight"], None)])

    shapes = {"first.weight": (3, 4), "first.bias": (3,), "rest.0.weight": (5, 3)}
    params, grads = ({path: torch.randn(shape).to(target.device) for path, shape in shapes.items()} for _ in range(2))
    updates, state = RECIPE.update(net(grads), RECIPE.init(net(params)), net(params))
    expected, expected_state = RECIPE.update(grads, RECIPE.init(params), params)
    assert_identical(state, expected_state)
    moved, expected = fx.apply_updates(net(params), updates), net(fx.apply_updates(params, expected))
    assert (type(moved), type(moved.rest[0]), moved.rest[0].bias) == (Net, Layer, None)
    assert_identical([vars(moved.first), vars(moved.rest[0])], [vars(expected.first), vars(expected.rest[0])])
