"""Device selection, and memory checks that run before anything is allocated."""

from functools import cache
from pathlib import Path

import psutil
import torch

from cptrl.errors import InputError
from cptrl.utils import distributed

# psutil reports the whole machine's memory, of which a container may be allowed far less.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_memory(byte_count: float, device: torch.device | str, advice: str) -> None:
    """Raise if `device` has under `byte_count` bytes. `advice` names the setting to lower."""
    if byte_count > (capacity := get_memory_capacity(torch.device(device))):
        raise InputError(
            f"This needs about {byte_count / 1e9:,.1f} GB of memory, and the device has"
            f" {capacity / 1e9:,.1f}. {advice}"
        )


@cache
def get_memory_capacity(device: torch.device) -> int:
    """Return the total bytes, used or free, so that other programs do not affect the check."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))])


def select_device(name: str | torch.device) -> torch.device:
    """Resolve a device name. `auto` is this process's CUDA device if there is one, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cpu":
        return device
    if device.type != "cuda":  # ranks need float64, which Apple's GPUs lack
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    index = distributed.get_local_rank() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise InputError(f"There is no CUDA device {index} on this machine. Use cpu or auto.")
    return torch.device("cuda", index)
