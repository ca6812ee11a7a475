"""Default routing, against a table of expected labels (model-labelled) for real architectures."""

import gc
import pickle
import re
import weakref

import pytest
import torch
from torch import nn

import dmuon_fx as fx

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
ATTENTION = "q_proj k_proj v_proj o_proj"

# model type: (task, config, endings of the names that take AdamW, endings of those that take Muon).
# Each parameter with two or more dimensions must match exactly one ending, and each ending some parameter.
TABLE = {
    "gpt2": ("CausalLM", {**TEXT, "tie_word_embeddings": False}, "wte wpe lm_head", "c_attn c_proj c_fc"),
    "llama": ("CausalLM", TEXT, "embed_tokens lm_head", f"{ATTENTION} gate_proj up_proj down_proj"),
    "qwen2_moe": (
        "CausalLM",
        {**TEXT, "num_key_value_heads": 2, "num_experts": 4, "moe_intermediate_size": 8},
        "embed_tokens lm_head mlp.gate shared_expert_gate",
        f"{ATTENTION} experts.gate_up_proj down_proj shared_expert.gate_proj shared_expert.up_proj",
    ),
    "gpt_oss": (
        "CausalLM",
        {**TEXT, "num_key_value_heads": 2, "num_local_experts": 4},
        "embed_tokens lm_head router gate_up_proj_bias down_proj_bias",
        f"{ATTENTION} gate_up_proj down_proj",
    ),
    "bert": (
        "PreTraining",
        TEXT,
        "word_embeddings position_embeddings token_type_embeddings predictions.transform.dense seq_relationship",
        "query key value output.dense intermediate.dense pooler.dense",
    ),
    "t5": (
        "Seq2SeqLM",
        {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 50},
        "shared relative_attention_bias",
        "q k v o wi wo",
    ),
    "vit": (
        "ImageClassification",
        {**SMALL, "image_size": 8, "patch_size": 4},
        "cls_token position_embeddings patch_embeddings.projection classifier",
        f"{ATTENTION} fc1 fc2",
    ),
    "whisper": (
        "SpeechSeq2Seq",
        {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "tie_word_embeddings": False},
        "conv1 embed_positions embed_tokens proj_out",
        "conv2 q_proj k_proj v_proj out_proj fc1 fc2",
    ),
    "resnet": (
        "ImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_channels": 1},
        "embedder.convolution classifier.#",
        "shortcut.convolution layer.#.convolution",
    ),
}


def build(kind):
    transformers = pytest.importorskip("transformers")
    task, config, *_ = TABLE[kind]
    return getattr(transformers, f"AutoModelFor{task}").from_config(transformers.AutoConfig.for_model(kind, **config))


def check_routing(model, adamw, muon):
    table = dict.fromkeys(adamw.split(), "adamw") | dict.fromkeys(muon.split(), "muon")
    params, by_type, used = dict(model.named_parameters()), fx.labels_from(model), set()
    for path, param in params.items():
        expected = "adamw"
        if param.ndim > 1:
            name = re.sub(r"\.\d+", ".#", f".{path}").removesuffix(".weight")
            (ending,) = (ending for ending in table if name.endswith(f".{ending}"))
            expected = table[ending]
            used.add(ending)
        assert (path, fx.muon_labels(path, param), by_type(path, param)) == (path, expected, expected)
    assert used == table.keys()

    # Convolutions and stacks of experts need no matrices=.
    before = {path: param.clone() for path, param in params.items() if param.requires_grad}
    for path in before:
        params[path].grad = torch.randn_like(params[path])
    fx.Optimizer(params, fx.muon(0.01)).step()
    assert all(params[path].isfinite().all() and not torch.equal(params[path], old) for path, old in before.items())


@pytest.mark.parametrize("kind", TABLE)
def test_transformers_models_are_routed_as_the_table_says_and_take_a_step(kind):
    check_routing(build(kind), *TABLE[kind][2:])


def test_every_matrix_of_torchs_transformer_takes_muon():
    model = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
    check_routing(model, "", "in_proj_weight out_proj linear1 linear2")


def test_a_lora_adapter_goes_where_its_layer_goes():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "embed_tokens", "lm_head"])
    check_routing(
        peft.get_peft_model(build("llama"), config),
        "embed_tokens.base_layer lora_embedding_A.default lora_embedding_B.default "
        "lm_head.base_layer lm_head.lora_A.default lm_head.lora_B.default",
        "q_proj.base_layer q_proj.lora_A.default q_proj.lora_B.default "
        "k_proj v_proj o_proj gate_proj up_proj down_proj",
    )


@pytest.mark.parametrize("prefix", ["", "model."])
@pytest.mark.parametrize(
    ("path", "shape", "label"),
    [
        ("embed.weight", (50, 8), "adamw"),
        ("pos_embed.weight", (50, 8), "adamw"),
        ("tok_emb.weight", (50, 8), "adamw"),
        ("register_tokens", (1, 4, 8), "adamw"),
        ("output.weight", (50, 8), "adamw"),
        ("fc.weight", (10, 8), "adamw"),
        ("heads.head.weight", (10, 8), "adamw"),
        ("score.modules_to_save.default.weight", (2, 8), "adamw"),
        ("conv1.weight", (8, 1, 3, 3), "adamw"),
        ("features.0.0.weight", (8, 3, 3, 3), "adamw"),
        ("layers.0.mlp.gate.weight", (4, 8), "adamw"),
        ("layers.0.mlp.router.layer.weight", (16, 8), "adamw"),
        ("layers.0.attn.q_norm.weight", (2, 8), "adamw"),
        ("layers.0.mixer.A_log", (16, 8), "adamw"),
        ("layers.0.scale", (1, 8, 1), "adamw"),
        ("layers.0.mixer.conv1d.weight", (8192, 1, 4), "adamw"),
        ("layers.0.mlp.gate.lora_B.default.weight", (64, 4), "adamw"),
        ("decoder.conv_out.conv.weight", (8, 64, 3, 3), "adamw"),
        ("final_layer.linear.weight", (4, 8), "adamw"),
        ("decoder.layers.18.weight", (3, 8, 3, 3), "adamw"),
        ("bbox_embed.0.layers.2.weight", (4, 8), "adamw"),
        ("layers.0.attention.q_head.weight", (8, 8), "muon"),
        ("features.denseblock1.denselayer2.conv1.weight", (8, 8, 1, 1), "muon"),
        ("resnets.0.time_emb_proj.weight", (8, 8), "muon"),
        ("layers.0.mlp.experts.3.w1", (16, 8), "muon"),
        ("layers.0.mlp.gate.weight", (32, 8), "muon"),
        ("layers.0.gate_experts", (4, 4, 8), "muon"),
        ("layers.0.qkv_proj.weight", (24, 8), "muon"),
        ("layers.0.mlp.fc.weight", (32, 8), "muon"),
        ("layers.0.attention.output.weight", (8, 8), "muon"),
        ("layers.0.multi_head_attention.query.weight", (8, 8), "muon"),
        ("layers.0.attn.heads.3.key.weight", (4, 8), "muon"),
        ("layer1.0.conv1.weight", (8, 8, 3, 3), "muon"),
        ("embedding_model.layers.0.fc1.weight", (8, 8), "muon"),
        ("member.weight", (8, 8), "muon"),
    ],
)
def test_names_from_other_code_bases_follow_the_published_rules(prefix, path, shape, label):
    assert fx.muon_labels(prefix + path, torch.empty(shape)) == label


def muon_paths(model):
    return [path for path, param in model.named_parameters() if fx.labels_from(model)(path, param) == "muon"]


def test_labels_from_finds_the_ends_of_a_model_whose_names_say_nothing():
    text = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.LayerNorm((3, 4)), nn.Linear(4, 9))
    image = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(4, 4), nn.Linear(4, 2))
    assert muon_paths(text) == ["1.weight"]
    assert muon_paths(image) == ["1.weight", "3.weight"]
    opt = fx.Optimizer(text, fx.muon(0.01, labels=fx.labels_from(text)))
    assert opt.param_groups[0]["param_names"] == ["1.weight"]


def test_labels_from_finds_routers_and_tied_weights_but_not_what_a_norm_wraps():
    router, pre_norm = (type(name, (nn.Sequential,), {})(nn.Linear(4, 4)) for name in ("TopKRouter", "PreNorm"))
    model = nn.Sequential(nn.Linear(4, 4), nn.Embedding(4, 4), router, pre_norm, nn.Linear(4, 4))
    model[0].weight = model[1].weight
    assert muon_paths(model) == ["3.0.weight"]


def test_labels_from_serves_a_part_of_the_model_and_its_wrappers_but_no_other_model():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    tx = fx.muon(0.01, labels=fx.labels_from(model))
    assert list(tx.init({"_orig_mod.1.weight": model[1].weight})["momentum"]["m"]) == ["1.weight"]
    with pytest.raises(ValueError, match=r"'0\.0\.weight' is not a parameter of the model"):
        fx.Optimizer(nn.Sequential(model), tx)


def in_a_model(**layers):
    """With the layers in a numbered block, between an embedding and a head."""
    return nn.ModuleDict({"a": nn.Embedding(9, 4), "z": nn.ModuleList([nn.ModuleDict(layers)]), "b": nn.Linear(4, 9)})


def test_recurrent_and_parametrized_layers_take_muon_and_bare_parameters_do_not():
    model = in_a_model(
        rnn=nn.LSTM(4, 4),
        normed=nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3)),
        spectral=nn.utils.spectral_norm(nn.Linear(4, 4)),
        depthwise=nn.Conv2d(4, 8, 3, groups=4),
        pair=nn.Bilinear(4, 4, 4),
    )
    model.z[0].mystery = nn.Parameter(torch.empty(4, 4))
    assert [path.removeprefix("z.0.") for path in muon_paths(model)] == [
        "rnn.weight_ih_l0",
        "rnn.weight_hh_l0",
        "normed.parametrizations.weight.original1",
        "spectral.weight_orig",
    ]


def test_a_layer_with_an_output_for_each_expert_beside_it_is_a_router():
    experts = nn.ModuleList(nn.Linear(4, 6) for _ in range(6))
    assert muon_paths(in_a_model(pick=nn.Linear(4, 6), experts=experts)) == [
        f"z.0.experts.{i}.weight" for i in range(6)
    ]


def test_every_unread_last_layer_is_a_head_but_a_narrow_projection_is_not():
    attention = nn.ModuleDict({"k": nn.Linear(8, 2), "o": nn.Linear(8, 8)})
    model = nn.ModuleDict({"mix": attention, "policy": nn.Linear(8, 5), "worth": nn.Linear(8, 3)})
    assert muon_paths(model) == ["mix.k.weight", "mix.o.weight"]


def test_a_lone_layer_takes_muon_and_a_model_of_bare_parameters_goes_by_names():
    bare = nn.ParameterDict({"embed": torch.empty(9, 4), "w": torch.empty(4, 4)})
    assert (muon_paths(nn.Linear(4, 6)), muon_paths(bare)) == (["weight"], ["w"])


def test_a_lazy_layer_goes_by_its_name_once_it_has_a_shape():
    model = in_a_model(late=nn.LazyLinear(6))
    routing = fx.labels_from(model)
    assert routing("z.0.late.weight", torch.empty(6, 4)) == "muon"


def test_labels_from_can_be_compared_and_pickled_and_lets_the_model_go():
    model = in_a_model(up=nn.ConvTranspose1d(4, 6, 2))
    routing, alive = fx.labels_from(model), [weakref.ref(model), weakref.ref(model.z[0].up.weight)]
    assert routing == fx.labels_from(model) == pickle.loads(pickle.dumps(routing)) != fx.muon_labels
    assert routing != fx.labels_from(in_a_model(up=nn.Conv1d(6, 4, 2)))
    assert pickle.loads(pickle.dumps(fx.muon_labels)) == fx.muon_labels
    del model
    gc.collect()
    assert [ref() for ref in alive] == [None, None]


def test_labels_from_refuses_what_is_no_module():
    with pytest.raises(TypeError, match=r"got a dict\. Pass the nn\.Module"):
        fx.labels_from(dict(nn.Linear(2, 2).named_parameters()))
