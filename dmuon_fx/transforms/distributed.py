"""Markers that say what other ranks hold. Each may stand anywhere in a chain, and keeps no state."""

from typing import Any

from ..plan.stages import Replicas
from ..runtime.transform import Transform
from ..sharding.group import group_of
from ..sharding.pipeline import Independent, Pipelined


def replicated_over(group: Any = None) -> Transform:
    """The plain tensors and their gradients are the same on all ranks of `group`, as under DDP.

    Those ranks then share the work on the matrices. None is the default group.
    """
    return Transform((Replicas(name="replicated_over", group=group_of(group)),))


def pipelined_over(group: Any = None) -> Transform:
    """Each rank of `group` holds other pipeline stages of one model. None is the default group.

    Norms, skipped steps and checks of patterns then span the stages. A rank with several puts them all in one tree.
    """
    return Transform((Pipelined(name="pipelined_over", group=group_of(group)),))


def independent() -> Transform:
    """The tree is the whole model: ranks outside its meshes step on their own, and have no part in its norms."""
    return Transform((Independent(name="independent"),))
