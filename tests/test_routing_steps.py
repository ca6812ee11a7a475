"""A routing's views reach the step, and a state from an earlier routing goes on as it was."""

import copy

import pytest
import torch
from torch import nn

import dmuon_fx as fx
import oracle
import saved_run


class FlatExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts, self.hidden_size, self.width = 3, 4, 6
        self.w1 = nn.Parameter(torch.randn(3 * 6, 4))


class Conv1D(nn.Module):
    """As transformers' layer of that name, it keeps its weight as (inputs, outputs)."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 10))


def new_model():
    torch.manual_seed(0)
    block = {"moe": FlatExperts(), "fc": Conv1D(), "grouped": nn.Conv2d(8, 12, 2, groups=2, bias=False)}
    block["up"] = nn.ConvTranspose2d(4, 5, 2, bias=False)
    return nn.ModuleDict({"embed": nn.Embedding(9, 4), "layers": nn.ModuleList([nn.ModuleDict(block)])}).double()


def tree_and_gradients(model):
    params = {path: param.detach() for path, param in model.named_parameters()}
    return params, {path: torch.randn_like(param) for path, param in params.items()}


def falling_back_on(routing):
    return lambda path, leaf: "adamw" if "embed" in path else routing(path, leaf)


# Each leaf as [..., outputs, inputs].
AS_USED = {
    "layers.0.moe.w1": lambda x: x.reshape(3, 6, 4),
    "layers.0.fc.weight": lambda x: x.T,
    "layers.0.grouped.weight": lambda x: x.reshape(2, 6, 16),
    "layers.0.up.weight": lambda x: x.reshape(4, 20).T,
}


@pytest.mark.parametrize("wrap", [lambda routing: routing, falling_back_on], ids=["itself", "in a user's function"])
def test_each_weight_is_orthogonalized_and_scaled_as_its_module_uses_it(wrap):
    model = new_model()
    params, grads = tree_and_gradients(model)
    tx = fx.muon(0.1, labels=wrap(fx.labels_from(model)), scale="spectral", schedule=fx.JORDAN)
    updates, _ = tx.update(grads, tx.init(params), params)
    for path, as_used in AS_USED.items():
        matrices = as_used(grads[path])
        expected = -0.1 * oracle.shape_scale("spectral", *matrices.shape[-2:]) * oracle.polar(matrices, fx.JORDAN)
        assert oracle.error(as_used(updates[path]), expected) < 1e-6, path


@pytest.mark.parametrize(
    "matrices", [{"*.qkv_w": fx.Batch()}, lambda path, leaf: fx.Batch() if "qkv" in path else None]
)
@pytest.mark.parametrize("by_type", [False, True])
def test_a_leaf_of_unknown_layout_takes_muon_once_matrices_gives_its_view(by_type, matrices):
    model = new_model()
    model.layers[0].qkv_w = nn.Parameter(torch.randn(3, 4, 4, dtype=torch.float64))
    params, grads = tree_and_gradients(model)
    labels = fx.labels_from(model) if by_type else fx.muon_labels
    assert "layers.0.qkv_w" not in fx.muon(0.1, labels=labels).init(params)["momentum"]["m"]
    tx = fx.muon(1.0, labels=labels, matrices=matrices, scale=None, schedule=fx.JORDAN)
    updates, _ = tx.update(grads, tx.init(params), params)
    assert oracle.error(updates["layers.0.qkv_w"], -oracle.polar(grads["layers.0.qkv_w"], fx.JORDAN)) < 1e-6


@pytest.mark.parametrize("wrap", [lambda routing: routing, falling_back_on], ids=["itself", "in a user's function"])
def test_a_state_saved_by_0_3_goes_on_with_its_labels_and_its_clips_segments(wrap):
    weights = torch.load(saved_run.FOLDER / "weights.pt")["functional"]
    state, model = torch.load(saved_run.FOLDER / "functional.pt"), saved_run.new_model()
    model.load_state_dict(weights[0])
    for step, expected in enumerate(weights[1:], saved_run.STEPS):
        labels = wrap(fx.labels_from(model) if step == saved_run.STEPS else fx.muon_labels)
        muon = fx.muon(fx.warmup_cosine(0.02, 2, 9), weight_decay=0.1, schedule=fx.JORDAN, labels=labels)
        saved_run.step_functional(model, fx.chain(fx.segment_clip(1.0, segments=labels), muon), state, [step])
        torch.testing.assert_close(saved_run.whole(model), expected, rtol=0, atol=1e-12)
    assert "layers.0.latents" in state["momentum"]["m"]
    assert "layers.0.latents" not in muon.init(dict(model.named_parameters()))["momentum"]["m"]


def test_a_state_made_with_the_default_views_keeps_them_though_no_label_has_changed():
    model = new_model()
    params, grads = tree_and_gradients(model)
    before = fx.muon(0.1, labels={"embed": "adamw", "layers": "muon"}, normuon_beta=0.9)
    after = fx.muon(0.1, labels=fx.labels_from(model), normuon_beta=0.9)
    state = before.update(grads, before.init(params), params)[1]
    torch.testing.assert_close(after.update(grads, state, params), before.update(grads, state, params))


@pytest.mark.parametrize(
    "new_chain",
    [
        lambda labels: fx.chain(fx.segment_clip(1.0, segments=labels), fx.adamw_update(0.1)),
        lambda labels: fx.chain(fx.momentum(), fx.partition({"muon": fx.newton_schulz(), "adamw": fx.chain()}, labels)),
        lambda labels: fx.partition({"muon": fx.adamw_update(0.1), "adamw": fx.momentum()}, labels),
    ],
)
def test_a_state_of_todays_routing_changes_no_label_whatever_stages_keep_it(new_chain):
    torch.manual_seed(0)
    params, grads = ({"embed": torch.randn(9, 4), "w": torch.randn(4, 4)} for _ in range(2))
    by_hand = new_chain({"embed": "adamw", "w": "muon"})
    state = by_hand.init(params)
    expected = by_hand.update(grads, copy.deepcopy(state), params)
    torch.testing.assert_close(new_chain(fx.muon_labels).update(grads, state, params), expected)


def test_tables_that_0_3_gave_to_muon_stay_there_whatever_they_are_called():
    torch.manual_seed(0)
    shapes = {"norm.scale.weight": (4, 6), "rel_pos_h": (5, 6), "head_dist.weight": (4, 6), "embed.weight": (9, 6)}
    params, grads = ({path: torch.randn(shape) for path, shape in shapes.items()} for _ in range(2))
    before = fx.muon(0.1, labels=dict.fromkeys(shapes, "muon") | {"embed.weight": "adamw"})
    state = before.update(grads, before.init(params), params)[1]
    torch.testing.assert_close(fx.muon(0.1).update(grads, state, params), before.update(grads, state, params))
