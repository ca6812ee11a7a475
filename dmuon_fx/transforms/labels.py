"""Which leaves take Muon: hidden matrices do; tables, first and last layers, routers and gains do not."""

import re
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from ..plan.tree import flatten, leaf_paths

# What PEFT and torch's parametrizations add to a layer's name. An adapter goes where its layer goes.
_ADAPTERS = re.compile(
    r"\.((lora_[ab]|modules_to_save)(\.\w+)?|base_layer|original_module|parametrizations\..*)(?=\.|$)"
)
_BLOCK = re.compile(r".*\.\d+(?=\.[a-z_])")

# Searched in ".a.b.c": the path without ".weight", from the last numbered block on.
_ANYWHERE = re.compile(
    r"""[._](un)?emb | \.(wte|wpe)\b | [._]tokens?$                  # embeddings and learned tokens
      | [._]head$ | router                                           # heads and routers
      | bias(_table)?$ | norm\d*$ | \.ln(_\w+|\d*)$ | \.a_log$       # biases and gains with several dimensions
    """,
    re.VERBOSE,
)
_OUTSIDE_BLOCKS = re.compile(
    r"""\.shared$                                                    # T5's and BART's embedding
      | [._]heads?\b | classifier | \.cls\.                          # heads of several layers
      | \.(fc|output|proj_out|output_projection|output_layer|decoder|score|qa_outputs|logits)$
      | \.(stem|conv1|conv_in|conv_stem)\b                           # stems
    """,
    re.VERBOSE,
)

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TABLES_AND_GAINS = ("Embedding", "EmbeddingBag", "Norm")
_ROUTERS = ("Router", "MoEGate")


def muon_labels(path: str, leaf: Tensor) -> str:
    """`"muon"` for hidden matrices; `"adamw"` for vectors, embeddings, heads, MoE routers and stem convolutions.

    It sees only the path and the shape; docs/routing.md lists the rules. See `labels_from` for names that say nothing.
    """
    name, in_block = _local_name(path)
    takes_adamw = (
        is_vector(leaf.shape)
        or _ANYWHERE.search(name)
        or (not in_block and _OUTSIDE_BLOCKS.search(name))
        # A router narrows to a score for each expert; the gate of a gated MLP widens.
        or (name.endswith(".gate") and leaf.ndim == 2 and leaf.shape[0] < leaf.shape[1])
        or (leaf.ndim == 4 and leaf.shape[1] == 3 and "expert" not in path)  # it reads RGB
    )
    return "adamw" if takes_adamw else "muon"


def labels_from(model: nn.Module) -> Callable[[str, Tensor], str]:
    """Labels for this model's parameters: by `muon_labels`, and by module types where names say nothing.

    These take AdamW too: embedding, norm and router modules, the first layer if it is a convolution, the last layer
    unless it is part of a numbered block, and whatever is tied to one of them.
    """
    modules = dict(model.named_modules())
    outer = [module for module in modules.values() if _is_a(module, _TABLES_AND_GAINS)]
    outer += [part for module in modules.values() if _is_a(module, _ROUTERS) for part in module.modules()]
    layers = [name for name, module in modules.items() if isinstance(module, (nn.Linear, nn.Embedding, *_CONVOLUTIONS))]
    if layers and isinstance(modules[layers[0]], _CONVOLUTIONS):
        outer += modules[layers[0]].modules()
    if layers and not _local_name(layers[-1])[1]:
        outer += modules[layers[-1]].modules()
    named = dict(model.named_parameters(remove_duplicate=False))
    adamw = {param for module in outer for param in module.parameters(recurse=False)}
    adamw |= {param for path, param in named.items() if muon_labels(path, param) == "adamw"}
    params, tree = flatten(named)
    labels = ["adamw" if param in adamw else "muon" for param in params]
    return partial(_look_up, dict(zip(leaf_paths(tree), labels, strict=True)))


def is_vector(shape: tuple[int, ...]) -> bool:
    """Whether a leaf has fewer than two dimensions above 1."""
    return sum(size > 1 for size in shape) < 2


def _look_up(labels: dict[str, str], path: str, leaf: Tensor) -> str:
    if path not in labels:
        raise ValueError(
            f"leaf {path!r} is not a parameter of the model that labels_from was given, whose paths are such as "
            f"{list(labels)[:3]}. Call it on the module whose named_parameters() you optimize."
        )
    return labels[path]


def _local_name(path: str) -> tuple[str, bool]:
    """The layer's name within its numbered block, such as `layers.3`, and whether it is in one."""
    name = _ADAPTERS.sub("", f".{path.lower()}").removesuffix(".weight")
    block = _BLOCK.match(name)
    return (name[block.end() :], True) if block else (name, False)


def _is_a(module: nn.Module, class_name_endings: tuple[str, ...]) -> bool:
    return any(kind.__name__.endswith(class_name_endings) for kind in type(module).__mro__)
