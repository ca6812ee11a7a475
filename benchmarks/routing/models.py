"""The architectures of transformers, timm and diffusers, built on the meta device from their default configs."""

import importlib
import inspect
from typing import Any

import torch
from torch import nn

LIBRARIES = ("transformers", "timm", "diffusers")
MOST_LAYERS = 8  # of a language model; the longest period of a hybrid's kinds of layer


def architectures(library: str) -> dict[str, str]:
    """Each architecture's name, and its family's."""
    package = importlib.import_module(library)
    if library == "timm":
        return {name: family for family in package.list_modules() for name in package.list_models(module=family)}
    if library == "diffusers":
        found = {name: getattr(package.models, name) for name in dir(package.models) if name[0].isupper()}
        models = [
            name for name, kind in found.items() if inspect.isclass(kind) and issubclass(kind, package.ModelMixin)
        ]
        return {name: name for name in models if name != "ModelMixin"}
    auto = importlib.import_module("transformers.models.auto.modeling_auto")
    names: dict[str, str] = {}
    for table in (table for name, table in vars(auto).items() if name.startswith("MODEL_") and name.endswith("_NAMES")):
        for family, classes in table.items():
            names = dict.fromkeys([classes] if isinstance(classes, str) else classes, family) | names
    return dict(sorted(names.items()))


def build(library: str, name: str) -> nn.Module:
    package = importlib.import_module(library)
    if library == "transformers":
        kind = getattr(package, name)
        config = kind.config_class()
        _shorten(config.get_text_config())
        with torch.device("meta"):
            model = kind(config)
        model.tie_weights()
        return model
    with torch.device("meta"):
        return package.create_model(name) if library == "timm" else getattr(package, name)()


def _shorten(config: Any) -> None:
    settings = vars(config)
    layers = settings.get("num_hidden_layers")
    lists = {key: value for key, value in settings.items() if isinstance(value, list | tuple) and "token" not in key}
    if "vocab_size" in settings and isinstance(layers, int) and all(len(value) == layers for value in lists.values()):
        settings.update({key: value[:MOST_LAYERS] for key, value in lists.items()})
        config.num_hidden_layers = min(layers, MOST_LAYERS)
