"""Routes a leaf by its path and shape alone. docs/routing.md has these rules as a table."""

import re
from collections.abc import Sequence
from enum import Enum

from ...plan.matrices import Batch, Flatten, MatrixView


class NoView(Enum):
    """The outcomes that name no matrix view."""

    ADAMW = "not a hidden matrix"
    UNKNOWN = "perhaps a hidden matrix, in a layout that cannot be known: AdamW, unless matrices= gives its view"
    DEFAULT = "a hidden matrix, left to the default view"


type Outcome = MatrixView | NoView

# What PEFT and torch's parametrizations add to a layer's name. An adapter goes where its layer goes.
_ADAPTERS = re.compile(
    r"\.((lora_[ab]|modules_to_save)(\.\w+)?|base_layer|original_module|parametrizations\..*)(?=\.|$)"
)
_LORA = re.compile(r"(^|\.)lora_[AB](\.|$)")
_WEIGHT = re.compile(r"\.weight(_v|_orig)?$")
# A number and then a name, as in `layers.3.mlp` or `denseblock1.conv`. A list of plain layers is no block.
_BLOCK = re.compile(r".*(\.|(block|level|stage|attn)_?)\d+(?=\.(?!layers\.\d+$)[a-z_])")

# These are searched in ".a.b.c": the lower-case path without ".weight", from the last numbered block on.
_ENDS = re.compile(
    r"""[._](un)?emb(?!_proj$) | \.(wte|wpe)\b | (?<!linear)[._]tokens?$  # embeddings and learned tokens
      | (?<!\.[qkv])[._]head$ | \.(input_conv|conv_post)$
    """,
    re.VERBOSE,
)
_ENDS_OUTSIDE_BLOCKS = re.compile(
    r"""\.shared$                                                         # T5's and BART's embedding
      | [._]heads?\b | \.head_(dist|aux)\b | classif | predictor\b        # heads that may have several layers
      | \.(cls|score|qa_outputs|conv_out|predict_\w+)\b | [._](final|last|out)_(conv\w*|linear|layer)\b
      | \.(fc|output|output_(projection|layer)|decoder)$                  # heads of one layer
      | [._]proj_out([._]\d)?$ | \.(feat_out|logits(_proj)?|summary|\w+_pred)$
      | [._](stem\b|stem_|conv_in\b) | \.(conv1|conv_pre|img_in|(initial|mel)_conv|conv_layers\.0)\b   # stems
    """,
    re.VERBOSE,
)
_GAINS = re.compile(r"bias(_table)?$ | norm\d*$ | \.ln(_\w+|\d*)$ | \.a_log$", re.VERBOSE)
_TABLES = re.compile(
    r"""[._](code(books?|vectors) | latents(_\w+)? | queries | quer(y|ies)_feat\w* | table | points)$
      | [._]pos(ition(al)?)?_enc(oding)?$ | norm\d*\.(scale|shift)$
    """,
    re.VERBOSE,
)
# Words that may name a layer, but that name a table where no ".weight" follows them.
_BARE_TABLES = re.compile(
    r"[._](pos|ape|bias(es)?|scales?|gains?|alpha|gamma|latent_query|probe|prompts?)(_[^.]*)?(?<!proj)$"
)
_GATE = re.compile(r"\.gat(e|ing)(\.(wg|layer|linear|proj))?$")
_EXPERT_STACK = re.compile(r"(?<!shared_)experts(?!.*[._]\d+(\.|$))")
_LARGEST_FILTER = 16  # along one side; a wider dimension is taken for a matrix's
COLOURS = 3


def route_by_name(path: str, shape: Sequence[int]) -> Outcome:
    name, _ = local_name(path)
    is_bare = not _WEIGHT.search(f".{path}") and "parametrizations.weight." not in path
    if (
        is_vector(shape)
        or names_an_end(path)
        or names_a_router(path, shape)
        or _GAINS.search(name)
        or _TABLES.search(name)
        or (is_bare and _BARE_TABLES.search(name))
    ):
        return NoView.ADAMW
    if len(shape) > 2:
        return _route_stack_or_filter(path.lower(), shape, is_bare)
    if is_bare and name.rpartition(".")[0].endswith(("conv", "conv1d")):  # a depthwise filter, as (taps, channels)
        return NoView.UNKNOWN
    # Experts, or their adapters, laid end to end: the shape does not say how many there are.
    owner = layer_name(path).rpartition(".")[0] if is_bare else layer_name(path)
    if _EXPERT_STACK.search(owner) and (is_bare or (is_adapter(path) and owner.endswith("experts"))):
        return NoView.UNKNOWN
    return NoView.DEFAULT


def _route_stack_or_filter(path: str, shape: Sequence[int], is_bare: bool) -> Outcome:
    if "expert" in path and "conv" not in path:
        return NoView.DEFAULT
    if shape[1] == 1 or (len(shape) > 3 and shape[1] == COLOURS):  # a depthwise filter, or a stem
        return NoView.ADAMW
    is_stack = max(shape[:-2]) <= min(shape[-2:]) and min(shape[-2:]) > _LARGEST_FILTER
    if "conv" in path or (len(shape) > 3 and not is_stack and "moe" not in path):
        return NoView.ADAMW if shape[0] <= COLOURS < shape[1] else NoView.DEFAULT  # it may write colours or sound
    if is_bare or len(shape) > 3:
        return NoView.UNKNOWN
    if is_stack:
        return Batch()
    return Flatten() if shape[2] <= min(_LARGEST_FILTER, shape[0]) else NoView.UNKNOWN


def is_vector(shape: Sequence[int]) -> bool:
    """Whether a leaf has fewer than two dimensions above 1."""
    return sum(size > 1 for size in shape) < 2


def is_adapter(path: str) -> bool:
    return bool(_LORA.search(path))


def names_a_gain(path: str) -> bool:
    return bool(_GAINS.search(local_name(path)[0]))


def names_an_end(path: str) -> bool:
    """Whether the path is that of an embedding, a stem or a head, or of a layer in one."""
    name, in_block = local_name(path)
    return bool(_ENDS.search(name) or (not in_block and _ENDS_OUTSIDE_BLOCKS.search(name)))


def names_a_router(path: str, shape: Sequence[int]) -> bool:
    name, _ = local_name(path)
    # A router narrows to a score for each expert, and the gate of a gated MLP widens. An adapter's halves show neither.
    narrows = len(shape) == 2 and (shape[0] < shape[1] or is_adapter(path))
    return "router" in name or (narrows and bool(_GATE.search(name)))


def layer_name(path: str) -> str:
    """The path as ".a.b.c", in a form that a layer, its weight and its adapters share."""
    return _WEIGHT.sub("", _ADAPTERS.sub("", f".{path.lower()}"))


def local_name(path: str) -> tuple[str, bool]:
    """The layer's name within its numbered block, such as `layers.3`, and whether it is in one."""
    name = layer_name(path)
    block = _BLOCK.match(name)
    return (name[block.end() :], True) if block else (name, False)
