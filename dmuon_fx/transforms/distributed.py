"""Shares the work on plain tensors among the ranks that hold copies of them."""

from typing import Any

from ..plan.stages import Replicas
from ..runtime.transform import Transform
from ..sharding.group import group_of


def replicated_over(group: Any = None) -> Transform:
    """Anywhere in a chain, says that the plain tensors are the same on all ranks of `group`, as under DDP.

    Each matrix is then orthogonalized on one of them. None is the default group. It keeps no state.
    """
    return Transform((Replicas(name="replicated_over", group=group_of(group)),))
