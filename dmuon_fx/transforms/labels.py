"""Which leaves take Muon: hidden matrices do; tables, first and last layers, routers and gains do not."""

from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from ..plan.labels import Routing
from ..plan.matrices import Batch, Flatten, Matrices, MatrixView, default_view
from ..plan.stages import Labels
from ..plan.tree import flatten, leaf_paths
from .routing.modules import route_by_type
from .routing.names import NoView, Outcome, is_vector, names_a_gain, route_by_name

__all__ = ["as_routing", "is_vector", "labels_from", "muon_labels", "with_matrices", "with_model"]


@dataclass(frozen=True)
class _Overridable(Routing):
    """What overrides the rules: a saved state, so that it goes on as it was, and the user's own views."""

    kept: Mapping[str, str] = field(default_factory=dict, hash=False, repr=False)
    """The label of each leaf that the state has moments for."""
    gives_views: bool = field(default=True, repr=False)
    matrices: Any = field(default=None, hash=False, repr=False)
    """The user's `matrices=`, as a function or a tuple of globs."""

    def resumed(self, held: Mapping[str, Collection[str]]) -> "_Overridable":
        momentum, adam = set(held.get("momentum", ())), set(held.get("scale_by_adam", ()))
        kept = dict.fromkeys(adam - momentum, "adamw")
        # In a chain that keeps a momentum for gains too, having one does not mean Muon.
        if not any(map(names_a_gain, momentum - adam)):
            kept |= dict.fromkeys(momentum - adam, "muon")
        return replace(self, kept=kept, gives_views=self.gives_views and "views" in held.get("format", ()))

    def former(self) -> "_Overridable":
        """With the default views, which are the ones that a state from before there were others was made with."""
        return replace(self, gives_views=False)

    def is_declared(self, path: str, leaf: Tensor) -> bool:
        if callable(self.matrices):
            return self.matrices(path, leaf) is not None
        return any(fnmatchcase(path, glob) for glob in self.matrices or ())


@dataclass(frozen=True, repr=False)
class MuonRouting(_Overridable):
    """`"muon"` for hidden matrices; `"adamw"` for vectors, tables, stems, heads, MoE routers and depthwise filters.

    `muon_labels` sees only the path and the shape, and `labels_from(model)` the modules too. docs/routing.md has the
    rules.
    """

    by_type: Mapping[str, Outcome | None] | None = field(default=None, hash=False)
    strict: bool = False
    """A path that `by_type` lacks is refused, and not routed by name."""

    def __call__(self, path: str, leaf: Tensor) -> str:
        overrides: _Overridable = self
        if call := _user_call.get():
            call.asked.append(self)
            overrides = call.caller
        outcome = self._outcome(path, leaf)
        if path in overrides.kept and not is_vector(leaf.shape):
            return overrides.kept[path]
        if outcome is NoView.UNKNOWN:
            return "muon" if overrides.is_declared(path, leaf) else "adamw"
        return "adamw" if outcome is NoView.ADAMW else "muon"

    def view(self, path: str, leaf: Tensor) -> MatrixView | None:
        """How to read the leaf as matrices; None where the default view is right, or none is known."""
        outcome = self._outcome(path, leaf)
        defaults = (Batch(), Flatten()) if leaf.ndim == 2 else (default_view(path, leaf.shape),)
        return None if isinstance(outcome, NoView) or outcome in defaults or not self.gives_views else outcome

    def _outcome(self, path: str, leaf: Tensor) -> Outcome:
        by_type = self.by_type or {}
        if self.strict and path not in by_type:
            raise ValueError(
                f"leaf {path!r} is not a parameter of the model that labels_from was given, whose paths are such as "
                f"{list(by_type)[:3]}. Call it on the module whose named_parameters() you optimize."
            )
        return by_type.get(path) or route_by_name(path, leaf.shape)

    def __repr__(self) -> str:
        return "muon_labels" if self.by_type is None else "labels_from(model)"


muon_labels = MuonRouting()


def labels_from(model: nn.Module) -> MuonRouting:
    """Labels and matrix views for this model's parameters, by the types of its modules.

    The weights of hidden linear, convolution and recurrent layers and of expert stacks take Muon, each read as its
    module uses it. The rest take AdamW. The result holds no reference to the model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"labels_from got a {type(model).__name__}. Pass the nn.Module itself.")
    outcomes = route_by_type(model)
    paths, tree = flatten({path: path for path in outcomes})
    return MuonRouting(by_type=dict(zip(leaf_paths(tree), map(outcomes.get, paths), strict=True)), strict=True)


def with_model(labels: Labels, model: nn.Module) -> Labels:
    """The default labels, now by this model's types; leaves that it lacks go by name. Other labels are unchanged."""
    if isinstance(labels, MuonRouting) and labels.by_type is None:
        return replace(labels, by_type=labels_from(model).by_type)
    return labels


def with_matrices(labels: Labels, matrices: Matrices) -> Labels:
    """A leaf that takes AdamW only because its layout is unknown takes Muon once `matrices` gives its view."""
    if matrices is None or not callable(labels):
        return labels
    if isinstance(matrices, Mapping):  # first, since torch.compile cannot ask whether a new dict is callable
        return replace(as_routing(labels), matrices=tuple(matrices))
    return replace(as_routing(labels), matrices=matrices if callable(matrices) else ("*",))


@dataclass
class _UserCall:
    """One call of a user's label function, as the routings that it asks see it."""

    caller: _Overridable
    asked: list[MuonRouting] = field(default_factory=list)


_user_call: ContextVar[_UserCall | None] = ContextVar("user_call", default=None)


@dataclass(frozen=True)
class _UserRouting(_Overridable):
    """A user's label function. For a leaf that it leaves to our routing, that one's view and resumption apply."""

    fn: Callable[[str, Tensor], str] = muon_labels

    def __call__(self, path: str, leaf: Tensor) -> str:
        return self._ask(path, leaf)[0]

    def view(self, path: str, leaf: Tensor) -> MatrixView | None:
        asked = self._ask(path, leaf)[1]
        return asked[-1].view(path, leaf) if asked and self.gives_views else None

    def _ask(self, path: str, leaf: Tensor) -> tuple[str, list[MuonRouting]]:
        call = _UserCall(self)
        token = _user_call.set(call)
        try:
            return self.fn(path, leaf), call.asked
        finally:
            _user_call.reset(token)


def as_routing(fn: Callable[[str, Tensor], str]) -> _Overridable:
    """A label function in the form that chains hold."""
    return fn if isinstance(fn, _Overridable) else _UserRouting(fn=fn)
