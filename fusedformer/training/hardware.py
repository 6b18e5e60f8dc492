"""Where a model runs, and in what precision."""

import os

import torch


def choose_device(name: str | torch.device | None) -> torch.device:
    """By default the GPU, if there is one; under torchrun, this process's own."""
    name = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in present:
        raise ValueError(f"there is no device {name} here, only {', '.join(present)}")
    return torch.device(name)


def is_fast_at_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
