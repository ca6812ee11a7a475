"""Routing on real architectures: known hard cases (model-labelled), and a sample of the survey."""

import re

import pytest
import torch
from torch import nn

import dmuon_fx as fx
from benchmarks.routing.judge import findings
from benchmarks.routing.models import build
from benchmarks.routing.passes import observe
from dmuon_fx.plan.matrices import default_view

pytestmark = pytest.mark.filterwarnings("ignore")
ADAMW = None


def reading(routing, path, param):
    """The leaf's matrices as (count, rows, cols), or ADAMW."""
    if routing(path, param) == "adamw":
        return ADAMW
    (block,) = (routing.view(path, param) or default_view(path, param.shape)).blocks(param.shape)
    return block.count, block.rows, block.cols


def readings(model, pattern):
    """With the module and by names, for the first parameter that matches."""
    path, param = next(item for item in model.named_parameters() if re.search(pattern, item[0]))
    return reading(fx.labels_from(model), path, param), reading(fx.muon_labels, path, param)


def on_meta(library, name):
    pytest.importorskip(library)
    return build(library, name)


@pytest.mark.parametrize(
    ("library", "name", "pattern", "with_the_module", "by_names"),
    [
        ("transformers", "SamModel", "rel_pos_h", ADAMW, ADAMW),
        ("transformers", "Idefics2Model", "latents$", ADAMW, ADAMW),
        ("transformers", "CTRLLMHeadModel", r"transformer\.w\.", ADAMW, (1, 246534, 1280)),  # its name says nothing
        ("transformers", "Qwen3NextForCausalLM", "conv1d", ADAMW, ADAMW),
        ("transformers", "XLNetLMHeadModel", r"rel_attn\.q$", ADAMW, ADAMW),
        ("transformers", "MimiModel", r"layers\.3\.conv\.weight", (1, 128, 512), (1, 128, 512)),
        ("transformers", "MimiModel", r"residual_vector_quantizer\.input_proj", (1, 256, 512), (1, 256, 512)),
        ("transformers", "JetMoeForCausalLM", r"mlp\.input_linear", (8, 11264, 2048), (8, 11264, 2048)),
        ("transformers", "GPT2LMHeadModel", r"c_fc\.weight", (1, 3072, 768), (1, 768, 3072)),
        ("transformers", "GptOssForCausalLM", "gate_up_proj$", (128, 5760, 2880), (128, 2880, 5760)),
        ("transformers", "Llama4ForCausalLM", r"experts\.down_proj", (16, 5120, 8192), (16, 8192, 5120)),
        ("diffusers", "PixArtTransformer2DModel", "scale_shift_table", ADAMW, ADAMW),
        ("timm", "deit_tiny_distilled_patch16_224", r"head_dist\.weight", ADAMW, ADAMW),
    ],
)
def test_hard_cases(library, name, pattern, with_the_module, by_names):
    assert readings(on_meta(library, name), pattern) == (with_the_module, by_names)


def test_the_diffusers_and_timm_cases_by_their_shapes():
    model = nn.ModuleDict({"blocks": nn.ModuleList([nn.Sequential(nn.Linear(8, 8))])})
    model.blocks[0].scale_shift_table = nn.Parameter(torch.empty(6, 8))
    model.update({"head_dist": nn.Linear(8, 10), "head": nn.Linear(8, 10)})
    assert readings(model, "scale_shift_table") == readings(model, "head_dist") == (ADAMW, ADAMW)


def tiny(kind, **config):
    transformers = pytest.importorskip("transformers")
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **config))


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
SMALL |= {"vocab_size": 50, "intermediate_size": 48}


def test_hunyuans_router():
    model = tiny("hunyuan_v1_moe", **SMALL, num_experts=4, head_dim=16)
    assert readings(model, r"gate\.wg") == (ADAMW, ADAMW)


def test_dbrxs_flat_experts_are_read_one_by_one():
    ffn = {"hidden_size": 32, "ffn_hidden_size": 48, "moe_num_experts": 4}
    attention = {"kv_n_heads": 1, "rope_theta": 1e4}
    model = tiny("dbrx", d_model=32, n_heads=2, n_layers=1, vocab_size=50, ffn_config=ffn, attn_config=attention)
    assert readings(model, r"mlp\.w1") == readings(model, r"mlp\.v1") == ((4, 48, 32), ADAMW)
    assert readings(model, r"mlp\.w2") == ((4, 32, 48), ADAMW)


def with_lora(model, **config):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **config))


@pytest.mark.parametrize("experts", [2, 8])
def test_both_halves_of_an_adapter_on_a_router_take_adamw(experts):
    model = tiny("qwen3_moe", **SMALL, num_experts=experts, moe_intermediate_size=16)
    model = with_lora(model, target_modules=[], target_parameters=["mlp.gate.weight"])
    assert readings(model, r"gate\.lora_A") == readings(model, r"gate\.lora_B") == (ADAMW, ADAMW)


def test_an_adapter_on_a_stack_of_experts_is_read_as_peft_multiplies_it():
    model = tiny("qwen3_moe", **SMALL, num_experts=8, moe_intermediate_size=24)
    model = with_lora(model, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    assert readings(model, "lora_A") == ((8, 4, 24), ADAMW)
    assert readings(model, "lora_B") == ((8, 32, 4), ADAMW)

    routing, halves = fx.labels_from(model), []
    for path, param in model.named_parameters():
        if "lora_" in path:
            view = routing.view(path, param)
            halves.append(view.read(param, *view.blocks(param.shape)))
    wrapper = model.base_model.model.model.layers[0].mlp.experts
    torch.testing.assert_close(halves[1] @ halves[0] * wrapper.scaling["default"], wrapper.get_delta_weight("default"))


def test_torchtitans_stacked_projections():
    """Its Linear keeps `[2, F, D]`, and its GroupedLinear, a plain module, `[E, 2, F, D]`."""
    dense, grouped = nn.Linear(32, 128, bias=False), type("GroupedLinear", (nn.Module,), {})()
    dense.weight, grouped.weight = nn.Parameter(torch.empty(2, 64, 32)), nn.Parameter(torch.empty(8, 2, 64, 32))
    block = nn.ModuleDict({"feed_forward": nn.ModuleDict({"w13": dense}), "moe": nn.ModuleDict({"w13": grouped})})
    model = nn.ModuleDict({"layers": nn.ModuleDict({"0": block})})
    assert readings(model, "feed_forward") == ((2, 64, 32), (2, 64, 32))
    assert readings(model, "moe") == ((16, 64, 32), ADAMW)
    assert reading(fx.muon_labels, "layers.0.moe.routed_experts.w13.weight", grouped.weight) == (16, 64, 32)


class Liar(nn.Module):
    """No name says what its parameter is."""

    def __init__(self):
        super().__init__()
        self.pretrained_cfg = {"input_size": (2, 6, 6)}
        self.a, self.b = nn.Conv2d(2, 8, 3), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.c, self.lm_head, self.e = nn.Linear(8, 4), nn.Linear(8, 12), nn.Linear(8, 5)
        self.f, self.g = nn.Parameter(torch.empty(16, 8)), nn.Parameter(torch.empty(2 * 12, 8))

    def forward(self, image):
        x = self.b(self.a(image)).flatten(2).mT + self.f
        weight, _ = self.c(x).softmax(-1).topk(1)
        return self.e(x + weight * (self.lm_head(x).relu() @ self.g.view(2, 12, 8)[1]))


def test_the_survey_judges_by_use_and_catches_each_kind_of_mistake():
    model = Liar()
    params = dict(model.named_parameters())
    roles, ran_whole = observe(model)
    assert ran_whole
    assert {path.removesuffix(".weight"): role for path, (role, _) in roles.items()} == {
        **{"a": "stem", "b": "depthwise", "c": "router", "e": "head", "f": "table"},
        **{"lm_head": "hidden", "g": "hidden"},
    }
    assert {path.removesuffix(".weight"): finding for finding, path in findings(fx.muon_labels, params, roles)} == {
        **dict.fromkeys("acef", "misrouted"),
        **{"lm_head": "left on AdamW", "g": "misread"},
    }


SAMPLE = {
    "transformers": """LlamaForCausalLM Qwen3NextForCausalLM GptOssForCausalLM JetMoeForCausalLM GPT2LMHeadModel
        CTRLLMHeadModel MambaForCausalLM T5ForConditionalGeneration SwinForImageClassification MimiModel
        RegNetForImageClassification ConvNextForImageClassification""",
    "timm": "levit_128s resnext50_32x4d efficientnet_b0",
    "diffusers": "UNet2DModel PixArtTransformer2DModel",
}


@pytest.mark.parametrize(("library", "name"), [(key, name) for key, names in SAMPLE.items() for name in names.split()])
def test_a_sample_of_the_survey(library, name):
    model = on_meta(library, name)
    params, routing = dict(model.named_parameters()), fx.labels_from(model)
    roles, _ = observe(model)
    assert len(roles) >= 0.9 * sum(param.squeeze().ndim > 1 for param in params.values())
    assert list(findings(routing, params, roles)) == []
    assert {finding for finding, _ in findings(fx.muon_labels, params, roles)} <= EXCUSED.get(name, set())


# What names and shapes cannot show: an embedding called `w`, weights kept as (inputs, outputs), a stem's
# inner layers, and groups.
EXCUSED = {"CTRLLMHeadModel": {"misrouted"}}
EXCUSED |= {name: {"transposed"} for name in ("GptOssForCausalLM", "GPT2LMHeadModel", "MimiModel")}
EXCUSED |= {"levit_128s": {"left on AdamW"}}
EXCUSED |= {name: {"misread"} for name in ("RegNetForImageClassification", "resnext50_32x4d")}
