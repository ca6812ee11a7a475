"""Tensors whose memory is not what their pointer says: each gets the right result, or is refused unwritten."""

import io

import pytest
import torch
from torch.utils._pytree import tree_map_only

import dmuon_fx as fx
import oracle
from trees import assert_identical, clone, first_update, random_like

TX = fx.chain(fx.segment_clip(1.0), fx.muon(0.1, weight_decay=0.1))
SGD = fx.scale_by_lr(1.0)


class Wrapper(torch.Tensor):
    """In the style of torchao: it has no memory of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=torch.float32, device=inner.device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner.float(), (args, kwargs or {}))
        return func(*args, **kwargs)


def model(device):
    return {"w": oracle.with_spectrum(6, 10).float().to(device), "bias": torch.randn(6).to(device)}


def warmed_up(device):
    """After good steps, so that only a check on every step can notice a change."""
    params, grads = model(device), model(device)
    state = TX.init(params)
    for _ in range(2):
        TX.update(grads, state, params)
        TX.update_(grads, state, params)
        TX.step_(grads, state, params)
    return grads, state, params


def zero_tensor(x):
    return torch._efficientzerotensor(x.shape, device=x.device)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    "disguise", [Wrapper, lambda x: torch._neg_view(-x), zero_tensor], ids=["wrapper", "neg", "zero"]
)
def test_a_gradient_that_is_not_plain_memory_gives_the_right_step(disguise, target):
    params, grad = {"w": torch.zeros(4, 5, device=target.device)}, torch.randn(4, 5).to(target.device)
    state, value = SGD.init(params), grad * (disguise is not zero_tensor)
    SGD.step_({"w": grad}, state, params)
    SGD.step_({"w": disguise(grad)}, state, params)
    assert_identical(params["w"], -grad - value)
    assert_identical(SGD.update({"w": disguise(grad)}, state, params)[0]["w"] + 0, -value)
    assert_identical(fx.apply_updates({"w": grad}, {"w": disguise(grad)})["w"], grad + value)
    fx.apply_updates_(params, {"w": disguise(grad)})
    assert oracle.error(params["w"], -grad) < 1e-6


@pytest.mark.interpreter
@pytest.mark.parametrize("disguise", [Wrapper, torch._neg_view], ids=["wrapper", "neg"])
def test_a_parameter_that_is_not_plain_memory_takes_the_right_step(disguise, target):
    start, grad = torch.randn(2, 4, 5).to(target.device)
    params = {"w": disguise(start.clone())}
    expected = params["w"] + 0 - grad
    SGD.step_({"w": grad}, SGD.init(params), params)
    assert_identical(params["w"] + 0, expected)


def test_a_quantized_parameter_is_refused(target):
    grads, state, params = warmed_up(target.device)
    before = clone((state, params))
    with pytest.raises(TypeError, match=r"params leaf 'w' is a Wrapper.*quantized.*copy"):
        TX.step_(grads, state, {**params, "w": Wrapper(params["w"].to(torch.int8))})
    assert_identical((state, params), before)


@pytest.mark.parametrize("offset", [0, 8])
@pytest.mark.parametrize("victim", ["grads leaf 'w'", "params leaf 'w'", r"state\['momentum'\]\['m'\]\['w'\]"])
def test_freed_storage_is_refused(victim, offset, target):
    grads, state, params = warmed_up(target.device)
    holder = {"g": grads, "p": params, "s": state["momentum"]["m"]}[victim[0]]
    holder["w"] = torch.ones(offset + 60, device=target.device)[offset:].view(6, 10)
    holder["w"].untyped_storage().resize_(0)
    before = clone([state["count"], params["bias"], grads["bias"]])
    for call in (TX.update, TX.update_, TX.step_):
        with pytest.raises(ValueError, match=f"{victim} has no memory"):
            call(grads, state, params)
    assert_identical([state["count"], params["bias"], grads["bias"]], before)


@pytest.mark.parametrize("apply", [fx.apply_updates, fx.apply_updates_])
def test_applying_refuses_freed_storage(apply, target):
    params, updates = model(target.device), model(target.device)
    apply(params, updates)
    updates["w"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="updates leaf 'w' has no memory"):
        apply(params, updates)


@pytest.mark.parametrize("alias", [lambda x: x.T, lambda x: x[2:]], ids=["transposed", "rows"])
def test_parameters_that_overlap_are_refused(alias, target):
    encoder = torch.randn(6, 10).to(target.device)
    params, before = {"enc": encoder, "dec": torch.nn.Parameter(alias(encoder))}, encoder.clone()
    with pytest.raises(ValueError, match=r"params leaves '...' and '...' share memory"):
        TX.step_(random_like(params), TX.init(params), params)
    with pytest.raises(ValueError, match="share memory"):
        fx.apply_updates_(params, random_like(params))
    assert_identical(encoder, before)


@pytest.mark.interpreter
def test_disjoint_views_of_one_buffer_train(target):
    buffer = torch.zeros(4, 12, device=target.device)
    params = {"rows": buffer[:2], "left": buffer[2:, :4], "even": buffer[2:, 4::2], "odd": buffer[2:, 5::2]}
    SGD.step_({path: torch.ones_like(x) for path, x in params.items()}, SGD.init(params), params)
    assert (buffer == -1).all()


def test_a_frozen_alias_of_a_parameter_is_no_trouble(target):
    weight = torch.zeros(3, 4, device=target.device)
    params = {"w": weight, "alias": torch.nn.Parameter(weight.T, requires_grad=False)}
    SGD.step_({"w": torch.ones_like(weight), "alias": None}, SGD.init(params), params)
    assert (params["alias"] == -1).all()


def test_parameters_tied_after_the_first_step_are_refused(target):
    params = {path: torch.nn.Parameter(torch.randn(6, 10).to(target.device)) for path in "ab"}
    grads, state = random_like(params), TX.init(params)
    TX.step_(grads, state, params)
    TX.update(grads, state, params)
    params["b"].data = params["a"].data
    before = clone((state, params))
    for call in (TX.update, TX.step_):
        with pytest.raises(ValueError, match="'a' and 'b' are the same tensor"):
            call(grads, state, params)
    assert_identical((state, params), before)


@pytest.mark.parametrize("other", ["state", "parameter", "itself"])
def test_state_that_shares_memory_is_refused_in_place(other, target):
    grads, state, params = warmed_up(target.device)
    moments = state["scale_by_adam"]
    sources = {
        "state": moments["v"]["bias"],
        "parameter": params["bias"],
        "itself": params["w"][0, 0].clone().expand(6),
    }
    moments["m"]["bias"] = sources[other].detach()
    before = clone((state, params))
    with pytest.raises(ValueError, match=r"\['m'\]\['bias'\].*share memory"):
        TX.step_(grads, state, params)
    assert_identical((state, params), before)


def test_an_inference_tensor_is_refused_in_place(target):
    grads, state, params = warmed_up(target.device)
    with torch.inference_mode():
        state["count"] = state["count"].clone()
    before = clone(params)
    with pytest.raises(ValueError, match=r"state\['count'\] is an inference tensor"):
        TX.step_(grads, state, params)
    assert_identical(params, before)


@pytest.mark.interpreter
def test_gradients_that_are_other_leaves_parameters_are_read_before_the_step(target):
    a, b = (torch.randn(200, 100).to(target.device) for _ in range(2))  # the gradients of (a * b).sum()
    params = {"a": a, "b": b}
    for tx in (SGD, fx.chain(fx.skip_nonfinite(), SGD)):
        state = tx.init(params)
        for _ in range(2):
            expected = {"a": a - b, "b": b - a}
            tx.step_({"a": b, "b": a}, state, params)
            assert_identical(params, expected)


@pytest.mark.interpreter
def test_a_learning_rate_that_is_a_parameter_is_read_before_the_step(target):
    params = {"a": torch.tensor(0.5, device=target.device), "b": torch.zeros(200, 100, device=target.device)}
    tx = fx.scale_by_lr(params["a"])
    tx.step_({path: torch.ones_like(x) for path, x in params.items()}, tx.init(params), params)
    assert params["a"] == 0
    assert (params["b"] == -0.5).all()


def saved_size(x):
    torch.save(x, file := io.BytesIO())
    return file.tell()


@pytest.mark.parametrize("tx", [fx.momentum(), fx.newton_schulz()], ids=["momentum", "newton_schulz"])
@pytest.mark.parametrize(("side", "count"), [(256, 6), (64, 40)])
def test_saving_one_result_does_not_save_its_siblings(tx, side, count, target):
    grads = [torch.randn(side, side).to(target.device) for _ in range(count)]
    updates = first_update(tx, grads)
    for result in (updates[1], fx.apply_updates(grads, updates)[1]):
        assert saved_size(result) < (256 << 10) + 4096


@pytest.mark.interpreter
def test_writing_one_result_leaves_a_backward_pass_through_another_intact(target):
    tx, grads = fx.momentum(0.5), [torch.randn(4, 4).to(target.device) for _ in range(3)]
    updates, state = tx.update(grads, tx.init(grads))
    for first, second, _ in (updates, state["momentum"]["m"].values(), fx.apply_updates(grads, updates)):
        x = torch.ones_like(first, requires_grad=True)
        loss = (x * first).sum()
        second.zero_()
        loss.backward()
        assert_identical(x.grad, first)


@pytest.mark.parametrize("tx", [TX, fx.chain()])
def test_writing_the_results_of_update_changes_none_of_its_arguments(tx, target):
    params = model(target.device)
    grads, state = {"w": torch.randn_like(params["w"]), "bias": None}, tx.init(params)
    before = clone((grads["w"], state))
    updates, new = tx.update(grads, state, params)
    updates["w"].zero_()
    tx.step_(random_like(params), new, params)
    tx.step_({**random_like(params), "bias": torch.full_like(params["bias"], torch.nan)}, new, params)
    assert_identical((grads["w"], state), before)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda lr: lr, lambda lr: lambda step: lr], ids=["tensor", "schedule"])
def test_a_pinned_learning_rate_is_read_when_the_step_is_called(wrap, target):
    lr, params = torch.zeros((), pin_memory=True), torch.zeros(8, device="cuda")
    tx, grads = fx.scale_by_lr(wrap(lr)), torch.ones_like(params)
    state = tx.init(params)
    for value in range(11):
        lr.fill_(value)
        tx.step_(grads, state, params)
        torch.cuda._sleep(10**7)  # so that the device lags behind the host
    assert (params == -55).all()
