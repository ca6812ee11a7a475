"""Runs forward passes on a model of which nothing is known: the whole if inputs can be guessed, then the parts left."""

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .usage import Flow, Trace, is_matrix, mark, materialize

TOKENS = 8
FEATURES = re.compile("hidden|pool|embed|feature|past|cache|attentions|state|mems|latent|block")
INPUT, HIDDEN = Flow(active=True), Flow(active=True, earlier=1)


def observe(model: nn.Module) -> tuple[dict[str, Any], bool]:
    """The roles of the parameters that some pass used, and whether the whole model ran. This uses the model up."""
    materialize(model.eval())
    trace = Trace()
    paths = {param: path for path, param in model.named_parameters() if is_matrix(param)}
    with torch.no_grad(), torch.backends.mkldnn.flags(enabled=False), _plain_attention():
        whole = _try(model, _model_inputs(model), trace, is_model=True)
        seen: set[str] = set()
        counted = 0
        for module in islice(model.modules(), 1, None):
            seen.update(*(step.params for step in trace.steps[counted:]))
            counted = len(trace.steps)
            below = {paths[param] for param in module.parameters() if param in paths}
            own = {paths[param] for param in module.parameters(recurse=False) if param in paths}
            if own <= seen and len(below - seen) <= len(below) / 2:
                continue
            is_tower = hasattr(module, "main_input_name")
            if not (is_tower and _try(module, _model_inputs(module), trace)):
                _try(module, _part_inputs(module), trace)
    return trace.roles(), whole


@contextlib.contextmanager
def _plain_attention() -> Iterator[None]:
    """torch's fused attention layers would hide their products."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _try(module: nn.Module, guesses: Iterator[dict[str, Any]], trace: Trace, is_model: bool = False) -> bool:
    """Run the first guess that works. Of those that fail, the one that got furthest is kept."""
    start, furthest = len(trace.steps), []
    with contextlib.suppress(Exception):  # a guess may be impossible to make
        for inputs in guesses:
            try:
                with trace:
                    output = module(**inputs)
            except Exception:
                furthest = max(furthest, trace.steps[start:], key=len)
                del trace.steps[start:]
                continue
            if is_model:
                found = list(_outputs(output, features=getattr(module, "num_classes", None) == 0))
                trace.finish([t for t, features in found if not features], [t for t, features in found if features])
            return True
    if len(furthest) > 3:  # fewer may come from a wrong guess
        trace.steps += furthest
    return False


def _outputs(output: Any, features: bool) -> Iterator[tuple[Tensor, bool]]:
    """Each tensor of a model's result, and whether it holds features rather than a prediction."""
    if isinstance(output, Mapping):
        for name, value in output.items():
            yield from _outputs(value, features or bool(FEATURES.search(name)))
    else:
        yield from ((tensor, features) for tensor in tree_leaves(output) if isinstance(tensor, Tensor))


def _data(*shape: int, flow: Flow = INPUT) -> Tensor:
    return mark(torch.ones(shape), flow)


def _ids(*shape: int) -> Tensor:
    return mark(torch.ones(shape, dtype=torch.long), INPUT)


def _setting(module: nn.Module, names: str, default: Any) -> Any:
    """The first of these settings that the module's config, or one inside it, has."""
    config = getattr(module, "config", None)
    configs = [getattr(config, key, None) for key in ("vision_config", "audio_config", "encoder_config")]
    values = (getattr(each, name, None) for each in (config, *configs) for name in names.split())
    return next((value for value in values if value and isinstance(value, int | list | tuple)), default)


def _model_inputs(model: nn.Module) -> Iterator[dict[str, Any]]:
    accepted = inspect.signature(model.forward).parameters
    if hasattr(model, "pretrained_cfg"):  # timm
        yield {next(iter(accepted)): _data(1, *model.pretrained_cfg["input_size"])}
    elif hasattr(model, "main_input_name"):
        yield from _transformers_inputs(model, accepted)
    else:
        yield from _diffusers_inputs(model, accepted)


def _transformers_inputs(model: nn.Module, accepted: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    text = {name: _ids(1, TOKENS) for name in ("input_ids", "decoder_input_ids") if name in accepted}
    if "input_ids" in text and getattr(model.config, "eos_token_id", None) == 2:
        text["input_ids"][0, -1] = 2
    size = _setting(model, "image_size", 224)
    image = (_setting(model, "num_channels in_channels", 3), *([size, size] if isinstance(size, int) else size))
    bins, frames = (
        _setting(model, "num_mel_bins feature_size input_feat_per_channel", 80),
        _setting(model, "num_frames", 2),
    )
    patch, steps = _setting(model, "patch_size", 14), 2 * _setting(model, "max_source_positions", 64)
    shapes = {
        "pixel_values": [(1, *image), (1, frames, *image), (1, 2, *image)],
        "pixel_values_videos": [(1, frames, *image)],
        "input_values": [(1, 4000), (1, 1, 4000), (1, _setting(model, "max_length", 64), bins)],
        "input_features": [(1, 64, bins), (1, bins, steps), (1, 64, 160)],
        "past_values": [(1, _setting(model, "context_length", 64), _setting(model, "num_input_channels", 1))],
    }
    others = [{name: _data(*shape)} for name, options in shapes.items() if name in accepted for shape in options]
    if "grid_thw" in accepted and isinstance(patch, int):  # images as rows of patches
        width = 3 * patch**2 * _setting(model, "temporal_patch_size", 1)
        others.insert(0, {next(iter(accepted)): _data(16, width), "grid_thw": torch.tensor([[1, 4, 4]])})
    if hasattr(model.config, "image_token_id") or hasattr(model.config, "audio_token_id"):
        others = [] if "input_ids" in text else others  # the towers run alone, with no placeholders to count
    for other in others:
        yield text | other
    if text:
        yield text
        yield text | {"attention_mask": torch.ones(1, TOKENS, dtype=torch.long), "use_cache": False}


def _diffusers_inputs(model: nn.Module, accepted: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    channels = _setting(model, "in_channels audio_channels", 3)
    context = "joint_attention_dim caption_channels text_embed_dim text_dim cap_feat_dim cross_attention_dim"
    samples = [(1, channels, 32, 32), (1, channels, 1, 32, 32), (1, 16, channels), (1, 1, channels, 16, 16)]
    for shape in [*samples, (1, channels, 2, 16, 16), (1, channels, 2048)]:
        known = {
            "timestep": _data(1),
            "encoder_hidden_states": _data(1, TOKENS, _setting(model, context, 4096)),
            "encoder_attention_mask": torch.ones(1, TOKENS),
            "pooled_projections": _data(1, _setting(model, "pooled_projection_dim", 768)),
            "controlnet_cond": _data(1, 3, 256, 256),
            "img_ids": torch.zeros(16, len(_setting(model, "axes_dims_rope", [0] * 3))),
            "txt_ids": torch.zeros(TOKENS, len(_setting(model, "axes_dims_rope", [0] * 3))),
        }
        if _setting(model, "guidance_embeds", False):
            known["guidance"] = _data(1)
        if _setting(model, "num_embeds_ada_norm", False):
            known["class_labels"] = _ids(1)
        yield {name: known[name] for name in known if name in accepted} | {next(iter(accepted)): _data(*shape)}


def _part_inputs(module: nn.Module) -> Iterator[dict[str, Any]]:
    """Activations as wide as some side of the part's first matrices, for every argument that it requires."""
    accepted = inspect.signature(module.forward).parameters.values()
    required = [p.name for p in accepted if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if not required:
        return
    first = next(param for param in module.parameters() if is_matrix(param))
    widths = dict.fromkeys([first.shape[1], first.shape[0], first.shape[-1]])
    for width, optional in product((width for width in widths if width < 40_000), (False, True)[: len(required)]):
        spatial = [max(8, size) for size in first.shape[2:]] if first.shape[-1] < 65 else []
        for shape in dict.fromkeys([(1, width, *spatial), (1, TOKENS, width), (TOKENS, width), (1, width, 8, 8)]):
            inputs = {name: None if optional else _data(*shape, flow=HIDDEN) for name in required}
            yield inputs | {required[0]: _data(*shape, flow=HIDDEN)}
    yield {name: _ids(1, TOKENS) for name in required}
