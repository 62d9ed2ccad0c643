"""The little that differs from one kind of device to another."""

from __future__ import annotations

import torch

from uncliff.system.cpu import cpu_name


def framework_build() -> str:
    return f"torch {torch.__version__} ({torch.version.git_version[:8]})"


def built_device_types() -> list[str]:
    """Without starting a GPU runtime, which would break a later fork."""
    built = {"cpu": True, "cuda": torch.backends.cuda.is_built(), "mps": torch.backends.mps.is_built()}
    return [name for name, present in built.items() if present]


def device_name(device: str) -> str:
    if device.startswith("cuda"):
        properties = torch.cuda.get_device_properties(device)
        architecture = getattr(properties, "gcnArchName", "") if torch.version.hip else ""
        return f"{properties.name}, {architecture.partition(':')[0] or f'sm_{properties.major}{properties.minor}'}"
    if device.startswith("mps"):
        return f"MPS on {cpu_name()}"
    return f"{cpu_name()}, {torch.backends.cpu.get_cpu_capability()}"


def synchronize(device: str) -> None:
    if device.startswith("cuda"):
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(device)
    elif device.startswith("mps"):
        torch.mps.synchronize()


def synchronize_all() -> None:
    """Waits for whichever GPU the process has started."""
    if torch.cuda.is_initialized():
        synchronize("cuda")
    elif torch.backends.mps.is_built() and torch.backends.mps.is_available():
        synchronize("mps")


def device_peak_bytes() -> int:
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
