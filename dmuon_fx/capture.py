"""What a step owes to a CUDA graph that its caller is capturing."""

import torch

_kept: dict[int, object] = {}


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def keep_for_replay(*owners: object) -> None:
    """The graph reads their tensors at every replay, and may outlive any cache. Torch does not say when it is gone."""
    _kept.update((id(owner), owner) for owner in owners)
