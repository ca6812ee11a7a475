"""Routes a model's parameters by its modules: their types, their widths and the order in which it defines them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ...plan.tree import bare_path
from .layouts import Weight, class_names, expert_count, read_adapter, read_weight
from .names import (
    COLOURS,
    NoView,
    Outcome,
    is_adapter,
    is_vector,
    layer_name,
    local_name,
    names_a_gain,
    names_a_router,
    names_an_end,
    route_by_name,
)

_TABLES_AND_GAINS = ("Embedding", "EmbeddingBag", "Norm")
_ROUTERS = ("Router", "MoEGate", "MoeGate", "TopKGate", "Gating")
_SMALL_END = 3  # a head or stem of up to this many layers goes to AdamW whole


@dataclass(frozen=True, eq=False)
class _Entry:
    """A parameter where one module holds it."""

    path: str
    param: Tensor
    module: nn.Module
    layer: str
    """The module's `layer_name`."""
    weight: Weight | None


def route_by_type(model: nn.Module) -> dict[str, Outcome | None]:
    """Each parameter's outcome, under each of its paths. None is for a lazy parameter, which has no shape yet."""
    modules = dict(model.named_modules(remove_duplicate=False))
    entries = list(_entries(modules))
    layers = {e.layer: e.weight for e in entries if e.weight and not is_adapter(e.path)}
    tables = [e.param.shape[0] for e in entries if _is_a(e.module, ("Embedding",)) and e.param.ndim == 2]
    outer = _named_ends(layers) | _outer_filters(layers, modules) | _heads(layers, tables) | _routers(layers, modules)
    hidden = {name for name, weight in layers.items() if name not in outer and not weight.is_depthwise}

    def route(entry: _Entry) -> Outcome:
        if is_vector(entry.param.shape) or (entry.layer in layers and entry.layer not in hidden):
            return NoView.ADAMW
        if entry.weight and entry.layer in hidden:
            return _view(entry, entry.weight, modules)
        by_name = route_by_name(bare_path(entry.path), entry.param.shape)
        if by_name is NoView.ADAMW or entry.weight or _is_a(entry.module, _TABLES_AND_GAINS + _ROUTERS):
            return NoView.ADAMW
        # Where types show no hidden layer, as in a model made of bare parameters, names are all there is.
        return NoView.UNKNOWN if hidden else by_name

    outcomes = {entry: route(entry) for entry in entries}
    tied_to_adamw = {entry.param for entry, outcome in outcomes.items() if outcome is NoView.ADAMW}
    found = {e.path: NoView.ADAMW if e.param in tied_to_adamw else outcome for e, outcome in outcomes.items()}
    return dict.fromkeys(path for path, _ in model.named_parameters(remove_duplicate=False)) | found


def _entries(modules: dict[str, nn.Module]) -> Iterator[_Entry]:
    for prefix, holder in modules.items():
        # A parametrization holds its layer's weight in a module of its own.
        owner, _, original = f".{prefix}".partition(".parametrizations.")
        module = modules[owner[1:]]
        for name, param in holder.named_parameters(recurse=False, remove_duplicate=False):
            if not isinstance(param, nn.UninitializedParameter):
                role = original or name.removesuffix("_v").removesuffix("_orig")
                weight = read_weight(module, owner, role, param.shape)
                layer = layer_name(bare_path(owner[1:]))
                yield _Entry(f"{prefix}.{name}".lstrip("."), param, module, layer, weight)


def _view(entry: _Entry, weight: Weight, modules: dict[str, nn.Module]) -> Outcome:
    for half in ("lora_A", "lora_B"):
        wrapper, found, _ = f".{entry.path}".partition(f".{half}.")
        if found:
            return read_adapter(modules[wrapper[1:]], half, weight)
    return weight.view


def _named_ends(layers: dict[str, Weight]) -> set[str]:
    """The layers that names place in an embedding, a stem or a head, less those whose widths show them to be inner."""
    order, weights = list(layers), list(layers.values())
    ends = defaultdict(list)
    for i, name in enumerate(order):
        if names_an_end(name[1:]):
            while names_an_end(_parent(name)[1:]):
                name = _parent(name)
            ends[name].append(i)

    def is_inner(i: int, end: list[int]) -> bool:
        width = weights[i].outputs
        if len(end) > _SMALL_END and i != end[0] and any(weights[j].inputs == width for j in end if j > i):
            return True
        is_fed = weights[i].is_filter and i > 0 and weights[i - 1].outputs == weights[i].inputs
        return is_fed and width > COLOURS + 1 and any(later.inputs == width for later in weights[i + 1 :])

    outer = {order[i] for end in ends.values() for i in end if not is_inner(i, end)}
    return outer | {name for name in layers if names_a_gain(name[1:])}


def _outer_filters(layers: dict[str, Weight], modules: dict[str, nn.Module]) -> set[str]:
    """Convolutions that read or write colours; one that comes first, and the last that narrows to that one's input."""
    filters = {name: weight for name, weight in layers.items() if weight.is_filter}
    outer = {name for name, w in filters.items() if w.inputs == COLOURS or w.outputs <= COLOURS < w.inputs}
    first = next((module for module in modules.values() if next(module.parameters(False), None) is not None), None)
    stem = next(iter(layers), "")
    if stem in filters and len(layers) > 1 and not isinstance(first, nn.Embedding):
        mirrors = [name for name, w in filters.items() if w.inputs > w.outputs == filters[stem].inputs]
        outer |= {stem, *mirrors[-1:]}
    return outer


def _heads(layers: dict[str, Weight], vocabularies: Sequence[int]) -> set[str]:
    """Outside blocks: the last layer, and a module's last layers if they narrow to a width that no layer reads."""
    widths = {weight.inputs for weight in layers.values()}
    heads, goes_on = set(), set()
    for i, (name, weight) in enumerate(reversed(layers.items())):
        # A convolution's channels may be read flattened, or joined to others.
        is_read = any(width % weight.outputs == 0 for width in widths) if weight.is_filter else weight.outputs in widths
        predicts = (weight.outputs < weight.inputs or weight.outputs in vocabularies) and not is_read
        is_last = (i == 0 and len(layers) > 1) or (predicts and _parent(name) not in goes_on)
        if is_last and not local_name(name[1:])[1]:
            heads.add(name)
        else:
            goes_on.add(_parent(name))
    return heads


def _routers(layers: dict[str, Weight], modules: dict[str, nn.Module]) -> set[str]:
    """By name, by type, or as a layer beside a set of experts, or of codes, with an output for each of them."""
    routers, counts = set(), {}
    for path, module in modules.items():
        if _is_a(module, _ROUTERS):
            inside = (f"{path}.{below}".strip(".") for below, _ in module.named_modules())
            routers |= {layer_name(bare_path(part)) for part in inside if "expert" not in part.removeprefix(path)}
        if path.endswith("experts"):
            count = len(module) if isinstance(module, (nn.ModuleList, nn.ModuleDict)) else expert_count(module)
            counts[_parent(layer_name(bare_path(path)))] = count
        for name, codes in module.named_parameters(recurse=False):
            if name.startswith("code") and codes.ndim > 1:
                counts[layer_name(bare_path(path))] = codes.shape[-2]
    for name, weight in layers.items():
        scores_experts = weight.outputs == counts.get(_parent(name)) and "expert" not in name.rpartition(".")[2]
        if scores_experts or names_a_router(name[1:], (weight.outputs, weight.inputs)):
            routers.add(name)
    return routers


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _is_a(module: nn.Module, endings: tuple[str, ...]) -> bool:
    return any(name.endswith(endings) for name in class_names(module))
