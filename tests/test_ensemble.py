"""Steps under vmap on the kernels, against each member's own float64 step in torch operations."""

import optree
import pytest
import torch
from torch.func import vmap

import dmuon_fx as fx
import oracle
from operations import Operations

pytestmark = pytest.mark.interpreter
pytest.importorskip("triton")

MEMBERS = 3


@pytest.fixture(autouse=True)
def has_kernels(target):
    if target.backend == "torch":
        pytest.skip("has no kernels")


def stacked(target, shapes, members=MEMBERS):
    return {name: torch.randn(members, *shape, device=target.device) for name, shape in shapes.items()}


def widened(x):
    return x.double() if x.is_floating_point() else x


def assert_equals_a_loop(fn, *args, in_dims=0, tolerance=1e-5, by_torch=()):
    """`by_torch` has the sizes of what is left to torch operations."""
    with Operations() as ran:
        result = vmap(fn, in_dims)(*args)
    assert ran.stepped == set(by_torch) and not ran.shapes("orthogonalize")
    dims = optree.tree_broadcast_prefix(in_dims, args, none_is_leaf=True)
    for i in range(len(optree.tree_leaves(result)[0])):
        own = optree.tree_map(lambda x, dim, i=i: widened(x if dim is None else x.select(dim, i)), args, dims)
        with fx.use_backend("torch"):
            expected = fn(*own)
        for path, actual, wanted in zip(
            optree.tree_paths(result), *map(optree.tree_leaves, (result, expected)), strict=True
        ):
            if wanted.isfinite().all() and wanted.any():
                assert oracle.error(actual[i], wanted) < tolerance, (i, path)
            else:
                torch.testing.assert_close(widened(actual[i]), wanted, equal_nan=True)
    return result


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_each_member_has_its_own_hyperparameters_norms_and_skipped_steps(target, bad):
    shapes = {"wide": (12, 20), "tall": (9, 5), "bias": (7,), "gain": ()}
    if target.device == "cuda":
        shapes |= {"large": (512, 784), "overhanging": (640, 384)}
    params, first, second = (stacked(target, shapes) for _ in range(3))
    first["wide"][1, 2, 3] = bad
    hyper = torch.tensor([[0.1, 0.9, 0.5], [0.2, 0.8, 1e3], [0.3, 0.5, 2.0]], device=target.device)

    def train(hyper, params, *gradients):
        lr, beta, max_norm = hyper.unbind()
        tx = fx.chain(fx.segment_clip(max_norm), fx.muon(lr, momentum=beta, betas=(beta, 0.99), weight_decay=0.1))
        state, history = tx.init(params), []
        for grads in gradients:
            updates, state = tx.update(grads, state, params)
            history.append((updates, state))
        return history

    for _ in range(3 if target.device == "cuda" else 1):  # graphs replay from the third call on
        history = assert_equals_a_loop(train, hyper, params, first, second, tolerance=target.tolerance)
    assert history[-1][1]["skipped"].tolist() == [0, 1, 0]


def test_a_nan_in_an_unguarded_member_reaches_no_other(target):
    grads = stacked(target, {"weight": (384, 640) if target.device == "cuda" else (6, 10)})
    grads["weight"][1, 0, 0] = torch.nan
    tx = fx.newton_schulz()
    with Operations() as ran:
        updates = vmap(lambda grads: tx.update(grads, tx.init(grads))[0])(grads)["weight"]
    assert not ran.shapes("orthogonalize")
    assert oracle.error(updates[::2], oracle.polar(grads["weight"][::2], fx.HALLEY)) < target.tolerance


LAYOUTS = {
    "members first": lambda x: (x, 0),
    "shared": lambda x: (x[0], None),
    "members second": lambda x: (x.transpose(0, 1), 1),
    "with gaps": lambda x: (torch.cat([x.flatten(1), x.flatten(1)[:, :1]], 1)[:, :-1].view(x.shape), 0),
    "transposed": lambda x: (x.mT.contiguous().mT, 0),
    "interleaved": lambda x: (x.movedim(0, -1).contiguous(), -1),
}


def test_one_chain_serves_every_layout_and_number_of_members(target):
    def step(lr, grads, state, params):
        return fx.chain(fx.segment_clip(1.0), fx.adamw_update(lr, eps=0.1)).update(grads, state, params)

    for members, grad_layout, param_layout, lr_dim in [
        (3, "members first", "members first", 0),
        (3, "members first", "members first", None),
        (3, "members first", "shared", 0),
        (3, "shared", "members first", 0),
        (3, "members second", "with gaps", 0),
        (3, "with gaps", "members second", 0),
        (3, "transposed", "members first", 0),
        (3, "interleaved", "transposed", 0),
        (1, "members first", "members first", 0),
        (4, "members first", "members first", 0),
    ]:
        g, p = torch.randn(2, members, 4, 6, device=target.device)
        (g, grad_dim), (p, param_dim) = LAYOUTS[grad_layout](g), LAYOUTS[param_layout](p)
        state = fx.chain(fx.segment_clip(1.0), fx.adamw_update(0.0)).init({"w": torch.zeros(4, 6).to(g)})
        state = optree.tree_map(lambda x, n=members: torch.randint(1, 9, (n, *x.shape)).to(x), state)
        if param_layout == "transposed":
            state = optree.tree_map(lambda x: LAYOUTS["transposed"](x)[0] if x.ndim == 3 else x, state)
        lr = torch.rand((members,) if lr_dim == 0 else (), dtype=torch.float64)
        assert_equals_a_loop(step, lr, {"w": g}, state, {"w": p}, in_dims=(lr_dim, grad_dim, 0, param_dim))


def test_row_stages_stacks_of_experts_and_frozen_leaves_run_on_the_kernels(target):
    params, grads = (stacked(target, {"experts": (2, 4, 8), "fixed": (3,), "unused": (3,)}, 2) for _ in range(2))
    branches = {"experts": fx.muon_update(0.1, normuon_beta=0.9), "fixed": fx.freeze(), "unused": fx.momentum()}
    tx = fx.partition(branches, lambda path, leaf: path)

    def step(grads, params):
        updates, state = tx.update(grads | {"unused": None}, tx.init(params), params)
        assert updates.pop("unused") is None
        return updates, state

    assert_equals_a_loop(step, grads, params, tolerance=target.tolerance)


def test_members_in_bfloat16_get_the_result_of_their_plain_steps(target):
    tx = fx.adamw_update(0.01, state_dtype=torch.bfloat16)
    params, grads = (
        {name: x.bfloat16() for name, x in stacked(target, {"a": (3, 4), "b": (5,)}).items()} for _ in "pg"
    )

    def step(grads, params):
        updates, state = tx.update(grads, tx.init(params), params)
        return fx.apply_updates(params, updates), state

    loop = [step(*optree.tree_map(lambda x, i=i: x[i], (grads, params))) for i in range(MEMBERS)]
    with Operations() as ran:
        result = vmap(step)(grads, params)
    torch.testing.assert_close(result, optree.tree_map(lambda *xs: torch.stack(xs), *loop))
    assert not ran.stepped


def test_what_the_kernels_cannot_take_runs_as_torch_operations(target):
    tx = fx.chain(fx.skip_nonfinite(), fx.adamw_update(0.1, eps=0.1))
    params, grads = (stacked(target, {"dense": (4, 6), "strided": (4, 6)}) for _ in range(2))
    params["strided"], grads["strided"] = params["strided"][..., ::2], grads["strided"][..., ::2]
    grads["dense"][0, 0, 0] = torch.nan

    def step(grads, params):
        return tx.update(grads, tx.init(params), params)

    assert_equals_a_loop(step, grads, params, by_torch=[grads["strided"].numel()])
    assert_equals_a_loop(vmap(step), grads, params, by_torch=[sum(x.numel() for x in grads.values())])


def test_a_derivative_from_outside_the_vmap_is_kept(target):
    grads, tx = stacked(target, {"bias": (5,)}), fx.chain(fx.momentum(0.5), fx.scale_by_lr(2.0))
    grads["bias"].requires_grad_()
    vmap(lambda grads: tx.update(grads, tx.init(grads))[0])(grads)["bias"].sum().backward()
    assert grads["bias"].grad.eq(-3).all()


def test_members_that_differ_only_in_their_rate_still_share_their_state(target):
    grads = {"bias": torch.randn(5, device=target.device)}

    def step(lr):
        tx = fx.chain(fx.momentum(0.5), fx.scale_by_lr(lr))
        return tx.update(grads, tx.init(grads))

    updates, state = vmap(step, out_dims=(0, None))(torch.tensor([1.0, 2.0], device=target.device))
    torch.testing.assert_close(updates["bias"][1], -3 * grads["bias"])
    assert torch.equal(state["momentum"]["m"]["bias"], grads["bias"])
