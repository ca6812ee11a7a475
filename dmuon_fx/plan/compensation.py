"""The last stage for 16-bit parameters: it carries what rounding loses into the next step."""

from collections.abc import Mapping

from torch import Tensor

from .stages import Elementwise, LeafView


def _compensate(update: Tensor, state: Mapping[str, Tensor], leaf: LeafView) -> tuple[Tensor, dict[str, Tensor]]:
    wanted = update + state["lost"]
    applied = (leaf.param + wanted).to(leaf.dtype).to(update.dtype) - leaf.param
    return applied, {"lost": wanted - applied}


COMPENSATION = Elementwise(name="compensation", rule=_compensate, state={"lost": None})
