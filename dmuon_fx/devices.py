"""What kind of device a tensor is on, and what that kind can do."""

import torch


def architecture_of(device: torch.device) -> str:
    """A GPU's instruction set, such as "sm90" or "gfx942". For any other device, its type."""
    if device.type != "cuda":
        return device.type
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.split(":")[0]
    return f"sm{properties.major}{properties.minor}"


def nvidia_capability(architecture: str) -> int:
    """90 for "sm90", and 0 for what is not an NVIDIA GPU."""
    return int(architecture[2:]) if architecture.startswith("sm") else 0


def has_tensor_cores(architecture: str) -> bool:
    """Whether its fp16 products suit the polar factor. Those of MI200 (gfx90a) flush subnormals, and so lo parts."""
    return nvidia_capability(architecture) >= 80 or architecture in ("gfx942", "gfx950")


def has_float64(device: torch.device) -> bool:
    """Apple's GPUs, most NPUs and some of Intel's GPUs lack it."""
    return device.type in ("cpu", "cuda", "meta")
