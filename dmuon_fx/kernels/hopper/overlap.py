"""Programmatic dependent launch: a kernel is launched, and sets itself up, while the one before it still runs."""

from typing import Any

from cutlass import cute


@cute.jit
def follow_previous_kernel(hurries_next: Any) -> None:
    """Comes before any access to the arena. A hurried kernel waits on the SMs that this one leaves idle."""
    cute.arch.griddepcontrol_wait()
    if hurries_next != 0:
        cute.arch.griddepcontrol_launch_dependents()
