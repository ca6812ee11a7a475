"""Optimizer state in host memory."""

from ..runtime.offload import Offload
from ..runtime.transform import Transform


def offload_state() -> Transform:
    """Anywhere in a chain, keeps the moments of GPU parameters in pinned host memory, where the GPU works on them.

    Inside a branch of a partition, it covers that branch's leaves. A step then waits for the GPU before it returns.
    """
    return Transform((Offload(name="offload_state"),))
